//! Works out whose verdict on a proposal counts. Rights are read afresh, so a revoked author or reviewer counts for
//! nothing.

use std::cell::OnceCell;

use crate::api::{Step, proposal_outside_scope};
use crate::authority::access::Access;
use crate::authority::{Caller, OpenFs};
use crate::base::ids::CommitId;
use crate::control::Tx;
use crate::control::proposals::StoredVerdict;
use crate::policy::action::Action;
use crate::policy::region::Target;
use crate::policy::review::{Party, ReviewRules, SignedVerdict, Unmet};
use crate::policy::rights::Rule;
use crate::policy::signing::Domain;
use crate::records::Proposal;
use crate::store::Change;
use crate::store::diff::{Everything, NodeChange};
use crate::{Error, RepoPath, Result};

/// A verdict, and whether it counts.
type Weighed = (StoredVerdict, bool);

pub(super) struct Assessment<'a> {
    tx: &'a Tx<'a>,
    fs: &'a OpenFs,
    proposal: &'a Proposal,
    /// These are worked out only for those who are held to part of the FS.
    changes: OnceCell<Result<Vec<Change>>>,
}

fn allowed(outcome: Result<()>) -> Result<bool> {
    match outcome {
        Ok(()) => Ok(true),
        Err(error) if error.is_denial() => Ok(false),
        Err(error) => Err(error),
    }
}

impl<'a> Assessment<'a> {
    pub(super) fn new(tx: &'a Tx<'a>, fs: &'a OpenFs, proposal: &'a Proposal) -> Self {
        Self { tx, fs, proposal, changes: OnceCell::new() }
    }

    fn changes(&self) -> Result<&[Change]> {
        let changes = self.changes.get_or_init(|| {
            let base = self.fs.root(self.tx, self.proposal.base_commit_id)?;
            let changes = self.fs.store.diff(&Everything, base, self.proposal.root_tree, &RepoPath::root())?;
            Ok(changes.iter().map(NodeChange::change).collect())
        });
        changes.as_deref().map_err(Error::clone)
    }

    /// The refusal names no path that the caller cannot read.
    fn check(&self, access: &Access, action: Action) -> Result<()> {
        if access.reads_everything && access.check(action, Target::Beneath(&RepoPath::root())).is_ok() {
            return Ok(());
        }
        access.check(action, Target::Anywhere)?;
        let changes = self.changes()?;
        let mut verdicts = changes.iter().zip(access.check_changes(action, changes));
        match verdicts.find_map(|(change, verdict)| Some((change, verdict.err()?))) {
            None => Ok(()),
            Some((change, refusal)) if access.readable.allows(Target::Path(&change.path)) => Err(refusal),
            Some(_) => Err(proposal_outside_scope(self.proposal.proposal_id)),
        }
    }

    pub(crate) fn check_step(&self, access: &Access, step: Step) -> Result<()> {
        let (action, must_be_another) = match step {
            Step::Approve => (Action::Review, true),
            Step::Reject => (Action::Review, false),
            Step::Check => (Action::Gate, !access.is_owner()),
            Step::Merge => (Action::Merge, false),
        };
        self.check(access, action)?;
        if must_be_another && access.party().is_among(&self.proposal.authors) {
            return Err(super::refuse(self.proposal, Rule::OwnProposal, "ask another agent"));
        }
        Ok(())
    }

    pub(super) fn allows(&self, access: &Access, step: Step) -> Result<bool> {
        allowed(self.check_step(access, step))
    }

    /// A run's rights end with it, so its starter answers for it.
    fn holds(&self, party: &Party, action: Action) -> Result<bool> {
        let run_rights = self.tx.installation(party.installation_id)?.and_then(|it| it.run);
        let (agent, installation) = run_rights.map_or((party.actor_agent_id, party.installation_id), |run_rights| {
            (run_rights.starter, run_rights.starter_installation)
        });
        let acting_as = Some(party.agent_id).filter(|seat| *seat != agent);
        let caller = Caller { agent, installation, acting_as, room: None, run_starter: None };
        allowed(Access::current(self.tx, self.fs, &caller).and_then(|access| self.check(&access, action)))
    }

    fn counts(&self, SignedVerdict { verdict, signature }: &SignedVerdict) -> Result<bool> {
        let (proposal, signer) = (self.proposal, self.tx.installation(verdict.by.installation_id)?);
        let is_genuine = (verdict.fs_id, verdict.proposal_id, verdict.changes_hash)
            == (proposal.fs_id, proposal.proposal_id, proposal.changes_hash)
            && signer.is_some_and(|it| {
                it.agent_id == verdict.by.actor_agent_id && it.public_key.verifies(Domain::Verdict, verdict, signature)
            });
        Ok(is_genuine && self.holds(&verdict.by, verdict.finding.action())?)
    }

    /// Gives each verdict, and what is still lacking for a merge onto `head`.
    pub(crate) fn assess(&self, rules: &ReviewRules, head: Option<CommitId>) -> Result<(Vec<Weighed>, Vec<Unmet>)> {
        let weigh = |stored: StoredVerdict| self.counts(&stored.signed).map(|counts| (stored, counts));
        let verdicts =
            self.tx.verdicts(self.proposal.proposal_id)?.into_iter().map(weigh).collect::<Result<Vec<_>>>()?;
        let counted: Vec<_> =
            verdicts.iter().filter(|(_, counts)| *counts).map(|(stored, _)| &stored.signed.verdict).collect();
        let mut unmet = rules.unmet(&self.proposal.authors, &counted, head);
        if !self.holds(&self.proposal.author, Action::Propose)? {
            unmet.insert(0, Unmet::Author);
        }
        Ok((verdicts, unmet))
    }
}
