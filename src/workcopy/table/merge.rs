//! Moving the base: over the working copy's own commit, which changes nothing that can be seen, or over others' commits.

use std::collections::HashMap;
use std::sync::Arc;

use nix::errno::Errno;

use super::record::Record;
use super::{Conflict, ConflictKind, SLACK, Table};
use crate::RepoPath;
use crate::base::failpoint::failpoint;
use crate::base::ids::CommitId;
use crate::staging::Origin;
use crate::store::change::{Branch, branches, is_dir};
use crate::store::merge::{Merged, Ours, Resolution, resolve_path};
use crate::store::{Change, Entry};
use crate::workcopy::error::{FsError, FsResult};
use crate::workcopy::needs::{Answer, FileMerge, MergedFile, Need};
use crate::workcopy::node::{Anchor, Attr, Body, Ino, Name, Time};

impl Table {
    pub(in crate::workcopy) fn submitted(&self) -> Option<CommitId> {
        self.inodes.submitted
    }

    pub(in crate::workcopy) fn set_submitted(&mut self, commit: Option<CommitId>) -> FsResult<()> {
        self.edit(0, |table| {
            table.emit(Record::Submitted(commit));
            Ok(())
        })
    }

    pub(in crate::workcopy) fn may_hold_work(&self) -> bool {
        self.dir(Ino::ROOT).is_ok_and(|root| !root.marks.is_empty())
    }

    /// The caller holds the inode. If it never gets a name, it is freed, after a crash too.
    pub(in crate::workcopy) fn add_unnamed_file(&mut self) -> Ino {
        let ino = self.inodes.add_local(Body::empty_file(), 0o600);
        self.hold(ino);
        ino
    }

    /// Nobody can see this change, so it need not wait for a pause. The bytes stay in the journal whatever their size, so
    /// that they are as durable as the frame that names them.
    pub(in crate::workcopy) fn append_to_unnamed_file(&mut self, ino: Ino, bytes: &[u8]) -> FsResult<()> {
        let (offset, len) = (self.node(ino)?.size(), bytes.len() as u64);
        self.journal.reserve(SLACK + len)?;
        self.journal_inode(ino);
        self.emit_with(Record::Write { ino, offset, len }, bytes);
        Ok(self.journal.flush()?)
    }

    /// `changes` lead from the base to `commit`, which was made from this working copy.
    pub(in crate::workcopy) fn advance_over_own(&mut self, commit: CommitId, changes: &[Change]) -> FsResult<()> {
        self.edit(0, |table| {
            table.emit(Record::Base { commit: Some(commit), at: Time::now() });
            table.emit(Record::Submitted(None));
            absorb(table, Ino::ROOT, &RepoPath::root(), changes)
        })
    }

    /// Merges in the `changes` that lead from the base to `to`, in one frame, and gives the files that were merged as
    /// text. Local work that is still what the merged proposal `landed` made of it is no longer ours to keep.
    pub(in crate::workcopy) fn advance_over_theirs(
        &mut self,
        to: CommitId,
        changes: &[Change],
        landed: &[Change],
    ) -> FsResult<Vec<RepoPath>> {
        let mut plan = Plan {
            from: self.base(),
            to,
            now: Time::now(),
            landed: landed.iter().map(|change| (&change.path, &change.new)).collect(),
            file_merges: HashMap::new(),
            needs: Vec::new(),
        };
        self.edit(0, |table| plan.add_dir(table, Ino::ROOT, &RepoPath::root(), changes))?;
        if !plan.needs.is_empty() {
            return Err(FsError::Needs(plan.needs));
        }
        failpoint("sync.prepared");
        let merged = self.edit(SLACK + 256 * changes.len() as u64, |table| {
            table.emit(Record::Base { commit: Some(to), at: plan.now });
            let mut merge = TreeMerge { table, plan: &plan, merged_as_text: Vec::new() };
            merge.merge_dir(Ino::ROOT, &RepoPath::root(), changes)?;
            failpoint("sync.merged");
            Ok(merge.merged_as_text)
        })?;
        failpoint("sync.journaled");
        Ok(merged)
    }
}

