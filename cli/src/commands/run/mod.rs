//! `section run`: one command in a sandbox, with an identity and a working copy of its own.

mod confine;
mod fork;
pub mod gate;
pub mod kept;
mod open;

use std::ffi::OsString;
use std::path::Path;

use clap::Args;
use section::api::{GetFsState, check_summary};
use section::base::ids::random_bytes;
use section::client::Client;
use section::client::runs::Run;
use section::policy::run::Bounds;
use section::policy::scope::Scope;
use section::workcopy::verbs::Sync;
use section::{Code, Error, Result};
use section_mountd::{Attachment, Handle};

use self::confine::LetIn;
use self::open::OpenRun;
use crate::app::{App, Target};

pub use self::confine::{RUN_VARIABLE, hidden_paths};
pub use self::open::Sharing;

#[derive(Args)]
pub struct Start {
    /// An id, a name or a path [default: the FS around the current directory]
    fs: Option<String>,
    /// Name the run, or resume the kept run of this name
    #[arg(long, value_name = "RUN")]
    name: Option<String>,
    /// Let the run commit, and commit its work if the command exits with 0
    #[arg(long, group = "sharing")]
    commit: bool,
    /// Propose its work for review if the command exits with 0
    #[arg(long, group = "sharing")]
    propose: bool,
    /// The message for `--commit` or `--propose` [default: names the program]
    #[arg(short, long, value_name = "TEXT", requires = "sharing", allow_hyphen_values = true)]
    message: Option<String>,
    /// Show it only these paths; may be repeated
    #[arg(long, value_name = "GLOB")]
    scope: Vec<String>,
    /// Hold it to what everyone in this room may see and do
    #[arg(long)]
    room: Option<String>,
    #[command(flatten)]
    let_in: LetIn,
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
        let how = if self.commit { Some(Sharing::Commit) } else { self.propose.then_some(Sharing::Propose) };
        open.finish(exit, how.map(|how| (how, message)))
    }

    fn begin(&self, app: &App, name: &str) -> Result<(Run, Client)> {
        let earlier = app.home.find_run(name)?;
        let is_in_an_fs = || matches!(app.target_at(Path::new(".")), Ok(Some(_)));
        let word =
            self.fs.clone().or_else(|| earlier.as_ref().filter(|_| !is_in_an_fs()).map(|run| run.fs_id.to_string()));
        let target = app.target_or_here(word.as_deref()).map_err(|error| match error.code() {
            Code::UnknownAgent | Code::UnknownFs if word.is_none() => {
                error.next("run `section init` in your project, or name an FS")
            }
            _ => error,
        })?;
        let (config, Target { mut client, fs, .. }) = (target.config(app), target);
        let names = [&*client.call(GetFsState(fs))?.summary.record.name, &fs.to_string()];
        let mut scope = self.scope.iter().map(|typed| Scope::parse(typed, &names)).collect::<Result<Vec<_>>>()?;
        if scope.is_empty() {
            scope = earlier.as_ref().map_or_else(|| vec![Scope::everything()], |run| run.scope.clone());
        }
        if let Some(room) = self.room.clone().or_else(|| earlier.as_ref()?.room.clone()) {
            client.enter_room(fs, Some(room))?;
        }
        let Some(mut run) = earlier else {
            return client
                .start_run(fs, name, Bounds { scope, may_commit: self.commit }, config, false)
                .map(|run| (run, client));
        };
        let caller = client.caller();
        if (run.fs_id, run.starter_installation_id, run.acting_as) != (fs, caller.installation, caller.acting_as) {
            return Err(Error::new(Code::NameTaken, format!("the run `{name}` is another agent's, or of another FS")));
        }
        (run.scope, run.room) = (scope, caller.room.clone().map(|(_, room)| room));
        run.renew_rights(&client, self.commit).and_then(|()| run.save(&app.home)).map(|()| (run, client))
    }

    fn supervise(&self, open: &OpenRun<'_>) -> Result<u8> {
        let (home, run) = (&open.app.home, &open.run);
        let client = run.connect(home)?;
        let Attachment { record, resumed, .. } = open.attach(&client)?;
        if resumed.is_some_and(|status| status.stale && status.conflicts.is_empty()) {
            Handle::open(home, &record)?.perform(Sync)?;
        }

        let confined = self.let_in.confine(open, &client, &record)?;
        open.lending(self.commit, || confined.sandbox.run(&self.command))
    }
}
