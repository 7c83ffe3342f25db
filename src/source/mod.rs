//! Backing sources: where an FS's plain files, records and objects lie. Only the authority touches one.

pub mod directory;
mod outside_edits;
mod recheck;
mod s3;
mod scan;
pub(crate) mod stat_cache;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::hash::Hash;
use crate::base::ids::CommitId;
use crate::base::scratch::Freed;
use crate::base::text::printable;
use crate::base::time::Millis;
use crate::config::{Config, Provider};
use crate::staging::{StagedChange, Staging};
use crate::store::diff::NodeChange;
use crate::store::object::{ObjectFile, ObjectFiles, ObjectRef};
use crate::store::reader::Store;
use crate::store::{Change, Entry};
use crate::{Code, Error, RepoPath, Result};

pub use self::outside_edits::{Displaced, OutsideEdits};
pub use self::recheck::{Expected, recheck};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "provider", rename_all = "snake_case")]
pub enum Location {
    Fs {
        root: PathBuf,
        /// Set for a directory that was taken over: it gains no file, and its records lie here.
        records: Option<PathBuf>,
    },
    /// The keys stay in the profile, so that no record holds them.
    S3 { profile: String, bucket: String, prefix: String },
}

impl Location {
    pub fn open(&self, config: &Config) -> Result<Arc<dyn Source>> {
        match self {
            Self::Fs { root, records } => Ok(Arc::new(directory::Directory::new(root.clone(), records.clone()))),
            Self::S3 { profile, bucket, prefix } => {
                match config.profiles.get(profile).map(|profile| &profile.provider) {
                    Some(Provider::S3(options)) => Ok(Arc::new(s3::S3::open(options, bucket, prefix)?)),
                    _ => Err(Error::new(
                        Code::InvalidConfig,
                        format!("the S3 source profile `{profile}` is no longer configured"),
                    )),
                }
            }
        }
    }

    /// Where the plain files are: a directory, or an `s3://` URL.
    pub fn root(&self) -> PathBuf {
        match self {
            Self::Fs { root, .. } => root.clone(),
            Self::S3 { bucket, prefix, .. } => format!("s3://{bucket}/{prefix}").into(),
        }
    }

    pub fn is_taken_over(&self) -> bool {
        matches!(self, Self::Fs { records: Some(_), .. })
    }
}

const RECORDS: &str = ".section/agentfs";

#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    Synced,
    /// After power loss it is the old record or the new, never part of one.
    Whole,
    /// For copies that the control store can rebuild.
    Lazy,
}

/// Keeps other writers out until it is dropped, or its process dies.
pub trait Fence: Send + Sync {
    fn is_held(&self) -> bool;
}

/// What it takes to write plain files.
pub struct Writing<'a> {
    pub store: &'a Store,
    pub progress: Progress<'a>,
    /// False once another writer may have taken over.
    pub is_current: &'a (dyn Fn() -> bool + Sync),
    pub purpose: Purpose,
    /// This is filled as the write goes, so that it is true after a failure too.
    pub outside: &'a Mutex<OutsideEdits>,
}

#[derive(Clone, Copy)]
pub enum Purpose {
    /// A path is changed only while it holds what the change replaces. A retry may find an earlier attempt's traces.
    Commit { commit: CommitId, is_retry: bool },
    /// Whatever is in the way is moved aside. The discard began at this time.
    Discard(Millis),
}

impl Purpose {
    /// Where, among the records, it keeps what it displaces.
    fn displaced_dir(self) -> String {
        match self {
            Self::Commit { commit, .. } => format!("displaced/{commit}"),
            Self::Discard(began) => format!("displaced/{began}"),
        }
    }
}

/// Told how many files are done, and of how many.
pub type Progress<'a> = &'a (dyn Fn(usize, usize) + Sync);
pub const NO_PROGRESS: Progress<'static> = &|_, _| {};

/// What lies at a path of the source. A file is not hashed until its bytes are wanted.
#[derive(Clone, Debug)]
pub enum Found {
    Dir,
    File { size: u64, executable: bool, hash: Option<Hash> },
    Symlink(bstr::BString),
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
pub struct Difference {
    pub path: RepoPath,
    pub expected: Option<Entry>,
    pub found: Option<Found>,
    /// Identifies the state that it was found in, for the stat cache.
    pub state: Option<u128>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum Exclusion {
    #[strum(to_string = "ignored")]
    Ignored,
    #[strum(to_string = "stays local")]
    Local,
    #[strum(to_string = "name cannot be committed")]
    BadName,
    #[strum(to_string = "a repository's hook or setting")]
    Repository,
    #[strum(to_string = "cannot be read")]
    Unreadable,
    #[strum(to_string = "changed during the scan")]
    Changing,
    /// A key in a bucket, such as one with `//` in it.
    #[strum(to_string = "is not a path")]
    NotAPath,
}

/// Something that a scan did not take. A directory stands for all that it holds.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct LeftOut {
    pub path: String,
    pub reason: Exclusion,
}

impl LeftOut {
    pub fn new(path: &[u8], is_dir: bool, reason: Exclusion) -> Self {
        Self { path: printable(path) + if is_dir { "/" } else { "" }, reason }
    }

