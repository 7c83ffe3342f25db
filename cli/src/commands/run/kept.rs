//! What becomes of a run's work: the end of a run, and `section runs`.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use clap::Subcommand;
use section::authority::commit::check_summary;
use section::authority::filesystems::ListBackingDirs;
use section::base::text::{count, some_of};
use section::base::{disk, time};
use section::client::mounts::{Mode, MountRecord};
use section::client::runs::Run;
use section::client::{Client, NO_PROGRESS};
use section::source::ScanOptions;
use section::workcopy::verbs::{self, Committed, Status, StatusReport};
use section::{Code, Error, Result};
use section_mountd::Handle;
use serde_json::json;

use crate::app::App;
use crate::commands::commit::{check_landed, describe_committed, describe_conflicts};
use crate::comparison::Comparison;
use crate::git::{Fork, scan_options};
use crate::output::Text;

/// A run that this command has to itself. Its rights end with it.
pub struct OpenRun<'a> {
    pub app: &'a App,
    pub run: Run,
    pub starter: Client,
    /// The directory that `init` governs, if the FS is one.
    pub project: Option<PathBuf>,
    _claim: File,
}

impl Drop for OpenRun<'_> {
    fn drop(&mut self) {
        self.run.take_back(&self.starter);
    }
}

impl<'a> OpenRun<'a> {
    pub fn new(app: &'a App, (run, starter): (Run, Client), claim: File) -> Result<Self> {
        let source = starter.call(ListBackingDirs)?.into_iter().find(|it| it.fs == run.fs_id && it.taken_over);
        Ok(Self { app, run, starter, project: source.map(|it| it.root), _claim: claim })
    }

    fn claim(app: &'a App, name: &str) -> Result<Self> {
        let run = find(app, name)?;
        let (claim, starter) = (app.home.claim_run(name)?, run.connect_starter(&app.home)?);
        Self::new(app, (run, starter), claim)
    }

    /// A starter that may not commit them works from the head.
    pub fn adopt_outside_edits(&self) -> Result<()> {
        let Some(project) = &self.project else { return Ok(()) };
        if !project.is_dir() {
            return Err(Error::new(Code::IoError, format!("the project is no longer at {}", project.display()))
                .next("move it back there"));
        }
        let options =
            ScanOptions { withhold: self.starter.last_ignored(self.run.fs_id)?, ..scan_options(project, false)? };
        let adopt = || self.starter.adopt(self.run.fs_id, "Adopt edits made in the project", &options, NO_PROGRESS);
        // Runs that start together find the same edits, and all but one are too late.
        let is_late = |error: &Error| matches!(error.code(), Code::StaleBase | Code::EmptyCommit | Code::RemoteDrift);
        match adopt().or_else(|error| if is_late(&error) { adopt() } else { Err(error) }) {
            Err(error) if error.is_denial() => {
                tracing::warn!("edits made in the project are left out: {error}");
                Ok(())
            }
            adopted => adopted?.landed.iter().try_for_each(|landed| {
                let (id, paths) =
                    (landed.commit.commit_id.short(), count(landed.commit.path_count.unwrap_or(0), "path"));
                let mut text = Text::default();
                text.line(format_args!("Adopted your edits to {paths}: `section show {id} --stat` lists them."));
                text.to_stderr();
                check_landed(landed)
            }),
        }
    }

    pub fn put_away(&self) -> Result<Option<MountRecord>> {
        put_away(self.app, &self.run)
    }

    pub fn git(&self) -> Fork {
        Fork { dir: self.app.home.run_dir(&self.run.name).join("git") }
    }

    fn handle(&self) -> Result<Option<Handle>> {
        let with_directory = |copy| MountRecord { attached: has_directory(&copy), ..copy };
        self.put_away()?.map(|copy| Handle::open_quietly(&self.app.home, &with_directory(copy))).transpose()
    }

    /// `None` if there was nothing to commit.
    fn commit(&self, summary: String) -> Result<Option<Committed>> {
        let Some(mut handle) = self.handle()? else { return Ok(None) };
        if !handle.perform(Status)?.dirty {
            return Ok(None);
        }
        self.adopt_outside_edits()?;
        match handle.perform(verbs::Commit { summary, sync: true, only: Vec::new() }) {
            Err(error) if error.code() == Code::EmptyCommit => Ok(None),
            outcome => outcome.and_then(|done| check_landed(&done.landed).map(|()| Some(done))),
        }
    }

