//! `section gate`: a worker that runs one check on each proposal, in a run that is thrown away.

use std::ffi::OsString;
use std::sync::mpsc;
use std::time::Duration;

use clap::{Args, Subcommand};
use section::api::{Cursor, Explain, GetFsState, GetProposal, GetRules, ProposalView, Step};
use section::base::hash::Hash;
use section::base::ids::CommitId;
use section::base::limits::CHECK_OUTPUT_BYTES;
use section::base::text::check_name;
use section::base::time;
use section::policy::capability::Capability;
use section::policy::review::Finding;
use section::policy::run::Bounds;
use section::policy::scope::Scope;
use section::records::{Event, EventKind};
use section::workcopy::verbs::TryProposal;
use section::{Code, Error, Result};
use section_mountd::Handle;
use serde_json::json;

use super::confine::LetIn;
use super::kept::discard;
use super::open::{OpenRun, remove};
use crate::app::{App, Target};
use crate::args::FsArg;
use crate::output::{Output, Text};
use crate::sandbox::{Ending, Interruption};

/// Between tries at an authority that did not answer.
const PAUSE: Duration = Duration::from_secs(2);

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Run a command in the sandbox on what merging each proposal would give, and report how it went
    Run(Gate),
}

#[derive(Args)]
pub struct Gate {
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
    let_in: LetIn,
    /// The program, and its arguments
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

struct Worker<'a> {
    gate: &'a Gate,
    app: &'a App,
    target: Target,
    timeout: Duration,
    interruption: Interruption,
}

impl Command {
    pub fn run(self, app: &App) -> Result<()> {
        let Self::Run(gate) = self;
        check_name("check", &gate.check)?;
        let (timeout, target) = (time::parse_span(&gate.timeout)?, app.target(&gate.fs.fs)?);
        let worker = Worker { gate: &gate, app, target, timeout, interruption: Interruption::watch()? };
        worker.check_right()?;
        // What a worker that was killed left. One that is at work cannot be claimed.
        app.home.runs()?.iter().filter(|run| run.is_check).for_each(|run| _ = discard(app, &run.name));
        let done = match &gate.proposal {
            Some(word) => worker
                .check(&worker.target.client.call(GetProposal { fs: worker.target.fs, proposal: word.clone() })?)
                .map(Vec::from_iter),
            None if gate.once => worker.check_waiting(),
            None => return worker.follow(),
        }?;
        app.out.print(&json!({ "checks": done }), |text| {
            if done.is_empty() {
                text.line("No proposal is waiting for this check. `--retry-failed` takes those that failed it.");
            }
        })
    }
}

