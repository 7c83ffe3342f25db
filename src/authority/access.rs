//! What one caller may do in one FS right now: its own rights, cut down by whom it acts as and by its room.

use std::sync::Arc;

use quick_cache::Weighter;
use quick_cache::sync::Cache;

use super::policy_loader::{self, PolicyLoader};
use super::{Caller, OpenFs};
use crate::api::PolicyStamp;
use crate::base::hash::Hash;
use crate::base::ids::{CommitId, FsId};
use crate::base::time::{self, Millis};
use crate::control::Tx;
use crate::control::audit::{AuditEntry, Use};
use crate::policy::action::Action;
use crate::policy::capability::Capability;
use crate::policy::floor::{Closed, Floor};
use crate::policy::landing::{self, ChangeList, Denial};
use crate::policy::region::{Region, Target};
use crate::policy::review::{Party, ReviewRules};
use crate::policy::rights::{Permit, Rights, Rule};
use crate::policy::run::Bounds;
use crate::policy::scope::Scope;
use crate::staging::Origin;
use crate::store::change::Outline;
use crate::store::diff::View;
use crate::store::reader::Store;
use crate::store::tree::Node;
use crate::{Code, Error, RepoPath, Result};

pub(crate) struct Access {
    fs: FsId,
    /// Refusals use these names, the caller's and the FS's.
    names: (String, String),
    caller: Caller,
    policy_version: u64,
    valid_until: Option<Millis>,
    pub(super) principal: Rights,
    /// These are the caller's own rights, while it acts as another seat.
    actor: Option<Rights>,
    floor: Option<Floor>,
    run: Option<Bounds>,
    rules: Option<ReviewRules>,
    pub(super) readable: Region,
    pub(super) reads_everything: bool,
    pub(super) reads_something: bool,
    /// This remembers whether a directory outside the scope leads to something inside it.
    leads_inside: Cache<(Hash, RepoPath), bool>,
    delivered: Cache<Origin, ()>,
}

pub(super) type AccessCache = Cache<Caller, Arc<Access>, ByGlobs>;

/// Anyone may start runs with globs of its choice, and a compiled glob is large.
#[derive(Clone)]
pub(super) struct ByGlobs;

const PLAIN_WEIGHT: u64 = 64;

impl Weighter<Caller, Arc<Access>> for ByGlobs {
    fn weight(&self, _: &Caller, access: &Arc<Access>) -> u64 {
        let scopes = access.run.iter().flat_map(|run| &run.scope);
        PLAIN_WEIGHT + scopes.map(|scope| PLAIN_WEIGHT + scope.as_str().len() as u64).sum::<u64>()
    }
}

pub(super) fn new_cache() -> AccessCache {
    Cache::with_weighter(256, 4096 * PLAIN_WEIGHT, ByGlobs)
}

fn closed(room: &str, reason: &Closed) -> Error {
    let mut error = Error::new(Code::AudienceClosed, format!("room `{room}` is closed: {reason}")).with("room", room);
    if let Ok(serde_json::Value::Object(fields)) = serde_json::to_value(reason) {
        for (key, value) in fields {
            error = error.with(&key, value);
        }
    }
    error
}

pub(crate) fn close_if_unreachable(error: Error, caller: &Caller) -> Error {
    match &caller.room {
        Some((_, room)) if error.code() == Code::ServiceUnavailable => {
            closed(room, &Closed::AuthorityUnreachable).with("cause", error.to_string())
        }
        _ => error,
    }
}

