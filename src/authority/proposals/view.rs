//! Proposals and the review rules, as a reader may see them.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;

use super::standing::{Standing, Step};
use crate::authority::access::Access;
use crate::authority::pages::{List, Page, ROWS_AT_ONCE};
use crate::authority::replay::Replay;
use crate::authority::{Call, Context, OpenFs, history};
use crate::base::hash::Hash;
use crate::base::ids::{AgentId, CommitId, FsId, ProposalId};
use crate::base::text::some_of;
use crate::base::time::Millis;
use crate::control::Tx;
use crate::control::proposals::{ProposalRow, StoredVerdict};
use crate::policy::review::{Finding, Unmet};
use crate::policy::scope::Scope;
use crate::records::ProposalState;
use crate::staging::Staging;
use crate::{Code, Result};

const PAGE: u64 = 500;

/// The optional fields are withheld when the proposal touches a path that the reader cannot see.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProposalView {
    pub proposal_id: ProposalId,
    pub fs_id: FsId,
    #[serde(flatten)]
    pub state: ProposalState,
    /// That of the event that announced it.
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
    /// Empty once it is closed. Only [`GetProposal`] looks for conflicts.
    pub waiting_for: Vec<Unmet>,
    /// What the reader has the right to do to it.
    pub allows: Vec<Step>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReviewLine {
    pub agent_id: AgentId,
    pub agent_name: String,
    pub approved: bool,
    pub comment: Option<String>,
    pub at_ms: Millis,
    /// Its signer has since lost the right to it.
    pub lapsed: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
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

pub(in crate::authority) fn sees_all_of(tx: &Tx<'_>, fs: &OpenFs, access: &Access, row: &ProposalRow) -> Result<bool> {
    if row.is_freed {
        return Ok(access.reads_everything);
    }
    history::sees_all_between(tx, fs, access, row.proposal.base_commit_id, row.proposal.root_tree)
}

pub(super) fn describe(tx: &Tx<'_>, fs: &OpenFs, access: &Access, row: &ProposalRow) -> Result<ProposalView> {
    let (proposal, whole) = (&row.proposal, sees_all_of(tx, fs, access, row)?);
    let (standing, mut allows) = (Standing::new(tx, fs, proposal), Vec::new());
    for step in Step::iter().filter(|_| row.state == ProposalState::Open) {
        allows.extend(standing.allows(access, step)?.then_some(step));
    }
    let (verdicts, waiting_for) = match row.state {
        ProposalState::Open => standing.assess(access.rules()?, tx.fs(fs.id)?.head)?,
        _ => (tx.verdicts(proposal.proposal_id)?.into_iter().map(|stored| (stored, true)).collect(), Vec::new()),
    };
    let (mut reviews, mut checks) = (Vec::new(), Vec::new());
    for (StoredVerdict { signed, at_ms, output }, counts) in verdicts {
        let (agent_id, lapsed) = (signed.verdict.by.agent_id, !counts);
        let (agent_name, approved) =
            (tx.agent_name(agent_id)?, matches!(signed.verdict.finding, Finding::Approved { .. }));
        match signed.verdict.finding {
            Finding::Approved { comment } | Finding::Rejected { comment } => {
                reviews.push(ReviewLine {
                    agent_id,
                    agent_name,
                    approved,
                    comment: whole.then_some(comment),
                    at_ms,
                    lapsed,
                });
            }
            Finding::Checked { name, onto, passed, .. } => {
                let output = access.reads_everything.then_some(output);
                checks.push(CheckView { name, agent_name, passed, onto_commit_id: onto, output, at_ms, lapsed });
            }
        }
    }
    Ok(ProposalView {
        proposal_id: proposal.proposal_id,
        fs_id: fs.id,
        state: row.state,
        seq: row.seq,
        agent_id: proposal.author.agent_id,
        agent_name: tx.agent_name(proposal.author.agent_id)?,
        actor_agent_id: proposal.author.actor_agent_id,
        actor_name: tx.agent_name(proposal.author.actor_agent_id)?,
        base_commit_id: proposal.base_commit_id,
        created_at_ms: proposal.created_at_ms,
        replaces: proposal.replaces,
        summary: whole.then(|| proposal.summary.clone()),
        path_count: whole.then_some(proposal.path_count),
        changes_hash: whole.then_some(proposal.changes_hash),
        freed: row.is_freed,
        reviews,
        checks,
        waiting_for,
        allows,
    })
}

#[derive(Serialize, Deserialize)]
pub struct GetProposal {
    pub fs: FsId,
    pub proposal: String,
}

impl Call for GetProposal {
    type Reply = ProposalView;

    fn run(self, cx: &Context<'_>) -> Result<ProposalView> {
        let (mut view, head) = cx.reading(self.fs, |tx, fs, access| {
            Ok((describe(tx, fs, access, &tx.proposal(fs.id, &self.proposal)?)?, tx.fs(fs.id)?.head))
        })?;
        if view.state == ProposalState::Open && head != view.base_commit_id {
            let (staging, to) = (&Staging::create(cx.home, self.fs)?, Some(view.proposal_id.snapshot()));
            match (Replay { authority: cx, staging, from: view.base_commit_id, to, onto: head }).run() {
                Err(conflict) if conflict.code() == Code::MergeConflict => {
                    let paths = conflict.detail("paths").and_then(|paths| paths.as_array()).into_iter().flatten();
                    view.waiting_for.push(Unmet::Conflict {
                        paths: some_of(&paths.filter_map(|it| it.as_str()).collect::<Vec<_>>()),
                    });
                }
                outcome => _ = outcome?,
            }
        }
        Ok(view)
    }
}

/// Newest first, and at most a page of them.
#[derive(Serialize, Deserialize)]
pub struct ListProposals {
    pub fs: FsId,
    /// Closed ones too.
    pub all: bool,
    /// The `seq` of the last one that was listed.
    pub before: Option<u64>,
    pub limit: u64,
}

impl List for ListProposals {
    type Item = ProposalView;

    fn fill(&self, cx: &Context<'_>, page: &mut Page<ProposalView>) -> Result<()> {
        cx.reading(self.fs, |tx, fs, access| {
            let mut before = self.before.unwrap_or(u64::MAX);
            loop {
                let wanted = ROWS_AT_ONCE.min(self.limit.min(PAGE) - page.len());
                let rows = tx.proposals_before(fs.id, before, !self.all, wanted)?;
                for row in &rows {
                    before = row.seq;
                    if !page.push(describe(tx, fs, access, row)?) {
                        return Ok(());
                    }
                }
                if (rows.len() as u64) < ROWS_AT_ONCE {
                    return Ok(());
                }
            }
        })
    }

    fn skip(&mut self, proposals: &[ProposalView]) {
        self.before = proposals.last().map(|last| last.seq);
        self.limit = self.limit.min(PAGE).saturating_sub(proposals.len() as u64);
    }
}

#[derive(Serialize, Deserialize)]
pub struct GetRules(pub FsId);

#[derive(Serialize, Deserialize)]
pub struct RulesView {
    pub protect: Vec<Scope>,
    /// Some globs were left out, because they name paths that the reader cannot see.
    pub protect_withheld: bool,
    pub approvals: usize,
    pub required_checks: BTreeSet<String>,
    pub allow_stale_checks: bool,
}

impl Call for GetRules {
    type Reply = RulesView;

    fn run(self, cx: &Context<'_>) -> Result<RulesView> {
        cx.overseeing(self.0, |_, _, access| {
            let rules = access.rules()?;
            let protect: Vec<Scope> = rules.protect.iter().filter(|glob| access.may_name(glob)).cloned().collect();
            Ok(RulesView {
                protect_withheld: protect.len() < rules.protect.len(),
                protect,
                approvals: rules.approvals,
                required_checks: rules.required_checks.clone(),
                allow_stale_checks: rules.allow_stale_checks,
            })
        })
    }
}
