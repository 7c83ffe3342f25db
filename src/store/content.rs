//! How a file's content is made of objects. A small file is one object. A larger one is cut where its content says, so
//! that an edit changes only the chunks around it, and a list names the chunks.
//!
//! The cuts are part of the format: a list is found by its file's hash, so equal files must give equal lists.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::sync::LazyLock;

use fastcdc::v2020::FastCDC;
use rayon::prelude::*;

use super::object::{self, ObjectRef, Objects};
use super::pack::PackWriter;
use crate::Result;
use crate::base::hash::{Hash, Hashing};

/// A file up to this size is one object.
const WHOLE_MAX: u64 = 64 << 10;
const CHUNK_MIN: usize = 16 << 10;
const CHUNK_AVERAGE: usize = 32 << 10;
const CHUNK_MAX: usize = 128 << 10;
/// A long list is cut too, after a chunk whose hash starts with a zero byte, and within these bounds.
const LIST_LEN: Range<usize> = 32..1024;
const BUFFER_BYTES: usize = 4 << 20;
/// Less than this is not worth another thread.
const PARALLEL_BYTES: usize = 1 << 20;
const PART_BYTES: usize = 40;

static ZEROS: [u8; CHUNK_MAX] = [0; CHUNK_MAX];
static HASH_OF_ZEROS: LazyLock<Hash> = LazyLock::new(|| Hash::of(&ZEROS[..]));

/// A chunk, or a list of chunks, and how many of the file's bytes it stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Part {
    pub hash: Hash,
    pub size: u64,
}

#[derive(Debug, PartialEq)]
pub struct List {
    /// Its parts are lists of chunks, and not chunks.
    pub is_nested: bool,
    pub parts: Vec<Part>,
}

impl List {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![u8::from(self.is_nested)];
        for part in &self.parts {
            bytes.extend_from_slice(&part.hash.0);
            bytes.extend(part.size.to_le_bytes());
        }
        bytes
    }

    /// Gives `None` unless the parts add up to `size`.
    pub fn decode(bytes: &[u8], size: u64) -> Option<Self> {
        let (&depth @ (0 | 1), listed) = bytes.split_first()? else { return None };
        let (mut parts, mut total) = (Vec::with_capacity(listed.len() / PART_BYTES), 0u64);
        for part in listed.chunks(PART_BYTES) {
            let (hash, size) = part.split_first_chunk()?;
            let size = u64::from_le_bytes(size.try_into().ok()?);
            if size == 0 || (depth == 0 && size > CHUNK_MAX as u64) {
                return None;
            }
            total = total.checked_add(size)?;
            parts.push(Part { hash: Hash(*hash), size });
        }
        (total == size).then_some(Self { is_nested: depth == 1, parts })
    }
}

/// Gives the key of a file's own object or of its list, and `None` for an empty file. A list's key is the file's hash
/// with each bit flipped, which nobody can make the hash of other bytes.
pub(crate) fn key_of(content: &ObjectRef) -> Option<Hash> {
    match content.size {
        0 => None,
        1..=WHOLE_MAX => Some(content.hash),
        _ => Some(Hash(content.hash.0.map(|byte| !byte))),
    }
}

fn load_list(objects: &dyn Objects, Part { hash, size }: Part) -> Result<List> {
    List::decode(&objects.get(hash)?, size).ok_or_else(object::malformed)
}

fn load_inner_list(objects: &dyn Objects, part: Part) -> Result<Vec<Part>> {
    let list = load_list(objects, part)?;
    if list.is_nested { Err(object::malformed()) } else { Ok(list.parts) }
}

/// Gives the parts that overlap `range`, each with its offset. The first of `parts` is at `start`.
fn overlapping(parts: Vec<Part>, start: u64, range: Range<u64>) -> impl Iterator<Item = (u64, Part)> {
    let placed = parts.into_iter().scan(start, |end, part| Some((std::mem::replace(end, *end + part.size), part)));
    placed.filter(move |(offset, part)| *offset < range.end && offset + part.size > range.start)
}