impl Worker<'_> {
    fn check_right(&self) -> Result<()> {
        let (client, fs) = (&self.target.client, self.target.fs);
        let agent = client.caller().agent.to_string();
        let answer = client.call(Explain { fs, agent, capability: Capability::Gate, path: None })?;
        let refusal =
            || Error::new(Code::GrantDenied, format!("{} has no `gate`: {}", client.login.name, answer.reason));
        answer
            .allowed
            .then_some(())
            .ok_or_else(|| refusal().with("rule", answer.rule).next("ask for `--capabilities read,gate`"))
    }

    fn follow(&self) -> Result<()> {
        let (client, fs) = (self.target.client.clone(), self.target.fs);
        let (cursor, (ring, rung)) = (Cursor::Seq(client.call(GetFsState(fs))?.last_seq), mpsc::sync_channel(1));
        let listener = std::thread::spawn(move || {
            client.follow(fs, cursor, &mut |event: &Event| {
                use EventKind::*;
                if matches!(event.kind, ProposalCreated | CommitMaterialized | RulesChanged | GrantCreated) {
                    // A full channel already holds a wake-up.
                    let _ = ring.try_send(());
                }
                Ok(())
            })
        });
        loop {
            match self.check_waiting() {
                Err(error) if error.code().retryable() => {
                    tracing::warn!("trying again: {error}");
                    std::thread::sleep(PAUSE);
                }
                Err(error) => return Err(error),
                Ok(_) if rung.recv().is_err() => return listener.join().unwrap_or(Ok(())),
                Ok(_) => {}
            }
        }
    }

    /// Oldest first.
    fn check_waiting(&self) -> Result<Vec<serde_json::Value>> {
        let (client, fs) = (&self.target.client, self.target.fs);
        let (head, rules) = (client.call(GetFsState(fs))?.summary.head_commit_id, client.call(GetRules(fs))?);
        let has_result = |it: &ProposalView| {
            let mut results = it.checks.iter().filter(|check| check.name == self.gate.check && !check.lapsed);
            results.any(|check| match check.passed {
                true => check.onto_commit_id == head || rules.allow_stale_checks,
                false => check.onto_commit_id == head && !self.gate.retry_failed,
            })
        };
        let mut done = Vec::new();
        for waiting in client.proposals(fs, false)?.iter().rev().filter(|it| !has_result(it)) {
            if !waiting.allows.contains(&Step::Check) {
                tracing::warn!("{} is this agent's own, or reaches outside its scope", waiting.proposal_id.short());
                continue;
            }
            match self.check(waiting) {
                Err(error) if error.code() == Code::ProposalClosed => {}
                outcome => done.extend(outcome?),
            }
        }
        Ok(done)
    }

    /// `None` if another worker of this home is at it.
    fn check(&self, proposal: &ProposalView) -> Result<Option<serde_json::Value>> {
        let (app, client, id, check) =
            (self.app.refreshed()?, &self.target.client, proposal.proposal_id, &self.gate.check);
        let name = format!("check-{}", hex::encode(&Hash::of(format!("{id} {check}")).0[..8]));
        let claim = match app.home.claim_run(&name) {
            Err(error) if error.code() == Code::MountBusy => return Ok(None),
            other => other?,
        };
        let outcome = self.interruption.deferred(|| {
            let (bounds, config) =
                (Bounds { scope: vec![Scope::everything()], may_commit: false }, self.target.config(&app));
            let run = client.start_run(proposal.fs_id, &name, bounds, config, true)?;
            let open = OpenRun::new(&app, (run, client.clone()), claim)?;
            let outcome = self.try_out(&open, proposal);
            remove(&app, &open.run).and(outcome)
        });
        let (onto, passed, mut output) = outcome?;
        output.drain(..output.ceil_char_boundary(output.len().saturating_sub(CHECK_OUTPUT_BYTES)));
        let finding = Finding::Checked { name: check.clone(), onto, passed, output_hash: Hash::of(&output) };
        client.judge(proposal, finding, output.clone())?;
        let result =
            json!({ "proposal_id": id, "name": check, "passed": passed, "onto_commit_id": onto, "output": output });
        // A worker that stops by itself prints one document at its end.
        let stops = self.gate.once || self.gate.proposal.is_some();
        if !(app.out.json && stops) {
            let print = if stops { Output::print } else { Output::stream };
            print(app.out, &result, |text: &mut Text| {
                text.line(format_args!("{} {check} {}", id.short(), if passed { "passed" } else { "failed" }));
                let lines: Vec<&str> = output.lines().filter(|_| !passed).collect();
                lines[lines.len().saturating_sub(5)..].iter().for_each(|line| text.line(format_args!("    {line}")));
            })?;
        }
        Ok(Some(result))
    }

    /// The head that it was merged with, whether it passed, and the end of its output.
    fn try_out(&self, open: &OpenRun<'_>, proposal: &ProposalView) -> Result<(Option<CommitId>, bool, String)> {
        let client = open.run.connect(&open.app.home)?;
        let attached = open.attach(&client)?;
        let merge = TryProposal { proposal: proposal.proposal_id, its_base: proposal.base_commit_id };
        let ran = Handle::open(&open.app.home, &attached.record)?.perform(merge).and_then(|()| {
            let confined = self.gate.let_in.confine(open, &client, &attached.record)?;
            open.lending(false, || confined.sandbox.capture(&self.gate.command, self.timeout, &self.interruption))
        });
        let (passed, output) = match ran {
            Ok((Ending::Exit(0), output)) => (true, output),
            Ok((Ending::Exit(status), output)) => (false, format!("{output}[exit status {status}]\n")),
            Ok((Ending::TimedOut, output)) => (false, format!("{output}[timed out after {:?}]\n", self.timeout)),
            // The proposal may be what removed the program, or put a symlink where something is to be let in.
            Err(error) if matches!(error.code(), Code::MergeConflict | Code::CommandFailed | Code::UnsupportedPath) => {
                (false, format!("[{error}]\n"))
            }
            Err(error) => return Err(error),
        };
        Ok((attached.base, passed, output))
    }
}
