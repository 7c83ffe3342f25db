//! What becomes of a run's work: it is committed or proposed, and the run is then kept or removed.

use section::api::GetProposal;
use section::api::working_copy::{self, Committed, Proposed, Status, StatusReport};
use section::records::ProposalState;
use section::{Code, Error, Result};
use section_mountd::Handle;
use serde::Deserialize;

use crate::claimed::{ClaimedRun, detach, remove};

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sharing {
    Commit,
    Propose,
}

pub enum Shared {
    Committed(Box<Committed>),
    Proposed(Box<Proposed>),
}

/// What a run that is kept still holds.
pub struct KeptWork {
    pub status: StatusReport,
    /// Its private `.git` has commits or stashes.
    pub has_git_commits: bool,
}

impl KeptWork {
    fn is_empty(&self) -> bool {
        let status = &self.status;
        let has_files =
            status.dirty || status.ignored.len() + status.unreadable.len() + status.withheld_ignored_count > 0;
        !has_files && !self.has_git_commits
    }
}

/// A run is removed on the strength of its status, so that must not miss a change.
fn full_status(copy: &mut Handle) -> Result<StatusReport> {
    copy.rescan()?;
    copy.perform(Status)
}

impl ClaimedRun<'_> {
    /// Returns `None` if there was nothing to share.
    pub(crate) fn share(&self, copy: &mut Handle, how: Sharing, summary: String) -> Result<Option<Shared>> {
        if !full_status(copy)?.dirty {
            return Ok(None);
        }
        let shared = match how {
            Sharing::Propose => self.propose(copy, summary),
            Sharing::Commit => {
                self.adopt_outside_edits()?;
                commit(copy, summary)
            }
        };
        match shared {
            Ok(shared) => Ok(Some(shared)),
            Err(error) if error.code() == Code::EmptyCommit => Ok(None),
            Err(error) => Err(with_next_step(error, &self.run.name)),
        }
    }

    fn propose(&self, copy: &mut Handle, summary: String) -> Result<Shared> {
        let replaces = match self.proposal_state() {
            Some(ProposalState::Open) => self.run.proposal.map(|id| id.to_string()),
            _ => None,
        };
        let done = copy.perform(working_copy::Propose { summary, only: Vec::new(), replaces })?;
        self.run.note_proposal(self.runner.home, Some(done.proposal.proposal_id))?;
        Ok(Shared::Proposed(done.into()))
    }

    fn proposal_state(&self) -> Option<ProposalState> {
        let proposal = self.run.proposal?.to_string();
        self.starter.call(GetProposal { fs: self.run.fs_id, proposal }).ok().map(|it| it.state)
    }

    /// Ends a run whose proposal has been merged, unless it holds more than that.
    pub(crate) fn finish_if_merged(&self) -> Result<()> {
        if !matches!(self.proposal_state(), Some(ProposalState::Merged { .. })) {
            return Ok(());
        }
        self.run.renew_rights(&self.starter, false)?;
        let mut copy = self.open_detached()?;
        if let Some(copy) = &mut copy {
            copy.perform(working_copy::Sync)?;
        }
        self.run.note_proposal(self.runner.home, None)?;
        self.keep_or_remove(copy)?;
        Ok(())
    }

    /// Lists what the run holds, and detaches its working copy even if that fails.
    pub(crate) fn list_and_detach(&self, mut copy: Handle) -> Result<KeptWork> {
        let status = full_status(&mut copy);
        drop(copy);
        detach(self.runner.home, &self.run)?;
        let (mut status, git) = (status?, self.private_git());
        if git.dir.exists() {
            // A run that was killed left its mount point.
            status.ignored.retain(|path| path != ".git");
        }
        Ok(KeptWork { status, has_git_commits: git.has_commits() })
    }

    /// Removes a run that holds nothing, and returns what any other holds.
    pub(crate) fn keep_or_remove(&self, copy: Option<Handle>) -> Result<Option<KeptWork>> {
        if let Some(copy) = copy {
            let work = self.list_and_detach(copy)?;
            if !work.is_empty() {
                return Ok(Some(work));
            }
        }
        remove(self.runner.home, &self.run)?;
        Ok(None)
    }
}

fn commit(copy: &mut Handle, summary: String) -> Result<Shared> {
    let done = copy.perform(working_copy::Commit { summary, sync: true, only: Vec::new() })?;
    done.landed.check_materialized()?;
    Ok(Shared::Committed(done.into()))
}

/// The usual next steps are for a working copy that is attached, which a kept run's is not.
fn with_next_step(error: Error, name: &str) -> Error {
    match error.code() {
        Code::MergeConflict => {
            error.next(format!("section run --name {name} -- section fs resolve PATH --take ours|theirs|edited"))
        }
        Code::ReviewRequired => error.next(format!("section runs propose {name} -m TEXT")),
        Code::GrantDenied if error.detail("rule").is_some_and(|rule| rule == "outside-scope") => error
            .next(format!("resume with `section run --name {name}`, to remove that path or with a wider `--scope`")),
        _ => error,
    }
}
