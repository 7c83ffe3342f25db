//! One agent's rights at one moment, and the decisions that follow from them.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;

use super::capability::{Capabilities, Capability, Role};
use super::record::Record;
use super::region::{Region, Target};
use super::scope::Scope;
use crate::base::ids::{AgentId, TeamId};

/// What decided. These words are stable: they appear as `details.rule`.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
    strum::EnumMessage,
    strum::EnumIter,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Rule {
    #[strum(message = "the owner passes every check")]
    Owner,
    #[strum(message = "a grant allows it")]
    Grant,
    #[strum(message = "no grant names that capability")]
    NoGrant,
    #[strum(message = "the grant was revoked")]
    Revoked,
    #[strum(message = "the grant has expired")]
    Expired,
    #[strum(message = "the grantor no longer manages this FS")]
    GrantorLapsed,
    #[strum(message = "a later record is missing, and may have been the grant's revocation")]
    MissingGeneration,
    #[strum(message = "a record does not verify")]
    InvalidRecord,
    #[strum(message = "that is outside the scope")]
    OutsideScope,
    #[strum(message = "the room, or the seat being acted as, does not allow it")]
    OutsideFloor,
    #[strum(message = "the team's envelope does not carry that capability")]
    OutsideEnvelope,
    #[strum(message = "that belongs to another team")]
    OtherTeam,
    #[strum(message = "the agent's credentials are stopped")]
    Stopped,
    #[strum(message = "that would outlast the grantor's own grant")]
    OutlastsGrantor,
    #[strum(message = "nobody changes its own rights")]
    SelfGrant,
    #[strum(message = "the owner's rights cannot be granted, limited or revoked")]
    OwnerFixed,
    #[strum(message = "only the owner sets the review rules")]
    OwnerOnly,
    #[strum(message = "nobody passes its own proposal")]
    OwnProposal,
    #[strum(message = "only its author withdraws or replaces a proposal")]
    OtherAuthor,
    #[strum(message = "the delegation does not cover that")]
    OutsideDelegation,
    #[strum(message = "a run only reads and edits its own working copy, and commits only with `--commit`")]
    OutsideRun,
}

impl Rule {
    pub fn explanation(self) -> &'static str {
        strum::EnumMessage::get_message(&self).unwrap_or_default()
    }
}

/// A grant or delegation, with the paths that it reaches today or the reason that it reaches none.
#[derive(Clone, Debug)]
pub struct Held {
    pub record: Arc<Record>,
    pub reach: Result<Region, Rule>,
}

impl Held {
    pub fn names(&self, capability: Capability) -> bool {
        self.record.grant().is_some_and(|grant| capability.is_in(&grant.capabilities))
    }
}

/// Why something is allowed. The owner needs no grant.
#[derive(Clone, Debug)]
pub struct Permit {
    pub grant: Option<Arc<Record>>,
    pub scope: Scope,
}

#[derive(Clone, Debug)]
pub struct Rights {
    pub agent: AgentId,
    pub is_owner: bool,
    pub team: Option<TeamId>,
    pub own: Vec<Held>,
    /// The grants of its team, if it has one. They bound its own, and never add to them.
    pub envelope: Option<Vec<Held>>,
    /// Some record could not be checked, so these rights are only a lower bound.
    pub partial: bool,
    pub stopped: bool,
}

fn in_force(held: &[Held], capability: Capability) -> impl Iterator<Item = (&Arc<Record>, &Region)> {
    held.iter()
        .filter(move |held| held.names(capability))
        .filter_map(|held| Some((&held.record, held.reach.as_ref().ok()?)))
}

fn united(held: &[Held], capability: Capability) -> Region {
    Region::union(in_force(held, capability).map(|(_, reach)| reach.clone()))
}

impl Rights {
    pub(crate) fn decide(&self, capability: Capability, target: Target<'_>) -> Result<Permit, Rule> {
        if self.is_owner {
            return Ok(Permit { grant: None, scope: Scope::everything() });
        }
        if self.stopped {
            return Err(Rule::Stopped);
        }
        if in_force(&self.own, capability).next().is_none() {
            let was_replaced =
                |old: &Held| self.own.iter().any(|new| new.reach.is_ok() && new.record.name == old.record.name);
            let mut named = self.own.iter().filter(|held| held.names(capability) && !was_replaced(held));
            let lapsed = named.find_map(|held| held.reach.clone().err());
            return Err(lapsed.unwrap_or(if self.partial { Rule::InvalidRecord } else { Rule::NoGrant }));
        }
        let bound = self.bound(capability).ok_or(Rule::OutsideEnvelope)?;
        let reaches =
            in_force(&self.own, capability).map(|(record, reach)| (record, reach.clone().intersect(bound.clone())));
        let (record, reach) = reaches.into_iter().find(|(_, reach)| reach.allows(target)).ok_or(Rule::OutsideScope)?;
        // Of the globs that had to allow it, the one that says most: the grant's, its grantor's or the envelope's.
        let used = reach.scopes().into_iter().filter(|&scope| Region::Scope(scope.clone()).allows(target));
        let narrowest = used.max_by_key(|scope| scope.prefix().as_str().len()).ok_or(Rule::OutsideScope)?;
        Ok(Permit { grant: Some(record.clone()), scope: narrowest.clone() })
    }

    /// Says how far the team lets a capability reach, or `None` if its envelope does not carry it.
    fn bound(&self, capability: Capability) -> Option<Region> {
        let Some(envelope) = &self.envelope else { return Some(Region::everything()) };
        let carried = capability != Capability::Manage && in_force(envelope, capability).next().is_some();
        carried.then(|| united(envelope, capability))
    }

    /// Gives every path on which [`Self::decide`] allows `capability`.
    pub(crate) fn region(&self, capability: Capability) -> Region {
        if self.is_owner {
            return Region::everything();
        }
        match self.bound(capability) {
            Some(bound) if !self.stopped => united(&self.own, capability).intersect(bound),
            _ => Region::union([]),
        }
    }

    /// Gives the capabilities that its grants name and that it can use somewhere.
    pub fn capabilities(&self) -> Capabilities {
        if self.is_owner {
            return Role::Owner.capabilities();
        }
        let named = |capability: &Capability| self.grants().any(|grant| grant.capabilities.contains(capability));
        Capability::iter()
            .filter(named)
            .filter(|capability| self.decide(*capability, Target::Anywhere).is_ok())
            .collect()
    }

    /// Gives the strongest label among its grants in force.
    pub fn role(&self) -> Option<Role> {
        if self.is_owner { Some(Role::Owner) } else { self.grants().map(|grant| grant.role).max() }
    }

    fn grants(&self) -> impl Iterator<Item = &super::record::Grant> {
        self.own.iter().filter(|held| held.reach.is_ok()).filter_map(|held| held.record.grant())
    }
}
