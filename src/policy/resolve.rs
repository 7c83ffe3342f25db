//! Works out from records alone which grants stand. Absent is deny, and so is anything that cannot be checked.

use std::sync::Arc;

use super::capability::{Capability, Operation};
use super::record::{Body, Generation, Record, Subject};
use super::region::Region;
use super::rights::{Held, Rights, Rule};
use crate::base::ids::{AgentId, TeamId};
use crate::base::time::Millis;

/// A stored record that is renamed, edited, unsigned or of an unknown version.
#[derive(Clone, Debug)]
pub(crate) struct Unreadable {
    pub subject: Subject,
    pub name: String,
    pub generation: Generation,
    /// If it was not a grant it may have taken rights away, so it voids the subject's earlier ones.
    pub confers: bool,
}

/// All that the resolver knows. The order of the records does not matter.
#[derive(Clone, Debug)]
pub(crate) struct Facts {
    pub owner: AgentId,
    /// These are the verified records of the agents in question, of their teams, and of those who granted to them.
    pub records: Vec<Arc<Record>>,
    pub unreadable: Vec<Unreadable>,
    /// The highest generation that should exist and does not, or 0. It may have been any earlier grant's revocation.
    pub missing: Generation,
    /// The credentials of these agents are stopped.
    pub stopped: Vec<AgentId>,
}

impl Facts {
    pub(crate) fn about(&self, subject: Subject) -> impl Iterator<Item = &Arc<Record>> {
        self.records.iter().filter(move |record| record.subject == subject)
    }

    /// Gives the team that `subject` last joined or left, and when.
    fn last_seat(&self, subject: Subject) -> (Generation, Option<TeamId>) {
        let seats = self.about(subject).filter_map(|record| match record.body {
            Body::Seat { team } => Some((record.generation, team)),
            _ => None,
        });
        seats.max().unwrap_or_default()
    }

    pub(crate) fn team_of(&self, agent: AgentId) -> Option<TeamId> {
        self.last_seat(Subject::Seat(agent)).1
    }

    pub(crate) fn revocation(&self, name: &str, generation: Generation) -> Option<&Arc<Record>> {
        self.records.iter().find(|record| record.ends(name, generation))
    }

    /// Gives the grants and delegations of `subject`, newest first, each with its reach or the reason that it lapsed.
    pub(crate) fn held_by(&self, subject: Subject, now: Millis) -> Vec<Held> {
        let conferring = self.about(subject).filter(|record| record.confers());
        let mut held: Vec<Held> =
            conferring.map(|record| Held { record: record.clone(), reach: self.reach_of(record, now) }).collect();
        held.sort_by_key(|held| std::cmp::Reverse(held.record.generation));
        held
    }

    pub(crate) fn rights(&self, agent: AgentId, now: Millis) -> Rights {
        let (subject, team) = (Subject::Seat(agent), self.team_of(agent));
        let own = self.held_by(subject, now);
        let envelope = team.map(|team| self.held_by(Subject::Team(team), now));
        let unreadable = self.unreadable.iter().any(|lost| {
            lost.confers
                && (lost.subject == subject || Some(lost.subject) == team.map(Subject::Team))
                && self.revocation(&lost.name, lost.generation).is_none()
        });
        let is_void = |held: &Held| matches!(held.reach, Err(Rule::MissingGeneration | Rule::InvalidRecord));
        let is_owner = agent == self.owner;
        let partial = !is_owner && (unreadable || own.iter().chain(envelope.iter().flatten()).any(is_void));
        Rights { agent, is_owner, team, own, envelope, partial, stopped: self.stopped.contains(&agent) }
    }

    /// Gives the next moment at which an answer may change with no new record.
    pub(crate) fn next_expiry(&self, now: Millis) -> Option<Millis> {
        self.records.iter().filter_map(|record| record.expires_at_ms()).filter(|end| *end > now).min()
    }

    /// Gives the paths that a grant or delegation reaches, or the reason that it has lapsed.
    pub(crate) fn reach_of(&self, record: &Record, now: Millis) -> Result<Region, Rule> {
        self.reach(record, now, &[])
    }

    /// `resting` holds the records that rest on this one, so that a circle of managers holds nothing up.
    fn reach(&self, record: &Record, now: Millis, resting: &[Generation]) -> Result<Region, Rule> {
        let (seated_at, team) = self.last_seat(record.subject);
        let voids =
            |lost: &Unreadable| !lost.confers && lost.subject == record.subject && lost.generation > record.generation;
        if self.revocation(&record.name, record.generation).is_some() {
            return Err(Rule::Revoked);
        }
        if record.generation < self.missing {
            return Err(Rule::MissingGeneration);
        }
        if self.unreadable.iter().any(voids) || !self.actor_was_entitled(record) {
            return Err(Rule::InvalidRecord);
        }
        if record.grant().is_some_and(|grant| grant.team != team || record.generation < seated_at) {
            return Err(Rule::OtherTeam);
        }
        if record.has_expired(now) {
            return Err(Rule::Expired);
        }
        let own = record.grant().map_or_else(Region::everything, |grant| Region::of(&grant.scope));
        if record.principal == self.owner {
            return Ok(own);
        }
        let resting = [resting, &[record.generation]].concat();
        let manages = |above: &&Arc<Record>| {
            !resting.contains(&above.generation)
                && above.grant().is_some_and(|grant| {
                    Some(grant.line) == record.via
                        && grant.team.is_none()
                        && grant.capabilities.contains(&Capability::Manage)
                })
        };
        let mut in_force = self.about(Subject::Seat(record.principal)).filter(manages);
        let above = in_force.find_map(|above| self.reach(above, now, &resting).ok());
        above.map(|above| own.intersect(above)).ok_or(Rule::GrantorLapsed)
    }

    /// A delegate signs only seat grants, only for its listed teams, and only while its delegation stands.
    fn actor_was_entitled(&self, record: &Record) -> bool {
        let Some(generation) = record.delegation else { return record.actor == record.principal };
        let above = self.about(Subject::Seat(record.actor)).find(|above| above.generation == generation);
        let (Some(above), Some(grant)) = (above, record.grant()) else { return false };
        above.as_delegation().is_some_and(|delegation| {
            delegation.operations.contains(&Operation::Add)
                && grant.team.is_some_and(|team| delegation.teams.contains(&team))
        }) && above.delegation.is_none()
            && above.actor == above.principal
            && (above.principal, above.via) == (record.principal, record.via)
            && !above.has_expired(record.issued_at_ms)
            && self.revocation(&above.name, generation).is_none_or(|end| end.generation > record.generation)
    }
}
