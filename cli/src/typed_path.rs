//! Paths as users type them, and the working copies that they lie in.

use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use section::base::error::Context;
use section::client::mounts::MountRecord;
use section::{Error, RepoPath, Result};

/// A shell that stands in a mount which has since been replaced has no working directory, but still knows its name.
pub(crate) fn current_dir() -> Result<PathBuf> {
    let named = || std::env::var_os("PWD").map(PathBuf::from).filter(|dir| dir.is_absolute());
    std::env::current_dir().or_else(|cause| named().ok_or(cause)).doing("the current directory")
}

/// Makes a path absolute and resolves its symlinks, except inside working copies: those may be dead, and there a
/// symlink is content. The path need not exist.
pub(crate) fn resolve(typed: &Path, mounts: &[MountRecord]) -> Result<PathBuf> {
    let whole = if typed.is_absolute() { typed.to_owned() } else { current_dir()?.join(typed) };
    let mut path = PathBuf::new();
    for component in whole.components() {
        match component {
            Component::ParentDir => _ = path.pop(),
            _ => path.push(component),
        }
        if copy_around(&path, mounts).is_none() && path.is_symlink() {
            path = path.canonicalize().unwrap_or(path);
        }
    }
    Ok(path)
}

pub(crate) fn copy_around<'a>(path: &Path, mounts: &'a [MountRecord]) -> Option<&'a MountRecord> {
    mounts.iter().find(|record| record.attached && path.starts_with(&record.local_root))
}

/// Returns the path in the FS whose files are at `root`. One typed outside of `root` is taken from the FS's own root.
pub(crate) fn within(typed: &Path, root: Option<&Path>, mounts: &[MountRecord]) -> Result<RepoPath> {
    let resolved = resolve(typed, mounts)?;
    if let Some(inside) = root.and_then(|root| resolved.strip_prefix(root).ok()) {
        return RepoPath::from_bytes(inside.as_os_str().as_bytes());
    }
    if typed.components().any(|part| matches!(part, Component::RootDir | Component::ParentDir)) {
        return Err(Error::invalid(format!("{} is outside the FS", typed.display())).next("name a path inside it"));
    }
    let from_root: PathBuf = typed.components().filter(|part| *part != Component::CurDir).collect();
    RepoPath::from_bytes(from_root.as_os_str().as_bytes())
}
