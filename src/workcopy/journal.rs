//! The append-only file that holds a working copy's metadata and small files.
//!
//! After a header it is a row of frames: a length, a CRC-32, and records. A frame counts whole or not at all, so a
//! change of any size is atomic. Space is allocated ahead, so that a full disk refuses an operation before it begins.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use parking_lot::Mutex;
use serde::Serialize;

use super::host_files::check_writeback;
use crate::Result;
use crate::base::disk;
use crate::base::error::Context;

const MAGIC: &[u8; 8] = b"SECTJNL2";
/// This version differs only in having no records for overlays.
const FIRST_MAGIC: &[u8; 8] = b"SECTJNL1";
/// The magic, then the length up to which the file is known to have reached the disk.
const HEADER: u64 = 16;
const FRAME_HEADER: usize = 8;
const GROWTH: u64 = 1 << 20;

pub(super) struct Journal {
    path: PathBuf,
    file: Arc<File>,
    end: u64,
    allocated: u64,
    /// The frame being built. It stays here if it cannot be written, and goes out before any other.
    frame: Vec<u8>,
    is_first_version: bool,
    on_disk: Arc<Mutex<OnDisk>>,
}

/// How much of the journal has reached the disk. Syncs take turns by its lock, because Linux reports a failed writeback
/// to only one of them.
struct OnDisk {
    /// The end of the last frame that was synced.
    end: u64,
    /// Before this position the kernel may hold pages that it failed to write, and that it now calls clean.
    doubtful_until: u64,
    /// The journal's directory, until the journal's name has been synced there.
    unsynced_dir: Option<PathBuf>,
}

/// Lets a sync run without the table's lock.
pub(super) struct SyncPoint {
    file: Arc<File>,
    end: u64,
    on_disk: Arc<Mutex<OnDisk>>,
}

impl SyncPoint {
    pub(super) fn read(&self, position: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(buffer, position)
    }

    /// Fails if the kernel has dropped pages that it could not write, so that reads no longer give what was written.
    pub(crate) fn check_intact(&self) -> io::Result<()> {
        let mut on_disk = self.on_disk.lock();
        if check_writeback(&self.file).is_err() {
            on_disk.doubtful_until = u64::MAX;
        }
        if on_disk.end < on_disk.doubtful_until {
            reread(&self.file, on_disk.end..self.end, |_, _| Ok(()))?;
        }
        Ok(())
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        let mut on_disk = self.on_disk.lock();
        if on_disk.end < self.end {
            if on_disk.end < on_disk.doubtful_until {
                // Only writing the frames again makes the kernel try again.
                reread(&self.file, on_disk.end..self.end, |frame, position| self.file.write_all_at(frame, position))?;
            }
            if let Err(error) = self.file.sync_data() {
                on_disk.doubtful_until = u64::MAX;
                return Err(error);
            }
            on_disk.end = self.end;
            self.file.write_all_at(&self.end.to_le_bytes(), MAGIC.len() as u64)?;
        }
        if let Some(dir) = &on_disk.unsynced_dir {
            File::open(dir)?.sync_all()?;
            on_disk.unsynced_dir = None;
        }
        Ok(())
    }
}

impl Journal {
    /// Starts an empty journal beside `path`. It takes that name at [`Self::install`], and no space until it is written to.
    pub(super) fn begin(path: &Path) -> Result<Self> {
        let draft = path.with_extension("new");
        let file = disk::open_private(&draft)?;
        file.set_len(0).at(&draft)?;
        Ok(Self::new(path, file, HEADER, OnDisk { end: 0, doubtful_until: 0, unsynced_dir: None }))
    }

    fn new(path: &Path, file: File, end: u64, on_disk: OnDisk) -> Self {
        let (file, on_disk) = (Arc::new(file), Arc::new(Mutex::new(on_disk)));
        Self { path: path.to_owned(), file, end, allocated: end, frame: Vec::new(), is_first_version: false, on_disk }
    }

