//! Rewriting the journal to hold only what still matters, so that its size follows the live changes.

use std::collections::HashSet;

use super::Table;
use super::data::CHUNK;
use super::record::{Record, introduce};
use crate::Result;
use crate::base::error::Context;
use crate::base::failpoint::failpoint;
use crate::workcopy::host_files::Retired;
use crate::workcopy::journal::Journal;
use crate::workcopy::node::{Anchor, Body, Data, Extent, Ino, Node};

/// A shorter journal is not worth rewriting.
const WORTH_IT: u64 = 1 << 20;
/// From this many large files on, one `syncfs` is cheaper than a sync of each.
const MANY_FILES: usize = 16;
/// About what an inode's records take.
const BYTES_PER_INODE: u64 = 150;

/// The journal's length at the last call of [`Table::tidy`], and when its waste was last weighed.
#[derive(Default)]
pub(super) struct Schedule {
    seen: u64,
    weighed: u64,
}

impl Table {
    /// Compacts the journal if it is mostly waste, and either quiet or growing fast. Gives the files that can go.
    pub(in crate::workcopy) fn tidy(&mut self) -> Result<Option<Retired>> {
        if self.journal.flush().is_err() {
            self.host.delete_expendable().at(self.journal.path())?;
            self.journal.flush().at(self.journal.path())?;
        }
        let length = self.journal.len();
        let is_quiet = std::mem::replace(&mut self.compaction.seen, length) == length;
        if length > WORTH_IT
            && length != self.compaction.weighed
            && (is_quiet || length > 2 * self.compaction.weighed + 64 * WORTH_IT)
        {
            self.compaction.weighed = length;
            let weigh = |node: &Node| BYTES_PER_INODE + extents(node).iter().map(|extent| extent.len).sum::<u64>();
            if 2 * self.worth_keeping().iter().filter_map(|ino| self.node(*ino).ok()).map(weigh).sum::<u64>() < length {
                self.compact()?;
            }
        }
        Ok(self.host.begin_deleting(self.journal.sync_point().at(self.journal.path())?))
    }

    pub(in crate::workcopy) fn forget_deleted(&mut self, numbers: &[u64]) {
        self.host.forget(numbers);
    }

    /// Leaves the working copy small and durable, as before the daemon stops. It stays usable.
    pub fn close(&mut self) -> Result<()> {
        self.compaction.seen = self.journal.len();
        match self.tidy().and_then(|retired| retired.map(Retired::delete).transpose()) {
            Ok(deleted) => self.host.forget(&deleted.unwrap_or_default()),
            Err(error) => tracing::warn!("the journal stays as it is: {error}"),
        }
        let is_large = |node: &Node| matches!(node.body, Body::File { data: Data::Host(_), .. });
        let large: Vec<Ino> = self.inodes.iter().filter(|(_, node)| is_large(node)).map(|(ino, _)| ino).collect();
        let path = self.journal.path().to_owned();
        let all_synced =
            large.len() >= MANY_FILES && nix::unistd::syncfs(std::fs::File::open(&path).at(&path)?).is_ok();
        // One file that fails must not keep the others, or the journal, off the disk.
        let mut outcome = Ok(());
        for ino in large {
            let Some(file) = self.host_sync(ino)? else { continue };
            let synced = if all_synced { file.check_written() } else { file.sync() };
            // A file that is marked incomplete has been reported already.
            if synced.is_err() && !self.node(ino)?.is_incomplete() {
                self.note_failed_sync(ino);
                outcome = synced;
            }
        }
        self.journal.sync().and(outcome).at(&path)
    }

    /// Whether loading the inode from the base again would lose anything.
    fn has_local_state(&self, node: &Node) -> bool {
        let usual_perm = match node.body {
            Body::Symlink(_) => 0o777,
            Body::File { .. } if !node.attr.is_executable() => self.inodes.defaults.perm & 0o666,
            _ => self.inodes.defaults.perm,
        };
        let is_marked = |(dir, name): &(Ino, _)| self.dir(*dir).is_ok_and(|dir| dir.marks.contains_key(name));
        node.links.len() != 1
            || node.links.iter().any(is_marked)
            || node.has_local_bytes()
            || node.extra.is_some()
            || node.anchor().is_some_and(|anchor| *anchor != Anchor::Inherited)
            || (node.attr.perm, node.attr.uid, node.attr.gid)
                != (usual_perm, self.inodes.defaults.uid, self.inodes.defaults.gid)
            || node.attr.mtime > self.inodes.base_moved_at
    }

