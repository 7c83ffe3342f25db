//! Listing, comparing, sharing and discarding the work that runs have left.

use section::api::{Landed, check_summary};
use section::base::ids::{FsId, InstallationId, ProposalId};
use section::base::time::Millis;
use section::client::Client;
use section::diff::Comparison;
use section::policy::scope::Scope;
use section::{Code, Error, Result};
use section_mountd::Handle;
use serde::Serialize;

use crate::claimed::{ClaimedRun, remove};
use crate::finish::{KeptWork, Shared, Sharing};
use crate::runner::Runner;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RunState {
    Going,
    Kept,
    Proposed,
}

#[derive(Serialize)]
pub struct RunSummary {
    pub name: String,
    pub state: RunState,
    pub fs_id: FsId,
    pub fs_name: String,
    pub starter: String,
    #[serde(skip)]
    pub starter_installation_id: InstallationId,
    scope: Vec<Scope>,
    room: Option<String>,
    proposal_id: Option<ProposalId>,
    pub started_at_ms: Millis,
}

impl Runner<'_> {
    /// A gate's runs are left out.
    pub fn list(&self) -> Result<Vec<RunSummary>> {
        let (mounts, mut summaries) = (self.home.mounts()?, Vec::new());
        for run in self.home.runs()?.into_iter().filter(|run| !run.is_check) {
            let copy = mounts.iter().find(|copy| copy.installation_id == run.installation_id);
            let state = if copy.is_some_and(|copy| copy.attached) && self.home.claim_run(&run.name).is_err() {
                RunState::Going
            } else if run.proposal.is_some() {
                RunState::Proposed
            } else {
                RunState::Kept
            };
            summaries.push(RunSummary {
                state,
                fs_name: copy.map(|copy| copy.fs_name.clone()).unwrap_or_default(),
                starter: self.home.login_of(run.starter_installation_id)?.name,
                starter_installation_id: run.starter_installation_id,
                name: run.name,
                fs_id: run.fs_id,
                scope: run.scope,
                room: run.room,
                proposal_id: run.proposal,
                started_at_ms: run.started_at_ms,
            });
        }
        Ok(summaries)
    }

    /// Lets `look` read a run's uncommitted work, while the run has the rights for that. The run may still be going.
    pub fn compare<T>(&self, name: &str, look: impl FnOnce(Comparison<'_>) -> Result<T>) -> Result<T> {
        let claimed = match ClaimedRun::claim(self, name) {
            Err(error) if error.code() == Code::MountBusy => None,
            other => Some(other?),
        };
        if let Some(claimed) = &claimed {
            claimed.run.renew_rights(&claimed.starter, false)?;
        }
        let Some(copy) = self.find(name)?.working_copy(self.home)? else {
            return Err(Error::new(Code::NotAttached, "the run has no working copy yet").next("try again"));
        };
        look(Comparison::uncommitted(Handle::open_without_mounting(self.home, &copy)?)?)
    }

    /// Commits or proposes a kept run's work. Returns that, and what the run still holds if it is still kept.
    pub fn share(&self, name: &str, how: Sharing, summary: String) -> Result<(Shared, Option<KeptWork>)> {
        check_summary(&summary)?;
        let claimed = ClaimedRun::claim(self, name)?;
        claimed.run.renew_rights(&claimed.starter, how == Sharing::Commit)?;
        let nothing = || {
            Error::new(Code::EmptyCommit, "the run holds nothing to share").next(format!("section runs discard {name}"))
        };
        let mut copy = claimed.open_detached()?.ok_or_else(nothing)?;
        let shared = claimed.share(&mut copy, how, summary)?.ok_or_else(nothing)?;
        Ok((shared, claimed.keep_or_remove(Some(copy))?))
    }

    pub fn discard(&self, name: &str) -> Result<()> {
        let run = self.find(name)?;
        let _claim = self.home.claim_run(name)?;
        if let Ok(starter) = run.connect_starter(self.home) {
            run.revoke_rights(&starter);
        }
        remove(self.home, &run)
    }

    /// Merges a proposal, and ends the run that made it if that run is in this home.
    pub fn merge_proposal(&self, client: &Client, fs: FsId, proposal: &str) -> Result<Landed> {
        let landed = client.merge(fs, proposal)?;
        landed.check_materialized()?;
        if let Some(review) = &landed.commit.review {
            self.finish_merged(|id| id == review.proposal_id)?;
        }
        Ok(landed)
    }

    /// Ends the runs whose proposals have been merged. A run that cannot be looked at now is left for the next time.
    pub fn finish_merged(&self, is_wanted: impl Fn(ProposalId) -> bool) -> Result<()> {
        for run in self.home.runs()?.iter().filter(|run| run.proposal.is_some_and(&is_wanted)) {
            if let Err(error) = ClaimedRun::claim(self, &run.name).and_then(|claimed| claimed.finish_if_merged()) {
                tracing::debug!("the run {} stays: {error}", run.name);
            }
        }
        Ok(())
    }
}