    pub fn repo_path(&self) -> Option<RepoPath> {
        self.path.trim_end_matches('/').parse().ok()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ScanOptions {
    pub no_ignore: bool,
    /// Paths to take whatever the ignore rules say, in tree order.
    pub include: Vec<RepoPath>,
    /// Paths to leave out unless a rule takes them, in tree order.
    pub exclude: Vec<RepoPath>,
    /// Paths to leave out whatever the ignore rules say, in tree order. `include` still takes them.
    pub withhold: Vec<RepoPath>,
    /// Hash every file, whatever the stat cache or its labels say, and write nothing.
    pub distrust: bool,
}

#[derive(Default)]
pub struct Scan {
    pub differences: Vec<Difference>,
    pub left_out: Vec<LeftOut>,
}

/// Record keys are relative to `.section/agentfs/`.
pub trait Source: ObjectFiles {
    /// Claims the place for a new FS, or refuses if it is in use. Gives what its creator should be warned of.
    fn initialize(&self) -> Result<Vec<String>>;
    /// Undoes `initialize` and whatever a creation wrote after it.
    fn destroy(&self) -> Result<()>;
    /// `None` if another writer kept it for longer than `patience`. A source with no lock of its own takes `lease`.
    fn fence(
        &self,
        patience: Duration,
        lease: &dyn Fn() -> Result<Option<Box<dyn Fence>>>,
    ) -> Result<Option<Box<dyn Fence>>>;
    /// If not, a writer that lost the fence while paused may still write when it goes on.
    fn keeps_paused_writers_out(&self) -> bool;
    /// Refuses a path that this source in particular cannot hold.
    fn check_path(&self, _path: &RepoPath) -> Result<()> {
        Ok(())
    }

    /// Whether a local program would find anything at this path, tracked or not.
    fn is_on_disk(&self, _path: &RepoPath) -> Result<bool> {
        Ok(false)
    }

    fn read_record(&self, key: &str) -> Result<Option<Vec<u8>>>;
    /// Changes whenever the record does.
    fn record_stamp(&self, key: &str) -> Result<Option<String>>;
    fn record_size(&self, key: &str) -> Result<Option<u64>>;
    fn write_record(&self, key: &str, bytes: &[u8], durability: Durability) -> Result<()>;
    /// Writes only if the key is absent, and says whether it did.
    fn create_record(&self, key: &str, bytes: &[u8]) -> Result<bool>;
    /// Replaces a record, whole, unless a later writer already has.
    fn advance_record(&self, key: &str, bytes: &[u8], _is_behind: &dyn Fn(&[u8]) -> bool) -> Result<()> {
        self.write_record(key, bytes, Durability::Whole)
    }
    fn delete_record(&self, key: &str) -> Result<()>;
    /// The keys directly under `dir`.
    fn list_records(&self, dir: &str) -> Result<Vec<String>>;

    /// Removes records that were never finished. The caller holds the fence.
    fn sweep(&self) -> Result<Freed> {
        Ok(Freed::default())
    }
    /// Makes the next reads come from the source itself.
    fn forget_cached(&self) {}
    /// Makes objects, and records that were written lazily, survive power loss.
    fn sync_records(&self, _keys: &[String]) -> Result<()> {
        Ok(())
    }
    /// Stores staged files, replacing any of the same name. They are durable after `sync_records`.
    fn put_objects(&self, files: &[(ObjectFile, PathBuf)]) -> Result<()>;

    /// A URL that reads one file of the store and nothing else, if the source has such a thing.
    fn presign(&self, _file: ObjectFile, _life: Duration) -> Result<Option<String>> {
        Ok(None)
    }

    /// The paths of `changes` that hold neither their old nor their new content.
    fn drifted(&self, changes: &[Change]) -> Result<Vec<RepoPath>>;
    /// Makes each path hold its new content, durably. Safe to repeat.
    fn materialize(&self, changes: &[NodeChange], writing: &Writing<'_>) -> Result<()>;
    /// Drops what was kept for another attempt, once a commit is on record as written.
    fn end_attempts(&self) -> Result<()> {
        Ok(())
    }
    /// Compares all the plain files with a tree.
    fn scan(&self, store: &Store, tree: Option<ObjectRef>, options: &ScanOptions) -> Result<Scan>;
    /// Copies what a scan found into a snapshot.
    fn stage(&self, found: Vec<Difference>, staging: &Staging, progress: Progress<'_>) -> Result<Vec<StagedChange>>;
}
