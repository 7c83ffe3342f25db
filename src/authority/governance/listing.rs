//! What stands, why something is allowed, and what scoped agents did.

use std::collections::{BTreeSet, HashSet};

use serde::{Deserialize, Serialize};

use crate::authority::access::Access;
use crate::authority::ledger::{self, Ledger};
use crate::authority::{Call, Context, mirror};
use crate::base::ids::{AgentId, FsId, GrantId, TeamId};
use crate::base::time::{self, Millis};
use crate::control::Tx;
use crate::control::audit::{AuditCursor, AuditEntry};
use crate::control::policy::StoredRecord;
use crate::policy::action::Action;
use crate::policy::capability::{Capabilities, Capability, Operation, Role};
use crate::policy::record::{Generation, Record, Subject};
use crate::policy::region::Target;
use crate::policy::rights::Rule;
use crate::policy::scope::Scope;
use crate::records::SchemaVersion;
use crate::{RepoPath, Result};

/// A grant and its revocation as one document: `grants/<id>.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GrantView {
    pub schema_version: SchemaVersion,
    pub grant_id: GrantId,
    pub fs_id: FsId,
    /// `None` for a team's envelope.
    pub agent_id: Option<AgentId>,
    pub team_id: Option<TeamId>,
    pub role: Role,
    pub capabilities: Capabilities,
    pub scope: Vec<Scope>,
    pub granted_by: AgentId,
    pub actor_agent_id: AgentId,
    pub created_at_ms: Millis,
    pub revoked_at_ms: Option<Millis>,
    pub revoked_by: Option<AgentId>,
}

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
        let revocation = ending.map(|row| ledger::verified(tx, fs, &row)).transpose()?.flatten();
        Ok(ledger::verified(tx, fs, row)?.and_then(|record| Self::new(&record, revocation.as_ref())))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DelegationView {
    pub teams: Vec<String>,
    pub operations: BTreeSet<Operation>,
}

/// A grant or a delegation, with names for people.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Standing {
    pub name: String,
    pub generation: Generation,
    pub grantee: String,
    pub grantor: String,
    pub expires_at_ms: Option<Millis>,
    #[serde(flatten)]
    pub grant: Option<GrantView>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delegation: Option<DelegationView>,
    /// Some of its scopes were left out, because they name paths that the reader cannot see.
    pub scope_withheld: bool,
    /// Its grantor's scope has narrowed since, and it counts only within that.
    pub cut_down: bool,
}

impl Standing {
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

/// The grants and delegations that stand, oldest first.
#[derive(Serialize, Deserialize)]
pub struct ListGrants(pub FsId);

impl Call for ListGrants {
    type Reply = Vec<Standing>;

    fn run(self, cx: &Context<'_>) -> Result<Vec<Standing>> {
        cx.overseeing(self.0, |tx, fs, access| {
            let (empty, now) = (Ledger::open(tx, fs)?, time::now());
            let rows = tx.unrevoked(fs.id)?;
            let mut standing = Vec::new();
            if let Some(owners) = rows.first().filter(|row| row.subject == Subject::Seat(empty.facts.owner)) {
                standing.extend(
                    ledger::verified(tx, fs.id, owners)?.map(|record| Standing::new(tx, &record, None)).transpose()?,
                );
            }
            for subject in rows.iter().map(|row| row.subject).collect::<HashSet<_>>() {
                // A ledger for each keeps the resolver's searches short, however many records there are.
                let mut ledger = empty.clone();
                ledger.include(subject)?;
                for held in ledger.facts.held_by(subject, now).iter().filter(|held| held.reach.is_ok()) {
                    let stated = held.record.grant().map_or(&[][..], |grant| &grant.scope);
                    let cut_down = !stated
                        .iter()
                        .all(|scope| held.reach.as_ref().is_ok_and(|reach| reach.allows(Target::Scope(scope))));
                    standing.push(Standing { cut_down, ..Standing::new(tx, &held.record, None)? });
                }
            }
            standing.iter().filter_map(|it| it.grant.as_ref()).try_for_each(|view| mirror::validate_grant(fs, view))?;
            standing.sort_by_key(|it| it.generation);
            Ok(standing.into_iter().map(|it| it.shown_to(access)).collect())
        })
    }
}

/// Anyone may ask about itself. Asking about another agent needs `manage` there.
#[derive(Serialize, Deserialize)]
pub struct Explain {
    pub fs: FsId,
    pub agent: String,
    pub capability: Capability,
    pub path: Option<RepoPath>,
}

#[derive(Serialize, Deserialize)]
pub struct Explanation {
    pub allowed: bool,
    pub rule: Rule,
    pub reason: String,
    pub agent_id: AgentId,
    pub capability: Capability,
    pub path: Option<RepoPath>,
    pub team: Option<String>,
    pub grant: Option<Standing>,
    pub scope: Option<Scope>,
}

impl Call for Explain {
    type Reply = Explanation;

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
            let rights = Ledger::open(tx, &fs)?.rights(agent_id, time::now())?;
            let decide =
                |capability| rights.decide(capability, targets[0]).or_else(|_| rights.decide(capability, targets[1]));
            let changes_files = matches!(self.capability, Capability::Commit | Capability::Write);
            let decision = decide(self.capability)
                .and_then(|permit| if changes_files { decide(Capability::Read).and(Ok(permit)) } else { Ok(permit) });
            let floor = access.region(self.capability);
            let in_floor = agent_id != cx.caller.principal() || targets.iter().any(|target| floor.allows(*target));
            let decision = decision.and_then(|permit| if in_floor { Ok(permit) } else { Err(Rule::OutsideFloor) });
            let rule = decision
                .as_ref()
                .map_or_else(|rule| *rule, |_| if rights.is_owner { Rule::Owner } else { Rule::Grant });
            let permit = decision.ok();
            let grant =
                permit.as_ref().and_then(|permit| permit.grant.as_ref()).map(|record| Standing::new(tx, record, None));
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

/// A page of the audit log. Managers get what lies in their scope; others get their own entries.
#[derive(Serialize, Deserialize)]
pub struct ListAudit {
    pub fs: FsId,
    pub after: Option<AuditCursor>,
}

#[derive(Serialize, Deserialize)]
pub struct AuditLine {
    #[serde(flatten)]
    pub entry: AuditEntry,
    pub agent_name: String,
}

impl Call for ListAudit {
    /// The cursor is `None` at the end.
    type Reply = (Vec<AuditLine>, Option<AuditCursor>);

    fn run(self, cx: &Context<'_>) -> Result<Self::Reply> {
        const PAGE: u64 = 2000;
        if self.after.is_none() {
            cx.overseeing(self.fs, |_, _, _| Ok(()))?;
            cx.control().0.drain_spool()?;
        }
        cx.overseeing(self.fs, |tx, fs, access| {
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
            Ok((lines.collect::<Result<_>>()?, cursor))
        })
    }
}
