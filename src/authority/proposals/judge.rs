//! Approving, rejecting, reporting a check, and taking one's own proposal back.

use serde_json::json;

use super::assessment::Assessment;
use super::{refuse, view};
use crate::api::{ProposalView, Step, SubmitVerdict, Withdraw, check_open};
use crate::authority::{Context, Handler, OpenFs, mirror};
use crate::base::hash::Hash;
use crate::base::text::check_name;
use crate::base::{limits, time};
use crate::control::proposals::StoredVerdict;
use crate::control::{Mode, Tx};
use crate::policy::action::Action;
use crate::policy::review::Finding;
use crate::policy::rights::Rule;
use crate::policy::signing::Domain;
use crate::records::{EventKind, ProposalState};
use crate::{Error, Result};

impl SubmitVerdict {
    fn check_form(&self) -> Result<()> {
        limits::check("bytes in a check's output", self.output.len(), limits::CHECK_OUTPUT_BYTES)?;
        match &self.signed.verdict.finding {
            Finding::Approved { comment } | Finding::Rejected { comment } => {
                limits::check("bytes in a comment", comment.len(), limits::SUMMARY_BYTES)
            }
            Finding::Checked { name, output_hash, .. } if *output_hash == Hash::of(&self.output) => {
                check_name("check", name)
            }
            Finding::Checked { .. } => Err(Error::invalid("that is not the output that was signed")),
        }
    }
}

impl Handler for SubmitVerdict {
    fn run(self, cx: &Context<'_>) -> Result<ProposalView> {
        self.check_form()?;
        let stored = StoredVerdict { signed: self.signed, at_ms: time::now(), output: self.output };
        let verdict = &stored.signed.verdict;
        let id = verdict.proposal_id;
        let (fs, view) = cx.control().run(Mode::Announce(verdict.fs_id), |tx| {
            let (fs, access) = cx.admit(tx, verdict.fs_id, Action::Read)?;
            let row = tx.proposal(fs.id, &id.to_string())?;
            check_open(row.proposal.proposal_id, row.state)?;
            let step = match verdict.finding {
                Finding::Approved { .. } => Step::Approve,
                Finding::Rejected { .. } => Step::Reject,
                Finding::Checked { .. } => Step::Check,
            };
            Assessment::new(tx, &fs, &row.proposal).check_step(&access, step)?;
            if (verdict.by, verdict.changes_hash) != (cx.caller.party(), row.proposal.changes_hash) {
                return Err(Error::invalid("that verdict names another signer, or other content"));
            }
            cx.has_signed(tx, Domain::Verdict, verdict, &stored.signed.signature)?;
            tx.put_verdict(&stored)?;
            limits::check("verdicts on one proposal", tx.verdicts(id)?.len(), limits::VERDICTS)?;
            let (kind, mut data) = match &verdict.finding {
                Finding::Approved { comment } => (EventKind::ProposalApproved, json!({ "comment": comment })),
                Finding::Rejected { comment } => {
                    tx.close_proposal(fs.id, id, ProposalState::Rejected, None)?;
                    (EventKind::ProposalRejected, json!({ "comment": comment }))
                }
                Finding::Checked { name, onto, passed, .. } => {
                    (EventKind::ProposalChecked, json!({ "name": name, "passed": passed, "onto": onto }))
                }
            };
            data["summary"] = json!(row.proposal.summary);
            data["principal_agent_id"] = json!(verdict.by.agent_id);
            tx.append_event(fs.id, kind, cx.caller.agent, id, data)?;
            view::describe(tx, &fs, &access, &tx.proposal(fs.id, &id.to_string())?).map(|view| (fs, view))
        })?;
        mirror::catch_up(cx, &fs);
        Ok(view)
    }
}

/// A run closes only what it proposed itself. Its starter may close that too.
pub(super) fn close_own(cx: &Context<'_>, tx: &Tx<'_>, fs: &OpenFs, word: &str, state: ProposalState) -> Result<()> {
    let row = tx.proposal(fs.id, word)?;
    check_open(row.proposal.proposal_id, row.state)?;
    let author = row.proposal.author;
    if author.actor_agent_id != cx.caller.agent
        && (cx.caller.run_starter.is_some() || author.agent_id != cx.caller.principal())
    {
        return Err(refuse(&row.proposal, Rule::OtherAuthor, "a reviewer can reject it"));
    }
    tx.close_proposal(fs.id, row.proposal.proposal_id, state, None)?;
    let data =
        json!({ "summary": row.proposal.summary, "principal_agent_id": cx.caller.principal(), "change": state.word() });
    tx.append_event(fs.id, EventKind::ProposalWithdrawn, cx.caller.agent, row.proposal.proposal_id, data)
}

impl Handler for Withdraw {
    fn run(self, cx: &Context<'_>) -> Result<ProposalView> {
        let (fs, view) = cx.control().run(Mode::Announce(self.fs), |tx| {
            let (fs, access) = cx.admit(tx, self.fs, Action::Propose)?;
            close_own(cx, tx, &fs, &self.proposal, ProposalState::Withdrawn)?;
            view::describe(tx, &fs, &access, &tx.proposal(fs.id, &self.proposal)?).map(|view| (fs, view))
        })?;
        mirror::catch_up(cx, &fs);
        Ok(view)
    }
}
