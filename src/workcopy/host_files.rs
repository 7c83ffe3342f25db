//! The files beside the journal that hold a working copy's large files.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use nix::errno::Errno;
use parking_lot::Mutex;
use quick_cache::unsync::Cache;

use super::journal::SyncPoint;
use super::snapshot::HostSnapshot;
use crate::base::disk::if_exists;
use crate::base::error::Context;
use crate::base::failpoint::failpoint;

/// With their journal gone, the files in `dir` have no names, but may be the only copy of somebody's work.
pub(crate) fn set_aside(dir: &Path, kept: &Path) -> crate::Result<()> {
    if if_exists(fs::read_dir(dir)).at(dir)?.is_some_and(|mut entries| entries.next().is_some()) {
        fs::rename(dir, kept).at(dir)?;
        tracing::warn!("the large files of a journal that is gone are kept in {}", kept.display());
    }
    Ok(())
}

/// Waits for the writeback that is under way, and gives an error that no sync has reported yet. It starts no writing.
pub(crate) fn check_writeback(file: &File) -> nix::Result<()> {
    // SAFETY: the call takes a descriptor, which is open, and touches no memory.
    let result = unsafe { nix::libc::sync_file_range(file.as_raw_fd(), 0, 0, nix::libc::SYNC_FILE_RANGE_WAIT_AFTER) };
    Errno::result(result).map(drop)
}

pub(super) struct HostFiles {
    dir: PathBuf,
    open: Cache<u64, Arc<File>>,
    next: u64,
    /// No longer used, but kept until the journal that says so has reached the disk.
    retired: Vec<u64>,
    snapshots: HashMap<u64, Vec<Weak<HostSnapshot>>>,
    /// Removed on purpose while the journal could not be written. Once retired, these need not wait for it.
    pub expendable: HashSet<u64>,
    /// How many names were made in the directory. Those that an earlier process made count as one.
    names_made: u64,
    /// How many of those are known to be on the disk.
    names_synced: Arc<Mutex<u64>>,
    /// Each file's first failed sync. It is kept apart from the descriptors, which come and go.
    failures: HashMap<u64, Arc<Mutex<Option<Errno>>>>,
}

/// Lets the sync of one file run without the table's lock.
pub(super) struct HostSync {
    file: Arc<File>,
    failure: Arc<Mutex<Option<Errno>>>,
    dir: PathBuf,
    names_made: u64,
    names_synced: Arc<Mutex<u64>>,
}

impl HostSync {
    pub(super) fn sync(&self) -> io::Result<()> {
        self.remembering_failure(|| nix::unistd::fdatasync(&*self.file))?;
        // A second sync waits here for the first, and tries for itself if that one failed.
        let mut names_synced = self.names_synced.lock();
        if *names_synced < self.names_made {
            File::open(&self.dir)?.sync_all()?;
            *names_synced = self.names_made;
        }
        Ok(())
    }

    /// Says whether the file was written out, after a `syncfs`. This spares the disk one flush for each file.
    pub(crate) fn check_written(&self) -> io::Result<()> {
        self.remembering_failure(|| check_writeback(&self.file))
    }

    /// Linux reports a failed writeback once and then calls the pages clean. So syncs take turns, and a failure stands.
    fn remembering_failure(&self, sync: impl FnOnce() -> nix::Result<()>) -> io::Result<()> {
        let mut failure = self.failure.lock();
        if failure.is_none() {
            *failure = sync().err();
        }
        match *failure {
            Some(errno) => Err(errno.into()),
            None => Ok(()),
        }
    }
}

/// A host file that is being filled. Unless it is kept, dropping it deletes it.
pub(super) struct NewHostFile {
    number: u64,
    path: PathBuf,
    sync: HostSync,
    is_kept: AtomicBool,
}

impl NewHostFile {
    /// Zeros stay holes, so [`Self::set_len`] must follow.
    pub(crate) fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        crate::base::sparse::write_at(&self.sync.file, bytes, offset)
    }

    pub(super) fn set_len(&self, len: u64) -> io::Result<()> {
        self.sync.file.set_len(len)
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.sync.sync()
    }

    pub(super) fn keep(&self) -> u64 {
        self.is_kept.store(true, Ordering::Relaxed);
        self.number
    }
}