    fn worth_keeping(&self) -> HashSet<Ino> {
        let seeds = self.inodes.iter().filter(|(_, node)| node.journaled && self.has_local_state(node));
        let (mut unsure, mut kept) = (seeds.map(|(ino, _)| ino).chain([Ino::ROOT]).collect::<Vec<_>>(), HashSet::new());
        while let Some(ino) = unsure.pop() {
            if let Ok(node) = self.node(ino)
                && kept.insert(ino)
            {
                unsure.extend(node.links.iter().map(|(dir, _)| *dir));
            }
        }
        kept
    }

    pub(in crate::workcopy) fn compact(&mut self) -> Result<()> {
        let (path, kept) = (self.journal.path().to_owned(), self.worth_keeping());
        let mut journal = Journal::begin(&path)?;
        failpoint("compact.begun");
        let mut write = || {
            let moved = self.write_state(&mut journal, &kept).at(&path)?;
            failpoint("compact.written");
            journal.install()?;
            Ok::<_, crate::Error>(moved)
        };
        let moved = write().inspect_err(|_| _ = Journal::abandon(&path))?;

        failpoint("compact.installed");
        self.journal = journal;
        self.compaction.weighed = self.journal.len();
        for (ino, node) in self.inodes.iter_mut() {
            node.journaled = kept.contains(&ino);
        }
        for (ino, index, position) in moved {
            if let Ok(Node { body: Body::File { data: Data::Journal(extents), .. }, .. }) = self.inodes.node_mut(ino) {
                extents[index].position = position;
            }
        }
        self.journal.sync().at(&path)
    }

    /// Gives the new position of each extent.
    fn write_state(&self, journal: &mut Journal, kept: &HashSet<Ino>) -> std::io::Result<Vec<(Ino, usize, u64)>> {
        let nodes = || kept.iter().filter_map(|ino| Some((*ino, self.node(*ino).ok()?)));
        let (mut moved, mut flushed) = (Vec::new(), 0);
        let mut put = |record: Record, payload: &[u8]| {
            let position = journal.append(&record, payload);
            if position > flushed + CHUNK {
                flushed = position;
                journal.flush()?;
            }
            Ok::<_, std::io::Error>(position)
        };
        put(Record::Base { commit: self.inodes.base, at: self.inodes.base_moved_at }, &[])?;
        put(Record::Submitted(self.inodes.submitted), &[])?;
        for (ino, node) in nodes() {
            for record in introduce(ino, node) {
                put(record, &[])?;
            }
            for (index, &Extent { offset, len, position }) in extents(node).iter().enumerate() {
                let mut bytes = vec![0; len as usize];
                self.journal.read(position, &mut bytes)?;
                moved.push((ino, index, put(Record::Write { ino, offset, len }, &bytes)?));
            }
        }
        for (ino, node) in nodes() {
            for (dir, name) in node.links.iter().cloned() {
                put(Record::Link { dir, name, child: Some(ino) }, &[])?;
            }
            for (name, mark) in node.dir().into_iter().flat_map(|dir| &dir.marks) {
                put(Record::Mark { dir: ino, name: name.clone(), mark: Some(mark.clone()) }, &[])?;
            }
        }
        for (path, conflicts) in self.conflicts.by_path() {
            put(Record::Conflicts { path: path.clone(), conflicts: conflicts.clone() }, &[])?;
        }
        // Bytes that the old journal has lost must not be given a good checksum in the new one.
        self.journal.check_intact()?;
        Ok(moved)
    }
}

fn extents(node: &Node) -> &[Extent] {
    if let Body::File { data: Data::Journal(extents), .. } = &node.body { extents } else { &[] }
}
