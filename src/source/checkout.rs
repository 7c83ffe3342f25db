//! The half of a backing source that shows the head as plain files, which people may edit.

use std::time::Duration;

use parking_lot::Mutex;

use super::{LeftOut, OutsideEdits, Progress, ScanOptions};
use crate::base::hash::Hash;
use crate::base::ids::CommitId;
use crate::base::time::Millis;
use crate::staging::{StagedChange, Staging};
use crate::store::diff::NodeChange;
use crate::store::object::ObjectRef;
use crate::store::reader::Store;
use crate::store::{Change, Entry, Kind};
use crate::{RepoPath, Result};

pub(crate) trait Checkout: Send + Sync {
    /// Refuses a path that this source in particular cannot hold.
    fn check_path(&self, _path: &RepoPath) -> Result<()> {
        Ok(())
    }
    /// Says whether a local program would find anything at this path, tracked or not.
    fn is_on_disk(&self, _path: &RepoPath) -> Result<bool> {
        Ok(false)
    }

    /// Lists the paths of `changes` that hold neither their old nor their new content.
    fn drifted(&self, changes: &[Change]) -> Result<Vec<RepoPath>>;
    /// Makes each path hold its new content, durably. It is safe to repeat.
    fn materialize(&self, changes: &[NodeChange], writing: &Writing<'_>) -> Result<()>;
    /// Drops what was kept for another attempt, once a commit is on record as written.
    fn end_attempts(&self) -> Result<()> {
        Ok(())
    }

    /// Gives a link that reads one plain file, if the source has such links and the file is known to have this content.
    fn presign(&self, _path: &RepoPath, _content: Hash, _life: Duration) -> Result<Option<Link>> {
        Ok(None)
    }

    /// Compares all the plain files with a tree.
    fn scan(&self, store: &Store, tree: Option<ObjectRef>, options: &ScanOptions) -> Result<Scan>;
    /// Copies what a scan found into a snapshot.
    fn stage(&self, found: Vec<Difference>, staging: &Staging, progress: Progress<'_>) -> Result<Vec<StagedChange>>;
}

pub(crate) struct Link {
    pub url: String,
    pub e_tag: String,
}

/// What it takes to write plain files.
pub(crate) struct Writing<'a> {
    pub store: &'a Store,
    pub progress: Progress<'a>,
    /// This turns false once another writer may have taken over.
    pub is_current: &'a (dyn Fn() -> bool + Sync),
    pub purpose: Purpose,
    /// This is filled as the write goes, so that it is true after a failure too.
    pub outside: &'a Mutex<OutsideEdits>,
}

#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    /// A path is changed only while it holds what the change replaces. A retry may find an earlier attempt's traces.
    Commit { commit: CommitId, is_retry: bool },
    /// Whatever is in the way is moved aside. The discard began at this time.
    Discard(Millis),
}

impl Purpose {
    /// Gives the directory among the records that keeps the displaced files.
    pub(super) fn displaced_dir(self) -> String {
        match self {
            Self::Commit { commit, .. } => format!("displaced/{commit}"),
            Self::Discard(began) => format!("displaced/{began}"),
        }
    }
}

/// What lies at a path of the source. A file is not hashed until its bytes are wanted.
#[derive(Clone, Debug)]
pub(crate) enum Found {
    Dir,
    File { size: u64, executable: bool, hash: Option<Hash> },
    Symlink(bstr::BString),
}

impl Found {
    pub(crate) fn kind(&self) -> Kind {
        match self {
            Self::Dir => Kind::Dir,
            Self::File { .. } => Kind::File,
            Self::Symlink(_) => Kind::Symlink,
        }
    }
}

impl From<&Entry> for Found {
    fn from(entry: &Entry) -> Self {
        match *entry {
            Entry::Dir => Self::Dir,
            Entry::File { hash, size, executable } => Self::File { size, executable, hash: Some(hash) },
            Entry::Symlink { ref target } => Self::Symlink(target.clone()),
        }
    }
}

/// A path at which the plain files are not what a commit says.
#[derive(Clone, Debug)]
pub(crate) struct Difference {
    pub path: RepoPath,
    pub expected: Option<Entry>,
    pub found: Option<Found>,
    /// Identifies the state that it was found in, for the stat cache.
    pub state: Option<u128>,
}

#[derive(Default)]
pub(crate) struct Scan {
    pub differences: Vec<Difference>,
    pub left_out: Vec<LeftOut>,
}
