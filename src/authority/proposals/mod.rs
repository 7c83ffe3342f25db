//! Proposals: changes that are stored and signed, and wait for review before they move the head.

mod judge;
mod merge;
mod propose;
mod standing;
mod view;

pub(super) use self::merge::{conclude, review};
pub(super) use self::view::sees_all_of;
use crate::control::proposals::ProposalRow;
use crate::policy::rights::Rule;
use crate::records::{Proposal, ProposalState};
use crate::{Code, Error, Result};

fn check_open(row: &ProposalRow) -> Result<()> {
    let fate = match row.state {
        ProposalState::Open => return Ok(()),
        ProposalState::Merged { commit_id } => format!("merged as {}", commit_id.short()),
        ProposalState::Replaced { replaced_by } => format!("replaced by {}", replaced_by.short()),
        other => other.word().to_owned(),
    };
    let id = row.proposal.proposal_id;
    Err(Error::new(Code::ProposalClosed, format!("{} was {fate}", id.short()))
        .with("proposal_id", id)
        .with("state", row.state.word()))
}

fn refuse(proposal: &Proposal, rule: Rule, next: &str) -> Error {
    let message = format!("that cannot be done to {}: {}", proposal.proposal_id.short(), rule.explanation());
    Error::new(Code::GrantDenied, message).with("rule", rule).next(next)
}
