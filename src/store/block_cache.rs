//! The blocks that have been expanded lately. One cache serves a whole process, however many stores it reads.
//!
//! Expanding is most of what a first read costs. So once a reader looks like a walk, another thread expands the blocks
//! that follow in the pack.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use parking_lot::Mutex;
use quick_cache::Weighter;
use quick_cache::sync::Cache;

use super::block::{self, Block, PREFIX_BYTES, StoredBlock};
use super::files::{ObjectFile, ObjectFiles};
use super::index::BlockRef;
use super::pack::Span;
use crate::Result;
use crate::base::hash::Hash;

const CACHED_BYTES: u64 = 32 << 20;
/// About this many objects fit in the cache.
const KNOWN_KEYS: usize = 16_000;
/// Expanding this much since the cache was last emptied counts as a walk.
const WALK_BYTES: u64 = 2 << 20;
const BLOCKS_AHEAD: usize = 8;
/// A damaged length must not make it read a whole pack.
const MOST_AHEAD_BYTES: u32 = 1 << 20;

struct Cached {
    block: Block,
    /// The first read from it has the blocks after it expanded.
    leads_on: AtomicBool,
}

/// Each store has its own number, since a copy of a source has the same packs and may be damaged in other ways.
type Key = (u64, BlockRef);

#[derive(Clone)]
struct ByMemory;

impl Weighter<Key, Arc<Cached>> for ByMemory {
    fn weight(&self, _: &Key, cached: &Arc<Cached>) -> u64 {
        cached.block.memory() + 1
    }
}

// With so few items expected, the cache has one shard, and any block fits.
static BLOCKS: LazyLock<Cache<Key, Arc<Cached>, ByMemory>> =
    LazyLock::new(|| Cache::with_weighter(32, CACHED_BYTES, ByMemory));
static STORES: AtomicU64 = AtomicU64::new(0);
static EXPANDED: AtomicU64 = AtomicU64::new(0);
static WAS_READ: AtomicBool = AtomicBool::new(false);
static IS_READING_AHEAD: AtomicBool = AtomicBool::new(false);

pub(crate) fn clear() {
    BLOCKS.clear();
    EXPANDED.store(0, Ordering::Relaxed);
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
    known: Mutex<HashMap<Hash, BlockRef, foldhash::fast::RandomState>>,
}

impl Blocks {
    pub(super) fn new(files: Arc<dyn ObjectFiles>) -> Arc<Self> {
        Arc::new(Self { files, number: STORES.fetch_add(1, Ordering::Relaxed), known: Mutex::default() })
    }

    pub(super) fn stored(&self, BlockRef { pack, span }: BlockRef) -> Result<StoredBlock> {
        let file = ObjectFile::Pack(pack);
        StoredBlock::parse(self.files.read_range(file, span.offset, span.len as usize)?).ok_or_else(|| file.damaged())
    }

    fn expand(&self, at: BlockRef, is_ahead: bool) -> Result<Arc<Cached>> {
        BLOCKS.get_or_insert_with(&(self.number, at), || {
            let block = self.stored(at)?.expand().ok_or_else(|| ObjectFile::Pack(at.pack).damaged())?;
            let mut known = self.known.lock();
            if known.len() > KNOWN_KEYS {
                known.clear();
            }
            known.extend(block.objects().map(|(key, _)| (key, at)));
            let is_walk = is_ahead || EXPANDED.fetch_add(block.memory(), Ordering::Relaxed) >= WALK_BYTES;
            Ok(Arc::new(Cached { block, leads_on: is_walk.into() }))
        })
    }

    /// Gives an object without the index, if its block is in the cache.
    pub(super) fn get_cached(self: &Arc<Self>, key: Hash) -> Option<Bytes> {
        let at = *self.known.lock().get(&key)?;
        self.take(&*BLOCKS.get(&(self.number, at))?, at, key)
    }

    pub(super) fn get(self: &Arc<Self>, at: BlockRef, key: Hash) -> Result<Bytes> {
        self.take(&*self.expand(at, false)?, at, key).ok_or_else(|| ObjectFile::Pack(at.pack).damaged())
    }

    fn take(self: &Arc<Self>, cached: &Cached, at: BlockRef, key: Hash) -> Option<Bytes> {
        WAS_READ.store(true, Ordering::Relaxed);
        if cached.leads_on.swap(false, Ordering::Relaxed) && !IS_READING_AHEAD.swap(true, Ordering::Acquire) {
            let blocks = self.clone();
            let read_ahead = move || {
                // The end of the pack stops it, and so does any failure, which the read that needs that block reports.
                blocks.expand_following(at);
                IS_READING_AHEAD.store(false, Ordering::Release);
            };
            if std::thread::Builder::new().spawn(read_ahead).is_err() {
                IS_READING_AHEAD.store(false, Ordering::Release);
            }
        }
        cached.block.get(key)
    }

    fn expand_following(&self, BlockRef { pack, mut span }: BlockRef) -> Option<()> {
        for _ in 0..BLOCKS_AHEAD {
            let offset = span.offset + u64::from(span.len);
            let prefix = self.files.read_range(ObjectFile::Pack(pack), offset, PREFIX_BYTES).ok()?;
            span = Span { offset, len: block::stored_len(&prefix).filter(|len| *len <= MOST_AHEAD_BYTES)? };
            if !BLOCKS.contains_key(&(self.number, BlockRef { pack, span })) {
                self.expand(BlockRef { pack, span }, true).ok()?;
            }
        }
        Some(())
    }
}
