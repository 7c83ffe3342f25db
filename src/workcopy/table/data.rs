//! File contents. Committed bytes are read from the authority. The first write makes a small file local, and lays an
//! overlay on a large one.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use smallvec::SmallVec;

use super::record::Record;
use super::{SLACK, Table};
use crate::base::hash::Hash;
use crate::workcopy::error::{FsError, FsResult};
use crate::workcopy::host_files::{HostSync, NewHostFile};
use crate::workcopy::journal::SyncPoint;
use crate::workcopy::needs::{Answer, Need};
use crate::workcopy::node::{Body, Data, Extra, Ino, Time};
use crate::workcopy::overlay::{PendingRead, Underlay};
use crate::workcopy::snapshot::{Bytes, FileSnapshot, read_extents};
use crate::workcopy::upstream::CommittedFile;

/// Files up to this size, in up to this many pieces, live in the journal.
const JOURNAL_FILE: u64 = 256 << 10;
const JOURNAL_EXTENTS: usize = 64;
/// A change that keeps up to this much of a committed file copies it, and so no longer depends on the authority.
const COPIED_WHOLE: u64 = 4 << 20;
pub(crate) const CHUNK: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Allocation {
    Reserve,
    Zero,
}

/// The syncs that an `fsync` owes, to be run without the table's lock. Pass a failure to [`Table::note_failed_sync`].
pub(in crate::workcopy) struct Durable {
    file: Option<HostSync>,
    journal: SyncPoint,
}

