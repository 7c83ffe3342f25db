//! A gate: a worker that runs one check on each proposal, in a run that is thrown away.

use std::ffi::OsString;
use std::sync::mpsc;
use std::time::Duration;

use section::api::working_copy::TryProposal;
use section::api::{Cursor, Explain, GetFsState, GetProposal, GetRules, ProposalView, Step};
use section::base::hash::Hash;
use section::base::ids::{CommitId, ProposalId};
use section::base::limits::CHECK_OUTPUT_BYTES;
use section::client::Client;
use section::client::mounts::MountRecord;
use section::policy::capability::Capability;
use section::policy::review::Finding;
use section::policy::run::Bounds;
use section::policy::scope::Scope;
use section::records::{Event, EventKind};
use section::{Code, Error, Result};
use section_mountd::Handle;
use serde::Serialize;

use crate::claimed::{ClaimedRun, remove};
use crate::confine::{Confined, Exposure};
use crate::runner::{Runner, Starter};
use crate::sandbox::{Ending, Interruption};

/// The gate waits this long before it tries an authority that did not answer again.
const RETRY_PAUSE: Duration = Duration::from_secs(2);

pub struct GateOptions {
    /// The check's name, as the rules have it.
    pub check: String,
    /// Proposals that have failed the check count as waiting for it.
    pub retry_failed: bool,
    /// A command that takes longer is killed, and has failed.
    pub timeout: Duration,
    pub exposure: Exposure,
    /// The program, and its arguments.
    pub command: Vec<OsString>,
}

#[derive(Serialize)]
pub struct CheckResult {
    pub proposal_id: ProposalId,
    pub name: String,
    pub passed: bool,
    /// The head that the proposal was merged with for the check.
    pub onto_commit_id: Option<CommitId>,
    /// The end of what the command wrote.
    pub output: String,
}

/// This is called with each result once the authority has recorded it. An error stops the gate.
type OnResult<'a> = &'a mut dyn FnMut(CheckResult) -> Result<()>;

pub struct Gate<'a> {
    runner: &'a Runner<'a>,
    starter: Starter,
    options: GateOptions,
    interruption: Interruption,
}

impl<'a> Gate<'a> {
    /// From here on, a signal that would end the process waits until the check in progress has been cleaned up.
    pub fn new(runner: &'a Runner<'a>, starter: Starter, options: GateOptions) -> Result<Self> {
        let gate = Self { runner, starter, options, interruption: Interruption::watch()? };
        gate.check_right()?;
        for run in runner.home.runs()?.iter().filter(|run| run.is_check) {
            // A worker that was killed left this. The run of one that is at work cannot be claimed, and stays.
            let _ = runner.discard(&run.name);
        }
        Ok(gate)
    }

    fn check_right(&self) -> Result<()> {
        let (client, fs) = (&self.starter.client, self.starter.fs);
        let agent = client.caller().agent.to_string();
        let answer = client.call(Explain { fs, agent, capability: Capability::Gate, path: None })?;
        if answer.allowed {
            return Ok(());
        }
        Err(Error::new(Code::GrantDenied, format!("{} has no `gate`: {}", client.login.name, answer.reason))
            .with("rule", answer.rule)
            .next("ask for `--capabilities read,gate`"))
    }

