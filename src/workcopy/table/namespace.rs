//! Names: looking up, listing, making, removing and moving. Permissions are the kernel's to check.

use nix::errno::Errno;

use super::record::Record;
use super::{Fault, FsResult, SLACK, Table};
use crate::base::limits;
use crate::workcopy::node::{Attr, Body, Data, Ino, Name, Time};

const SET_GID: u16 = 0o2000;
/// Ample for the records of one removal.
const REMOVAL: u64 = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum Rename {
    Replace,
    NoReplace,
    Exchange,
}

impl Table {
    pub fn lookup(&mut self, dir: Ino, name: &[u8]) -> FsResult<Option<Ino>> {
        if name.len() > limits::NAME_BYTES {
            return Err(Errno::ENAMETOOLONG.into());
        }
        // Local changes answer without the authority, so an agent keeps them after a revocation.
        let listing = self.dir(dir)?;
        if !listing.loaded && listing.get(name).is_none() && !listing.marks.contains_key(name) {
            self.load(dir)?;
        }
        Ok(self.dir(dir)?.get(name))
    }

    /// Readies [`Dir::after`](crate::workcopy::node::Dir::after). Without `read`, only the agent's own changes are listed.
    pub fn open_listing(&mut self, dir: Ino) -> FsResult<()> {
        match self.load(dir) {
            Err(Fault::Section(error)) if error.is_denial() && !self.dir(dir)?.is_empty() => Ok(()),
            other => other,
        }
    }

    pub(super) fn touch(&mut self, ino: Ino, now: Time) -> FsResult<()> {
        self.keep(ino);
        self.emit(Record::Attr { ino, attr: Attr { mtime: now, ctime: now, ..self.node(ino)?.attr } });
        Ok(())
    }

    fn note_change(&mut self, ino: Ino, now: Time) -> FsResult<()> {
        self.keep(ino);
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
            let ino = table.add(Attr { perm, uid, gid, atime: now, mtime: now, ctime: now }, body);
            table.put(dir, &name.into(), Some(ino))?;
            table.touch(dir, now).map(|()| ino)
        })
    }

    pub fn link(&mut self, ino: Ino, dir: Ino, name: &[u8]) -> FsResult<()> {
        self.check_free(dir, name)?;
        self.edit(SLACK, |table| {
            let now = Time::now();
            table.pin(ino)?;
            table.put(dir, &name.into(), Some(ino))?;
            table.note_change(ino, now).and_then(|()| table.touch(dir, now))
        })
    }

    /// Checks that `ino` may be removed or replaced by a caller that takes it for a directory, or for none.
    fn check_removable(&mut self, ino: Ino, as_dir: bool) -> FsResult<()> {
        match (self.is_dir(ino), as_dir) {
            (true, false) => Err(Errno::EISDIR.into()),
            (false, true) => Err(Errno::ENOTDIR.into()),
            (false, false) => Ok(()),
            (true, true) => self
                .load(ino)
                .and_then(|()| if self.dir(ino)?.is_empty() { Ok(()) } else { Err(Errno::ENOTEMPTY.into()) }),
        }
    }

    pub fn remove(&mut self, dir: Ino, name: &[u8], as_dir: bool) -> FsResult<()> {
        let ino = self.lookup(dir, name)?.ok_or(Errno::ENOENT)?;
        self.check_removable(ino, as_dir)?;
        self.check_wholly_seen(ino)?;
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
            table.release(ino);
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
        let swapped = target.filter(|_| how == Rename::Exchange);
        if self.is_within(to_dir, moved) || swapped.is_some_and(|target| self.is_within(from_dir, target)) {
            return Err(Errno::EINVAL.into());
        }
        [moved].into_iter().chain(target).try_for_each(|ino| self.check_wholly_seen(ino))?;
        self.edit(SLACK, |table| {
            let (from, to, now) = (Name::from(from), Name::from(to), Time::now());
            let both = || [moved].into_iter().chain(target);
            both().try_for_each(|ino| table.pin(ino))?;
            table.mark(from_dir, &from);
            table.mark(to_dir, &to);
            table.put(from_dir, &from, swapped)?;
            table.put(to_dir, &to, Some(moved))?;
            both().try_for_each(|ino| table.note_change(ino, now))?;
            target.into_iter().for_each(|target| table.release(target));
            table.touch(from_dir, now).and_then(|()| table.touch(to_dir, now))
        })
    }

    fn is_within(&self, dir: Ino, ancestor: Ino) -> bool {
        std::iter::successors(Some(dir), |dir| Some(self.nodes.get(dir)?.links.first()?.0))
            .any(|above| above == ancestor)
    }
}
