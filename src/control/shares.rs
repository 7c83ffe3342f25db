//! Shares: invitations that let an agent discover an FS. They confer no rights.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::sql::values;
use super::{Json, Row, Tx};
use crate::Result;
use crate::base::ids::{AgentId, FsId, ShareId};
use crate::base::time::Millis;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Share {
    pub share_id: ShareId,
    pub fs_id: FsId,
    pub agent_id: AgentId,
    pub shared_by: AgentId,
    pub created_at_ms: Millis,
    pub expires_at_ms: Option<Millis>,
    pub accepted_at_ms: Option<Millis>,
    pub revoked_at_ms: Option<Millis>,
}

impl Tx<'_> {
    /// Lists an agent's shares that are neither withdrawn nor expired.
    pub(crate) fn shares_with(&self, agent: AgentId, now: Millis) -> Result<Vec<Share>> {
        let mut shares: Vec<Share> =
            self.all("SELECT body FROM shares WHERE agent_id = ?1", values![agent], Row::body)?;
        shares.retain(|share| share.revoked_at_ms.is_none() && share.expires_at_ms.is_none_or(|end| end > now));
        shares.sort_by_key(|share| share.created_at_ms);
        Ok(shares)
    }

    pub(crate) fn put_share(&self, share: &Share) -> Result<()> {
        self.change(
            "INSERT INTO shares VALUES (?1, ?2, ?3, ?4) ON CONFLICT (share_id) DO UPDATE SET body = ?4",
            values![share.share_id, share.fs_id, share.agent_id, Json(share)],
        )
    }
}
