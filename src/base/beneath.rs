//! File access that never follows a symlink and never leaves its root.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{self, AtFlags, OFlag, OpenHow, RenameFlags, ResolveFlag};
use nix::libc;
use nix::sys::stat::{self, FileStat, Mode, SFlag};
use nix::unistd::{self, UnlinkatFlags};

use super::disk::if_exists;
use super::hash::Hash;
use super::path::split;
use super::time;

/// An open directory. Arguments called `name` are single segments; those called `path` may be deeper.
pub struct Dir(OwnedFd);

pub fn file_type(stat: &FileStat) -> SFlag {
    SFlag::from_bits_truncate(stat.st_mode) & SFlag::S_IFMT
}

pub fn is_executable(stat: &FileStat) -> bool {
    stat.st_mode & 0o100 != 0
}

/// Sets or clears the right to run a file. When it is set, whoever may read the file gets it.
pub(crate) fn with_executable(mode: u32, executable: bool) -> u32 {
    if executable == (mode & 0o100 != 0) {
        mode
    } else if executable {
        mode | 0o100 | ((mode & 0o044) >> 2)
    } else {
        mode & !0o111
    }
}

/// Identifies a file as it is now. Gives `None` while a later write could still get the same timestamp.
pub(crate) fn settled_state(stat: &FileStat) -> Option<u128> {
    let tick = if stat.st_ctime_nsec == 0 { 2000 } else { 20 };
    let settled = stat.st_ctime * 1000 + stat.st_ctime_nsec / 1_000_000 + tick < time::now();
    let fields =
        [stat.st_ino as i64, stat.st_size, stat.st_mtime, stat.st_mtime_nsec, stat.st_ctime, stat.st_ctime_nsec];
    settled.then(|| u128::from_le_bytes(Hash::of(fields.map(i64::to_le_bytes).as_flattened()).truncated()))
}

impl Dir {
    pub fn open(root: &Path) -> io::Result<Self> {
        Ok(Self(fcntl::open(root, OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty())?))
    }

    fn open_at(&self, path: &str, flags: OFlag, mode: u32) -> io::Result<OwnedFd> {
        let how = OpenHow::new()
            .flags(flags | OFlag::O_CLOEXEC)
            .mode(Mode::from_bits_truncate(mode))
            .resolve(ResolveFlag::RESOLVE_BENEATH | ResolveFlag::RESOLVE_NO_SYMLINKS);
        Ok(fcntl::openat2(&self.0, if path.is_empty() { "." } else { path }, how)?)
    }

    pub fn dir(&self, path: &str) -> io::Result<Self> {
        self.open_at(path, OFlag::O_DIRECTORY, 0).map(Self)
    }

    /// Gives `None` if anything on the way is missing, a file or a symlink.
    pub(crate) fn dir_if_real(&self, path: &str) -> io::Result<Option<Self>> {
        match self.dir(path) {
            Err(error) if matches!(errno(&error), Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Opens a directory, making what is missing on the way.
    pub fn make_dirs(&self, path: &str) -> io::Result<Self> {
        if let Some(dir) = if_exists(self.dir(path))? {
            return Ok(dir);
        }
        if path.is_empty() {
            return Err(Errno::ENOENT.into());
        }
        let (above, name) = split(path);
        let parent = self.make_dirs(above)?;
        match stat::mkdirat(&parent.0, name, Mode::from_bits_truncate(0o777)) {
            Ok(()) | Err(Errno::EEXIST) => parent.dir(name),
            Err(error) => Err(error.into()),
        }
    }

    /// Does not block on a FIFO that took a file's place.
    pub fn file(&self, path: &str) -> io::Result<File> {
        self.open_at(path, OFlag::O_RDONLY | OFlag::O_NONBLOCK, 0).map(File::from)
    }

    pub fn create(&self, name: &str, mode: u32) -> io::Result<File> {
        self.open_at(name, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL, mode).map(File::from)
    }

    pub fn symlink(&self, name: &str, target: &[u8]) -> io::Result<()> {
        Ok(unistd::symlinkat(target, &self.0, name)?)
    }

    pub(crate) fn link_from(&self, file: &Path, name: &str) -> io::Result<()> {
        Ok(unistd::linkat(fcntl::AT_FDCWD, file, &self.0, name, AtFlags::empty())?)
    }

    /// A symlink is linked itself, and not followed.
    pub(crate) fn link(&self, name: &str, to: &Self, new_name: &str) -> io::Result<()> {
        Ok(unistd::linkat(&self.0, name, &to.0, new_name, AtFlags::empty())?)
    }

    pub fn stat(&self, name: &[u8]) -> io::Result<Option<FileStat>> {
        if_exists(stat::fstatat(&self.0, name, AtFlags::AT_SYMLINK_NOFOLLOW))
    }

    /// The kernel grants a read lease only while nobody has the file open or mapped for writing. It grants none on
    /// another user's file either, and then the answer is yes, which loses nothing.
    pub(crate) fn may_be_open_for_writing(&self, name: &str) -> bool {
        const F_SETSIG: libc::c_int = 10;
        let Ok(file) = self.file(name) else { return true };
        // SAFETY: both calls take an open descriptor and a number, and touch no memory. The lease ends when `file` is
        // closed. A program that opens the file before then causes SIGURG, which is ignored, and not a fatal SIGIO.
        unsafe {
            libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG) != 0
                || libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) != 0
        }
    }

    pub(crate) fn check_readable(&self, name: &str) -> io::Result<()> {
        Ok(unistd::faccessat(&self.0, name, unistd::AccessFlags::R_OK, AtFlags::empty())?)
    }

    pub fn read_link(&self, name: &str) -> io::Result<Vec<u8>> {
        Ok(fcntl::readlinkat(&self.0, name)?.into_vec())
    }

    pub fn names(&self) -> io::Result<Vec<Vec<u8>>> {
        let mut listing = nix::dir::Dir::from_fd(self.dir("")?.0)?;
        let names = listing.iter().map(|entry| Ok(entry?.file_name().to_bytes().to_vec()));
        names.filter(|name: &io::Result<Vec<u8>>| !matches!(name.as_deref(), Ok(b"." | b".."))).collect()
    }

    pub fn rename(&self, name: &str, to: &Self, new_name: &str, flags: RenameFlags) -> io::Result<()> {
        Ok(fcntl::renameat2(&self.0, name, &to.0, new_name, flags)?)
    }

    pub fn unlink(&self, name: &str) -> io::Result<()> {
        if_exists(unistd::unlinkat(&self.0, name, UnlinkatFlags::NoRemoveDir)).map(drop)
    }

    /// Says whether the directory was empty, and so is gone.
    pub fn remove_dir(&self, name: &str) -> io::Result<bool> {
        match unistd::unlinkat(&self.0, name, UnlinkatFlags::RemoveDir) {
            Ok(()) => Ok(true),
            Err(Errno::ENOTEMPTY | Errno::EEXIST) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    pub fn sync(&self) -> io::Result<()> {
        Ok(unistd::fsync(&self.0)?)
    }

    pub(crate) fn sync_filesystem(&self) -> io::Result<()> {
        Ok(unistd::syncfs(self.0.as_fd())?)
    }
}

pub fn errno(error: &io::Error) -> Errno {
    Errno::from_raw(error.raw_os_error().unwrap_or_default())
}
