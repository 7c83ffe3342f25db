//! The immutable, signed records from which all rights follow.

use std::collections::BTreeSet;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::capability::{Capabilities, Operation, Role, VOCABULARY};
use super::review::ReviewRules;
use super::scope::Scope;
use super::signing::{Domain, PublicKey, Signature};
use crate::base::ids::{AgentId, FsId, GrantId, InstallationId, TeamId};
use crate::base::time::Millis;

/// A record's place in its FS's one sequence, from 1.
pub type Generation = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", content = "id", rename_all = "snake_case", deny_unknown_fields)]
pub enum Subject {
    Seat(AgentId),
    Team(TeamId),
}

impl Subject {
    pub fn agent(self) -> Option<AgentId> {
        if let Self::Seat(agent) = self { Some(agent) } else { None }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Seat(agent) => agent.fmt(f),
            Self::Team(team) => team.fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Record {
    pub name: String,
    pub vocabulary: u32,
    pub fs_id: FsId,
    pub generation: Generation,
    pub issued_at_ms: Millis,
    pub subject: Subject,
    /// The record was written on this agent's authority.
    pub principal: AgentId,
    /// This agent wrote and signed the record. It is the principal, or its delegate.
    pub actor: AgentId,
    pub installation_id: InstallationId,
    /// The [`Grant::line`] of the principal's `manage` that it rests on. The owner needs none.
    pub via: Option<Generation>,
    /// The delegation under which the actor wrote it.
    pub delegation: Option<Generation>,
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Body {
    Grant(Grant),
    /// Ends the record with this name and generation, and never a later one of the same name.
    Revocation {
        grant: String,
        grant_generation: Generation,
    },
    /// Puts the subject in a team, or in none, and ends its earlier grants.
    Seat {
        team: Option<TeamId>,
    },
    Delegation(Delegation),
    /// The owner's review rules, in place of any earlier ones.
    Rules(ReviewRules),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub grant_id: GrantId,
    pub role: Role,
    pub capabilities: Capabilities,
    pub scope: Vec<Scope>,
    pub expires_at_ms: Option<Millis>,
    /// The team that the subject was in. The grant counts in no other.
    pub team: Option<TeamId>,
    /// This is the grant's own generation, or that of the first in an unbroken run of `manage` grants that replaced
    /// each other.
    pub line: Generation,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Delegation {
    pub teams: BTreeSet<TeamId>,
    pub operations: BTreeSet<Operation>,
    pub expires_at_ms: Option<Millis>,
}

impl Record {
    pub fn grant(&self) -> Option<&Grant> {
        if let Body::Grant(grant) = &self.body { Some(grant) } else { None }
    }

    pub(crate) fn as_delegation(&self) -> Option<&Delegation> {
        if let Body::Delegation(delegation) = &self.body { Some(delegation) } else { None }
    }

    /// Says whether it gives rights. The other kinds only take them away.
    pub(crate) fn confers(&self) -> bool {
        matches!(self.body, Body::Grant(_) | Body::Delegation(_))
    }

    pub fn expires_at_ms(&self) -> Option<Millis> {
        self.grant().and_then(|grant| grant.expires_at_ms).or(self.as_delegation().and_then(|it| it.expires_at_ms))
    }

    pub(crate) fn has_expired(&self, at: Millis) -> bool {
        self.expires_at_ms().is_some_and(|end| end <= at)
    }

    pub fn ends(&self, name: &str, generation: Generation) -> bool {
        matches!(&self.body, Body::Revocation { grant, grant_generation } if grant == name && *grant_generation == generation)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SignedRecord {
    pub record: Record,
    pub signature: Signature,
}

impl SignedRecord {
    /// `key` belongs to the installation that the record names, and that to `key_holder`.
    pub(crate) fn is_valid(&self, fs: FsId, key_holder: AgentId, key: &PublicKey) -> bool {
        let record = &self.record;
        record.vocabulary == VOCABULARY
            && record.fs_id == fs
            && record.actor == key_holder
            && key.verifies(Domain::Policy, record, &self.signature)
    }
}
