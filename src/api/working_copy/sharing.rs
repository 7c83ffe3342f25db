//! Sharing a working copy's work, and bringing in the work of others.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ConflictLine;
use crate::RepoPath;
use crate::api::{Landed, NamedSnapshot, ProposalView, Request};
use crate::base::ids::{CommitId, ProposalId};
use crate::records::PathRecord;
use crate::source::Displaced;

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Commit {
    pub summary: String,
    /// Land on a moved head, merging if need be.
    pub sync: bool,
    /// Empty for everything.
    pub only: Vec<RepoPath>,
}

impl Request for Commit {
    type Reply = Committed;
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Committed {
    pub landed: Landed,
    pub paths: Vec<PathRecord>,
    /// Between the commits that it was rebased onto and work that it left out.
    pub conflicts: Vec<ConflictLine>,
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Sync;

impl Request for Sync {
    type Reply = Synced;
}

/// Moves the base to a snapshot or a commit, as a sync moves it to the head.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SyncTo(pub CommitId);

impl Request for SyncTo {
    type Reply = Synced;
}

/// Stores the files as they are now, but for ignored ones. The work stays uncommitted.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct TakeSnapshot {
    pub name: String,
}

impl Request for TakeSnapshot {
    type Reply = NamedSnapshot;
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct Synced {
    pub from: Option<CommitId>,
    pub to: Option<CommitId>,
    pub changed_count: usize,
    /// Changed on both sides, and merged without conflict.
    pub merged: Vec<RepoPath>,
    pub conflicts: Vec<ConflictLine>,
    /// In copy mode, the old files that were kept because they may hold what is in no commit.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub displaced: Vec<Displaced>,
}

/// The work stays uncommitted here until a sync finds it merged.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Propose {
    pub summary: String,
    /// Empty for everything.
    pub only: Vec<RepoPath>,
    pub replaces: Option<String>,
}

impl Request for Propose {
    type Reply = Proposed;
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Proposed {
    pub proposal: ProposalView,
    pub paths: Vec<PathRecord>,
}

/// Makes a clean working copy what merging a proposal onto its base would give.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct TryProposal {
    pub proposal: ProposalId,
    pub its_base: Option<CommitId>,
}

impl Request for TryProposal {
    type Reply = ();
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema, strum::EnumString, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum Take {
    Ours,
    Theirs,
    Edited,
}

/// Files that were never committed are left alone, unless the commit has one at the same path.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Restore {
    pub paths: Vec<RepoPath>,
    /// A commit's name; the base, if not given.
    pub from: Option<String>,
}

impl Request for Restore {
    /// The paths that changed.
    type Reply = Vec<RepoPath>;
}

/// A directory stands for every conflict beneath it.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Resolve {
    pub path: RepoPath,
    pub take: Take,
}

impl Request for Resolve {
    type Reply = Resolved;
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Resolved {
    pub resolved: Vec<RepoPath>,
    /// These conflicts remain.
    pub conflicts: Vec<ConflictLine>,
}
