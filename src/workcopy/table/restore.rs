//! Putting a chosen version at a path: a commit's, or one side of a conflict.

use std::collections::HashSet;
use std::sync::Arc;

use nix::errno::Errno;

use super::record::Record;
use super::{Conflict, SLACK, Table};
use crate::api::working_copy::Take;
use crate::staging::Origin;
use crate::store::Entry;
use crate::workcopy::error::{FsError, FsResult};
use crate::workcopy::needs::{Answer, Need};
use crate::workcopy::node::{Anchor, Time};
use crate::{Code, Error, RepoPath};

pub(crate) fn in_the_way(obstacle: &RepoPath, path: &RepoPath) -> FsError {
    Error::new(Code::MergeConflict, format!("`{obstacle}` is uncommitted, and in the way of `{path}`"))
        .next("move it away first")
        .into()
}

impl Table {
    pub(super) fn add_conflict(&mut self, path: &RepoPath, conflict: Conflict) {
        let conflicts = [self.conflicts.at(path), &[conflict]].concat();
        self.emit(Record::Conflicts { path: path.clone(), conflicts });
    }

    /// Looks up a path, and loads the directory that is there, if any.
    pub(in crate::workcopy) fn load_path(&mut self, path: &RepoPath) -> FsResult<()> {
        match self.find(path)? {
            Some(ino) if self.is_dir(ino) => self.load(ino),
            _ => Ok(()),
        }
    }

    /// Makes each path what a commit has there, in one frame. A directory that is there already keeps what it holds.
    pub(in crate::workcopy) fn restore(&mut self, versions: &[(Origin, Option<Entry>)]) -> FsResult<()> {
        // Nothing may be needed, or be found in the way, once the frame has begun.
        let named: HashSet<&RepoPath> = versions.iter().map(|(origin, _)| &origin.path).collect();
        for (origin, entry) in versions {
            self.load_path(&origin.path)?;
            if let Some(entry) = entry {
                self.check_nothing_in_the_way(&origin.path, entry, &named)?;
            }
        }
        self.edit(SLACK + 256 * versions.len() as u64, |table| {
            // Children go first, so that a directory is emptied before it is looked at.
            for (origin, _) in versions.iter().rev().filter(|(_, entry)| entry.is_none()) {
                if let Some(found) = table.find(&origin.path)?
                    && table.dir(found).ok().is_none_or(|dir| dir.is_empty())
                {
                    table.place(&origin.path, None)?;
                }
            }
            for (origin, entry) in versions {
                let Some(entry) = entry else { continue };
                if !(entry.is_dir() && table.find(&origin.path)?.is_some_and(|ino| table.is_dir(ino))) {
                    let anchor = if entry.is_dir() { Anchor::Fresh } else { Anchor::Pinned(Arc::new(origin.clone())) };
                    let new = table.inodes.add_committed(entry, anchor, Some(Time::now()));
                    table.place(&origin.path, Some(new))?;
                }
            }
            Ok(())
        })
    }

    fn check_nothing_in_the_way(&mut self, path: &RepoPath, entry: &Entry, named: &HashSet<&RepoPath>) -> FsResult<()> {
        for above in path.ancestors().filter(|above| !named.contains(above)) {
            if self.find(&above)?.is_some_and(|ino| !self.is_dir(ino)) {
                return Err(in_the_way(&above, path));
            }
        }
        let mut replaced = Vec::new();
        if let Some(ino) = self.find(path)?
            && !entry.is_dir()
        {
            replaced.push((ino, path.clone()));
        }
        while let Some((ino, at)) = replaced.pop() {
            if !named.contains(&at) {
                return Err(in_the_way(&at, path));
            }
            if self.is_dir(ino) {
                self.load(ino)?;
                for (_, name, child) in self.dir(ino)?.after(0) {
                    replaced.push((child, at.join(&String::from_utf8_lossy(name))));
                }
            }
        }
        Ok(())
    }

    /// Settles the oldest conflict at a path.
    pub(in crate::workcopy) fn resolve(&mut self, path: &RepoPath, take: Take) -> FsResult<()> {
        let Some((&Conflict { ours, .. }, later)) = self.conflicts.at(path).split_first() else {
            return Err(Errno::ENOENT.into());
        };
        let mut conflicts = later.to_vec();
        let taken_side = if take == Take::Ours { ours } else { None };
        if taken_side.is_some() {
            // Taking our side takes all that was written to it.
            conflicts.retain(|other| other.ours != taken_side);
        }
        let shown = self.find(path)?;
        let theirs = if take == Take::Theirs { self.base_entry(path)? } else { None };

        self.edit(SLACK, |table| {
            if let Some(ours) = taken_side
                && shown != taken_side
            {
                table.place(path, Some(ours))?;
                table.invalidations.add_attr(ours);
            }
            if take == Take::Theirs {
                let add = |(origin, entry)| {
                    table.inodes.add_committed(&entry, Anchor::Pinned(Arc::new(origin)), Some(Time::now()))
                };
                let theirs = theirs.map(add);
                table.place(path, theirs)?;
                table.prune_above(path)?;
            }
            table.emit(Record::Conflicts { path: path.clone(), conflicts });
            if let Some(ours) = taken_side {
                table.conflicts.replaced.remove(&ours);
            }
            if let Some(ours) = ours {
                table.free_if_unused(ours);
            }
            Ok(())
        })
    }

    fn base_entry(&self, path: &RepoPath) -> FsResult<Option<(Origin, Entry)>> {
        let Some(commit) = self.base() else { return Ok(None) };
        let origin = Origin { commit, path: path.clone() };
        let Answer::Entry(entry) = &*self.answer(Need::Entry(origin.clone()))? else { return Err(Errno::EIO.into()) };
        Ok(entry.clone().map(|entry| (origin, entry)))
    }

    /// Removes the directories that the other side deleted, and that stayed only for the sake of `path`.
    fn prune_above(&mut self, path: &RepoPath) -> FsResult<()> {
        let dir = path.parent();
        if dir.is_root() {
            return Ok(());
        }
        let (Some(above), Some(ino)) = (self.find(&dir.parent())?, self.find(&dir)?) else { return Ok(()) };
        let mark = self.dir(above)?.marks.get(dir.name().as_bytes());
        let was_deleted_there = mark.is_some_and(|mark| mark.stays_tracked && mark.committed.is_none());
        if was_deleted_there && self.dir(ino).is_ok_and(|it| it.anchor == Anchor::Fresh && it.is_empty()) {
            self.place(&dir, None)?;
            self.prune_above(&dir)?;
        }
        Ok(())
    }
}
