//! Moving the base: over the working copy's own commit, which changes nothing that can be seen, or over others'.

use std::collections::HashMap;
use std::sync::Arc;

use super::record::Record;
use super::{Conflict, ConflictKind, FsResult, SLACK, Stale, Table};
use crate::RepoPath;
use crate::base::failpoint::failpoint;
use crate::base::ids::CommitId;
use crate::staging::Origin;
use crate::store::change::{Branch, branches, is_dir};
use crate::store::merge::{Merged, Side, merge};
use crate::store::{Change, Entry};
use crate::workcopy::node::{Anchor, Attr, Body, Ino, Name, Time};

/// One move over others' changes.
struct Move {
    from: Option<CommitId>,
    to: CommitId,
    now: Time,
    /// Worked out beforehand, since that can fail and the move itself must not.
    merges: HashMap<RepoPath, Merged>,
    merged: Vec<RepoPath>,
    /// What this working copy proposed at each path, and has been merged since.
    landed: HashMap<RepoPath, Option<Entry>>,
}

impl Move {
    fn has_landed(&self, path: &RepoPath, ours: &Option<Entry>) -> bool {
        self.landed.get(path) == Some(ours)
    }

    fn before(&self, path: &RepoPath) -> Option<Origin> {
        self.from.map(|commit| Origin { commit, path: path.clone() })
    }

    fn after(&self, path: &RepoPath) -> Origin {
        Origin { commit: self.to, path: path.clone() }
    }
}

/// A name in a directory that is at the same path as in the base.
struct Slot<'a> {
    dir: Ino,
    name: Name,
    path: &'a RepoPath,
}

impl Table {
    pub fn submitted(&self) -> Option<CommitId> {
        self.submitted
    }

    pub fn set_submitted(&mut self, commit: Option<CommitId>) -> FsResult<()> {
        self.edit(0, |table| {
            table.emit(Record::Submitted(commit));
            Ok(())
        })
    }

    /// `changes` lead from the base to `commit`, which was made from this working copy.
    pub fn advance_over_own(&mut self, commit: CommitId, changes: &[Change]) -> FsResult<()> {
        self.edit(0, |table| {
            table.emit(Record::Base { commit: Some(commit), at: Time::now() });
            table.emit(Record::Submitted(None));
            table.absorb(Ino::ROOT, &RepoPath::root(), changes)
        })
    }

    /// Only shadows change, so whatever was done here since the snapshot is dirty afterwards.
    fn absorb(&mut self, dir: Ino, parent: &RepoPath, changes: &[Change]) -> FsResult<()> {
        for Branch { name, own, beneath } in branches(changes, parent.segments().count()) {
            let (path, name) = (parent.join(name), Name::from(name.as_bytes()));
            if let Some(change) = own {
                self.set_shadow(dir, &name, change.new.clone(), false);
            }
            if let Some(child) = self.dir(dir)?.get(&name).filter(|child| self.is_dir(*child)) {
                if own.is_some_and(|change| is_dir(&change.new)) && self.dir(child)?.anchor == Anchor::Fresh {
                    self.set_anchor(child, Anchor::Inherited);
                }
                if self.dir(child)?.anchor == Anchor::Inherited {
                    self.absorb(child, &path, beneath)?;
                    // Still in place, yet gone from the base: the last of it that was in scope has been removed.
                    if own.is_some_and(|change| !is_dir(&change.new)) {
                        self.set_anchor(child, Anchor::Fresh);
                        if self.dir(child)?.is_empty() {
                            self.swap(dir, &name, &path, None, None)?;
                            self.release(child);
                        }
                    }
                }
            }
            self.settle(dir, &name, &path)?;
        }
        Ok(())
    }

    pub fn may_hold_work(&self) -> bool {
        self.dir(Ino::ROOT).is_ok_and(|root| !root.marks.is_empty())
    }

