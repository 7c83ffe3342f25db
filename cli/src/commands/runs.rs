//! `section runs`: the work that runs have left.

use clap::{Args, Subcommand};
use section::Result;
use section::base::time;
use section_runs::{RunState, Sharing};
use serde_json::json;

use crate::app::App;
use crate::render::diff::print_comparison;
use crate::render::runs::{describe_run, run_report};

#[derive(Args)]
pub(crate) struct Share {
    run: String,
    /// What changed, and why
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    message: String,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub(crate) enum Command {
    /// List the runs that are going or kept
    List,
    /// Show a run's uncommitted work
    Diff {
        run: String,
        /// Count the changed lines instead of printing them
        #[arg(long)]
        stat: bool,
    },
    /// Commit a kept run's work, merging it with the head
    Commit(Share),
    /// Offer a kept run's work for review
    Propose(Share),
    /// Delete a kept run and its work
    Discard { run: String },
}

impl Command {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        match self {
            Self::List => list(app),
            Self::Diff { run, stat } => {
                app.runner().compare(&run, |work| print_comparison(app.out, &work, stat, json!({ "run": run }), |_| {}))
            }
            Self::Commit(share) => share.run(app, Sharing::Commit),
            Self::Propose(share) => share.run(app, Sharing::Propose),
            Self::Discard { run } => {
                app.runner().discard(&run)?;
                app.out.print(&run_report(&run, false, None), |text| text.line(format_args!("Discarded run {run}.")))
            }
        }
    }
}

impl Share {
    fn run(self, app: &App, how: Sharing) -> Result<()> {
        let (shared, kept) = app.runner().share(&self.run, how, self.message)?;
        let report = run_report(&self.run, kept.is_some(), Some(&shared));
        app.out.print(&report, |text| describe_run(text, &self.run, Some(&shared), kept.as_ref()))
    }
}

fn list(app: &App) -> Result<()> {
    let runner = app.runner();
    runner.finish_merged(|_| true)?;
    let runs = runner.list()?;
    let rows = runs.iter().map(|it| {
        let state = match it.state {
            RunState::Going => "going",
            RunState::Kept => "kept",
            RunState::Proposed => "proposed",
        };
        [it.name.clone(), state.to_owned(), it.fs_name.clone(), it.starter.clone(), time::display(it.started_at_ms)]
    });
    app.out.print(&json!({ "runs": runs }), |text| {
        text.table(["RUN", "STATE", "FS", "STARTER", "STARTED"], rows, "No run is going or kept.")
    })
}
