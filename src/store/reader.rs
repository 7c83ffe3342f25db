//! Checked reads from the store.

use std::io::Write;
use std::sync::Arc;

use quick_cache::Weighter;
use quick_cache::sync::Cache;

use super::object::{self, BLOCK, ObjectFiles, ObjectRef};
use super::tree::{Child, Node, Tree};
use crate::base::error::Context;
use crate::base::hash::Hash;
use crate::{RepoPath, Result};

/// All the cached trees together hold this many children.
const CACHED_CHILDREN: u64 = 16_000;

#[derive(Clone)]
struct ByChildren;

impl Weighter<Hash, Arc<Tree>> for ByChildren {
    /// The weight is capped, so that even a huge directory fits and is not decoded again for each of its files.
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
            let tree = if Hash::of(&bytes) == object.hash { Tree::decode(&bytes) } else { None };
            tree.map(Arc::new).ok_or_else(|| object.location().0.damaged())
        })
    }

    /// Gives the deepest child on the way to `path`, and whether it is `path` itself.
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

    /// Reads `len` bytes from `offset`, or fewer at the end of the object.
    pub fn read(&self, object: &ObjectRef, offset: u64, len: u64) -> Result<Vec<u8>> {
        let (file, start) = object.location();
        let fetch = |at, len| self.files.read_range(file, start + at, len);
        object::read(fetch, object.size, offset, len)?.ok_or_else(|| file.damaged())
    }

    /// Gives the same store, with some of its files read from nearer by.
    pub fn through(&self, nearer: impl FnOnce(Arc<dyn ObjectFiles>) -> Arc<dyn ObjectFiles>) -> Self {
        Self::new(nearer(self.files.clone()))
    }

    pub(crate) fn copy_to(&self, object: &ObjectRef, out: &mut dyn Write) -> Result<()> {
        const STEP: u64 = 16 * BLOCK;
        for offset in (0..object.size).step_by(STEP as usize) {
            out.write_all(&self.read(object, offset, STEP)?).doing("writing a file")?;
        }
        Ok(())
    }
}
