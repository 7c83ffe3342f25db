//! A file's bytes as they were at one instant. They can be read without the table's lock, whatever is written afterwards.
//!
//! Taking a snapshot copies nothing. The journal only grows, so its extents stay as they are. A host file is written in
//! place, so each write first copies the blocks that it is about to change.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::node::{Extent, Ino};
use super::overlay::Underlay;
use super::upstream::{CommittedFile, Upstream};
use crate::base::hash::Hash;
use crate::{Code, Error};

const BLOCK: u64 = 64 << 10;
/// Copying more than this for one change would stall the mount, so the snapshot is given up instead.
const MOST_AT_ONCE: u64 = 16 << 20;
/// Committed bytes are fetched up to the next multiple of this, however little a reader asks for at a time.
const WINDOW: u64 = 4 << 20;

#[derive(Clone, Debug)]
pub struct FileSnapshot {
    pub ino: Ino,
    pub revision: u32,
    pub size: u64,
    pub known_hash: Option<Hash>,
    pub(super) bytes: Bytes,
    /// These parts come from a committed file, and not from `bytes`.
    pub(super) underlay: Option<Arc<Underlay>>,
}

#[derive(Clone, Debug)]
pub(super) enum Bytes {
    Committed(Box<CommittedFile>),
    Journal(Arc<File>, SmallVec<[Extent; 1]>),
    /// The journal could not be written, so the bytes are only in memory.
    Memory(Arc<[u8]>),
    Host(Arc<HostSnapshot>),
}

/// Fills `buffer` with a file's bytes from `offset` on. `read` reads the journal, and a hole is left as it is.
pub(super) fn read_extents(
    extents: &[Extent],
    offset: u64,
    buffer: &mut [u8],
    read: impl Fn(&mut [u8], u64) -> io::Result<()>,
) -> io::Result<()> {
    for extent in extents {
        let start = extent.offset.max(offset);
        let end = (extent.offset + extent.len).min(offset + buffer.len() as u64);
        if start < end {
            let part = &mut buffer[(start - offset) as usize..(end - offset) as usize];
            read(part, extent.position + start - extent.offset)?;
        }
    }
    Ok(())
}

#[derive(Debug)]
pub(super) struct HostSnapshot {
    /// The file is opened only when it is read, since a commit may hold more files than a process may open.
    path: PathBuf,
    size: u64,
    saved: Mutex<Saved>,
}

/// The blocks that have changed since the snapshot, as they were before.
#[derive(Debug, Default)]
struct Saved {
    file: Option<File>,
    /// Each block's number, and where it lies in `file`.
    positions: HashMap<u64, u64>,
    is_given_up: bool,
}

impl HostSnapshot {
    pub(super) fn new(path: PathBuf, size: u64) -> Self {
        Self { path, size, saved: Mutex::default() }
    }

    fn blocks(&self, range: Range<u64>) -> Range<u64> {
        let end = range.end.min(self.size);
        if range.start < end { range.start / BLOCK..end.div_ceil(BLOCK) } else { 0..0 }
    }

    /// This must come before `range` of `file` is changed. If it fails, the snapshot's reader fails and the change does not.
    pub(super) fn save(&self, file: &File, range: Range<u64>) {
        let (mut saved, blocks) = (self.saved.lock(), self.blocks(range));
        let is_too_much = (blocks.end - blocks.start) * BLOCK > MOST_AT_ONCE;
        if saved.is_given_up || is_too_much || self.save_blocks(&mut saved, file, blocks).is_err() {
            *saved = Saved { is_given_up: true, ..Saved::default() };
        }
    }

    fn save_blocks(&self, saved: &mut Saved, file: &File, blocks: Range<u64>) -> io::Result<()> {
        for block in blocks {
            if saved.positions.contains_key(&block) {
                continue;
            }
            let mut bytes = vec![0; BLOCK.min(self.size - block * BLOCK) as usize];
            file.read_exact_at(&mut bytes, block * BLOCK)?;
            let position = saved.positions.len() as u64 * BLOCK;
            let keep = match &mut saved.file {
                Some(keep) => keep,
                none => none.insert(tempfile::tempfile_in(self.path.with_file_name(""))?),
            };
            keep.write_all_at(&bytes, position)?;
            saved.positions.insert(block, position);
        }
        Ok(())
    }

