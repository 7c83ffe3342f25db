//! Lists the grants in force, explains a decision, and reads the audit log.

use std::collections::HashSet;

use crate::Result;
use crate::api::{
    AuditLine, AuditPage, DelegationView, Explain, Explanation, GrantSummary, GrantView, ListAudit, ListGrants,
};
use crate::authority::access::Access;
use crate::authority::policy_loader::{self, PolicyLoader};
use crate::authority::{Context, Handler, mirror};
use crate::base::ids::FsId;
use crate::base::time;
use crate::control::Tx;
use crate::control::audit::AuditEntry;
use crate::control::policy::StoredRecord;
use crate::policy::action::Action;
use crate::policy::capability::Capability;
use crate::policy::record::{Record, Subject};
use crate::policy::region::Target;
use crate::policy::rights::Rule;
use crate::records::SchemaVersion;

impl GrantView {
    fn new(record: &Record, revocation: Option<&Record>) -> Option<Self> {
        let grant = record.grant()?;
        let (agent_id, team_id) = match record.subject {
            Subject::Seat(agent) => (Some(agent), grant.team),
            Subject::Team(team) => (None, Some(team)),
        };
        Some(Self {
            schema_version: SchemaVersion,
            grant_id: grant.grant_id,
            fs_id: record.fs_id,
            agent_id,
            team_id,
            role: grant.role,
            capabilities: grant.capabilities.clone(),
            scope: grant.scope.clone(),
            granted_by: record.principal,
            actor_agent_id: record.actor,
            created_at_ms: record.issued_at_ms,
            revoked_at_ms: revocation.map(|end| end.issued_at_ms),
            revoked_by: revocation.map(|end| end.principal),
        })
    }

    pub(in crate::authority) fn of_row(tx: &Tx<'_>, fs: FsId, row: &StoredRecord) -> Result<Option<Self>> {
        let ending = row.ended_by.map(|generation| tx.record_at(fs, generation)).transpose()?.flatten();
        let revocation = ending.map(|row| policy_loader::verified(tx, fs, &row)).transpose()?.flatten();
        Ok(policy_loader::verified(tx, fs, row)?.and_then(|record| Self::new(&record, revocation.as_ref())))
    }
}

impl GrantSummary {
    pub(super) fn new(tx: &Tx<'_>, record: &Record, revocation: Option<&Record>) -> Result<Self> {
        let delegation = record.as_delegation().map(|delegation| {
            let teams = delegation.teams.iter().map(|team| tx.subject_name(record.fs_id, Subject::Team(*team)));
            teams
                .collect::<Result<_>>()
                .map(|teams| DelegationView { teams, operations: delegation.operations.clone() })
        });
        Ok(Self {
            name: record.name.clone(),
            generation: record.generation,
            grantee: tx.subject_name(record.fs_id, record.subject)?,
            grantor: tx.agent_name(record.principal)?,
            expires_at_ms: record.expires_at_ms(),
            grant: GrantView::new(record, revocation),
            delegation: delegation.transpose()?,
            scope_withheld: false,
            cut_down: false,
        })
    }

    pub(super) fn shown_to(mut self, access: &Access) -> Self {
        if let Some(grant) = &mut self.grant {
            let all = grant.scope.len();
            grant.scope.retain(|scope| access.may_name(scope));
            self.scope_withheld = grant.scope.len() < all;
        }
        self
    }
}

impl Handler for ListGrants {
    fn run(self, cx: &Context<'_>) -> Result<Vec<GrantSummary>> {
        cx.reading_policy(self.0, |tx, fs, access| {
            let (empty, now) = (PolicyLoader::open(tx, fs)?, time::now());
            let rows = tx.unrevoked(fs.id)?;
            let mut in_force = Vec::new();
            if let Some(owners) = rows.first().filter(|row| row.subject == Subject::Seat(empty.facts.owner)) {
                in_force.extend(
                    policy_loader::verified(tx, fs.id, owners)?
                        .map(|record| GrantSummary::new(tx, &record, None))
                        .transpose()?,
                );
            }
            for subject in rows.iter().map(|row| row.subject).collect::<HashSet<_>>() {
                // A loader for each keeps the resolver's searches short, however many records there are.
                let mut loader = empty.clone();
                loader.include(subject)?;
                for held in loader.facts.held_by(subject, now).iter().filter(|held| held.reach.is_ok()) {
                    let stated = held.record.grant().map_or(&[][..], |grant| &grant.scope);
                    let cut_down = !stated
                        .iter()
                        .all(|scope| held.reach.as_ref().is_ok_and(|reach| reach.allows(Target::Scope(scope))));
                    in_force.push(GrantSummary { cut_down, ..GrantSummary::new(tx, &held.record, None)? });
                }
            }
            for view in in_force.iter().filter_map(|it| it.grant.as_ref()) {
                mirror::validate_grant(fs, view)?;
            }
            in_force.sort_by_key(|it| it.generation);
            Ok(in_force.into_iter().map(|it| it.shown_to(access)).collect())
        })
    }
}

