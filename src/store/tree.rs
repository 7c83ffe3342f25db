//! The stored form of a directory.

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::Entry;
use super::object::ObjectRef;
use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Node {
    /// `None` is an empty directory.
    Dir(Option<ObjectRef>),
    File {
        content: ObjectRef,
        executable: bool,
    },
    Symlink(BString),
}

impl Node {
    pub fn entry(&self) -> Entry {
        match self {
            Self::Dir(_) => Entry::Dir,
            Self::File { content, executable } => {
                Entry::File { hash: content.hash, size: content.size, executable: *executable }
            }
            Self::Symlink(target) => Entry::Symlink { target: target.clone() },
        }
    }

    pub(crate) fn subtree(&self) -> Option<ObjectRef> {
        if let Self::Dir(tree) = self { *tree } else { None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Child {
    pub name: String,
    pub node: Node,
    /// The height of the last commit that changed this path or anything beneath it. `log PATH` follows these.
    pub changed_at: u64,
}

/// Children in byte order of their names.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Tree(pub Vec<Child>);

impl Tree {
    pub fn get(&self, name: &str) -> Option<&Child> {
        self.0.binary_search_by(|child| child.name.as_str().cmp(name)).ok().map(|index| &self.0[index])
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        postcard::to_stdvec(self).map_err(|cause| Error::malformed(format!("a tree cannot be encoded: {cause}")))
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let tree: Self = postcard::from_bytes(bytes).ok()?;
        let is_segment = |name: &str| !matches!(name, "" | "." | "..") && !name.contains(['/', '\0']);
        let valid = tree.0.is_sorted_by(|a, b| a.name < b.name) && tree.0.iter().all(|child| is_segment(&child.name));
        valid.then_some(tree)
    }
}
