//! Works out on whose authority a caller may change the grants, and how far.

use crate::Result;
use crate::authority::policy_loader::PolicyLoader;
use crate::authority::{Context, OpenFs};
use crate::base::ids::{AgentId, TeamId};
use crate::base::time::{self, Millis};
use crate::control::Tx;
use crate::policy::action::Action;
use crate::policy::capability::Operation;
use crate::policy::record::{Generation, Record, Subject};
use crate::policy::region::{Region, Target};
use crate::policy::resolve::Facts;
use crate::policy::rights::{Held, Rights, Rule};
use crate::policy::scope::Scope;

/// One right to change grants, which comes from ownership, a grant of `manage`, or a delegation.
#[derive(Clone)]
pub(crate) struct AdminRight {
    pub principal: AgentId,
    pub via: Option<Generation>,
    pub delegation: Option<Generation>,
    reach: Region,
    expires_at_ms: Option<Millis>,
}

impl AdminRight {
    /// Gives the authority on which `record` was written, good for nothing but what follows from that record.
    pub(crate) fn of(record: &Record) -> Self {
        let (principal, via, delegation) = (record.principal, record.via, record.delegation);
        Self { principal, via, delegation, reach: Region::union([]), expires_at_ms: None }
    }

    pub(crate) fn check(&self, scopes: &[Scope], expires_at_ms: Option<Millis>) -> Result<(), Rule> {
        if !self.covers(scopes) {
            return Err(Rule::OutsideScope);
        }
        let outlasts = self.expires_at_ms.is_some_and(|limit| expires_at_ms.is_none_or(|end| end > limit));
        if outlasts { Err(Rule::OutlastsGrantor) } else { Ok(()) }
    }

    pub(crate) fn covers(&self, scopes: &[Scope]) -> bool {
        scopes.iter().all(|scope| self.reach.allows(Target::Scope(scope)))
    }
}

/// Gives the caller's own rights to change grants: the owner's, or one for each grant of `manage`.
pub(crate) fn as_manager(rights: &Rights) -> Result<Vec<AdminRight>, Rule> {
    let manage = Action::Manage.needs();
    rights.decide(manage, Target::Anywhere)?;
    let right =
        |via, reach, expires_at_ms| AdminRight { principal: rights.agent, via, delegation: None, reach, expires_at_ms };
    if rights.is_owner {
        return Ok(vec![right(None, Region::everything(), None)]);
    }
    let of_grant = |held: &Held| {
        let grant = held.record.grant()?;
        Some(right(Some(grant.line), held.reach.clone().ok()?, grant.expires_at_ms))
    };
    Ok(rights.own.iter().filter(|held| held.names(manage)).filter_map(of_grant).collect())
}

/// Gives the rights from delegations that list `operation`, and `team` if one is in question.
pub(crate) fn as_delegate(
    facts: &Facts,
    rights: &Rights,
    operation: Operation,
    team: Option<TeamId>,
) -> Result<Vec<AdminRight>, Rule> {
    let (mut admin_rights, mut refusal) = (Vec::new(), None);
    for Held { record, reach } in &rights.own {
        let Some(delegation) = record.as_delegation() else { continue };
        let rule = match reach {
            _ if rights.stopped => Rule::Stopped,
            Err(rule) => *rule,
            Ok(_) if team.is_some_and(|team| !delegation.teams.contains(&team)) => Rule::OtherTeam,
            Ok(_) if !delegation.operations.contains(&operation) => Rule::OutsideDelegation,
            Ok(reach) => {
                let signers = facts
                    .about(Subject::Seat(record.principal))
                    .filter(|it| it.grant().map(|grant| grant.line) == record.via);
                let expires_at_ms = signers.max_by_key(|it| it.generation).and_then(|it| it.expires_at_ms());
                let (principal, via, delegation) = (record.principal, record.via, Some(record.generation));
                admin_rights.push(AdminRight { principal, via, delegation, reach: reach.clone(), expires_at_ms });
                continue;
            }
        };
        refusal.get_or_insert(rule);
    }
    if admin_rights.is_empty() { Err(refusal.unwrap_or(Rule::NoGrant)) } else { Ok(admin_rights) }
}

pub(crate) fn may_repair(cx: &Context<'_>, tx: &Tx<'_>, fs: &OpenFs) -> Result<bool> {
    let mut loader = PolicyLoader::open(tx, fs)?;
    let rights = loader.rights(cx.caller.agent, time::now())?;
    Ok(as_delegate(&loader.facts, &rights, Operation::Repair, None).is_ok())
}
