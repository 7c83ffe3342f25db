//! `section commit`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use section::api::{self, GetCommit, Landed, check_summary};
use section::base::error::NOTES;
use section::base::ids::FsId;
use section::base::text::{count, some_of};
use section::client::Client;
use section::client::mounts::MountRecord;
use section::source::OutsideEdits;
use section::workcopy::verbs::{self, ConflictLine};
use section::{Code, Error, RepoPath, Result};
use serde_json::json;

use super::proposals::describe_proposed;
use super::status::short;
use crate::app::App;
use crate::args::{DirArg, FsArg};
use crate::output::Text;

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// List the uncommitted changes, and any that would be refused
    Status(DirArg),
    /// Share the uncommitted changes, if the grants allow them
    Apply(Apply),
    /// Offer the uncommitted changes for review
    Propose(Propose),
    /// Finish a commit whose files were not written, and rewrite damaged records
    Repair(Repair),
}

#[derive(Args)]
struct Work {
    #[command(flatten)]
    dir: DirArg,
    /// What changed, and why
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    message: String,
    /// Only this file or directory; may be repeated
    #[arg(long, value_name = "PATH")]
    only: Vec<PathBuf>,
}

#[derive(Args)]
pub struct Apply {
    #[command(flatten)]
    work: Work,
    /// Land on a head that has moved, if nothing conflicts
    #[arg(long)]
    sync: bool,
}

#[derive(Args)]
pub struct Propose {
    #[command(flatten)]
    work: Work,
    /// Close this earlier proposal of yours; its approvals do not carry over
    #[arg(long, value_name = "ID")]
    replaces: Option<String>,
}

#[derive(Args)]
pub struct Repair {
    #[command(flatten)]
    fs: FsArg,
    /// The commit to finish [default: the head]
    #[arg(long, value_name = "ID")]
    commit: Option<String>,
}

impl Command {
    pub fn run(self, app: &App) -> Result<()> {
        match self {
            Self::Status(args) => status(app, &args),
            Self::Apply(args) => args.run(app),
            Self::Propose(args) => args.run(app),
            Self::Repair(args) => args.run(app),
        }
    }
}

pub fn describe_conflicts(text: &mut Text, conflicts: &[ConflictLine]) {
    if !conflicts.is_empty() {
        text.line(format_args!(
            "{}; settle each with `section fs resolve PATH --take ours|theirs|edited`:",
            count(conflicts.len(), "conflict")
        ));
        conflicts.iter().for_each(|conflict| text.line(format_args!("  {}: {}", conflict.path, conflict.kind)));
    }
}

/// All are named: the person who made these edits may see no other output.
pub fn describe_outside_edits(text: &mut Text, outside: &OutsideEdits) {
    outside.notes().iter().for_each(|note| text.line(note));
}

/// Finishes a commit that was interrupted, if the agent may, and says on standard error what that met.
/// A failure is only told, since the command that follows finds out by itself whether it can go on.
pub fn finish_interrupted(client: &Client, fs: FsId) -> OutsideEdits {
    let mut text = Text::default();
    let outside = match client.call(api::FinishCommit(fs)) {
        Ok(finished) => finished.outside,
        Err(error) => {
            if error.code() == Code::MaterializationFailed || error.detail(NOTES).is_some() {
                error.explained().lines().for_each(|line| text.line(line));
            }
            OutsideEdits::default()
        }
    };
    describe_outside_edits(&mut text, &outside);
    text.to_stderr();
    outside
}

/// Gives the error instead if the commit stands but its files were not written.
pub fn check_landed(landed: &Landed) -> Result<()> {
    landed.failure.clone().map_or(Ok(()), Err)
}

pub fn describe_landed(text: &mut Text, Landed { commit, outside, .. }: &Landed) {
    let summary = commit.summary.as_deref().and_then(|summary| summary.trim().lines().next()).unwrap_or_default();
    text.line(format_args!(
        "Committed {} ({}): {summary}",
        commit.commit_id.short(),
        count(commit.path_count.unwrap_or(0), "path")
    ));
    describe_outside_edits(text, outside);
}

fn status(app: &App, args: &DirArg) -> Result<()> {
    let copy = app.copy_at(args.dir.as_deref())?;
    let report = app.open(copy)?.perform(verbs::Status)?;
    app.out.print(&report, |text| describe_status(text, &copy.fs_name, &report))
}

pub fn describe_committed(text: &mut Text, done: &verbs::Committed) {
    describe_landed(text, &done.landed);
    text.some(&done.paths, 20, |text, it| text.change(it.op, it.kind, &it.path));
    describe_conflicts(text, &done.conflicts);
    done.warnings.iter().for_each(|warning| text.line(format_args!("Warning: {warning}")));
}

pub fn describe_status(text: &mut Text, fs_name: &str, report: &verbs::StatusReport) {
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

impl Work {
    fn open<'a>(&self, app: &'a App) -> Result<(&'a MountRecord, Vec<RepoPath>)> {
        check_summary(&self.message)?;
        let copy = app.copy_at(self.dir.dir.as_deref())?;
        Ok((copy, self.only.iter().map(|typed| app.path_in(Some(&copy.local_root), typed)).collect::<Result<_>>()?))
    }
}

impl Propose {
    fn run(self, app: &App) -> Result<()> {
        let (copy, only) = self.work.open(app)?;
        let done =
            app.open(copy)?.perform(verbs::Propose { summary: self.work.message, only, replaces: self.replaces })?;
        let report = app.out.json.then(|| {
            let mut proposal = json!(done.proposal);
            proposal["paths"] = json!(done.paths);
            json!({ "proposal": proposal })
        });
        app.out.print(&report, |text| describe_proposed(text, &done))
    }
}

impl Apply {
    fn run(self, app: &App) -> Result<()> {
        let (copy, only) = self.work.open(app)?;
        let done = app.open(copy)?.perform(verbs::Commit { summary: self.work.message, sync: self.sync, only })?;
        check_landed(&done.landed)?;
        let report = app.out.json.then(|| {
            let mut commit = json!(done.landed.commit);
            commit["paths"] = json!(done.paths);
            json!({ "commit": commit, "displaced": done.landed.outside.displaced, "drifted": done.landed.outside.drifted, "conflicts": done.conflicts, "warnings": done.warnings })
        });
        app.out.print(&report, |text| describe_committed(text, &done))
    }
}

impl Repair {
    fn run(self, app: &App) -> Result<()> {
        let target = app.target(&self.fs.fs)?;
        let (client, fs) = (&target.client, target.fs);
        // A delegate may repair without being able to read, so a whole id is not looked up.
        let find =
            |name: String| name.parse().or_else(|_| client.call(GetCommit { fs, name }).map(|commit| commit.commit_id));
        let repaired = client.call(api::Repair { fs, commit: self.commit.map(find).transpose()? })?;
        let mut report = json!(repaired);
        report["repaired"] = json!(repaired.commit_id.is_some());
        app.out.print(&report, |text| {
            match repaired.commit_id {
                Some(commit) => text.line(format_args!("Materialized {}.", commit.short())),
                None => text.line("No commit needed finishing. Any damaged records have been rewritten."),
            }
            describe_outside_edits(text, &repaired.outside);
        })
    }
}
