//! `section run`: one command in a sandbox, with an identity and a working copy of its own.

mod confine;
pub mod kept;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use clap::Args;
use section::authority::commit::check_summary;
use section::authority::filesystems::GetFsState;
use section::authority::runs::LOAN_LIFE;
use section::base::ids::random_bytes;
use section::client::Client;
use section::client::mounts::Mode;
use section::client::runs::Run;
use section::policy::run::Bounds;
use section::policy::scope::Scope;
use section::workcopy::verbs::Sync;
use section::{Code, Error, Result};
use section_mountd::{AttachOptions, Attachment, Handle, NO_FUSE};

pub use self::confine::{RUN_VARIABLE, hidden_paths};
use self::kept::OpenRun;
use crate::app::{App, Target};
use crate::sandbox;

#[derive(Args)]
pub struct Start {
    /// An id, a name or a path [default: the FS around the current directory]
    fs: Option<String>,
    /// Name the run, or resume the kept run of this name
    #[arg(long, value_name = "RUN")]
    name: Option<String>,
    /// Let the run commit, and commit its work if the command exits with 0
    #[arg(long)]
    commit: bool,
    /// The message for `--commit` [default: names the program]
    #[arg(short, long, value_name = "TEXT", requires = "commit", allow_hyphen_values = true)]
    message: Option<String>,
    /// Show it only these paths; may be repeated
    #[arg(long, value_name = "GLOB")]
    scope: Vec<String>,
    /// Hold it to what everyone in this room may see and do
    #[arg(long)]
    room: Option<String>,
    /// Let in a file or directory, read-only, or writable as PATH:rw; may be repeated
    #[arg(long, value_name = "PATH")]
    expose: Vec<String>,
    /// Pass a variable, or set one as NAME=VALUE; may be repeated
    #[arg(long, value_name = "NAME")]
    env: Vec<String>,
    /// The program, and its arguments
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Start {
    /// Gives the exit status.
    pub fn run(self, app: &App) -> Result<u8> {
        self.message.iter().try_for_each(|message| check_summary(message))?;
        let name = self.name.clone().unwrap_or_else(|| hex::encode(random_bytes::<4>()));
        let claim = app.home.claim_run(&name)?;
        let begun = self.begin(app, &name).inspect_err(|_| _ = std::fs::remove_dir(app.home.run_dir(&name)))?;
        let open = OpenRun::new(app, begun, claim)?;
        let exit = open.adopt_outside_edits().and_then(|()| self.supervise(&open));
        let program = Path::new(&self.command[0]).file_name().unwrap_or_default().display();
        let message = self.message.clone().unwrap_or_else(|| format!("Run {program}"));
        open.finish(exit, self.commit.then_some(message))
    }

    fn begin(&self, app: &App, name: &str) -> Result<(Run, Client)> {
        let earlier = app.home.find_run(name)?;
        let is_in_an_fs = || matches!(app.target_at(Path::new(".")), Ok(Some(_)));
        let word =
            self.fs.clone().or_else(|| earlier.as_ref().filter(|_| !is_in_an_fs()).map(|run| run.fs_id.to_string()));
        let Target { mut client, fs, copy, .. } =
            app.target_or_here(word.as_deref()).map_err(|error| match error.code() {
                Code::UnknownAgent | Code::UnknownFs if word.is_none() => {
                    error.next("run `section init` in your project, or name an FS")
                }
                _ => error,
            })?;
        let names = [&*client.call(GetFsState(fs))?.summary.record.name, &fs.to_string()];
        let mut scope = self.scope.iter().map(|typed| Scope::parse(typed, &names)).collect::<Result<Vec<_>>>()?;
        if scope.is_empty() {
            scope = earlier.as_ref().map_or_else(|| vec![Scope::everything()], |run| run.scope.clone());
        }
        if let Some(room) = self.room.clone().or_else(|| earlier.as_ref()?.room.clone()) {
            client.enter_room(fs, Some(room))?;
        }
        let Some(mut run) = earlier else {
            let config = copy.and_then(|copy| copy.config).or_else(|| app.config_file());
            return client
                .start_run(fs, name, Bounds { scope, may_commit: self.commit }, config)
                .map(|run| (run, client));
        };
        let caller = client.caller();
        if (run.fs_id, run.starter_installation_id, run.acting_as) != (fs, caller.installation, caller.acting_as) {
            return Err(Error::new(Code::NameTaken, format!("the run `{name}` is another agent's, or of another FS")));
        }
        (run.scope, run.room) = (scope, caller.room.clone().map(|(_, room)| room));
        run.lend(&client, self.commit).and_then(|()| run.save(&app.home)).map(|()| (run, client))
    }

    fn supervise(&self, open: &OpenRun<'_>) -> Result<u8> {
        let (home, run) = (&open.app.home, &open.run);
        let client = run.connect(home)?;
        let Attachment { record, resumed, .. } = attach(open, &client)?;
        if resumed.is_some_and(|status| status.stale && status.conflicts.is_empty()) {
            Handle::open(home, &record)?.perform(Sync)?;
        }

        let confined = self.confine(open, &client, &record)?;
        let (going, ended) = mpsc::channel::<()>();
        let exit = std::thread::scope(|threads| {
            threads.spawn(move || {
                while ended.recv_timeout(Duration::from_millis(LOAN_LIFE as u64 / 5)) == Err(RecvTimeoutError::Timeout)
                {
                    // A later try may do, and the mount refuses by itself if none does.
                    let _ = run.lend(&open.starter, self.commit);
                }
            });
            let exit = confined.sandbox.run(&self.command);
            drop(going);
            exit
        });
        drop(confined);
        exit
    }
}

fn attach(open: &OpenRun<'_>, client: &Client) -> Result<Attachment> {
    let run = &open.run;
    let attach_at = |root: PathBuf, mode| {
        let options = AttachOptions { root, at: None, config: run.config.clone(), mode: Some(mode) };
        // Only if it is empty: it may show the work by now.
        section_mountd::attach(client, run.fs_id, &options).inspect_err(|_| _ = std::fs::remove_dir(&options.root))
    };
    if let Some(earlier) = open.put_away()?.filter(kept::has_directory) {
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