    /// Checks the proposals that are waiting, and then each one that comes.
    pub fn follow(&self, on_result: OnResult<'_>) -> Result<()> {
        let (client, fs) = (self.starter.client.clone(), self.starter.fs);
        let cursor = Cursor::Seq(client.call(GetFsState(fs))?.last_seq);
        let (wake, woken) = mpsc::sync_channel(1);
        let listener = std::thread::spawn(move || {
            client.follow(fs, cursor, &mut |event: &Event| {
                use EventKind::*;
                if matches!(event.kind, ProposalCreated | CommitMaterialized | RulesChanged | GrantCreated) {
                    // A full channel already holds a wake-up.
                    let _ = wake.try_send(());
                }
                Ok(())
            })
        });
        loop {
            match self.check_waiting(on_result) {
                Ok(()) => {
                    if woken.recv().is_err() {
                        return listener.join().unwrap_or(Ok(()));
                    }
                }
                Err(error) if error.code().retryable() => {
                    self.runner.warn(format!("trying again: {error}"));
                    std::thread::sleep(RETRY_PAUSE);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Checks the proposals that have no result yet, oldest first.
    pub fn check_waiting(&self, on_result: OnResult<'_>) -> Result<()> {
        let (client, fs) = (&self.starter.client, self.starter.fs);
        let (head, rules) = (client.call(GetFsState(fs))?.summary.head_commit_id, client.call(GetRules(fs))?);
        let has_result = |it: &ProposalView| {
            it.checks.iter().filter(|check| check.name == self.options.check && !check.lapsed).any(|check| {
                let is_current = check.onto_commit_id == head;
                if check.passed {
                    is_current || rules.allow_stale_checks
                } else {
                    is_current && !self.options.retry_failed
                }
            })
        };
        for waiting in client.proposals(fs, false)?.iter().rev().filter(|it| !has_result(it)) {
            if !waiting.allows.contains(&Step::Check) {
                let id = waiting.proposal_id.short();
                self.runner.warn(format!("{id} is this agent's own, or reaches outside its scope"));
                continue;
            }
            match self.check(waiting, on_result) {
                Err(error) if error.code() == Code::ProposalClosed => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// Checks one proposal, even if it has a result.
    pub fn check_one(&self, proposal: String, on_result: OnResult<'_>) -> Result<()> {
        self.check(&self.starter.client.call(GetProposal { fs: self.starter.fs, proposal })?, on_result)
    }

    /// This does nothing if another worker of this home is checking the proposal.
    fn check(&self, proposal: &ProposalView, on_result: OnResult<'_>) -> Result<()> {
        let (client, home, check) = (&self.starter.client, self.runner.home, &self.options.check);
        let name = format!("check-{}", hex::encode(&Hash::of(format!("{} {check}", proposal.proposal_id)).0[..8]));
        // The claim makes the run's directory, so a signal must wait from before it.
        let checked = self.interruption.deferred(|| {
            let claim = match home.claim_run(&name) {
                Err(error) if error.code() == Code::MountBusy => return Ok(None),
                other => other?,
            };
            let bounds = Bounds { scope: vec![Scope::everything()], may_commit: false };
            let run = client.start_run(proposal.fs_id, &name, bounds, self.starter.config_file.clone(), true)?;
            let claimed = ClaimedRun::new(self.runner, run, client.clone(), claim)?;
            let result = self.check_in(&claimed, proposal);
            remove(home, &claimed.run)?;
            result.map(Some)
        })?;
        let Some(mut result) = checked else { return Ok(()) };
        let output = &mut result.output;
        output.drain(..output.ceil_char_boundary(output.len().saturating_sub(CHECK_OUTPUT_BYTES)));
        let finding = Finding::Checked {
            name: check.clone(),
            onto: result.onto_commit_id,
            passed: result.passed,
            output_hash: Hash::of(&result.output),
        };
        client.judge(proposal, finding, result.output.clone())?;
        on_result(result)
    }

    fn check_in(&self, claimed: &ClaimedRun<'_>, proposal: &ProposalView) -> Result<CheckResult> {
        let client = claimed.run.connect(self.runner.home)?;
        let attached = claimed.attach(&client)?;
        let (passed, output) = match self.merge_and_run(claimed, &client, &attached.record, proposal) {
            Ok((Ending::Exit(0), output)) => (true, output),
            Ok((Ending::Exit(status), output)) => (false, format!("{output}[exit status {status}]\n")),
            Ok((Ending::TimedOut, output)) => {
                (false, format!("{output}[timed out after {:?}]\n", self.options.timeout))
            }
            // The proposal may be what removed the program, or put a symlink where something is to be exposed.
            Err(error) if matches!(error.code(), Code::MergeConflict | Code::CommandFailed | Code::UnsupportedPath) => {
                (false, format!("[{error}]\n"))
            }
            Err(error) => return Err(error),
        };
        let name = self.options.check.clone();
        Ok(CheckResult { proposal_id: proposal.proposal_id, name, passed, onto_commit_id: attached.base, output })
    }

    fn merge_and_run(
        &self,
        claimed: &ClaimedRun<'_>,
        client: &Client,
        record: &MountRecord,
        proposal: &ProposalView,
    ) -> Result<(Ending, String)> {
        let GateOptions { command, timeout, exposure, .. } = &self.options;
        let mut copy = Handle::open(self.runner.home, record)?;
        copy.perform(TryProposal { proposal: proposal.proposal_id, its_base: proposal.base_commit_id })?;
        let confined = Confined::new(claimed, client, record, &mut copy, exposure)?;
        let ran = claimed.with_rights(false, || confined.sandbox.capture(command, *timeout, &self.interruption));
        // A command that lost its files on the way says nothing about the proposal.
        confined.release(&mut copy)?;
        ran
    }
}
