//! Snapshots: trees that are not on the line of history. One is read by its id, as a commit is, while anything holds it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Request, Submit};
use crate::base::ids::{CommitId, FsId};
use crate::base::time::Millis;

/// Stores the tree that the base has with these changes, and holds it under a name. Its id is that of `submit`.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct TakeSnapshot {
    pub submit: Submit,
    pub name: String,
}

impl Request for TakeSnapshot {
    type Reply = NamedSnapshot;
}

/// A snapshot that the caller's installation holds.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct NamedSnapshot {
    pub name: String,
    pub snapshot_id: CommitId,
    /// The commit that it descends from.
    pub base_commit_id: Option<CommitId>,
    pub created_at_ms: Millis,
}

/// Keeps a snapshot from being freed, in place of any that was held under this name. Gives false for a commit, which
/// needs no holding.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct HoldSnapshot {
    pub fs: FsId,
    pub name: String,
    pub snapshot: CommitId,
}

impl Request for HoldSnapshot {
    type Reply = bool;
}

/// Gives false if nothing was held under this name.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ReleaseSnapshot {
    pub fs: FsId,
    pub name: String,
}

impl Request for ReleaseSnapshot {
    type Reply = bool;
}

/// Lists the snapshots that the caller's installation holds.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListSnapshots(pub FsId);

impl Request for ListSnapshots {
    type Reply = Vec<NamedSnapshot>;
}
