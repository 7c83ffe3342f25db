//! Taking a snapshot, and the steps of a review, which all need this agent's signature.

use super::{Client, Draft, Route};
use crate::api::{
    Landed, ListProposals, Merge, MergePlan, NamedSnapshot, PlanMerge, ProposalView, Propose, Submit, SubmitVerdict,
    TakeSnapshot, check_open, proposal_outside_scope,
};
use crate::authority::Handler;
use crate::base::ids::{CommitId, FsId};
use crate::policy::review::{Finding, SignedVerdict, Verdict};
use crate::policy::signing::Domain;
use crate::records::Authorship;
use crate::source::NO_PROGRESS;
use crate::staging::Staging;
use crate::{Code, Result, wire};

/// Each further attempt follows a commit that changed one of the proposal's files in the meantime.
const MERGE_ATTEMPTS: usize = 64;

impl Client {
    pub fn propose(&self, draft: Draft<'_>, replaces: Option<String>) -> Result<ProposalView> {
        let (submit, staging) = self.sign(draft, Domain::Proposal)?;
        self.send_staged(wire::PROPOSE, Propose { submit, replaces }, |propose| &propose.submit, &staging)
    }

    pub fn take_snapshot(&self, draft: Draft<'_>, name: String) -> Result<NamedSnapshot> {
        let (submit, staging) = self.sign(draft, Domain::Snapshot)?;
        self.send_staged(wire::SNAPSHOT, TakeSnapshot { submit, name }, |take| &take.submit, &staging)
    }

    fn send_staged<C: Handler>(
        &self,
        route: &str,
        call: C,
        submit_of: fn(&C) -> &Submit,
        staging: &Staging,
    ) -> Result<C::Reply> {
        match &self.route {
            Route::Remote(remote) => self.ask(remote, || self.upload(remote, route, &call, submit_of(&call), staging)),
            Route::Embedded(authority) => call.run(&self.context(authority, NO_PROGRESS)),
        }
    }

    /// Lists the proposals, newest first.
    pub fn proposals(&self, fs: FsId, all: bool) -> Result<Vec<ProposalView>> {
        let mut found: Vec<ProposalView> = Vec::new();
        loop {
            match self.call(ListProposals { fs, all, before: found.last().map(|it| it.seq), limit: u64::MAX })? {
                page if page.is_empty() => return Ok(found),
                page => found.extend(page),
            }
        }
    }

    /// `output` goes with a check's result.
    pub fn judge(&self, seen: &ProposalView, finding: Finding, output: String) -> Result<ProposalView> {
        // The authority withholds the hash from one who cannot see the whole proposal, so there is nothing to sign.
        let Some(changes_hash) = seen.changes_hash else {
            check_open(seen.proposal_id, seen.state)?;
            return Err(proposal_outside_scope(seen.proposal_id));
        };
        let verdict = Verdict {
            fs_id: seen.fs_id,
            proposal_id: seen.proposal_id,
            changes_hash,
            by: self.caller.party(),
            finding,
        };
        let signature = self.login.key.sign(Domain::Verdict, &verdict);
        self.call(SubmitVerdict { signed: SignedVerdict { verdict, signature }, output })
    }

    pub fn merge(&self, fs: FsId, proposal: &str) -> Result<Landed> {
        let attempt = || {
            let MergePlan { proposal_id, base_commit_id, summary, changes_hash } =
                self.call(PlanMerge { fs, proposal: proposal.to_owned() })?;
            let commit = CommitId::random();
            let authorship =
                Authorship { fs_id: fs, commit_id: commit, base_commit_id, summary: &summary, changes_hash };
            let signature = self.login.key.sign(Domain::Commit, &authorship);
            self.call(Merge { fs, proposal: proposal_id, commit, changes_hash, signature })
        };
        for _ in 1..MERGE_ATTEMPTS {
            match attempt() {
                Err(error) if error.code() == Code::StaleBase => {}
                outcome => return outcome,
            }
        }
        attempt()
    }
}
