//! Changing and listing who may do what.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Request, array_struct};
use crate::RepoPath;
use crate::base::ids::{AgentId, FsId, GrantId, TeamId};
use crate::base::time::Millis;
use crate::control::audit::{AuditCursor, AuditEntry};
use crate::policy::capability::{Capabilities, Capability, Operation, Role};
use crate::policy::record::{Generation, Record};
use crate::policy::rights::Rule;
use crate::policy::scope::Scope;
use crate::policy::signing::Signature;
use crate::records::SchemaVersion;

/// The rights to give, in the words that were typed.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Terms {
    pub role: Option<String>,
    pub capabilities: Vec<String>,
    pub scope: Vec<String>,
    pub expires_at_ms: Option<Millis>,
}

/// A change to the policy, in the words that were typed.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub enum Intent {
    /// `grantee` is an agent, or a team with its `@`.
    Grant {
        grantee: String,
        terms: Terms,
        name: Option<String>,
    },
    /// `target` is an agent, a team, a record's name or a grant's id.
    Revoke {
        target: String,
        resign: bool,
    },
    AddSeat {
        team: String,
        agent: String,
        terms: Terms,
    },
    RemoveSeat {
        team: String,
        agent: String,
    },
    Delegate {
        agent: String,
        teams: Vec<String>,
        operations: Vec<String>,
        expires_at_ms: Option<Millis>,
    },
    SetRules {
        protect: Vec<String>,
        approvals: usize,
        required_checks: Vec<String>,
        allow_stale_checks: bool,
    },
}

/// Works out the records that a change to the policy needs. It stores nothing.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct PlanChange {
    pub fs: FsId,
    pub intent: Intent,
    pub issued_at_ms: Millis,
}

impl Request for PlanChange {
    type Reply = Plan;
}

/// The records that carry out a change to the policy, and their effects.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct Plan {
    /// The caller signs these, in order.
    pub records: Vec<Record>,
    pub granted: Vec<GrantSummary>,
    pub revoked: Vec<GrantSummary>,
    /// These were granted by a manager whose `manage` this ends.
    pub lapsed: Vec<GrantSummary>,
}

/// Stores the records of a plan, given the caller's signature on each.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ApplyChange {
    pub change: PlanChange,
    pub signatures: Vec<Signature>,
}

impl Request for ApplyChange {
    type Reply = ();
}

/// A grant and its revocation as one document, which is also stored as `grants/<id>.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GrantView {
    pub schema_version: SchemaVersion,
    pub grant_id: GrantId,
    pub fs_id: FsId,
    /// This is `None` for a team's envelope.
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

/// What a delegate may do, and in which teams.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct DelegationView {
    pub teams: Vec<String>,
    pub operations: BTreeSet<Operation>,
}

/// A grant or a delegation, with names for people.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct GrantSummary {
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

/// Lists the grants and delegations in force, oldest first.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListGrants(pub FsId);

impl Request for ListGrants {
    type Reply = Vec<GrantSummary>;
}

/// Says whether an agent has a capability, and why. Asking about another agent needs `manage` on the path.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Explain {
    pub fs: FsId,
    pub agent: String,
    pub capability: Capability,
    pub path: Option<RepoPath>,
}

impl Request for Explain {
    type Reply = Explanation;
}

/// A decision, and the rule and the grant behind it.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Explanation {
    pub allowed: bool,
    pub rule: Rule,
    pub reason: String,
    pub agent_id: AgentId,
    pub capability: Capability,
    pub path: Option<RepoPath>,
    pub team: Option<String>,
    pub grant: Option<GrantSummary>,
    pub scope: Option<Scope>,
}

/// Gives a page of the audit log. Managers get what lies in their scope, and others get their own entries.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListAudit {
    pub fs: FsId,
    pub after: Option<AuditCursor>,
}

impl Request for ListAudit {
    type Reply = AuditPage;
}

array_struct! {
    /// One page of the audit log.
    pub struct AuditPage {
        pub lines: Vec<AuditLine>,
        /// The next page starts here. This is `None` at the end of the log.
        pub cursor: Option<AuditCursor>,
    }
}

/// An entry of the audit log, with its agent's name.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct AuditLine {
    #[serde(flatten)]
    pub entry: AuditEntry,
    pub agent_name: String,
}
