//! Agents, their logins, and the identities of runs.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Request;
use crate::base::hash::Hash;
use crate::base::ids::{FsId, InstallationId};
use crate::base::time::Millis;
use crate::control::agents::Agent;
use crate::policy::run::Bounds;
use crate::policy::signing::PublicKey;

/// Registers a new installation of an agent.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Registration {
    pub name: String,
    pub invite: Option<String>,
    pub public_key: PublicKey,
    /// This is the hash of the login token, which the installation makes and keeps.
    pub token_hash: Hash,
}

/// An installation that was registered, and its agent.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Registered {
    pub agent: Agent,
    pub installation_id: InstallationId,
}

/// A short-lived token for a service.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Credential {
    pub token: String,
    /// A span, so that the client's clock does not matter.
    pub life_ms: Millis,
}

/// Lists every agent that is not a run.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListAgents;

impl Request for ListAgents {
    type Reply = Vec<Agent>;
}

/// Makes the identity of a run, which borrows the caller's rights within some bounds.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct StartRun {
    pub fs: FsId,
    pub name: String,
    pub bounds: Bounds,
    pub public_key: PublicKey,
    pub token_hash: Hash,
}

impl Request for StartRun {
    type Reply = Registered;
}

/// Renews a run's rights or, with no bounds, revokes them. Only the run's starter may do this.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct RenewRun {
    pub run: InstallationId,
    pub bounds: Option<Bounds>,
}

impl Request for RenewRun {
    type Reply = ();
}

/// A run's rights last this long unless its starter renews them.
pub const RUN_RIGHTS_LIFE: Millis = 15 * 60 * 1000;
