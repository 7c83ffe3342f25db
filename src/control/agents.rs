//! Agents, their installations and their credential bindings.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::sql::values;
use super::{Json, Row, Tx};
use crate::base::hash::Hash;
use crate::base::ids::{AgentId, CredentialId, FsId, InstallationId};
use crate::base::time::Millis;
use crate::policy::run::Bounds;
use crate::policy::signing::PublicKey;
use crate::{Code, Error, Result};

/// A binding stays on record for this long after it has ended.
const BINDING_MEMORY: Millis = 30 * 24 * 60 * 60 * 1000;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Agent {
    pub agent_id: AgentId,
    pub name: String,
    pub created_at_ms: Millis,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Installation {
    pub installation_id: InstallationId,
    pub agent_id: AgentId,
    pub public_key: PublicKey,
    pub token_hash: Hash,
    pub created_at_ms: Millis,
    pub revoked_at_ms: Option<Millis>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<RunRights>,
}

/// What makes an installation a run's: whose rights it borrows, and how far.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunRights {
    pub fs_id: FsId,
    pub starter: AgentId,
    pub starter_installation: InstallationId,
    /// The starter, or the seat that it acted as.
    pub principal: AgentId,
    pub room: Option<(FsId, String)>,
    pub bounds: Bounds,
    pub expires_at_ms: Millis,
}

/// Notes that an installation was let in to an FS, or to a service. It holds no secret.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CredentialBinding {
    pub credential_binding_id: CredentialId,
    pub fs_id: Option<FsId>,
    pub agent_id: AgentId,
    pub installation_id: InstallationId,
    pub issued_at_ms: Millis,
    pub expires_at_ms: Millis,
}

pub(crate) fn unknown_agent(word: &str) -> Error {
    Error::new(Code::UnknownAgent, format!("no agent is called `{word}`"))
        .argument(word)
        .next("it must log in or be invited first; `section agent list` shows who has")
}

impl Tx<'_> {
    /// Finds an agent by id, or by name in any letter case.
    pub(crate) fn find_agent(&self, word: &str) -> Result<Option<Agent>> {
        self.one(
            "SELECT body FROM agents WHERE agent_id = ?1 OR name_key = ?1",
            values![word.to_lowercase()],
            Row::body,
        )
    }

    pub fn agent(&self, word: &str) -> Result<Agent> {
        self.find_agent(word)?.ok_or_else(|| unknown_agent(word))
    }

    pub fn agent_name(&self, agent: AgentId) -> Result<String> {
        Ok(self.find_agent(&agent.to_string())?.map_or_else(|| agent.to_string(), |agent| agent.name))
    }

    /// Runs are left out.
    pub fn agents(&self) -> Result<Vec<Agent>> {
        self.all("SELECT body FROM agents WHERE name_key NOT LIKE 'run:%' ORDER BY name_key", &[], Row::body)
    }

    pub(crate) fn insert_agent(&self, agent: &Agent) -> Result<()> {
        self.change(
            "INSERT INTO agents VALUES (?1, ?2, ?3)",
            values![agent.agent_id, agent.name.to_lowercase(), Json(agent)],
        )
    }

    pub fn installation(&self, id: InstallationId) -> Result<Option<Installation>> {
        self.one("SELECT body FROM installations WHERE installation_id = ?1", values![id], Row::body)
    }

    pub(crate) fn put_installation(&self, installation: &Installation) -> Result<()> {
        self.change(
            "INSERT INTO installations VALUES (?1, ?2) ON CONFLICT (installation_id) DO UPDATE SET body = ?2",
            values![installation.installation_id, Json(installation)],
        )
    }

    pub(crate) fn binding_valid_at(
        &self,
        holder: InstallationId,
        fs: FsId,
        at: Millis,
    ) -> Result<Option<CredentialBinding>> {
        self.one(
            "SELECT body FROM credential_bindings WHERE installation_id = ?1 AND fs_id = ?2 AND expires_at_ms > ?3 LIMIT 1",
            values![holder, fs, at],
            Row::body,
        )
    }

    pub(crate) fn insert_binding(&self, it: &CredentialBinding, token: Option<Hash>) -> Result<()> {
        self.change(
            "DELETE FROM credential_bindings WHERE installation_id = ?1 AND expires_at_ms < ?2",
            values![it.installation_id, it.issued_at_ms - BINDING_MEMORY],
        )?;
        self.change(
            "INSERT INTO credential_bindings VALUES (?1, ?2, ?3, ?4, ?5, ?6)",
            values![it.credential_binding_id, it.installation_id, it.fs_id, token, it.expires_at_ms, Json(it)],
        )
    }

    pub(crate) fn binding_of_token(&self, token: Hash) -> Result<Option<CredentialBinding>> {
        self.one("SELECT body FROM credential_bindings WHERE token_hash = ?1", values![token], Row::body)
    }

    pub fn installations(&self) -> Result<Vec<Installation>> {
        self.all("SELECT body FROM installations", &[], Row::body)
    }

    pub(crate) fn insert_invite(&self, token: Hash, agent: AgentId, expires_at_ms: Millis) -> Result<()> {
        self.change("INSERT INTO invites VALUES (?1, ?2, ?3)", values![token, agent, expires_at_ms])
    }

    pub(crate) fn has_invite(&self, token: Hash) -> Result<bool> {
        Ok(self.one("SELECT agent_id FROM invites WHERE token_hash = ?1", values![token], |_| Ok(()))?.is_some())
    }

    /// Uses an invite up, and says whether it was good for that agent.
    pub(crate) fn redeem_invite(&self, token: Hash, agent: AgentId, now: Millis) -> Result<bool> {
        let redeem = "DELETE FROM invites WHERE token_hash = ?1 AND agent_id = ?2 AND expires_at_ms > ?3";
        Ok(self.0.execute(redeem, values![token, agent, now])? == 1)
    }
}
