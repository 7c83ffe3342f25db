//! Deals with a file that has just been taken from its path and given a temporary name.

use std::io;

use nix::errno::Errno;
use nix::fcntl::RenameFlags;
use nix::sys::stat::SFlag;

use super::Directory;
use crate::RepoPath;
use crate::base::beneath::{Dir, errno, file_type};
use crate::base::hash::Hash;
use crate::base::path::{KEPT, split};
use crate::source::scan::Folder;
use crate::source::{Displaced, Writing};
use crate::store::Change;

/// Each attempt at one commit keeps files under the same names, so it finds what an attempt that died had kept.
pub struct Displacer<'a> {
    pub source: &'a Directory,
    pub writing: &'a Writing<'a>,
}

/// A path can be displaced once in each attempt.
fn numbered(name: &str, number: usize) -> String {
    if number == 1 { name.to_owned() } else { format!("{}.{number}", &name[..name.floor_char_boundary(240)]) }
}

/// Gives `put` one name after another until it finds a free one, and returns that.
fn under_free_name(name: &str, put: impl Fn(&str) -> io::Result<()>) -> io::Result<String> {
    let mut number = 1;
    loop {
        match put(&numbered(name, number)) {
            Err(error) if errno(&error) == Errno::EEXIST => number += 1,
            outcome => return outcome.map(|()| numbered(name, number)),
        }
    }
}

impl Displacer<'_> {
    /// Removes the file if the store has its bytes and nobody can add to them. Anything else is kept, and reported.
    pub fn dispose(&self, dir: &Dir, temporary: &str, change: &Change) -> io::Result<()> {
        let Some(kind) = dir.stat(temporary.as_bytes())?.as_ref().map(file_type) else { return Ok(()) };
        // Writers are asked after first: with none left, what is hashed is final.
        let open = kind == SFlag::S_IFREG && dir.may_be_open_for_writing(temporary);
        if kind == SFlag::S_IFDIR {
            if dir.remove_dir(temporary)? {
                return Ok(());
            }
        } else if !open && dir.holds(temporary, [change.old.as_ref(), change.new.as_ref()]).unwrap_or(false) {
            return dir.unlink(temporary);
        }
        let path = change.path.clone();
        let kept_at = match self.keep_with_records(dir, temporary, &path, kind, open) {
            Ok(kept_at) => kept_at,
            Err(_) => self.keep_beside(dir, temporary, &path)?,
        };
        self.writing.outside.lock().displaced.push(Displaced { path, kept_at, open });
        Ok(())
    }

    /// Reports again what earlier attempts kept of this path, since they may have died before they could.
    pub fn report_earlier(&self, dir: &Dir, path: &RepoPath) -> io::Result<()> {
        let key = self.key(path);
        let safe = self.source.in_records(&key, |records| records.dir_if_real(split(&key).0))?;
        let places = [
            (safe.as_ref(), path.name().to_owned(), self.source.records_path().join(&key)),
            (Some(dir), self.name_beside(path), self.source.root.join(path.as_str())),
        ];
        for (place, name, shown) in places {
            let Some(place) = place else { continue };
            for name in (1..).map(|number| numbered(&name, number)) {
                let Some(stat) = place.stat(name.as_bytes())? else { break };
                // A directory among the records may only lead to what was kept of the paths beneath it.
                if file_type(&stat) != SFlag::S_IFDIR {
                    let open = file_type(&stat) == SFlag::S_IFREG && place.may_be_open_for_writing(&name);
                    let kept_at = shown.with_file_name(name).display().to_string();
                    self.writing.outside.lock().displaced.push(Displaced { path: path.clone(), kept_at, open });
                }
            }
        }
        Ok(())
    }

    fn key(&self, path: &RepoPath) -> String {
        format!("{}/{path}", self.writing.purpose.displaced_dir())
    }

    fn name_beside(&self, path: &RepoPath) -> String {
        let name = &path.name()[..path.name().floor_char_boundary(200)];
        format!("{KEPT}{}-{name}", hex::encode(&Hash::of(self.key(path)).0[..4]))
    }

    /// The records may lie on another filesystem. A copy there would miss what is written to an open file later.
    fn keep_with_records(
        &self,
        dir: &Dir,
        temporary: &str,
        path: &RepoPath,
        kind: SFlag,
        open: bool,
    ) -> io::Result<String> {
        let key = self.key(path);
        let safe = self.source.in_records(&key, |records| records.make_dirs(split(&key).0))?;
        let put = |name: &str| match dir.rename(temporary, &safe, name, RenameFlags::RENAME_NOREPLACE) {
            Err(error) if errno(&error) == Errno::EXDEV && !open && matches!(kind, SFlag::S_IFREG | SFlag::S_IFLNK) => {
                if kind == SFlag::S_IFLNK {
                    safe.symlink(name, &dir.read_link(temporary)?)?;
                } else {
                    let mut copy = safe.create(name, 0o600)?;
                    io::copy(&mut dir.file(temporary)?, &mut copy).inspect_err(|_| _ = safe.unlink(name))?;
                }
                safe.sync_filesystem()?;
                dir.unlink(temporary)
            }
            moved => moved,
        };
        let name = under_free_name(path.name(), put)?;
        Ok(self.source.records_path().join(key).with_file_name(name).display().to_string())
    }

    /// The name is one that no commit can hold, so the file is never adopted by accident.
    fn keep_beside(&self, dir: &Dir, temporary: &str, path: &RepoPath) -> io::Result<String> {
        let put = |name: &str| dir.rename(temporary, dir, name, RenameFlags::RENAME_NOREPLACE);
        let name = under_free_name(&self.name_beside(path), put)?;
        Ok(self.source.root.join(path.parent().join(&name).as_str()).display().to_string())
    }
}
