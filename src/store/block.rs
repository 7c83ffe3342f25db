//! A block: some objects that are compressed together, with their keys and a checksum.
//!
//! Small files shrink far more together than apart. A reader finds its object by the key in the block itself, so a wrong
//! index can hide an object but cannot hand out another.

use std::io;

use bytes::Bytes;

use crate::base::hash::Hash;

/// A block starts with the length and the CRC-32 of the rest.
pub(super) const PREFIX_BYTES: usize = 8;
const LISTED_BYTES: usize = 36;
/// A block is closed at this size, which takes about a fifth of a millisecond to expand.
const FULL_BYTES: usize = 256 << 10;
const FULL_OBJECTS: usize = 512;
/// Only a directory that was not split can make a block this large.
const MOST_BYTES: usize = 1 << 30;
const ZSTD_LEVEL: i32 = 3;

/// A block that is being filled.
#[derive(Default)]
pub struct OpenBlock {
    listing: Vec<u8>,
    bytes: Vec<u8>,
}

impl OpenBlock {
    pub fn add(&mut self, key: Hash, bytes: &[u8]) {
        self.listing.extend(key.0);
        self.listing.extend((bytes.len() as u32).to_le_bytes());
        self.bytes.extend_from_slice(bytes);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.listing.is_empty()
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes.len() >= FULL_BYTES || self.listing.len() >= FULL_OBJECTS * LISTED_BYTES
    }

    pub fn close(self) -> io::Result<StoredBlock> {
        if self.bytes.len() > MOST_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let (count, frame) = (self.listing.len() / LISTED_BYTES, zstd::bulk::compress(&self.bytes, ZSTD_LEVEL)?);
        let mut stored = [&[0; PREFIX_BYTES][..], &(count as u32).to_le_bytes(), &self.listing, &frame].concat();
        let (prefix, rest) = stored.split_at_mut(PREFIX_BYTES);
        prefix.copy_from_slice([(rest.len() as u32).to_le_bytes(), crc32fast::hash(rest).to_le_bytes()].as_flattened());
        Ok(StoredBlock { stored, count })
    }
}

/// A block as it lies in a pack, whose checksum is right.
pub struct StoredBlock {
    stored: Vec<u8>,
    count: usize,
}

/// Gives the length of the whole block that starts with `prefix`.
pub(super) fn stored_len(prefix: &[u8]) -> Option<u32> {
    u32::from_le_bytes(*prefix.first_chunk()?).checked_add(PREFIX_BYTES as u32)
}

impl StoredBlock {
    pub fn parse(stored: Vec<u8>) -> Option<Self> {
        let (checksum, rest) = stored.get(4..)?.split_first_chunk()?;
        let (count, after) = rest.split_first_chunk()?;
        let count = u32::from_le_bytes(*count) as usize;
        let is_sound = stored_len(&stored)? as usize == stored.len()
            && count * LISTED_BYTES <= after.len()
            && crc32fast::hash(rest) == u32::from_le_bytes(*checksum);
        is_sound.then_some(Self { stored, count })
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.stored
    }

    fn listing_and_frame(&self) -> (&[u8], &[u8]) {
        self.stored[PREFIX_BYTES + 4..].split_at(self.count * LISTED_BYTES)
    }

    /// Gives each object's key and length.
    fn listing(&self) -> impl Iterator<Item = (Hash, usize)> {
        self.listing_and_frame().0.chunks(LISTED_BYTES).filter_map(|listed| {
            Some((Hash(*listed.first_chunk()?), u32::from_le_bytes(*listed.last_chunk()?) as usize))
        })
    }

    pub fn keys(&self) -> impl Iterator<Item = Hash> {
        self.listing().map(|(key, _)| key)
    }

    /// Says whether packing its objects with others would gain little.
    pub(crate) fn is_well_filled(&self) -> bool {
        2 * self.listing().map(|(_, len)| len).sum::<usize>() >= FULL_BYTES || self.count >= FULL_OBJECTS
    }

    /// Gives `None` unless it expands to exactly the size that it states. It is never given more room than that.
    pub fn expand(&self) -> Option<Block> {
        let (mut objects, mut size) = (Vec::with_capacity(self.count), 0);
        for (key, len) in self.listing() {
            objects.push((key, size..size + len));
            size += len;
        }
        if size > MOST_BYTES {
            return None;
        }
        let bytes = zstd::bulk::decompress(self.listing_and_frame().1, size).ok()?;
        (bytes.len() == size).then(|| Block { objects, bytes: bytes.into() })
    }
}

pub struct Block {
    objects: Vec<(Hash, std::ops::Range<usize>)>,
    bytes: Bytes,
}

impl Block {
    pub fn get(&self, key: Hash) -> Option<Bytes> {
        self.objects.iter().find(|(other, _)| *other == key).map(|(_, range)| self.bytes.slice(range.clone()))
    }

    pub fn objects(&self) -> impl Iterator<Item = (Hash, &[u8])> {
        self.objects.iter().map(|(key, range)| (*key, &self.bytes[range.clone()]))
    }

    pub(super) fn memory(&self) -> u64 {
        (self.bytes.len() + size_of_val(self.objects.as_slice())) as u64
    }
}