/// Hands `visit` each chunk that overlaps `range`, with its offset, for as long as that gives `true`.
pub(crate) fn each_chunk(
    objects: &dyn Objects,
    content: &ObjectRef,
    range: Range<u64>,
    visit: &mut dyn FnMut(u64, Part) -> Result<bool>,
) -> Result<()> {
    let Some(hash) = key_of(content) else { return Ok(()) };
    let whole = Part { hash, size: content.size };
    let top = if content.size <= WHOLE_MAX {
        List { is_nested: false, parts: vec![whole] }
    } else {
        load_list(objects, whole)?
    };
    for (start, part) in overlapping(top.parts, 0, range.clone()) {
        let chunks = if top.is_nested { load_inner_list(objects, part)? } else { vec![part] };
        for (offset, chunk) in overlapping(chunks, start, range.clone()) {
            if !visit(offset, chunk)? {
                return Ok(());
            }
        }
    }
    Ok(())
}

/// Hands `visit` the key of every object that a file is made of.
pub(crate) fn each_key(
    objects: &dyn Objects,
    content: &ObjectRef,
    visit: &mut dyn FnMut(Hash) -> Result<()>,
) -> Result<()> {
    let Some(hash) = key_of(content) else { return Ok(()) };
    visit(hash)?;
    if content.size <= WHOLE_MAX {
        return Ok(());
    }
    let top = load_list(objects, Part { hash, size: content.size })?;
    for part in top.parts {
        visit(part.hash)?;
        if top.is_nested {
            load_inner_list(objects, part)?.iter().try_for_each(|chunk| visit(chunk.hash))?;
        }
    }
    Ok(())
}

/// Reads `len` bytes from `offset`, or fewer at the end of the file.
pub(crate) fn read(objects: &dyn Objects, content: &ObjectRef, offset: u64, len: u64) -> Result<Vec<u8>> {
    let end = offset.saturating_add(len).min(content.size);
    let mut bytes = Vec::with_capacity(end.saturating_sub(offset) as usize);
    if offset < end {
        each_chunk(objects, content, offset..end, &mut |start, chunk| {
            let stored = objects.get(chunk.hash)?;
            if stored.len() as u64 != chunk.size {
                return Err(object::malformed());
            }
            bytes.extend_from_slice(
                &stored[offset.saturating_sub(start) as usize..chunk.size.min(end - start) as usize],
            );
            Ok(true)
        })?;
    }
    Ok(bytes)
}

/// Reads a range of something that `fetch` reads by offset and length.
pub(crate) struct RangeReader<F> {
    pub fetch: F,
    pub range: Range<u64>,
}

impl<F: Fn(u64, u64) -> Result<Vec<u8>>> Read for RangeReader<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = (self.fetch)(self.range.start, (self.range.end - self.range.start).min(buffer.len() as u64))?;
        self.range.start += bytes.len() as u64;
        bytes.as_slice().read(buffer)
    }
}

/// Cuts the chunks that start in `bytes`. Unless the file ends there, it stops where a cut could depend on what follows.
fn cut(bytes: &[u8], is_end: bool) -> Vec<&[u8]> {
    let (cutter, mut chunks, mut start) = (FastCDC::new(bytes, CHUNK_MIN, CHUNK_AVERAGE, CHUNK_MAX), Vec::new(), 0);
    while start < bytes.len() && (is_end || bytes.len() - start > CHUNK_MAX) {
        let end = if bytes[start..].starts_with(&ZEROS) {
            start + CHUNK_MAX
        } else {
            cutter.cut(start, bytes.len() - start).1
        };
        chunks.push(&bytes[start..end]);
        start = end;
    }
    chunks
}

fn describe(chunk: &[u8]) -> Part {
    Part { hash: if chunk == &ZEROS[..] { *HASH_OF_ZEROS } else { Hash::of(chunk) }, size: chunk.len() as u64 }
}

