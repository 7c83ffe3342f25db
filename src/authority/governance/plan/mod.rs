//! Turns an intent into the records that carry it out, or into the rule that refuses it. Writes nothing.

mod dependents;
mod seats;

use std::sync::Arc;

use super::admin_right::{self, AdminRight};
use super::{grant_id, record};
use crate::api::{GrantSummary, Intent, Plan, PlanChange, Terms};
use crate::authority::access::Access;
use crate::authority::policy_loader::PolicyLoader;
use crate::authority::{Context, OpenFs};
use crate::base::ids::{AgentId, FsId, TeamId};
use crate::base::limits;
use crate::base::text::check_name;
use crate::base::time::{self, Millis};
use crate::control::Tx;
use crate::policy::action::Action;
use crate::policy::capability::{Capabilities, Capability, Operation, Role, check_team_word};
use crate::policy::record::{Body, Generation, Grant, Record, Subject};
use crate::policy::region::{Region, Target};
use crate::policy::review::ReviewRules;
use crate::policy::rights::Rule;
use crate::policy::scope::Scope;
use crate::{Code, Error, Result};

/// Default names begin with these, so a chosen one must not.
const RESERVED_NAMES: [&str; 5] = ["seat-", "team-", "member-", "delegate-", "revoke-"];

pub(super) struct Planner<'a> {
    cx: &'a Context<'a>,
    tx: &'a Tx<'a>,
    fs: Arc<OpenFs>,
    access: Arc<Access>,
    /// The records as they will be: each planned one is added as it is made.
    loader: PolicyLoader<'a>,
    generation: Generation,
    issued_at_ms: Millis,
    now: Millis,
    plan: Plan,
}

/// A grant or delegation that no revocation names. It has no record if its row cannot be verified.
struct Unrevoked {
    subject: Subject,
    name: String,
    generation: Generation,
    record: Option<Arc<Record>>,
}

impl Unrevoked {
    fn manages(&self) -> bool {
        self.record
            .as_deref()
            .and_then(Record::grant)
            .is_some_and(|grant| grant.capabilities.contains(&Capability::Manage))
    }
}

pub(super) fn plan(cx: &Context<'_>, tx: &Tx<'_>, change: &PlanChange) -> Result<Plan> {
    let mut planner = Planner::new(cx, tx, change.fs, change.issued_at_ms)?;
    match &change.intent {
        Intent::Grant { grantee, terms, name } => planner.grant(grantee, terms, name.as_deref()),
        Intent::Revoke { target, .. } => planner.revoke(target),
        Intent::AddSeat { team, agent, terms } => planner.add_seat(team, agent, terms),
        Intent::RemoveSeat { team, agent } => planner.remove_seat(team, agent),
        Intent::Delegate { agent, teams, operations, expires_at_ms } => {
            planner.delegate(agent, teams, operations, *expires_at_ms)
        }
        Intent::SetRules { protect, approvals, required_checks, allow_stale_checks } => {
            planner.set_rules(protect, *approvals, required_checks, *allow_stale_checks)
        }
    }?;
    planner.end_dependents(matches!(change.intent, Intent::Revoke { resign: true, .. }))?;
    planner.check_granted_stand()?;
    Ok(planner.plan)
}

impl<'a> Planner<'a> {
    pub(super) fn new(cx: &'a Context<'a>, tx: &'a Tx<'a>, fs: FsId, issued_at_ms: Millis) -> Result<Self> {
        let fs = cx.open(tx, fs)?;
        let (access, mut loader) = (Access::current(tx, &fs, cx.caller)?, PolicyLoader::open(tx, &fs)?);
        loader.include(Subject::Seat(cx.caller.agent))?;
        let generation = tx.fs(fs.id)?.generation;
        Ok(Self { cx, tx, fs, access, loader, generation, issued_at_ms, now: time::now(), plan: Plan::default() })
    }

    fn refuse(&self, rule: Rule) -> Error {
        let next = match rule {
            Rule::OutsideScope => "pass `--scope` globs that lie within your own",
            Rule::OutlastsGrantor => "pass an `--expires` no later than your own",
            _ => "ask the owner",
        };
        Error::new(
            Code::GrantDenied,
            format!("the grants of {} cannot be changed that way: {}", self.fs.name(), rule.explanation()),
        )
        .with("fs_id", self.fs.id)
        .with("agent_id", self.cx.caller.agent)
        .with("rule", rule)
        .next(next)
    }

