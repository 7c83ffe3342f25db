//! A run that a command has to itself: attaching its working copy, sharing its work, and putting it away.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use section::api::{GetProposal, RUN_RIGHTS_LIFE};
use section::base::disk;
use section::base::text::{count, some_of};
use section::client::Client;
use section::client::mounts::{Mode, MountRecord};
use section::client::runs::Run;
use section::records::ProposalState;
use section::source::{NO_PROGRESS, ScanOptions};
use section::workcopy::verbs::{self, Committed, Proposed, Status, StatusReport};
use section::{Code, Error, Result};
use section_mountd::{AttachOptions, Attachment, Handle, NO_FUSE};
use serde_json::{Value, json};

use super::fork::Fork;
use crate::app::{App, project_of};
use crate::commands::commit::{
    check_landed, describe_committed, describe_conflicts, describe_outside_edits, finish_interrupted,
};
use crate::commands::create::warn_of_unreadable;
use crate::commands::proposals::describe_proposed;
use crate::git::scan_options;
use crate::output::Text;
use crate::sandbox;

#[derive(Clone, Copy, PartialEq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sharing {
    Commit,
    Propose,
}

pub enum Shared {
    Committed(Committed),
    Proposed(Proposed),
}

impl Shared {
    pub fn describe(&self, text: &mut Text) {
        match self {
            Self::Committed(done) => describe_committed(text, done),
            Self::Proposed(done) => describe_proposed(text, done),
        }
    }
}

/// What `--json` says of a run and of what it shared.
pub fn report(name: &str, is_kept: bool, shared: Option<&Shared>) -> Value {
    let (commit, proposal) = match shared {
        Some(Shared::Committed(done)) => (Some(&done.landed.commit), None),
        Some(Shared::Proposed(done)) => (None, Some(&done.proposal)),
        None => (None, None),
    };
    let mut report = json!({ "run": { "name": name, "kept": is_kept }, "commit": commit, "proposal": proposal });
    if let Some(Shared::Committed(done)) = shared {
        report["displaced"] = json!(done.landed.outside.displaced);
        report["drifted"] = json!(done.landed.outside.drifted);
    }
    report
}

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
        self.run.revoke_rights(&self.starter);
    }
}

impl<'a> OpenRun<'a> {
    pub fn new(app: &'a App, (run, starter): (Run, Client), claim: File) -> Result<Self> {
        Ok(Self { app, project: project_of(&starter, run.fs_id)?, run, starter, _claim: claim })
    }

