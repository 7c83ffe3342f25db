//! `section runs`: the work that runs have left.

use clap::{Args, Subcommand};
use section::api::check_summary;
use section::base::ids::{FsId, InstallationId, ProposalId};
use section::base::time::{self, Millis};
use section::policy::scope::Scope;
use section::{Code, Error, Result};
use section_mountd::Handle;
use serde::Serialize;
use serde_json::{Value, json};

use super::open::{OpenRun, Sharing, find, remove, report};
use crate::app::App;
use crate::comparison::Comparison;
use crate::output::Text;

#[derive(Args)]
pub struct Share {
    run: String,
    /// What changed, and why
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    message: String,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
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
    pub fn run(self, app: &App) -> Result<()> {
        let print = |(report, said): (Value, Text)| app.out.print(&report, |text| *text = said);
        match self {
            Self::List => {
                let runs = finish_merged(app, |_| true).and_then(|()| list(app))?;
                let rows = runs.iter().map(|it| {
                    [
                        it.name.clone(),
                        it.state.to_owned(),
                        it.fs_name.clone(),
                        it.starter.clone(),
                        time::display(it.started_at_ms),
                    ]
                });
                app.out.print(&json!({ "runs": runs }), |text| {
                    text.table(["RUN", "STATE", "FS", "STARTER", "STARTED"], rows, "No run is going or kept.")
                })
            }
            Self::Diff { run, stat } => compare(app, &run, |work| work.print(app, stat, json!({ "run": run }), |_| {})),
            Self::Commit(Share { run, message }) => print(share(app, &run, Sharing::Commit, message)?),
            Self::Propose(Share { run, message }) => print(share(app, &run, Sharing::Propose, message)?),
            Self::Discard { run } => {
                discard(app, &run)?;
                app.out.print(&report(&run, false, None), |text| text.line(format_args!("Discarded run {run}.")))
            }
        }
    }
}

/// Works on a run that is still going too.
pub fn compare<T>(app: &App, run: &str, look: impl FnOnce(Comparison<'_>) -> Result<T>) -> Result<T> {
    let open = match OpenRun::claim(app, run) {
        Err(error) if error.code() == Code::MountBusy => None,
        other => Some(other?),
    };
    open.iter().try_for_each(|open| open.run.renew_rights(&open.starter, false))?;
    let copy = find(app, run)?.working_copy(&app.home)?;
    let copy =
        copy.ok_or_else(|| Error::new(Code::NotAttached, "the run has no working copy yet").next("try again"))?;
    look(Comparison::uncommitted(Handle::open_quietly(&app.home, &copy)?)?)
}

pub fn share(app: &App, run: &str, how: Sharing, summary: String) -> Result<(Value, Text)> {
    check_summary(&summary)?;
    let open = OpenRun::claim(app, run)?;
    open.run.renew_rights(&open.starter, how == Sharing::Commit)?;
    let nothing =
        || Error::new(Code::EmptyCommit, "the run holds nothing to share").next(format!("section runs discard {run}"));
    let (shared, mut text) = (open.share(how, summary)?.ok_or_else(nothing)?, Text::default());
    let held = open.tidy()?;
    shared.describe(&mut text);
    held.iter().for_each(|held| open.describe_held(&mut text, held, Some(&shared)));
    Ok((report(run, held.is_some(), Some(&shared)), text))
}

pub fn discard(app: &App, name: &str) -> Result<()> {
    let (run, _claim) = (find(app, name)?, app.home.claim_run(name)?);
    run.connect_starter(&app.home).iter().for_each(|starter| run.revoke_rights(starter));
    remove(app, &run)
}

#[derive(Serialize)]
pub struct Listed {
    pub name: String,
    state: &'static str,
    pub fs_id: FsId,
    fs_name: String,
    starter: String,
    #[serde(skip)]
    pub starter_installation_id: InstallationId,
    scope: Vec<Scope>,
    room: Option<String>,
    proposal_id: Option<ProposalId>,
    started_at_ms: Millis,
}

/// A run that cannot be looked at now is left for the next time.
pub fn finish_merged(app: &App, is_wanted: impl Fn(ProposalId) -> bool) -> Result<()> {
    for run in app.home.runs()?.iter().filter(|run| run.proposal.is_some_and(&is_wanted)) {
        let finished = OpenRun::claim(app, &run.name).and_then(|open| open.finish_if_merged());
        finished.unwrap_or_else(|error| tracing::debug!("the run {} stays: {error}", run.name));
    }
    Ok(())
}

pub fn list(app: &App) -> Result<Vec<Listed>> {
    let describe = |run: section::client::runs::Run| {
        let copy = app.mounts.iter().find(|copy| copy.installation_id == run.installation_id);
        let is_going = copy.is_some_and(|copy| copy.attached) && app.home.claim_run(&run.name).is_err();
        Ok(Listed {
            state: if is_going { "going" } else { run.proposal.map_or("kept", |_| "proposed") },
            fs_name: copy.map(|copy| copy.fs_name.clone()).unwrap_or_default(),
            starter: app.home.login_of(run.starter_installation_id)?.name,
            starter_installation_id: run.starter_installation_id,
            name: run.name,
            fs_id: run.fs_id,
            scope: run.scope,
            room: run.room,
            proposal_id: run.proposal,
            started_at_ms: run.started_at_ms,
        })
    };
    app.home.runs()?.into_iter().filter(|run| !run.is_check).map(describe).collect()
}
