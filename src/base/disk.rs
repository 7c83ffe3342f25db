//! Small file operations with the durability and privacy that Section needs.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, BufWriter, IoSliceMut, Write};
use std::num::NonZero;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use rustix::fs::{Advice, fadvise};
use rustix::io::{ReadWriteFlags, preadv2};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::{Code, Context, Error, Result};

/// Turns "not found" into `None`.
pub fn if_exists<T, E: Into<io::Error>>(result: Result<T, E>) -> io::Result<Option<T>> {
    match result.map_err(Into::into) {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

pub fn create_private_dir(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).at(path)
}

/// Works like [`create_private_dir`], and the new directories survive power loss.
pub fn create_durable_dir(path: &Path) -> Result<()> {
    let missing = path.ancestors().take_while(|dir| !dir.exists()).count();
    create_private_dir(path)?;
    path.ancestors().skip(1).take(missing).try_for_each(sync_path)
}

/// Opens for reading and writing, and creates the file for its owner alone.
pub fn open_private(path: &Path) -> Result<File> {
    OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path).at(path)
}

pub(crate) fn sync_path(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).at(path)
}

/// Starts writing a file out. It promises nothing, so a failure is left for the sync that follows.
pub(crate) fn start_sync(file: &File) {
    // SAFETY: the call takes a descriptor, which is open, and touches no memory.
    unsafe { nix::libc::sync_file_range(file.as_raw_fd(), 0, 0, nix::libc::SYNC_FILE_RANGE_WRITE) };
}

/// Works like `read_exact_at`, and what has to come from the disk brings its surroundings along. A walk reads a pack's
/// files close together but out of order, which the kernel's own read-ahead does not follow.
pub(crate) fn read_with_neighbours(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    const AROUND: u64 = 512 << 10;
    // Not every filesystem can be asked this, and a real failure comes again below.
    let cached = preadv2(file, &mut [IoSliceMut::new(bytes)], offset, ReadWriteFlags::NOWAIT).unwrap_or(0);
    if cached < bytes.len() {
        for start in [offset, offset.saturating_sub(AROUND)] {
            // It is only advice.
            let _ = fadvise(file, start, NonZero::new(AROUND), Advice::WillNeed);
        }
    }
    file.read_exact_at(&mut bytes[cached..], offset + cached as u64)
}

/// Atomically and durably replaces a file that only its owner may read.
pub fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let dir = path.parent().unwrap_or(path);
    create_durable_dir(dir)?;
    let mut file = tempfile::NamedTempFile::new_in(dir).at(dir)?;
    let mut out = BufWriter::new(&mut file);
    write(&mut out).and_then(|()| out.flush()).at(path)?;
    drop(out);
    file.as_file().sync_all().at(path)?;
    file.persist(path).at(path)?;
    sync_path(dir)
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    replace(path, |out| Ok(serde_json::to_writer_pretty(out, value)?))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let Some(bytes) = if_exists(fs::read(path)).at(path)? else { return Ok(None) };
    serde_json::from_slice(&bytes).map_err(|cause| corrupt(path, cause))
}

pub(crate) fn corrupt(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::new(Code::CorruptLocalState, format!("{} cannot be read: {cause}", path.display()))
}

pub fn remove_tree(path: &Path) -> Result<()> {
    if_exists(fs::remove_dir_all(path)).map(drop).at(path)
}

/// Takes an exclusive `flock`, or gives `None` after `timeout`. The lock ends with the file, or with the process.
pub fn lock(file: File, timeout: Duration) -> io::Result<Option<File>> {
    match file.try_lock() {
        Ok(()) => return Ok(Some(file)),
        Err(TryLockError::Error(error)) => return Err(error),
        Err(TryLockError::WouldBlock) if timeout.is_zero() => return Ok(None),
        Err(TryLockError::WouldBlock) => {}
    }
    // `flock` has no timeout, and polling would be slow and unfair. A lock won too late is dropped with the message.
    let (won, waiting) = crossbeam_channel::bounded(0);
    std::thread::Builder::new().spawn(move || won.send(file.lock().map(|()| file)))?;
    waiting.recv_timeout(timeout).ok().transpose()
}

/// Says whether one is the other or lies beneath it, going by their names alone.
pub fn overlap(a: &Path, b: &Path) -> bool {
    a.starts_with(b) || b.starts_with(a)
}