    /// The live file is read first. Any block that a write changed during that read has been saved by then.
    fn read(&self, file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let mut filled = 0;
        while let got @ 1.. = file.read_at(&mut buffer[filled..], offset + filled as u64)? {
            filled += got;
        }
        let (saved, end) = (self.saved.lock(), offset + buffer.len() as u64);
        if saved.is_given_up {
            let error = Error::new(Code::MountBusy, "a large file changed too much while it was being read");
            return Err(error.next("try again once its writer is done").into());
        }
        for block in self.blocks(offset..end) {
            let (from, to) = (offset.max(block * BLOCK), end.min((block + 1) * BLOCK));
            let part = &mut buffer[(from - offset) as usize..(to - offset) as usize];
            match saved.file.as_ref().zip(saved.positions.get(&block)) {
                Some((keep, position)) => keep.read_exact_at(part, position + from - block * BLOCK)?,
                None if to > offset + filled as u64 => return Err(io::ErrorKind::UnexpectedEof.into()),
                None => {}
            }
        }
        Ok(())
    }
}

impl FileSnapshot {
    pub(super) fn reader<'a>(&'a self, upstream: &'a dyn Upstream) -> impl Read + 'a {
        self.reader_at(upstream, 0)
    }

    fn reader_at<'a>(&'a self, upstream: &'a dyn Upstream, offset: u64) -> Reader<'a> {
        Reader { snapshot: self, upstream, offset, host_file: None, window: (0, Vec::new()) }
    }

    /// Says whether the file equals the committed one with this hash, if it lies over that one. Only what was written
    /// is compared.
    pub(super) fn equals_underlay(&self, hash: Hash, upstream: &dyn Upstream) -> io::Result<Option<bool>> {
        let Some(underlay) = self.underlay.as_ref().filter(|it| it.file.hash == hash) else { return Ok(None) };
        if underlay.file.size != self.size {
            return Ok(Some(false));
        }
        let mut reader = self.reader_at(upstream, 0);
        for written in underlay.ranges.gaps(&(0..self.size)) {
            for offset in written.clone().step_by(WINDOW as usize) {
                let mut ours = vec![0; WINDOW.min(written.end - offset) as usize];
                reader.offset = offset;
                reader.read_exact(&mut ours)?;
                if ours != upstream.read(&underlay.file, offset, ours.len() as u64)? {
                    return Ok(Some(false));
                }
            }
        }
        Ok(Some(true))
    }
}

struct Reader<'a> {
    snapshot: &'a FileSnapshot,
    upstream: &'a dyn Upstream,
    offset: u64,
    host_file: Option<File>,
    /// The committed bytes that were fetched last, and their offset.
    window: (u64, Vec<u8>),
}

impl Reader<'_> {
    /// This may give fewer bytes than there is room for.
    fn read_committed(&mut self, file: &CommittedFile, buffer: &mut [u8]) -> io::Result<usize> {
        let (start, bytes) = &mut self.window;
        if !(*start..*start + bytes.len() as u64).contains(&self.offset) {
            let end = (self.offset + 1).next_multiple_of(WINDOW).min(self.snapshot.size);
            (*start, *bytes) = (self.offset, self.upstream.read(file, self.offset, end - self.offset)?);
        }
        let len = (&bytes[(self.offset - *start) as usize..]).read(buffer)?;
        if len == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.offset += len as u64;
        Ok(len)
    }
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut len = buffer.len().min((self.snapshot.size - self.offset).try_into().unwrap_or(usize::MAX));
        if len == 0 {
            return Ok(0);
        }
        let (snapshot, offset) = (self.snapshot, self.offset);
        if let Some(underlay) = &snapshot.underlay
            && let Some(part) = underlay.within(offset..offset + len as u64).next()
        {
            if part.start == offset {
                return self.read_committed(&underlay.file, &mut buffer[..(part.end - offset) as usize]);
            }
            len = (part.start - offset) as usize;
        }
        let buffer = &mut buffer[..len];
        match &snapshot.bytes {
            Bytes::Committed(file) => return self.read_committed(file, buffer),
            Bytes::Journal(journal, extents) => {
                buffer.fill(0);
                read_extents(extents, offset, buffer, |part, position| journal.read_exact_at(part, position))?;
            }
            Bytes::Memory(bytes) => buffer.copy_from_slice(&bytes[offset as usize..][..len]),
            Bytes::Host(host) => {
                let file = match &mut self.host_file {
                    Some(file) => file,
                    none => none.insert(File::open(&host.path)?),
                };
                host.read(file, buffer, offset)?;
            }
        }
        self.offset += len as u64;
        Ok(len)
    }
}