impl Access {
    /// The answer is never stale: a cached one serves only while no record has been added and none has expired.
    pub(super) fn current(tx: &Tx<'_>, fs: &OpenFs, caller: &Caller) -> Result<Arc<Self>> {
        let (policy_version, now) = (tx.policy_version(fs.id)?, time::now());
        if let Some(access) = Self::cached(fs, caller, policy_version) {
            return Ok(access);
        }
        let logged_in = |id| {
            tx.installation(id)?.filter(|it| it.revoked_at_ms.is_none()).ok_or_else(super::identity::not_logged_in)
        };
        let run_rights = logged_in(caller.installation)?.run;
        if let Some(run_rights) = &run_rights {
            logged_in(run_rights.starter_installation)?;
        }
        let holder = run_rights.as_ref().map_or(caller.agent, |run_rights| run_rights.starter);
        let mut loader = PolicyLoader::open(tx, fs)?;
        let floor = match &caller.room {
            Some((room_fs, room)) if *room_fs == fs.id => {
                Some(loader.floor(room, now)?.map_err(|reason| closed(room, &reason))?)
            }
            _ => None,
        };
        let mut access = Self {
            fs: fs.id,
            names: (tx.agent_name(caller.agent)?, fs.name().to_owned()),
            caller: caller.clone(),
            policy_version,
            principal: loader.rights(caller.principal(), now)?,
            actor: (holder != caller.principal()).then(|| loader.rights(holder, now)).transpose()?,
            valid_until: loader
                .facts
                .next_expiry(now)
                .into_iter()
                .chain(run_rights.as_ref().map(|it| it.expires_at_ms))
                .min(),
            run: run_rights.as_ref().map(|run_rights| run_rights.bounds.clone()),
            floor,
            rules: policy_loader::review_rules(tx, fs)?,
            readable: Region::union([]),
            reads_everything: false,
            reads_something: false,
            leads_inside: Cache::new(4096),
            delivered: Cache::new(64),
        };
        if let Some(run_rights) = &run_rights {
            if (run_rights.fs_id, run_rights.principal, &run_rights.room) != (fs.id, caller.principal(), &caller.room) {
                return Err(access.denied(Capability::Read, None, Rule::OutsideRun));
            }
            if run_rights.expires_at_ms <= now {
                return Err(access.denied(Capability::Read, None, Rule::Expired));
            }
        }
        if let Some(actor) = &access.actor {
            let need = Action::ActAs.needs();
            actor.decide(need, Target::Anywhere).map_err(|rule| access.denied(need, None, rule))?;
            if actor.team.is_none() || actor.team != access.principal.team {
                return Err(access.denied(need, None, Rule::OtherTeam));
            }
        }
        access.readable = access.region(Capability::Read).pruned().with_shortcuts();
        access.reads_something = access.check(Action::Read, Target::Anywhere).is_ok();
        access.reads_everything = access.readable.is_everything();
        let access = Arc::new(access);
        fs.access.insert(caller.clone(), access.clone());
        Ok(access)
    }

    pub(super) fn cached(fs: &OpenFs, caller: &Caller, policy_version: u64) -> Option<Arc<Self>> {
        let access = fs.access.get(caller)?;
        let is_fresh =
            access.policy_version == policy_version && access.valid_until.is_none_or(|end| time::now() < end);
        is_fresh.then_some(access)
    }

    pub(crate) fn reads_everything(&self) -> bool {
        self.reads_everything
    }

    pub(super) fn stamp(&self) -> PolicyStamp {
        PolicyStamp { version: self.policy_version, valid_until_ms: self.valid_until }
    }

    /// Gives the paths on which the caller has a capability, before its room narrows them.
    fn own_region(&self, capability: Capability) -> Region {
        let mut region = self.principal.region(capability);
        if let Some(actor) = &self.actor {
            region = region.intersect(actor.region(capability)).intersect(actor.region(Action::ActAs.needs()));
        }
        if let Some(run) = &self.run {
            region = region.intersect(run.region(capability));
        }
        region
    }

    pub(super) fn region(&self, capability: Capability) -> Region {
        let own = self.own_region(capability);
        match &self.floor {
            Some(floor) => floor.narrow(capability, own),
            None => own,
        }
    }

