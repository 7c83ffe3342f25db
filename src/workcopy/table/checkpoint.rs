//! Rewriting the journal to hold only what still matters, so that its size follows the live changes.

use std::collections::HashSet;

use super::Table;
use super::data::CHUNK;
use super::record::{Record, introduce};
use crate::Result;
use crate::base::error::Context;
use crate::base::failpoint::failpoint;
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
pub(super) struct Tidied {
    seen: u64,
    weighed: u64,
}

impl Table {
    /// Deletes retired files, and checkpoints when the journal is mostly waste and either quiet or growing fast.
    pub fn tidy(&mut self) -> Result<()> {
        if self.journal.flush().is_err() {
            self.host.remove_expendable().at(self.journal.path())?;
            self.journal.flush().at(self.journal.path())?;
        }
        let length = self.journal.len();
        let is_quiet = std::mem::replace(&mut self.tidied.seen, length) == length;
        if length > WORTH_IT
            && length != self.tidied.weighed
            && (is_quiet || length > 2 * self.tidied.weighed + 64 * WORTH_IT)
        {
            self.tidied.weighed = length;
            let weigh = |node: &Node| BYTES_PER_INODE + extents(node).iter().map(|extent| extent.len).sum::<u64>();
            if 2 * self.worth_keeping().iter().filter_map(|ino| self.node(*ino).ok()).map(weigh).sum::<u64>() < length {
                self.checkpoint()?;
            }
        }
        if !self.host.retired.is_empty() {
            self.journal.sync().at(self.journal.path())?;
            failpoint("compact.retiring");
            while let Some(number) = self.host.retired.pop() {
                self.host.remove(number).at(self.host.path(number))?;
            }
        }
        Ok(())
    }

    /// Leaves the working copy small and durable, as before the daemon stops. It stays usable.
    pub fn close(&mut self) -> Result<()> {
        self.tidied.seen = self.journal.len();
        if let Err(error) = self.tidy() {
            tracing::warn!("the journal stays as it is: {error}");
        }
        let large: Vec<Ino> = self
            .nodes
            .iter()
            .filter(|(_, node)| matches!(node.body, Body::File { data: Data::Host(_), .. }))
            .map(|(ino, _)| *ino)
            .collect();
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
            Body::File { .. } if !node.attr.is_executable() => self.defaults.perm & 0o666,
            _ => self.defaults.perm,
        };
        let is_marked = |(dir, name): &(Ino, _)| self.dir(*dir).is_ok_and(|dir| dir.marks.contains_key(name));
        node.links.len() != 1
            || node.links.iter().any(is_marked)
            || node.has_local_bytes()
            || node.extra.is_some()
            || node.anchor().is_some_and(|anchor| *anchor != Anchor::Inherited)
            || (node.attr.perm, node.attr.uid, node.attr.gid) != (usual_perm, self.defaults.uid, self.defaults.gid)
            || node.attr.mtime > self.base_moved_at
    }

    fn worth_keeping(&self) -> HashSet<Ino> {
        let seeds = self.nodes.iter().filter(|(_, node)| node.journaled && self.has_local_state(node));
        let (mut unsure, mut kept) =
            (seeds.map(|(ino, _)| *ino).chain([Ino::ROOT]).collect::<Vec<_>>(), HashSet::new());
        while let Some(ino) = unsure.pop() {
            if let Some(node) = self.nodes.get(&ino).filter(|_| kept.insert(ino)) {
                unsure.extend(node.links.iter().map(|(dir, _)| *dir));
            }
        }
        kept
    }

    pub(super) fn checkpoint(&mut self) -> Result<()> {
        let (path, kept) = (self.journal.path().to_owned(), self.worth_keeping());
        let mut journal = Journal::begin(&path)?;
        failpoint("compact.begun");
        let written = self
            .write_state(&mut journal, &kept)
            .at(&path)
            .inspect(|_| failpoint("compact.written"))
            .and_then(|moved| journal.install().map(|()| moved));
        let moved = written.inspect_err(|_| _ = Journal::abandon(&path))?;

        failpoint("compact.installed");
        self.journal = journal;
        self.tidied.weighed = self.journal.len();
        self.nodes.iter_mut().for_each(|(ino, node)| node.journaled = kept.contains(ino));
        for (ino, index, position) in moved {
            if let Ok(Node { body: Body::File { data: Data::Journal(extents), .. }, .. }) = self.node_mut(ino) {
                extents[index].position = position;
            }
        }
        self.journal.sync().at(&path)
    }

    /// Gives the new position of each extent.
    fn write_state(&self, journal: &mut Journal, kept: &HashSet<Ino>) -> std::io::Result<Vec<(Ino, usize, u64)>> {
        let nodes = || kept.iter().filter_map(|ino| Some((*ino, self.nodes.get(ino)?)));
        let (mut moved, mut flushed) = (Vec::new(), 0);
        let mut put = |record: Record, payload: &[u8]| {
            let position = journal.append(&record, payload);
            if position > flushed + CHUNK {
                flushed = position;
                journal.flush()?;
            }
            Ok::<_, std::io::Error>(position)
        };
        put(Record::Base { commit: self.base, at: self.base_moved_at }, &[])?;
        put(Record::Submitted(self.submitted), &[])?;
        for (ino, node) in nodes() {
            introduce(ino, node).try_for_each(|record| put(record, &[]).map(drop))?;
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
        for (path, conflicts) in &self.conflicts {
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
