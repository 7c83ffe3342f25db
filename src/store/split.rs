//! Cuts a large directory into pieces, so that one changed entry rewrites one leaf and the branches above it.
//!
//! A name's own hash says whether a piece starts with it. So a directory's pieces, and its hash, do not depend on the
//! order in which it came about.

use std::sync::Arc;

use super::object::ObjectRef;
use super::tree::{Child, Piece, Slice, Tree};
use crate::Result;
use crate::base::hash::Hash;

/// A directory or a branch with up to this many entries is not cut.
pub(super) const UNSPLIT: usize = 256;
/// One name in 64 starts a leaf, one in 64 of those a branch, and so on.
const BITS_PER_LEVEL: u32 = 6;
const TOP_LEVEL: u8 = 5;

/// Says whether `name` starts a piece of this level. Leaves are of level 0.
fn starts_piece(name: &str, level: u8) -> bool {
    u128::from_le_bytes(Hash::of(name).truncated()).trailing_zeros() >= BITS_PER_LEVEL * (u32::from(level) + 1)
}

/// The tree objects that an edit has made, with their hashes.
#[derive(Default)]
pub(crate) struct NewPieces(pub Vec<(Hash, Vec<u8>)>);

impl NewPieces {
    /// Gives the piece's hash and its length.
    fn add(&mut self, piece: &Piece) -> Result<(Hash, u64)> {
        let bytes = piece.encode()?;
        let (hash, size) = (Hash::of(&bytes), bytes.len() as u64);
        self.0.push((hash, bytes));
        Ok((hash, size))
    }

    /// There must be at least one child.
    pub(super) fn add_leaf(&mut self, children: &[Child]) -> Result<Slice> {
        let (hash, size) = self.add(&Piece::Leaf(Arc::new(Tree(children.to_vec()))))?;
        Ok(Slice { first: children[0].name.clone(), tree: ObjectRef::new(hash, size), children: children.len() as u64 })
    }

    pub(super) fn add_leaves(&mut self, children: &[Child]) -> Result<Vec<Slice>> {
        children.chunk_by(|_, next| !starts_piece(&next.name, 0)).map(|leaf| self.add_leaf(leaf)).collect()
    }

    fn add_branch(&mut self, level: u8, slices: &[Slice]) -> Result<Slice> {
        let (hash, _) = self.add(&Piece::Branch { level, slices: Arc::new(slices.to_vec()) })?;
        Ok(Slice {
            first: slices[0].first.clone(),
            tree: ObjectRef::new(hash, slices.iter().map(|slice| slice.tree.size).sum()),
            children: slices.iter().map(|slice| slice.children).sum(),
        })
    }

    /// Gives the directory that has these leaves.
    pub(super) fn join(&mut self, mut slices: Vec<Slice>) -> Result<Option<ObjectRef>> {
        let mut level = 1;
        while slices.len() > 1 {
            let is_top = slices.len() <= UNSPLIT || level == TOP_LEVEL;
            let groups = slices.chunk_by(|_, next| is_top || !starts_piece(&next.first, level));
            slices = groups.map(|group| self.add_branch(level, group)).collect::<Result<_>>()?;
            level += 1;
        }
        Ok(slices.pop().map(|root| root.tree))
    }
}
