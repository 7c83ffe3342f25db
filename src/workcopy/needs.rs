//! What the table cannot get for itself while it is locked, and what its caller has fetched for it.

use std::collections::HashMap;
use std::sync::Arc;

use super::error::FsResult;
use super::host_files::NewHostFile;
use super::node::Ino;
use super::upstream::CommittedFile;
use crate::api::Listing;
use crate::api::Usage;
use crate::base::hash::Hash;
use crate::staging::Origin;
use crate::store::merge::Merged;
use crate::store::{Change, Entry};
use crate::{RepoPath, Result};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Need {
    /// With `whole`, the listing is refused unless all that could be beneath the directory may be read.
    Listing {
        dir: Origin,
        whole: bool,
    },
    /// The removal of a committed directory, and of all that it holds.
    Removals(Origin),
    Entry(Origin),
    /// What a directory has under these names. Unless it is large, its listing is fetched in place of this.
    Entries {
        dir: Origin,
        names: Arc<Vec<String>>,
    },
    /// The first `len` bytes of a committed file, in memory.
    Bytes {
        file: CommittedFile,
        len: u64,
    },
    /// The first `len` bytes of a committed file, in a new host file.
    CopyUp {
        file: CommittedFile,
        len: u64,
        durable: bool,
    },
    /// Which of these new names are ignored by rule files that the agent cannot read. Each says if it is a directory.
    HiddenRules {
        dir: Origin,
        names: Arc<Vec<(String, bool)>>,
    },
    /// The room's leave for one use of a path.
    Permission {
        path: RepoPath,
        usage: Usage,
    },
    Merge(Box<FileMerge>),
    /// The operation has held the lock for long enough, and goes on where it stopped.
    Yield,
    /// Another caller has paused changes for a moment.
    Resumption,
}

impl Need {
    /// Asks for a directory's listing in place of single names, if `is_better` says so of the directory.
    pub(super) fn or_listing(self, is_better: impl FnOnce(&Origin) -> bool) -> Self {
        if let Self::Entries { dir, .. } = &self
            && is_better(dir)
        {
            return Self::Listing { dir: dir.clone(), whole: false };
        }
        self
    }
}

/// A file that has changed here, and in the commit that the base is moving to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FileMerge {
    pub path: RepoPath,
    pub ours: Ino,
    /// With these, an answer stops counting when our side changes.
    pub revision: u32,
    pub executable: bool,
    pub ancestor: Option<(Origin, Entry)>,
    pub theirs: Option<(Origin, Entry)>,
}

pub(super) enum Answer {
    Listing(Listing),
    Removals(Vec<Change>),
    Entry(Option<Entry>),
    Entries(Vec<Option<Entry>>),
    Bytes(Vec<u8>),
    CopyUp(NewHostFile),
    HiddenRules(Vec<bool>),
    Permitted,
    Merge(MergedFile),
}

pub(super) struct MergedFile {
    /// This is `None` if our side lies over committed bytes that may no longer be read.
    pub our_hash: Option<Hash>,
    pub merged: Merged,
    /// The bytes of a text merge have been moved to this inode.
    pub text: Option<Ino>,
}

/// What has been fetched for one operation. A failure is kept too, since some operations can do without.
#[derive(Default)]
pub(super) struct Fetched {
    answers: HashMap<Need, Result<Arc<Answer>>>,
    /// The answers were fetched under this version of the agent's read scope.
    scope_version: u64,
    /// How many entries of each long listing have been added to its directory.
    pub entries_added: HashMap<(Ino, Need), usize>,
    /// The operation has paused everyone else's changes.
    pub has_paused: bool,
}

impl Fetched {
    pub(super) fn get(&self, need: Need) -> FsResult<Arc<Answer>> {
        match self.answers.get(&need) {
            Some(answer) => Ok(answer.clone()?),
            None => Err(need.into()),
        }
    }

    pub(super) fn has(&self, need: &Need) -> bool {
        self.answers.contains_key(need)
    }

    pub(super) fn insert(&mut self, need: Need, answer: Result<Answer>) {
        self.answers.insert(need, answer.map(Arc::new));
    }

    /// A listing from before a change of rights could show too much, or too little, for good.
    pub(crate) fn drop_unless_for_scope(&mut self, scope_version: u64) {
        if self.scope_version != scope_version {
            self.answers.retain(|need, _| matches!(need, Need::Permission { .. }));
            self.entries_added.clear();
            self.scope_version = scope_version;
        }
    }
}
