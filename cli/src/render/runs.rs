//! What became of a run's work.

use section::base::text::{count, some_of};
use section_runs::{KeptWork, Shared};
use serde_json::{Value, json};

use super::proposals::describe_proposed;
use super::working_copy::{describe_committed, describe_conflicts};
use crate::output::Text;

/// Returns what `--json` says of a run and of what it shared.
pub(crate) fn run_report(name: &str, is_kept: bool, shared: Option<&Shared>) -> Value {
    let mut report = json!({ "run": { "name": name, "kept": is_kept }, "commit": null, "proposal": null });
    match shared {
        Some(Shared::Committed(done)) => {
            report["commit"] = json!(done.landed.commit);
            report["displaced"] = json!(done.landed.outside.displaced);
            report["drifted"] = json!(done.landed.outside.drifted);
        }
        Some(Shared::Proposed(done)) => report["proposal"] = json!(done.proposal),
        None => {}
    }
    report
}

/// Says what the run shared, and then what it still holds.
pub(crate) fn describe_run(text: &mut Text, name: &str, shared: Option<&Shared>, kept: Option<&KeptWork>) {
    match shared {
        Some(Shared::Committed(done)) => describe_committed(text, done),
        Some(Shared::Proposed(done)) => describe_proposed(text, done),
        None => {}
    }
    match (kept, shared) {
        (Some(_), Some(Shared::Proposed(_))) => text.line(format_args!(
            "Run {name} stays until the merge. To revise it: section run --name {name} --propose -- CMD"
        )),
        (Some(kept), _) => describe_kept(text, name, kept),
        (None, _) => {}
    }
}

fn describe_kept(text: &mut Text, name: &str, KeptWork { status, has_git_commits }: &KeptWork) {
    let paths = count(status.dirty_count + status.withheld_count, "uncommitted path");
    text.line(format_args!("Run {name} is kept, with {paths}."));
    text.some(&status.paths, 20, |text, it| text.change(it.op, it.kind, &it.path));
    if !status.ignored.is_empty() {
        text.line(format_args!("Ignored files: {}", some_of(&status.ignored)));
    }
    if !status.unreadable.is_empty() {
        text.line(format_args!("Cannot be read: {}", some_of(&status.unreadable)));
    }
    if *has_git_commits {
        text.line("Its private .git holds commits or stashes. Section commits only the files as they stand.");
    }
    describe_conflicts(text, &status.conflicts);
    if status.dirty {
        text.line(format_args!("See it:   section runs diff {name}"));
        text.line(format_args!("Commit:   section runs commit {name} -m TEXT"));
        text.line(format_args!("Propose:  section runs propose {name} -m TEXT"));
    }
    text.line(format_args!("Resume:   section run --name {name} -- CMD"));
    text.line(format_args!("Discard:  section runs discard {name}"));
}
