//! File contents. Committed bytes are read from the authority until the first write makes the whole file local.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use smallvec::SmallVec;

use super::record::Record;
use super::{FsResult, SLACK, Table};
use crate::base::hash::Hash;
use crate::workcopy::host_files::HostSync;
use crate::workcopy::journal::SyncPoint;
use crate::workcopy::node::{Body, Data, Extra, Ino, Time};
use crate::workcopy::upstream::Committed;

/// Files up to this size, in up to this many pieces, live in the journal.
const JOURNAL_FILE: u64 = 256 << 10;
const JOURNAL_EXTENTS: usize = 64;
pub const CHUNK: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Allocation {
    Reserve,
    Zero,
}

/// The syncs that an `fsync` owes, to be run without the table's lock. Pass a failure to [`Table::note_failed_sync`].
pub struct Durable {
    file: Option<HostSync>,
    journal: SyncPoint,
}

impl Durable {
    pub fn sync(&self) -> io::Result<()> {
        if let Some(file) = &self.file {
            file.sync()?;
        }
        self.journal.sync()
    }
}

impl Table {
    fn file(&self, ino: Ino) -> FsResult<(u64, &Data)> {
        match &self.node(ino)?.body {
            Body::File { size, data } => Ok((*size, data)),
            Body::Dir(_) => Err(Errno::EISDIR.into()),
            _ => Err(Errno::EINVAL.into()),
        }
    }

    /// Where a file's bytes are, unless they are local.
    pub fn committed(&self, ino: Ino) -> FsResult<Option<Committed>> {
        let (size, &Data::Committed { hash, .. }) = self.file(ino)? else { return Ok(None) };
        Ok(self.origin(ino)?.map(|at| Committed { at, hash, size }))
    }

    pub fn read(&mut self, ino: Ino, offset: u64, len: u64) -> FsResult<Vec<u8>> {
        let (size, data) = self.file(ino)?;
        let len = len.min(size.saturating_sub(offset));
        if len == 0 {
            return Ok(Vec::new());
        }
        match data {
            Data::Committed { .. } => Ok(self.upstream.read(&self.committed(ino)?.ok_or(Errno::EIO)?, offset, len)?),
            Data::Journal(extents) => {
                let mut bytes = vec![0; len as usize];
                for extent in extents {
                    let (start, end) = (extent.offset.max(offset), (extent.offset + extent.len).min(offset + len));
                    if start < end {
                        let into = &mut bytes[(start - offset) as usize..(end - offset) as usize];
                        self.journal.read(extent.position + start - extent.offset, into)?;
                    }
                }
                Ok(bytes)
            }
            Data::Host(number) => {
                let (mut bytes, number) = (vec![0; len as usize], *number);
                self.host.get(number)?.read_exact_at(&mut bytes, offset)?;
                Ok(bytes)
            }
        }
    }

    /// For files that are known to be small enough to hold.
    pub fn read_whole(&mut self, ino: Ino) -> FsResult<Vec<u8>> {
        let parts = (0..self.file(ino)?.0).step_by(CHUNK as usize).map(|offset| self.read(ino, offset, CHUNK));
        Ok(parts.collect::<FsResult<Vec<_>>>()?.concat())
    }

    /// Makes sure that a file's hash is known, without letting go of the lock.
    pub(super) fn hash(&mut self, ino: Ino) -> FsResult<()> {
        if self.node(ino)?.has_local_bytes() && !self.hashes.contains_key(&ino) {
            let mut hashing = crate::base::hash::Hashing::new(io::sink());
            for offset in (0..self.file(ino)?.0).step_by(CHUNK as usize) {
                io::Write::write_all(&mut hashing, &self.read(ino, offset, CHUNK)?)?;
            }
            self.hashes.insert(ino, hashing.finish().0);
        }
        Ok(())
    }

    /// Remembers a hash that was taken without the lock, unless the file changed meanwhile.
    pub fn note_hash(&mut self, ino: Ino, revision: u32, hash: Hash) {
        if self.node(ino).is_ok_and(|node| node.revision == revision && node.has_local_bytes()) {
            self.hashes.insert(ino, hash);
        }
    }

    /// Readies a file for a change that keeps its first `kept` bytes, and gives its host file if it then has one.
    fn make_writable(&mut self, ino: Ino, kept: u64, needs_host: bool) -> FsResult<Option<Arc<File>>> {
        let (size, data) = self.file(ino)?;
        let kept = kept.min(size);
        let needs_host = needs_host || kept > JOURNAL_FILE;
        match data {
            Data::Host(number) if kept > 0 || needs_host => {
                let number = *number;
                self.mark_node(ino);
                return Ok(Some(self.host.get(number)?));
            }
            Data::Journal(extents) if !needs_host && (extents.len() < JOURNAL_EXTENTS || kept == 0) => {
                self.mark_node(ino);
                return Ok(None);
            }
            _ => {}
        }
        // This also joins up a file that has come in too many pieces.
        if !needs_host {
            let bytes = self.read(ino, 0, kept)?;
            if kept > 0 {
                self.journal.reserve(SLACK + 2 * JOURNAL_FILE)?;
            }
            self.mark_node(ino);
            self.emit(Record::Data { ino, data: Data::Journal(SmallVec::new()) });
            self.emit_with(Record::Write { ino, offset: 0, len: kept }, &bytes);
            return Ok(None);
        }
        let (number, file) = self.host.create()?;
        let copied = self.copy_out(ino, kept, number, &file);
        copied.inspect_err(|_| _ = self.host.remove(number))?;
        self.mark_node(ino);
        self.emit(Record::Data { ino, data: Data::Host(number) });
        Ok(Some(file))
    }

