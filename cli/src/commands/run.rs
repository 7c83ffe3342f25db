//! `section run`: one command in a sandbox, with an identity and a working copy of its own.

use std::ffi::OsString;
use std::path::Path;

use clap::Args;
use section::api::check_summary;
use section::base::ids::random_bytes;
use section::{Code, Error, Result};
use section_runs::{RunOptions, RunOutcome, Sharing};
use serde_json::json;

use crate::app::{App, Target};
use crate::args::ExposureArgs;
use crate::output::Text;
use crate::render::runs::{describe_run, run_report};

#[derive(Args)]
pub(crate) struct Start {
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
    exposure: ExposureArgs,
    /// The program, and its arguments
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Start {
    /// Returns the exit status.
    pub(crate) fn run(self, app: &App) -> Result<u8> {
        if let Some(message) = &self.message {
            check_summary(message)?;
        }
        let name = self.name.clone().unwrap_or_else(|| hex::encode(random_bytes::<4>()));
        let starter = self.target(app, &name)?.into_starter(app);
        let options = RunOptions {
            name,
            sharing: self.sharing(),
            scope: self.scope,
            room: self.room,
            exposure: self.exposure.into_exposure()?,
            command: self.command,
            output_to_stderr: app.out.json,
        };
        let outcome = app.runner().run(starter, &options)?;
        report(app, &options.name, outcome)
    }

    fn sharing(&self) -> Option<(Sharing, String)> {
        let program = Path::new(&self.command[0]).file_name().unwrap_or_default().display();
        let message = self.message.clone().unwrap_or_else(|| format!("Run {program}"));
        if self.commit {
            Some((Sharing::Commit, message))
        } else if self.propose {
            Some((Sharing::Propose, message))
        } else {
            None
        }
    }

    /// Outside any FS, a run that is resumed says which FS is meant.
    fn target(&self, app: &App, name: &str) -> Result<Target> {
        let earlier = app.home.find_run(name)?;
        if let Some(word) = &self.fs {
            return app.target(word);
        }
        if let Some(run) = earlier {
            return match app.target_at(Path::new(".")) {
                Ok(Some(target)) => Ok(target),
                _ => app.target(&run.fs_id.to_string()),
            };
        }
        app.target_or_here(None).map_err(|error| match error.code() {
            Code::UnknownAgent | Code::UnknownFs => error.next("run `section init` in your project, or name an FS"),
            _ => error,
        })
    }
}

/// The text goes to standard error, since standard output was the command's.
fn report(app: &App, name: &str, RunOutcome { exit, shared, kept }: RunOutcome) -> Result<u8> {
    let work = kept.as_ref().ok().and_then(Option::as_ref);
    if !app.out.json {
        let mut text = Text::default();
        describe_run(&mut text, name, shared.as_ref().ok().and_then(Option::as_ref), work);
        match (&exit, &shared, &kept) {
            (Ok(_), Ok(None), Ok(None)) => text.line("The run left nothing uncommitted."),
            (_, _, Err(error)) => {
                text.line(format_args!("Run {name} is kept, though its work cannot be listed now: {error}"))
            }
            _ => {}
        }
        text.to_stderr();
    }
    let is_kept = !matches!(kept, Ok(None));
    let about_run = |error: Error| error.with("run", is_kept.then_some(name));
    let (exit, shared) = (exit.map_err(about_run)?, shared.map_err(about_run)?);
    let mut report = run_report(name, is_kept, shared.as_ref());
    report["exit_status"] = json!(exit);
    report["work"] = json!(work.map(|work| &work.status));
    app.out.print(&report, |_| {})?;
    Ok(exit)
}
