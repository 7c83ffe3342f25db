//! A directory as a scan sees it.

use std::io::{self, Read};

use nix::errno::Errno;
use nix::sys::stat::SFlag;

use crate::base::beneath::{Dir, errno, file_type, is_executable, settled_state};
use crate::source::Found;
use crate::source::scan::{Folder, Probe};
use crate::store::Entry;

impl Folder for Dir {
    const HOLDS_EMPTY_DIRS: bool = true;

    fn names(&self) -> io::Result<Vec<Vec<u8>>> {
        Dir::names(self)
    }

    fn probe(&self, name: &[u8]) -> io::Result<Option<Probe>> {
        Ok(self.stat(name)?.map(|stat| match file_type(&stat) {
            SFlag::S_IFDIR => Probe::Dir,
            SFlag::S_IFREG | SFlag::S_IFLNK => Probe::Leaf(settled_state(&stat)),
            _ => Probe::Special,
        }))
    }

    fn examine(&self, name: &str, _: Option<&Entry>) -> io::Result<Option<Found>> {
        let Some(stat) = self.stat(name.as_bytes())? else { return Ok(None) };
        Ok(match file_type(&stat) {
            SFlag::S_IFDIR => Some(Found::Dir),
            SFlag::S_IFLNK => match self.read_link(name) {
                Ok(target) => Some(Found::Symlink(target.into())),
                // It has gone, or is no symlink any more.
                Err(error) if matches!(errno(&error), Errno::ENOENT | Errno::EINVAL) => None,
                Err(error) => return Err(error),
            },
            SFlag::S_IFREG => {
                Some(Found::File { size: stat.st_size as u64, executable: is_executable(&stat), hash: None })
            }
            _ => None,
        })
    }

    fn folder(&self, name: &str) -> io::Result<Self> {
        self.dir(name)
    }

    fn check_readable(&self, name: &str) -> io::Result<()> {
        Dir::check_readable(self, name)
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
