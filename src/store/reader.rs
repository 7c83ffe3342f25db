//! Checked reads from the store.

use std::io::Write;
use std::sync::Arc;

use quick_cache::Weighter;
use quick_cache::sync::Cache;

use super::object::{BLOCK, CHECKSUM, ObjectFiles, ObjectRef, checksums};
use super::tree::{Child, Node, Tree};
use crate::base::error::Context;
use crate::base::hash::Hash;
use crate::{RepoPath, Result};

/// Children held across all cached trees.
const CACHED_CHILDREN: u64 = 40_000;

#[derive(Clone)]
struct ByChildren;

impl Weighter<Hash, Arc<Tree>> for ByChildren {
    /// Capped, so that even a huge directory fits and is not decoded again for each of its files.
    fn weight(&self, _: &Hash, tree: &Arc<Tree>) -> u64 {
        (tree.0.len() as u64 + 1).min(CACHED_CHILDREN / 8)
    }
}

pub struct Store {
    files: Arc<dyn ObjectFiles>,
    trees: Cache<Hash, Arc<Tree>, ByChildren>,
}

impl Store {
    pub fn new(files: Arc<dyn ObjectFiles>) -> Self {
        Self { files, trees: Cache::with_weighter(32, CACHED_CHILDREN, ByChildren) }
    }

    pub fn tree(&self, tree: Option<ObjectRef>) -> Result<Arc<Tree>> {
        let Some(object) = tree else { return Ok(Arc::default()) };
        self.trees.get_or_insert_with(&object.hash, || {
            let bytes = self.read(&object, 0, object.size)?;
            let tree = Tree::decode(&bytes).filter(|_| Hash::of(&bytes) == object.hash);
            tree.map(Arc::new).ok_or_else(|| object.location().0.damaged())
        })
    }

    /// The deepest child on the way to `path`, and whether it is `path` itself.
    pub fn nearest(&self, root: Option<ObjectRef>, path: &RepoPath) -> Result<(Option<Child>, bool)> {
        let (mut dir, mut found) = (root, None);
        for name in path.segments() {
            let tree = self.tree(dir)?;
            let Some(child) = tree.get(name) else { return Ok((found, false)) };
            dir = child.node.subtree();
            found = Some(child.clone());
        }
        Ok((found, true))
    }

    pub fn find(&self, root: Option<ObjectRef>, path: &RepoPath) -> Result<Option<Node>> {
        let (child, exact) = self.nearest(root, path)?;
        Ok(exact.then(|| child.map_or(Node::Dir(root), |child| child.node)))
    }

    /// Up to `len` bytes from `offset`; fewer only at the end of the object.
    pub fn read(&self, object: &ObjectRef, offset: u64, len: u64) -> Result<Vec<u8>> {
        let end = offset.saturating_add(len).min(object.size);
        if offset >= end {
            return Ok(Vec::new());
        }
        let (file, start) = object.location();
        let (first, last) = (offset / BLOCK, end.div_ceil(BLOCK));
        let span = ((last * BLOCK).min(object.size) - first * BLOCK) as usize;
        let sums_len = ((last - first) * CHECKSUM) as usize;
        let (mut bytes, sums) = if span as u64 == object.size {
            let mut bytes = self.files.read_range(file, start, span + sums_len)?;
            let sums = bytes.split_off(span);
            (bytes, sums)
        } else {
            let sums = self.files.read_range(file, start + object.size + first * CHECKSUM, sums_len)?;
            (self.files.read_range(file, start + first * BLOCK, span)?, sums)
        };
        if !checksums(&bytes).eq(sums) {
            return Err(file.damaged());
        }
        bytes.truncate((end - first * BLOCK) as usize);
        bytes.drain(..(offset - first * BLOCK) as usize);
        Ok(bytes)
    }

    pub fn copy_to(&self, object: &ObjectRef, out: &mut dyn Write) -> Result<()> {
        const STEP: u64 = 16 * BLOCK;
        (0..object.size)
            .step_by(STEP as usize)
            .try_for_each(|offset| out.write_all(&self.read(object, offset, STEP)?).doing("writing a file"))
    }
}
