//! What is uncommitted, and the history for callers that have no login.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::{CommitView, Cursor, Request};
use crate::base::ids::CommitId;
use crate::records::Event;
use crate::store::merge::ConflictKind;
use crate::store::{Change, Kind, Op};
use crate::{Error, RepoPath};

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Status;

impl Request for Status {
    type Reply = StatusReport;
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct StatusReport {
    pub base_commit_id: Option<CommitId>,
    /// `None` for an agent that may no longer read the FS.
    pub head_commit_id: Option<CommitId>,
    pub stale: bool,
    pub dirty: bool,
    pub dirty_count: usize,
    pub paths: Vec<DirtyPath>,
    pub conflicts: Vec<ConflictLine>,
    /// A directory stands for all that it holds.
    pub ignored: Vec<String>,
    /// In copy mode, what could not be read. It may hold work, and counts as it was when it was last read.
    #[serde(default)]
    pub unreadable: Vec<String>,
    /// Dirty paths and conflicts that are not named, because the room may not see them.
    pub withheld_count: usize,
    /// Ignored paths that are not named, for the same reason.
    pub withheld_ignored_count: usize,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct DirtyPath {
    /// Bytes that are not UTF-8 are written as `\xNN`.
    pub path: String,
    pub op: Op,
    pub kind: Kind,
    /// What a commit would answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refused: Option<Error>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ConflictLine {
    pub path: RepoPath,
    pub kind: ConflictKind,
}

/// Until it is detached, these paths are not work: they only stand there for a sandbox to mount on.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SetMountPoints(pub Vec<RepoPath>);

impl Request for SetMountPoints {
    type Reply = ();
}

/// The base, and the changes from it. Files with local bytes may have a hash that matches nothing.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListChanges;

impl Request for ListChanges {
    type Reply = LocalChanges;
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct LocalChanges {
    pub base: Option<CommitId>,
    pub changes: Vec<Change>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Log {
    pub path: RepoPath,
    pub agent: Option<String>,
    pub limit: u64,
}

impl Request for Log {
    type Reply = Vec<CommitView>;
}

/// With no cursor, the latest.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Events {
    pub after: Option<Cursor>,
    pub limit: u64,
}

impl Request for Events {
    type Reply = Vec<Event>;
}
