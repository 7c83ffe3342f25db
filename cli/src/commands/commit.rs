//! `section commit`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use section::api::working_copy::{self};
use section::api::{self, GetCommit, check_summary};
use section::client::mounts::MountRecord;
use section::{RepoPath, Result};
use serde_json::json;

use crate::app::App;
use crate::args::{DirArg, FsArg};
use crate::render::commits::describe_outside_edits;
use crate::render::proposals::describe_proposed;
use crate::render::working_copy::{describe_committed, describe_status};

#[derive(Subcommand)]
#[command(defer = true)]
pub(crate) enum Command {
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
pub(crate) struct Apply {
    #[command(flatten)]
    work: Work,
    /// Land on a head that has moved, if nothing conflicts
    #[arg(long)]
    sync: bool,
}

#[derive(Args)]
pub(crate) struct Propose {
    #[command(flatten)]
    work: Work,
    /// Close this earlier proposal of yours; its approvals do not carry over
    #[arg(long, value_name = "ID")]
    replaces: Option<String>,
}

#[derive(Args)]
pub(crate) struct Repair {
    #[command(flatten)]
    fs: FsArg,
    /// The commit to finish [default: the head]
    #[arg(long, value_name = "ID")]
    commit: Option<String>,
}

impl Command {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        match self {
            Self::Status(args) => status(app, &args),
            Self::Apply(args) => args.run(app),
            Self::Propose(args) => args.run(app),
            Self::Repair(args) => args.run(app),
        }
    }
}

fn status(app: &App, args: &DirArg) -> Result<()> {
    let copy = app.copy_at(args.dir.as_deref())?;
    let report = app.open(copy)?.perform(working_copy::Status)?;
    app.out.print(&report, |text| describe_status(text, &copy.fs_name, &report))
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
        let done = app.open(copy)?.perform(working_copy::Propose {
            summary: self.work.message,
            only,
            replaces: self.replaces,
        })?;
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
        let done =
            app.open(copy)?.perform(working_copy::Commit { summary: self.work.message, sync: self.sync, only })?;
        done.landed.check_materialized()?;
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
