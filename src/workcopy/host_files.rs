//! The files beside the journal that hold a working copy's large files.

use std::collections::HashSet;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use quick_cache::unsync::Cache;

use crate::base::disk::if_exists;
use crate::base::error::Context;

/// With their journal gone, the files in `dir` have no names, but may be the only copy of somebody's work.
pub fn set_aside(dir: &Path, kept: &Path) -> crate::Result<()> {
    if if_exists(fs::read_dir(dir)).at(dir)?.is_some_and(|mut entries| entries.next().is_some()) {
        fs::rename(dir, kept).at(dir)?;
        tracing::warn!("the large files of a journal that is gone are kept in {}", kept.display());
    }
    Ok(())
}

pub struct HostFiles {
    dir: PathBuf,
    open: Cache<u64, Arc<File>>,
    next: u64,
    /// No longer used, but kept until the journal that says so has reached the disk.
    pub retired: Vec<u64>,
    /// Some file was made since the directory was last synced.
    unsynced_names: bool,
}

impl HostFiles {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, open: Cache::new(64), next: 0, retired: Vec::new(), unsynced_names: true }
    }

    pub fn path(&self, number: u64) -> PathBuf {
        self.dir.join(number.to_string())
    }

    /// Retires whatever is on disk and not in `used`.
    pub fn reconcile(&mut self, used: &HashSet<u64>) -> io::Result<()> {
        let mut found = Vec::new();
        for entry in fs::read_dir(&self.dir)? {
            found.extend(entry?.file_name().to_str().and_then(|name| name.parse::<u64>().ok()));
        }
        self.next = found.iter().chain(used).max().map_or(0, |highest| highest + 1);
        self.retired = found.into_iter().filter(|number| !used.contains(number)).collect();
        Ok(())
    }

    pub fn create(&mut self) -> io::Result<(u64, Arc<File>)> {
        self.next += 1;
        self.unsynced_names = true;
        Ok((self.next - 1, self.get(self.next - 1)?))
    }

    pub fn get(&mut self, number: u64) -> io::Result<Arc<File>> {
        if let Some(file) = self.open.get(&number) {
            return Ok(file.clone());
        }
        let file = OpenOptions::new()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(self.path(number))?;
        let file = Arc::new(file);
        self.open.insert(number, file.clone());
        Ok(file)
    }

    /// What must be synced for this file to survive power loss.
    pub fn files_to_sync(&mut self, number: u64) -> io::Result<Vec<Arc<File>>> {
        let dir = self.unsynced_names.then(|| File::open(&self.dir).map(Arc::new)).transpose()?;
        self.unsynced_names = false;
        Ok([self.get(number)?].into_iter().chain(dir).collect())
    }

    pub fn remove(&mut self, number: u64) -> io::Result<()> {
        self.open.remove(&number);
        if_exists(fs::remove_file(self.path(number))).map(drop)
    }
}
