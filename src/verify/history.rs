//! Goes through the events in order, and checks each grant and commit against all that came before it.

use std::collections::HashMap;

use serde::Serialize;
use serde::de::IgnoredAny;

use super::records::RecordListing;
use super::rights::RightsAtTheTime;
use super::{Audit, ProblemKind};
use crate::Result;
use crate::base::ids::{AgentId, CommitId, GrantId, InstallationId};
use crate::policy::record::{Body, Generation};
use crate::policy::signing::{Domain, Signature};
use crate::records::{
    Authorship, Commit, CommitRecord, EventKind, Materialization, PathRecord, PolicyRecord, Review, Signer, key,
    paths_hash,
};
use crate::store::Change;
use crate::store::object::ObjectRef;

#[derive(Default)]
struct History {
    /// The last commit that could be read.
    parent: Option<Commit>,
    /// The id and the state of the last one that was announced.
    head: Option<(CommitId, Materialization)>,
    roots: HashMap<CommitId, Option<ObjectRef>>,
    signers: HashMap<InstallationId, Signer>,
    /// Each grant comes with whether it has been revoked.
    grants: HashMap<Generation, (GrantId, bool)>,
}

impl History {
    /// Gives false if an installation was known by another key or agent before.
    fn learn(&mut self, signers: Vec<Signer>) -> bool {
        signers
            .into_iter()
            .all(|signer| *self.signers.entry(signer.installation_id).or_insert(signer.clone()) == signer)
    }

    fn verifies(
        &self,
        by: (InstallationId, AgentId),
        domain: Domain,
        statement: &impl Serialize,
        signature: &Signature,
    ) -> bool {
        self.signers
            .get(&by.0)
            .is_some_and(|it| it.agent_id == by.1 && it.public_key.verifies(domain, statement, signature))
    }

    fn is_signed(&self, commit: &Commit, changes: &[Change]) -> bool {
        let mut signed: Vec<PathRecord> =
            changes.iter().filter(|it| !it.is_dir_only()).map(PathRecord::from).chain(commit.already.clone()).collect();
        signed.sort_by(|a, b| a.path.cmp(&b.path));
        let own = Authorship {
            fs_id: commit.fs_id,
            commit_id: commit.commit_id,
            base_commit_id: commit.base_commit_id,
            summary: &commit.summary,
            changes_hash: paths_hash(signed.into_iter()),
        };
        let review_is_signed = commit.review.iter().all(|review| {
            let (proposal, author) = (&review.proposal, review.proposal.author);
            let (commit_id, changes_hash) = (proposal.proposal_id.snapshot(), proposal.changes_hash);
            self.verifies(
                (author.installation_id, author.actor_agent_id),
                Domain::Proposal,
                &Authorship { commit_id, changes_hash, ..own },
                &proposal.signature,
            ) && review.verdicts.iter().all(|it| {
                let by = (it.verdict.by.installation_id, it.verdict.by.actor_agent_id);
                (it.verdict.proposal_id, it.verdict.changes_hash) == (proposal.proposal_id, changes_hash)
                    && self.verifies(by, Domain::Verdict, &it.verdict, &it.signature)
            })
        });
        review_is_signed
            && self.verifies((commit.installation_id, commit.actor_agent_id), Domain::Commit, &own, &commit.signature)
    }
}

impl Audit {
    pub(super) fn replay(&mut self, RecordListing { head, events, mut keys }: RecordListing) -> Result<()> {
        let (mut history, mut rights) = (History::default(), RightsAtTheTime::new(self.charter.fs.owner_agent_id));
        for (seq, event) in events {
            let expected = std::mem::replace(&mut self.report.events, seq) + 1;
            if seq != expected {
                self.find(
                    ProblemKind::Record,
                    "events",
                    format_args!("lack number {expected}{}", if seq > expected + 1 { " and more" } else { "" }),
                );
            }
            if let Some(generation) = event.data["generation"].as_u64() {
                keys.remove(&key::policy(generation));
                self.check_policy(generation, &mut history, &mut rights)?;
            }
            match (event.kind, event.subject_id.parse(), &mut history.head) {
                (EventKind::CommitAccepted, Ok(id), _) if self.report.commits >= self.last_height => {
                    keys.remove(&key::commit(id));
                }
                (EventKind::CommitAccepted, Ok(id), _) => {
                    keys.remove(&key::commit(id));
                    self.check_settled(&history);
                    history.head = Some((id, Materialization::Pending));
                    self.check_commit(id, &mut history, &mut rights)?;
                }
                (EventKind::CommitMaterialized, Ok(id), Some((head, state))) if id == *head => {
                    *state = Materialization::Materialized
                }
                (EventKind::CommitMaterializationFailed, Ok(id), Some((head, state))) if id == *head => {
                    *state = Materialization::FailedToMaterialize
                }
                _ => {}
            }
        }
        self.check_settled(&history);
        self.report.head_commit_id = history.head.map(|(id, _)| id);
        if head.is_some_and(|head| head.height <= self.last_height && head.commit_id != self.report.head_commit_id) {
            self.find(ProblemKind::Record, key::HEAD, "does not name the last commit that the events announce");
        }
        let readable = history.parent.as_ref().map(|commit| commit.commit_id) == self.report.head_commit_id;
        self.head_tree = readable.then(|| history.parent.and_then(|commit| commit.root_tree));

        for (grant, is_revoked) in history.grants.into_values() {
            let key = key::grant(grant);
            keys.remove(&key);
            let says_revoked = self.read::<serde_json::Value>(&key)?.map(|view| !view["revoked_at_ms"].is_null());
            // A revocation that has come since the events were read has its own record already.
            let has_grown = |audit: &Self| {
                audit.fetch::<IgnoredAny>(&key::policy(audit.report.policy_records + 1)).map(|it| it.is_ok())
            };
            match says_revoked {
                Some(false) if is_revoked => self.find(ProblemKind::Record, key, "is from before its revocation"),
                Some(true) if !is_revoked && !has_grown(self)? => {
                    self.find(ProblemKind::Record, key, "tells of a revocation that is missing")
                }
                _ => {}
            }
        }
        keys.into_iter().try_for_each(|key| self.check_unannounced(&key))
    }