    /// Merges in the `changes` that lead from the base to `to`, in one frame. Gives the files merged as text. Local work
    /// that is still what `landed` made of it is no longer ours to keep.
    pub fn advance_over_theirs(
        &mut self,
        to: CommitId,
        changes: &[Change],
        landed: Vec<Change>,
    ) -> FsResult<Vec<RepoPath>> {
        let landed = landed.into_iter().map(|change| (change.path, change.new)).collect();
        let mut step =
            Move { from: self.base, to, now: Time::now(), merges: HashMap::new(), merged: Vec::new(), landed };

        self.edit(0, |table| table.prepare(Ino::ROOT, &RepoPath::root(), changes, &mut step))?;
        failpoint("sync.prepared");
        let text = |merged: &Merged| if let Merged::Text { bytes, .. } = merged { bytes.len() as u64 } else { 0 };
        self.edit(SLACK + 256 * changes.len() as u64 + step.merges.values().map(text).sum::<u64>(), |table| {
            table.emit(Record::Base { commit: Some(to), at: step.now });
            table.merge_dir(Ino::ROOT, &RepoPath::root(), changes, &mut step)?;
            failpoint("sync.merged");
            Ok(step.merged)
        })
        .inspect(|_| failpoint("sync.journaled"))
    }

    /// Does all the fetching. Changes nothing that can be seen.
    fn prepare(&mut self, dir: Ino, parent: &RepoPath, changes: &[Change], step: &mut Move) -> FsResult<()> {
        self.load(dir)?;
        for Branch { name, own, beneath } in branches(changes, parent.segments().count()) {
            let (path, listing) = (parent.join(name), self.dir(dir)?);
            let Some(child) = listing.get(name.as_bytes()) else { continue };
            match (listing.marks.get(name.as_bytes()).cloned(), own) {
                (Some(mark), _) if self.is_dir(child) => {
                    self.reanchor(child, &path, &mark)?;
                    self.prepare(child, &path, beneath, step)?;
                }
                (None, None) if self.is_dir(child) => self.prepare(child, &path, beneath, step)?,
                (Some(_), Some(change)) => {
                    self.hash(child)?;
                    let (Some(ours), Some(theirs)) = (self.entry(child), &change.new) else { continue };
                    let upstream = self.upstream.clone();
                    let merged =
                        merge(change.old.as_ref(), &ours, theirs, |side, size| match (side, step.before(&path)) {
                            (Side::Ours, _) => Ok(self.read_whole(child)?),
                            (Side::Ancestor, Some(before)) => upstream.client.read(upstream.fs, &before, size),
                            _ => upstream.client.read(upstream.fs, &step.after(&path), size),
                        });
                    let whole = !self.node(child)?.is_incomplete();
                    step.merges.insert(path, if whole { merged? } else { Merged::Unmergeable });
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn merge_dir(&mut self, dir: Ino, parent: &RepoPath, changes: &[Change], step: &mut Move) -> FsResult<()> {
        for Branch { name, own, beneath } in branches(changes, parent.segments().count()) {
            let slot = Slot { dir, name: name.as_bytes().into(), path: &parent.join(name) };
            let (child, marked) = (self.dir(dir)?.get(&slot.name), self.dir(dir)?.marks.contains_key(&slot.name));
            match (own, child.filter(|child| self.is_dir(*child))) {
                (None, Some(child)) => self.merge_dir(child, slot.path, beneath, step)?,
                (None, None) => self.merge_into_removed_dir(&slot, child.is_some(), beneath, step)?,
                (Some(change), _) if !marked => self.take_theirs(&slot, change, step)?,
                (Some(change), Some(child)) => self.merge_with_our_dir(&slot, child, change, beneath, step)?,
                (Some(change), None) => self.merge_with_our_leaf(&slot, child, change, step)?,
            }
            self.settle(dir, &slot.name, slot.path)?;
        }
        Ok(())
    }

    /// The name becomes what the new base has, as a new inode, so that a program with the old one open sees no mix.
    fn take_theirs(&mut self, slot: &Slot<'_>, change: &Change, step: &Move) -> FsResult<()> {
        let new = change.new.as_ref().map(|entry| self.add_committed(entry, Anchor::Inherited, Some(step.now)));
        self.replace(slot, new, change.new.clone(), step)
    }

    fn replace(&mut self, slot: &Slot<'_>, new: Option<Ino>, shadow: Option<Entry>, step: &Move) -> FsResult<()> {
        let old = self.dir(slot.dir)?.get(&slot.name);
        self.mark(slot.dir, &slot.name);
        self.swap(slot.dir, &slot.name, slot.path, new, step.from)?;
        self.set_shadow(slot.dir, &slot.name, shadow, false);
        old.into_iter().for_each(|old| self.release(old));
        Ok(())
    }

    /// Puts `new` under a name behind the kernel's back. What was there is pinned to `base`, and is left to release.
    pub(super) fn swap(
        &mut self,
        dir: Ino,
        name: &Name,
        path: &RepoPath,
        new: Option<Ino>,
        base: Option<CommitId>,
    ) -> FsResult<()> {
        let old = self.dir(dir)?.get(name);
        old.zip(new).map_or(Ok(()), |(old, new)| self.keep_local_mode(old, new))?;
        let mut leaving: Vec<(Ino, RepoPath)> = old.map(|old| (old, path.clone())).into_iter().collect();
        self.put(dir, name, new)?;
        while let Some((ino, path)) = leaving.pop() {
            self.pin_to(ino, base.map(|commit| Origin { commit, path: path.clone() }));
            for (name, child) in self.dir(ino).map(|dir| dir.children()).unwrap_or_default() {
                leaving.push((child, path.join(&String::from_utf8_lossy(&name))));
                self.keep(child);
                self.emit(Record::Link { dir: ino, name, child: None });
            }
            if let Ok(gone) = self.dir_mut(ino) {
                gone.loaded = true;
            } else if self.node(ino)?.links.is_empty() {
                self.displaced.insert(ino, path);
            }
            if Some(ino) != old {
                self.release(ino);
            }
        }
        self.stale.extend([Stale::Entry(dir, name.clone()), Stale::Listing(dir)]);
        self.touch(dir, Time::now())
    }

    /// A private file must not become public by being updated.
    fn keep_local_mode(&mut self, old: Ino, new: Ino) -> FsResult<()> {
        let is_file = |ino| matches!(self.node(ino).map(|node| &node.body), Ok(Body::File { .. }));
        if is_file(old) && is_file(new) && !self.node(new)?.journaled {
            let old = self.node(old)?.attr;
            let attr = &mut self.node_mut(new)?.attr;
            *attr = Attr {
                perm: old.with_executable(attr.is_executable()).perm & 0o777,
                uid: old.uid,
                gid: old.gid,
                ..*attr
            };
        }
        Ok(())
    }

    /// They changed things inside a directory that we removed, or replaced with a file.
    fn merge_into_removed_dir(
        &mut self,
        slot: &Slot<'_>,
        replaced: bool,
        changes: &[Change],
        step: &Move,
    ) -> FsResult<()> {
        let mut taken: Option<&RepoPath> = None;
        for change in changes {
            let Some(new) = change.new.as_ref().filter(|_| !taken.is_some_and(|dir| change.path.is_within(dir))) else {
                continue;
            };
            if replaced {
                self.add_conflict(slot.path, Conflict { kind: ConflictKind::FileAgainstDirectory, ours: None });
                break;
            } else if change.old.as_ref().is_some_and(|old| !old.is_dir() && !new.is_dir()) {
                self.add_conflict(&change.path, Conflict { kind: ConflictKind::DeletedHere, ours: None });
            } else {
                let ino = self.add_committed(new, Anchor::Pinned(Arc::new(step.after(&change.path))), Some(step.now));
                self.place(&change.path, Some(ino))?;
                taken = Some(&change.path);
            }
        }
        Ok(())
    }

    fn merge_with_our_dir(
        &mut self,
        slot: &Slot<'_>,
        ours: Ino,
        change: &Change,
        beneath: &[Change],
        step: &mut Move,
    ) -> FsResult<()> {
        if is_dir(&change.new) {
            self.set_anchor(ours, Anchor::Inherited);
        }
        self.merge_dir(ours, slot.path, beneath, step)?;
        if !is_dir(&change.new) {
            if is_dir(&change.old) && self.dir(ours)?.is_empty() {
                return self.take_theirs(slot, change, step);
            }
            self.set_anchor(ours, Anchor::Fresh);
            if change.new.is_some() {
                self.add_conflict(slot.path, Conflict { kind: ConflictKind::FileAgainstDirectory, ours: None });
            }
        }
        self.set_shadow(slot.dir, &slot.name, change.new.clone(), is_dir(&change.old));
        Ok(())
    }

    fn merge_with_our_leaf(
        &mut self,
        slot: &Slot<'_>,
        ours: Option<Ino>,
        change: &Change,
        step: &mut Move,
    ) -> FsResult<()> {
        let entry = ours
            .and_then(|ours| self.entry(ours))
            .filter(|_| !ours.is_some_and(|it| self.node(it).is_ok_and(|it| it.is_incomplete())));
        let conflict = match (ours, &change.old, &change.new) {
            (None, _, None) => None,
            (None, Some(old), Some(new)) if !old.is_dir() && !new.is_dir() => Some(ConflictKind::DeletedHere),
            (None, ..) => return self.take_theirs(slot, change, step),
            (Some(_), ..) if entry.is_some() && entry == change.new => None,
            (Some(_), ..) if entry.is_some() && (entry == change.old || step.has_landed(slot.path, &entry)) => {
                return self.take_theirs(slot, change, step);
            }
            (Some(_), old, None) => (!is_dir(old)).then_some(ConflictKind::DeletedThere),
            (Some(_), _, Some(Entry::Dir)) => Some(ConflictKind::FileAgainstDirectory),
            (Some(ours), _, Some(theirs)) => match step.merges.remove(slot.path) {
                Some(Merged::Ours { executable }) => {
                    self.emit(Record::Attr { ino: ours, attr: self.node(ours)?.attr.with_executable(executable) });
                    self.stale.push(Stale::Attr(ours));
                    None
                }
                Some(Merged::Theirs { executable }) => {
                    let new = self.add_committed(theirs, Anchor::Inherited, Some(step.now));
                    self.node_mut(new).map(|node| node.attr = node.attr.with_executable(executable))?;
                    return self.replace(slot, Some(new), change.new.clone(), step);
                }
                Some(Merged::Text { bytes, executable, clean }) => {
                    let attr = Attr { atime: step.now, mtime: step.now, ctime: step.now, ..self.node(ours)?.attr };
                    let new = self.add(attr.with_executable(executable), Body::empty_file());
                    self.keep(new);
                    self.emit_with(Record::Write { ino: new, offset: 0, len: bytes.len() as u64 }, &bytes);
                    match clean {
                        true => step.merged.push(slot.path.clone()),
                        false => {
                            self.add_conflict(slot.path, Conflict { kind: ConflictKind::SameLines, ours: Some(ours) })
                        }
                    }
                    return self.replace(slot, Some(new), change.new.clone(), step);
                }
                Some(Merged::Unmergeable) | None => Some(ConflictKind::Binary),
            },
        };
        ours.into_iter().for_each(|ours| self.pin_to(ours, step.before(slot.path)));
        conflict.into_iter().for_each(|kind| self.add_conflict(slot.path, Conflict { kind, ours: None }));
        self.set_shadow(slot.dir, &slot.name, change.new.clone(), change.old.is_some());
        Ok(())
    }
}
