//! Listing and comparing the trees of commits. The replies leave out what the caller may not read.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Paged, array_struct};
use crate::RepoPath;
use crate::base::ids::{CommitId, FsId};
use crate::store::{Change, Entry};

/// Lists the first of `dirs`. It then goes on through the others, and breadth first beneath them all, for about `more`
/// entries. A directory that is absent, or that the caller may not read, is listed as empty.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListDirs {
    pub fs: FsId,
    pub commit: CommitId,
    pub dirs: Vec<RepoPath>,
    pub more: u64,
    /// Refuse, unless all that could be beneath `dirs` may be read.
    #[serde(default)]
    pub whole: bool,
    /// Leave out the large directories, if the caller may read everything. If the first is one, nothing is listed.
    #[serde(default)]
    pub only_small: bool,
    /// The first directory's listing starts after this name.
    #[serde(default)]
    pub after: Option<String>,
}

impl Paged for ListDirs {
    type Item = DirListing;

    fn skip(&mut self, listed: &[Self::Item]) {
        self.after = listed.first().and_then(|first| first.entries.last()).map(|(name, _)| name.clone());
        self.more = 0;
    }

    fn join(all: &mut Vec<Self::Item>, listed: Vec<Self::Item>) {
        match all.first_mut() {
            Some(first) => first.entries.extend(listed.into_iter().flat_map(|rest| rest.entries)),
            None => *all = listed,
        }
    }
}

array_struct! {
    /// One directory and its entries.
    pub struct DirListing {
        pub path: RepoPath,
        pub entries: Listing,
    }
}

/// The name and the entry of each child of a directory, in the order of the names.
pub type Listing = Vec<(String, Entry)>;

impl ListDirs {
    pub fn one(fs: FsId, commit: CommitId, dir: RepoPath) -> Self {
        Self { fs, commit, dirs: vec![dir], more: 0, whole: false, only_small: false, after: None }
    }
}

/// Says what each path holds in a commit.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Lookup {
    pub fs: FsId,
    pub commit: Option<CommitId>,
    pub paths: Vec<RepoPath>,
}

impl Paged for Lookup {
    type Item = Option<Entry>;

    fn skip(&mut self, entries: &[Self::Item]) {
        self.paths.drain(..entries.len().min(self.paths.len()));
    }
}

/// Lists the changes between two commits, at and beneath a path, in tree order. `None` is the empty state.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Diff {
    pub fs: FsId,
    pub from: Option<CommitId>,
    pub to: Option<CommitId>,
    pub within: RepoPath,
    /// The changes start after this path.
    #[serde(default)]
    pub after: Option<RepoPath>,
}

impl Paged for Diff {
    type Item = Change;

    fn skip(&mut self, changes: &[Change]) {
        self.after = changes.last().map(|last| last.path.clone());
    }
}

impl Diff {
    pub fn new(fs: FsId, from: Option<CommitId>, to: Option<CommitId>, within: RepoPath) -> Self {
        Self { fs, from, to, within, after: None }
    }
}
