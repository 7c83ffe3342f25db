//! A bounded cache of content on disk. It is one sparse file with no name, so it ends with its process, and an evicted
//! block is a hole. Each read is checked against the checksums that were stored with the block.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::fcntl::{FallocateFlags, fallocate};
use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{DefaultHashBuilder, OptionsBuilder, Weighter};

use crate::Result;
use crate::base::checksums;
use crate::base::error::Context;
use crate::base::hash::Hash;

const PAGE: u64 = 4096;

/// A file's hash, and the offset of the block in it.
pub(super) type Key = (Hash, u64);

pub(super) struct Block {
    file: Arc<File>,
    position: u64,
    span: u64,
    size: u64,
}

impl Drop for Block {
    fn drop(&mut self) {
        // If this fails, the space comes back when the daemon exits.
        let _ = fallocate(
            &*self.file,
            FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE,
            self.position as i64,
            self.span as i64,
        );
    }
}

#[derive(Clone)]
struct BySpan;

impl Weighter<Key, Arc<Block>> for BySpan {
    fn weight(&self, _: &Key, block: &Arc<Block>) -> u64 {
        block.span
    }
}

pub(super) struct Blocks {
    file: Arc<File>,
    end: AtomicU64,
    index: Cache<Key, Arc<Block>, BySpan>,
}

impl Blocks {
    pub(super) fn new(dir: &Path, bytes: u64) -> Result<Self> {
        let file = Arc::new(tempfile::tempfile_in(dir).at(dir)?);
        // One shard, so that the bound is the whole cache's and the largest block always fits.
        let options = OptionsBuilder::new()
            .shards(1)
            .estimated_items_capacity(4096)
            .weight_capacity(bytes)
            .build()
            .map_err(io::Error::other)
            .at(dir)?;
        Ok(Self {
            file,
            end: AtomicU64::new(0),
            index: Cache::with_options(options, BySpan, DefaultHashBuilder::default(), DefaultLifecycle::default()),
        })
    }

    pub(super) fn has(&self, key: &Key) -> bool {
        self.index.contains_key(key)
    }

    pub(super) fn clear(&self) {
        self.index.clear();
    }

    fn store(&self, bytes: &[u8]) -> Result<Arc<Block>> {
        let sums: Vec<u8> = checksums::of(bytes).collect();
        let (size, span) = (bytes.len() as u64, ((bytes.len() + sums.len()) as u64).next_multiple_of(PAGE));
        let block =
            Block { file: self.file.clone(), position: self.end.fetch_add(span, Ordering::Relaxed), span, size };
        let written = self
            .file
            .write_all_at(bytes, block.position)
            .and_then(|()| self.file.write_all_at(&sums, block.position + size));
        written.doing("the content cache")?;
        Ok(Arc::new(block))
    }

    pub(super) fn put(&self, key: Key, bytes: &[u8]) -> Result<()> {
        self.store(bytes).map(|block| self.index.insert(key, block))
    }

    /// Runs `fetch` unless the block is here or on its way.
    pub(super) fn fill(&self, key: &Key, fetch: impl FnOnce() -> Result<Vec<u8>>) -> Result<Arc<Block>> {
        self.index.get_or_insert_with(key, || self.store(&fetch()?))
    }

    /// `None` if the block is damaged, in which case it is forgotten.
    pub(super) fn read(&self, key: &Key, block: &Block, offset: u64, len: u64) -> Option<Vec<u8>> {
        let fetch = |at, len| {
            let mut bytes = vec![0; len];
            self.file.read_exact_at(&mut bytes, block.position + at).doing("the content cache")?;
            Ok(bytes)
        };
        checksums::read(fetch, block.size, offset, len).ok().flatten().or_else(|| self.index.remove(key).and(None))
    }
}
