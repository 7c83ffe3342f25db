//! Verifying an FS, and collecting its garbage.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Request;
use crate::base::ids::{FsId, ProposalId};
use crate::base::scratch::Freed;
use crate::source::ScanOptions;
use crate::verify::Report;

/// Frees what no commit and no held snapshot needs, repacks the rest, and finishes any purge that was cut short.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Collect {
    pub fs: FsId,
    /// These closed proposals are kept, because someone has mounted them.
    #[serde(default)]
    pub spare: Vec<ProposalId>,
}

impl Request for Collect {
    type Reply = Collected;
}

/// What a collection freed.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct Collected {
    pub staging: Freed,
    /// These are the files of commits and proposals that were never accepted.
    pub uploads: Freed,
    /// These are the snapshots that nothing held any more, as those of proposals that were closed without a merge.
    pub proposals: Freed,
    /// This counts the files of the store that were rewritten, and what that saved beyond the garbage.
    pub repacked: Freed,
    pub cache: Freed,
}

/// Checks an FS's records, signatures, objects and plain files.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Verify {
    pub fs: FsId,
    /// These are for a directory that was taken over, which holds files that are not the FS's.
    pub options: Option<ScanOptions>,
}

impl Request for Verify {
    type Reply = Report;
}