/// Builds a file's list, and holds only its last part in memory.
#[derive(Default)]
struct ListWriter {
    chunks: Vec<Part>,
    lists: Vec<Part>,
}

impl ListWriter {
    fn push(&mut self, pack: &PackWriter, chunk: Part) -> io::Result<()> {
        self.chunks.push(chunk);
        if self.chunks.len() >= if chunk.hash.0[0] == 0 { LIST_LEN.start } else { LIST_LEN.end } {
            self.end_list(pack)?;
        }
        Ok(())
    }

    fn end_list(&mut self, pack: &PackWriter) -> io::Result<()> {
        let size = self.chunks.iter().map(|chunk| chunk.size).sum();
        let bytes = List { is_nested: false, parts: std::mem::take(&mut self.chunks) }.encode();
        let hash = Hash::of(&bytes);
        self.lists.push(Part { hash, size });
        pack.add_metadata(hash, &bytes)
    }

    fn finish(mut self, pack: &PackWriter) -> io::Result<List> {
        if self.lists.is_empty() {
            return Ok(List { is_nested: false, parts: self.chunks });
        }
        if !self.chunks.is_empty() {
            self.end_list(pack)?;
        }
        Ok(List { is_nested: true, parts: self.lists })
    }
}

/// Reads until `buffer` is full or `input` ends, and gives how much it got.
fn fill(input: &mut impl Read, buffer: &mut [u8]) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match input.read(&mut buffer[filled..]) {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(filled)
}

/// Writes a file of about `size` bytes into a pack. `is_needed` is asked about each chunk of a large file, in order.
pub(crate) fn write(
    pack: &PackWriter,
    mut input: impl Read,
    size: u64,
    mut is_needed: impl FnMut(Part) -> bool,
) -> io::Result<ObjectRef> {
    let mut buffer = vec![0; size.saturating_add(1).min(BUFFER_BYTES as u64) as usize];
    let mut filled = fill(&mut input, &mut buffer)?;
    if filled == buffer.len() {
        buffer.resize(BUFFER_BYTES, 0);
        filled += fill(&mut input, &mut buffer[filled..])?;
    }
    if filled as u64 <= WHOLE_MAX {
        let content = ObjectRef::new(Hash::of(&buffer[..filled]), filled as u64);
        return key_of(&content).map_or(Ok(()), |key| pack.add(key, &buffer[..filled])).map(|()| content);
    }

    let (mut whole, mut list, mut size) = (Hashing::new(io::sink()), ListWriter::default(), 0);
    // The start of the buffer may be left over from the last round.
    let mut left_over = 0;
    loop {
        let (bytes, is_end) = (&buffer[..filled], filled < buffer.len());
        let is_parallel = filled >= PARALLEL_BYTES;
        let mut hash_whole = || whole.write_all(&bytes[left_over..]);
        let hash_chunks = || cut(bytes, is_end).into_iter().map(|chunk| (describe(chunk), chunk)).collect::<Vec<_>>();
        let (hashed, mut chunks) =
            if is_parallel { rayon::join(hash_whole, hash_chunks) } else { (hash_whole(), hash_chunks()) };
        hashed?;

        let taken: usize = chunks.iter().map(|(_, chunk)| chunk.len()).sum();
        chunks.iter().try_for_each(|(part, _)| list.push(pack, *part))?;
        chunks.retain(|(part, _)| is_needed(*part));
        let add = |(part, chunk): &(Part, &[u8])| pack.add(part.hash, chunk);
        if is_parallel {
            chunks.par_iter().with_min_len(16).try_for_each(add)
        } else {
            chunks.iter().try_for_each(add)
        }?;
        size += taken as u64;
        if is_end {
            break;
        }
        buffer.copy_within(taken..filled, 0);
        left_over = filled - taken;
        filled = left_over + fill(&mut input, &mut buffer[left_over..])?;
    }
    let (content, list) = (ObjectRef::new(whole.finish().0, size), list.finish(pack)?);
    key_of(&content).map_or(Ok(()), |key| pack.add_metadata(key, &list.encode())).map(|()| content)
}
