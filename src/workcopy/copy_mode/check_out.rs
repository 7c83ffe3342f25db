//! Writes what changed in the table into the directory. A file that this displaces is kept if it was edited, or may
//! still be.

use std::io;
use std::path::PathBuf;

use nix::errno::Errno;
use nix::fcntl::RenameFlags;
use nix::sys::stat::SFlag;

use super::{Item, PlainDirectory};
use crate::api::working_copy::PurgedFiles;
use crate::base::beneath::{self, Dir, errno};
use crate::base::disk::if_exists;
use crate::base::error::Context;
use crate::base::ids::random_bytes;
use crate::base::path::{RESERVED, is_git_dir};
use crate::base::sparse;
use crate::source::Displaced;
use crate::source::directory::exchange::{Exchange, Taken, under_free_name};
use crate::store::Entry;
use crate::workcopy::SharedTable;
use crate::workcopy::node::{Attr, Ino};
use crate::workcopy::table::CHUNK;
use crate::{Code, Error, RepoPath, Result};

/// This directory inside [`RESERVED`] holds replaced files that a program had open for writing.
const STILL_OPEN: &str = "displaced";

struct Disk<'a> {
    root: &'a Dir,
    root_path: PathBuf,
    /// Files are written here before they are put in place.
    scratch: &'a Dir,
    changed: bool,
    displaced: Vec<Displaced>,
}

/// Moves a file to `NAME.ours`, or the like where that is taken, and gives its new name.
fn set_aside(from: &Dir, old_name: &str, dir: &Dir, name: &str) -> io::Result<String> {
    let stem = &name[..name.floor_char_boundary(240)];
    let numbered = |number| if number == 1 { format!("{stem}.ours") } else { format!("{stem}.ours{number}") };
    under_free_name(numbered, |aside| from.rename(old_name, dir, aside, RenameFlags::RENAME_NOREPLACE))
}

impl Disk<'_> {
    fn make_dir(&mut self, path: &RepoPath) -> io::Result<Dir> {
        if let Some(dir) = self.root.dir_if_real(path.as_str())? {
            return Ok(dir);
        }
        let parent = self.make_dir(&path.parent())?;
        if let Some(aside) = if_exists(set_aside(&parent, path.name(), &parent, path.name()))? {
            self.note(path, path.parent().join(&aside).as_str(), false);
        }
        parent.make_dirs(path.name())
    }

    fn note(&mut self, path: &RepoPath, kept_at: &str, open: bool) {
        let kept_at = self.root_path.join(kept_at).display().to_string();
        self.displaced.push(Displaced { path: path.clone(), kept_at, open });
    }

    /// Keeps an edited file beside `path`. One that is only still open is no work yet, so it stays out of the way.
    fn keep(&mut self, exchange: &Exchange<'_>, taken: Taken, dir: &Dir, path: &RepoPath) -> io::Result<()> {
        if taken.is_open && exchange.holds_expected() {
            let aside = set_aside(self.scratch, exchange.temporary, &self.scratch.make_dirs(STILL_OPEN)?, path.name())?;
            self.note(path, &format!("{RESERVED}/{STILL_OPEN}/{aside}"), true);
        } else {
            let aside = set_aside(self.scratch, exchange.temporary, dir, path.name())?;
            self.note(path, path.parent().join(&aside).as_str(), false);
        }
        Ok(())
    }

    fn write(
        &mut self,
        table: &SharedTable,
        ino: Ino,
        path: &RepoPath,
        entry: &Entry,
        old: Option<&Entry>,
    ) -> io::Result<()> {
        let (dir, name, temporary) = (self.make_dir(&path.parent())?, path.name(), hex::encode(random_bytes::<8>()));
        if let Entry::Symlink { target } = entry {
            self.scratch.symlink(&temporary, target)?;
        } else {
            let attr = table.attr(ino).map_err(Error::from)?;
            let present = dir.stat(name.as_bytes())?.filter(|stat| beneath::file_type(stat) == SFlag::S_IFREG);
            let perm = present.map_or(attr.perm, |stat| stat.st_mode as u16 & 0o777);
            let mode = Attr { perm, ..attr }.with_executable(attr.is_executable()).perm;
            let file = self.scratch.create(&temporary, mode.into())?;
            let mut offsets = (0..entry.size()).step_by(CHUNK as usize);
            sparse::fill(&file, |out| {
                offsets.try_for_each(|offset| out.write_all(&table.read(ino, offset, CHUNK).map_err(Error::from)?))
            })
            .inspect_err(|_| _ = self.scratch.unlink(&temporary))?;
        }
        match self.scratch.rename(&temporary, &dir, name, RenameFlags::RENAME_NOREPLACE) {
            Err(error) if errno(&error) == Errno::EEXIST => {
                let exchange = Exchange { scratch: self.scratch, temporary: &temporary, expected: [old, Some(entry)] };
                let is_replaced = exchange.replace(&dir, name, |taken| self.keep(&exchange, taken, &dir, path))?;
                if is_replaced { Ok(()) } else { Err(Errno::ENOENT.into()) }
            }
            moved => moved,
        }
    }

    fn remove(&mut self, path: &RepoPath, old: &Entry) -> io::Result<()> {
        let Some(dir) = self.root.dir_if_real(path.parent().as_str())? else { return Ok(()) };
        if old.is_dir() {
            if dir.dir_if_real(path.name())?.is_some() {
                dir.remove_dir(path.name())?;
            }
            return Ok(());
        }
        let temporary = hex::encode(random_bytes::<8>());
        let exchange = Exchange { scratch: self.scratch, temporary: &temporary, expected: [Some(old), None] };
        exchange.remove(&dir, path.name(), |taken| self.keep(&exchange, taken, &dir, path))
    }
}

