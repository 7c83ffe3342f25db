//! Commits, with the outside edits that they met and the paths that they left out.

use section::api::{CommitView, Landed};
use section::base::ids::CommitId;
use section::base::text::count;
use section::base::time;
use section::records::Materialization;
use section::source::{LeftOut, OutsideEdits};

use crate::output::Text;

pub(crate) fn short(commit: Option<CommitId>) -> String {
    commit.map_or_else(|| "no commit yet".to_owned(), |commit| commit.short())
}

/// Names the principal, and whoever worked in its name.
pub(crate) fn byline(agent: &str, actor: &str) -> String {
    if agent == actor { agent.to_owned() } else { format!("{agent} (by {actor})") }
}

pub(crate) fn author(commit: &CommitView) -> String {
    byline(&commit.agent_name, commit.review.as_ref().map_or(&commit.actor_name, |review| &review.proposed_by))
}

pub(crate) fn or_withheld(summary: &Option<String>) -> &str {
    summary.as_deref().map_or("(touches paths outside your scope)", str::trim)
}

pub(crate) fn labels(commit: &CommitView) -> String {
    let state = Some(commit.materialization_state).filter(|state| *state != Materialization::Materialized);
    commit.tags.iter().cloned().chain(state.map(|state| state.to_string())).map(|label| format!("[{label}] ")).collect()
}

pub(crate) fn describe_log(text: &mut Text, commits: &[CommitView]) {
    for commit in commits {
        let (id, when) = (commit.commit_id.short(), time::display(commit.created_at_ms));
        let first_line = or_withheld(&commit.summary).lines().next().unwrap_or_default();
        text.line(format_args!("{id}  {when}  {}  {}{first_line}", author(commit), labels(commit)));
    }
    if commits.is_empty() {
        text.line("No commits.");
    }
}

/// Every edit is named, because the person who made these edits may see no other output.
pub(crate) fn describe_outside_edits(text: &mut Text, outside: &OutsideEdits) {
    for note in outside.notes() {
        text.line(note);
    }
}

pub(crate) fn describe_landed(text: &mut Text, Landed { commit, outside, .. }: &Landed) {
    let summary = commit.summary.as_deref().and_then(|summary| summary.trim().lines().next()).unwrap_or_default();
    text.line(format_args!(
        "Committed {} ({}): {summary}",
        commit.commit_id.short(),
        count(commit.path_count.unwrap_or(0), "path")
    ));
    describe_outside_edits(text, outside);
}

pub(crate) fn describe_left_out(text: &mut Text, left_out: &[LeftOut]) {
    if !left_out.is_empty() {
        text.line(format_args!("Left out {}:", count(left_out.len(), "path")));
        text.some(left_out, 20, |text, it| text.line(format_args!("  {}  ({})", it.path, it.reason)));
    }
}