    fn copy_out(&mut self, ino: Ino, len: u64, number: u64, file: &File) -> FsResult<()> {
        for offset in (0..len).step_by(CHUNK as usize) {
            file.write_all_at(&self.read(ino, offset, CHUNK.min(len - offset))?, offset)?;
        }
        // Bytes that were synced in the journal must not become less durable by moving.
        if self.node(ino)?.synced && len > 0 {
            self.host.sync_point(number)?.sync()?;
        }
        Ok(())
    }

    pub fn write(&mut self, ino: Ino, offset: u64, bytes: &[u8]) -> FsResult<()> {
        let (len, size) = (bytes.len() as u64, self.file(ino)?.0);
        let end = offset.checked_add(len).ok_or(Errno::EFBIG)?;
        let written = self.edit(SLACK + len.min(JOURNAL_FILE), |table| {
            let kept = if offset == 0 && end >= size && !table.node(ino)?.has_local_bytes() { 0 } else { size };
            match table.make_writable(ino, kept, end > JOURNAL_FILE)? {
                Some(file) => {
                    file.write_all_at(bytes, offset).inspect_err(|_| _ = file.set_len(size))?;
                    table.emit(Record::Resize { ino, size: size.max(end) });
                }
                None => table.emit_with(Record::Write { ino, offset, len }, bytes),
            }
            table.touch(ino, Time::now())
        });
        // Many programs leave a short file behind when a write fails, and one that mapped the file never hears of it.
        self.update_lost(ino, |lost| match (lost, &written) {
            (Some(lost), Ok(())) if offset <= lost.start => Some(lost.start.max(end)..lost.end),
            (lost, Ok(())) => lost,
            (lost, Err(_)) => Some(lost.map_or(offset..end, |lost| lost.start.min(offset)..lost.end.max(end))),
        });
        written
    }

    fn update_lost(&mut self, ino: Ino, update: impl FnOnce(Option<Range<u64>>) -> Option<Range<u64>>) {
        let Ok(extra) = self.extra(ino) else { return };
        let lost = update(extra.lost.clone()).filter(|lost| !lost.is_empty());
        if lost != extra.lost {
            self.mark_node(ino);
            self.emit(Record::Extra { ino, extra: Extra { lost, ..extra } });
            // This uses the slack. If even that fails, the frame waits in memory for the next change.
            let _ = self.journal.flush();
        }
    }

    pub(super) fn resize(&mut self, ino: Ino, size: u64) -> FsResult<()> {
        if size != self.file(ino)?.0 {
            if let Some(file) = self.make_writable(ino, size, size > JOURNAL_FILE)? {
                file.set_len(size)?;
            }
            self.emit(Record::Resize { ino, size });
        }
        self.update_lost(ino, |lost| lost.map(|lost| lost.start..lost.end.min(size)));
        Ok(())
    }

    pub fn allocate(&mut self, ino: Ino, offset: u64, len: u64, how: Allocation, keep_size: bool) -> FsResult<()> {
        let (size, end) = (self.file(ino)?.0, offset.checked_add(len).ok_or(Errno::EFBIG)?);
        self.edit(SLACK, |table| {
            let file = table.make_writable(ino, size, true)?.ok_or(Errno::EIO)?;
            let punch =
                if how == Allocation::Zero { FallocateFlags::FALLOC_FL_PUNCH_HOLE } else { FallocateFlags::empty() };
            fallocate(&*file, punch | FallocateFlags::FALLOC_FL_KEEP_SIZE, offset as i64, len as i64)?;
            if !keep_size && end > size {
                file.set_len(end)?;
            }
            table.emit(Record::Resize { ino, size: if keep_size { size } else { size.max(end) } });
            table.touch(ino, Time::now())?;
            Ok(())
        })
    }

    /// What it takes for an inode, and every name that leads to it, to survive power loss.
    pub fn durable(&mut self, ino: Ino) -> FsResult<Durable> {
        let file = self.host_sync(ino)?;
        Ok(Durable { file, journal: self.journal.sync_point()? })
    }

    pub(super) fn host_sync(&mut self, ino: Ino) -> FsResult<Option<HostSync>> {
        let node = self.node_mut(ino)?;
        // This must come before the sync: bytes that leave the journal while it runs are owed the same durability.
        node.synced = true;
        let Body::File { data: Data::Host(number), .. } = node.body else { return Ok(None) };
        Ok(Some(self.host.sync_point(number)?))
    }

    /// An `fsync` that keeps the table's lock.
    pub fn sync(&mut self, ino: Ino) -> FsResult<()> {
        let synced = self.durable(ino)?.sync();
        if synced.is_err() {
            self.note_failed_sync(ino);
        }
        Ok(synced?)
    }

    /// Any part of a file that could not be written out may later read as something else, so all of it counts as lost.
    pub fn note_failed_sync(&mut self, ino: Ino) {
        if let Ok((size, &Data::Host(number))) = self.file(ino)
            && self.host.has_failed(number)
        {
            self.update_lost(ino, |_| Some(0..size));
        }
    }
}
