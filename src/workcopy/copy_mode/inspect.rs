//! Looking at one name in a directory that other programs are changing.

use std::fs::File;
use std::io;

use nix::errno::Errno;
use nix::sys::stat::SFlag;

use super::Item;
use crate::base::beneath::{self, Dir, errno};
use crate::base::hash::Hash;
use crate::store::Entry;

pub(super) enum Found<T> {
    Is(T),
    /// There is no such name, or it is a socket or the like.
    Nothing,
    Unreadable,
    /// It became another kind of thing between two looks.
    Replaced,
}

impl<T> Found<T> {
    /// Tells the errors that a living directory causes from those of a failing system.
    pub(super) fn of(result: io::Result<T>) -> io::Result<Self> {
        match result {
            Ok(value) => Ok(Self::Is(value)),
            Err(error) => match errno(&error) {
                Errno::ENOENT => Ok(Self::Nothing),
                // Opening a file that another program holds a lease on gives `EAGAIN`.
                Errno::EACCES | Errno::EPERM | Errno::EAGAIN => Ok(Self::Unreadable),
                // In turn: no longer a directory, now a symlink, no longer a symlink, now a socket.
                Errno::ENOTDIR | Errno::ELOOP | Errno::EINVAL | Errno::ENXIO => Ok(Self::Replaced),
                _ => Err(error),
            },
        }
    }

    pub(super) fn and_then<U, E>(self, next: impl FnOnce(T) -> Result<Found<U>, E>) -> Result<Found<U>, E> {
        match self {
            Self::Is(value) => next(value),
            Self::Nothing => Ok(Found::Nothing),
            Self::Unreadable => Ok(Found::Unreadable),
            Self::Replaced => Ok(Found::Replaced),
        }
    }
}

/// Opens what was a regular file a moment ago. A directory or a FIFO opens as well, so the descriptor is checked.
pub(super) fn open_file(dir: &Dir, name: &str) -> io::Result<Found<File>> {
    Found::of(dir.file(name))?
        .and_then(|file| Ok(if file.metadata()?.is_file() { Found::Is(file) } else { Found::Replaced }))
}

/// A file is read only if its `stat` does not vouch for what is `known`.
pub(super) fn inspect(dir: &Dir, name: &str, known: Option<&Item>) -> io::Result<Found<Item>> {
    Found::of(dir.stat(name.as_bytes()))?.and_then(|stat| {
        let Some(stat) = stat else { return Ok(Found::Nothing) };
        let state = beneath::settled_state(&stat);
        let found = |entry| Ok(Found::Is(Item { entry, state }));
        match (beneath::file_type(&stat), known) {
            (SFlag::S_IFDIR, _) => Ok(Found::Is(Item { entry: Entry::Dir, state: None })),
            (_, Some(known)) if state.is_some() && known.state == state => found(known.entry.clone()),
            (SFlag::S_IFLNK, _) => {
                Found::of(dir.read_link(name))?.and_then(|target| found(Entry::Symlink { target: target.into() }))
            }
            (SFlag::S_IFREG, _) => open_file(dir, name)?.and_then(|file| {
                let (hash, size) = Hash::of_reader(file)?;
                found(Entry::File { hash, size, executable: beneath::is_executable(&stat) })
            }),
            _ => Ok(Found::Nothing),
        }
    })
}
