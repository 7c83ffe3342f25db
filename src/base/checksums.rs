//! Bytes that are followed by a CRC-32 for each block, so that a ranged read is checked without reading the whole.

use crate::Result;

const BLOCK: u64 = 64 << 10;
const CHECKSUM: u64 = 4;

pub fn of(bytes: &[u8]) -> impl Iterator<Item = u8> {
    bytes.chunks(BLOCK as usize).flat_map(|block| crc32fast::hash(block).to_le_bytes())
}

/// Reads up to `len` bytes from `offset` of `size` bytes, whose stored form `fetch` reads. Gives `None` if they are
/// damaged.
pub fn read(
    fetch: impl Fn(u64, usize) -> Result<Vec<u8>>,
    size: u64,
    offset: u64,
    len: u64,
) -> Result<Option<Vec<u8>>> {
    let end = offset.saturating_add(len).min(size);
    if offset >= end {
        return Ok(Some(Vec::new()));
    }
    let (first, last) = (offset / BLOCK, end.div_ceil(BLOCK));
    let span = ((last * BLOCK).min(size) - first * BLOCK) as usize;
    let sums_len = ((last - first) * CHECKSUM) as usize;
    let (mut bytes, sums) = if span as u64 == size {
        let mut bytes = fetch(0, span + sums_len)?;
        let sums = bytes.split_off(span.min(bytes.len()));
        (bytes, sums)
    } else {
        (fetch(first * BLOCK, span)?, fetch(size + first * CHECKSUM, sums_len)?)
    };
    if bytes.len() != span || !of(&bytes).eq(sums) {
        return Ok(None);
    }
    bytes.truncate((end - first * BLOCK) as usize);
    bytes.drain(..(offset - first * BLOCK) as usize);
    Ok(Some(bytes))
}