/// Only the marks change, so whatever was done here since the snapshot is dirty afterwards.
fn absorb(table: &mut Table, dir: Ino, parent: &RepoPath, changes: &[Change]) -> FsResult<()> {
    for Branch { name, own, beneath } in branches(changes, parent.segments().count()) {
        let (path, name) = (parent.join(name), Name::from(name.as_bytes()));
        if let Some(change) = own {
            table.set_mark(dir, &name, change.new.clone(), false);
        }
        if let Some(child) = table.dir(dir)?.get(&name).filter(|child| table.is_dir(*child)) {
            if own.is_some_and(|change| is_dir(&change.new)) && table.dir(child)?.anchor == Anchor::Fresh {
                table.set_anchor(child, Anchor::Inherited);
            }
            if table.dir(child)?.anchor == Anchor::Inherited {
                absorb(table, child, &path, beneath)?;
                // It is still in place, yet gone from the base: the last of it that was in scope has been removed.
                if own.is_some_and(|change| !is_dir(&change.new)) {
                    table.set_anchor(child, Anchor::Fresh);
                    if table.dir(child)?.is_empty() {
                        table.swap(dir, &name, &path, None, None)?;
                        table.free_if_unused(child);
                    }
                }
            }
        }
        table.clear_mark_if_clean(dir, &name, &path)?;
    }
    Ok(())
}

/// All that a move over others' changes needs. It is gathered first, since that can fail and the move itself must not.
struct Plan<'a> {
    from: Option<CommitId>,
    to: CommitId,
    now: Time,
    /// This working copy proposed these entries, and they have been merged since.
    landed: HashMap<&'a RepoPath, &'a Option<Entry>>,
    file_merges: HashMap<RepoPath, Arc<Answer>>,
    needs: Vec<Need>,
}

