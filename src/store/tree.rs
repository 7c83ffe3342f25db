//! The stored form of a directory. A tree's hash covers names, kinds, modes and content, and nothing else.

use std::sync::Arc;

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::object::ObjectRef;
use super::{Entry, version1};
use crate::base::hash::Hash;
use crate::{Error, Result};

/// A tree of version 1 starts with its number of children, which is never zero.
const VERSION: [u8; 2] = [0, 2];

#[derive(Clone, Debug, PartialEq, Eq)]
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

    pub(crate) fn content(&self) -> Option<ObjectRef> {
        if let Self::File { content, .. } = self { Some(*content) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Child {
    pub name: String,
    pub node: Node,
}

/// Children in byte order of their names.
#[derive(Debug, Default, PartialEq)]
pub struct Tree(pub Vec<Child>);

impl Tree {
    pub fn get(&self, name: &str) -> Option<&Child> {
        self.0.binary_search_by(|child| child.name.as_str().cmp(name)).ok().map(|index| &self.0[index])
    }

    pub(super) fn is_in_order(&self) -> bool {
        self.0.is_sorted_by(|a, b| a.name < b.name)
    }
}

/// A run of a large directory's children, from the name `first` on.
#[derive(Clone, Debug, PartialEq)]
pub struct Slice {
    pub first: String,
    pub tree: ObjectRef,
    pub children: u64,
}

/// One object of a directory. A small directory is a single leaf.
#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Leaf(Arc<Tree>),
    /// The slices of level 1 are leaves, and those of a higher level are branches of the level below.
    Branch {
        level: u8,
        slices: Arc<Vec<Slice>>,
    },
}

/// `R` is how an object is named.
#[derive(Serialize, Deserialize)]
pub(super) enum StoredNode<R> {
    Dir(Option<R>),
    File(R, bool),
    Symlink(BString),
}

impl<R> StoredNode<R> {
    pub(super) fn load(self, object: impl Fn(R) -> ObjectRef) -> Node {
        match self {
            Self::Dir(tree) => Node::Dir(tree.map(object)),
            Self::File(content, executable) => Node::File { content: object(content), executable },
            Self::Symlink(target) => Node::Symlink(target),
        }
    }
}

#[derive(Serialize, Deserialize)]
enum StoredPiece<'a> {
    Leaf(#[serde(borrow)] Vec<(&'a str, StoredNode<(Hash, u64)>)>),
    Branch(u8, Vec<(&'a str, (Hash, u64), u64)>),
}

impl Piece {
    pub fn encode(&self) -> Result<Vec<u8>> {
        let name = |object: &ObjectRef| (object.hash, object.size);
        let stored_node = |node: &Node| match node {
            Node::Dir(tree) => StoredNode::Dir(tree.as_ref().map(name)),
            Node::File { content, executable } => StoredNode::File(name(content), *executable),
            Node::Symlink(target) => StoredNode::Symlink(target.clone()),
        };
        let stored = match self {
            Self::Leaf(tree) => StoredPiece::Leaf(tree.0.iter().map(|it| (&*it.name, stored_node(&it.node))).collect()),
            Self::Branch { level, slices } => {
                StoredPiece::Branch(*level, slices.iter().map(|it| (&*it.first, name(&it.tree), it.children)).collect())
            }
        };
        postcard::to_extend(&stored, VERSION.to_vec())
            .map_err(|cause| Error::malformed(format!("a tree cannot be encoded: {cause}")))
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let Some(bytes) = bytes.strip_prefix(&VERSION) else {
            return Self::checked_leaf(version1::decode_tree(bytes)?);
        };
        let object = |(hash, size)| ObjectRef::new(hash, size);
        match postcard::from_bytes(bytes).ok()? {
            StoredPiece::Leaf(children) => {
                let child =
                    |(name, node): (&str, StoredNode<_>)| Child { name: name.to_owned(), node: node.load(object) };
                Self::checked_leaf(Tree(children.into_iter().map(child).collect()))
            }
            StoredPiece::Branch(level, slices) => {
                let is_valid = level > 0 && !slices.is_empty() && slices.is_sorted_by(|a, b| a.0 < b.0);
                let slice =
                    |(first, tree, children): (&str, _, _)| Slice { first: first.into(), tree: object(tree), children };
                is_valid.then(|| Self::Branch { level, slices: Arc::new(slices.into_iter().map(slice).collect()) })
            }
        }
    }

    fn checked_leaf(tree: Tree) -> Option<Self> {
        let is_segment = |name: &str| !matches!(name, "" | "." | "..") && !name.contains(['/', '\0']);
        let is_valid = !tree.0.is_empty() && tree.is_in_order() && tree.0.iter().all(|child| is_segment(&child.name));
        is_valid.then(|| Self::Leaf(Arc::new(tree)))
    }
}

/// Gives the position of the slice that holds `name`, or would.
pub(super) fn slice_for(slices: &[Slice], name: &str) -> usize {
    slices.partition_point(|slice| slice.first.as_str() <= name).saturating_sub(1)
}
