//! The files of the store, and how a backing source reads them.

use crate::base::hash::Hash;
use crate::base::ids::{CommitId, IndexId, PackId};
use crate::{Code, Error, Result};

pub(crate) const PACKS: &str = "store";
pub(crate) const INDEXES: &str = "index";

/// A pack or an index file never changes, and its name is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ObjectFile {
    Pack(PackId),
    Index(IndexId),
    /// This and the next two are files of version 1.
    Data(CommitId),
    Trees(CommitId),
    Alone(Hash),
}

impl ObjectFile {
    /// Gives its name beside the FS's records.
    pub fn key(&self) -> String {
        match self {
            Self::Pack(id) => format!("{PACKS}/{id}"),
            Self::Index(id) => format!("{INDEXES}/{id}"),
            Self::Data(commit) => format!("packs/{commit}.data"),
            Self::Trees(commit) => format!("packs/{commit}.trees"),
            Self::Alone(hash) => format!("objects/sha256-{}", hex::encode(hash.0)),
        }
    }

    pub fn missing(&self) -> Error {
        Error::new(Code::MissingCommitSnapshot, format!("{} is missing from the backing source", self.key()))
    }

    pub fn damaged(&self) -> Error {
        Error::malformed(format!("{} is damaged", self.key())).next("restore that file from a backup")
    }
}

/// Keys are relative to `.section/agentfs/`.
pub trait ObjectFiles: Send + Sync {
    /// A missing file is `missing_commit_snapshot`; a short one is damaged.
    fn read_range(&self, file: ObjectFile, offset: u64, len: usize) -> Result<Vec<u8>>;
    fn record_size(&self, key: &str) -> Result<Option<u64>>;
    /// Lists the keys directly under `dir`.
    fn list_records(&self, dir: &str) -> Result<Vec<String>>;
}

/// Lists the ids that name the files in `dir`. Any other file there is not the store's.
pub(crate) fn list_ids<Id: std::str::FromStr>(files: &dyn ObjectFiles, dir: &str) -> Result<Vec<Id>> {
    Ok(files.list_records(dir)?.iter().filter_map(|key| key.rsplit_once('/')?.1.parse().ok()).collect())
}

/// Says whether the store is at fault, as against the way to it.
pub(crate) fn is_damage(error: &Error) -> bool {
    matches!(error.code(), Code::MalformedSharedMetadata | Code::MissingCommitSnapshot)
}

/// Turns damage into `None`.
pub(crate) fn unless_damaged<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if is_damage(&error) => Ok(None),
        other => other.map(Some),
    }
}