    /// Makes a journal that was begun whole and durable.
    pub(super) fn finish(&mut self) -> io::Result<()> {
        self.file.write_all_at(&[*MAGIC, [0; 8]].concat(), 0)?;
        self.sync()
    }

    /// Gives a finished journal its name. An `Err` leaves the old one in force. The next sync makes the name durable.
    pub(super) fn install(&mut self) -> Result<()> {
        std::fs::rename(self.path.with_extension("new"), &self.path).at(&self.path)?;
        self.on_disk.lock().unsynced_dir = self.path.parent().map(Path::to_owned);
        Ok(())
    }

    /// Removes what [`Self::begin`] made, if it was never installed.
    pub(crate) fn abandon(path: &Path) -> Result<()> {
        disk::if_exists(std::fs::remove_file(path.with_extension("new"))).map(drop).at(path)
    }

    /// Gives each whole frame to `replay`, with its position, and cuts off an unfinished tail.
    pub(super) fn open(path: &Path, mut replay: impl FnMut(&[u8], u64) -> Option<()>) -> Result<Self> {
        let file = disk::open_private(path)?;
        let length = file.metadata().at(path)?.len();
        let mut input = BufReader::with_capacity(1 << 16, &file);
        let (mut magic, mut synced) = ([0; 8], [0; 8]);
        if input.read_exact(&mut magic).and_then(|()| input.read_exact(&mut synced)).is_err()
            || ![MAGIC, FIRST_MAGIC].contains(&&magic)
        {
            return Err(disk::corrupt(path, "it is not a journal of a version that this release knows"));
        }
        let (mut end, mut body) = (HEADER, Vec::new());
        while next_frame(&mut input, length - end, &mut body).at(path)? {
            let position = end + FRAME_HEADER as u64;
            replay(&body, position)
                .ok_or_else(|| disk::corrupt(path, format_args!("the frame at byte {end} makes no sense")))?;
            end = position + body.len() as u64;
        }
        if end < u64::from_le_bytes(synced) {
            return Err(disk::corrupt(path, format_args!("it is damaged at byte {end}")));
        }
        // Frames beyond a torn one must not come back to life when new ones close the gap.
        file.set_len(end).at(path)?;
        // The last process may have died after a failed sync, or before it had synced the journal's name.
        let (synced, unsynced_dir) = (u64::from_le_bytes(synced).max(HEADER), path.parent().map(Path::to_owned));
        let journal = Self::new(path, file, end, OnDisk { end: synced, doubtful_until: end, unsynced_dir });
        Ok(Self { is_first_version: magic == *FIRST_MAGIC, ..journal })
    }

