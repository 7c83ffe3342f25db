//! Rewriting the journal to hold only what still matters, so that its size follows the live changes.

use std::collections::HashSet;
use std::io;

use super::Table;
use super::data::CHUNK;
use super::record::{Record, introduce};
use crate::Result;
use crate::base::error::Context;
use crate::base::failpoint::failpoint;
use crate::workcopy::host_files::Retired;
use crate::workcopy::journal::{Journal, SyncPoint};
use crate::workcopy::node::{Anchor, Body, Data, Extent, Ino, Node};
use crate::workcopy::overlay::Overlay;

/// A shorter journal is not worth rewriting.
const WORTH_IT: u64 = 1 << 20;
/// From this many large files on, one `syncfs` is cheaper than a sync of each.
const MANY_FILES: usize = 16;
/// About what an inode's records take.
const BYTES_PER_INODE: u64 = 150;
/// About what each range of an overlay takes.
const BYTES_PER_RANGE: u64 = 10;

/// The journal's length at the last call of [`Table::occasion_to_compact`], and when its waste was last weighed.
#[derive(Default)]
pub(super) struct Schedule {
    seen: u64,
    weighed: u64,
    /// Only one compaction may use the new journal's name.
    is_running: bool,
    /// The journal's waste may hold purged bytes, so it must go however little it is.
    pub is_owed: bool,
}

/// A new journal. It is written without the table's lock, and counts only if the old one has not grown meanwhile.
pub(in crate::workcopy) struct Compaction {
    old: SyncPoint,
    old_length: u64,
    kept: HashSet<Ino>,
    /// Each write comes with its place among its file's extents, and the position of its bytes.
    records: Vec<(Record, Option<(usize, u64)>)>,
    new: Journal,
}

impl Compaction {
    /// Afterwards the positions are those in the new journal.
    pub(in crate::workcopy) fn write(&mut self) -> Result<()> {
        failpoint("compact.begun");
        let path = self.new.path().to_owned();
        self.write_records().at(&path)?;
        failpoint("compact.written");
        self.new.finish().at(&path)
    }

    fn write_records(&mut self) -> io::Result<()> {
        let (mut bytes, mut flushed) = (Vec::new(), 0);
        for (record, extent) in &mut self.records {
            match (&*record, extent) {
                (Record::Write { len, .. } | Record::Patch { len, .. }, Some((_, position))) => {
                    bytes.resize(*len as usize, 0);
                    self.old.read(*position, &mut bytes)?;
                    *position = self.new.append(record, &bytes);
                }
                _ => _ = self.new.append(record, &[]),
            }
            if self.new.len() > flushed + CHUNK {
                self.new.flush()?;
                flushed = self.new.len();
            }
        }
        // Bytes that the old journal has lost must not be given a good checksum in the new one.
        self.old.check_intact()
    }
}

/// Why the journal is to be compacted now.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::workcopy) enum Occasion {
    Quiet,
    GrowingFast,
}

impl Table {
    /// Says whether the journal is mostly waste, and either quiet or growing fast.
    pub(in crate::workcopy) fn occasion_to_compact(&mut self) -> Result<Option<Occasion>> {
        if self.journal.flush().is_err() {
            self.host.delete_expendable().at(self.journal.path())?;
            self.journal.flush().at(self.journal.path())?;
        }
        let length = self.journal.len();
        let is_quiet = std::mem::replace(&mut self.compaction.seen, length) == length;
        if self.compaction.is_owed && !self.compaction.is_running {
            return Ok(Some(Occasion::GrowingFast));
        }
        if length > WORTH_IT
            && !self.compaction.is_running
            && length != self.compaction.weighed
            && (is_quiet || length > 2 * self.compaction.weighed + 64 * WORTH_IT)
        {
            self.compaction.weighed = length;
            let weigh = |node: &Node| BYTES_PER_INODE + extents(node).iter().map(|extent| extent.len).sum::<u64>();
            let nodes: u64 = self.worth_keeping().iter().filter_map(|ino| self.node(*ino).ok()).map(weigh).sum();
            let weigh = |it: &Overlay| it.patched_bytes() + BYTES_PER_RANGE * it.underlay.ranges.len() as u64;
            if 2 * (nodes + self.inodes.overlays.values().map(weigh).sum::<u64>()) < length {
                return Ok(Some(if is_quiet { Occasion::Quiet } else { Occasion::GrowingFast }));
            }
        }
        Ok(None)
    }

    pub(in crate::workcopy) fn begin_deleting(&mut self) -> Result<Option<Retired>> {
        Ok(self.host.begin_deleting(self.journal.sync_point().at(self.journal.path())?))
    }

    pub(in crate::workcopy) fn forget_deleted(&mut self, numbers: &[u64]) {
        self.host.forget(numbers);
    }

