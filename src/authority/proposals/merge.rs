//! Landing a proposal. The authority works out the changes, so whoever merges can add none, and signs only for them.

use serde_json::json;

use super::assessment::Assessment;
use crate::api::{
    Landed, ListLanded, Merge, MergePlan, MergedProposal, PlanMerge, Step, Submit, check_open, stale_base,
};
use crate::authority::access::Access;
use crate::authority::pages::{Page, PagedHandler};
use crate::authority::replay::Replay;
use crate::authority::{Context, Handler, OpenFs};
use crate::base::ids::{CommitId, ProposalId};
use crate::control::Tx;
use crate::policy::action::Action;
use crate::policy::review::Unmet;
use crate::records::{Commit, EventKind, Proposal, ProposalState, Review, changes_hash};
use crate::staging::{StagedChange, Staging};
use crate::{Code, Error, RepoPath, Result};

/// Gives what lets a proposal land on `head`, or why it may not.
pub(in crate::authority) fn review(
    tx: &Tx<'_>,
    fs: &OpenFs,
    access: &Access,
    id: ProposalId,
    head: Option<CommitId>,
) -> Result<Review> {
    let row = tx.proposal(fs.id, &id.to_string())?;
    check_open(row.proposal.proposal_id, row.state)?;
    let assessment = Assessment::new(tx, fs, &row.proposal);
    assessment.check_step(access, Step::Merge)?;
    let (verdicts, unmet) = assessment.assess(access.rules()?, head)?;
    let (code, next) = match unmet.first() {
        None => {
            let verdicts =
                verdicts.into_iter().filter(|(_, counts)| *counts).map(|(stored, _)| stored.signed).collect();
            return Ok(Review { proposal: row.proposal, verdicts });
        }
        Some(Unmet::Author | Unmet::Conflict { .. }) => {
            (Code::GrantDenied, "reject it, or grant its author again".to_owned())
        }
        Some(Unmet::Approvals { .. }) => (
            Code::ReviewRequired,
            format!("have a reviewer run `section proposal approve {} {}`", fs.name(), id.short()),
        ),
        Some(Unmet::CheckFailed { .. }) => {
            (Code::ReviewRequired, format!("`section proposal show {} {}` has its output", fs.name(), id.short()))
        }
        Some(Unmet::CheckMissing { name } | Unmet::CheckStale { name }) => {
            (Code::ReviewRequired, format!("wait for `section gate run {} --check {name} -- CMD`", fs.name()))
        }
    };
    let reasons = unmet.iter().map(Unmet::to_string).collect::<Vec<_>>().join("; ");
    let error =
        Error::new(code, format!("{} cannot be merged: {reasons}", id.short())).with("proposal_id", id).next(next);
    Err(if code == Code::GrantDenied { error.with("rule", "author-lapsed") } else { error }.with("waiting_for", unmet))
}

/// Runs in the transaction that accepts `commit`, so two merges cannot both get through.
pub(in crate::authority) fn conclude(
    cx: &Context<'_>,
    tx: &Tx<'_>,
    fs: &OpenFs,
    access: &Access,
    recorded: &Review,
    commit: &Commit,
) -> Result<()> {
    let id = recorded.proposal.proposal_id;
    if review(tx, fs, access, id, commit.parent_commit_id)? != *recorded {
        return Err(Error::new(Code::MetadataWriteConflict, "the proposal's review changed during its merge"));
    }
    tx.close_proposal(fs.id, id, ProposalState::Merged { commit_id: commit.commit_id }, Some(commit.height))?;
    let data = json!({ "summary": commit.summary, "commit_id": commit.commit_id, "principal_agent_id": cx.caller.principal() });
    tx.append_event(fs.id, EventKind::ProposalMerged, cx.caller.agent, id, data)
}

/// Gives the proposal, the head, and the changes that would land it there.
fn prepare(cx: &Context<'_>, staging: &Staging, word: &str) -> Result<(Proposal, Option<CommitId>, Vec<StagedChange>)> {
    let (proposal, head) = cx.reading(staging.fs, |tx, fs, access| {
        let (id, head) = (tx.proposal(fs.id, word)?.proposal.proposal_id, tx.fs(fs.id)?.head);
        Ok((review(tx, fs, access, id, head)?.proposal, head))
    })?;
    let id = proposal.proposal_id;
    let replay = Replay { authority: cx, staging, from: proposal.base_commit_id, to: Some(id.snapshot()), onto: head };
    let changes = replay.run().map_err(|error| match error.code() {
        Code::MergeConflict => error.next(format!(
            "its author can sync and resolve, in its working copy or its run, and propose again with `--replaces {}`",
            id.short()
        )),
        _ => error,
    })?;
    if changes.is_empty() {
        return Err(Error::new(Code::EmptyCommit, format!("the head has all of {} already", id.short()))
            .next("reject or withdraw it"));
    }
    Ok((proposal, head, changes))
}

impl Handler for PlanMerge {
    fn run(self, cx: &Context<'_>) -> Result<MergePlan> {
        cx.control().read(|tx| cx.admit(tx, self.fs, Action::Read))?;
        let (proposal, _, changes) = prepare(cx, &Staging::create(cx.home, self.fs)?, &self.proposal)?;
        let Proposal { proposal_id, base_commit_id, summary, .. } = proposal;
        Ok(MergePlan {
            proposal_id,
            base_commit_id,
            summary,
            changes_hash: changes_hash(changes.iter().map(AsRef::as_ref)),
        })
    }
}

impl Handler for Merge {
    fn run(self, cx: &Context<'_>) -> Result<Landed> {
        cx.control().read(|tx| cx.admit(tx, self.fs, Action::Read))?;
        let Self { fs, commit, signature, .. } = self;
        let staging = Staging::create_as(cx.home, fs, commit)?;
        let (Proposal { base_commit_id: base, summary, .. }, head, changes) =
            prepare(cx, &staging, &self.proposal.to_string())?;
        if changes_hash(changes.iter().map(AsRef::as_ref)) != self.changes_hash {
            return Err(stale_base(fs, base, head));
        }
        let snapshot = staging.write_manifest(base, &changes)?;
        Submit { fs, commit, base, summary, changes, snapshot, signature, rebase: true, adopt: false }
            .land(cx, Some(self.proposal))
    }
}

impl PagedHandler for ListLanded {
    fn fill(&self, cx: &Context<'_>, page: &mut Page<Self::Item>) -> Result<()> {
        cx.reading(self.fs, |tx, fs, access| {
            let height = |commit| tx.commit(fs.id, commit).map(|commit| commit.height);
            let span = (fs.commit_under(tx, self.after)?.map_or(Ok(0), height)?, height(self.up_to)?);
            for row in tx.proposals_merged(fs.id, cx.caller.installation, span)? {
                let ProposalState::Merged { commit_id } = row.state else { continue };
                let base = fs.root(tx, row.proposal.base_commit_id)?;
                let changes = fs.store.diff(access, base, row.proposal.root_tree, &RepoPath::root())?;
                if !page
                    .push(MergedProposal { commit: commit_id, changes: changes.iter().map(|it| it.change()).collect() })
                {
                    break;
                }
            }
            Ok(())
        })
    }
}