    pub(super) fn check(&self, action: Action, target: Target<'_>) -> Result<Permit> {
        let capability = action.needs();
        let path = if let Target::Path(path) | Target::Beneath(path) = target { Some(path) } else { None };
        let refuse = |rule| self.denied(capability, path, rule);
        if let Some(run) = &self.run {
            run.decide(capability, target).map_err(refuse)?;
        }
        let mut permit = self.principal.decide(capability, target).map_err(refuse)?;
        if let Some(run) = &self.run
            && permit.scope == Scope::everything()
        {
            let used = run.scope.iter().find(|scope| Region::Scope(Scope::clone(scope)).allows(target));
            permit.scope = used.cloned().unwrap_or(permit.scope);
        }
        if let Some(actor) = &self.actor {
            actor
                .decide(capability, target)
                .and_then(|_| actor.decide(Action::ActAs.needs(), target))
                .map_err(refuse)?;
        }
        let within_floor = match (&self.floor, target) {
            (None, _) => true,
            // A floor that happens to be empty is still a room one may be in.
            (Some(_), Target::Anywhere) if action == Action::Read => true,
            (Some(_), _) if action == Action::Read => self.readable.allows(target),
            (Some(_), _) => self.region(capability).allows(target),
        };
        if within_floor { Ok(permit) } else { Err(self.outside_floor(capability, path, target)) }
    }

    pub(super) fn denied(&self, capability: Capability, path: Option<&RepoPath>, rule: Rule) -> Error {
        let (agent, fs) = &self.names;
        let place = path.filter(|path| !path.is_root()).map_or_else(|| fs.clone(), |path| format!("`{path}` in {fs}"));
        let error =
            Error::new(Code::GrantDenied, format!("{agent} has no `{capability}` on {place}: {}", rule.explanation()));
        let target = path.map_or(Target::Anywhere, Target::Path);
        let error = match rule {
            Rule::OutsideRun => error.next("the work is kept; whoever started the run can commit it"),
            _ if capability == Capability::Commit && self.region(Capability::Write).allows(target) => {
                error.suggest_proposing()
            }
            _ => error,
        };
        error
            .with("fs_id", self.fs)
            .with("agent_id", self.caller.agent)
            .with("capability", capability)
            .with("path", path)
            .with("rule", rule)
    }

    fn outside_floor(&self, capability: Capability, path: Option<&RepoPath>, target: Target<'_>) -> Error {
        let members = self.floor.iter().flat_map(Floor::members);
        let lacking: Vec<&String> =
            members.filter(|(_, rights)| rights.decide(capability, target).is_err()).map(|(name, _)| name).collect();
        let room = self.caller.room.as_ref().map_or("", |(_, room)| room);
        let place = path.filter(|path| !path.is_root()).map(|path| format!(" on `{path}`")).unwrap_or_default();
        Error::new(Code::AudienceDenied, format!("not everyone in room `{room}` holds `{capability}`{place}"))
            .with("room", room)
            .with("capability", capability)
            .with("path", path)
            .with("narrowed_by", lacking)
    }

    pub(super) fn party(&self) -> Party {
        self.caller.party()
    }

    /// A run never counts as the owner.
    pub(super) fn is_owner(&self) -> bool {
        self.principal.is_owner && self.run.is_none()
    }

    pub(super) fn rules(&self) -> Result<&ReviewRules> {
        self.rules.as_ref().ok_or_else(|| {
            Error::new(Code::GrantDenied, format!("the review rules of {} are missing or do not verify", self.names.1))
                .with("rule", Rule::InvalidRecord)
                .next("the owner must set them again, with `section rules set`")
        })
    }

    /// Gives the grant behind each change that is about to be stored, or the reason that it is refused.
    pub(super) fn check_submitted(&self, action: Action, changes: &[impl Outline]) -> Vec<Result<Permit>> {
        if action != Action::Commit || self.is_owner() {
            return self.check_changes(action, changes);
        }
        match self.rules() {
            Ok(rules) => self.check_landing(action, changes, Some(rules)),
            // Nobody can say what is protected, so even the changes that the grants allow are refused.
            Err(unknown) => {
                self.check_changes(action, changes).into_iter().map(|it| it.and(Err(unknown.clone()))).collect()
            }
        }
    }

    /// Works like [`Self::check_submitted`], but it asks only the grants, and not whether a path is protected.
    pub(super) fn check_changes(&self, action: Action, changes: &[impl Outline]) -> Vec<Result<Permit>> {
        self.check_landing(action, changes, None)
    }

