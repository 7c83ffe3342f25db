//! A pack is its version and then blocks. It says what it holds, so an index can be made again from the packs.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use parking_lot::Mutex;
use quick_cache::sync::Cache;

use super::block::{self, Block, OpenBlock, PREFIX_BYTES, StoredBlock};
use super::object::{self, Objects};
use crate::Result;
use crate::base::disk;
use crate::base::error::Context;
use crate::base::hash::Hash;

pub(crate) const HEADER: &[u8; 8] = b"SECTPAK2";
/// Each thread fills a block of its own, so that neighbouring files stay together.
const LANES: usize = 8;

/// Where a block lies in its pack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Span {
    pub offset: u64,
    pub len: u32,
}

/// The keys in a pack, each with its block.
#[derive(Default)]
pub struct Contents {
    pub objects: Vec<(Hash, Span)>,
    pub is_damaged: bool,
}

/// Reads a pack of `size` bytes through, and lists the objects in its sound blocks.
pub fn scan(size: u64, read: impl Fn(u64, usize) -> Result<Vec<u8>>) -> Result<Contents> {
    let (mut contents, mut offset) = (Contents::default(), HEADER.len() as u64);
    contents.is_damaged = size < offset || read(0, HEADER.len())? != HEADER;
    while offset + PREFIX_BYTES as u64 <= size {
        let len = block::stored_len(&read(offset, PREFIX_BYTES)?);
        let Some(len) = len.filter(|len| *len as usize > PREFIX_BYTES && offset + u64::from(*len) <= size) else {
            break;
        };
        match StoredBlock::parse(read(offset, len as usize)?) {
            Some(block) => contents.objects.extend(block.keys().map(|key| (key, Span { offset, len }))),
            None => contents.is_damaged = true,
        }
        offset += u64::from(len);
    }
    contents.is_damaged |= offset != size;
    Ok(contents)
}

/// Adds objects to a pack on this machine, from any number of threads. It takes each key once.
pub(crate) struct PackWriter {
    file: File,
    end: AtomicU64,
    lanes: [Mutex<OpenBlock>; LANES],
    /// Trees and chunk lists get blocks of their own, so that a walk expands no file's content.
    metadata: Mutex<OpenBlock>,
    taken: Mutex<HashSet<Hash>>,
    written: Mutex<Vec<(Hash, Span)>>,
}

impl PackWriter {
    /// Starts a pack in an empty file, or goes on at the end of one.
    pub(crate) fn new(file: File) -> io::Result<Self> {
        file.write_all_at(HEADER, 0)?;
        Ok(Self {
            end: file.metadata()?.len().into(),
            file,
            lanes: Default::default(),
            metadata: Mutex::default(),
            taken: Mutex::default(),
            written: Mutex::default(),
        })
    }

    pub(crate) fn add(&self, key: Hash, bytes: &[u8]) -> io::Result<()> {
        self.add_to(&self.lanes[rayon::current_thread_index().unwrap_or(0) % LANES], key, bytes)
    }

    pub(crate) fn add_metadata(&self, key: Hash, bytes: &[u8]) -> io::Result<()> {
        self.add_to(&self.metadata, key, bytes)
    }

    fn add_to(&self, lane: &Mutex<OpenBlock>, key: Hash, bytes: &[u8]) -> io::Result<()> {
        if !self.taken.lock().insert(key) {
            return Ok(());
        }
        let mut open = lane.lock();
        open.add(key, bytes);
        if !open.is_full() {
            return Ok(());
        }
        let full = std::mem::take(&mut *open);
        drop(open);
        self.add_block(&full.close()?)
    }

    /// Takes those of a block's objects that are wanted. A block that can stay as it is need not be expanded.
    pub(crate) fn add_from(&self, block: &StoredBlock, is_wanted: impl Fn(Hash) -> bool) -> Result<()> {
        if block.is_well_filled() && block.keys().all(&is_wanted) {
            return self.add_block(block).doing("writing a pack");
        }
        for (key, bytes) in block.expand().ok_or_else(object::malformed)?.objects() {
            if is_wanted(key) {
                self.add(key, bytes).doing("writing a pack")?;
            }
        }
        Ok(())
    }

    fn add_block(&self, block: &StoredBlock) -> io::Result<()> {
        let bytes = block.as_bytes();
        let offset = self.end.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        self.file.write_all_at(bytes, offset)?;
        self.written.lock().extend(block.keys().map(|key| (key, Span { offset, len: bytes.len() as u32 })));
        Ok(())
    }

    pub(crate) fn len(&self) -> u64 {
        self.end.load(Ordering::Relaxed)
    }

    /// Writes the blocks that are still open, and gives what has been written since the last call.
    pub(crate) fn flush(&self) -> io::Result<Vec<(Hash, Span)>> {
        for lane in self.lanes.iter().chain([&self.metadata]) {
            let open = std::mem::take(&mut *lane.lock());
            if !open.is_empty() {
                self.add_block(&open.close()?)?;
            }
        }
        Ok(std::mem::take(&mut *self.written.lock()))
    }
}

/// Reads a pack on this machine.
pub(crate) struct LocalPack {
    path: PathBuf,
    file: File,
    pub spans: HashMap<Hash, Span>,
    blocks: Cache<Span, Arc<Block>>,
}

fn read_at(file: &File, offset: u64, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    file.read_exact_at(&mut bytes, offset).map(|()| bytes)
}

impl LocalPack {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).at(path)?;
        let contents = scan(file.metadata().at(path)?.len(), |offset, len| read_at(&file, offset, len).at(path))?;
        if contents.is_damaged {
            return Err(disk::corrupt(path, "a block is damaged"));
        }
        let spans = contents.objects.into_iter().collect();
        Ok(Self { path: path.to_owned(), file, spans, blocks: Cache::new(2 * LANES) })
    }

    pub(crate) fn stored_block(&self, span: Span) -> Result<StoredBlock> {
        let stored = read_at(&self.file, span.offset, span.len as usize).at(&self.path)?;
        StoredBlock::parse(stored).ok_or_else(|| disk::corrupt(&self.path, "a block is damaged"))
    }
}

impl Objects for LocalPack {
    fn get(&self, key: Hash) -> Result<Bytes> {
        let span = *self.spans.get(&key).ok_or_else(object::lost)?;
        let expand = || self.stored_block(span)?.expand().map(Arc::new).ok_or_else(object::malformed);
        self.blocks.get_or_insert_with(&span, expand)?.get(key).ok_or_else(object::lost)
    }
}
