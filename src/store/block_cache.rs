//! The blocks that have been expanded lately. One cache serves a whole process, however many stores it reads.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{DefaultHashBuilder, OptionsBuilder, Weighter};

use super::block::{Block, StoredBlock};
use super::files::{ObjectFile, ObjectFiles};
use super::index::BlockRef;
use crate::Result;
use crate::base::hash::Hash;

/// A walk takes a directory's files in any order, so the whole of a large one should fit.
const CACHED_BYTES: u64 = 32 << 20;
/// About this many objects fit in the cache.
const KNOWN_KEYS: usize = 16_000;

/// Each store has its own number, since a copy of a source has the same packs and may be damaged in other ways.
type Key = (u64, BlockRef);

#[derive(Clone)]
struct ByMemory;

impl Weighter<Key, Arc<Block>> for ByMemory {
    fn weight(&self, _: &Key, block: &Arc<Block>) -> u64 {
        block.memory() + 1
    }
}

/// A walk reads each block for a while and then never again. So most of the room is for new blocks, and not, as by
/// default, for those that have been read often.
#[allow(clippy::expect_used, reason = "the options are constants")]
static BLOCKS: LazyLock<Cache<Key, Arc<Block>, ByMemory>> = LazyLock::new(|| {
    let mut options = OptionsBuilder::new();
    options.shards(1).estimated_items_capacity(128).weight_capacity(CACHED_BYTES).hot_allocation(0.1);
    let options = options.build().expect("the options are valid");
    Cache::with_options(options, ByMemory, DefaultHashBuilder::default(), DefaultLifecycle::default())
});
static STORES: AtomicU64 = AtomicU64::new(0);
static WAS_READ: AtomicBool = AtomicBool::new(false);

pub(crate) fn clear() {
    BLOCKS.clear();
}

/// Empties the cache if nothing has been read since the last call. A mount has the kernel's cache for later reads.
pub(crate) fn clear_if_idle() {
    if !WAS_READ.swap(false, Ordering::Relaxed) {
        clear();
    }
}

/// One store's way to its blocks.
pub(super) struct Blocks {
    files: Arc<dyn ObjectFiles>,
    number: u64,
    /// These are the keys of the blocks that were expanded last, which need no index.
    known: Mutex<HashMap<Hash, BlockRef>>,
}

impl Blocks {
    pub(super) fn new(files: Arc<dyn ObjectFiles>) -> Self {
        Self { files, number: STORES.fetch_add(1, Ordering::Relaxed), known: Mutex::default() }
    }

    pub(super) fn stored(&self, BlockRef { pack, span }: BlockRef) -> Result<StoredBlock> {
        let file = ObjectFile::Pack(pack);
        StoredBlock::parse(self.files.read_range(file, span.offset, span.len as usize)?).ok_or_else(|| file.damaged())
    }

    /// Gives an object without the index, if its block is in the cache.
    pub(super) fn get_cached(&self, key: Hash) -> Option<Bytes> {
        WAS_READ.store(true, Ordering::Relaxed);
        let at = *self.known.lock().get(&key)?;
        BLOCKS.get(&(self.number, at))?.get(key)
    }

    pub(super) fn get(&self, at: BlockRef, key: Hash) -> Result<Bytes> {
        let damaged = || ObjectFile::Pack(at.pack).damaged();
        let expand = || -> Result<_> {
            let block = self.stored(at)?.expand().ok_or_else(damaged)?;
            let mut known = self.known.lock();
            if known.len() > KNOWN_KEYS {
                known.clear();
            }
            known.extend(block.objects().map(|(key, _)| (key, at)));
            Ok(Arc::new(block))
        };
        BLOCKS.get_or_insert_with(&(self.number, at), expand)?.get(key).ok_or_else(damaged)
    }
}
