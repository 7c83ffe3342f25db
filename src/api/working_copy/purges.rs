//! A working copy's part in a purge.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::RepoPath;
use crate::api::{PurgePlan, Request};
use crate::base::hash::Hash;

/// A local file counts as purged if it is at one of these paths, or has one of these contents.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PurgedFiles {
    pub files: Vec<RepoPath>,
    pub contents: Vec<Hash>,
    /// Only a file of one of these sizes needs hashing.
    pub sizes: Vec<u64>,
}

impl From<&PurgePlan> for PurgedFiles {
    fn from(plan: &PurgePlan) -> Self {
        Self { files: plan.files.clone(), contents: plan.contents.clone(), sizes: plan.sizes.clone() }
    }
}

/// Lists the uncommitted files that [`Expunge`] would destroy.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct FindPurged(pub PurgedFiles);

impl Request for FindPurged {
    type Reply = Vec<RepoPath>;
}

/// Destroys those files, and whatever the journal and a plain directory still hold of them.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Expunge(pub PurgedFiles);

impl Request for Expunge {
    type Reply = Vec<RepoPath>;
}