impl Drop for NewHostFile {
    fn drop(&mut self) {
        if !*self.is_kept.get_mut() {
            // A descriptor may linger, so the space is freed first. The next start deletes whatever is left.
            let _ = self.sync.file.set_len(0);
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Retired files, which can be deleted without the table's lock.
pub(super) struct Retired {
    dir: PathBuf,
    journal: SyncPoint,
    numbers: Vec<u64>,
}

impl Retired {
    /// Gives their numbers, for [`HostFiles::forget`].
    pub(super) fn delete(self) -> crate::Result<Vec<u64>> {
        self.journal.sync().at(self.dir.with_file_name("journal"))?;
        failpoint("compact.retiring");
        for number in &self.numbers {
            let path = self.dir.join(number.to_string());
            if_exists(fs::remove_file(&path)).at(&path)?;
        }
        Ok(self.numbers)
    }
}

impl HostFiles {
    pub(super) fn new(dir: PathBuf) -> Self {
        Self {
            dir,
            open: Cache::new(64),
            next: 0,
            retired: Vec::new(),
            snapshots: HashMap::new(),
            expendable: HashSet::new(),
            names_made: 1,
            names_synced: Arc::default(),
            failures: HashMap::new(),
        }
    }

    pub(super) fn path(&self, number: u64) -> PathBuf {
        self.dir.join(number.to_string())
    }

    /// Retires whatever is on disk and not in `used`.
    pub(crate) fn reconcile(&mut self, used: &HashSet<u64>) -> io::Result<()> {
        let mut found = Vec::new();
        for entry in fs::read_dir(&self.dir)? {
            found.extend(entry?.file_name().to_str().and_then(|name| name.parse::<u64>().ok()));
        }
        self.next = found.iter().chain(used).max().map_or(0, |highest| highest + 1);
        self.retired = found.into_iter().filter(|number| !used.contains(number)).collect();
        Ok(())
    }

    pub(super) fn create(&mut self) -> io::Result<NewHostFile> {
        let number = self.next;
        self.next += 1;
        Ok(NewHostFile { number, path: self.path(number), sync: self.sync_point(number)?, is_kept: false.into() })
    }

    pub(super) fn snapshot(&mut self, number: u64, size: u64) -> Arc<HostSnapshot> {
        let snapshot = Arc::new(HostSnapshot::new(self.path(number), size));
        let others = self.snapshots.entry(number).or_default();
        others.retain(|other| other.strong_count() > 0);
        others.push(Arc::downgrade(&snapshot));
        snapshot
    }

    fn has_snapshot(&self, number: u64) -> bool {
        self.snapshots.get(&number).is_some_and(|all| all.iter().any(|snapshot| snapshot.strong_count() > 0))
    }

    /// Gives the file once its snapshots have saved what `range` holds.
    pub(crate) fn get_for_change(&mut self, number: u64, range: Range<u64>) -> io::Result<Arc<File>> {
        let file = self.get(number)?;
        for snapshot in self.snapshots.get(&number).into_iter().flatten().filter_map(Weak::upgrade) {
            snapshot.save(&file, range.clone());
        }
        Ok(file)
    }

    pub(super) fn get(&mut self, number: u64) -> io::Result<Arc<File>> {
        if let Some(file) = self.open.get(&number) {
            return Ok(file.clone());
        }
        let (path, mut options) = (self.path(number), OpenOptions::new());
        options.read(true).write(true).mode(0o600);
        let file = match if_exists(options.open(&path))? {
            Some(file) => file,
            // It is new, or power loss took its name.
            None => {
                self.names_made += 1;
                options.create_new(true).open(&path)?
            }
        };
        let file = Arc::new(file);
        self.open.insert(number, file.clone());
        Ok(file)
    }

    /// What must be synced for this file to survive power loss.
    pub(crate) fn sync_point(&mut self, number: u64) -> io::Result<HostSync> {
        let file = self.get(number)?;
        Ok(HostSync {
            file,
            failure: self.failures.entry(number).or_default().clone(),
            dir: self.dir.clone(),
            names_made: self.names_made,
            names_synced: self.names_synced.clone(),
        })
    }

    pub(crate) fn has_failed(&self, number: u64) -> bool {
        self.failures.get(&number).is_some_and(|failure| failure.lock().is_some())
    }

    pub(crate) fn retire(&mut self, number: u64) {
        self.retired.push(number);
    }

    /// Gives the retired files that no snapshot needs. `journal` must hold the records that retired them.
    pub(crate) fn begin_deleting(&mut self, journal: SyncPoint) -> Option<Retired> {
        let numbers: Vec<u64> = self.retired.iter().copied().filter(|number| !self.has_snapshot(*number)).collect();
        for number in &numbers {
            // Closing a deleted file frees its blocks, which takes too long to do under the table's lock.
            self.open.remove(number);
        }
        (!numbers.is_empty()).then(|| Retired { dir: self.dir.clone(), journal, numbers })
    }

    pub(super) fn forget(&mut self, deleted: &[u64]) {
        for number in deleted {
            self.open.remove(number);
            self.failures.remove(number);
            self.expendable.remove(number);
            self.snapshots.remove(number);
        }
        let deleted: HashSet<&u64> = deleted.iter().collect();
        self.retired.retain(|number| !deleted.contains(number));
    }

    /// Deletes the retired files that need not wait for the journal.
    pub(crate) fn delete_expendable(&mut self) -> io::Result<()> {
        for number in self.expendable.clone() {
            if self.retired.contains(&number) && !self.has_snapshot(number) {
                if_exists(fs::remove_file(self.path(number)))?;
                self.forget(&[number]);
            }
        }
        Ok(())
    }
}
