//! Commits as a reader may see them, and tags.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Paged, Request};
use crate::RepoPath;
use crate::base::ids::{AgentId, CommitId, FsId, ProposalId};
use crate::base::time::Millis;
use crate::records::{AuthorizedBy, Materialization, StagingSnapshot};

/// A commit. The optional fields are withheld when it touches a path that the reader cannot see.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CommitView {
    pub commit_id: CommitId,
    pub fs_id: FsId,
    pub parent_commit_id: Option<CommitId>,
    pub base_commit_id: Option<CommitId>,
    pub agent_id: AgentId,
    pub agent_name: String,
    pub actor_agent_id: AgentId,
    pub actor_name: String,
    pub summary: Option<String>,
    pub authorized_by: Option<AuthorizedBy>,
    pub staging_snapshot: Option<StagingSnapshot>,
    pub path_count: Option<usize>,
    pub created_at_ms: Millis,
    pub materialization_state: Materialization,
    pub materialized_at_ms: Option<Millis>,
    pub error: Option<String>,
    pub tags: Vec<String>,
    /// This is set if it merges a proposal. Its actor is then whoever merged it.
    pub review: Option<ReviewView>,
}

/// The review that let a proposal be merged.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ReviewView {
    pub proposal_id: ProposalId,
    /// The author, or its run.
    pub proposed_by: String,
    pub approvers: Vec<String>,
    /// These are the checks that passed.
    pub checks: Vec<String>,
}

/// Finds a commit by `HEAD`, a tag, or an id or its prefix. Any number of `^`, or one `~N`, may follow.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GetCommit {
    pub fs: FsId,
    pub name: String,
}

impl Request for GetCommit {
    type Reply = CommitView;
}

/// Lists the commits that changed a path, newest first.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Log {
    pub fs: FsId,
    /// The head, if not given.
    pub from: Option<CommitId>,
    pub path: RepoPath,
    pub agent: Option<String>,
    pub limit: u64,
}

impl Paged for Log {
    type Item = CommitView;

    fn skip(&mut self, commits: &[CommitView]) {
        self.from = commits.last().and_then(|last| last.parent_commit_id);
        self.limit = self.limit.saturating_sub(commits.len() as u64);
    }
}

/// Points a tag at a commit. A tag names a state of the whole FS, so this needs `deploy` on all of it.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SetTag {
    pub fs: FsId,
    pub name: String,
    pub commit: Option<String>,
}

impl Request for SetTag {
    type Reply = CommitId;
}
