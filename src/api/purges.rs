//! Destroying every version of some files.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Request;
use crate::RepoPath;
use crate::base::hash::Hash;
use crate::base::ids::FsId;
use crate::policy::signing::Signature;
use crate::records::Purge;

/// Says what a purge of these files or directories would destroy. It is refused if other paths hold the same bytes.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PlanPurge {
    pub fs: FsId,
    pub paths: Vec<RepoPath>,
}

impl Request for PlanPurge {
    type Reply = PurgePlan;
}

/// What a purge destroys.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PurgePlan {
    /// Each file that has ever been at or beneath the paths, in history or in a snapshot.
    pub files: Vec<RepoPath>,
    /// The hash of each version, in order.
    pub contents: Vec<Hash>,
    /// Each size that a version has, in order.
    pub sizes: Vec<u64>,
    pub bytes: u64,
    /// The files that the head has. Their plain files are removed, unless the backing source is a project.
    pub in_head: Vec<RepoPath>,
    pub is_project: bool,
    /// The outside edits to those paths, or with those bytes, that were moved aside among the records.
    pub displaced: Vec<String>,
}

/// Carries out a purge that the owner has signed. Sending it again finishes one that was cut short.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ApplyPurge {
    pub purge: Purge,
    pub signature: Signature,
}

impl Request for ApplyPurge {
    /// The plain files that stay: the owner's own in a project, and elsewhere those that were edited.
    type Reply = Vec<RepoPath>;
}
