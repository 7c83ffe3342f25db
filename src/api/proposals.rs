//! Changes that wait for review, and the rules of that review.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Landed, Paged, Request, Submit, array_struct};
use crate::base::hash::Hash;
use crate::base::ids::{AgentId, CommitId, FsId, ProposalId};
use crate::base::time::Millis;
use crate::policy::review::{SignedVerdict, Unmet};
use crate::policy::rights::Rule;
use crate::policy::scope::Scope;
use crate::policy::signing::Signature;
use crate::records::ProposalState;
use crate::store::Change;
use crate::{Code, Error, Result};

/// Stores changes for review. The proposal's id has the digits of `submit.commit`.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Propose {
    pub submit: Submit,
    /// An open proposal of the same author's, which this closes.
    pub replaces: Option<String>,
}

impl Request for Propose {
    type Reply = ProposalView;
}

/// A proposal. The optional fields are withheld when it touches a path that the reader cannot see.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ProposalView {
    pub proposal_id: ProposalId,
    pub fs_id: FsId,
    #[serde(flatten)]
    pub state: ProposalState,
    /// This is the `seq` of the event that announced the proposal.
    pub seq: u64,
    pub agent_id: AgentId,
    pub agent_name: String,
    pub actor_agent_id: AgentId,
    pub actor_name: String,
    pub base_commit_id: Option<CommitId>,
    pub created_at_ms: Millis,
    pub replaces: Option<ProposalId>,
    pub summary: Option<String>,
    pub path_count: Option<usize>,
    pub changes_hash: Option<Hash>,
    /// Its files can no longer be read.
    pub freed: bool,
    pub reviews: Vec<ReviewLine>,
    pub checks: Vec<CheckView>,
    /// This is empty once it is closed. Only [`GetProposal`] looks for conflicts.
    pub waiting_for: Vec<Unmet>,
    /// This is what the reader has the right to do to it.
    pub allows: Vec<Step>,
}

/// An approval or a rejection.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ReviewLine {
    pub agent_id: AgentId,
    pub agent_name: String,
    pub approved: bool,
    pub comment: Option<String>,
    pub at_ms: Millis,
    /// Its signer has since lost the right to it.
    pub lapsed: bool,
}

/// The result of a check.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CheckView {
    pub name: String,
    pub agent_name: String,
    pub passed: bool,
    pub onto_commit_id: Option<CommitId>,
    /// Proposed code can print any file, so this is only for those who may read them all.
    pub output: Option<String>,
    pub at_ms: Millis,
    pub lapsed: bool,
}

/// Finds a proposal by its id, or by a prefix of that.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GetProposal {
    pub fs: FsId,
    pub proposal: String,
}

impl Request for GetProposal {
    type Reply = ProposalView;
}

/// Lists proposals, newest first, and at most five hundred of them.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListProposals {
    pub fs: FsId,
    /// If this is set, closed proposals are listed too.
    pub all: bool,
    /// The `seq` of the last one that was listed.
    pub before: Option<u64>,
    pub limit: u64,
}

impl Paged for ListProposals {
    type Item = ProposalView;

    fn skip(&mut self, proposals: &[ProposalView]) {
        self.before = proposals.last().map(|last| last.seq);
        self.limit = self.limit.min(PROPOSALS_PER_PAGE).saturating_sub(proposals.len() as u64);
    }
}

/// One request lists at most this many proposals.
pub(crate) const PROPOSALS_PER_PAGE: u64 = 500;

/// Gives the review rules.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GetRules(pub FsId);

impl Request for GetRules {
    type Reply = RulesView;
}

/// The review rules, as a reader may see them.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct RulesView {
    pub protect: Vec<Scope>,
    /// Some globs were left out, because they name paths that the reader cannot see.
    pub protect_withheld: bool,
    pub approvals: usize,
    pub required_checks: BTreeSet<String>,
    pub allow_stale_checks: bool,
}

/// What another agent can do to an open proposal.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema, strum::EnumIter)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    Approve,
    Reject,
    Check,
    Merge,
}

/// Approves or rejects a proposal, or reports a check's result.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SubmitVerdict {
    pub signed: SignedVerdict,
    /// For a check, this is the end of its output.
    #[serde(default)]
    pub output: String,
}

impl Request for SubmitVerdict {
    type Reply = ProposalView;
}

/// Closes a proposal of the caller's own.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Withdraw {
    pub fs: FsId,
    pub proposal: String,
}

impl Request for Withdraw {
    type Reply = ProposalView;
}

/// Refuses what a merge would refuse, and otherwise gives what the caller must sign for it.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PlanMerge {
    pub fs: FsId,
    pub proposal: String,
}

impl Request for PlanMerge {
    type Reply = MergePlan;
}

/// What the caller signs to merge a proposal.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct MergePlan {
    pub proposal_id: ProposalId,
    pub base_commit_id: Option<CommitId>,
    pub summary: String,
    pub changes_hash: Hash,
}

/// Merges a proposal. The error `stale_base` means that the plan is no longer what merging gives.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Merge {
    pub fs: FsId,
    pub proposal: ProposalId,
    pub commit: CommitId,
    pub changes_hash: Hash,
    /// As for any commit.
    pub signature: Signature,
}

impl Request for Merge {
    type Reply = Landed;
}

/// Lists the commits that merged the caller's own proposals, after one commit and up to another, oldest first. A sync
/// uses this to let go of local work that is still what was proposed.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListLanded {
    pub fs: FsId,
    pub after: Option<CommitId>,
    pub up_to: CommitId,
}

impl Paged for ListLanded {
    type Item = MergedProposal;

    fn skip(&mut self, landed: &[Self::Item]) {
        self.after = landed.last().map(|last| last.commit);
    }
}

array_struct! {
    /// A commit that merged a proposal, and the changes that were proposed.
    pub struct MergedProposal {
        pub commit: CommitId,
        pub changes: Vec<Change>,
    }
}

/// Refuses a proposal that is closed, and says what became of it.
pub(crate) fn check_open(id: ProposalId, state: ProposalState) -> Result<()> {
    let fate = match state {
        ProposalState::Open => return Ok(()),
        ProposalState::Merged { commit_id } => format!("merged as {}", commit_id.short()),
        ProposalState::Replaced { replaced_by } => format!("replaced by {}", replaced_by.short()),
        other => other.word().to_owned(),
    };
    Err(Error::new(Code::ProposalClosed, format!("{} was {fate}", id.short()))
        .with("proposal_id", id)
        .with("state", state.word()))
}

/// Refuses a step on a proposal without naming the paths that the caller cannot read.
pub(crate) fn proposal_outside_scope(id: ProposalId) -> Error {
    Error::new(Code::GrantDenied, format!("{} touches paths outside your scope", id.short()))
        .with("rule", Rule::OutsideScope)
}
