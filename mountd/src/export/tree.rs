//! Reaching paths of any length beneath a directory, without following a symlink.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{self, OFlag, OpenHow, ResolveFlag};
use nix::sys::stat::{Mode, mkdirat};
use section::base::disk::if_exists;
use section::base::limits::PATH_BYTES;

/// Paths are relative to its root, and separated by single slashes.
pub(super) struct Tree(OwnedFd);

/// Splits a path into its directory, which is empty at the top, and its name.
pub(super) fn split(path: &[u8]) -> (&[u8], &[u8]) {
    match path.iter().rposition(|byte| *byte == b'/') {
        Some(slash) => (&path[..slash], &path[slash + 1..]),
        None => (&[], path),
    }
}

fn open_beneath(dir: &OwnedFd, path: &[u8]) -> nix::Result<OwnedFd> {
    let how = OpenHow::new()
        .flags(OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC)
        .resolve(ResolveFlag::RESOLVE_BENEATH | ResolveFlag::RESOLVE_NO_SYMLINKS);
    fcntl::openat2(dir, if path.is_empty() { &b"."[..] } else { path }, how)
}

impl Tree {
    pub(super) fn open(root: &Path) -> io::Result<Self> {
        Ok(Self(fcntl::open(root, OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty())?))
    }

    /// The kernel takes a path of limited length, so a longer one is opened in pieces.
    pub(super) fn dir(&self, mut path: &[u8]) -> io::Result<OwnedFd> {
        let mut reached = None;
        while path.len() > PATH_BYTES {
            let (piece, _) = split(&path[..PATH_BYTES]);
            reached = Some(open_beneath(reached.as_ref().unwrap_or(&self.0), piece)?);
            path = &path[piece.len() + 1..];
        }
        Ok(open_beneath(reached.as_ref().unwrap_or(&self.0), path)?)
    }

    /// Opens a directory, making what is missing on the way.
    pub(super) fn make_dirs(&self, mut path: &[u8]) -> io::Result<OwnedFd> {
        let mut missing = Vec::new();
        let mut dir = loop {
            match if_exists(self.dir(path))? {
                Some(dir) => break dir,
                None if path.is_empty() => return Err(Errno::ENOENT.into()),
                None => {
                    let (above, name) = split(path);
                    missing.push(name);
                    path = above;
                }
            }
        };
        for name in missing.into_iter().rev() {
            mkdirat(&dir, name, Mode::from_bits_truncate(0o777))?;
            dir = open_beneath(&dir, name)?;
        }
        Ok(dir)
    }
}