    pub fn claim(app: &'a App, name: &str) -> Result<Self> {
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
        finish_interrupted(&self.starter, self.run.fs_id);
        let options =
            ScanOptions { withhold: self.starter.last_ignored(self.run.fs_id)?, ..scan_options(project, false)? };
        let adopt = || self.starter.adopt(self.run.fs_id, "Adopt edits made in the project", &options, NO_PROGRESS);
        // Runs that start together find the same edits, and all but one are too late.
        let is_late = |error: &Error| matches!(error.code(), Code::StaleBase | Code::EmptyCommit | Code::RemoteDrift);
        match adopt().or_else(|error| if is_late(&error) { adopt() } else { Err(error) }) {
            Err(error) if error.is_denial() || error.code() == Code::ReviewRequired => {
                tracing::warn!("edits made in the project are left out: {error}");
                Ok(())
            }
            Err(error) => Err(error),
            Ok(adopted) => {
                warn_of_unreadable(&adopted.left_out);
                let Some(landed) = adopted.landed else { return Ok(()) };
                let (id, paths) =
                    (landed.commit.commit_id.short(), count(landed.commit.path_count.unwrap_or(0), "path"));
                let mut text = Text::default();
                text.line(format_args!("Adopted your edits to {paths}: `section show {id} --stat` lists them."));
                describe_outside_edits(&mut text, &landed.outside);
                text.to_stderr();
                check_landed(&landed)
            }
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

    pub fn attach(&self, client: &Client) -> Result<Attachment> {
        let run = &self.run;
        let attach_at = |root: PathBuf, mode| {
            let options =
                AttachOptions { root, at: None, config: run.config.clone(), mode: Some(mode), allow_other: false };
            // Only if it is empty: it may show the work by now.
            section_mountd::attach(client, run.fs_id, &options).inspect_err(|_| _ = std::fs::remove_dir(&options.root))
        };
        if let Some(earlier) = self.put_away()?.filter(has_directory) {
            return attach_at(earlier.local_root, Mode::Copy);
        }
        match attach_at(sandbox::scratch_dir("/tmp")?.keep(), Mode::Fuse) {
            Err(why) if why.detail(NO_FUSE).is_some() && run.room.is_none() => {
                tracing::warn!("using copy mode, because {why}");
                // The work is in the directory itself, so that must outlive a reboot.
                attach_at(sandbox::scratch_dir("/var/tmp")?.keep(), Mode::Copy)
            }
            outcome => outcome,
        }
    }

    /// Renews the run's rights for as long as `work` takes.
    pub fn lending<T>(&self, may_commit: bool, work: impl FnOnce() -> T) -> T {
        let (going, ended) = mpsc::channel::<()>();
        std::thread::scope(|threads| {
            threads.spawn(move || {
                while ended.recv_timeout(Duration::from_millis(RUN_RIGHTS_LIFE as u64 / 5))
                    == Err(RecvTimeoutError::Timeout)
                {
                    // A later try may do, and the mount refuses by itself if none does.
                    let _ = self.run.renew_rights(&self.starter, may_commit);
                }
            });
            let _going = going;
            work()
        })
    }

    /// `None` if there was nothing to share.
    pub fn share(&self, how: Sharing, summary: String) -> Result<Option<Shared>> {
        let Some(mut handle) = self.handle()? else { return Ok(None) };
        if !handle.perform(Status)?.dirty {
            return Ok(None);
        }
        let shared = match how {
            Sharing::Propose => {
                let replaces = self
                    .run
                    .proposal
                    .filter(|_| self.proposal_state() == Some(ProposalState::Open))
                    .map(|id| id.to_string());
                handle.perform(verbs::Propose { summary, only: Vec::new(), replaces }).and_then(|done| {
                    self.run.note_proposal(&self.app.home, Some(done.proposal.proposal_id))?;
                    Ok(Shared::Proposed(done))
                })
            }
            Sharing::Commit => {
                self.adopt_outside_edits()?;
                let committed = handle.perform(verbs::Commit { summary, sync: true, only: Vec::new() });
                committed.and_then(|done| check_landed(&done.landed).map(|()| Shared::Committed(done)))
            }
        };
        match shared {
            Err(error) if error.code() == Code::EmptyCommit => Ok(None),
            outcome => outcome.map(Some).map_err(|error| with_way_on(error, &self.run.name)),
        }
    }

    fn proposal_state(&self) -> Option<ProposalState> {
        let proposal = self.run.proposal?.to_string();
        self.starter.call(GetProposal { fs: self.run.fs_id, proposal }).ok().map(|it| it.state)
    }

    /// Ends a run whose proposal has been merged, unless it holds more than that.
    pub fn finish_if_merged(&self) -> Result<()> {
        if matches!(self.proposal_state(), Some(ProposalState::Merged { .. })) {
            self.run.renew_rights(&self.starter, false)?;
            self.handle()?.map(|mut handle| handle.perform(verbs::Sync)).transpose()?;
            self.run.note_proposal(&self.app.home, None)?;
            self.tidy()?;
        }
        Ok(())
    }

    /// Removes a run that holds nothing, and gives what any other holds.
    pub fn tidy(&self) -> Result<Option<StatusReport>> {
        let mut status = self.handle()?.map(|mut handle| handle.perform(Status)).transpose()?;
        if self.git().dir.exists() {
            // A run that was killed left its mount point.
            status.iter_mut().for_each(|status| status.ignored.retain(|path| path != ".git"));
        }
        let has_files =
            |it: &StatusReport| it.dirty || it.ignored.len() + it.unreadable.len() + it.withheld_ignored_count > 0;
        let held = status.filter(|status| has_files(status) || self.git().has_commits());
        if held.is_none() {
            remove(self.app, &self.run)?;
        }
        Ok(held)
    }

    pub fn describe_held(&self, text: &mut Text, held: &StatusReport, shared: Option<&Shared>) {
        let name = &self.run.name;
        if let Some(Shared::Proposed(_)) = shared {
            return text.line(format_args!(
                "Run {name} stays until the merge. To revise it: section run --name {name} --propose -- CMD"
            ));
        }
        text.line(format_args!(
            "Run {name} is kept, with {}.",
            count(held.dirty_count + held.withheld_count, "uncommitted path")
        ));
        text.some(&held.paths, 20, |text, it| text.change(it.op, it.kind, &it.path));
        if !held.ignored.is_empty() {
            text.line(format_args!("Ignored files: {}", some_of(&held.ignored)));
        }
        if !held.unreadable.is_empty() {
            text.line(format_args!("Cannot be read: {}", some_of(&held.unreadable)));
        }
        if self.git().has_commits() {
            text.line("Its private .git holds commits or stashes. Section commits only the files as they stand.");
        }
        describe_conflicts(text, &held.conflicts);
        if held.dirty {
            text.line(format_args!("See it:   section runs diff {name}"));
            text.line(format_args!("Commit:   section runs commit {name} -m TEXT"));
            text.line(format_args!("Propose:  section runs propose {name} -m TEXT"));
        }
        text.line(format_args!("Resume:   section run --name {name} -- CMD"));
        text.line(format_args!("Discard:  section runs discard {name}"));
    }

    /// Shares the work after a success if that was asked for, and says on standard error where it stands.
    pub fn finish(self, exit: Result<u8>, sharing: Option<(Sharing, String)>) -> Result<u8> {
        let name = &self.run.name;
        let shared =
            sharing.filter(|_| matches!(exit, Ok(0))).map_or(Ok(None), |(how, summary)| self.share(how, summary));
        let (held, mut text) = (self.tidy(), Text::default());
        shared.iter().flatten().for_each(|done| done.describe(&mut text));
        match &held {
            Ok(Some(held)) => self.describe_held(&mut text, held, shared.iter().flatten().next()),
            Ok(None) if exit.is_ok() && matches!(shared, Ok(None)) => text.line("The run left nothing uncommitted."),
            Ok(None) => {}
            Err(error) => text.line(format_args!("Run {name} is kept, though its work cannot be listed now: {error}")),
        }
        if !self.app.out.json {
            text.to_stderr();
        }
        let is_kept = !matches!(held, Ok(None));
        let about_run = |error: Error| error.with("run", is_kept.then_some(name));
        let (exit, shared) = (exit.map_err(about_run)?, shared.map_err(about_run)?);
        let mut report = report(name, is_kept, shared.as_ref());
        report["exit_status"] = json!(exit);
        report["work"] = json!(held.ok().flatten());
        self.app.out.print(&report, |_| {}).map(|()| exit)
    }
}

fn with_way_on(error: Error, name: &str) -> Error {
    match error.code() {
        Code::MergeConflict => {
            error.next(format!("section run --name {name} -- section fs resolve PATH --take ours|theirs|edited"))
        }
        Code::ReviewRequired => error.next(format!("section runs propose {name} -m TEXT")),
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
fn has_directory(copy: &MountRecord) -> bool {
    copy.mode == Mode::Copy
        && copy.local_root.symlink_metadata().is_ok_and(|it| it.is_dir() && it.uid() == nix::unistd::geteuid().as_raw())
}

pub fn remove(app: &App, run: &Run) -> Result<()> {
    put_away(app, run)?.filter(has_directory).map_or(Ok(()), |copy| disk::remove_tree(&copy.local_root))?;
    run.remove(&app.home)
}

pub fn find(app: &App, name: &str) -> Result<Run> {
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
