//! Names: looking up, listing, making, removing and moving. Permissions are the kernel's to check.

use nix::errno::Errno;

use super::record::Record;
use super::{SLACK, Table};
use crate::api::Listing;
use crate::base::limits;
use crate::staging::Origin;
use crate::workcopy::error::{FsError, FsResult};
use crate::workcopy::needs::{Answer, Need};
use crate::workcopy::node::{Anchor, Attr, Body, Data, Ino, Name, Time};

const SET_GID: u16 = 0o2000;
/// A longer listing is added to its directory in slices of this many entries, with the lock released in between.
const ENTRIES_AT_ONCE: usize = 4096;
/// This is ample for the records of one removal.
const REMOVAL: u64 = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum Rename {
    Replace,
    NoReplace,
    Exchange,
}

impl Table {
    pub(super) fn listing(&self, dir: Origin, whole: bool) -> FsResult<Listing> {
        let Answer::Listing(listing) = &*self.answer(Need::Listing { dir, whole })? else {
            return Err(Errno::EIO.into());
        };
        Ok(listing.clone())
    }

    pub(super) fn has_moved(&self, ino: Ino, origin: &Origin) -> bool {
        self.path_of(ino).is_some_and(|path| path != origin.path.as_str().as_bytes())
    }

    /// Merges the anchor's names into a directory, once.
    pub(super) fn load(&mut self, ino: Ino) -> FsResult<()> {
        if self.dir(ino)?.loaded {
            return Ok(());
        }
        if let Some(origin) = self.inodes.origin(ino)? {
            // One that has moved takes all that it holds along, so a listing of part of it would lose the rest.
            let need = Need::Listing { whole: self.has_moved(ino, &origin), dir: origin };
            let answer = self.answer(need.clone())?;
            let Answer::Listing(listing) = &*answer else { return Err(Errno::EIO.into()) };
            let added = self.fetched.get_or_insert_default().entries_added.entry((ino, need)).or_default();
            let slice = *added..listing.len().min(*added + ENTRIES_AT_ONCE);
            *added = slice.end;
            for (name, entry) in &listing[slice.clone()] {
                let (dir, name) = (self.dir(ino)?, name.as_bytes());
                if dir.get(name).is_none() && !dir.marks.contains_key(name) {
                    let child = self.inodes.add_committed(entry, Anchor::Inherited, dir.arrived);
                    self.inodes.link(ino, name.into(), Some(child));
                }
            }
            if slice.end < listing.len() {
                return Err(Need::Yield.into());
            }
        }
        let dir = self.inodes.dir_mut(ino)?;
        dir.loaded = true;
        dir.known_names.clear();
        Ok(())
    }

    pub fn lookup(&mut self, dir: Ino, name: &[u8]) -> FsResult<Option<Ino>> {
        if name.len() > limits::NAME_BYTES {
            return Err(Errno::ENAMETOOLONG.into());
        }
        self.load_names(dir, [name])?;
        Ok(self.dir(dir)?.get(name))
    }

    /// Readies [`Dir::after`](crate::workcopy::node::Dir::after). Without `read`, only the agent's own changes are listed.
    pub fn open_listing(&mut self, dir: Ino) -> FsResult<()> {
        match self.load(dir) {
            Err(FsError::Section(error)) if error.is_denial() && !self.dir(dir)?.is_empty() => Ok(()),
            other => other,
        }
    }

    pub(super) fn touch(&mut self, ino: Ino, now: Time) -> FsResult<()> {
        self.journal_inode(ino);
        self.emit(Record::Attr { ino, attr: Attr { mtime: now, ctime: now, ..self.node(ino)?.attr } });
        Ok(())
    }

    fn note_change(&mut self, ino: Ino, now: Time) -> FsResult<()> {
        self.journal_inode(ino);
        self.emit(Record::Attr { ino, attr: Attr { ctime: now, ..self.node(ino)?.attr } });
        Ok(())
    }

    fn check_alive(&self, dir: Ino) -> FsResult<()> {
        if dir == Ino::ROOT || !self.node(dir)?.links.is_empty() { Ok(()) } else { Err(Errno::ENOENT.into()) }
    }

    /// The kernel looks before it creates, so a name that exists came by a sync that it has not heard of yet.
    /// `ESTALE` makes it look again.
    fn check_free(&mut self, dir: Ino, name: &[u8]) -> FsResult<()> {
        self.check_alive(dir)?;
        if self.lookup(dir, name)?.is_some() { Err(Errno::ESTALE.into()) } else { Ok(()) }
    }