    fn check_landing(
        &self,
        action: Action,
        changes: &[impl Outline],
        protection: Option<&ReviewRules>,
    ) -> Vec<Result<Permit>> {
        let decide = |action, target: Target<'_>| self.check(action, target);
        let decisions = landing::check_changes(action, changes, ChangeList::Submitted, protection, decide);
        let explain = |path: &RepoPath, denial| match denial {
            Denial::NoRight(error) => error,
            Denial::Protected(glob) => {
                Error::new(Code::ReviewRequired, format!("`{path}` is protected, so a change to it needs review"))
                    .with("path", path)
                    .with("protected_by", self.may_name(glob).then_some(glob))
                    .suggest_proposing()
            }
        };
        let paths = changes.iter().map(|change| change.path());
        paths.zip(decisions).map(|(path, decision)| decision.map_err(|denial| explain(path, denial))).collect()
    }

    /// A glob spells out names, so one that points outside the caller's own reach is not shown to it.
    pub(super) fn may_name(&self, scope: &Scope) -> bool {
        let is_own = || {
            let own = self.principal.own.iter().filter_map(|held| held.record.grant());
            self.floor.is_none() && self.run.is_none() && own.flat_map(|grant| &grant.scope).any(|own| own == scope)
        };
        *scope == Scope::everything()
            || self.readable.allows(Target::Scope(scope))
            || self.region(Capability::Manage).allows(Target::Scope(scope))
            || is_own()
    }

    /// Gives false for a file that is being read already, so that the audit log has it once and not for each range.
    pub(super) fn first_delivery(&self, file: &Origin) -> bool {
        let first = !self.delivered.contains_key(file);
        self.delivered.insert(file.clone(), ());
        first
    }

    /// Notes changes that were stored under `permits`.
    pub(super) fn audit_writes<T: Outline>(
        &self,
        tx: &Tx<'_>,
        action: Action,
        changes: &[T],
        permits: &[Permit],
        commit: Option<CommitId>,
    ) -> Result<()> {
        let is_held_to_part = !self.region(action.needs()).is_everything();
        for (change, permit) in changes.iter().zip(permits) {
            if let Some(entry) = self.audit_entry(Use::Write, is_held_to_part, change.path(), permit, commit) {
                tx.append_audit(&entry)?;
            }
        }
        Ok(())
    }

    pub(super) fn audit_read(&self, path: &RepoPath, permit: &Permit, commit: Option<CommitId>) -> Option<AuditEntry> {
        self.audit_entry(Use::Read, false, path, permit, commit)
    }

    /// Gives `None` unless the caller is held to part of the FS.
    fn audit_entry(
        &self,
        action: Use,
        is_held_to_part: bool,
        path: &RepoPath,
        permit: &Permit,
        commit: Option<CommitId>,
    ) -> Option<AuditEntry> {
        let scoped = is_held_to_part || !self.reads_everything || !permit.scope.covers(&RepoPath::root());
        (scoped || self.floor.is_some()).then(|| AuditEntry {
            fs_id: self.fs,
            at_ms: time::now(),
            action,
            path: path.clone(),
            scope: Some(permit.scope.clone()),
            grant_id: permit.grant.as_ref().and_then(|record| record.grant()).map(|grant| grant.grant_id),
            agent_id: self.caller.principal(),
            actor_agent_id: self.caller.agent,
            commit_id: commit,
            room: self.caller.room.as_ref().map(|(_, room)| room.clone()),
        })
    }
}

/// A directory outside the scope exists for a reader only if it leads to something inside.
impl View for Access {
    fn sees(&self, store: &Store, path: &RepoPath, node: &Node) -> Result<bool> {
        match node {
            _ if self.reads_everything || path.is_root() => Ok(true),
            Node::Dir(_) if self.readable.allows_dir(path) => Ok(true),
            Node::Dir(Some(tree)) if self.readable.may_reach(path) => {
                let key = (tree.hash, path.clone());
                if let Some(known) = self.leads_inside.get(&key) {
                    return Ok(known);
                }
                let children = store.tree(Some(*tree))?;
                let mut leads = false;
                for child in &children.0 {
                    if self.sees(store, &path.join(&child.name), &child.node)? {
                        leads = true;
                        break;
                    }
                }
                self.leads_inside.insert(key, leads);
                Ok(leads)
            }
            Node::Dir(_) => Ok(false),
            _ => Ok(self.readable.allows(Target::Path(path))),
        }
    }
}
