//! Reading and changing single files with no mount. In a room each passes the same guards as the mount's calls do.

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use super::{Effect, Verb};
use crate::api::Usage;
use crate::base::file_bytes::FileBytes;
use crate::base::limits::{self, TEXT_BYTES};
use crate::base::text::printable;
use crate::staging::Origin;
use crate::workcopy::WorkingCopy;
use crate::workcopy::node::{Body, Ino};
use crate::workcopy::table::{Fault, FsResult, Table};
use crate::{Error, RepoPath, Result};

impl WorkingCopy {
    pub(super) fn guard(&self, table: &mut Table, path: &RepoPath, usage: Usage) -> Result<()> {
        Ok(self.record.room.as_ref().map_or(Ok(()), |_| table.guard(path.as_str().as_bytes(), usage))?)
    }

    pub(super) fn shows(&self, table: &Table, ino: Ino, path: &RepoPath) -> FsResult<bool> {
        Ok(self.record.room.is_none() || path.is_root() || table.room_sees(ino, path.as_str().as_bytes())?)
    }

    /// What a room may not see is not there.
    pub(super) fn locate(&self, table: &mut Table, path: &RepoPath) -> Result<Ino> {
        self.guard(table, &RepoPath::root(), Usage::Enter)?;
        let mut found = Ino::ROOT;
        for step in path.ancestors().chain([path.clone()]) {
            let child = match step.name() {
                "" => Some(found),
                name if table.dir(found).is_ok() => table.lookup(found, name.as_bytes())?,
                _ => None,
            };
            found = match child {
                Some(ino) if self.shows(table, ino, &step)? => ino,
                _ => {
                    return Err(path
                        .unknown("this working copy")
                        .next("check the spelling; symlinks are not followed"));
                }
            };
        }
        Ok(found)
    }

    fn read_file(&self, table: &mut Table, path: &RepoPath) -> Result<Vec<u8>> {
        let ino = self.locate(table, path)?;
        match &table.node(ino)?.body {
            Body::File { size, .. } => limits::check("bytes in a file to read", *size as usize, TEXT_BYTES as usize)?,
            Body::Symlink(target) => return Err(not_a_file(path, &format!("a symlink to `{}`", printable(target)))),
            _ => return Err(not_a_file(path, "not a file")),
        }
        self.guard(table, path, Usage::Open)?;
        Ok(table.read_whole(ino)?)
    }

    fn write_file(&self, table: &mut Table, path: &RepoPath, content: &[u8]) -> Result<()> {
        self.guard(table, path, Usage::Read)?;
        let old = table.find(path)?.map(|ino| table.node(ino)).transpose()?;
        if old.is_some_and(|old| !matches!(old.body, Body::File { .. })) {
            return Err(not_a_file(path, "a directory or a symlink"));
        }
        let executable = old.is_some_and(|old| old.attr.is_executable());
        table.put_file(path, content, executable).map_err(|fault| refused(fault, "write", path))?;
        Ok(table.find(path)?.map_or(Ok(()), |ino| table.sync(ino))?)
    }

    /// Guards taking an inode away from, or bringing it to, a path.
    fn guard_name(&self, table: &mut Table, ino: Ino, path: &RepoPath) -> Result<()> {
        let is_dir = table.dir(ino).is_ok();
        self.guard(table, path, if is_dir { Usage::Enter } else { Usage::Read })?;
        if is_dir && self.record.room.is_some() && !table.room_covers(path.as_str().as_bytes()) {
            return Err(Error::new(crate::Code::AudienceDenied, format!("the room sees only part of `{path}`")));
        }
        Ok(())
    }

    fn check_changeable(&self, path: &RepoPath) -> Result<()> {
        if path.is_root() {
            return Err(Error::invalid("that is the root of the FS").next("name a path inside it"));
        }
        self.check_writable().and_then(|()| path.check_committable())
    }
}

fn not_a_file(path: &RepoPath, what: &str) -> Error {
    Error::invalid(format!("`{path}` is {what}")).next("name a regular file")
}

fn refused(fault: Fault, act: &str, path: &RepoPath) -> Error {
    match fault {
        Fault::Errno(errno @ (Errno::EEXIST | Errno::ENOTEMPTY | Errno::ENOTDIR | Errno::EINVAL)) => {
            Error::invalid(format!("cannot {act} `{path}`: {}", errno.desc()))
                .next("delete what is in the way, or name another path")
        }
        Fault::Errno(errno) => Error::io(format_args!("cannot {act} `{path}`"), errno),
        Fault::Section(error) => error,
    }
}

