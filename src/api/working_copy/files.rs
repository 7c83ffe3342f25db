//! Reading, changing and searching files with no mount.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::RepoPath;
use crate::api::Request;
use crate::base::file_bytes::FileBytes;
use crate::staging::Origin;
use crate::store::Kind;

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ReadFile(pub RepoPath);

impl Request for ReadFile {
    type Reply = FileBytes;
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ReadCommitted {
    pub at: Origin,
    pub size: u64,
}

impl Request for ReadCommitted {
    type Reply = FileBytes;
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct WriteFile {
    pub path: RepoPath,
    pub content: String,
}

impl Request for WriteFile {
    type Reply = ();
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct EditFile {
    pub path: RepoPath,
    pub old: String,
    pub new: String,
    /// Otherwise `old` must occur just once.
    pub everywhere: bool,
}

impl Request for EditFile {
    /// How many places changed.
    type Reply = usize;
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct MoveFile {
    pub from: RepoPath,
    pub to: RepoPath,
}

impl Request for MoveFile {
    type Reply = ();
}

/// A file, a symlink or an empty directory.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct DeleteFile(pub RepoPath);

impl Request for DeleteFile {
    type Reply = ();
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Listed {
    pub path: RepoPath,
    pub kind: Kind,
    pub size: u64,
}

/// The first results, and whether there are more.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct FirstResults<T> {
    pub items: Vec<T>,
    pub more: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListFiles {
    pub path: RepoPath,
    pub recursive: bool,
    pub limit: usize,
}

impl Request for ListFiles {
    type Reply = FirstResults<Listed>;
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Search {
    pub pattern: String,
    pub path: RepoPath,
    pub glob: Option<String>,
    pub ignore_case: bool,
    pub limit: usize,
}

impl Request for Search {
    type Reply = SearchResults;
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SearchResults {
    pub matches: FirstResults<Match>,
    /// These files were too large to search.
    pub too_large: Vec<RepoPath>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Match {
    pub path: RepoPath,
    pub line: usize,
    /// The part of a long line where the match begins.
    pub text: String,
}