impl Plan<'_> {
    fn before(&self, path: &RepoPath) -> Option<Origin> {
        self.from.map(|commit| Origin { commit, path: path.clone() })
    }

    fn after(&self, path: &RepoPath) -> Origin {
        Origin { commit: self.to, path: path.clone() }
    }

    fn file_merge(&self, path: &RepoPath) -> (&Merged, Option<Ino>) {
        match self.file_merges.get(path).map(Arc::as_ref) {
            Some(Answer::Merge(file)) => (&file.merged, file.text),
            _ => (&Merged::Unmergeable, None),
        }
    }

    /// Notes what is needed, so that one round fetches it for the whole tree. Gives `None` if anything is.
    fn unless_needed<T>(&mut self, outcome: FsResult<T>) -> FsResult<Option<T>> {
        match outcome {
            Err(FsError::Needs(needs)) => {
                self.needs.extend(needs);
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    /// This changes nothing that can be seen.
    fn add_dir(&mut self, table: &mut Table, dir: Ino, parent: &RepoPath, changes: &[Change]) -> FsResult<()> {
        let names = branches(changes, parent.segments().count()).map(|branch| branch.name.as_bytes());
        // A directory that was made here may get an anchor, and must not then take that for its own past.
        let is_fresh = table.dir(dir)?.anchor == Anchor::Fresh;
        if self.unless_needed(if is_fresh { table.load(dir) } else { table.load_names(dir, names) })?.is_none() {
            return Ok(());
        }
        for Branch { name, own, beneath } in branches(changes, parent.segments().count()) {
            let listing = table.dir(dir)?;
            let Some(child) = listing.get(name.as_bytes()) else { continue };
            match (listing.marks.get(name.as_bytes()).cloned(), own) {
                (Some(mark), _) if table.is_dir(child) => {
                    let path = parent.join(name);
                    if self.unless_needed(table.reanchor(child, &path, &mark))?.is_some() {
                        self.add_dir(table, child, &path, beneath)?;
                    }
                }
                (None, None) if table.is_dir(child) => self.add_dir(table, child, &parent.join(name), beneath)?,
                (Some(_), Some(change)) => self.add_file(table, child, change)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// Our side needs its hash in any case, and merging the file gives that too.
    fn add_file(&mut self, table: &mut Table, ours: Ino, change: &Change) -> FsResult<()> {
        let node = table.node(ours)?;
        if !matches!(node.body, Body::File { .. }) || node.is_incomplete() {
            return Ok(());
        }
        let need = Need::Merge(Box::new(FileMerge {
            path: change.path.clone(),
            ours,
            revision: node.revision,
            executable: node.attr.is_executable(),
            ancestor: self.before(&change.path).zip(change.old.clone()),
            theirs: change.new.clone().map(|entry| (self.after(&change.path), entry)),
        }));
        if let Some(answer) = self.unless_needed(table.answer(need))? {
            if let Answer::Merge(MergedFile { our_hash: Some(our_hash), .. }) = *answer
                && table.node(ours)?.has_local_bytes()
            {
                table.inodes.hashes.insert(ours, our_hash);
            }
            self.file_merges.insert(change.path.clone(), answer);
        }
        Ok(())
    }
}

/// A name in a directory that is at the same path as in the base.
struct Slot<'a> {
    dir: Ino,
    name: Name,
    path: &'a RepoPath,
}

struct TreeMerge<'a> {
    table: &'a mut Table,
    plan: &'a Plan<'a>,
    merged_as_text: Vec<RepoPath>,
}

impl TreeMerge<'_> {
    fn merge_dir(&mut self, dir: Ino, parent: &RepoPath, changes: &[Change]) -> FsResult<()> {
        for Branch { name, own, beneath } in branches(changes, parent.segments().count()) {
            let slot = Slot { dir, name: name.as_bytes().into(), path: &parent.join(name) };
            let listing = self.table.dir(dir)?;
            let (child, is_marked) = (listing.get(&slot.name), listing.marks.contains_key(&slot.name));
            match (own, child.filter(|child| self.table.is_dir(*child))) {
                (None, Some(child)) => self.merge_dir(child, slot.path, beneath)?,
                (None, None) => self.merge_into_removed_dir(&slot, child.is_some(), beneath)?,
                (Some(change), _) if !is_marked => self.take_theirs(&slot, change)?,
                (Some(change), Some(child)) => self.merge_with_our_dir(&slot, child, change, beneath)?,
                (Some(change), None) => self.merge_with_our_leaf(&slot, child, change)?,
            }
            self.table.clear_mark_if_clean(dir, &slot.name, slot.path)?;
        }
        Ok(())
    }

    fn add_conflict(&mut self, path: &RepoPath, kind: ConflictKind) {
        self.table.add_conflict(path, Conflict { kind, ours: None });
    }

    fn add_theirs(&mut self, entry: &Entry, anchor: Anchor) -> Ino {
        self.table.inodes.add_committed(entry, anchor, Some(self.plan.now))
    }

    /// The name becomes what the new base has, as a new inode, so that a program with the old one open sees no mix.
    fn take_theirs(&mut self, slot: &Slot<'_>, change: &Change) -> FsResult<()> {
        let new = change.new.as_ref().map(|entry| self.add_theirs(entry, Anchor::Inherited));
        self.replace(slot, new, change)
    }

    fn replace(&mut self, slot: &Slot<'_>, new: Option<Ino>, change: &Change) -> FsResult<()> {
        let old = self.table.dir(slot.dir)?.get(&slot.name);
        self.table.mark(slot.dir, &slot.name);
        self.table.swap(slot.dir, &slot.name, slot.path, new, self.plan.from)?;
        self.table.set_mark(slot.dir, &slot.name, change.new.clone(), false);
        if let Some(old) = old {
            self.table.free_if_unused(old);
        }
        Ok(())
    }

    /// They changed things inside a directory that we removed, or replaced with a file.
    fn merge_into_removed_dir(&mut self, slot: &Slot<'_>, is_replaced: bool, changes: &[Change]) -> FsResult<()> {
        let mut last_taken: Option<&RepoPath> = None;
        for change in changes {
            let Some(new) = &change.new else { continue };
            if last_taken.is_some_and(|dir| change.path.is_within(dir)) {
                continue;
            }
            if is_replaced {
                self.add_conflict(slot.path, ConflictKind::FileAgainstDirectory);
                break;
            }
            if let Resolution::Conflict(kind) = resolve_path(change, Ours::Absent) {
                self.add_conflict(&change.path, kind);
            } else {
                let ino = self.add_theirs(new, Anchor::Pinned(Arc::new(self.plan.after(&change.path))));
                self.table.place(&change.path, Some(ino))?;
                last_taken = Some(&change.path);
            }
        }
        Ok(())
    }

    fn merge_with_our_dir(&mut self, slot: &Slot<'_>, ours: Ino, change: &Change, beneath: &[Change]) -> FsResult<()> {
        if is_dir(&change.new) {
            self.table.set_anchor(ours, Anchor::Inherited);
        }
        self.merge_dir(ours, slot.path, beneath)?;
        if !is_dir(&change.new) {
            if is_dir(&change.old) && self.table.dir(ours)?.is_empty() {
                return self.take_theirs(slot, change);
            }
            self.table.set_anchor(ours, Anchor::Fresh);
            if change.new.is_some() {
                self.add_conflict(slot.path, ConflictKind::FileAgainstDirectory);
            }
        }
        self.table.set_mark(slot.dir, &slot.name, change.new.clone(), is_dir(&change.old));
        Ok(())
    }

    fn merge_with_our_leaf(&mut self, slot: &Slot<'_>, ours: Option<Ino>, change: &Change) -> FsResult<()> {
        let mut entry = None;
        if let Some(ours) = ours
            && !self.table.node(ours)?.is_incomplete()
        {
            entry = self.table.entry(ours);
        }
        let has_landed = entry.is_some() && entry != change.new && self.plan.landed.get(slot.path) == Some(&&entry);
        let our_side = match (ours, &entry) {
            (None, _) => Ours::Absent,
            (Some(_), None) => Ours::Unusable,
            (Some(_), Some(entry)) => Ours::Is(entry),
        };
        match if has_landed { Resolution::TakeTheirs } else { resolve_path(change, our_side) } {
            Resolution::TakeTheirs => return self.take_theirs(slot, change),
            Resolution::KeepOurs => {}
            Resolution::Conflict(kind) => self.add_conflict(slot.path, kind),
            Resolution::MergeFiles => {
                if let Some(new) = self.merge_files(slot.path, ours.ok_or(Errno::EIO)?, change)? {
                    return self.replace(slot, Some(new), change);
                }
            }
        }
        if let Some(ours) = ours {
            self.table.pin_to(ours, self.plan.before(slot.path));
        }
        self.table.set_mark(slot.dir, &slot.name, change.new.clone(), change.old.is_some());
        Ok(())
    }

    /// Gives the inode that is to take the place of ours, unless ours stays.
    fn merge_files(&mut self, path: &RepoPath, ours: Ino, change: &Change) -> FsResult<Option<Ino>> {
        let (our_attr, now) = (self.table.node(ours)?.attr, self.plan.now);
        match (self.plan.file_merge(path), &change.new) {
            ((Merged::Ours { executable }, _), _) => {
                self.table.emit(Record::Attr { ino: ours, attr: our_attr.with_executable(*executable) });
                self.table.invalidations.add_attr(ours);
                Ok(None)
            }
            ((Merged::Theirs { executable }, _), Some(theirs)) => {
                let new = self.add_theirs(theirs, Anchor::Inherited);
                let node = self.table.inodes.node_mut(new)?;
                node.attr = node.attr.with_executable(*executable);
                Ok(Some(new))
            }
            ((Merged::Text { executable, clean, .. }, Some(new)), _) => {
                let attr = Attr { atime: now, mtime: now, ctime: now, ..our_attr }.with_executable(*executable);
                self.table.journal_inode(new);
                self.table.emit(Record::Attr { ino: new, attr });
                if *clean {
                    self.merged_as_text.push(path.clone());
                } else {
                    self.table.add_conflict(path, Conflict { kind: ConflictKind::SameLines, ours: Some(ours) });
                }
                Ok(Some(new))
            }
            _ => {
                self.add_conflict(path, ConflictKind::Binary);
                Ok(None)
            }
        }
    }
}
