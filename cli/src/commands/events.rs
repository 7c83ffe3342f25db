//! `section fs events` and `section watch`.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use clap::Args;
use section::api::Cursor;
use section::base::error::Context;
use section::base::hash::Hash;
use section::base::ids::{CommitId, ProposalId};
use section::base::text::count;
use section::base::{disk, time};
use section::records::{Event, EventKind, SchemaVersion};
use section::source::OutsideEdits;
use section::{Code, Error, Result};
use serde::{Deserialize, Serialize};

use crate::app::{App, Target};

#[derive(Args)]
pub(crate) struct Events {
    /// An id, a name or a path [default: the FS around the current directory]
    fs: Option<String>,
    /// Start after this event
    #[arg(long, value_name = "SEQ|EVENT_ID")]
    after: Option<Cursor>,
    /// Stop after this many
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
}

impl Events {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        let mut cursor = self.after.unwrap_or(Cursor::Seq(0));
        let target = app.target_or_here(self.fs.as_deref())?;
        target
            .client
            .replay(target.fs, &mut cursor, self.limit.unwrap_or(u64::MAX), true, &mut |event| print(app, event))
    }
}

#[derive(Serialize)]
struct Streamed<'a> {
    stream: &'static str,
    #[serde(flatten)]
    event: &'a Event,
}

fn streamed(event: &Event) -> Streamed<'_> {
    Streamed { stream: "agentfs", event }
}

fn print(app: &App, event: &Event) -> Result<()> {
    app.out.stream(&streamed(event), |text| {
        let actor = event.data["actor_name"].as_str().unwrap_or_default();
        let kind = event.kind.to_string();
        text.line(format_args!(
            "{:>4}  {}  {kind:<19}  {actor}  {}",
            event.seq,
            time::display(event.created_at_ms),
            gist(event)
        ));
        // This one repeats the event before it.
        if event.kind != EventKind::FsError {
            let outside = OutsideEdits::deserialize(&event.data).unwrap_or_default();
            for note in outside.notes() {
                text.line(format_args!("      {note}"));
            }
        }
    })
}

fn gist(event: &Event) -> String {
    let field = |name: &str| event.data[name].as_str().unwrap_or_default();
    let list = |name: &str, pick: fn(&serde_json::Value) -> Option<&str>| {
        event.data[name].as_array().into_iter().flatten().filter_map(pick).collect::<Vec<_>>()
    };
    let commit = event.subject_id.parse::<CommitId>().map(|id| id.short()).unwrap_or_default();
    let proposal = event.subject_id.parse::<ProposalId>().map(|id| id.short()).unwrap_or_default();
    let summary = field("summary").trim().lines().next().unwrap_or_default();
    match event.kind {
        EventKind::CommitAccepted => {
            let Some(all) = event.data["path_count"].as_u64() else { return commit };
            let paths =
                if all <= 3 { list("paths", |it| it["path"].as_str()).join(", ") } else { count(all as usize, "path") };
            format!("{commit} {summary} ({paths})")
        }
        EventKind::CommitMaterialized | EventKind::CommitMaterializationFailed | EventKind::FsError => {
            format!("{commit} {}", field("error"))
        }
        EventKind::FsPurged => {
            let paths = event.data["purge"]["paths"].as_array().into_iter().flatten();
            paths.filter_map(|path| path.as_str()).collect::<Vec<_>>().join(", ")
        }
        EventKind::TagMoved => format!("{} at {commit}", field("tag")),
        EventKind::GrantCreated => {
            format!("{}: {}", field("grantee"), list("capabilities", |it| it.as_str()).join(", "))
        }
        EventKind::GrantRevoked | EventKind::DelegationCreated => field("grantee").to_owned(),
        EventKind::SeatChanged => format!("{} {} {}", field("grantee"), field("change"), field("team")),
        EventKind::FsCreated | EventKind::TeamCreated | EventKind::RoomChanged => field("name").to_owned(),
        EventKind::ProposalChecked => {
            format!("{proposal} {} {}", field("name"), if event.data["passed"] == true { "passed" } else { "failed" })
        }
        EventKind::ProposalCreated
        | EventKind::ProposalApproved
        | EventKind::ProposalRejected
        | EventKind::ProposalWithdrawn
        | EventKind::ProposalMerged => format!("{proposal} {summary}"),
        EventKind::FsAttached | EventKind::DriftDiscarded | EventKind::RulesChanged => String::new(),
    }
}