impl PlainDirectory {
    /// Deletes the purged files, ignored or not. The next check-out puts back whatever the table can still read.
    pub(in crate::workcopy) fn expunge(&mut self, purged: &PurgedFiles) -> Result<()> {
        let (root, mut paths) = (self.open_root()?, purged.files.clone());
        for (dir, folder) in &self.folders {
            let is_purged =
                |item: &Item| item.entry.version().is_some_and(|it| purged.contents.binary_search(&it).is_ok());
            paths.extend(folder.items.iter().filter(|(_, item)| is_purged(item)).map(|(name, _)| dir.join(name)));
        }
        for path in paths {
            let unlink = || {
                let Some(dir) = root.dir_if_real(path.parent().as_str())? else { return Ok(false) };
                let is_file =
                    dir.stat(path.name().as_bytes())?.is_some_and(|it| beneath::file_type(&it) == SFlag::S_IFREG);
                if is_file { dir.unlink(path.name()).map(|()| true) } else { Ok(false) }
            };
            if unlink().at(self.root.join(path.as_str()))? {
                self.update_index(&path, None);
            }
        }
        Ok(())
    }

    pub(super) fn check_out(&mut self, table: &SharedTable, root: &Dir) -> Result<()> {
        let (root_path, scratch) = (self.root.clone(), root.make_dirs(RESERVED).at(&self.root)?);
        let mut disk = Disk { root, root_path, scratch: &scratch, changed: false, displaced: Vec::new() };
        let outcome = self.put_dir(table, &mut disk, Ino::ROOT, &RepoPath::root());
        self.displaced.append(&mut disk.displaced);
        outcome?;
        // Otherwise power loss could leave empty files that the index takes for edits.
        if disk.changed { root.sync_filesystem().at(&self.root) } else { Ok(()) }
    }

    fn put_dir(&mut self, table: &SharedTable, disk: &mut Disk<'_>, dir: Ino, path: &RepoPath) -> Result<()> {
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
                match put.at(self.root.join(path.as_str())) {
                    // A name that the index lacks is not taken for deleted, so the directory can do without it.
                    Err(error) if error.code() == Code::ContentPurged => {
                        self.put_removal(disk, &path)?;
                        continue;
                    }
                    outcome => outcome?,
                }
                disk.changed = true;
                self.update_index(&path, Some(Item { entry: entry.clone(), state: None }));
            }
            if entry.is_dir() {
                self.put_dir(table, disk, ino, &path)?;
            }
        }
        Ok(())
    }

    fn put_removal(&mut self, disk: &mut Disk<'_>, path: &RepoPath) -> Result<()> {
        for name in self.names_in(path) {
            self.put_removal(disk, &path.join(&name))?;
        }
        if let Some(old) = self.known(path) {
            disk.remove(path, &old.entry).at(self.root.join(path.as_str()))?;
        }
        disk.changed = true;
        self.update_index(path, None);
        Ok(())
    }
}