impl Durable {
    pub(crate) fn sync(&self) -> io::Result<()> {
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
    pub fn committed(&self, ino: Ino) -> FsResult<Option<CommittedFile>> {
        let (size, &Data::Committed { hash, .. }) = self.file(ino)? else { return Ok(None) };
        Ok(self.inodes.origin(ino)?.map(|at| CommittedFile { at, hash, size }))
    }

    pub(super) fn host_number(&self, ino: Ino) -> Option<u64> {
        if let Ok((_, Data::Host(number))) = self.file(ino) { Some(*number) } else { None }
    }

    /// Gives what a changed file still takes from a committed one, if anything.
    pub(in crate::workcopy) fn underlay(&self, ino: Ino) -> Option<&Arc<Underlay>> {
        self.inodes.overlays.get(&ino).map(|overlay| &overlay.underlay).filter(|underlay| !underlay.ranges.is_empty())
    }

    /// Begins to read a file that has local bytes.
    pub fn begin_read(&mut self, ino: Ino, offset: u64, len: u64) -> FsResult<PendingRead> {
        let len = len.min(self.file(ino)?.0.saturating_sub(offset));
        let missing = self.underlay(ino).map(|it| (it.file.clone(), Vec::from_iter(it.within(offset..offset + len))));
        let bytes = match &missing {
            // Reading a hole would only fill the kernel's cache with zeros.
            Some((_, parts)) if parts.first() == Some(&(offset..offset + len)) => vec![0; len as usize],
            _ => self.read_local(ino, offset, len)?,
        };
        Ok(PendingRead { offset, bytes, missing })
    }

    /// Reads a file that has local bytes, and gives zeros for any committed ones.
    pub(in crate::workcopy) fn read_written(&mut self, ino: Ino, offset: u64, len: u64) -> FsResult<Vec<u8>> {
        let PendingRead { mut bytes, missing, .. } = self.begin_read(ino, offset, len)?;
        // A write that was never acknowledged may have left bytes there.
        for part in missing.into_iter().flat_map(|(_, parts)| parts) {
            bytes[(part.start - offset) as usize..(part.end - offset) as usize].fill(0);
        }
        Ok(bytes)
    }

    /// Reads the journal or the host file, and nothing that lies under that.
    fn read_local(&mut self, ino: Ino, offset: u64, len: u64) -> FsResult<Vec<u8>> {
        let (size, data) = self.file(ino)?;
        let mut bytes = vec![0; len.min(size.saturating_sub(offset)) as usize];
        match *data {
            _ if bytes.is_empty() => {}
            Data::Committed { .. } => return Err(Errno::EIO.into()),
            Data::Journal(ref extents) => {
                read_extents(extents, offset, &mut bytes, |part, position| self.journal.read(position, part))?;
            }
            Data::Host(number) => self.host.get(number)?.read_exact_at(&mut bytes, offset)?,
        }
        Ok(bytes)
    }

    /// Reads the first `len` bytes of any file. They must be few enough to hold.
    pub(in crate::workcopy) fn read_start(&mut self, ino: Ino, len: u64) -> FsResult<Vec<u8>> {
        let (file, len, read) = match self.committed(ino)? {
            Some(file) if len > 0 => (file, len, None),
            _ => {
                let read = self.begin_read(ino, 0, len)?;
                let Some((file, span)) = read.to_fetch() else { return Ok(read.bytes) };
                (file.clone(), span.end, Some(read))
            }
        };
        let Answer::Bytes(bytes) = &*self.answer(Need::Bytes { file, len })? else { return Err(Errno::EIO.into()) };
        Ok(read.map_or_else(|| Ok(bytes.clone()), |read| read.fill(bytes, 0))?)
    }

    pub(in crate::workcopy) fn snapshot(&mut self, ino: Ino) -> FsResult<FileSnapshot> {
        let (revision, known_hash) = (self.node(ino)?.revision, self.entry(ino).and_then(|entry| entry.version()));
        let (size, data) = self.file(ino)?;
        let bytes = match *data {
            Data::Committed { .. } => Bytes::Committed(self.committed(ino)?.ok_or(Errno::EIO)?.into()),
            Data::Journal(ref extents) if extents.iter().all(|extent| self.journal.has_written(extent.position)) => {
                Bytes::Journal(self.journal.file(), extents.clone())
            }
            Data::Journal(_) => Bytes::Memory(self.read_local(ino, 0, size)?.into()),
            Data::Host(number) => Bytes::Host(self.host.snapshot(number, size)),
        };
        Ok(FileSnapshot { ino, revision, size, known_hash, bytes, underlay: self.underlay(ino).cloned() })
    }

    /// Remembers a hash that was taken without the lock, unless the file has changed meanwhile.
    pub(in crate::workcopy) fn note_hash(&mut self, file: &FileSnapshot, hash: Hash) {
        if self.node(file.ino).is_ok_and(|node| node.revision == file.revision && node.has_local_bytes()) {
            self.inodes.hashes.insert(file.ino, hash);
        }
    }

    pub(in crate::workcopy) fn new_host_file(&mut self) -> io::Result<NewHostFile> {
        self.host.create()
    }

    /// Readies a file for a change to the range `changed`, which keeps its first `kept` bytes. Gives its host file, if it
    /// has one afterwards.
    fn make_writable(
        &mut self,
        ino: Ino,
        kept: u64,
        changed: Range<u64>,
        needs_host: bool,
    ) -> FsResult<Option<Arc<File>>> {
        let (size, data) = self.file(ino)?;
        let kept = kept.min(size);
        let needs_host = needs_host || kept > JOURNAL_FILE;
        let number = match *data {
            Data::Host(number) if kept > 0 || needs_host => {
                self.mark_node(ino);
                number
            }
            Data::Journal(ref extents) if !needs_host && (extents.len() < JOURNAL_EXTENTS || kept == 0) => {
                self.mark_node(ino);
                return Ok(None);
            }
            _ if needs_host => self.move_to_host_file(ino, kept)?,
            _ => {
                self.move_to_journal(ino, kept)?;
                return Ok(None);
            }
        };
        Ok(Some(self.host.get_for_change(number, changed)?))
    }

    /// This also joins up a file that has come in too many pieces.
    fn move_to_journal(&mut self, ino: Ino, len: u64) -> FsResult<()> {
        let bytes = self.read_start(ino, len)?;
        if len > 0 {
            self.journal.reserve(SLACK + 2 * JOURNAL_FILE)?;
        }
        self.mark_node(ino);
        self.emit(Record::Data { ino, data: Data::Journal(SmallVec::new()) });
        self.emit_with(Record::Write { ino, offset: 0, len }, &bytes);
        Ok(())
    }

    fn move_to_host_file(&mut self, ino: Ino, len: u64) -> FsResult<u64> {
        // Bytes that have been synced must not become less durable by moving.
        let durable = self.node(ino)?.synced && len > 0;
        let number = match self.committed(ino)? {
            Some(file) if len > COPIED_WHOLE => return self.lay_over(ino, file),
            Some(file) if len > 0 => {
                let answer = self.answer(Need::CopyUp { file, len, durable })?;
                let Answer::CopyUp(copy) = &*answer else { return Err(Errno::EIO.into()) };
                copy.keep()
            }
            _ => {
                let copy = self.host.create()?;
                for offset in (0..len).step_by(CHUNK as usize) {
                    copy.write_at(&self.read_local(ino, offset, CHUNK.min(len - offset))?, offset)?;
                }
                copy.set_len(len)?;
                if durable {
                    copy.sync()?;
                }
                copy.keep()
            }
        };
        self.mark_node(ino);
        self.emit(Record::Data { ino, data: Data::Host(number) });
        Ok(number)
    }

    /// Gives a committed file a host file that is all one hole. Nothing is fetched.
    fn lay_over(&mut self, ino: Ino, file: CommittedFile) -> FsResult<u64> {
        self.journal.upgrade()?;
        let host_file = self.host.create()?;
        host_file.set_len(file.size)?;
        let (number, whole) = (host_file.keep(), 0..file.size);
        self.mark_node(ino);
        self.emit(Record::Data { ino, data: Data::Host(number) });
        self.emit(Record::Overlay { ino, file, ranges: vec![whole] });
        Ok(number)
    }

    fn needs_patch(&self, ino: Ino, range: Range<u64>) -> bool {
        self.inodes.overlays.get(&ino).is_some_and(|overlay| overlay.needs_patch(&range))
    }

    pub fn write(&mut self, ino: Ino, offset: u64, bytes: &[u8]) -> FsResult<()> {
        let (len, size) = (bytes.len() as u64, self.file(ino)?.0);
        let end = offset.checked_add(len).ok_or(Errno::EFBIG)?;
        let may_patch = self.needs_patch(ino, offset..end) || !self.node(ino)?.has_local_bytes();
        let written = self.edit(SLACK + if may_patch { len } else { len.min(JOURNAL_FILE) }, |table| {
            let kept = if offset == 0 && end >= size && !table.node(ino)?.has_local_bytes() { 0 } else { size };
            match table.make_writable(ino, kept, offset..end, end > JOURNAL_FILE)? {
                Some(file) => {
                    file.write_all_at(bytes, offset).inspect_err(|_| _ = file.set_len(size))?;
                    if table.needs_patch(ino, offset..end) {
                        table.emit_with(Record::Patch { ino, offset, len }, bytes);
                    }
                    table.emit(Record::Resize { ino, size: size.max(end) });
                }
                None => table.emit_with(Record::Write { ino, offset, len }, bytes),
            }
            table.touch(ino, Time::now())
        });
        match &written {
            Ok(()) => self.update_lost(ino, |lost| match lost {
                Some(lost) if offset <= lost.start => Some(lost.start.max(end)..lost.end),
                lost => lost,
            }),
            Err(FsError::Needs(_)) => {}
            // A file that could not be fetched is still just what was committed, and its writer has been told.
            Err(error @ FsError::Section(_))
                if error.errno() != Errno::ENOSPC && !self.node(ino)?.has_local_bytes() => {}
            // Many programs leave a short file behind when a write fails.
            Err(_) => self.note_lost_write(ino, offset..end),
        }
        written
    }

    /// Until this range is written again or cut off, the file counts as incomplete.
    pub fn note_lost_write(&mut self, ino: Ino, range: Range<u64>) {
        self.update_lost(ino, |lost| match lost {
            Some(lost) => Some(lost.start.min(range.start)..lost.end.max(range.end)),
            None => Some(range),
        });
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
            if let Some(file) = self.make_writable(ino, size, size..u64::MAX, size > JOURNAL_FILE)? {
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
            let changed = if how == Allocation::Zero { offset..end } else { 0..0 };
            let file = table.make_writable(ino, size, changed.clone(), true)?.ok_or(Errno::EIO)?;
            let punch =
                if how == Allocation::Zero { FallocateFlags::FALLOC_FL_PUNCH_HOLE } else { FallocateFlags::empty() };
            fallocate(&*file, punch | FallocateFlags::FALLOC_FL_KEEP_SIZE, offset as i64, len as i64)?;
            if table.needs_patch(ino, changed.clone()) {
                table.emit(Record::Cover { ino, range: changed });
            }
            if !keep_size && end > size {
                file.set_len(end)?;
            }
            table.emit(Record::Resize { ino, size: if keep_size { size } else { size.max(end) } });
            table.touch(ino, Time::now())?;
            Ok(())
        })
    }

    /// What it takes for an inode, and every name that leads to it, to survive power loss.
    pub(in crate::workcopy) fn durable(&mut self, ino: Ino) -> FsResult<Durable> {
        let file = self.host_sync(ino)?;
        Ok(Durable { file, journal: self.journal.sync_point()? })
    }

    pub(super) fn host_sync(&mut self, ino: Ino) -> FsResult<Option<HostSync>> {
        let node = self.inodes.node_mut(ino)?;
        // This must come before the sync: bytes that leave the journal while it runs are owed the same durability.
        node.synced = true;
        let Body::File { data: Data::Host(number), .. } = node.body else { return Ok(None) };
        Ok(Some(self.host.sync_point(number)?))
    }

    /// Any part of a file that could not be written out may later read as something else, so all of it counts as lost.
    pub(in crate::workcopy) fn note_failed_sync(&mut self, ino: Ino) {
        if let Ok((size, &Data::Host(number))) = self.file(ino)
            && self.host.has_failed(number)
        {
            self.update_lost(ino, |_| Some(0..size));
        }
    }
}
