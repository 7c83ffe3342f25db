//! One index file: the keys of some packs, in order, in pages that are checked and read one at a time.

use std::sync::Arc;

use crate::Result;
use crate::base::hash::Hash;
use crate::base::ids::{IndexId, PackId};
use crate::store::files::{ObjectFile, ObjectFiles};
use crate::store::pack::Span;

const VERSION: &[u8; 8] = b"SECTLOC2";
/// The version is followed by the number of packs and of entries.
const START_BYTES: usize = 16;
const ENTRY_BYTES: usize = 48;
const PAGE_ENTRIES: usize = 64;
const CHECKSUM_BYTES: usize = 4;
const PAGE_BYTES: usize = PAGE_ENTRIES * ENTRY_BYTES + CHECKSUM_BYTES;
/// A table with up to this many entries is held in memory.
pub(super) const SMALL: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BlockRef {
    pub pack: PackId,
    pub span: Span,
}

/// A key, and a block that holds its object.
pub type Located = (Hash, BlockRef);

pub struct Table {
    /// These are in order.
    pub packs: Vec<PackId>,
    pub len: usize,
    entries: Entries,
}

enum Entries {
    InMemory(Vec<Located>),
    Paged { files: Arc<dyn ObjectFiles>, id: IndexId, start: u64, first_keys: Vec<[u8; 8]> },
}

fn with_checksum(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

fn without_checksum(bytes: &[u8]) -> Option<&[u8]> {
    let (body, checksum) = bytes.split_last_chunk()?;
    (crc32fast::hash(body) == u32::from_le_bytes(*checksum)).then_some(body)
}

impl Table {
    /// Each entry's pack must be among `packs`.
    pub fn new(mut packs: Vec<PackId>, mut entries: Vec<Located>) -> Self {
        packs.sort();
        packs.dedup();
        entries.sort_unstable();
        entries.dedup();
        Self { packs, len: entries.len(), entries: Entries::InMemory(entries) }
    }

    pub fn open(files: &Arc<dyn ObjectFiles>, id: IndexId) -> Result<Self> {
        let file = ObjectFile::Index(id);
        let size = files.record_size(&file.key())?.ok_or_else(|| file.missing())?;
        if size < START_BYTES as u64 {
            return Err(file.damaged());
        }
        let start = files.read_range(file, 0, START_BYTES)?;
        let count = |at: usize| u32::from_le_bytes(std::array::from_fn(|byte| start[at + byte])) as usize;
        let (pack_count, len) = (count(8), count(12));
        let pages = len.div_ceil(PAGE_ENTRIES);
        let header_len = START_BYTES + 16 * pack_count + 8 * pages + CHECKSUM_BYTES;
        if !start.starts_with(VERSION) || (header_len + len * ENTRY_BYTES + pages * CHECKSUM_BYTES) as u64 != size {
            return Err(file.damaged());
        }

        let header = files.read_range(file, 0, header_len)?;
        let header = without_checksum(&header).ok_or_else(|| file.damaged())?;
        let (packs, first_keys) = header[START_BYTES..].split_at(16 * pack_count);
        let (packs, first_keys) = (packs.as_chunks().0.iter().copied().map(PackId), first_keys.as_chunks().0.to_vec());
        let entries = Entries::Paged { files: files.clone(), id, start: header_len as u64, first_keys };
        let table = Self { packs: packs.collect(), len, entries };
        if len <= SMALL { Ok(Self::new(table.packs.clone(), table.all()?)) } else { Ok(table) }
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let entries = self.all()?;
        let mut header = VERSION.to_vec();
        header.extend([self.packs.len(), entries.len()].iter().flat_map(|count| (*count as u32).to_le_bytes()));
        header.extend(self.packs.iter().flat_map(|pack| pack.0));
        header.extend(entries.chunks(PAGE_ENTRIES).flat_map(|page| &page[0].0.0[..8]));
        let mut bytes = with_checksum(header);
        for page in entries.chunks(PAGE_ENTRIES) {
            let mut body = Vec::with_capacity(PAGE_BYTES);
            for (key, BlockRef { pack, span }) in page {
                body.extend_from_slice(&key.0);
                body.extend((self.packs.partition_point(|other| other < pack) as u32).to_le_bytes());
                body.extend(span.offset.to_le_bytes());
                body.extend(span.len.to_le_bytes());
            }
            bytes.extend(with_checksum(body));
        }
        Ok(bytes)
    }

    fn decode_entry(&self, entry: &[u8]) -> Option<Located> {
        let (key, rest) = entry.split_first_chunk()?;
        let (pack, rest) = rest.split_first_chunk()?;
        let span =
            Span { offset: u64::from_le_bytes(*rest.first_chunk()?), len: u32::from_le_bytes(*rest.last_chunk()?) };
        Some((Hash(*key), BlockRef { pack: *self.packs.get(u32::from_le_bytes(*pack) as usize)?, span }))
    }

    /// Gives the entries for `key`, or all of them.
    fn select(&self, key: Option<Hash>) -> Result<Vec<Located>> {
        let (files, file, start, first_keys) = match (&self.entries, key) {
            (Entries::InMemory(entries), None) => return Ok(entries.clone()),
            (Entries::InMemory(entries), Some(key)) => {
                let rest = &entries[entries.partition_point(|(other, _)| *other < key)..];
                return Ok(rest.iter().take_while(|(other, _)| *other == key).copied().collect());
            }
            (Entries::Paged { files, id, start, first_keys }, _) => (files, ObjectFile::Index(*id), start, first_keys),
        };
        let pages = key.map_or(0..first_keys.len(), |key| {
            let first = first_keys.partition_point(|first| first[..] < key.0[..8]).saturating_sub(1);
            first..first_keys.partition_point(|first| first[..] <= key.0[..8])
        });
        if pages.is_empty() {
            return Ok(Vec::new());
        }
        let entries = (pages.end * PAGE_ENTRIES).min(self.len) - pages.start * PAGE_ENTRIES;
        let len = entries * ENTRY_BYTES + pages.len() * CHECKSUM_BYTES;
        let mut found = Vec::new();
        for page in files.read_range(file, start + (pages.start * PAGE_BYTES) as u64, len)?.chunks(PAGE_BYTES) {
            for entry in without_checksum(page).ok_or_else(|| file.damaged())?.chunks(ENTRY_BYTES) {
                if key.is_none_or(|key| entry.starts_with(&key.0)) {
                    found.push(self.decode_entry(entry).ok_or_else(|| file.damaged())?);
                }
            }
        }
        Ok(found)
    }

    pub fn find(&self, key: Hash) -> Result<Vec<Located>> {
        self.select(Some(key))
    }

    pub fn all(&self) -> Result<Vec<Located>> {
        self.select(None)
    }
}