    /// Removes a run that holds nothing, and gives what any other holds.
    fn tidy(&self) -> Result<Option<StatusReport>> {
        let mut status = self.handle()?.map(|mut handle| handle.perform(Status)).transpose()?;
        if self.git().dir.exists() {
            // A run that was killed left its mount point.
            status.iter_mut().for_each(|status| status.ignored.retain(|path| path != ".git"));
        }
        let held = status.filter(|status| status.dirty || !status.ignored.is_empty() || self.git().has_commits());
        if held.is_none() {
            remove(self.app, &self.run)?;
        }
        Ok(held)
    }

    fn describe_held(&self, text: &mut Text, held: &StatusReport) {
        let name = &self.run.name;
        text.line(format_args!(
            "Run {name} is kept, with {}.",
            count(held.dirty_count + held.withheld_count, "uncommitted path")
        ));
        text.some(&held.paths, 20, |text, it| text.change(it.op, it.kind, &it.path));
        if !held.ignored.is_empty() {
            text.line(format_args!("Ignored files: {}", some_of(&held.ignored)));
        }
        if self.git().has_commits() {
            text.line("Its private .git holds commits or stashes. Section commits only the files as they stand.");
        }
        describe_conflicts(text, &held.conflicts);
        if held.dirty {
            text.line(format_args!("See it:   section runs diff {name}"));
            text.line(format_args!("Commit:   section runs commit {name} -m TEXT"));
        }
        text.line(format_args!("Resume:   section run --name {name} -- CMD"));
        text.line(format_args!("Discard:  section runs discard {name}"));
    }

    /// Commits after a success if there is a message, and says on standard error where the work stands.
    pub fn finish(self, exit: Result<u8>, message: Option<String>) -> Result<u8> {
        let name = &self.run.name;
        let committed = message.filter(|_| matches!(exit, Ok(0))).map_or(Ok(None), |message| self.commit(message));
        let (held, mut text) = (self.tidy(), Text::default());
        committed.iter().flatten().for_each(|done| describe_committed(&mut text, done));
        match &held {
            Ok(Some(held)) => self.describe_held(&mut text, held),
            Ok(None) if exit.is_ok() && matches!(committed, Ok(None)) => text.line("The run left nothing uncommitted."),
            Ok(None) => {}
            Err(error) => text.line(format_args!("Run {name} is kept, though its work cannot be listed now: {error}")),
        }
        if !self.app.out.json {
            text.to_stderr();
        }
        let is_kept = !matches!(held, Ok(None));
        let about_run = |error: Error| error.with("run", is_kept.then_some(name));
        let (exit, committed) =
            (exit.map_err(about_run)?, committed.map_err(|error| about_run(with_way_on(error, name)))?);
        let report = json!({
            "run": { "name": name, "kept": is_kept },
            "exit_status": exit,
            "commit": committed.map(|done| done.landed.commit),
            "work": held.ok().flatten(),
        });
        self.app.out.print(&report, |_| {}).map(|()| exit)
    }
}

fn with_way_on(error: Error, name: &str) -> Error {
    match error.code() {
        Code::MergeConflict => {
            error.next(format!("section run --name {name} -- section fs resolve PATH --take ours|theirs|edited"))
        }
        Code::GrantDenied if error.detail("rule").is_some_and(|rule| rule == "outside-scope") => error
            .next(format!("resume with `section run --name {name}`, to remove that path or with a wider `--scope`")),
        _ => error,
    }
}

/// Detaches the run's working copy, also where an earlier command was killed before it could.
fn put_away(app: &App, run: &Run) -> Result<Option<MountRecord>> {
    let Some(copy) = run.working_copy(&app.home)? else { return Ok(None) };
    if copy.attached {
        if copy.mode == Mode::Fuse && Handle::is_up(&app.home, &copy) {
            // This waits for what was stored into mapped files.
            Handle::open(&app.home, &copy)?;
        }
        section_mountd::detach(&app.home, &copy)?;
        let _ = std::fs::remove_dir(&copy.local_root);
    }
    Ok(Some(MountRecord { attached: false, ..copy }))
}

