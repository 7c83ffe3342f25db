//! Proposals: changes that are stored and signed, and wait for review before they move the head.

mod assessment;
mod judge;
mod merge;
mod propose;
mod view;

pub(super) use self::merge::{conclude, review};
pub(super) use self::view::sees_all_of;
use crate::policy::rights::Rule;
use crate::records::Proposal;
use crate::{Code, Error};

fn refuse(proposal: &Proposal, rule: Rule, next: &str) -> Error {
    let message = format!("that cannot be done to {}: {}", proposal.proposal_id.short(), rule.explanation());
    Error::new(Code::GrantDenied, message).with("rule", rule).next(next)
}
