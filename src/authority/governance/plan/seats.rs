//! Plans for a team's seats, and for the delegations that let another agent run them.

use std::collections::BTreeSet;

use super::{Planner, Unrevoked};
use crate::api::Terms;
use crate::authority::governance::mandate::Mandate;
use crate::base::ids::{AgentId, TeamId};
use crate::base::time::Millis;
use crate::policy::capability::{Capability, Operation};
use crate::policy::record::{Body, Delegation, Subject};
use crate::policy::rights::Rule;
use crate::{Error, Result};

impl Planner<'_> {
    /// The mandates for an operation on an existing seat, and the grants that it holds.
    fn seat_grants(
        &mut self,
        operation: Operation,
        team: TeamId,
        agent: AgentId,
    ) -> Result<(Vec<Mandate>, Vec<Unrevoked>)> {
        let mandates = self.for_seats(operation, team)?;
        let mut grants = self.unrevoked(Subject::Seat(agent))?;
        grants.retain(|it| it.record.as_ref().is_none_or(|record| record.grant().is_some()));
        if mandates.iter().all(|mandate| mandate.delegation.is_some()) && grants.iter().any(Unrevoked::manages) {
            return Err(self.refuse(Rule::OutsideDelegation));
        }
        Ok((mandates, grants))
    }

    pub(super) fn add_seat(&mut self, team: &str, agent: &str, terms: &Terms) -> Result<()> {
        let team = self.team(team)?;
        self.for_seats(Operation::Add, team)?;
        let (grant, agent) = (self.read_terms(terms, false)?, self.other_agent(agent)?);
        let (mandates, earlier) = self.seat_grants(Operation::Add, team, agent)?;
        let (subject, before) = (Subject::Seat(agent), self.ledger.facts.team_of(agent));
        if mandates.iter().all(|mandate| mandate.delegation.is_some()) {
            let holds_any = earlier.iter().any(|it| it.record.as_ref().is_none_or(|record| self.stands(record)));
            // Joining ends what the agent held, which a delegate may do only where it may remove seats.
            if grant.capabilities.contains(&Capability::Manage) || (before.is_none() && holds_any) {
                return Err(self.refuse(Rule::OutsideDelegation));
            }
            before.map(|before| self.for_seats(Operation::Remove, before)).transpose()?;
        }
        for old in &earlier {
            if !old.record.as_ref().is_some_and(|record| record.has_expired(self.now)) {
                self.end(&mandates, old)?;
            }
        }
        let mandate = self.fitting(&mandates, &grant.scope, grant.expires_at_ms)?;
        self.push(mandate, format!("member-{agent}"), subject, Body::Seat { team: Some(team) })?;
        self.push_grant(&mandates, format!("seat-{agent}"), subject, grant, None)
    }

    /// The agent, the mandate that covers all its grants, and those grants.
    fn existing_seat(
        &mut self,
        operation: Operation,
        team: &str,
        agent: &str,
    ) -> Result<(AgentId, Mandate, Vec<Unrevoked>)> {
        let team = self.team(team)?;
        self.for_seats(operation, team)?;
        let id = self.other_agent(agent)?;
        let (mandates, grants) = self.seat_grants(operation, team, id)?;
        match self.ledger.facts.team_of(id) {
            None => {
                return Err(
                    Error::invalid(format!("`{agent}` is in no team")).next("`section team list FS` shows the seats")
                );
            }
            Some(other) if other != team => return Err(self.refuse(Rule::OtherTeam)),
            Some(_) => {}
        }
        grants.iter().try_for_each(|it| self.check_floor(&self.extent(it)))?;
        let mandate = mandates.into_iter().find(|mandate| grants.iter().all(|it| self.may_end(mandate, it)));
        Ok((id, mandate.ok_or_else(|| self.refuse(Rule::OutsideScope))?, grants))
    }

    pub(super) fn remove_seat(&mut self, team: &str, agent: &str) -> Result<()> {
        let (agent, mandate, grants) = self.existing_seat(Operation::Remove, team, agent)?;
        grants.iter().try_for_each(|old| self.end(std::slice::from_ref(&mandate), old))?;
        self.push(&mandate, format!("member-{agent}"), Subject::Seat(agent), Body::Seat { team: None })
    }

    /// The seat whose credentials the caller may stop or resume, and on whose authority.
    pub fn seat_to_stop(&mut self, team: &str, agent: &str) -> Result<(AgentId, AgentId)> {
        // A stop outlasts the seat, so that leaving a team is no way out of one. Only a manager lifts it then.
        let id = self.tx.agent(agent)?.agent_id;
        self.ledger.include(Subject::Seat(id))?;
        if self.ledger.facts.stopped.contains(&id) && self.ledger.facts.team_of(id).is_none() {
            return self.manager().map(|_| (id, self.cx.caller.agent));
        }
        self.existing_seat(Operation::Stop, team, agent).map(|(agent, mandate, _)| (agent, mandate.principal))
    }

    pub(super) fn delegate(
        &mut self,
        agent: &str,
        teams: &[String],
        operations: &[String],
        expires_at_ms: Option<Millis>,
    ) -> Result<()> {
        let mandates = self.manager()?;
        let operations = operations.iter().map(|word| Operation::parse(word)).collect::<Result<BTreeSet<_>>>()?;
        let teams = teams.iter().map(|word| self.team(word)).collect::<Result<BTreeSet<_>>>()?;
        let agent = self.other_agent(agent)?;
        let (subject, name) = (Subject::Seat(agent), format!("delegate-{agent}"));
        self.unrevoked(subject)?.iter().filter(|old| old.name == name).try_for_each(|old| self.end(&mandates, old))?;
        let mandate = self.fitting(&mandates, &[], expires_at_ms)?;
        self.push(mandate, name, subject, Body::Delegation(Delegation { teams, operations, expires_at_ms }))
    }
}
