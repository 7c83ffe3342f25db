//! From the table into the directory. Whatever is displaced is looked at afterwards, and kept if it was edited.

use std::io::{self, Write};

use nix::errno::Errno;
use nix::fcntl::RenameFlags;
use nix::sys::stat::SFlag;

use super::{Item, Mirror, observe};
use crate::base::beneath::{self, Dir, errno};
use crate::base::disk::if_exists;
use crate::base::error::Context;
use crate::base::ids::random_bytes;
use crate::base::path::{RESERVED, is_git_dir};
use crate::store::Entry;
use crate::workcopy::node::{Attr, Ino};
use crate::workcopy::table::{CHUNK, Table};
use crate::{Error, RepoPath, Result};

struct Disk<'a> {
    root: &'a Dir,
    /// Where files are written before they are put in place.
    scratch: Dir,
    changed: bool,
}

/// Moves a file to `NAME.ours`, or the like where that is taken.
fn set_aside(from: &Dir, old_name: &str, dir: &Dir, name: &str) -> io::Result<()> {
    let stem = &name[..name.floor_char_boundary(240)];
    let mut tries = (1..).map(|nth: u32| {
        let aside = if nth == 1 { format!("{stem}.ours") } else { format!("{stem}.ours{nth}") };
        from.rename(old_name, dir, &aside, RenameFlags::RENAME_NOREPLACE)
    });
    tries.find(|tried| !tried.as_ref().is_err_and(|error| errno(error) == Errno::EEXIST)).unwrap_or(Ok(()))
}

impl Disk<'_> {
    fn make_dir(&self, path: &RepoPath) -> io::Result<Dir> {
        if let Some(dir) = self.root.dir_if_real(path.as_str())? {
            return Ok(dir);
        }
        let parent = self.make_dir(&path.parent())?;
        if_exists(set_aside(&parent, path.name(), &parent, path.name()))?;
        parent.make_dirs(path.name())
    }

    /// Drops the displaced file if it is one of `expected`.
    fn dispose(&self, temporary: &str, dir: &Dir, name: &str, expected: [Option<&Entry>; 2]) -> io::Result<()> {
        match observe(&self.scratch, temporary, None)? {
            Some(found) if expected.contains(&Some(&found.entry)) => self.scratch.unlink(temporary),
            _ => set_aside(&self.scratch, temporary, dir, name),
        }
    }

    fn write(
        &self,
        table: &mut Table,
        ino: Ino,
        path: &RepoPath,
        entry: &Entry,
        old: Option<&Entry>,
    ) -> io::Result<()> {
        let (dir, name, temporary) = (self.make_dir(&path.parent())?, path.name(), hex::encode(random_bytes::<8>()));
        if let Entry::Symlink { target } = entry {
            self.scratch.symlink(&temporary, target)?;
        } else {
            let attr = table.node(ino).map_err(Error::from)?.attr;
            let present = dir.stat(name.as_bytes())?.filter(|stat| beneath::file_type(stat) == SFlag::S_IFREG);
            let perm = present.map_or(attr.perm, |stat| stat.st_mode as u16 & 0o777);
            let mode = Attr { perm, ..attr }.with_executable(attr.is_executable()).perm;
            let mut file = self.scratch.create(&temporary, mode.into())?;
            let mut offsets = (0..entry.size()).step_by(CHUNK as usize);
            offsets
                .try_for_each(|offset| file.write_all(&table.read(ino, offset, CHUNK).map_err(Error::from)?))
                .inspect_err(|_| _ = self.scratch.unlink(&temporary))?;
        }
        match self.scratch.rename(&temporary, &dir, name, RenameFlags::RENAME_NOREPLACE) {
            Err(error) if errno(&error) == Errno::EEXIST => {
                self.scratch.rename(&temporary, &dir, name, RenameFlags::RENAME_EXCHANGE)?;
                self.dispose(&temporary, &dir, name, [old, Some(entry)])
            }
            moved => moved,
        }
    }

    fn remove(&self, path: &RepoPath, old: &Entry) -> io::Result<()> {
        let Some(dir) = self.root.dir_if_real(path.parent().as_str())? else { return Ok(()) };
        if old.is_dir() {
            return dir.dir_if_real(path.name())?.map_or(Ok(()), |_| dir.remove_dir(path.name()).map(drop));
        }
        let temporary = hex::encode(random_bytes::<8>());
        if_exists(dir.rename(path.name(), &self.scratch, &temporary, RenameFlags::RENAME_NOREPLACE))?
            .map_or(Ok(()), |()| self.dispose(&temporary, &dir, path.name(), [Some(old), None]))
    }
}

impl Mirror {
    pub(super) fn put_out(&mut self, table: &mut Table, root: &Dir) -> Result<()> {
        let mut disk = Disk { root, scratch: root.make_dirs(RESERVED).at(&self.root)?, changed: false };
        self.put_dir(table, &mut disk, Ino::ROOT, &RepoPath::root())?;
        // Otherwise power loss could leave empty files that the index takes for edits.
        if disk.changed { root.sync_filesystem().at(&self.root) } else { Ok(()) }
    }

    fn put_dir(&mut self, table: &mut Table, disk: &mut Disk<'_>, dir: Ino, path: &RepoPath) -> Result<()> {
        let children = table.children(dir)?;
        for name in self.names_in(path) {
            if children.binary_search_by(|(other, _)| other.cmp(&name)).is_err() {
                self.put_removal(disk, &path.join(&name))?;
            }
        }
        for (name, ino) in children.into_iter().filter(|(name, _)| !is_git_dir(name.as_bytes())) {
            let (path, entry) = (path.join(&name), table.hashed_entry(ino)?);
            if self.known(&path).is_some_and(|known| known.entry.is_dir() != entry.is_dir()) {
                self.put_removal(disk, &path)?;
            }
            let old = self.known(&path).map(|known| &known.entry);
            if old != Some(&entry) {
                let put = if entry.is_dir() {
                    disk.make_dir(&path).map(drop)
                } else {
                    disk.write(table, ino, &path, &entry, old)
                };
                put.at(self.root.join(path.as_str()))?;
                disk.changed = true;
                self.agree(&path, Some(Item { entry: entry.clone(), state: None }));
            }
            if entry.is_dir() {
                self.put_dir(table, disk, ino, &path)?;
            }
        }
        Ok(())
    }

    fn put_removal(&mut self, disk: &mut Disk<'_>, path: &RepoPath) -> Result<()> {
        self.names_in(path).iter().try_for_each(|name| self.put_removal(disk, &path.join(name)))?;
        self.known(path).map_or(Ok(()), |old| disk.remove(path, &old.entry)).at(self.root.join(path.as_str()))?;
        disk.changed = true;
        self.agree(path, None);
        Ok(())
    }
}
