//! Proposals and the review rules, as a reader may see them.

use strum::IntoEnumIterator;

use super::assessment::Assessment;
use crate::api::{
    CheckView, GetProposal, GetRules, ListProposals, PROPOSALS_PER_PAGE, ProposalView, ReviewLine, RulesView, Step,
};
use crate::authority::access::Access;
use crate::authority::pages::{Page, PagedHandler, ROWS_AT_ONCE};
use crate::authority::replay::Replay;
use crate::authority::{Context, Handler, OpenFs, history};
use crate::base::text::some_of;
use crate::control::Tx;
use crate::control::proposals::{ProposalRow, StoredVerdict};
use crate::policy::review::{Finding, Unmet};
use crate::policy::scope::Scope;
use crate::records::ProposalState;
use crate::staging::Staging;
use crate::{Code, Result};

pub(in crate::authority) fn sees_all_of(tx: &Tx<'_>, fs: &OpenFs, access: &Access, row: &ProposalRow) -> Result<bool> {
    if row.is_freed {
        return Ok(access.reads_everything);
    }
    history::sees_all_between(tx, fs, access, row.proposal.base_commit_id, row.proposal.root_tree)
}

pub(super) fn describe(tx: &Tx<'_>, fs: &OpenFs, access: &Access, row: &ProposalRow) -> Result<ProposalView> {
    let (proposal, whole) = (&row.proposal, sees_all_of(tx, fs, access, row)?);
    let (assessment, mut allows) = (Assessment::new(tx, fs, proposal), Vec::new());
    for step in Step::iter() {
        if row.state == ProposalState::Open && assessment.allows(access, step)? {
            allows.push(step);
        }
    }
    let (verdicts, waiting_for) = match row.state {
        ProposalState::Open => assessment.assess(access.rules()?, tx.fs(fs.id)?.head)?,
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

impl Handler for GetProposal {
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

impl PagedHandler for ListProposals {
    fn fill(&self, cx: &Context<'_>, page: &mut Page<ProposalView>) -> Result<()> {
        cx.reading(self.fs, |tx, fs, access| {
            let mut before = self.before.unwrap_or(u64::MAX);
            loop {
                let wanted = ROWS_AT_ONCE.min(self.limit.min(PROPOSALS_PER_PAGE) - page.len());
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
}

impl Handler for GetRules {
    fn run(self, cx: &Context<'_>) -> Result<RulesView> {
        cx.reading_policy(self.0, |_, _, access| {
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
