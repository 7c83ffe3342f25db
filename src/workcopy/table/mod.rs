//! A working copy's state, and the operations on it. Every change is a [`Record`], which the same code applies live and on
//! replay.
//!
//! The table touches only its own journal and host files. For anything else it gives [`FsError::Needs`] before it has
//! changed anything, and [`SharedTable`](super::SharedTable) fetches that without the lock.

mod compaction;
mod conflicts;
mod data;
mod expunge;
mod inodes;
mod invalidations;
mod marks;
mod merge;
mod metadata;
mod namespace;
mod patches;
mod paths;
mod record;
mod recovery;
mod restore;
mod scan;
mod scope;
mod single_names;

use std::sync::Arc;

pub(super) use self::compaction::Occasion;
use self::conflicts::Conflicts;
pub(super) use self::conflicts::{Conflict, ConflictKind};
pub use self::data::Allocation;
pub(super) use self::data::CHUNK;
pub(super) use self::expunge::LocalFile;
use self::inodes::Inodes;
pub use self::invalidations::Invalidation;
use self::invalidations::Invalidations;
pub use self::metadata::{AttrChange, XattrMode};
pub use self::namespace::Rename;
use self::record::Record;
pub(super) use self::restore::in_the_way;
pub(super) use self::scan::{ChangeScan, Consistency, Current, Tolerance, Uncommitted, Work, drop_new};
use self::scope::ShownScope;
use super::error::{FsError, FsResult};
use super::host_files::HostFiles;
use super::journal::Journal;
use super::needs::{Answer, Fetched, Need};
use super::node::{Anchor, Attr, Body, Data, Dir, Ino, Node};
use crate::RepoPath;
use crate::base::ids::CommitId;
use crate::store::Entry;

/// Only removals may use this much of the journal's space, so that a full disk can be cleared from inside the mount.
const SLACK: u64 = 256 << 10;

pub struct Table {
    inodes: Inodes,
    conflicts: Conflicts,
    scope: ShownScope,
    invalidations: Invalidations,
    journal: Journal,
    host: HostFiles,
    compaction: compaction::Schedule,
    /// The running operation's caller has fetched this for it.
    fetched: Option<Box<Fetched>>,
    /// This rises with every change.
    version: u64,
    /// This rises with every rename and link.
    moves: u64,
    /// While this is set, only the caller that set it may make changes.
    pub(super) is_paused: bool,
}

impl Table {
    /// Runs one attempt at an operation, with what has been fetched for it so far.
    pub(super) fn with_fetched<T>(
        &mut self,
        fetched: &mut Option<Box<Fetched>>,
        work: impl FnOnce(&mut Self) -> FsResult<T>,
    ) -> FsResult<T> {
        self.fetched = fetched.take();
        if let Some(fetched) = &mut self.fetched {
            fetched.drop_unless_for_scope(self.scope.version);
        }
        let outcome = work(self);
        *fetched = self.fetched.take();
        if matches!(outcome, Err(FsError::Needs(_))) {
            fetched.get_or_insert_default().drop_unless_for_scope(self.scope.version);
        }
        outcome
    }

    /// Gives what was fetched for `need`, or else asks for it.
    pub(super) fn answer(&self, need: Need) -> FsResult<Arc<Answer>> {
        match &self.fetched {
            Some(fetched) => fetched.get(need),
            None => Err(need.into()),
        }
    }

    pub fn base(&self) -> Option<CommitId> {
        self.inodes.base
    }

    /// Says whether the base is this commit or snapshot, or any committed content is still to be read from it.
    pub(super) fn refers_to(&self, id: CommitId) -> bool {
        let is_pinned = |node: &Node| matches!(node.anchor(), Some(Anchor::Pinned(origin)) if origin.commit == id);
        self.base() == Some(id)
            || self.inodes.iter().any(|(_, node)| is_pinned(node))
            || self.inodes.overlays.values().any(|overlay| overlay.underlay.file.at.commit == id)
    }

    pub fn defaults(&self) -> Attr {
        self.inodes.defaults
    }

    pub fn node(&self, ino: Ino) -> FsResult<&Node> {
        self.inodes.node(ino)
    }

    pub fn dir(&self, ino: Ino) -> FsResult<&Dir> {
        self.inodes.dir(ino)
    }