    /// This must come before a record that the first version lacks. Opening does not do it, so that it needs no write.
    pub(super) fn upgrade(&mut self) -> io::Result<()> {
        if self.is_first_version {
            self.file.write_all_at(MAGIC, 0)?;
            self.is_first_version = false;
        }
        Ok(())
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn len(&self) -> u64 {
        self.end + self.frame.len() as u64
    }

    /// Makes sure that `bytes` more can be written.
    pub(super) fn reserve(&mut self, bytes: u64) -> io::Result<()> {
        self.flush()?;
        let needed = self.end + bytes;
        if needed <= self.allocated {
            return Ok(());
        }
        let from = self.allocated.max(self.end);
        let grow = |to: u64| match fallocate(&*self.file, FallocateFlags::empty(), from as i64, (to - from) as i64) {
            Ok(()) | Err(Errno::EOPNOTSUPP) => Ok(to),
            Err(error) => Err(error),
        };
        self.allocated = grow(needed + GROWTH).or_else(|_| grow(needed))?;
        Ok(())
    }

    /// Adds to the current frame, and gives the position that `payload` will have.
    pub(super) fn append(&mut self, record: &impl Serialize, payload: &[u8]) -> u64 {
        if self.frame.is_empty() {
            self.frame.resize(FRAME_HEADER, 0);
        }
        // Writing to a vector cannot fail, and neither can encoding the table's records.
        let _ = postcard::to_io(record, &mut self.frame);
        let position = self.len();
        self.frame.extend_from_slice(payload);
        position
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        let Some((header, body)) = self.frame.split_first_chunk_mut::<FRAME_HEADER>() else { return Ok(()) };
        *header = frame_header(body)?;
        self.file.write_all_at(&self.frame, self.end)?;
        self.end += self.frame.len() as u64;
        self.frame.clear();
        self.frame.shrink_to(GROWTH as usize);
        Ok(())
    }

    pub(super) fn read(&self, position: u64, buffer: &mut [u8]) -> io::Result<()> {
        match position.checked_sub(self.end) {
            Some(at) => self.frame.get(at as usize..).unwrap_or_default().read_exact(buffer),
            None => self.file.read_exact_at(buffer, position),
        }
    }

    /// Says whether the payload at `position` is in the file, and not only in memory.
    pub(crate) fn has_written(&self, position: u64) -> bool {
        position < self.end
    }

    /// What has been written to it never changes, even after a compaction has taken its name.
    pub(super) fn file(&self) -> Arc<File> {
        self.file.clone()
    }

    pub(crate) fn sync_point(&mut self) -> io::Result<SyncPoint> {
        self.flush()?;
        Ok(SyncPoint { file: self.file.clone(), end: self.end, on_disk: self.on_disk.clone() })
    }

    pub(super) fn sync(&mut self) -> io::Result<()> {
        self.sync_point()?.sync()
    }

    /// The records of the frame that has not been written yet.
    pub(crate) fn unwritten(&self) -> &[u8] {
        self.frame.get(FRAME_HEADER..).unwrap_or_default()
    }
}

/// Gives each frame in `range` to `each`, with its header and its position. A frame that is not whole is `EIO`.
fn reread(file: &File, range: Range<u64>, mut each: impl FnMut(&[u8], u64) -> io::Result<()>) -> io::Result<()> {
    let (mut position, mut body) = (range.start, Vec::new());
    let mut input = BufReader::with_capacity(1 << 16, ReadAt { file, position });
    while position < range.end {
        if !next_frame(&mut input, range.end - position, &mut body)? {
            return Err(Errno::EIO.into());
        }
        each(&[&frame_header(&body)?[..], &body].concat(), position)?;
        position += (FRAME_HEADER + body.len()) as u64;
    }
    Ok(())
}

/// Reads on from a position, without moving the offset that all users of the descriptor share.
struct ReadAt<'a> {
    file: &'a File,
    position: u64,
}

impl Read for ReadAt<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.file.read_at(buffer, self.position)?;
        self.position += len as u64;
        Ok(len)
    }
}

fn frame_header(body: &[u8]) -> io::Result<[u8; FRAME_HEADER]> {
    let length = u32::try_from(body.len()).map_err(|_| Errno::EFBIG)?;
    let mut header = [0; FRAME_HEADER];
    header[..4].copy_from_slice(&length.to_le_bytes());
    header[4..].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
    Ok(header)
}

/// False at the end, or at a frame that was never completely written.
fn next_frame(input: &mut impl Read, remaining: u64, body: &mut Vec<u8>) -> io::Result<bool> {
    let (mut length, mut checksum) = ([0; 4], [0; 4]);
    let Some(room) = remaining.checked_sub(FRAME_HEADER as u64) else { return Ok(false) };
    input.read_exact(&mut length).and_then(|()| input.read_exact(&mut checksum))?;
    let length = u32::from_le_bytes(length);
    if length == 0 || u64::from(length) > room {
        return Ok(false);
    }
    body.resize(length as usize, 0);
    input.read_exact(body)?;
    Ok(crc32fast::hash(body) == u32::from_le_bytes(checksum))
}
