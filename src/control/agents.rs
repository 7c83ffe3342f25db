//! Agents, their installations and their credential bindings.

use serde::{Deserialize, Serialize};

use super::sql::values;
use super::{Json, Row, Tx};
use crate::base::hash::Hash;
use crate::base::ids::{AgentId, CredentialId, FsId, InstallationId};
use crate::base::time::Millis;
use crate::policy::signing::PublicKey;
use crate::{Code, Error, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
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
}

/// Notes that an installation was let in to an FS. It holds no secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CredentialBinding {
    pub credential_binding_id: CredentialId,
    pub fs_id: FsId,
    pub agent_id: AgentId,
    pub installation_id: InstallationId,
    pub issued_at_ms: Millis,
    pub expires_at_ms: Millis,
}

impl Tx<'_> {
    /// By id, or by name in any letter case.
    pub fn find_agent(&self, word: &str) -> Result<Option<Agent>> {
        self.one(
            "SELECT body FROM agents WHERE agent_id = ?1 OR name_key = ?1",
            values![word.to_lowercase()],
            Row::body,
        )
    }

    pub fn agent(&self, word: &str) -> Result<Agent> {
        self.find_agent(word)?.ok_or_else(|| {
            Error::new(Code::UnknownAgent, format!("no agent is called `{word}`"))
                .argument(word)
                .next("it must log in once first; `section agent list` shows who has")
        })
    }

    pub fn agent_name(&self, agent: AgentId) -> Result<String> {
        Ok(self.find_agent(&agent.to_string())?.map_or_else(|| agent.to_string(), |agent| agent.name))
    }

    pub fn agents(&self) -> Result<Vec<Agent>> {
        self.all("SELECT body FROM agents ORDER BY name_key", &[], Row::body)
    }

    pub fn insert_agent(&self, agent: &Agent) -> Result<()> {
        self.change(
            "INSERT INTO agents VALUES (?1, ?2, ?3)",
            values![agent.agent_id, agent.name.to_lowercase(), Json(agent)],
        )
    }

    pub fn installation(&self, id: InstallationId) -> Result<Option<Installation>> {
        self.one("SELECT body FROM installations WHERE installation_id = ?1", values![id], Row::body)
    }

    pub fn insert_installation(&self, installation: &Installation) -> Result<()> {
        self.change(
            "INSERT INTO installations VALUES (?1, ?2)",
            values![installation.installation_id, Json(installation)],
        )
    }

    pub fn binding_valid_at(&self, holder: InstallationId, fs: FsId, at: Millis) -> Result<Option<CredentialBinding>> {
        self.one(
            "SELECT body FROM credential_bindings WHERE installation_id = ?1 AND fs_id = ?2 AND expires_at_ms > ?3 LIMIT 1",
            values![holder, fs, at],
            Row::body,
        )
    }

    pub fn insert_binding(&self, it: &CredentialBinding) -> Result<()> {
        self.change(
            "INSERT INTO credential_bindings VALUES (?1, ?2, ?3, ?4, ?5)",
            values![it.credential_binding_id, it.installation_id, it.fs_id, it.expires_at_ms, Json(it)],
        )
    }
}