    fn manager(&self) -> Result<Vec<AdminRight>> {
        self.access.check(Action::Manage, Target::Anywhere)?;
        admin_right::as_manager(&self.access.principal).map_err(|rule| self.refuse(rule))
    }

    /// Gives a manager's rights, or else a delegate's.
    fn for_seats(&self, operation: Operation, team: TeamId) -> Result<Vec<AdminRight>> {
        self.manager().or_else(|not_manager| {
            let rights = self.loader.facts.rights(self.cx.caller.agent, self.now);
            match admin_right::as_delegate(&self.loader.facts, &rights, operation, Some(team)) {
                // A delegation is lent to the agent itself, and no room's floor could hold it.
                _ if self.cx.caller.acting_as.is_some() || self.cx.caller.room.is_some() => Err(not_manager),
                Err(Rule::NoGrant) => Err(not_manager),
                other => other.map_err(|rule| self.refuse(rule)),
            }
        })
    }

    /// Tells a caller with no rights at all nothing, not even which teams exist.
    fn team(&self, word: &str) -> Result<TeamId> {
        self.tx.team(self.fs.id, word).or_else(|unknown| {
            let is_delegate = self.access.principal.own.iter().any(|held| held.reach.is_ok());
            if is_delegate { Err(unknown) } else { self.manager().and(Err(unknown)) }
        })
    }

    /// Finds an agent whose rights the caller could change.
    fn other_agent(&mut self, word: &str) -> Result<AgentId> {
        let agent = self.tx.agent(word)?.agent_id;
        if agent == self.loader.facts.owner {
            return Err(self.refuse(Rule::OwnerFixed));
        }
        if agent == self.cx.caller.agent {
            return Err(self.refuse(Rule::SelfGrant));
        }
        self.loader.include(Subject::Seat(agent))?;
        Ok(agent)
    }

    fn unrevoked(&mut self, subject: Subject) -> Result<Vec<Unrevoked>> {
        self.loader.include(subject)?;
        let facts = &self.loader.facts;
        let readable =
            facts.about(subject).filter(|it| it.confers()).map(|it| (&it.name, it.generation, Some(it.clone())));
        let lost = facts
            .unreadable
            .iter()
            .filter(|it| it.subject == subject && it.confers)
            .map(|it| (&it.name, it.generation, None));
        let mut all: Vec<Unrevoked> = (readable.chain(lost))
            .filter(|(name, generation, _)| facts.revocation(name, *generation).is_none())
            .map(|(name, generation, record)| Unrevoked { subject, name: name.clone(), generation, record })
            .collect();
        all.sort_by_key(|it| it.generation);
        Ok(all)
    }

    fn push(&mut self, right: &AdminRight, name: String, subject: Subject, body: Body) -> Result<()> {
        self.generation += 1;
        let own = record(self.fs.id, self.cx.caller, (self.generation, self.issued_at_ms), name, subject, body);
        let record = Record { principal: right.principal, via: right.via, delegation: right.delegation, ..own };
        if record.confers() {
            self.plan.granted.push(GrantSummary::new(self.tx, &record, None)?);
        }
        self.loader.facts.records.push(Arc::new(record.clone()));
        self.plan.records.push(record);
        Ok(())
    }

    /// Appends the revocation, and describes what it ends.
    fn push_revocation(&mut self, right: &AdminRight, target: &Unrevoked) -> Result<Option<GrantSummary>> {
        let body = Body::Revocation { grant: target.name.clone(), grant_generation: target.generation };
        self.push(right, format!("revoke-{}", target.generation), target.subject, body)?;
        let ended = target.record.as_ref().map(|record| GrantSummary::new(self.tx, record, self.plan.records.last()));
        Ok(ended.transpose()?.map(|ended| ended.shown_to(&self.access)))
    }

    /// Gives globs that take in all that a record reaches: its own, or its envelope's if those lie within them.
    fn extent(&self, target: &Unrevoked) -> Vec<Scope> {
        let Some(grant) = target.record.as_deref().and_then(Record::grant) else { return vec![Scope::everything()] };
        let envelope = grant.team.into_iter().flat_map(|team| self.loader.facts.held_by(Subject::Team(team), self.now));
        let bound: Vec<Scope> = envelope
            .filter(|held| held.reach.is_ok())
            .filter_map(|held| Some(held.record.grant()?.scope.clone()))
            .flatten()
            .collect();
        let is_tighter =
            !bound.is_empty() && bound.iter().all(|scope| Region::of(&grant.scope).allows(Target::Scope(scope)));
        if is_tighter { bound } else { grant.scope.clone() }
    }