impl Handler for Explain {
    fn run(self, cx: &Context<'_>) -> Result<Explanation> {
        cx.control().read(|tx| {
            let fs = cx.open(tx, self.fs)?;
            let (access, agent_id) = (Access::current(tx, &fs, cx.caller)?, tx.agent(&self.agent)?.agent_id);
            // The path may be a directory, which a scope such as `docs/**` covers without matching it.
            let targets =
                self.path.as_ref().map_or([Target::Anywhere; 2], |path| [Target::Path(path), Target::Beneath(path)]);
            if agent_id != cx.caller.agent {
                access.check(Action::Manage, targets[0]).or_else(|_| access.check(Action::Manage, targets[1]))?;
            }
            let rights = PolicyLoader::open(tx, &fs)?.rights(agent_id, time::now())?;
            let decide =
                |capability| rights.decide(capability, targets[0]).or_else(|_| rights.decide(capability, targets[1]));
            let changes_files = matches!(self.capability, Capability::Commit | Capability::Write);
            let decision = decide(self.capability)
                .and_then(|permit| if changes_files { decide(Capability::Read).and(Ok(permit)) } else { Ok(permit) });
            let floor = access.region(self.capability);
            let in_floor = agent_id != cx.caller.principal() || targets.iter().any(|target| floor.allows(*target));
            let decision = decision.and_then(|permit| if in_floor { Ok(permit) } else { Err(Rule::OutsideFloor) });
            let rule = match &decision {
                Err(rule) => *rule,
                Ok(_) if rights.is_owner => Rule::Owner,
                Ok(_) => Rule::Grant,
            };
            let permit = decision.ok();
            let grant = permit
                .as_ref()
                .and_then(|permit| permit.grant.as_ref())
                .map(|record| GrantSummary::new(tx, record, None));
            Ok(Explanation {
                allowed: permit.is_some(),
                rule,
                reason: rule.explanation().to_owned(),
                agent_id,
                capability: self.capability,
                team: rights.team.map(|team| tx.subject_name(fs.id, Subject::Team(team))).transpose()?,
                grant: grant.transpose()?.map(|grant| grant.shown_to(&access)),
                scope: permit.map(|permit| permit.scope).filter(|scope| access.may_name(scope)),
                path: self.path.clone(),
            })
        })
    }
}

impl Handler for ListAudit {
    fn run(self, cx: &Context<'_>) -> Result<Self::Reply> {
        const PAGE: u64 = 2000;
        if self.after.is_none() {
            cx.reading_policy(self.fs, |_, _, _| Ok(()))?;
            cx.control().0.drain_spool()?;
        }
        cx.reading_policy(self.fs, |tx, fs, access| {
            let page = tx.audit_after(fs.id, &self.after.unwrap_or_default(), PAGE)?;
            let cursor = page.last().map(|(entry, key)| (entry.at_ms, key.clone()));
            let managed = access.region(Action::Manage.needs());
            let is_shown = |entry: &AuditEntry| {
                let is_own = [entry.agent_id, entry.actor_agent_id].contains(&cx.caller.agent);
                access.readable.allows_dir(&entry.path) && (is_own || managed.allows_dir(&entry.path))
            };
            let lines = page.into_iter().map(|(entry, _)| entry).filter(is_shown);
            let lines =
                lines.map(|entry| AuditEntry { scope: entry.scope.filter(|scope| access.may_name(scope)), ..entry });
            let lines = lines.map(|entry| Ok(AuditLine { agent_name: tx.agent_name(entry.agent_id)?, entry }));
            Ok(AuditPage { lines: lines.collect::<Result<_>>()?, cursor })
        })
    }
}