    pub fn is_dir(&self, ino: Ino) -> bool {
        self.inodes.is_dir(ino)
    }

    pub fn path_of(&self, ino: Ino) -> Option<Vec<u8>> {
        self.inodes.path_of(ino)
    }

    pub(super) fn entry(&self, ino: Ino) -> Option<Entry> {
        self.inodes.entry(ino)
    }

    pub(super) fn conflicts(&self) -> impl Iterator<Item = (&RepoPath, &Conflict)> {
        self.conflicts.iter()
    }

    fn check_not_paused(&self) -> FsResult<()> {
        if self.is_paused && !self.fetched.as_ref().is_some_and(|fetched| fetched.has_paused) {
            return Err(Need::Resumption.into());
        }
        Ok(())
    }

    /// Runs one atomic change, after making sure that the journal has room for `bytes`.
    fn edit<T>(&mut self, bytes: u64, work: impl FnOnce(&mut Self) -> FsResult<T>) -> FsResult<T> {
        self.journal.reserve(bytes)?;
        self.edit_unreserved(work)
    }

    /// If the journal cannot be written, the change has happened in memory but is reported as failed, since it would not
    /// outlive the daemon. Its frame waits, and [`Self::edit`] refuses further changes until that has been written.
    fn edit_unreserved<T>(&mut self, work: impl FnOnce(&mut Self) -> FsResult<T>) -> FsResult<T> {
        self.check_not_paused()?;
        self.version += 1;
        let start = self.journal.unwritten().len();
        let outcome = work(self);
        if let Err(error) = self.journal.flush() {
            tracing::error!("the journal cannot be written: {error}");
            self.invalidations.add_unwritten(self.journal.unwritten().get(start..).unwrap_or_default());
            return outcome.and(Err(error.into()));
        }
        outcome
    }

    /// Journals a record and applies it. The journal must [know](Self::journal_inode) the inodes that it names.
    fn emit(&mut self, record: Record) {
        self.emit_with(record, &[]);
    }

    fn emit_with(&mut self, record: Record, payload: &[u8]) {
        let position = self.journal.append(&record, payload);
        self.apply(record, position);
    }

    /// Gives `None` if the record makes no sense here. `position` is where its payload lies in the journal.
    fn apply(&mut self, record: Record, position: u64) -> Option<()> {
        match record {
            Record::Conflicts { path, conflicts } => self.conflicts.set(path, conflicts),
            Record::Data { ino, .. } => {
                if let Body::File { data: Data::Host(number), .. } = self.node(ino).ok()?.body {
                    self.host.retire(number);
                }
                self.inodes.apply(record, position)
            }
            _ => self.inodes.apply(record, position),
        }
    }

    /// Counts one more lookup by the kernel.
    pub fn hold(&mut self, ino: Ino) {
        if let Ok(node) = self.inodes.node_mut(ino) {
            node.holds += 1;
        }
    }

    pub fn forget(&mut self, ino: Ino, holds: u64) {
        if let Ok(node) = self.inodes.node_mut(ino) {
            node.holds = node.holds.saturating_sub(holds);
            self.free_if_unused(ino);
        }
    }

    /// Frees an inode that nothing names or holds any more, and then whatever only it named.
    fn free_if_unused(&mut self, ino: Ino) {
        let mut candidates = smallvec::SmallVec::<[Ino; 1]>::from([ino]);
        while let Some(ino) = candidates.pop() {
            let is_unused = self.node(ino).is_ok_and(|node| node.links.is_empty() && node.holds == 0);
            if ino == Ino::ROOT || !is_unused || self.conflicts.keeps(ino) {
                continue;
            }
            for (name, child) in self.dir(ino).map(Dir::children).unwrap_or_default() {
                self.inodes.link(ino, name, None);
                candidates.push(child);
            }
            if let Some(node) = self.inodes.remove(ino)
                && let Body::File { data: Data::Host(number), .. } = node.body
            {
                self.host.retire(number);
            }
            self.conflicts.replaced.remove(&ino);
        }
    }

    /// Gives what has changed behind the kernel's back since the last call.
    pub fn take_invalidations(&mut self) -> Vec<Invalidation> {
        let inodes = &self.inodes;
        self.invalidations.take(|ino| ino == Ino::ROOT || inodes.node(ino).is_ok_and(|node| node.holds > 0))
    }
}