    /// One may end what one gave, or what lies within one's scope.
    fn may_end(&self, right: &AdminRight, target: &Unrevoked) -> bool {
        right.covers(&self.extent(target))
            || target.record.as_ref().is_some_and(|record| record.principal == right.principal)
    }

    /// In a room, everyone present must manage the paths in question.
    fn check_floor(&self, scopes: &[Scope]) -> Result<()> {
        let in_room = self.cx.caller.room.as_ref().is_some_and(|(fs, _)| *fs == self.fs.id);
        if in_room {
            for scope in scopes {
                self.access.check(Action::Manage, Target::Scope(scope))?;
            }
        }
        Ok(())
    }

    fn end(&mut self, admin_rights: &[AdminRight], target: &Unrevoked) -> Result<()> {
        self.check_floor(&self.extent(target))?;
        let right = admin_rights.iter().find(|right| self.may_end(right, target));
        let ended = self.push_revocation(right.ok_or_else(|| self.refuse(Rule::OutsideScope))?, target)?;
        self.plan.revoked.extend(ended);
        Ok(())
    }

    fn fitting<'m>(
        &self,
        admin_rights: &'m [AdminRight],
        scope: &[Scope],
        expires_at_ms: Option<Millis>,
    ) -> Result<&'m AdminRight> {
        let everything = [Scope::everything()];
        self.check_floor(if scope.is_empty() { &everything } else { scope })?;
        let mut refusal = Rule::OutsideScope;
        for right in admin_rights {
            match right.check(scope, expires_at_ms) {
                Ok(()) => return Ok(right),
                Err(rule) => refusal = rule,
            }
        }
        Err(self.refuse(refusal))
    }

    fn read_scopes(&self, typed: &[String]) -> Result<Vec<Scope>> {
        limits::check("globs in one record", typed.len(), limits::SCOPES_PER_GRANT)?;
        let names = [self.fs.name(), &self.fs.id.to_string()];
        let mut scopes = typed.iter().map(|typed| Scope::parse(typed, &names)).collect::<Result<Vec<_>>>()?;
        scopes.sort_by_key(Scope::to_string);
        scopes.dedup();
        Ok(scopes)
    }

    fn set_rules(
        &mut self,
        protect: &[String],
        approvals: usize,
        checks: &[String],
        allow_stale_checks: bool,
    ) -> Result<()> {
        if !self.access.is_owner() {
            return Err(self.refuse(Rule::OwnerOnly));
        }
        limits::check("required approvals", approvals, limits::REQUIRED_APPROVALS)?;
        limits::check("required checks", checks.len(), limits::REQUIRED_CHECKS)?;
        for name in checks {
            check_name("check", name)?;
        }
        let (protect, required_checks) = (self.read_scopes(protect)?, checks.iter().cloned().collect());
        let rules = ReviewRules { protect, approvals, required_checks, allow_stale_checks };
        let admin_rights = self.manager()?;
        self.push(
            self.fitting(&admin_rights, &[], None)?,
            "rules".to_owned(),
            Subject::Seat(self.cx.caller.agent),
            Body::Rules(rules),
        )
    }

    /// Gives the grant that `terms` describe. Its id and line are set when it is pushed.
    fn read_terms(&self, terms: &Terms, for_team: bool) -> Result<Grant> {
        let role = terms.role.as_deref().map(Role::parse).transpose()?.unwrap_or(Role::Custom);
        let words = terms.capabilities.iter().cloned().chain(role.capabilities().into_iter().map(|it| it.to_string()));
        let read = |word: String| {
            if for_team {
                check_team_word(&word)?;
            }
            Capability::parse(&word)
        };
        let capabilities = words.map(read).collect::<Result<Capabilities>>()?;
        if capabilities.is_empty() {
            return Err(Error::invalid("a grant needs a role or at least one capability"));
        }
        let mut scope = self.read_scopes(&terms.scope)?;
        if scope.is_empty() {
            scope.push(Scope::everything());
        }
        if role == Role::Owner {
            return Err(self.refuse(Rule::OwnerFixed));
        }
        let grant_id = grant_id(self.fs.id, 0, 0);
        Ok(Grant { grant_id, role, capabilities, scope, expires_at_ms: terms.expires_at_ms, team: None, line: 0 })
    }

    /// `line` continues a manager's right to grant, so that what it granted goes on.
    fn push_grant(
        &mut self,
        admin_rights: &[AdminRight],
        name: String,
        subject: Subject,
        grant: Grant,
        line: Option<Generation>,
    ) -> Result<()> {
        let right = self.fitting(admin_rights, &grant.scope, grant.expires_at_ms)?;
        let generation = self.generation + 1;
        let team = if let Subject::Seat(agent) = subject { self.loader.facts.team_of(agent) } else { None };
        let grant = Grant {
            grant_id: grant_id(self.fs.id, generation, self.issued_at_ms),
            team,
            line: line.unwrap_or(generation),
            ..grant
        };
        self.push(right, name, subject, Body::Grant(grant))
    }

    fn stands(&self, record: &Record) -> bool {
        self.loader.facts.reach_of(record, self.now).is_ok()
    }

    fn chosen_name(&self, name: &str, subject: Subject) -> Result<String> {
        check_name("grant", name)?;
        if RESERVED_NAMES.iter().any(|prefix| name.starts_with(prefix)) || self.tx.find_agent(name)?.is_some() {
            return Err(Error::invalid(format!("`{name}` is an agent's name, or begins like a default one"))
                .next("choose another name"));
        }
        match self.tx.record_named(self.fs.id, name)? {
            Some(row) if row.ended_by.is_none() && row.subject != subject => {
                Err(Error::new(Code::NameTaken, format!("`{name}` is already the name of another's grant"))
                    .argument(name))
            }
            _ => Ok(name.to_owned()),
        }
    }

    fn grant(&mut self, grantee: &str, terms: &Terms, name: Option<&str>) -> Result<()> {
        let admin_rights = self.manager()?;
        let for_team = grantee.starts_with('@');
        let grant = self.read_terms(terms, for_team)?;
        let subject =
            if for_team { Subject::Team(self.team(grantee)?) } else { Subject::Seat(self.other_agent(grantee)?) };
        let default_name = || Ok(format!("{}-{subject}", if for_team { "team" } else { "seat" }));
        let name = name.map_or_else(default_name, |name| self.chosen_name(name, subject))?;
        let mut line = None;
        for old in self.unrevoked(subject)?.iter().filter(|old| old.name == name) {
            if old.manages() && grant.capabilities.contains(&Capability::Manage) {
                line = old.record.as_deref().filter(|old| self.stands(old)).and_then(Record::grant).map(|old| old.line);
            }
            self.end(&admin_rights, old)?;
        }
        self.push_grant(&admin_rights, name, subject, grant, line)
    }

    fn revoke(&mut self, target: &str) -> Result<()> {
        let admin_rights = self.manager()?;
        let by_id = || {
            Ok::<_, Error>(
                self.tx
                    .unrevoked(self.fs.id)?
                    .into_iter()
                    .find(|row| row.body.contains(&format!(r#""grant_id":"{target}""#))),
            )
        };
        let named = if target.starts_with("grt_") { by_id()? } else { self.tx.record_named(self.fs.id, target)? };
        let (subject, only) = match (self.tx.find_agent(target)?, named) {
            _ if target.starts_with('@') => (Subject::Team(self.team(target)?), None),
            (Some(_), Some(row)) if row.ended_by.is_none() && row.generation > 1 => {
                return Err(Error::invalid(format!("`{target}` names both an agent and a grant"))
                    .next("give the agent's or the grant's id"));
            }
            (Some(agent), _) => (Subject::Seat(agent.agent_id), None),
            (None, Some(row)) => (row.subject, Some(row.generation)),
            (None, None) => {
                return Err(Error::new(Code::UnknownAgent, format!("no agent or grant is called `{target}`"))
                    .argument(target)
                    .next("`section fs grants FS` lists what can be revoked"));
            }
        };
        if subject == Subject::Seat(self.loader.facts.owner) {
            return Err(self.refuse(Rule::OwnerFixed));
        }
        for target in self.unrevoked(subject)? {
            if only.is_none_or(|only| target.generation == only) {
                self.end(&admin_rights, &target)?;
            }
        }
        Ok(())
    }
}
