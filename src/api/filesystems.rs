//! Creating, finding and attaching filesystems.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Request;
use crate::base::ids::{CommitId, FsId, ProfileId};
use crate::base::time::Millis;
use crate::control::agents::CredentialBinding;
use crate::control::filesystems::FsDefinition;
use crate::policy::capability::{Capabilities, Role};
use crate::policy::signing::Signature;
use crate::records::{FsRecord, Materialization};

/// Where a new FS keeps its files.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub enum Backing {
    Profile(String),
    /// An existing directory, by its canonical path.
    TakeOver(PathBuf),
}

/// Begins to create an FS. It can then take its first commit, but is listed nowhere until `end_create`.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct BeginCreate {
    pub fs: FsId,
    pub name: String,
    pub backing: Backing,
    pub created_at_ms: Millis,
    /// The caller signs the owner's grant, which is the first record of every FS.
    pub signature: Signature,
}

impl Request for BeginCreate {
    type Reply = NewFs;
}

/// An FS whose creation has begun.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct NewFs {
    #[serde(flatten)]
    pub definition: FsDefinition,
    /// These say what the backing source cannot promise.
    #[serde(default)]
    pub warnings: Vec<String>,
}

/// Completes a creation, or rolls it back.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct EndCreate {
    pub fs: FsId,
    /// The caller signs the [`Charter`](crate::records::Charter). Without one, everything is rolled back.
    pub signature: Option<Signature>,
}

impl Request for EndCreate {
    type Reply = ();
}

/// An FS, with the rights that the caller has in it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct FsSummary {
    #[serde(flatten)]
    pub record: FsRecord,
    pub source_name: String,
    pub head_commit_id: Option<CommitId>,
    pub role: Option<Role>,
    pub capabilities: Capabilities,
}

/// Lists the filesystems that the caller may read.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListFs;

impl Request for ListFs {
    type Reply = Vec<FsSummary>;
}

/// Finds an FS by its exact id, or else by its source name, or else by its name.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ResolveFs(pub String);

impl Request for ResolveFs {
    type Reply = FsId;
}

/// Lists the directories on this machine that back an FS. No working copy may overlap one.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListBackingDirs;

impl Request for ListBackingDirs {
    type Reply = Vec<BackingDir>;
}

/// A directory that backs an FS.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct BackingDir {
    pub fs: FsId,
    pub root: PathBuf,
    pub taken_over: bool,
}

/// Gives the state of an FS's head.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GetFsState(pub FsId);

impl Request for GetFsState {
    type Reply = FsState;
}

/// The state of an FS's head, and what the caller may do there.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct FsState {
    pub summary: FsSummary,
    pub materialization: Materialization,
    /// The head is not materialized, and nobody is working on it.
    pub needs_repair: bool,
    pub last_seq: u64,
    pub may_commit: bool,
    pub share_waiting: bool,
}

/// Checks that the caller may attach, and gives what a working copy starts from. It changes nothing.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PrepareAttach(pub FsId);

impl Request for PrepareAttach {
    type Reply = AttachTicket;
}

/// What a new working copy starts from.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct AttachTicket {
    pub name: String,
    pub source_profile_id: ProfileId,
    pub head: Option<CommitId>,
    pub materialization: Materialization,
}

/// Announces a working copy once it is mounted.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Attached {
    pub fs: FsId,
    pub mount_id: crate::base::ids::MountId,
    pub base: Option<CommitId>,
}

impl Request for Attached {
    type Reply = CredentialBinding;
}
