//! What becomes of the grants that a manager gave, when its own `manage` ends.

use super::Planner;
use crate::Result;
use crate::authority::governance::admin_right::AdminRight;
use crate::policy::record::{Body, Record, Subject};
use crate::policy::rights::Rule;

impl Planner<'_> {
    /// Revokes what rested on each `manage` that this plan ends, or with `resign` gives it anew in the caller's name.
    pub(super) fn end_dependents(&mut self, resign: bool) -> Result<()> {
        let mut next = 0;
        // Each revocation made here is itself looked at later, which carries this down a chain of managers.
        while let Some(record) = self.plan.records.get(next).cloned() {
            next += 1;
            let (Body::Revocation { .. }, Subject::Seat(manager)) = (&record.body, record.subject) else { continue };
            let cause = AdminRight::of(&record);
            for row in self.tx.unrevoked_from(self.fs.id, manager)? {
                let held = self.unrevoked(row.subject)?.into_iter().find(|it| it.generation == row.generation);
                let Some(dependent) = held.filter(|it| it.record.as_ref().is_some_and(|it| self.has_lost_grantor(it)))
                else {
                    continue;
                };
                let ended = self.push_revocation(&cause, &dependent)?;
                let kept = dependent.record.filter(|old| resign && old.subject != Subject::Seat(self.cx.caller.agent));
                match kept.and_then(|old| self.as_it_stood(&old)) {
                    Some(old) => self.resign(&old)?,
                    None => self.plan.lapsed.extend(ended),
                }
            }
        }
        Ok(())
    }

    fn has_lost_grantor(&self, record: &Record) -> bool {
        self.loader.facts.reach_of(record, self.now) == Err(Rule::GrantorLapsed)
    }

    /// Gives a record cut down to what its grantor's own scope and expiry let it do, so that signing it anew widens
    /// nothing.
    fn as_it_stood(&self, old: &Record) -> Option<Record> {
        let mut before = self.loader.facts.clone();
        before
            .records
            .retain(|record| self.plan.records.first().is_none_or(|first| record.generation < first.generation));
        let (reach, mut record) = (before.reach_of(old, self.now).ok()?, old.clone());
        let grantors =
            before.held_by(Subject::Seat(old.principal), self.now).into_iter().filter(|held| held.reach.is_ok());
        let limits = grantors
            .filter(|held| held.record.grant().map(|grant| grant.line) == old.via)
            .map(|held| held.record.expires_at_ms());
        let expires_at_ms = limits.chain([old.expires_at_ms()]).flatten().min();
        match &mut record.body {
            Body::Grant(grant) => {
                (grant.scope, grant.expires_at_ms) =
                    (Some(reach.whole_scopes()).filter(|it| !it.is_empty())?, expires_at_ms)
            }
            Body::Delegation(delegation) if reach.is_everything() => delegation.expires_at_ms = expires_at_ms,
            _ => return None,
        }
        Some(record)
    }

    fn resign(&mut self, old: &Record) -> Result<()> {
        let admin_rights = self.manager()?;
        match old.grant() {
            Some(grant) => {
                self.push_grant(&admin_rights, old.name.clone(), old.subject, grant.clone(), Some(grant.line))
            }
            None => self.push(
                self.fitting(&admin_rights, &[], old.expires_at_ms())?,
                old.name.clone(),
                old.subject,
                old.body.clone(),
            ),
        }
    }

    /// A manager that replaces the grant of the one above it would cut off its own authority.
    pub(super) fn check_granted_stand(&self) -> Result<()> {
        let lapsed = self.plan.records.iter().any(|record| record.confers() && self.has_lost_grantor(record));
        if lapsed { Err(self.refuse(Rule::GrantorLapsed)) } else { Ok(()) }
    }
}
