//! Backing sources: where an FS's plain files, records and objects lie. Only the authority touches one.

mod checkout;
pub(crate) mod directory;
mod outside_edits;
mod recheck;
mod removal;
mod s3;
mod scan;
pub(crate) mod stat_cache;
mod storage;

use std::path::PathBuf;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::text::printable;
use crate::config::{Config, Provider, S3Options};
use crate::{Code, Error, RepoPath, Result};

pub(crate) use self::checkout::{Checkout, Difference, Found, Link, Purpose, Scan, Writing};
pub use self::outside_edits::{Displaced, OutsideEdits};
pub(crate) use self::recheck::{Expected, recheck};
pub(crate) use self::removal::DISPLACED;
pub(crate) use self::storage::{Durability, Fence, Storage};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "provider", rename_all = "snake_case")]
pub enum Location {
    Fs {
        root: PathBuf,
        /// This is set for a directory that was taken over: it gains no file, and its records lie here.
        records: Option<PathBuf>,
    },
    /// The keys stay in the profile, so that no record holds them.
    S3 { profile: String, bucket: String, prefix: String },
}

impl Location {
    pub(crate) fn open(&self, config: &Config) -> Result<Source> {
        match self {
            Self::Fs { root, records } => Ok(Source::new(directory::Directory::new(root.clone(), records.clone()))),
            Self::S3 { profile, bucket, prefix } => {
                Ok(Source::new(s3::S3::open(s3_options(config, profile)?, bucket, prefix)?))
            }
        }
    }

    /// Says where the plain files are: a directory, or an `s3://` URL.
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

fn s3_options<'a>(config: &'a Config, profile: &str) -> Result<&'a S3Options> {
    match config.profiles.get(profile).map(|it| &it.provider) {
        Some(Provider::S3(options)) => Ok(options),
        _ => Err(Error::new(Code::InvalidConfig, format!("the S3 source profile `{profile}` is no longer configured"))),
    }
}

/// An open backing source.
#[derive(Clone)]
pub(crate) struct Source {
    pub storage: Arc<dyn Storage>,
    pub checkout: Arc<dyn Checkout>,
}

impl Source {
    pub(crate) fn new(both: impl Storage + Checkout + 'static) -> Self {
        let both = Arc::new(both);
        Self { storage: both.clone(), checkout: both }
    }
}

const RECORDS: &str = ".section/agentfs";

/// Reports progress as the number of files done, and their total.
pub type Progress<'a> = &'a (dyn Fn(usize, usize) + Sync);
pub const NO_PROGRESS: Progress<'static> = &|_, _| {};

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
    #[strum(to_string = "its content was purged")]
    Purged,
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

    pub(crate) fn repo_path(&self) -> Option<RepoPath> {
        self.path.trim_end_matches('/').parse().ok()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ScanOptions {
    pub no_ignore: bool,
    /// These paths are taken whatever the ignore rules say. They are in tree order, as are those below.
    pub include: Vec<RepoPath>,
    /// These paths are left out unless a rule takes them.
    pub exclude: Vec<RepoPath>,
    /// These paths are left out whatever the ignore rules say. `include` still takes them.
    pub withhold: Vec<RepoPath>,
    /// Hash every file, whatever the stat cache or its labels say, and write nothing.
    pub distrust: bool,
}
