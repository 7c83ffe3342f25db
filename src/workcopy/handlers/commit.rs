//! Committing a working copy, and bringing it up to the head.

use std::collections::BTreeSet;

use rayon::prelude::*;

use super::{Effect, FrozenWork, Handler};
use crate::api::Diff;
use crate::api::GetReadScope;
use crate::api::working_copy::{Commit, Committed, Sync, Synced};
use crate::api::{CommitView, GetCommit};
use crate::api::{Landed, Repair, Repaired, check_summary, stale_base};
use crate::api::{ListLanded, MergedProposal};
use crate::base::error::Context;
use crate::base::failpoint::failpoint;
use crate::base::ids::CommitId;
use crate::base::limits;
use crate::base::text::{count, printable, some_of};
use crate::client::Draft;
use crate::records::{Materialization, PathRecord};
use crate::source::{Displaced, NO_PROGRESS};
use crate::staging::{Content, StagedChange, Staging};
use crate::store::change::is_dir;
use crate::store::{Change, Kind};
use crate::workcopy::WorkingCopy;
use crate::workcopy::table::{Consistency, Current, Tolerance, Work};
use crate::{Code, Error, RepoPath, Result};

/// Each further attempt follows a merge with a commit that changed the same file in the meantime.
const ATTEMPTS: usize = 64;
/// Fewer files than this are staged on one thread.
const FEW: usize = 64;

impl FrozenWork<'_> {
    /// Keeps what lies within `only`, with the new directories that lead there and the removals that make room for it.
    fn select(&mut self, only: &[RepoPath]) -> Result<()> {
        if only.is_empty() {
            return Ok(());
        }
        let path_of = |work: &Work| RepoPath::lossy(&work.path);
        let changed: BTreeSet<RepoPath> = self.work.iter().map(path_of).collect();
        for wanted in only.iter().filter(|wanted| !wanted.is_root()) {
            wanted.check_committable()?;
            if !changed.range(wanted..).next().is_some_and(|next| next.is_within(wanted))
                && self.copy.table.with(|table| table.find(wanted))?.is_none()
            {
                return Err(wanted.unknown("this working copy"));
            }
        }
        let only = only.iter().collect();
        let is_wanted = |path: &RepoPath| path.is_within_any(&only);
        let arriving: Vec<RepoPath> =
            self.work.iter().filter(|work| work.new.is_some()).map(path_of).filter(is_wanted).collect();
        self.work.retain(|work| {
            let path = path_of(work);
            let leads_there = || {
                arriving
                    .get(arriving.partition_point(|other| *other <= path))
                    .is_some_and(|next| next.is_beneath(&path))
            };
            is_wanted(&path) || (work.kind() == Kind::Dir && !is_dir(&work.old) && leads_there())
        });
        Ok(())
    }

    pub(super) fn stage(&self, outlines: Vec<Change>, staging: &Staging) -> Result<Vec<StagedChange>> {
        let base = self.copy.table().base();
        let stage_one = |(work, mut change): (&Work, Change)| {
            let content = match &work.new {
                Some(Current::Local { file, executable, .. }) => {
                    let patcher = self.copy.upstream.client.patcher(staging.fs, base, &change);
                    let added = staging.add_patched(self.copy.read_snapshot(file), file.size, *executable, patcher);
                    let (entry, content) = added.at(staging.dir())?;
                    if let Some(hash) = entry.version() {
                        self.copy.table().note_hash(file, hash);
                    }
                    change.new = Some(entry);
                    Some(content)
                }
                Some(Current::Known(_, origin)) => origin.clone().map(Content::Copy),
                None => None,
            };
            Ok(StagedChange { change, content })
        };
        let mut staged: Vec<StagedChange> = match outlines.len() {
            0..FEW => self.work.iter().zip(outlines).map(stage_one).collect::<Result<_>>()?,
            _ => self.work.par_iter().zip(outlines).map(stage_one).collect::<Result<_>>()?,
        };
        staged.retain(|staged| staged.change.old != staged.change.new);
        failpoint("commit.staged");
        // This is the last chance: a commit or a proposal that has been sent off is seen through.
        self.copy.check_not_cancelled()?;
        Ok(staged)
    }
}

impl WorkingCopy {
    /// The work within `only` and its outlines, unless it is plain already that it would be refused. The authority checks
    /// it all again.
    pub(super) fn freeze_for_sharing(
        &self,
        only: &[RepoPath],
        as_proposal: bool,
    ) -> Result<(FrozenWork<'_>, Vec<Change>)> {
        self.check_no_conflicts()?;
        let mut frozen = self.freeze_work(Tolerance::Strict, Consistency::Instant)?;
        frozen.select(only)?;
        frozen.drop_unchanged()?;
        let withheld = frozen.withhold()?;
        if withheld > 0 {
            return Err(Error::new(
                Code::AudienceDenied,
                format!("this commit holds {} that the room may not see", count(withheld, "path")),
            )
            .next("commit the rest with `--only PATH`, or attach outside the room"));
        }
        limits::check_changes(frozen.work.iter().map(|work| (&work.path[..], work.new.is_some())))?;
        let outlines =
            frozen.work.iter().map(|work| Ok(work.outline(work.checked_path()?))).collect::<Result<Vec<_>>>()?;
        match self.refusals(&outlines, as_proposal)?.into_iter().next() {
            Some((_, refusal)) => Err(refusal),
            None => Ok((frozen, outlines)),
        }
    }
}

