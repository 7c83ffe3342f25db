//! Proposals, with their reviews and checks.

use section::api::ProposalView;
use section::api::working_copy::Proposed;
use section::base::text::count;
use section::base::time;
use section::records::ProposalState;

use super::commits::{byline, or_withheld, short};
use crate::output::Text;

pub(crate) fn review_state(it: &ProposalView) -> String {
    match it.state {
        ProposalState::Open if it.waiting_for.is_empty() => "review complete".to_owned(),
        ProposalState::Open => it.waiting_for.iter().map(ToString::to_string).collect::<Vec<_>>().join("; "),
        ProposalState::Merged { commit_id } => format!("merged as {}", commit_id.short()),
        ProposalState::Replaced { replaced_by } => format!("replaced by {}", replaced_by.short()),
        closed => closed.word().to_owned(),
    }
}

pub(crate) fn title(it: &ProposalView) -> &str {
    or_withheld(&it.summary).lines().next().unwrap_or_default()
}

pub(crate) fn describe_proposed(text: &mut Text, Proposed { proposal, paths }: &Proposed) {
    text.line(format_args!(
        "Proposed {} ({}): {}",
        proposal.proposal_id.short(),
        count(paths.len(), "path"),
        title(proposal)
    ));
    text.some(paths, 20, |text, it| text.change(it.op, it.kind, &it.path));
    text.line(format_args!("Review: {}", review_state(proposal)));
}

pub(crate) fn describe_proposal(text: &mut Text, it: &ProposalView) {
    text.line(format_args!("proposal {}", it.proposal_id));
    text.line(format_args!("Agent: {}", byline(&it.agent_name, &it.actor_name)));
    text.line(format_args!("Date:  {}", time::display(it.created_at_ms)));
    text.line(format_args!("Base:  {}", short(it.base_commit_id)));
    text.line(format_args!("State: {}", review_state(it)));
    let mut block = |heading: String, lapsed: bool, body: &str| {
        text.line(format_args!(
            "{heading}{}",
            if lapsed { " (no longer counts: the right to it has ended)" } else { "" }
        ));
        for line in body.lines() {
            text.line(format_args!("    {}", line.replace('\t', "    ")));
        }
        text.line("");
    };
    block(String::new(), false, or_withheld(&it.summary));
    for review in &it.reviews {
        let heading = format!("{} by {}", if review.approved { "Approved" } else { "Rejected" }, review.agent_name);
        block(heading, review.lapsed, review.comment.as_deref().unwrap_or_default());
    }
    for check in &it.checks {
        let (result, onto) = (if check.passed { "passed" } else { "failed" }, short(check.onto_commit_id));
        let heading = format!("Check {} {result} on {onto}, by {}", check.name, check.agent_name);
        block(
            heading,
            check.lapsed,
            check.output.as_deref().unwrap_or("(its output is for those who may read every path)"),
        );
    }
}
