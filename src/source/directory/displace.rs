//! Keeps the files that a commit takes from a backing directory, when their bytes may be in no commit.

use std::io;

use nix::errno::Errno;
use nix::fcntl::RenameFlags;
use nix::sys::stat::SFlag;

use super::Directory;
use super::exchange::{Taken, under_free_name};
use crate::RepoPath;
use crate::base::beneath::{Dir, errno, file_type};
use crate::base::hash::Hash;
use crate::base::path::{KEPT, split};
use crate::source::{Displaced, Writing};

/// Each attempt at one commit keeps files under the same names, so it finds what an attempt that died had kept.
pub(super) struct Displacer<'a> {
    pub source: &'a Directory,
    pub writing: &'a Writing<'a>,
}

/// A path can be displaced once in each attempt.
fn numbered(name: &str, number: usize) -> String {
    if number == 1 { name.to_owned() } else { format!("{}.{number}", &name[..name.floor_char_boundary(240)]) }
}

impl Displacer<'_> {
    /// Moves the file at `temporary`, which was taken from `path`, to where it will stay, and reports it.
    pub(super) fn keep(&self, dir: &Dir, temporary: &str, path: &RepoPath, taken: Taken) -> io::Result<()> {
        let Taken { kind, is_open: open } = taken;
        if kind == SFlag::S_IFDIR && dir.remove_dir(temporary)? {
            return Ok(());
        }
        let kept_at = match self.keep_with_records(dir, temporary, path, kind, open) {
            Ok(kept_at) => kept_at,
            Err(_) => self.keep_beside(dir, temporary, path)?,
        };
        self.writing.outside.lock().displaced.push(Displaced { path: path.clone(), kept_at, open });
        Ok(())
    }

    /// Reports again what earlier attempts kept of this path, since they may have died before they could.
    pub(crate) fn report_earlier(&self, dir: &Dir, path: &RepoPath) -> io::Result<()> {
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
        let name = under_free_name(|number| numbered(path.name(), number), put)?;
        Ok(self.source.records_path().join(key).with_file_name(name).display().to_string())
    }

    /// The name is one that no commit can hold, so the file is never adopted by accident.
    fn keep_beside(&self, dir: &Dir, temporary: &str, path: &RepoPath) -> io::Result<String> {
        let put = |name: &str| dir.rename(temporary, dir, name, RenameFlags::RENAME_NOREPLACE);
        let name = under_free_name(|number| numbered(&self.name_beside(path), number), put)?;
        Ok(self.source.root.join(path.parent().join(&name).as_str()).display().to_string())
    }
}