impl Commit {
    fn attempt(&self, copy: &WorkingCopy) -> Result<Committed> {
        let (client, fs) = (&copy.upstream.client, copy.record.fs_id);
        let head = client.call(GetReadScope(fs))?.head;
        let interrupted = copy.finish_submitted()?;
        if !copy.landed_up_to(head)?.is_empty() {
            return Err(stale_base(fs, copy.table().base(), head));
        }
        let (frozen, outlines) = copy.freeze_for_sharing(&self.only, false)?;
        if outlines.is_empty() {
            return copy.finish_interrupted(head, interrupted);
        }
        let base = copy.table().base();
        if head != base && !self.sync {
            return Err(stale_base(fs, base, head));
        }

        let staging = Staging::create(client.home.dir(), fs)?;
        let changes = frozen.stage(outlines, &staging)?;
        let mut warnings = Vec::new();
        if !frozen.on_disk.unreadable.is_empty() {
            let paths: Vec<String> = frozen.on_disk.unreadable.iter().map(printable).collect();
            warnings.push(format!("what cannot be read was passed over: {}", some_of(&paths)));
        }
        drop(frozen);
        let paths = changes.iter().map(|staged| PathRecord::from(&staged.change)).collect();
        copy.table.with(|table| table.set_submitted(Some(staging.commit)))?;
        failpoint("commit.noted");
        let landed = client.submit(
            Draft { staging, base, summary: &self.summary, changes, rebase: self.sync, adopt: false },
            NO_PROGRESS,
        )?;
        failpoint("commit.answered");
        let finished = copy.advance_over_own(landed.commit.commit_id, landed.commit.parent_commit_id);
        if let Err(error) = finished {
            warnings.push(format!("the commit stands, but this working copy does not show it yet: {error}"));
        }
        let conflicts = copy.conflict_lines().0;
        Ok(Committed { landed, paths, conflicts, warnings })
    }
}

impl Handler for Commit {
    const EFFECT: Effect = Effect::Changes;

    fn name_displaced(committed: &mut Committed, displaced: Vec<Displaced>) {
        committed.landed.outside.displaced.extend(displaced);
    }

    fn run(self, copy: &WorkingCopy) -> Result<Committed> {
        check_summary(&self.summary)?;
        copy.check_writable()?;
        for _ in 1..ATTEMPTS {
            match self.attempt(copy) {
                Err(error) if self.sync && error.code() == Code::StaleBase => {
                    let synced = Sync.run(copy)?;
                    if synced.from == synced.to {
                        return Err(error);
                    }
                }
                outcome => return outcome,
            }
        }
        self.attempt(copy)
    }
}

impl Handler for Sync {
    const EFFECT: Effect = Effect::Changes;

    fn name_displaced(synced: &mut Synced, displaced: Vec<Displaced>) {
        synced.displaced = displaced;
    }

    fn run(self, copy: &WorkingCopy) -> Result<Synced> {
        copy.check_writable()?;
        let head = copy.upstream.client.call(GetReadScope(copy.record.fs_id))?.head;
        copy.finish_submitted()?;
        if head != copy.table().base() {
            copy.check_no_conflicts()?;
        }
        // Each merge is a stop on the way, so that what later commits did to its changes is not undone from here.
        let stops = copy.landed_up_to(head)?.into_iter().map(|merged| (Some(merged.commit), merged.changes));
        let mut all = Synced { from: copy.table().base(), ..Synced::default() };
        for (to, proposed) in stops.chain([(head, Vec::new())]) {
            copy.check_not_cancelled()?;
            let step = copy.advance_over_theirs(to, proposed)?;
            all = Synced {
                from: all.from,
                changed_count: all.changed_count + step.changed_count,
                merged: [all.merged, step.merged].concat(),
                ..step
            };
            if copy.conflict_lines().1 > 0 {
                break;
            }
        }
        copy.try_release_snapshots();
        Ok(all)
    }
}

impl WorkingCopy {
    pub(super) fn check_writable(&self) -> Result<()> {
        if self.record.at.is_some() {
            return Err(Error::invalid("this is a read-only view").next("attach without `--at` to make changes"));
        }
        Ok(())
    }

    pub(super) fn check_no_conflicts(&self) -> Result<()> {
        let (shown, all) = self.conflict_lines();
        let paths: Vec<RepoPath> = shown.into_iter().map(|line| line.path).collect();
        if all == 0 {
            return Ok(());
        }
        Err(Error::new(
            Code::MergeConflict,
            format!("{} to resolve first: {}", count(all, "conflict"), some_of(&paths)),
        )
        .with("paths", paths))
    }

