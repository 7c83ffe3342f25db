//! What an object is, which says nothing of where it lies.

use bytes::Bytes;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::version1::Placement;
use crate::base::hash::Hash;
use crate::{Code, Error, Result};

/// A file's content, or a directory.
#[derive(Clone, Copy, Debug, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ObjectRef {
    pub hash: Hash,
    /// For a directory, this is the length of its encoded entries.
    pub size: u64,
    /// Only what version 1 of the store wrote has this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub place: Option<Placement>,
}

impl ObjectRef {
    pub fn new(hash: Hash, size: u64) -> Self {
        Self { hash, size, place: None }
    }
}

impl PartialEq for ObjectRef {
    fn eq(&self, other: &Self) -> bool {
        (self.hash, self.size) == (other.hash, other.size)
    }
}

/// Finds the bytes that are stored under a key.
pub(crate) trait Objects {
    fn get(&self, key: Hash) -> Result<Bytes>;
}

/// The key is left out, since a directory's hash tells of files that the reader may not see.
pub(crate) fn lost() -> Error {
    Error::new(Code::MissingCommitSnapshot, "store/ has lost an object")
}

pub(crate) fn malformed() -> Error {
    Error::malformed("store/ holds an object that is not what its name says").next("restore the store from a backup")
}
