//! Reading and changing single files with no mount. In a room each passes the same guards as the mount's calls do.

use bstr::ByteSlice;
use nix::errno::Errno;

use super::{Effect, Handler};
use crate::api::Usage;
use crate::api::working_copy::{DeleteFile, EditFile, MoveFile, ReadCommitted, ReadFile, WriteFile};
use crate::base::file_bytes::FileBytes;
use crate::base::limits::{self, TEXT_BYTES};
use crate::base::text::printable;
use crate::workcopy::WorkingCopy;
use crate::workcopy::node::{Body, Ino};
use crate::workcopy::table::Table;
use crate::workcopy::{FsError, FsResult};
use crate::{Error, RepoPath, Result};

impl WorkingCopy {
    /// What a room may not see is not there.
    pub(super) fn locate(&self, table: &mut Table, path: &RepoPath) -> FsResult<Ino> {
        self.room.enter(table, Ino::ROOT)?;
        let mut found = Ino::ROOT;
        for step in path.ancestors().chain([path.clone()]) {
            let child = match step.name() {
                "" => Some(found),
                name if table.is_dir(found) => table.lookup(found, name.as_bytes())?,
                _ => None,
            };
            found = match child {
                Some(ino) if self.room.sees(table, step.as_str().as_bytes(), ino)? => ino,
                _ => {
                    let error = path.unknown("this working copy");
                    return Err(error.next("check the spelling; symlinks are not followed").into());
                }
            };
        }
        Ok(found)
    }

    fn read_file(&self, table: &mut Table, path: &RepoPath) -> FsResult<Vec<u8>> {
        let ino = self.locate(table, path)?;
        let size = match &table.node(ino)?.body {
            Body::File { size, .. } => *size,
            Body::Symlink(target) => return Err(not_a_file(path, &format!("a symlink to `{}`", printable(target)))),
            _ => return Err(not_a_file(path, "not a file")),
        };
        limits::check("bytes in a file to read", size as usize, TEXT_BYTES as usize)?;
        self.room.check_path(table, path.as_str().as_bytes(), Usage::Open)?;
        table.read_start(ino, size)
    }

    /// Gives the new inode, which is still to be synced.
    fn write_file(&self, table: &mut Table, path: &RepoPath, content: &[u8]) -> FsResult<Ino> {
        self.room.check_name(table, path.as_str().as_bytes(), false)?;
        let old = table.find(path)?.map(|ino| table.node(ino)).transpose()?;
        if old.is_some_and(|old| !matches!(old.body, Body::File { .. })) {
            return Err(not_a_file(path, "a directory or a symlink"));
        }
        let executable = old.is_some_and(|old| old.attr.is_executable());
        table.put_file(path, content, executable).map_err(|error| refused(error, "write", path))?;
        table.find(path)?.ok_or(Errno::ENOENT.into())
    }

    fn check_changeable(&self, path: &RepoPath) -> Result<()> {
        if path.is_root() {
            return Err(Error::invalid("that is the root of the FS").next("name a path inside it"));
        }
        self.check_writable().and_then(|()| path.check_committable())
    }
}

fn not_a_file(path: &RepoPath, what: &str) -> FsError {
    Error::invalid(format!("`{path}` is {what}")).next("name a regular file").into()
}

fn refused(error: FsError, act: &str, path: &RepoPath) -> FsError {
    match error {
        FsError::Errno(errno @ (Errno::EEXIST | Errno::ENOTEMPTY | Errno::ENOTDIR | Errno::EINVAL)) => {
            Error::invalid(format!("cannot {act} `{path}`: {}", errno.desc()))
                .next("delete what is in the way, or name another path")
                .into()
        }
        FsError::Errno(errno) => Error::io(format_args!("cannot {act} `{path}`"), errno).into(),
        other => other,
    }
}

impl Handler for ReadFile {
    fn run(self, copy: &WorkingCopy) -> Result<FileBytes> {
        Ok(FileBytes(copy.table.with(|table| copy.read_file(table, &self.0))?))
    }
}

impl Handler for ReadCommitted {
    fn run(self, copy: &WorkingCopy) -> Result<FileBytes> {
        limits::check("bytes in a file to read", self.size as usize, TEXT_BYTES as usize)?;
        copy.upstream.client.read(copy.record.fs_id, &self.at, self.size).map(FileBytes)
    }
}

impl Handler for WriteFile {
    const EFFECT: Effect = Effect::Changes;

    fn run(self, copy: &WorkingCopy) -> Result<()> {
        copy.check_changeable(&self.path)?;
        let ino = copy.table.with(|table| copy.write_file(table, &self.path, self.content.as_bytes()))?;
        Ok(copy.table.sync(ino)?)
    }
}

impl Handler for EditFile {
    const EFFECT: Effect = Effect::Changes;

    fn run(self, copy: &WorkingCopy) -> Result<usize> {
        copy.check_changeable(&self.path)?;
        let (ino, places) = copy.table.with(|table| {
            let (text, places) = self.apply_to(&copy.read_file(table, &self.path)?)?;
            Ok((copy.write_file(table, &self.path, &text)?, places))
        })?;
        copy.table.sync(ino)?;
        Ok(places)
    }
}

impl EditFile {
    /// Gives the new text, and how many places have changed.
    fn apply_to(&self, text: &[u8]) -> Result<(Vec<u8>, usize)> {
        let [mut old, mut new] = [self.old.clone(), self.new.clone()];
        // Text is typed with bare newlines even for a file that has none.
        if text.contains_str("\r\n") && text.find_iter("\r\n").count() == text.find_iter("\n").count() {
            [old, new] = [old, new].map(|typed| typed.replace("\r\n", "\n").replace('\n', "\r\n"));
        }
        let places = if old.is_empty() { 0 } else { text.find_iter(&old).count() };
        if places == 0 || (places > 1 && !self.everywhere) {
            return Err(Error::invalid(format!("the text to replace occurs {places} times in `{}`", self.path))
                .next("read the file, and give enough of it to match just once"));
        }
        limits::check("bytes in an edited file", text.len() + places * new.len(), TEXT_BYTES as usize)?;
        Ok((text.replace(old, new), places))
    }
}

impl Handler for MoveFile {
    const EFFECT: Effect = Effect::Changes;

    fn run(self, copy: &WorkingCopy) -> Result<()> {
        copy.check_changeable(&self.from)?;
        copy.check_changeable(&self.to)?;
        Ok(copy.table.with(|table| {
            let ino = copy.locate(table, &self.from)?;
            for path in [&self.from, &self.to] {
                copy.room.check_move(table, path.as_str().as_bytes(), table.is_dir(ino))?;
            }
            table.move_path(&self.from, &self.to).map_err(|error| refused(error, "move it to", &self.to))
        })?)
    }
}

impl Handler for DeleteFile {
    const EFFECT: Effect = Effect::Changes;

    fn run(self, copy: &WorkingCopy) -> Result<()> {
        copy.check_changeable(&self.0)?;
        Ok(copy.table.with(|table| {
            let ino = copy.locate(table, &self.0)?;
            copy.room.check_move(table, self.0.as_str().as_bytes(), table.is_dir(ino))?;
            table.remove_path(&self.0).map_err(|error| refused(error, "delete", &self.0))
        })?)
    }
}
