//! Keeping the marks true: setting them before a change, and clearing them when a name matches its anchor again.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::record::{Record, introduce};
use super::{Conflict, ConflictKind, Table};
use crate::RepoPath;
use crate::staging::Origin;
use crate::store::Entry;
use crate::store::change::is_dir;
use crate::workcopy::error::FsResult;
use crate::workcopy::node::{Anchor, Data, Ino, Mark, Name};

impl Table {
    /// Makes an inode, and the directories above it, known to the journal.
    pub(super) fn journal_inode(&mut self, ino: Ino) {
        let (mut unknown, mut links) = (smallvec::SmallVec::<[Ino; 2]>::from_elem(ino, 1), Vec::new());
        while let Some(ino) = unknown.pop() {
            let Some(node) = self.inodes.node_mut(ino).ok().filter(|node| !node.journaled) else { continue };
            node.journaled = true;
            for record in introduce(ino, node) {
                self.journal.append(&record, &[]);
            }
            for (dir, name) in &node.links {
                unknown.push(*dir);
                links.push(Record::Link { dir: *dir, name: name.clone(), child: Some(ino) });
            }
        }
        for record in links {
            self.journal.append(&record, &[]);
        }
    }

    /// Notes that a name is about to change. Until now it has been what the anchor has, and its mark remembers that.
    pub(super) fn mark(&mut self, dir: Ino, name: &Name) {
        let mut next = Some((dir, name.clone()));
        while let Some((dir, name)) = next.take() {
            let Some(listing) = self.dir(dir).ok().filter(|listing| !listing.marks.contains_key(&name)) else { return };
            let child = listing.get(&name);
            let mark = Mark { committed: child.and_then(|child| self.entry(child)), stays_tracked: false };
            self.journal_inode(child.unwrap_or(dir));
            self.emit(Record::Mark { dir, name, mark: Some(mark) });
            next = self.inodes.first_link(dir).cloned();
        }
    }

    /// Notes that an inode is about to change, under each of its names.
    pub(super) fn mark_node(&mut self, ino: Ino) {
        self.journal_inode(ino);
        let links = self.node(ino).map(|node| node.links.clone()).unwrap_or_default();
        for (dir, name) in &links {
            self.mark(*dir, name);
        }
        // A program that still has a replaced inode open believes that it is writing to the path.
        if links.is_empty()
            && let Some(path) = self.conflicts.new_late_write(ino).cloned()
        {
            self.add_conflict(&path, Conflict { kind: ConflictKind::LateWrite, ours: Some(ino) });
        }
    }

    pub(super) fn set_mark(&mut self, dir: Ino, name: &Name, committed: Option<Entry>, stays_tracked: bool) {
        self.mark(dir, name);
        self.emit(Record::Mark { dir, name: name.clone(), mark: Some(Mark { committed, stays_tracked }) });
    }

    pub(super) fn set_anchor(&mut self, ino: Ino, anchor: Anchor) {
        let record = Record::Anchor { ino, anchor };
        if self.node(ino).is_ok_and(|node| node.journaled) {
            self.emit(record);
        } else {
            self.inodes.apply(record, 0);
        }
    }

    pub(super) fn pin_to(&mut self, ino: Ino, origin: Option<Origin>) {
        if self.node(ino).is_ok_and(|node| node.anchor() == Some(&Anchor::Inherited)) {
            self.set_anchor(ino, origin.map_or(Anchor::Fresh, |origin| Anchor::Pinned(Arc::new(origin))));
        }
    }

    /// Ties an inode to its content before it leaves the place that the content is found by.
    pub(super) fn pin(&mut self, ino: Ino) -> FsResult<()> {
        self.pin_to(ino, self.inodes.origin(ino)?);
        Ok(())
    }

    /// Puts `child` under a name, or clears the name. What was there must be pinned.
    pub(super) fn put(&mut self, dir: Ino, name: &Name, child: Option<Ino>) -> FsResult<()> {
        self.mark(dir, name);
        if let Some(child) = child {
            self.journal_inode(child);
        }
        self.emit(Record::Link { dir, name: name.clone(), child });
        if child.is_none() && self.dir(dir)?.marks.get(name).is_some_and(|mark| mark.committed.is_none()) {
            self.emit(Record::Mark { dir, name: name.clone(), mark: None });
        }
        Ok(())
    }

    /// Says whether the name is what the base has at `path`. If so, it loses its mark and any local copy of its bytes.
    pub(super) fn clear_mark_if_clean(&mut self, dir: Ino, name: &Name, path: &RepoPath) -> FsResult<bool> {
        let listing = self.dir(dir)?;
        let Some(Mark { committed, .. }) = listing.marks.get(name) else { return Ok(true) };
        if let Some(child) = listing.get(name) {
            let node = self.node(child)?;
            let is_in_place = node.dir().is_none_or(|dir| dir.anchor == Anchor::Inherited && dir.marks.is_empty());
            if committed.is_none() || self.entry(child) != *committed || !is_in_place || node.is_incomplete() {
                return Ok(false);
            }
            if let (Some(Entry::File { hash, .. }), Some(commit)) = (committed, self.base()) {
                let anchor = if node.links.len() > 1 {
                    Anchor::Pinned(Arc::new(Origin { commit, path: path.clone() }))
                } else {
                    Anchor::Inherited
                };
                let data = Data::Committed { hash: *hash, anchor };
                self.journal_inode(child);
                self.emit(Record::Data { ino: child, data });
            }
        } else if committed.is_some() {
            return Ok(false);
        }
        self.emit(Record::Mark { dir, name: name.clone(), mark: None });
        Ok(true)
    }

    /// Makes a directory that was moved here, or made anew over a committed one, an overlay on what the base has at
    /// `path`. Its content does not change. Afterwards its marks are its difference from the base.
    pub(super) fn reanchor(&mut self, ino: Ino, path: &RepoPath, mark: &Mark) -> FsResult<()> {
        let (anchor, is_dir_in_base) = (&self.dir(ino)?.anchor, is_dir(&mark.committed));
        if *anchor == Anchor::Inherited || (*anchor == Anchor::Fresh && !is_dir_in_base) {
            return Ok(());
        }
        self.load(ino)?;
        let mut in_base = BTreeMap::<Name, Entry>::new();
        if is_dir_in_base && let Some(commit) = self.base() {
            let listing = self.listing(Origin { commit, path: path.clone() }, false)?;
            in_base.extend(listing.into_iter().map(|(name, entry)| (name.into_bytes().into(), entry)));
        }
        let old_marks = self.dir(ino)?.marks.clone();

        self.journal_inode(ino);
        for (name, child) in self.dir(ino)?.children() {
            self.pin(child)?;
            self.journal_inode(child);
            let stays_tracked = old_marks.get(&name).is_none_or(Mark::is_tracked);
            let mark = Mark { committed: in_base.remove(&name), stays_tracked };
            self.emit(Record::Mark { dir: ino, name, mark: Some(mark) });
        }
        for name in old_marks.into_keys() {
            if self.dir(ino)?.get(&name).is_none() {
                self.emit(Record::Mark { dir: ino, name, mark: None });
            }
        }
        for (name, entry) in in_base {
            let mark = Mark { committed: Some(entry), stays_tracked: false };
            self.emit(Record::Mark { dir: ino, name, mark: Some(mark) });
        }
        self.set_anchor(ino, if is_dir_in_base { Anchor::Inherited } else { Anchor::Fresh });
        Ok(())
    }
}
