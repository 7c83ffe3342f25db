//! Plans for a team's seats, and for the delegations that let another agent run them.

use std::collections::BTreeSet;

use super::{Planner, Unrevoked};
use crate::api::Terms;
use crate::authority::governance::admin_right::AdminRight;
use crate::base::ids::{AgentId, TeamId};
use crate::base::time::Millis;
use crate::policy::capability::{Capability, Operation};
use crate::policy::record::{Body, Delegation, Subject};
use crate::policy::rights::Rule;
use crate::{Error, Result};

impl Planner<'_> {
    /// Gives the rights for an operation on an existing seat, and the grants that it holds.
    fn seat_grants(
        &mut self,
        operation: Operation,
        team: TeamId,
        agent: AgentId,
    ) -> Result<(Vec<AdminRight>, Vec<Unrevoked>)> {
        let admin_rights = self.for_seats(operation, team)?;
        let mut grants = self.unrevoked(Subject::Seat(agent))?;
        grants.retain(|it| it.record.as_ref().is_none_or(|record| record.grant().is_some()));
        if admin_rights.iter().all(|right| right.delegation.is_some()) && grants.iter().any(Unrevoked::manages) {
            return Err(self.refuse(Rule::OutsideDelegation));
        }
        Ok((admin_rights, grants))
    }

    pub(super) fn add_seat(&mut self, team: &str, agent: &str, terms: &Terms) -> Result<()> {
        let team = self.team(team)?;
        self.for_seats(Operation::Add, team)?;
        let (grant, agent) = (self.read_terms(terms, false)?, self.other_agent(agent)?);
        let (admin_rights, earlier) = self.seat_grants(Operation::Add, team, agent)?;
        let (subject, before) = (Subject::Seat(agent), self.loader.facts.team_of(agent));
        if admin_rights.iter().all(|right| right.delegation.is_some()) {
            let holds_any = earlier.iter().any(|it| it.record.as_ref().is_none_or(|record| self.stands(record)));
            // Joining ends what the agent held, which a delegate may do only where it may remove seats.
            if grant.capabilities.contains(&Capability::Manage) || (before.is_none() && holds_any) {
                return Err(self.refuse(Rule::OutsideDelegation));
            }
            if let Some(before) = before {
                self.for_seats(Operation::Remove, before)?;
            }
        }
        for old in &earlier {
            if !old.record.as_ref().is_some_and(|record| record.has_expired(self.now)) {
                self.end(&admin_rights, old)?;
            }
        }
        let right = self.fitting(&admin_rights, &grant.scope, grant.expires_at_ms)?;
        self.push(right, format!("member-{agent}"), subject, Body::Seat { team: Some(team) })?;
        self.push_grant(&admin_rights, format!("seat-{agent}"), subject, grant, None)
    }

    /// Gives the agent, the right that covers all its grants, and those grants.
    fn existing_seat(
        &mut self,
        operation: Operation,
        team: &str,
        agent: &str,
    ) -> Result<(AgentId, AdminRight, Vec<Unrevoked>)> {
        let team = self.team(team)?;
        self.for_seats(operation, team)?;
        let id = self.other_agent(agent)?;
        let (admin_rights, grants) = self.seat_grants(operation, team, id)?;
        match self.loader.facts.team_of(id) {
            None => {
                return Err(
                    Error::invalid(format!("`{agent}` is in no team")).next("`section team list FS` shows the seats")
                );
            }
            Some(other) if other != team => return Err(self.refuse(Rule::OtherTeam)),
            Some(_) => {}
        }
        for grant in &grants {
            self.check_floor(&self.extent(grant))?;
        }
        let right = admin_rights.into_iter().find(|right| grants.iter().all(|it| self.may_end(right, it)));
        Ok((id, right.ok_or_else(|| self.refuse(Rule::OutsideScope))?, grants))
    }

    pub(super) fn remove_seat(&mut self, team: &str, agent: &str) -> Result<()> {
        let (agent, right, grants) = self.existing_seat(Operation::Remove, team, agent)?;
        for old in &grants {
            self.end(std::slice::from_ref(&right), old)?;
        }
        self.push(&right, format!("member-{agent}"), Subject::Seat(agent), Body::Seat { team: None })
    }

    /// Gives the seat whose credentials the caller may stop or resume, and on whose authority.
    pub(crate) fn seat_to_stop(&mut self, team: &str, agent: &str) -> Result<(AgentId, AgentId)> {
        // A stop outlasts the seat, so that leaving a team is no way out of one. Only a manager lifts it then.
        let id = self.tx.agent(agent)?.agent_id;
        self.loader.include(Subject::Seat(id))?;
        if self.loader.facts.stopped.contains(&id) && self.loader.facts.team_of(id).is_none() {
            return self.manager().map(|_| (id, self.cx.caller.agent));
        }
        self.existing_seat(Operation::Stop, team, agent).map(|(agent, right, _)| (agent, right.principal))
    }

    pub(super) fn delegate(
        &mut self,
        agent: &str,
        teams: &[String],
        operations: &[String],
        expires_at_ms: Option<Millis>,
    ) -> Result<()> {
        let admin_rights = self.manager()?;
        let operations = operations.iter().map(|word| Operation::parse(word)).collect::<Result<BTreeSet<_>>>()?;
        let teams = teams.iter().map(|word| self.team(word)).collect::<Result<BTreeSet<_>>>()?;
        let agent = self.other_agent(agent)?;
        let (subject, name) = (Subject::Seat(agent), format!("delegate-{agent}"));
        for old in self.unrevoked(subject)?.iter().filter(|old| old.name == name) {
            self.end(&admin_rights, old)?;
        }
        let right = self.fitting(&admin_rights, &[], expires_at_ms)?;
        self.push(right, name, subject, Body::Delegation(Delegation { teams, operations, expires_at_ms }))
    }
}