    pub(super) fn changes_from_base(&self, to: Option<CommitId>, within: RepoPath) -> Result<Vec<Change>> {
        let from = self.table().base();
        self.upstream.client.call(Diff::new(self.record.fs_id, from, to, within))
    }

    /// This working copy's own proposals that have been merged since its base, if it still holds any work.
    fn landed_up_to(&self, head: Option<CommitId>) -> Result<Vec<MergedProposal>> {
        let (after, may_hold_work) = {
            let table = self.table();
            (table.base(), table.may_hold_work())
        };
        match head {
            Some(up_to) if may_hold_work && head != after => {
                self.upstream.client.call(ListLanded { fs: self.record.fs_id, after, up_to })
            }
            _ => Ok(Vec::new()),
        }
    }

    pub(super) fn advance_over_theirs(&self, to: Option<CommitId>, landed: Vec<Change>) -> Result<Synced> {
        let from = self.table().base();
        let (changed_count, merged) = match to {
            Some(commit) if to != from => self.merge_changes_up_to(commit, &landed)?,
            _ => (0, Vec::new()),
        };
        Ok(Synced { from, to, changed_count, merged, conflicts: self.conflict_lines().0, displaced: Vec::new() })
    }

    /// Gives the count of changes, and the files that were merged as text.
    fn merge_changes_up_to(&self, to: CommitId, landed: &[Change]) -> Result<(usize, Vec<RepoPath>)> {
        loop {
            let scope_version = self.table().scope_version();
            let changes = self.changes_from_base(Some(to), RepoPath::root())?;
            let merged = self.table.with_merges(|table| {
                // The changes lack those to any file that has come into scope since they were listed.
                if table.scope_version() != scope_version {
                    return Ok(None);
                }
                table.advance_over_theirs(to, &changes, landed).map(Some)
            })?;
            if let Some(merged) = merged {
                return Ok((changes.len(), merged));
            }
        }
    }

    /// A rebased commit has others' commits between the base and itself.
    fn advance_over_own(&self, commit: CommitId, parent: Option<CommitId>) -> Result<()> {
        self.advance_over_theirs(parent, Vec::new())?;
        failpoint("commit.rebased");
        let changes = self.changes_from_base(Some(commit), RepoPath::root())?;
        Ok(self.table.with(|table| table.advance_over_own(commit, &changes))?)
    }

    /// Finds out what became of a commit that was sent off without an answer being taken in, as after a crash.
    /// Gives it if it was accepted.
    pub(super) fn finish_submitted(&self) -> Result<Option<CommitId>> {
        let Some(commit) = self.table().submitted() else { return Ok(None) };
        match self.upstream.client.call(GetCommit { fs: self.record.fs_id, name: commit.to_string() }) {
            Ok(accepted) => {
                self.advance_over_own(commit, accepted.parent_commit_id)?;
                Ok(Some(commit))
            }
            Err(error) if error.code() == Code::UnknownCommit => {
                self.table.with(|table| table.set_submitted(None))?;
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// For requests that only look, which must work while the journal cannot be written.
    pub(super) fn try_finish_submitted(&self) -> Result<()> {
        match self.finish_submitted() {
            Err(error) if error.code() == Code::IoError => {
                tracing::warn!("the last commit is not taken in yet: {error}")
            }
            other => _ = other?,
        }
        Ok(())
    }

    /// There is nothing to commit. If that is because this commit was cut short after it was accepted, sees it through.
    fn finish_interrupted(&self, head: Option<CommitId>, interrupted: Option<CommitId>) -> Result<Committed> {
        let (client, fs) = (&self.upstream.client, self.record.fs_id);
        let view = |commit: CommitId| client.call(GetCommit { fs, name: commit.to_string() });
        let is_own_and_pending = |head: &CommitView| {
            head.actor_agent_id == self.record.agent_id && head.materialization_state == Materialization::Pending
        };
        let repaired = head
            .map(view)
            .transpose()?
            .filter(is_own_and_pending)
            .map(|head| client.call(Repair { fs, commit: Some(head.commit_id) }));
        let Repaired { commit_id: finished, outside } = repaired.transpose()?.unwrap_or_default();
        let commit =
            view(interrupted.or(finished).ok_or_else(|| Error::new(Code::EmptyCommit, "there is nothing to commit"))?)?;
        let changes = client.call(Diff {
            fs,
            from: commit.parent_commit_id,
            to: Some(commit.commit_id),
            within: RepoPath::root(),
            after: None,
        })?;
        let (paths, warnings) = (
            changes.iter().map(PathRecord::from).collect(),
            vec!["this finishes an earlier try that was cut short".to_owned()],
        );
        Ok(Committed { landed: Landed { commit, outside, failure: None }, paths, conflicts: Vec::new(), warnings })
    }
}