#[derive(Serialize, Deserialize)]
pub struct ReadFile(pub RepoPath);

impl Verb for ReadFile {
    type Reply = FileBytes;

    fn run(self, copy: &WorkingCopy) -> Result<FileBytes> {
        copy.read_file(&mut copy.table(), &self.0).map(FileBytes)
    }
}

#[derive(Serialize, Deserialize)]
pub struct ReadCommitted {
    pub at: Origin,
    pub size: u64,
}

impl Verb for ReadCommitted {
    type Reply = FileBytes;

    fn run(self, copy: &WorkingCopy) -> Result<FileBytes> {
        limits::check("bytes in a file to read", self.size as usize, TEXT_BYTES as usize)?;
        copy.upstream.client.read(copy.record.fs_id, &self.at, self.size).map(FileBytes)
    }
}

#[derive(Serialize, Deserialize)]
pub struct WriteFile {
    pub path: RepoPath,
    pub content: String,
}

impl Verb for WriteFile {
    type Reply = ();
    const EFFECT: Effect = Effect::Changes;

    fn run(self, copy: &WorkingCopy) -> Result<()> {
        copy.check_changeable(&self.path)?;
        copy.write_file(&mut copy.table(), &self.path, self.content.as_bytes())
    }
}

#[derive(Serialize, Deserialize)]
pub struct EditFile {
    pub path: RepoPath,
    pub old: String,
    pub new: String,
    /// Otherwise `old` must occur just once.
    pub everywhere: bool,
}

impl Verb for EditFile {
    /// How many places changed.
    type Reply = usize;
    const EFFECT: Effect = Effect::Changes;

    fn run(self, copy: &WorkingCopy) -> Result<usize> {
        use bstr::ByteSlice;
        let Self { path, mut old, mut new, everywhere } = self;
        copy.check_changeable(&path)?;
        let mut table = copy.table();
        let text = copy.read_file(&mut table, &path)?;
        // Text is typed with bare newlines even for a file that has none.
        if text.contains_str("\r\n") && text.find_iter("\r\n").count() == text.find_iter("\n").count() {
            [old, new] = [old, new].map(|typed| typed.replace("\r\n", "\n").replace('\n', "\r\n"));
        }
        let places = if old.is_empty() { 0 } else { text.find_iter(&old).count() };
        if places == 0 || (places > 1 && !everywhere) {
            return Err(Error::invalid(format!("the text to replace occurs {places} times in `{path}`"))
                .next("read the file, and give enough of it to match just once"));
        }
        limits::check("bytes in an edited file", text.len() + places * new.len(), TEXT_BYTES as usize)?;
        copy.write_file(&mut table, &path, &text.replace(old, new)).map(|()| places)
    }
}

#[derive(Serialize, Deserialize)]
pub struct MoveFile {
    pub from: RepoPath,
    pub to: RepoPath,
}

impl Verb for MoveFile {
    type Reply = ();
    const EFFECT: Effect = Effect::Changes;

    fn run(self, copy: &WorkingCopy) -> Result<()> {
        let (ends, mut table) = ([&self.from, &self.to], copy.table());
        ends.iter().try_for_each(|path| copy.check_changeable(path))?;
        let ino = copy.locate(&mut table, &self.from)?;
        ends.iter().try_for_each(|path| copy.guard_name(&mut table, ino, path))?;
        table.move_path(&self.from, &self.to).map_err(|fault| refused(fault, "move it to", &self.to))
    }
}

/// A file, a symlink or an empty directory.
#[derive(Serialize, Deserialize)]
pub struct DeleteFile(pub RepoPath);

impl Verb for DeleteFile {
    type Reply = ();
    const EFFECT: Effect = Effect::Changes;

    fn run(self, copy: &WorkingCopy) -> Result<()> {
        copy.check_changeable(&self.0)?;
        let mut table = copy.table();
        let ino = copy.locate(&mut table, &self.0)?;
        copy.guard_name(&mut table, ino, &self.0)?;
        table.remove_path(&self.0).map_err(|fault| refused(fault, "delete", &self.0))
    }
}
