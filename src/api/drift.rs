//! Edits that people make in the backing source, outside any commit.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Request, array_struct};
use crate::RepoPath;
use crate::base::ids::{CommitId, FsId};
use crate::source::{Displaced, LeftOut, ScanOptions};
use crate::staging::StagedChange;
use crate::store::{Kind, Op};

/// One outside edit.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Drift {
    pub path: RepoPath,
    pub op: Op,
    pub kind: Kind,
}

/// Lists the outside edits that the caller may read.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListDrift {
    pub fs: FsId,
    #[serde(default)]
    pub options: ScanOptions,
}

impl Request for ListDrift {
    type Reply = DriftReport;
}

array_struct! {
    /// The outside edits, and the paths that the scan did not look at.
    pub struct DriftReport {
        pub paths: Vec<Drift>,
        pub left_out: Vec<LeftOut>,
    }
}

/// Snapshots the outside edits, for the caller to sign and submit like any commit.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct StageDrift {
    pub fs: FsId,
    /// The caller's snapshot, which it has begun.
    pub commit: CommitId,
    pub options: ScanOptions,
}

impl Request for StageDrift {
    type Reply = StagedDrift;
}

/// Outside edits that are ready to be committed.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct StagedDrift {
    pub base: Option<CommitId>,
    pub changes: Vec<StagedChange>,
    pub left_out: Vec<LeftOut>,
}

/// Puts the head's content back, and keeps the files that it displaces.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct DiscardDrift {
    pub fs: FsId,
    #[serde(default)]
    pub options: ScanOptions,
}

impl Request for DiscardDrift {
    type Reply = DiscardedDrift;
}

array_struct! {
    /// The outside edits that were undone, and where their files are kept.
    pub struct DiscardedDrift {
        pub paths: Vec<Drift>,
        pub displaced: Vec<Displaced>,
    }
}