#[derive(Args)]
pub(crate) struct Watch {
    /// An id, a name or a path [default: the FS around the current directory]
    fs: Option<String>,
    /// Stream commits, grants and the other events of governance (the only stream there is)
    #[arg(long)]
    agentfs: bool,
    /// Start after this event [default: from the first, or with `--exec` from where it stopped]
    #[arg(long, value_name = "SEQ|EVENT_ID")]
    after: Option<Cursor>,
    /// Stop when there are no more events, instead of waiting
    #[arg(long)]
    once: bool,
    /// Run this shell command for each event, with the event's JSON on its standard input
    #[arg(long, value_name = "CMD")]
    exec: Option<String>,
}

impl Watch {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        let target = app.target_or_here(self.fs.as_deref())?;
        let hook = self.exec.map(|command| Hook::open(app, &target, command)).transpose()?;
        let resumed = hook.as_ref().map(Hook::position).transpose()?;
        let mut cursor = self.after.unwrap_or(Cursor::Seq(resumed.unwrap_or(0)));
        let mut each = |event: &Event| {
            print(app, event)?;
            match &hook {
                Some(hook) => hook.run(app, event),
                None => Ok(()),
            }
        };
        if self.once {
            target.client.replay(target.fs, &mut cursor, u64::MAX, false, &mut each)
        } else {
            target.client.follow(target.fs, cursor, &mut each)
        }
    }
}

/// A local command, and how far it has got. An event counts as done only once the command has succeeded on it.
struct Hook {
    command: String,
    file: PathBuf,
    _only_runner: std::fs::File,
}

#[derive(Serialize, Deserialize)]
struct Position {
    schema_version: SchemaVersion,
    seq: u64,
}

impl Hook {
    fn open(app: &App, target: &Target, command: String) -> Result<Self> {
        let key = Hash::of(format!("{} {} {command}", target.client.caller().installation, target.fs));
        let (dir, name) = (app.home.watch_dir(target.fs), format!("{}.json", hex::encode(key.truncated())));
        let file = dir.join(&name);
        disk::create_durable_dir(&dir)?;
        // Earlier releases kept the positions of every FS in one directory.
        disk::if_exists(std::fs::rename(dir.with_file_name(&name), &file)).at(&file)?;
        let lock = disk::lock(disk::open_private(&file.with_extension("lock"))?, Duration::from_secs(1)).at(&dir)?;
        let running = || {
            Error::new(Code::MetadataWriteConflict, "another `watch` is running this command on this FS")
                .next("stop it first")
        };
        Ok(Self { command, file, _only_runner: lock.ok_or_else(running)? })
    }

    fn position(&self) -> Result<u64> {
        Ok(disk::read_json::<Position>(&self.file)?.map_or(0, |position| position.seq))
    }

    /// The event reaches the command only as data: on its standard input, and its number and kind in variables.
    fn run(&self, app: &App, event: &Event) -> Result<()> {
        let mut command = Command::new("sh");
        command.args(["-c", &self.command]).stdin(Stdio::piped());
        command.env("SECTION_EVENT_SEQ", event.seq.to_string()).env("SECTION_EVENT_KIND", event.kind.to_string());
        if app.out.json {
            command.stdout(std::io::stderr());
        }
        let mut child = command.spawn().doing("running the command")?;
        if let Some((mut input, record)) = child.stdin.take().zip(serde_json::to_string(&streamed(event)).ok()) {
            // A command need not read its input.
            let _ = writeln!(input, "{record}");
        }
        let status = child.wait().doing("waiting for the command")?;
        if !status.success() {
            return Err(Error::new(
                Code::CommandFailed,
                format!("the command failed on event {} ({status})", event.seq),
            )
            .with("seq", event.seq)
            .next(format!(
                "run this again with `--after {}` to retry that event, or `--after {}` to skip it",
                event.seq - 1,
                event.seq
            )));
        }
        disk::write_json(&self.file, &Position { schema_version: SchemaVersion, seq: event.seq })
    }
}
