//! Checked reads from the store.

use std::collections::HashSet;
use std::io::Write;
use std::sync::Arc;

use bytes::Bytes;
use quick_cache::Weighter;
use quick_cache::sync::Cache;

use super::block::StoredBlock;
use super::block_cache::Blocks;
use super::content;
use super::files::{ObjectFiles, is_damage, unless_damaged};
use super::index::{BlockRef, Index};
use super::object::{self, ObjectRef, Objects};
use super::tree::{Node, Piece, Slice, Tree, slice_for};
use crate::base::error::Context;
use crate::base::hash::Hash;
use crate::{Error, RepoPath, Result};

/// All the cached trees together hold this many children.
const CACHED_CHILDREN: u64 = 16_000;

#[derive(Clone)]
struct BySize;

impl Weighter<Hash, Piece> for BySize {
    /// The weight is capped, so that even a huge directory fits and is not decoded again for each of its files.
    fn weight(&self, _: &Hash, piece: &Piece) -> u64 {
        let len = match piece {
            Piece::Leaf(tree) => tree.0.len(),
            Piece::Branch { slices, .. } => slices.len(),
        };
        (len as u64 + 1).min(CACHED_CHILDREN / 8)
    }
}

pub struct Store {
    files: Arc<dyn ObjectFiles>,
    pub(crate) index: Index,
    blocks: Blocks,
    /// A large directory that has been listed is here as one leaf.
    listed: Cache<Hash, Piece, BySize>,
    pieces: Cache<Hash, Piece, BySize>,
}

impl Objects for Store {
    /// What is not where this process last knew it to be may have been stored or repacked since, or lost its index.
    fn get(&self, key: Hash) -> Result<Bytes> {
        if let Some(bytes) = self.blocks.get_cached(key) {
            return Ok(bytes);
        }
        let mut failure = None;
        for attempt in 0..4 {
            match attempt {
                0 => {}
                1 => self.index.refresh()?,
                _ => _ = self.index.recover()?,
            }
            for block in self.index.find(key)? {
                match self.blocks.get(block, key) {
                    Err(error) if is_damage(&error) => failure = Some(error),
                    outcome => return outcome,
                }
            }
        }
        Err(failure.unwrap_or_else(object::lost))
    }
}

impl Store {
    pub fn new(files: Arc<dyn ObjectFiles>) -> Self {
        let blocks = Blocks::new(files.clone());
        let trees = || Cache::with_weighter(32, CACHED_CHILDREN, BySize);
        Self { index: Index::new(files.clone()), files, blocks, listed: trees(), pieces: trees() }
    }

    pub(crate) fn stored_block(&self, block: BlockRef) -> Result<StoredBlock> {
        self.blocks.stored(block)
    }

    /// Says whether a file that version 1 wrote is in a pack too.
    pub(crate) fn is_converted(&self, file: &ObjectRef) -> Result<bool> {
        content::key_of(file).map_or(Ok(false), |key| Ok(!self.index.find(key)?.is_empty()))
    }

    /// An object that version 1 wrote may be where that put it, in a pack, or both. The likelier is tried first.
    fn read_either(
        &self,
        object: &ObjectRef,
        key: Hash,
        (offset, len): (u64, u64),
        from_pack: &dyn Fn() -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        let Some(place) = object.place else { return from_pack() };
        let from_place: &dyn Fn() -> Result<Vec<u8>> = &|| place.read(&*self.files, object, offset, len);
        let (first, second) =
            if self.index.find(key)?.is_empty() { (from_place, from_pack) } else { (from_pack, from_place) };
        match first() {
            Err(error) if is_damage(&error) => unless_damaged(second())?.ok_or(error),
            outcome => outcome,
        }
    }

    /// Reads `len` bytes from `offset` of a file, or fewer at its end.
    pub fn read(&self, file: &ObjectRef, offset: u64, len: u64) -> Result<Vec<u8>> {
        let Some(key) = content::key_of(file) else { return Ok(Vec::new()) };
        self.read_either(file, key, (offset, len), &|| content::read(self, file, offset, len))
    }

    pub(crate) fn copy_to(&self, file: &ObjectRef, out: &mut dyn Write) -> Result<()> {
        const STEP: u64 = 1 << 20;
        for offset in (0..file.size).step_by(STEP as usize) {
            out.write_all(&self.read(file, offset, STEP)?).doing("writing a file")?;
        }
        Ok(())
    }