    pub fn create(
        &mut self,
        dir: Ino,
        name: &[u8],
        body: Body,
        mut perm: u16,
        (uid, mut gid): (u32, u32),
    ) -> FsResult<Ino> {
        self.check_free(dir, name)?;
        let (parent, now) = (self.node(dir)?.attr, Time::now());
        if parent.perm & SET_GID != 0 {
            gid = parent.gid;
            perm |= if matches!(body, Body::Dir(_)) { SET_GID } else { 0 };
        }
        self.edit(SLACK, |table| {
            let ino = table.inodes.add(Attr { perm, uid, gid, atime: now, mtime: now, ctime: now }, body);
            table.put(dir, &name.into(), Some(ino))?;
            table.touch(dir, now)?;
            Ok(ino)
        })
    }

    pub fn link(&mut self, ino: Ino, dir: Ino, name: &[u8]) -> FsResult<()> {
        self.check_free(dir, name)?;
        self.edit(SLACK, |table| {
            let now = Time::now();
            table.moves += 1;
            table.pin(ino)?;
            table.put(dir, &name.into(), Some(ino))?;
            table.note_change(ino, now)?;
            table.touch(dir, now)
        })
    }

    /// Checks that `ino` may be removed or replaced by a caller that takes it for a directory, or for none.
    fn check_removable(&mut self, ino: Ino, as_dir: bool) -> FsResult<()> {
        match (self.is_dir(ino), as_dir) {
            (true, false) => Err(Errno::EISDIR.into()),
            (false, true) => Err(Errno::ENOTDIR.into()),
            (false, false) => Ok(()),
            (true, true) => {
                self.load(ino)?;
                if self.dir(ino)?.is_empty() { Ok(()) } else { Err(Errno::ENOTEMPTY.into()) }
            }
        }
    }

    pub fn remove(&mut self, dir: Ino, name: &[u8], as_dir: bool) -> FsResult<()> {
        let ino = self.lookup(dir, name)?.ok_or(Errno::ENOENT)?;
        self.check_removable(ino, as_dir)?;
        self.check_wholly_readable(ino)?;
        let node = self.node(ino)?;
        let frees = match node.body {
            Body::File { data: Data::Host(number), .. } if node.links.len() == 1 => Some(number),
            _ => None,
        };
        // Removing a large file goes ahead even with no room in the journal, since it is the way to get some.
        if frees.is_none() {
            self.journal.reserve(REMOVAL)?;
        }
        let removed = self.edit_unreserved(|table| {
            let now = Time::now();
            table.pin(ino)?;
            table.put(dir, &name.into(), None)?;
            table.note_change(ino, now)?;
            table.free_if_unused(ino);
            table.touch(dir, now)
        });
        if removed.is_err() && self.dir(dir)?.get(name).is_none() {
            self.host.expendable.extend(frees);
        }
        removed
    }

    pub fn rename(&mut self, (from_dir, from): (Ino, &[u8]), (to_dir, to): (Ino, &[u8]), how: Rename) -> FsResult<()> {
        self.check_alive(to_dir)?;
        let moved = self.lookup(from_dir, from)?.ok_or(Errno::ENOENT)?;
        let target = self.lookup(to_dir, to)?;
        match (target, how) {
            (Some(_), Rename::NoReplace) => return Err(Errno::EEXIST.into()),
            (Some(target), _) if target == moved => return Ok(()),
            (Some(target), Rename::Replace) => self.check_removable(target, self.is_dir(moved))?,
            (None, Rename::Exchange) => return Err(Errno::ENOENT.into()),
            _ => {}
        }
        let swapped = if how == Rename::Exchange { target } else { None };
        let is_within = |dir, ancestor| self.inodes.way_up(dir).any(|above| above == ancestor);
        if is_within(to_dir, moved) || swapped.is_some_and(|target| is_within(from_dir, target)) {
            return Err(Errno::EINVAL.into());
        }
        let leaving = || [moved].into_iter().chain(target);
        for ino in leaving() {
            self.check_wholly_readable(ino)?;
        }
        self.edit(SLACK, |table| {
            let (from, to, now) = (Name::from(from), Name::from(to), Time::now());
            for ino in leaving() {
                table.pin(ino)?;
            }
            table.moves += 1;
            table.mark(from_dir, &from);
            table.mark(to_dir, &to);
            table.put(from_dir, &from, swapped)?;
            table.put(to_dir, &to, Some(moved))?;
            for ino in leaving() {
                table.note_change(ino, now)?;
            }
            if let Some(target) = target {
                table.free_if_unused(target);
            }
            table.touch(from_dir, now)?;
            table.touch(to_dir, now)
        })
    }
}
