//! A working copy's status, and what a commit or a sync did to it.

use section::api::working_copy::{self, ConflictLine, Synced};
use section::base::text::{count, some_of};
use section::source::OutsideEdits;
use section::{Code, Error};

use super::commits::{describe_landed, describe_outside_edits, short};
use crate::output::Text;

pub(crate) fn describe_conflicts(text: &mut Text, conflicts: &[ConflictLine]) {
    if !conflicts.is_empty() {
        text.line(format_args!(
            "{}; settle each with `section fs resolve PATH --take ours|theirs|edited`:",
            count(conflicts.len(), "conflict")
        ));
        for conflict in conflicts {
            text.line(format_args!("  {}: {}", conflict.path, conflict.kind));
        }
    }
}

pub(crate) fn describe_committed(text: &mut Text, done: &working_copy::Committed) {
    describe_landed(text, &done.landed);
    text.some(&done.paths, 20, |text, it| text.change(it.op, it.kind, &it.path));
    describe_conflicts(text, &done.conflicts);
    for warning in &done.warnings {
        text.line(format_args!("Warning: {warning}"));
    }
}

pub(crate) fn describe_status(text: &mut Text, fs_name: &str, report: &working_copy::StatusReport) {
    let behind =
        if report.stale { format!(", behind the head ({})", short(report.head_commit_id)) } else { String::new() };
    text.line(format_args!("{fs_name} at {}{behind}", short(report.base_commit_id)));
    for dirty in &report.paths {
        text.change(dirty.op, dirty.kind, &dirty.path);
        if let Some(why) = dirty.refused.as_ref().filter(|why| why.code() == Code::ReviewRequired || !why.may_propose())
        {
            text.line(format_args!("          would be refused: {}", why.with_rule()));
        }
    }
    if report.paths.iter().flat_map(|dirty| &dirty.refused).any(Error::may_propose) {
        text.line("This needs review: `section commit propose -m TEXT`.");
    }
    describe_conflicts(text, &report.conflicts);
    if report.withheld_count > 0 {
        text.line(format_args!("{} not shown in this room.", count(report.withheld_count, "more path")));
    }
    if !report.dirty {
        text.line("Nothing to commit.");
    }
    if !report.ignored.is_empty() {
        text.line(format_args!("Ignored: {}", some_of(&report.ignored)));
    }
    if !report.unreadable.is_empty() {
        text.line(format_args!("Cannot be read, and passed over: {}", some_of(&report.unreadable)));
    }
}

pub(crate) fn describe_synced(text: &mut Text, synced: &Synced) {
    if synced.from == synced.to {
        text.line(format_args!("Already at the head ({}).", short(synced.to)));
    } else {
        text.line(format_args!("Synced to {}: {} changed.", short(synced.to), count(synced.changed_count, "path")));
    }
    text.some(&synced.merged, 20, |text, path| text.line(format_args!("  merged  {path}")));
    describe_outside_edits(text, &OutsideEdits { displaced: synced.displaced.clone(), drifted: Vec::new() });
    describe_conflicts(text, &synced.conflicts);
}
