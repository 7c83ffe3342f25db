//! Reading what version 1 of the store wrote. Its objects are not compressed, and its trees say where each one lies.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::files::{ObjectFile, ObjectFiles};
use super::object::ObjectRef;
use super::tree::{Child, StoredNode, Tree};
use crate::Result;
use crate::base::checksums;
use crate::base::hash::Hash;
use crate::base::ids::CommitId;

/// Its files lie in these directories.
pub(crate) const DIRS: [&str; 2] = ["packs", "objects"];
const HEADER_BYTES: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Placement {
    Data { commit: CommitId, offset: u64 },
    Trees { commit: CommitId, offset: u64 },
    Alone,
}

impl Placement {
    /// Reads `len` bytes from `offset` of the object that lies here, or fewer at its end.
    pub(super) fn read(self, files: &dyn ObjectFiles, object: &ObjectRef, offset: u64, len: u64) -> Result<Vec<u8>> {
        let (file, start) = match self {
            Self::Data { commit, offset } => (ObjectFile::Data(commit), offset),
            Self::Trees { commit, offset } => (ObjectFile::Trees(commit), offset),
            Self::Alone => (ObjectFile::Alone(object.hash), HEADER_BYTES),
        };
        let fetch = |at, len| files.read_range(file, start + at, len);
        checksums::read(fetch, object.size, offset, len)?.ok_or_else(|| file.damaged())
    }
}

/// A child is its name, its node, and the height of its last change.
type StoredChild = (String, StoredNode<(Hash, u64, Placement)>, u64);

pub(super) fn decode_tree(bytes: &[u8]) -> Option<Tree> {
    let children: Vec<StoredChild> = postcard::from_bytes(bytes).ok()?;
    let placed = |(hash, size, place)| ObjectRef { hash, size, place: Some(place) };
    Some(Tree(children.into_iter().map(|(name, node, _)| Child { name, node: node.load(placed) }).collect()))
}