/// In copy mode the directory stays as long as the run does, since ignored files are nowhere else.
pub fn has_directory(copy: &MountRecord) -> bool {
    copy.mode == Mode::Copy
        && copy.local_root.symlink_metadata().is_ok_and(|it| it.is_dir() && it.uid() == nix::unistd::geteuid().as_raw())
}

fn remove(app: &App, run: &Run) -> Result<()> {
    put_away(app, run)?.filter(has_directory).map_or(Ok(()), |copy| disk::remove_tree(&copy.local_root))?;
    run.remove(&app.home)
}

fn find(app: &App, name: &str) -> Result<Run> {
    let run = app.home.find_run(name)?;
    let run =
        run.ok_or_else(|| Error::invalid(format!("no run is called `{name}`")).next("`section runs list` shows them"))?;
    match &app.agent {
        Some(word) if !app.home.login_of(run.starter_installation_id)?.is_called(word) => {
            Err(Error::new(Code::GrantDenied, format!("`{word}` did not start the run `{name}`"))
                .with("rule", "other-agent"))
        }
        _ => Ok(run),
    }
}

#[derive(Subcommand)]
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
    Commit {
        run: String,
        /// What changed, and why
        #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
        message: String,
    },
    /// Delete a kept run and its work
    Discard { run: String },
}

impl Command {
    pub fn run(self, app: &App) -> Result<()> {
        match self {
            Self::List => list(app),
            Self::Diff { run, stat } => {
                let open = match OpenRun::claim(app, &run) {
                    Err(error) if error.code() == Code::MountBusy => None,
                    other => Some(other?),
                };
                open.iter().try_for_each(|open| open.run.lend(&open.starter, false))?;
                let copy = find(app, &run)?.working_copy(&app.home)?;
                let copy = copy.ok_or_else(|| {
                    Error::new(Code::NotAttached, "the run has no working copy yet").next("try again")
                })?;
                Comparison::uncommitted(Handle::open_quietly(&app.home, &copy)?)?.print(
                    app,
                    stat,
                    json!({ "run": run }),
                    |_| {},
                )
            }
            Self::Commit { run, message } => {
                check_summary(&message)?;
                let open = OpenRun::claim(app, &run)?;
                open.run.lend(&open.starter, true)?;
                let done = open.commit(message).map_err(|error| with_way_on(error, &run))?;
                let done = done.ok_or_else(|| {
                    Error::new(Code::EmptyCommit, "there is nothing to commit")
                        .next(format!("section runs discard {run}"))
                })?;
                let held = open.tidy()?;
                app.out.print(
                    &json!({ "commit": done.landed.commit, "run": { "name": run, "kept": held.is_some() } }),
                    |text| {
                        describe_committed(text, &done);
                        held.iter().for_each(|held| open.describe_held(text, held));
                    },
                )
            }
            Self::Discard { run: name } => {
                let (run, _claim) = (find(app, &name)?, app.home.claim_run(&name)?);
                run.connect_starter(&app.home).iter().for_each(|starter| run.take_back(starter));
                remove(app, &run)?;
                app.out.print(&json!({ "run": { "name": name, "kept": false } }), |text| {
                    text.line(format_args!("Discarded run {name}."))
                })
            }
        }
    }
}

fn list(app: &App) -> Result<()> {
    let (mut rows, mut report) = (Vec::new(), Vec::new());
    for run in app.home.runs()? {
        let copy = app.mounts.iter().find(|copy| copy.installation_id == run.installation_id);
        let is_going = copy.is_some_and(|copy| copy.attached) && app.home.claim_run(&run.name).is_err();
        let (state, starter) =
            (if is_going { "going" } else { "kept" }, app.home.login_of(run.starter_installation_id)?.name);
        let fs_name = copy.map(|copy| copy.fs_name.clone()).unwrap_or_default();
        report.push(json!({
            "name": run.name, "state": state, "fs_id": run.fs_id, "fs_name": fs_name, "starter": starter,
            "scope": run.scope, "room": run.room, "started_at_ms": run.started_at_ms,
        }));
        rows.push([run.name, state.to_owned(), fs_name, starter, time::display(run.started_at_ms)]);
    }
    app.out.print(&json!({ "runs": report }), |text| {
        text.table(["RUN", "STATE", "FS", "STARTER", "STARTED"], rows.into_iter(), "No run is going or kept.")
    })
}