    fn tidy(&mut self) -> Result<()> {
        if self.occasion_to_compact()?.is_some() {
            self.compact()?;
        }
        if let Some(retired) = self.begin_deleting()? {
            self.host.forget(&retired.delete()?);
        }
        Ok(())
    }

    /// Leaves the working copy small and durable, as before the daemon stops. It stays usable.
    pub fn close(&mut self) -> Result<()> {
        self.compaction.seen = self.journal.len();
        if let Err(error) = self.tidy() {
            tracing::warn!("the journal stays as it is: {error}");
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

    /// Compacts without releasing the lock.
    pub(in crate::workcopy) fn compact(&mut self) -> Result<()> {
        let mut compaction = self.begin_compaction()?;
        let written = compaction.write();
        self.end_compaction(&mut compaction, written)?;
        self.journal.sync().at(self.journal.path())
    }

    pub(in crate::workcopy) fn begin_compaction(&mut self) -> Result<Compaction> {
        let (path, kept) = (self.journal.path().to_owned(), self.worth_keeping());
        let (old, new) = (self.journal.sync_point().at(&path)?, Journal::begin(&path)?);
        self.compaction.is_running = true;
        Ok(Compaction { old, old_length: self.journal.len(), records: self.state_as_records(&kept), kept, new })
    }

    /// Puts the new journal in force, if it was `written` and is still right. Then `compaction` holds the old one, and
    /// dropping that frees its blocks.
    pub(in crate::workcopy) fn end_compaction(
        &mut self,
        compaction: &mut Compaction,
        written: Result<()>,
    ) -> Result<()> {
        self.compaction.is_running = false;
        let is_current = self.journal.len() == compaction.old_length;
        let installed = if is_current { written.and_then(|()| compaction.new.install()) } else { written };
        if installed.is_err() || !is_current {
            // What is left is replaced by the next compaction.
            let _ = Journal::abandon(self.journal.path());
            return installed;
        }
        failpoint("compact.installed");
        std::mem::swap(&mut self.journal, &mut compaction.new);
        (self.compaction.weighed, self.compaction.is_owed) = (self.journal.len(), false);
        for (ino, node) in self.inodes.iter_mut() {
            node.journaled = compaction.kept.contains(&ino);
        }
        for (record, extent) in &compaction.records {
            if let (Record::Write { ino, .. }, Some((index, position))) = (record, extent)
                && let Ok(Node { body: Body::File { data: Data::Journal(extents), .. }, .. }) =
                    self.inodes.node_mut(*ino)
            {
                extents[*index].position = *position;
            } else if let (Record::Patch { ino, offset, len }, Some((_, position))) = (record, extent)
                && let Some(overlay) = self.inodes.overlays.get_mut(ino)
            {
                overlay.patch(*offset..offset + len, *position);
            }
        }
        Ok(())
    }

    fn state_as_records(&self, kept: &HashSet<Ino>) -> Vec<(Record, Option<(usize, u64)>)> {
        let nodes = || kept.iter().filter_map(|ino| Some((*ino, self.node(*ino).ok()?)));
        let base = Record::Base { commit: self.inodes.base, at: self.inodes.base_moved_at };
        let mut records = vec![(base, None), (Record::Submitted(self.inodes.submitted), None)];
        for (ino, node) in nodes() {
            records.extend(introduce(ino, node).map(|record| (record, None)));
            for (index, &Extent { offset, len, position }) in extents(node).iter().enumerate() {
                records.push((Record::Write { ino, offset, len }, Some((index, position))));
            }
            if let Some(overlay) = self.inodes.overlays.get(&ino) {
                let (file, ranges) = (overlay.underlay.file.clone(), overlay.underlay.ranges.iter().cloned().collect());
                records.push((Record::Overlay { ino, file, ranges }, None));
                for (index, Extent { offset, len, position }) in overlay.patches_from(0).enumerate() {
                    records.push((Record::Patch { ino, offset, len }, Some((index, position))));
                }
            }
        }
        for (ino, node) in nodes() {
            for (dir, name) in node.links.iter().cloned() {
                records.push((Record::Link { dir, name, child: Some(ino) }, None));
            }
            for (name, mark) in node.dir().into_iter().flat_map(|dir| &dir.marks) {
                records.push((Record::Mark { dir: ino, name: name.clone(), mark: Some(mark.clone()) }, None));
            }
        }
        for (path, conflicts) in self.conflicts.by_path() {
            records.push((Record::Conflicts { path: path.clone(), conflicts: conflicts.clone() }, None));
        }
        records
    }
}

fn extents(node: &Node) -> &[Extent] {
    if let Body::File { data: Data::Journal(extents), .. } = &node.body { extents } else { &[] }
}
