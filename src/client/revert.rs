//! A new commit that undoes an earlier one, merged with whatever came since.

use std::collections::HashSet;

use super::merge::{Merged, Side, merge};
use super::{Client, Draft, NO_PROGRESS};
use crate::authority::commit::Landed;
use crate::authority::content::{Diff, GetSight, ListDirs, Lookup};
use crate::authority::history::CommitView;
use crate::base::error::Context;
use crate::base::ids::CommitId;
use crate::base::text::some_of;
use crate::staging::{Content, Origin, StagedChange, Staging};
use crate::store::change::is_dir;
use crate::store::{Change, Entry};
use crate::{Code, Error, RepoPath, Result};

impl Client {
    /// Changes nothing unless every path can be undone.
    pub fn revert(&self, target: &CommitView, summary: Option<&str>) -> Result<Landed> {
        let (fs, name) = (target.fs_id, target.commit_id.short());
        let Some(old_summary) = &target.summary else {
            return Err(Error::new(Code::GrantDenied, format!("{name} touches paths outside your scope"))
                .with("rule", "outside-scope"));
        };
        let head = self.call(GetSight(fs))?.head.unwrap_or(target.commit_id);
        let undoing = self.call(Diff {
            fs,
            from: Some(target.commit_id),
            to: target.parent_commit_id,
            within: RepoPath::root(),
        })?;
        let current =
            self.call(Lookup { fs, commit: Some(head), paths: undoing.iter().map(|it| it.path.clone()).collect() })?;

        let staging = Staging::create(self.home.dir(), fs)?;
        let (mut changes, mut conflicts, mut removed) = (Vec::new(), Vec::new(), HashSet::new());
        // Children first, so that it is known whether a directory ends up empty.
        for (undo, now) in undoing.into_iter().zip(current).rev().filter(|(undo, now)| undo.new != *now) {
            let origin = |commit| Origin { commit, path: undo.path.clone() };
            let stays = is_dir(&now) && {
                let listed =
                    self.call(ListDirs { fs, commit: head, dirs: vec![undo.path.clone()], more: 0, whole: false })?;
                listed
                    .iter()
                    .flat_map(|(_, children)| children)
                    .any(|(name, _)| !removed.contains(&undo.path.join(name)))
            };
            let sides = [target.commit_id, head, target.parent_commit_id.unwrap_or(head)].map(origin);
            match self.undo_path(&staging, &undo, now, sides)? {
                Some(_) if stays && undo.new.is_none() => {}
                Some(staged) if !stays => {
                    removed.extend(staged.change.new.is_none().then_some(undo.path));
                    changes.extend(Some(staged).filter(|it| it.change.old != it.change.new));
                }
                _ => conflicts.push(undo.path),
            }
        }
        self.restore_parents(&staging, head, &mut changes, &mut conflicts)?;
        if !conflicts.is_empty() {
            return Err(Error::new(
                Code::MergeConflict,
                format!("later commits changed {} in ways that {name} cannot be undone from", some_of(&conflicts)),
            )
            .with("paths", conflicts)
            .next(format!("edit them by hand, or run `section restore PATH --from {name}~1` and commit")));
        }
        if changes.is_empty() {
            return Err(Error::new(Code::EmptyCommit, format!("{name} is undone already")).next("nothing needs doing"));
        }
        let default = format!("Revert {name}: {}", old_summary.lines().next().unwrap_or_default());
        self.submit(
            Draft {
                staging,
                base: Some(head),
                summary: summary.unwrap_or(&default),
                changes,
                rebase: true,
                adopt: false,
            },
            NO_PROGRESS,
        )
    }

    /// `sides` are the path in the reverted commit, in the head, and before the reverted commit. `None` is a conflict.
    fn undo_path(
        &self,
        staging: &Staging,
        undo: &Change,
        now: Option<Entry>,
        sides: [Origin; 3],
    ) -> Result<Option<StagedChange>> {
        let with_mode = |entry: &Entry, executable| match *entry {
            Entry::File { hash, size, .. } => Entry::File { hash, size, executable },
            _ => entry.clone(),
        };
        let copy = |side: Side| Some(Content::Copy(sides[side as usize].clone()));
        let (new, content) = match (&now, &undo.new) {
            _ if now == undo.old => {
                (undo.new.clone(), copy(Side::Theirs).filter(|_| matches!(undo.new, Some(Entry::File { .. }))))
            }
            (Some(ours), Some(theirs)) => {
                match merge(undo.old.as_ref(), ours, theirs, |side, size| {
                    self.read(staging.fs, &sides[side as usize], size)
                })? {
                    Merged::Ours { executable } => (Some(with_mode(ours, executable)), copy(Side::Ours)),
                    Merged::Theirs { executable } => (Some(with_mode(theirs, executable)), copy(Side::Theirs)),
                    Merged::Text { bytes, executable, clean: true } => {
                        Some(staging.add(bytes.as_slice(), bytes.len() as u64, executable).at(staging.dir())?).unzip()
                    }
                    _ => return Ok(None),
                }
            }
            _ => return Ok(None),
        };
        Ok(Some(StagedChange { change: Change { path: undo.path.clone(), old: now, new }, content }))
    }

    /// A file that comes back may need directories that later commits removed. Leaves `changes` in tree order.
    fn restore_parents(
        &self,
        staging: &Staging,
        head: CommitId,
        changes: &mut Vec<StagedChange>,
        conflicts: &mut Vec<RepoPath>,
    ) -> Result<()> {
        let named: HashSet<&RepoPath> = changes.iter().map(|it| &it.change.path).collect();
        let above = changes.iter().filter(|it| it.change.new.is_some()).flat_map(|it| it.change.path.ancestors());
        let paths: Vec<RepoPath> =
            above.filter(|dir| !named.contains(dir)).collect::<HashSet<_>>().into_iter().collect();
        for (found, path) in
            self.call(Lookup { fs: staging.fs, commit: Some(head), paths: paths.clone() })?.into_iter().zip(paths)
        {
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
