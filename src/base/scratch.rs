//! Directories that last only while a process holds them. Whatever a dead one left can be told from work in progress.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::disk::{self, if_exists};
use super::error::{Context, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Freed {
    pub count: u64,
    pub bytes: u64,
}

impl Freed {
    pub fn note(&mut self, bytes: u64) {
        *self = *self + Self { count: 1, bytes };
    }
}

impl std::ops::Add for Freed {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { count: self.count + other.count, bytes: self.bytes + other.bytes }
    }
}

fn is_linked(dir: &File) -> std::io::Result<bool> {
    Ok(dir.metadata()?.nlink() > 0)
}

/// Makes the directory if need be. No sweep takes it while the file is open.
pub(crate) fn hold(dir: &Path) -> Result<File> {
    loop {
        disk::create_private_dir(dir)?;
        // A sweep may take it between its making and the lock.
        if let Some(held) = if_exists(File::open(dir)).at(dir)?
            && held.lock_shared().and_then(|()| is_linked(&held)).at(dir)?
        {
            return Ok(held);
        }
    }
}

fn size_of(path: &Path) -> u64 {
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    entries
        .filter_map(|it| it.metadata().ok().map(|found| if found.is_dir() { size_of(&it.path()) } else { found.len() }))
        .sum()
}

/// Removes the directories in `parent` that nobody holds.
pub(crate) fn sweep(parent: &Path, is_spared: impl Fn(&Path) -> bool) -> Result<Freed> {
    let mut freed = Freed::default();
    for entry in if_exists(fs::read_dir(parent)).at(parent)?.into_iter().flatten() {
        let dir = entry.at(parent)?.path();
        if let Some(held) = if_exists(File::open(&dir)).at(&dir)?
            && held.try_lock().is_ok()
            && is_linked(&held).at(&dir)?
            && !is_spared(&dir)
        {
            freed.note(size_of(&dir));
            disk::remove_tree(&dir)?;
        }
    }
    Ok(freed)
}
