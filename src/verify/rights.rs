//! Whether a commit was allowed, asked of the same resolver and of the records that stood when it was accepted.

use std::collections::HashMap;
use std::sync::Arc;

use crate::base::ids::AgentId;
use crate::base::time::Millis;
use crate::policy::action::Action;
use crate::policy::landing::{self, ChangeList, Denial};
use crate::policy::record::{Body, Record};
use crate::policy::region::Target;
use crate::policy::resolve::Facts;
use crate::policy::review::ReviewRules;
use crate::policy::rights::Rights;
use crate::records::{AuthorizedBy, Commit, Review};
use crate::store::Change;

pub(super) struct RightsAtTheTime {
    facts: Facts,
    rules: ReviewRules,
    /// Each agent's rights come with the span of time in which they hold.
    known: HashMap<AgentId, (std::ops::Range<Millis>, Arc<Rights>)>,
}

impl RightsAtTheTime {
    pub(super) fn new(owner: AgentId) -> Self {
        let facts = Facts { owner, records: Vec::new(), unreadable: Vec::new(), missing: 0, stopped: Vec::new() };
        Self { facts, rules: ReviewRules::default(), known: HashMap::new() }
    }

    pub(super) fn add(&mut self, record: Record) {
        self.known.clear();
        let records = &mut self.facts.records;
        match record.body {
            Body::Rules(rules) if record.actor == self.facts.owner => self.rules = rules,
            // A revoked grant bears on nothing, and leaving it out keeps the resolver's searches short.
            _ => match records.iter().rposition(|it| it.grant().is_some() && record.ends(&it.name, it.generation)) {
                Some(ended) => _ = records.swap_remove(ended),
                None => records.push(Arc::new(record)),
            },
        }
    }

    fn of(&mut self, agent: AgentId, at: Millis) -> Arc<Rights> {
        if let Some((_, rights)) = self.known.get(&agent).filter(|(span, _)| span.contains(&at)) {
            return rights.clone();
        }
        let rights = Arc::new(self.facts.rights(agent, at));
        self.known.insert(agent, (at..self.facts.next_expiry(at).unwrap_or(Millis::MAX), rights.clone()));
        rights
    }

    /// Says what is wrong with the first change that `agent` could not have made.
    fn check_changes(
        &mut self,
        agent: AgentId,
        action: Action,
        at: Millis,
        changes: &[Change],
        is_protected: bool,
    ) -> Result<(), String> {
        let rights = self.of(agent, at);
        let (changeable, readable) = (rights.region(action.needs()), rights.region(Action::Read.needs()));
        let decide = |asked: Action, target: Target<'_>| {
            let region = if asked == action { &changeable } else { &readable };
            if region.allows(target) { Ok(()) } else { Err(asked.needs()) }
        };
        let protection = is_protected.then_some(&self.rules);
        let decisions = landing::check_changes(action, changes, ChangeList::Recorded, protection, decide);
        let mut denied: Vec<_> =
            changes.iter().zip(decisions).filter_map(|(change, it)| Some((change, it.err()?))).collect();
        // A file says more than the directory that leads to it, and a missing right more than a missing review.
        denied.sort_by_key(|(change, denial)| (matches!(denial, Denial::Protected(_)), change.is_dir_only()));
        match denied.first() {
            None => Ok(()),
            Some((change, Denial::NoRight(capability))) => {
                Err(format!("changes `{}`, on which {agent} had no `{capability}`", change.path))
            }
            Some((change, Denial::Protected(_))) => {
                Err(format!("changes the protected `{}` without review", change.path))
            }
        }
    }

    /// Finds the agent whose grant the commit names, if that grant then allowed `action`.
    fn grant_holder(&self, commit: &Commit, action: Action) -> Option<AgentId> {
        let grant_id = match commit.authorized_by {
            AuthorizedBy::Owner { agent_id } => return (agent_id == self.facts.owner).then_some(agent_id),
            AuthorizedBy::Grant { grant_id, .. } => grant_id,
        };
        let record = self.facts.records.iter().find(|it| it.grant().is_some_and(|grant| grant.grant_id == grant_id))?;
        let was_in_force = self.facts.reach_of(record, commit.created_at_ms).is_ok();
        if was_in_force && action.needs().is_in(&record.grant()?.capabilities) { record.subject.agent() } else { None }
    }

    pub(super) fn check(&mut self, commit: &Commit, changes: &[Change]) -> Result<(), String> {
        let is_merge = commit.review.is_some();
        let action = if is_merge { Action::Merge } else { Action::Commit };
        let holder = self.grant_holder(commit, action).filter(|holder| is_merge || *holder == commit.agent_id);
        let Some(holder) = holder else {
            return Err(format!("names a grant that did not then give its author `{}`", action.needs()));
        };
        let is_protected = !is_merge && commit.actor_agent_id != self.facts.owner;
        self.check_changes(holder, action, commit.created_at_ms, changes, is_protected)?;
        match &commit.review {
            Some(review) => self.check_review(review, commit, changes),
            None => Ok(()),
        }
    }

    fn check_review(&mut self, review: &Review, commit: &Commit, changes: &[Change]) -> Result<(), String> {
        let (proposal, at) = (&review.proposal, commit.created_at_ms);
        let verdicts: Vec<_> = review.verdicts.iter().map(|signed| &signed.verdict).collect();
        for verdict in &verdicts {
            self.check_changes(verdict.by.agent_id, verdict.finding.action(), at, changes, false)?;
        }
        self.check_changes(proposal.author.agent_id, Action::Propose, at, changes, false)?;
        match self.rules.unmet(&proposal.authors, &verdicts, commit.parent_commit_id).first() {
            Some(unmet) => Err(format!("was merged although {unmet}")),
            None => Ok(()),
        }
    }
}