    pub(crate) fn piece_bytes(&self, tree: &ObjectRef) -> Result<Vec<u8>> {
        let bytes = self.read_either(tree, tree.hash, (0, tree.size), &|| Ok(self.get(tree.hash)?.to_vec()))?;
        if Hash::of(&bytes) == tree.hash { Ok(bytes) } else { Err(object::malformed()) }
    }

    pub(super) fn piece(&self, tree: &ObjectRef) -> Result<Piece> {
        let decode = || Piece::decode(&self.piece_bytes(tree)?).ok_or_else(object::malformed);
        self.pieces.get_or_insert_with(&tree.hash, decode)
    }

    /// Lists a directory's leaves, without reading those of a large one.
    pub(super) fn leaves(&self, tree: Option<ObjectRef>) -> Result<Vec<Slice>> {
        let Some(tree) = tree else { return Ok(Vec::new()) };
        match self.piece(&tree)? {
            Piece::Leaf(leaf) => Ok(vec![Slice { first: leaf.0[0].name.clone(), tree, children: leaf.0.len() as u64 }]),
            Piece::Branch { level: 1, slices } => Ok(slices.to_vec()),
            Piece::Branch { slices, .. } => {
                Ok(slices.iter().map(|slice| self.leaves(Some(slice.tree))).collect::<Result<Vec<_>>>()?.concat())
            }
        }
    }

    /// Gives the children of some leaves of one directory.
    pub(super) fn children_of(&self, leaves: &[Slice]) -> Result<Arc<Tree>> {
        let mut all = Tree::default();
        for slice in leaves {
            let Piece::Leaf(leaf) = self.piece(&slice.tree)? else { return Err(object::malformed()) };
            if leaves.len() == 1 {
                return Ok(leaf);
            }
            all.0.extend_from_slice(&leaf.0);
        }
        if all.is_in_order() { Ok(Arc::new(all)) } else { Err(object::malformed()) }
    }

    /// Lists a whole directory.
    pub fn tree(&self, tree: Option<ObjectRef>) -> Result<Arc<Tree>> {
        let Some(root) = tree else { return Ok(Arc::default()) };
        let list = || Ok::<_, Error>(Piece::Leaf(self.children_of(&self.leaves(tree)?)?));
        let mut piece = self.piece(&root)?;
        if matches!(piece, Piece::Branch { .. }) {
            piece = self.listed.get_or_insert_with(&root.hash, list)?;
        }
        if let Piece::Leaf(whole) = piece { Ok(whole) } else { Err(object::malformed()) }
    }

    /// Lists two versions of a directory, but for the leaves that they share.
    pub(super) fn unshared_children(&self, trees: [Option<ObjectRef>; 2]) -> Result<[Arc<Tree>; 2]> {
        let (old, new) = (self.leaves(trees[0])?, self.leaves(trees[1])?);
        let unshared = |tree, own: &[Slice], other: &[Slice]| {
            let shared: HashSet<Hash> = other.iter().map(|leaf| leaf.tree.hash).collect();
            let rest: Vec<Slice> = own.iter().filter(|leaf| !shared.contains(&leaf.tree.hash)).cloned().collect();
            if rest.len() == own.len() { self.tree(tree) } else { self.children_of(&rest) }
        };
        Ok([unshared(trees[0], &old, &new)?, unshared(trees[1], &new, &old)?])
    }

    /// Reads only the pieces on the way to `name`.
    pub(crate) fn child(&self, dir: Option<ObjectRef>, name: &str) -> Result<Option<Node>> {
        let Some(mut tree) = dir else { return Ok(None) };
        loop {
            match self.piece(&tree)? {
                Piece::Leaf(leaf) => return Ok(leaf.get(name).map(|child| child.node.clone())),
                Piece::Branch { slices, .. } => tree = slices[slice_for(&slices, name)].tree,
            }
        }
    }

    pub fn find(&self, root: Option<ObjectRef>, path: &RepoPath) -> Result<Option<Node>> {
        let mut found = Some(Node::Dir(root));
        for name in path.segments() {
            found = self.child(found.and_then(|dir| dir.subtree()), name)?;
        }
        Ok(found)
    }
}
