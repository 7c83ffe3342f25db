//! Makes the changes between two states again on a third, merging with whatever happened there. A revert is this, and so
//! is the merge of a proposal. It sees only what its caller may, on either side of the network.

use std::collections::HashSet;

use super::{Context, Handler};
use crate::api::{Diff, FileRange, ListDirs, Lookup, Method, ReadFiles};
use crate::base::error::Context as _;
use crate::base::ids::{CommitId, FsId};
use crate::base::text::some_of;
use crate::staging::{Content, Origin, StagedChange, Staging};
use crate::store::change::is_dir;
use crate::store::merge::{Merged, Ours, Resolution, Side, merge_file, resolve_path};
use crate::store::{Change, Entry};
use crate::{Code, Error, RepoPath, Result};

/// This many of the longest paths fit in one request.
const PATHS_AT_ONCE: usize = 4096;

/// A way to the authority, for one caller.
pub(crate) trait Ask {
    fn call<C: Method + Handler>(&self, call: C) -> Result<C::Reply>;
    /// The whole of a file that is known to be small enough to hold.
    fn read(&self, fs: FsId, at: &Origin, size: u64) -> Result<Vec<u8>>;
}

impl Ask for Context<'_> {
    fn call<C: Method + Handler>(&self, call: C) -> Result<C::Reply> {
        self.answer(call)
    }

    fn read(&self, fs: FsId, at: &Origin, size: u64) -> Result<Vec<u8>> {
        ReadFiles { fs, ranges: vec![FileRange { at: at.clone(), offset: 0, len: size }] }.open(self)?.bytes(size)
    }
}

pub(crate) struct Replay<'a, A> {
    pub authority: &'a A,
    /// Takes the files that are merged as text. All other content is named by where it is.
    pub staging: &'a Staging,
    pub from: Option<CommitId>,
    pub to: Option<CommitId>,
    pub onto: Option<CommitId>,
}

impl<A: Ask> Replay<'_, A> {
    /// The changes to `onto`, in tree order, or a conflict.
    pub(crate) fn run(&self) -> Result<Vec<StagedChange>> {
        let wanted = self.authority.call(Diff::new(self.staging.fs, self.from, self.to, RepoPath::root()))?;
        let current = self.lookup(wanted.iter().map(|it| it.path.clone()).collect())?;
        let (mut changes, mut conflicts, mut removed) = (Vec::new(), Vec::new(), HashSet::new());
        // Children first, so that it is known whether a directory ends up empty.
        for (change, now) in wanted.into_iter().zip(current).rev().filter(|(change, now)| change.new != *now) {
            let stays = is_dir(&now) && self.names_in(&change.path)?.iter().any(|child| !removed.contains(child));
            match self.replay_path(&change, now)? {
                Some(_) if stays && change.new.is_none() => {}
                Some(staged) if !stays => {
                    removed.extend(staged.change.new.is_none().then_some(change.path));
                    changes.extend(Some(staged).filter(|it| it.change.old != it.change.new));
                }
                _ => conflicts.push(change.path),
            }
        }
        self.restore_parents(&mut changes, &mut conflicts)?;
        if conflicts.is_empty() {
            return Ok(changes);
        }
        conflicts.sort();
        let message = format!("later commits changed {} in ways that conflict", some_of(&conflicts));
        Err(Error::new(Code::MergeConflict, message).with("paths", conflicts))
    }

    fn lookup(&self, paths: Vec<RepoPath>) -> Result<Vec<Option<Entry>>> {
        let mut entries = Vec::new();
        for paths in paths.chunks(PATHS_AT_ONCE) {
            entries.extend(self.authority.call(Lookup {
                fs: self.staging.fs,
                commit: self.onto,
                paths: paths.to_vec(),
            })?);
        }
        Ok(entries)
    }

    fn names_in(&self, dir: &RepoPath) -> Result<Vec<RepoPath>> {
        let list = |commit| ListDirs::one(self.staging.fs, commit, dir.clone());
        let listed = self.onto.map(|onto| self.authority.call(list(onto))).transpose()?.unwrap_or_default();
        Ok(listed.iter().flat_map(|listed| &listed.entries).map(|(name, _)| dir.join(name)).collect())
    }

    /// `None` is a conflict.
    fn replay_path(&self, change: &Change, now: Option<Entry>) -> Result<Option<StagedChange>> {
        let with_mode = |entry: &Entry, executable| match *entry {
            Entry::File { hash, size, .. } => Entry::File { hash, size, executable },
            _ => entry.clone(),
        };
        let origin = |side: Side| {
            [self.from, self.onto, self.to][side as usize].map(|commit| Origin { commit, path: change.path.clone() })
        };
        let copy = |side| origin(side).map(Content::Copy);
        let read =
            |side, size| origin(side).map_or(Ok(Vec::new()), |at| self.authority.read(self.staging.fs, &at, size));
        let (new, content) =
            match (resolve_path(change, now.as_ref().map_or(Ours::Absent, Ours::Is)), &now, &change.new) {
                (Resolution::KeepOurs, ..) => (now.clone(), None),
                (Resolution::TakeTheirs, _, Some(Entry::File { .. })) => (change.new.clone(), copy(Side::Theirs)),
                (Resolution::TakeTheirs, ..) => (change.new.clone(), None),
                (Resolution::MergeFiles, Some(ours), Some(theirs)) => {
                    match merge_file(change.old.as_ref(), ours, theirs, read)? {
                        Merged::Ours { executable } => (Some(with_mode(ours, executable)), copy(Side::Ours)),
                        Merged::Theirs { executable } => (Some(with_mode(theirs, executable)), copy(Side::Theirs)),
                        Merged::Text { bytes, executable, clean: true } => Some(
                            self.staging
                                .add(bytes.as_slice(), bytes.len() as u64, executable)
                                .at(self.staging.dir())?,
                        )
                        .unzip(),
                        _ => return Ok(None),
                    }
                }
                _ => return Ok(None),
            };
        Ok(Some(StagedChange { change: Change { path: change.path.clone(), old: now, new }, content }))
    }

    /// A file that arrives may need directories that later commits removed. Leaves `changes` in tree order.
    fn restore_parents(&self, changes: &mut Vec<StagedChange>, conflicts: &mut Vec<RepoPath>) -> Result<()> {
        let named: HashSet<&RepoPath> = changes.iter().map(|it| &it.change.path).collect();
        let arriving = changes.iter().filter(|it| it.change.old.is_none()).flat_map(|it| it.change.path.ancestors());
        let paths: Vec<RepoPath> =
            arriving.filter(|dir| !named.contains(dir)).collect::<HashSet<_>>().into_iter().collect();
        for (found, path) in self.lookup(paths.clone())?.into_iter().zip(paths) {
            match found {
                None => changes
                    .push(StagedChange { change: Change { path, old: None, new: Some(Entry::Dir) }, content: None }),
                Some(Entry::Dir) => {}
                Some(_) => conflicts.push(path),
            }
        }
        changes.sort_by(|a, b| a.change.path.cmp(&b.change.path));
        Ok(())
    }
}
