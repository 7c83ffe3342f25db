//! Keeping the marks true: setting them before a change, and clearing them when a name matches its anchor again.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::record::{Record, introduce};
use super::{FsResult, Table};
use crate::RepoPath;
use crate::staging::Origin;
use crate::store::Entry;
use crate::store::change::is_dir;
use crate::workcopy::node::{Anchor, Body, Data, Ino, Mark, Name};

impl Table {
    /// Makes an inode, and the directories above it, known to the journal.
    pub(super) fn keep(&mut self, ino: Ino) {
        let (mut unknown, mut links) = (smallvec::SmallVec::<[Ino; 2]>::from_elem(ino, 1), Vec::new());
        while let Some(ino) = unknown.pop() {
            let Some(node) = self.nodes.get_mut(&ino).filter(|node| !node.journaled) else { continue };
            node.journaled = true;
            introduce(ino, node).for_each(|record| _ = self.journal.append(&record, &[]));
            unknown.extend(node.links.iter().map(|(dir, _)| *dir));
            links.extend(node.links.iter().map(|(dir, name)| Record::Link {
                dir: *dir,
                name: name.clone(),
                child: Some(ino),
            }));
        }
        links.iter().for_each(|record| _ = self.journal.append(record, &[]));
    }

    /// Notes that a name is about to change. Until now it has been what the anchor has, which becomes its shadow.
    pub(super) fn mark(&mut self, dir: Ino, name: &Name) {
        let mut next = Some((dir, name.clone()));
        while let Some((dir, name)) = next.take() {
            let Some(listing) = self.dir(dir).ok().filter(|listing| !listing.marks.contains_key(&name)) else { return };
            let child = listing.get(&name);
            let mark = Mark { shadow: child.and_then(|child| self.entry(child)), carried: false };
            self.keep(child.unwrap_or(dir));
            self.emit(Record::Mark { dir, name, mark: Some(mark) });
            next = self.nodes.get(&dir).and_then(|node| node.links.first().cloned());
        }
    }

    /// Notes that an inode is about to change, under each of its names.
    pub(super) fn mark_node(&mut self, ino: Ino) {
        self.keep(ino);
        let links = self.nodes.get(&ino).map(|node| node.links.clone()).unwrap_or_default();
        links.iter().for_each(|(dir, name)| self.mark(*dir, name));
        if links.is_empty() {
            self.note_late_write(ino);
        }
    }

    pub(super) fn set_shadow(&mut self, dir: Ino, name: &Name, shadow: Option<Entry>, carried: bool) {
        self.mark(dir, name);
        self.emit(Record::Mark { dir, name: name.clone(), mark: Some(Mark { shadow, carried }) });
    }

    pub(super) fn set_anchor(&mut self, ino: Ino, anchor: Anchor) {
        let record = Record::Anchor { ino, anchor };
        match self.nodes.get(&ino) {
            Some(node) if node.journaled => self.emit(record),
            _ => _ = self.apply(record, 0),
        }
    }

    pub(super) fn pin_to(&mut self, ino: Ino, origin: Option<Origin>) {
        if self.nodes.get(&ino).is_some_and(|node| node.anchor() == Some(&Anchor::Inherited)) {
            self.set_anchor(ino, origin.map_or(Anchor::Fresh, |origin| Anchor::Pinned(Arc::new(origin))));
        }
    }

    /// Ties an inode to its content before it leaves the place that the content is found by.
    pub(super) fn pin(&mut self, ino: Ino) -> FsResult<()> {
        self.origin(ino).map(|origin| self.pin_to(ino, origin))
    }

    /// Puts `child` under a name, or clears the name. What was there must be pinned.
    pub(super) fn put(&mut self, dir: Ino, name: &Name, child: Option<Ino>) -> FsResult<()> {
        self.mark(dir, name);
        child.into_iter().for_each(|child| self.keep(child));
        self.emit(Record::Link { dir, name: name.clone(), child });
        if child.is_none() && self.dir(dir)?.marks.get(name).is_some_and(|mark| mark.shadow.is_none()) {
            self.emit(Record::Mark { dir, name: name.clone(), mark: None });
        }
        Ok(())
    }

    /// Clears a mark if the name is what the base has at `path`, and lets go of any local copy of its bytes.
    pub(super) fn settle(&mut self, dir: Ino, name: &Name, path: &RepoPath) -> FsResult<bool> {
        let listing = self.dir(dir)?;
        let Some(Mark { shadow, .. }) = listing.marks.get(name) else { return Ok(true) };
        if let Some(child) = listing.get(name) {
            let node = self.node(child)?;
            let in_place = node.dir().is_none_or(|dir| dir.anchor == Anchor::Inherited && dir.marks.is_empty());
            if shadow.is_none() || self.entry(child) != *shadow || !in_place || node.is_incomplete() {
                return Ok(false);
            }
            if let (Some(Entry::File { hash, .. }), Some(commit)) = (shadow, self.base) {
                let shared = node.links.len() > 1;
                let anchor = if shared {
                    Anchor::Pinned(Arc::new(Origin { commit, path: path.clone() }))
                } else {
                    Anchor::Inherited
                };
                let data = Data::Committed { hash: *hash, anchor };
                self.keep(child);
                self.emit(Record::Data { ino: child, data });
            }
        } else if shadow.is_some() {
            return Ok(false);
        }
        self.emit(Record::Mark { dir, name: name.clone(), mark: None });
        Ok(true)
    }

    /// Makes a directory that was moved here, or made anew over a committed one, an overlay on what the base has at
    /// `path`. Its content does not change. Afterwards its marks are its difference from the base.
    pub(super) fn reanchor(&mut self, ino: Ino, path: &RepoPath, Mark { shadow, .. }: &Mark) -> FsResult<()> {
        let anchor = &self.dir(ino)?.anchor;
        if *anchor == Anchor::Inherited || (*anchor == Anchor::Fresh && !is_dir(shadow)) {
            return Ok(());
        }
        self.load(ino)?;
        let here = self.base.filter(|_| is_dir(shadow)).map(|commit| Origin { commit, path: path.clone() });
        let listing =
            self.upstream.list(here, false)?.into_iter().map(|(name, entry)| (Name::from(name.into_bytes()), entry));
        let mut shadows: BTreeMap<Name, Entry> = listing.collect();
        let old_marks = self.dir(ino)?.marks.clone();

        self.keep(ino);
        for (name, child) in self.dir(ino)?.children() {
            self.pin(child)?;
            self.keep(child);
            let carried = old_marks.get(&name).is_none_or(|mark| mark.carried || mark.shadow.is_some());
            self.emit(Record::Mark { mark: Some(Mark { shadow: shadows.remove(&name), carried }), dir: ino, name });
        }
        for name in old_marks.into_keys() {
            if self.dir(ino)?.get(&name).is_none() {
                self.emit(Record::Mark { dir: ino, name, mark: None });
            }
        }
        for (name, entry) in shadows {
            self.emit(Record::Mark { dir: ino, name, mark: Some(Mark { shadow: Some(entry), carried: false }) });
        }
        self.set_anchor(ino, if is_dir(shadow) { Anchor::Inherited } else { Anchor::Fresh });
        Ok(())
    }

    pub(super) fn is_dir(&self, ino: Ino) -> bool {
        self.nodes.get(&ino).is_some_and(|node| matches!(node.body, Body::Dir(_)))
    }
}
