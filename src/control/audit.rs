//! The log of what scoped agents read and wrote.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::sql::values;
use super::{Json, Tx};
use crate::base::hash::Hash;
use crate::base::ids::{AgentId, CommitId, FsId, GrantId};
use crate::base::time::Millis;
use crate::policy::scope::Scope;
use crate::{RepoPath, Result};

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Use {
    Read,
    Write,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct AuditEntry {
    pub fs_id: FsId,
    pub at_ms: Millis,
    pub action: Use,
    pub path: RepoPath,
    /// The glob that allowed it. It is taken out for a reader that may not be told it.
    pub scope: Option<Scope>,
    pub grant_id: Option<GrantId>,
    pub agent_id: AgentId,
    pub actor_agent_id: AgentId,
    pub commit_id: Option<CommitId>,
    pub room: Option<String>,
}

/// Where a page of the log ended.
pub type AuditCursor = (Millis, String);

impl Tx<'_> {
    /// Appending the same entry again changes nothing, so an interrupted drain can be repeated.
    pub(crate) fn append_audit(&self, entry: &AuditEntry) -> Result<()> {
        let key = hex::encode(
            Hash::of(format!("{} {} {} {:?}", entry.action, entry.agent_id, entry.path, entry.commit_id)).truncated(),
        );
        self.change(
            "INSERT INTO audit VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO NOTHING",
            values![entry.fs_id, entry.at_ms, key, Json(entry)],
        )
    }

    pub(crate) fn audit_after(&self, fs: FsId, after: &AuditCursor, limit: u64) -> Result<Vec<(AuditEntry, String)>> {
        self.all(
            "SELECT body, entry_hash FROM audit WHERE fs_id = ?1 AND (at_ms, entry_hash) > (?2, ?3)
             ORDER BY at_ms, entry_hash LIMIT ?4",
            values![fs, after.0, after.1.as_str(), limit],
            |row| Ok((row.body()?, row.string(1))),
        )
    }
}
