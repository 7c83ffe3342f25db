//! Backing sources: where an FS's plain files, records and objects lie. Only the authority touches one.

pub mod directory;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::staging::{StagedChange, Staging};
use crate::store::diff::NodeChange;
use crate::store::object::{ObjectFile, ObjectFiles, ObjectRef};
use crate::store::reader::Store;
use crate::store::{Change, Entry};
use crate::{RepoPath, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "provider", rename_all = "snake_case")]
pub enum Location {
    Fs {
        root: PathBuf,
        /// Set for a directory that was taken over: it gains no file, and its records lie here.
        records: Option<PathBuf>,
    },
}

impl Location {
    pub fn open(&self) -> Arc<dyn Source> {
        let Self::Fs { root, records } = self;
        Arc::new(directory::Directory::new(root.clone(), records.clone()))
    }

    /// The directory that holds the plain files.
    pub fn root(&self) -> &Path {
        let Self::Fs { root, .. } = self;
        root
    }

    pub fn is_taken_over(&self) -> bool {
        matches!(self, Self::Fs { records: Some(_), .. })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    Synced,
    /// After power loss it is the old record or the new, never part of one.
    Whole,
    /// For copies that the control store can rebuild.
    Lazy,
}

/// Keeps other writers out until it is dropped, or its process dies.
pub type Fence = Box<dyn Send>;

/// Told how many files are done, and of how many.
pub type Progress<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// What lies at a path of the source. A file is not hashed until its bytes are wanted.
#[derive(Clone, Debug)]
pub enum Found {
    Dir,
    File { size: u64, executable: bool, stat_key: Option<u128> },
    Symlink(bstr::BString),
}

/// A path at which the plain files are not what a commit says.
#[derive(Clone, Debug)]
pub struct Difference {
    pub path: RepoPath,
    pub expected: Option<Entry>,
    pub found: Option<Found>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum Exclusion {
    #[strum(to_string = "ignored")]
    Ignored,
    #[strum(to_string = "stays local")]
    Local,
    #[strum(to_string = "name cannot be committed")]
    BadName,
}

/// Something that a scan did not take. A directory stands for all that it holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LeftOut {
    pub path: String,
    pub reason: Exclusion,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ScanOptions {
    pub no_ignore: bool,
    /// Paths to take whatever the ignore rules say, in tree order.
    pub include: Vec<RepoPath>,
}

#[derive(Default)]
pub struct Scan {
    pub differences: Vec<Difference>,
    pub left_out: Vec<LeftOut>,
}

/// Bytes that were in the way of a write and belong to no commit.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Displaced {
    pub path: RepoPath,
    pub kept_at: String,
}

/// Record keys are relative to `.section/agentfs/`.
pub trait Source: ObjectFiles {
    /// Claims the place for a new FS, or refuses if it is in use.
    fn initialize(&self) -> Result<()>;
    /// Undoes `initialize` and whatever a creation wrote after it.
    fn destroy(&self) -> Result<()>;
    /// `None` if another writer kept it for longer than `patience`.
    fn fence(&self, patience: Duration) -> Result<Option<Fence>>;

    fn read_record(&self, key: &str) -> Result<Option<Vec<u8>>>;
    /// Changes whenever the record does.
    fn record_stamp(&self, key: &str) -> Result<Option<String>>;
    fn write_record(&self, key: &str, bytes: &[u8], durability: Durability) -> Result<()>;
    /// Writes only if the key is absent, and says whether it did.
    fn create_record(&self, key: &str, bytes: &[u8]) -> Result<bool>;
    fn delete_record(&self, key: &str) -> Result<()>;
    /// The keys directly under `dir`.
    fn list_records(&self, dir: &str) -> Result<Vec<String>>;

    /// Durably stores staged files, replacing any of the same name.
    fn put_objects(&self, files: &[(ObjectFile, PathBuf)]) -> Result<()>;

    /// The paths of `changes` that hold neither their old nor their new content.
    fn drifted(&self, changes: &[Change]) -> Result<Vec<RepoPath>>;
    /// Makes each path hold its new content, durably. Safe to repeat.
    fn materialize(&self, store: &Store, changes: &[NodeChange], progress: Progress<'_>) -> Result<Vec<Displaced>>;
    /// Compares all the plain files with a tree.
    fn scan(&self, store: &Store, tree: Option<ObjectRef>, options: &ScanOptions) -> Result<Scan>;
    /// Copies what a scan found into a snapshot.
    fn stage(&self, found: Vec<Difference>, staging: &Staging, progress: Progress<'_>) -> Result<Vec<StagedChange>>;
}
