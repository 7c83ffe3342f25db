//! Committing changes, and finishing a commit whose files were not written.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CommitView, Request, array_struct};
use crate::base::ids::{CommitId, FsId};
use crate::base::limits;
use crate::policy::signing::Signature;
use crate::records::StagingSnapshot;
use crate::source::OutsideEdits;
use crate::staging::StagedChange;
use crate::store::Change;
use crate::{Code, Error, RepoPath, Result};

/// Commits changes that the caller has staged and signed.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Submit {
    pub fs: FsId,
    pub commit: CommitId,
    pub base: Option<CommitId>,
    pub summary: String,
    pub changes: Vec<StagedChange>,
    pub snapshot: StagingSnapshot,
    /// The caller signs the [`Authorship`](crate::records::Authorship) of the changes.
    pub signature: Signature,
    /// Land on a moved head too, if no path of this commit has changed since the base.
    pub rebase: bool,
    /// The changes were read from the backing source, which therefore needs no writing.
    pub adopt: bool,
}

impl Request for Submit {
    type Reply = Landed;
}

pub fn check_summary(summary: &str) -> Result<()> {
    if summary.trim().is_empty() {
        return Err(Error::invalid("the commit message is blank").next("say what changed, with `-m TEXT`"));
    }
    limits::check("bytes in a commit message", summary.len(), limits::SUMMARY_BYTES)
}

pub fn stale_base(fs: FsId, base: Option<CommitId>, head: Option<CommitId>) -> Error {
    Error::new(Code::StaleBase, "the head has moved since this working copy's base")
        .with("fs_id", fs)
        .with("base_commit_id", base)
        .with("head_commit_id", head)
}

/// Says which of these changes a commit or a proposal would be refused for, and why.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct CheckChanges {
    pub fs: FsId,
    pub changes: Vec<Change>,
    #[serde(default)]
    pub as_proposal: bool,
}

impl Request for CheckChanges {
    type Reply = Vec<Refusal>;
}

array_struct! {
    /// A change that would be refused, and the reason.
    pub struct Refusal {
        pub path: RepoPath,
        pub error: Error,
    }
}

/// A commit that was accepted.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Landed {
    pub commit: CommitView,
    #[serde(flatten)]
    pub outside: OutsideEdits,
    /// This is set if the commit stands but its files could not be written.
    pub failure: Option<Error>,
}

impl Landed {
    /// Fails if the commit stands but its files were not written.
    pub fn check_materialized(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }
}

/// Writes the files of a commit that failed to write them, and rewrites damaged records.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Repair {
    pub fs: FsId,
    pub commit: Option<CommitId>,
}

impl Request for Repair {
    type Reply = Repaired;
}

/// What a repair did.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct Repaired {
    /// This is `None` if every commit was materialized already.
    pub commit_id: Option<CommitId>,
    #[serde(flatten)]
    pub outside: OutsideEdits,
}

/// Finishes a commit whose writer died or was cut off, as the next writer would. It rewrites no damaged record,
/// and it does nothing for a caller that may not repair.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct FinishCommit(pub FsId);

impl Request for FinishCommit {
    type Reply = Repaired;
}
