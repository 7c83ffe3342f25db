//! `section team` and `section delegate`.

use clap::{Args, Subcommand};
use section::Result;
use section::api::{CreateTeam, Intent, ListTeams, StopSeat};
use section::policy::capability::words;
use serde_json::json;

use super::grants::{self, DryRun, Expiry, Rights};
use crate::app::App;
use crate::args::FsArg;

#[derive(Args)]
pub(crate) struct Seat {
    #[command(flatten)]
    fs: FsArg,
    team: String,
    agent: String,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub(crate) enum Command {
    /// Make a team; its seats can do nothing until `fs grant FS @TEAM` gives it an envelope
    Create {
        #[command(flatten)]
        fs: FsArg,
        team: String,
    },
    /// Give an agent a seat; its earlier grants end
    Add {
        #[command(flatten)]
        seat: Seat,
        #[command(flatten)]
        rights: Rights,
        #[command(flatten)]
        dry_run: DryRun,
    },
    /// Take a seat away; its grants end
    Remove {
        #[command(flatten)]
        seat: Seat,
        #[command(flatten)]
        dry_run: DryRun,
    },
    /// Stop a seat's credentials; it keeps its place
    Stop(Seat),
    /// Let a stopped seat work again
    Resume(Seat),
    /// List the teams, their envelopes and their seats
    List(FsArg),
}

impl Command {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        match self {
            Self::Create { fs, team } => {
                let target = app.target(&fs.fs)?;
                let (id, name) = (
                    target.client.call(CreateTeam { fs: target.fs, name: team.clone() })?,
                    team.trim_start_matches('@'),
                );
                app.out.print(&json!({ "team": { "team_id": id, "name": name } }), |text| {
                    text.line(format_args!(
                        "Created team {name}. Give it an envelope: section fs grant {} @{name} --role writer",
                        fs.fs
                    ));
                })
            }
            Self::Add { seat: Seat { fs, team, agent }, rights, dry_run } => {
                grants::change(app, &fs, &Intent::AddSeat { team, agent, terms: rights.terms()? }, dry_run)
            }
            Self::Remove { seat: Seat { fs, team, agent }, dry_run } => {
                grants::change(app, &fs, &Intent::RemoveSeat { team, agent }, dry_run)
            }
            Self::Stop(seat) => seat.set_stopped(app, true),
            Self::Resume(seat) => seat.set_stopped(app, false),
            Self::List(fs) => list(app, &fs),
        }
    }
}

impl Seat {
    fn set_stopped(self, app: &App, stopped: bool) -> Result<()> {
        let target = app.target(&self.fs.fs)?;
        let agent_id =
            target.client.call(StopSeat { fs: target.fs, team: self.team, agent: self.agent.clone(), stopped })?;
        app.announce_rights(target.fs);
        app.out.print(&json!({ "agent_id": agent_id, "stopped": stopped }), |text| {
            text.line(format_args!("{} {}.", if stopped { "Stopped" } else { "Resumed" }, self.agent));
        })
    }
}

fn list(app: &App, fs: &FsArg) -> Result<()> {
    let target = app.target(&fs.fs)?;
    let teams = target.client.call(ListTeams(target.fs))?;
    app.out.print(&json!({ "teams": teams }), |text| {
        for team in &teams {
            for grant in &team.envelope {
                text.line(grants::describe(grant));
            }
            if team.envelope.is_empty() {
                text.line(format_args!("@{}: no envelope, so its seats can do nothing", team.name));
            }
            for seat in &team.seats {
                let capabilities = words(&seat.capabilities);
                let state = if seat.stopped {
                    "stopped".to_owned()
                } else if capabilities.is_empty() {
                    "may do nothing".to_owned()
                } else {
                    format!("may {capabilities}")
                };
                text.line(format_args!("  {} ({}): {state}", seat.name, words(seat.role)));
            }
        }
        if teams.is_empty() {
            text.line("There are no teams.");
        }
    })
}

#[derive(Args)]
pub(crate) struct Delegate {
    #[command(flatten)]
    fs: FsArg,
    agent: String,
    #[arg(long, required = true, value_delimiter = ',', value_name = "TEAM,...")]
    teams: Vec<String>,
    /// Of: add, remove, stop, repair
    #[arg(long, required = true, value_delimiter = ',', value_name = "OPERATION,...")]
    operations: Vec<String>,
    #[command(flatten)]
    expiry: Expiry,
    #[command(flatten)]
    dry_run: DryRun,
}

impl Delegate {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        let intent = Intent::Delegate {
            agent: self.agent,
            teams: self.teams,
            operations: self.operations,
            expires_at_ms: self.expiry.read()?,
        };
        grants::change(app, &self.fs, &intent, self.dry_run)
    }
}
