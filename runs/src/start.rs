//! One run from start to end: its identity, its working copy, its command, and then its work.

use std::ffi::OsString;

use section::api::GetFsState;
use section::api::working_copy::{SetMountPoints, Sync};
use section::client::Client;
use section::client::mounts::MountRecord;
use section::client::runs::Run;
use section::policy::run::Bounds;
use section::policy::scope::Scope;
use section::{Code, Error, Result};
use section_mountd::{Attachment, Handle};

use crate::claimed::ClaimedRun;
use crate::confine::{Confined, Exposure};
use crate::finish::{KeptWork, Shared, Sharing};
use crate::runner::{Runner, Starter};

pub struct RunOptions {
    /// A kept run of this name is resumed.
    pub name: String,
    /// These are globs as the user typed them. With none, a new run sees everything and a resumed one keeps its scope.
    pub scope: Vec<String>,
    pub room: Option<String>,
    /// How the work is shared if the command exits with 0, and with what message.
    pub sharing: Option<(Sharing, String)>,
    pub exposure: Exposure,
    /// The program, and its arguments.
    pub command: Vec<OsString>,
    /// This keeps standard output free for the caller's own report.
    pub output_to_stderr: bool,
}

impl RunOptions {
    fn may_commit(&self) -> bool {
        matches!(self.sharing, Some((Sharing::Commit, _)))
    }
}

/// Each step can fail by itself, and the user needs to hear of them all.
pub struct RunOutcome {
    /// The command's exit status. This is an error if the command could not start, or if the run's daemon died.
    pub exit: Result<u8>,
    /// This is `None` if sharing was not asked for, or not due, or if there was nothing to share.
    pub shared: Result<Option<Shared>>,
    /// This is `None` if the run held nothing and was removed. After an error the run is kept.
    pub kept: Result<Option<KeptWork>>,
}

impl Runner<'_> {
    /// Runs the command with the caller's terminal and signals. An error means that the run could not be made at all.
    pub fn run(&self, starter: Starter, options: &RunOptions) -> Result<RunOutcome> {
        let claim = self.home.claim_run(&options.name)?;
        match self.create_or_resume(starter, options) {
            Ok((run, starter)) => Ok(ClaimedRun::new(self, run, starter, claim)?.supervise(options)),
            Err(error) => {
                // The claim made this directory. It is removed only if it is empty.
                let _ = std::fs::remove_dir(self.home.run_dir(&options.name));
                Err(error)
            }
        }
    }

    fn create_or_resume(&self, starter: Starter, options: &RunOptions) -> Result<(Run, Client)> {
        let (Starter { mut client, fs, config_file }, name) = (starter, &options.name);
        let earlier = self.home.find_run(name)?;
        let fs_names = [&*client.call(GetFsState(fs))?.summary.record.name, &fs.to_string()];
        let mut scope = options.scope.iter().map(|typed| Scope::parse(typed, &fs_names)).collect::<Result<Vec<_>>>()?;
        if scope.is_empty() {
            scope = earlier.as_ref().map_or_else(|| vec![Scope::everything()], |run| run.scope.clone());
        }
        if let Some(room) = options.room.clone().or_else(|| earlier.as_ref()?.room.clone()) {
            client.enter_room(fs, Some(room))?;
        }
        let Some(mut run) = earlier else {
            let bounds = Bounds { scope, may_commit: options.may_commit() };
            return Ok((client.start_run(fs, name, bounds, config_file, false)?, client));
        };
        let caller = client.caller();
        if (run.fs_id, run.starter_installation_id, run.acting_as) != (fs, caller.installation, caller.acting_as) {
            return Err(Error::new(Code::NameTaken, format!("the run `{name}` is another agent's, or of another FS")));
        }
        run.scope = scope;
        run.room = caller.room.clone().map(|(_, room)| room);
        run.renew_rights(&client, options.may_commit())?;
        run.save(self.home)?;
        Ok((run, client))
    }
}

impl ClaimedRun<'_> {
    /// One connection to the daemon is held from before the command until its work is shared. If that connection
    /// breaks, some of the command's writes may have failed, so its work cannot be trusted to be whole.
    fn supervise(&self, options: &RunOptions) -> RunOutcome {
        let (confined, mut copy) = match self.prepare(options) {
            Ok(prepared) => prepared,
            Err(error) => {
                let kept = self.open_detached().and_then(|copy| self.keep_or_remove(copy));
                return RunOutcome { exit: Err(error), shared: Ok(None), kept };
            }
        };
        let exit = self.with_rights(options.may_commit(), || confined.sandbox.run(&options.command));
        if let Err(cause) = confined.release(&mut copy) {
            return self.keep_after_losing_daemon(&cause);
        }
        let shared = match (copy.perform(SetMountPoints(Vec::new())), &exit, &options.sharing) {
            (Err(error), ..) => Err(error),
            (_, Ok(0), Some((how, summary))) => self.share(&mut copy, *how, summary.clone()),
            _ => Ok(None),
        };
        RunOutcome { exit, shared, kept: self.keep_or_remove(Some(copy)) }
    }

    fn prepare(&self, options: &RunOptions) -> Result<(Confined, Handle)> {
        self.adopt_outside_edits()?;
        let client = self.run.connect(self.runner.home)?;
        let (record, mut copy) = self.attach_at_head(&client)?;
        let mut confined = Confined::new(self, &client, &record, &mut copy, &options.exposure)?;
        confined.sandbox.output_to_stderr = options.output_to_stderr;
        Ok((confined, copy))
    }

    /// Work that has conflicts stays on its base until they are resolved.
    fn attach_at_head(&self, client: &Client) -> Result<(MountRecord, Handle)> {
        let Attachment { record, resumed, .. } = self.attach(client)?;
        let mut copy = Handle::open(self.runner.home, &record)?;
        if resumed.is_some_and(|status| status.stale && status.conflicts.is_empty()) {
            copy.perform(Sync)?;
        }
        Ok((record, copy))
    }

    fn keep_after_losing_daemon(&self, cause: &Error) -> RunOutcome {
        let name = &self.run.name;
        let message = format!(
            "the run `{name}` lost its daemon, so its work may be incomplete, and is kept without being shared: {cause}"
        );
        let next =
            format!("see it with `section runs diff {name}`, and resume with `section run --name {name} -- CMD`");
        let kept = match self.open_detached() {
            Ok(copy) => copy.map(|copy| self.list_and_detach(copy)).transpose(),
            Err(error) => Err(error),
        };
        RunOutcome { exit: Err(Error::new(Code::MountFailed, message).next(next)), shared: Ok(None), kept }
    }
}