    /// A crash can leave the record of a commit that was never accepted. Anything else has lost its event.
    fn check_unannounced(&mut self, key: &str) -> Result<()> {
        let is_leftover = match self.fetch::<CommitRecord>(key)? {
            Ok(CommitRecord { commit, .. }) => {
                commit.materialization_state == Materialization::Pending || commit.height > self.last_height
            }
            // It was collected meanwhile, or the power failed before it was synced.
            Err(_) if key.starts_with("commits/") && self.source.storage.record_size(key)?.unwrap_or(0) == 0 => true,
            Err(_) => self.read::<IgnoredAny>(key)?.is_none(),
        };
        if !is_leftover {
            self.find(ProblemKind::Record, key, "is announced by no event");
        }
        Ok(())
    }

    fn check_settled(&mut self, history: &History) {
        let Some((id, state)) = history.head else { return };
        let recorded =
            history.parent.as_ref().filter(|commit| commit.commit_id == id).map(|commit| commit.materialization_state);
        if state != Materialization::Materialized {
            self.find(ProblemKind::Record, key::commit(id), "has no event that says its files were written");
        } else if recorded.is_some_and(|recorded| recorded != state) {
            self.find(ProblemKind::Record, key::commit(id), "is from before its files were written");
        }
    }

    fn check_policy(
        &mut self,
        generation: Generation,
        history: &mut History,
        rights: &mut RightsAtTheTime,
    ) -> Result<()> {
        let key = key::policy(generation);
        self.report.policy_records += 1;
        let Some(PolicyRecord { record, signature, signers }) = self.read(&key)? else { return Ok(()) };
        let by = (record.installation_id, record.actor);
        if !history.learn(signers)
            || record.fs_id != self.report.fs_id
            || !history.verifies(by, Domain::Policy, &record, &signature)
        {
            self.find(ProblemKind::Signature, key, "is not signed by the agent that it names");
            return Ok(());
        }
        match &record.body {
            Body::Grant(grant) => _ = history.grants.insert(generation, (grant.grant_id, false)),
            Body::Revocation { grant_generation, .. } => {
                if let Some((_, is_revoked)) = history.grants.get_mut(grant_generation) {
                    *is_revoked = true;
                }
            }
            _ => {}
        }
        rights.add(record);
        Ok(())
    }

    fn check_commit(&mut self, id: CommitId, history: &mut History, rights: &mut RightsAtTheTime) -> Result<()> {
        let key = key::commit(id);
        self.report.commits += 1;
        let Some(CommitRecord { commit, paths, signers }) = self.read(&key)? else { return Ok(()) };
        let parent = history.parent.replace(commit.clone());
        if (commit.parent_commit_id, commit.height) != (parent.as_ref().map(|it| it.commit_id), self.report.commits) {
            self.find(ProblemKind::Record, key, "does not follow the commit before it");
            return Ok(());
        }
        history.roots.insert(id, commit.root_tree);
        if let Some(Review { proposal, .. }) = &commit.review {
            self.check_content(
                proposal.base_commit_id.and_then(|base| *history.roots.get(&base)?),
                proposal.root_tree,
            )?;
        }
        let Some(changes) = self.check_content(parent.and_then(|it| it.root_tree), commit.root_tree)? else {
            return Ok(());
        };
        if !changes.iter().map(PathRecord::from).eq(paths) {
            self.find(ProblemKind::Record, &key, "does not list what its tree changes");
        }
        if !history.learn(signers) || commit.fs_id != self.report.fs_id || !history.is_signed(&commit, &changes) {
            self.find(ProblemKind::Signature, &key, "is not signed by the agents that it names");
        }
        if let Err(fault) = rights.check(&commit, &changes) {
            self.find(ProblemKind::Rights, &key, fault);
        }
        Ok(())
    }
}
