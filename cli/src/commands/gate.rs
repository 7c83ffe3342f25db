//! `section gate`.

use std::ffi::OsString;

use clap::{Args, Subcommand};
use section::Result;
use section::base::text::check_name;
use section::base::time;
use section_runs::{CheckResult, Gate, GateOptions};
use serde_json::json;

use crate::app::App;
use crate::args::{ExposureArgs, FsArg};
use crate::output::Text;

#[derive(Subcommand)]
#[command(defer = true)]
pub(crate) enum Command {
    /// Run a command in the sandbox on what merging each proposal would give, and report how it went
    Run(Run),
}

#[derive(Args)]
pub(crate) struct Run {
    #[command(flatten)]
    fs: FsArg,
    /// The check's name, as the rules have it
    #[arg(long, value_name = "NAME")]
    check: String,
    /// Check the proposals that are waiting and stop, instead of waiting for more
    #[arg(long)]
    once: bool,
    /// With `--once`, also check again those that failed
    #[arg(long, requires = "once")]
    retry_failed: bool,
    /// Check only this proposal, even if it has a result, and stop
    #[arg(long, value_name = "ID")]
    proposal: Option<String>,
    /// A command that takes longer is killed, and has failed
    #[arg(long, value_name = "SPAN", default_value = "10m")]
    timeout: String,
    #[command(flatten)]
    exposure: ExposureArgs,
    /// The program, and its arguments
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

fn describe(text: &mut Text, result: &CheckResult) {
    let verdict = if result.passed { "passed" } else { "failed" };
    text.line(format_args!("{} {} {verdict}", result.proposal_id.short(), result.name));
    if !result.passed {
        let lines: Vec<&str> = result.output.lines().collect();
        for line in &lines[lines.len().saturating_sub(5)..] {
            text.line(format_args!("    {line}"));
        }
    }
}

impl Command {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        let Self::Run(args) = self;
        check_name("check", &args.check)?;
        let options = GateOptions {
            check: args.check,
            retry_failed: args.retry_failed,
            timeout: time::parse_span(&args.timeout)?,
            exposure: args.exposure.into_exposure()?,
            command: args.command,
        };
        let runner = app.runner();
        let gate = Gate::new(&runner, app.target(&args.fs.fs)?.into_starter(app), options)?;
        if !args.once && args.proposal.is_none() {
            return gate.follow(&mut |result| app.out.stream(&result, |text| describe(text, &result)));
        }

        // A gate that stops by itself prints its JSON as one document, at the end.
        let mut results = Vec::new();
        let mut on_result = |result| {
            if !app.out.json {
                app.out.print(&(), |text| describe(text, &result))?;
            }
            results.push(result);
            Ok(())
        };
        match args.proposal {
            Some(proposal) => gate.check_one(proposal, &mut on_result)?,
            None => gate.check_waiting(&mut on_result)?,
        }
        app.out.print(&json!({ "checks": results }), |text| {
            if results.is_empty() {
                text.line("No proposal is waiting for this check. `--retry-failed` takes those that failed it.");
            }
        })
    }
}
