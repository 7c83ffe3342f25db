//! Removing an FS, and moving a project. These are the owner's alone.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Request;
use crate::base::ids::{CommitId, FsId, ProposalId};
use crate::base::text::{count, some_of};
use crate::{Code, Error};

/// Says what a removal would lose. It changes nothing.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PlanRemove(pub FsId);

impl Request for PlanRemove {
    type Reply = RemovalPlan;
}

/// An FS that is about to be removed.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct RemovalPlan {
    pub name: String,
    /// The plain files stay here: a directory, or an `s3://` URL.
    pub root: PathBuf,
    /// An earlier removal was cut short. It cannot be undone, so nothing stands in the way of finishing it.
    pub is_begun: bool,
    pub unsaved: Vec<Unsaved>,
}

/// Work that is not in the plain files, and so would go with the FS. Each list holds only the first few of `count`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Unsaved {
    Proposals {
        proposal_ids: Vec<ProposalId>,
        count: usize,
    },
    /// It was accepted, and its files are not all written out.
    Commit {
        commit_id: CommitId,
    },
    /// Outside edits that a commit or a discard moved aside.
    Displaced {
        files: Vec<String>,
        count: usize,
    },
    /// Only a client knows of this and the next. `holds` is a phrase, such as "2 uncommitted paths".
    WorkingCopy {
        local_root: PathBuf,
        agent: String,
        holds: String,
    },
    Run {
        name: String,
        holds: String,
    },
}

impl Unsaved {
    /// No list names more than this many.
    pub const NAMED: usize = 5;

    /// Refuses to remove the FS called `name`.
    pub fn refusal(name: &str, unsaved: &[Self]) -> Error {
        let parts: Vec<String> = unsaved.iter().map(Self::to_string).collect();
        Error::new(Code::UnsavedWork, format!("removing {name} would lose work: {}", parts.join("; ")))
            .with("unsaved", unsaved)
    }
}

impl std::fmt::Display for Unsaved {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Proposals { proposal_ids, count: all } => {
                let ids: Vec<String> = proposal_ids.iter().map(ProposalId::short).collect();
                write!(f, "{} ({})", count(*all, "open proposal"), some_of(&ids))
            }
            Self::Commit { commit_id } => write!(f, "the commit {}, which is not written out", commit_id.short()),
            Self::Displaced { files, count: all } => {
                write!(f, "{} ({})", count(*all, "displaced file"), some_of(files))
            }
            Self::WorkingCopy { local_root, agent, holds } if local_root.as_os_str().is_empty() => {
                write!(f, "{agent}'s working copy, with {holds}")
            }
            Self::WorkingCopy { local_root, agent, holds } => {
                write!(f, "{agent}'s working copy at {}, with {holds}", local_root.display())
            }
            Self::Run { name, holds } => write!(f, "the run `{name}`, with {holds}"),
        }
    }
}

/// Closes an FS for good. From here on it answers only `resolve_fs` and the three requests of a removal.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct BeginRemove {
    pub fs: FsId,
    /// Go on even if work would be lost.
    #[serde(default)]
    pub force: bool,
}

impl Request for BeginRemove {
    type Reply = RemovalPlan;
}

/// Deletes the records, the store and the rows of an FS whose removal has begun. The plain files stay.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct EndRemove(pub FsId);

impl Request for EndRemove {
    type Reply = ();
}

/// Points a project at another directory, and renames its directory to that unless this has been done.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct MoveProject {
    pub fs: FsId,
    /// This is absolute, with no symlink in it.
    pub to: PathBuf,
    /// Take a directory that does not look like the project.
    #[serde(default)]
    pub force: bool,
}

impl Request for MoveProject {
    type Reply = MovedProject;
}

/// Where a project was, and where it is now.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct MovedProject {
    pub name: String,
    pub from: PathBuf,
    pub to: PathBuf,
    /// This request renamed the directory.
    pub renamed: bool,
}
