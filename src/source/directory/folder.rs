//! A directory as a scan sees it.

use std::io::{self, Read};

use nix::errno::Errno;
use nix::sys::stat::{FileStat, SFlag};

use super::beneath::{Dir, errno, file_type, is_executable};
use crate::base::hash::Hash;
use crate::base::time;
use crate::source::Found;
use crate::source::scan::{Folder, Probe};
use crate::store::Entry;

/// `None` while a later write could still get the same timestamp.
fn state(stat: &FileStat) -> Option<u128> {
    let tick = if stat.st_ctime_nsec == 0 { 2000 } else { 20 };
    let settled = stat.st_ctime * 1000 + stat.st_ctime_nsec / 1_000_000 + tick < time::now();
    let fields =
        [stat.st_ino as i64, stat.st_size, stat.st_mtime, stat.st_mtime_nsec, stat.st_ctime, stat.st_ctime_nsec];
    settled.then(|| u128::from_le_bytes(Hash::of(fields.map(i64::to_le_bytes).as_flattened()).truncated()))
}

impl Folder for Dir {
    const HOLDS_EMPTY_DIRS: bool = true;

    fn names(&self) -> io::Result<Vec<Vec<u8>>> {
        Dir::names(self)
    }

    fn probe(&self, name: &[u8]) -> io::Result<Option<Probe>> {
        Ok(self.stat(name)?.map(|stat| match file_type(&stat) {
            SFlag::S_IFDIR => Probe::Dir,
            SFlag::S_IFREG | SFlag::S_IFLNK => Probe::Leaf(state(&stat)),
            _ => Probe::Special,
        }))
    }

    fn examine(&self, name: &str, _: Option<&Entry>) -> io::Result<Option<Found>> {
        let Some(stat) = self.stat(name.as_bytes())? else { return Ok(None) };
        Ok(match file_type(&stat) {
            SFlag::S_IFDIR => Some(Found::Dir),
            SFlag::S_IFLNK => Some(Found::Symlink(self.read_link(name)?.into())),
            SFlag::S_IFREG => {
                Some(Found::File { size: stat.st_size as u64, executable: is_executable(&stat), hash: None })
            }
            _ => None,
        })
    }

    fn folder(&self, name: &str) -> io::Result<Self> {
        self.dir(name)
    }

    fn read(&self, path: &str) -> io::Result<Option<impl Read>> {
        match self.file(path) {
            Ok(file) => Ok(file.metadata()?.is_file().then_some(file)),
            Err(error) if matches!(errno(&error), Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP | Errno::ENXIO) => {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}
