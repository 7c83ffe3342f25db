//! Whether a commit was allowed, asked of the same resolver and of the records that stood when it was accepted.

use std::collections::HashMap;
use std::sync::Arc;

use crate::base::ids::AgentId;
use crate::base::time::Millis;
use crate::policy::action::Action;
use crate::policy::capability::Capability;
use crate::policy::record::{Body, Record};
use crate::policy::region::Target;
use crate::policy::resolve::Facts;
use crate::policy::review::ReviewRules;
use crate::policy::rights::Rights;
use crate::records::{AuthorizedBy, Commit, Review};
use crate::store::{Change, Kind};

pub(super) struct RightsAtTheTime {
    facts: Facts,
    rules: ReviewRules,
    /// Each with the span of time in which it holds.
    known: HashMap<AgentId, (std::ops::Range<Millis>, Arc<Rights>)>,
}

impl RightsAtTheTime {
    pub fn new(owner: AgentId) -> Self {
        let facts = Facts { owner, records: Vec::new(), unreadable: Vec::new(), missing: 0, stopped: Vec::new() };
        Self { facts, rules: ReviewRules::default(), known: HashMap::new() }
    }

    pub fn add(&mut self, record: Record) {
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

    /// Directories are left out: one may be made or removed for the sake of what is beneath it.
    fn holds(&mut self, agent: AgentId, capability: Capability, at: Millis, changes: &[Change]) -> Result<(), String> {
        let region = self.of(agent, at).region(capability);
        match changes.iter().find(|change| !change.is_dir_only() && !region.allows(Target::Path(&change.path))) {
            Some(change) => Err(format!("changes `{}`, on which {agent} had no `{capability}`", change.path)),
            None => Ok(()),
        }
    }

    pub fn check(&mut self, commit: &Commit, changes: &[Change]) -> Result<(), String> {
        let (at, needed) =
            (commit.created_at_ms, if commit.review.is_some() { Action::Merge } else { Action::Commit }.needs());
        let holder = match &commit.authorized_by {
            AuthorizedBy::Owner { agent_id } if *agent_id == self.facts.owner => Some(*agent_id),
            AuthorizedBy::Owner { .. } => None,
            AuthorizedBy::Grant { grant_id, .. } => {
                let named =
                    self.facts.records.iter().find(|it| it.grant().is_some_and(|grant| grant.grant_id == *grant_id));
                let stands = |it: &&Arc<Record>| {
                    self.facts.reach_of(it, at).is_ok()
                        && it.grant().is_some_and(|grant| needed.is_in(&grant.capabilities))
                };
                named.filter(stands).and_then(|record| record.subject.agent())
            }
        };
        let holder = holder.filter(|holder| commit.review.is_some() || *holder == commit.agent_id);
        self.holds(
            holder.ok_or(format!("names a grant that did not then give its author `{needed}`"))?,
            needed,
            at,
            changes,
        )?;
        match &commit.review {
            Some(review) => self.check_review(review, commit, changes),
            None if commit.actor_agent_id == self.facts.owner => Ok(()),
            None => changes.iter().try_for_each(|change| {
                let is_symlink = change.new.as_ref().is_some_and(|new| new.kind() == Kind::Symlink);
                let protected = self.rules.protecting(&change.path, change.is_dir_only(), is_symlink);
                protected.map_or(Ok(()), |_| Err(format!("changes the protected `{}` without review", change.path)))
            }),
        }
    }

    fn check_review(
        &mut self,
        Review { proposal, verdicts }: &Review,
        commit: &Commit,
        changes: &[Change],
    ) -> Result<(), String> {
        let verdicts: Vec<_> = verdicts.iter().map(|signed| &signed.verdict).collect();
        let parties =
            verdicts.iter().map(|it| (it.by, it.finding.action())).chain([(proposal.author, Action::Propose)]);
        for (party, action) in parties {
            self.holds(party.agent_id, action.needs(), commit.created_at_ms, changes)?;
        }
        let unmet = self.rules.unmet(&proposal.authors, &verdicts, commit.parent_commit_id);
        unmet.first().map_or(Ok(()), |unmet| Err(format!("was merged although {unmet}")))
    }
}
