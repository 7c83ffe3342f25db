//! A working copy: an inode table over a base commit, plus local changes in a journal. No FUSE in here.
//!
//! The locks are taken in this order: `requests`, `plain_directory`, `table`. Every file operation needs `table`, so nothing waits on
//! the kernel, the authority or a merge while it holds that.

mod copy_mode;
mod error;
mod handlers;
mod host_files;
mod journal;
mod needs;
pub mod node;
mod overlay;
mod room;
mod shared_table;
mod snapshot;
pub mod table;
#[cfg(test)]
mod tests;
pub mod upstream;

use std::fs::File;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard, RwLock};

use self::copy_mode::PlainDirectory;
pub use self::error::{FsError, FsResult};
use self::handlers::Effect;
pub use self::handlers::{Handler, IsCancelled};
pub use self::overlay::PendingRead;
pub use self::room::RoomGuard;
pub use self::shared_table::SharedTable;
use self::table::Table;
use self::upstream::{AuthorityUpstream, Upstream};
use crate::base::disk;
use crate::base::error::Context;
use crate::base::ids::CommitId;
use crate::client::mounts::{Mode, MountRecord};
use crate::{Code, Error, Result};

pub struct WorkingCopy {
    pub record: MountRecord,
    pub upstream: Arc<AuthorityUpstream>,
    pub table: SharedTable,
    pub room: RoomGuard,
    /// Status, commit and sync take turns. File operations go on meanwhile.
    requests: Mutex<()>,
    /// This belongs to the running request. It is weak, so that a request that panics does not keep its client's socket open.
    is_cancelled: RwLock<Option<Weak<IsCancelled>>>,
    /// This is there only while the working copy is attached in copy mode.
    plain_directory: Option<Mutex<PlainDirectory>>,
    /// These paths stand there only for a sandbox to mount on.
    mount_points: Mutex<Vec<crate::RepoPath>>,
    /// It holds these snapshots, because it stands on them or did. This is `None` until the authority has been asked.
    held_snapshots: Mutex<Option<Vec<CommitId>>>,
    /// Until its base leaves this, no snapshot can have become needless.
    opened_on: Option<CommitId>,
    _owner: File,
}

/// Held by the one process that has a working copy open.
pub fn take_ownership(state_dir: &Path, timeout: Duration) -> Result<Option<File>> {
    disk::lock(disk::open_private(&state_dir.join("owner.lock"))?, timeout).at(state_dir)
}

impl WorkingCopy {
    /// `first_base` is where it starts if it has no journal yet.
    pub fn open(home: &crate::client::home::Home, record: MountRecord, first_base: Option<CommitId>) -> Result<Self> {
        let dir = record.state_dir(home);
        let busy = || Error::new(Code::MountBusy, "another process has this working copy open").next("try again");
        let owner = take_ownership(&dir, Duration::from_secs(10))?.ok_or_else(busy)?;
        let upstream = Arc::new(AuthorityUpstream::new(record.connect(home)?, record.fs_id, &dir)?);
        let table = SharedTable::new(Table::open(&dir, first_base)?, upstream.clone());
        let plain_directory =
            (record.attached && record.mode == Mode::Copy).then(|| PlainDirectory::open(&record.local_root, &dir));
        Ok(Self {
            plain_directory: plain_directory.transpose()?.map(Mutex::new),
            room: RoomGuard::new(record.room.is_some()),
            record,
            upstream,
            opened_on: table.base(),
            table,
            requests: Mutex::default(),
            is_cancelled: RwLock::default(),
            mount_points: Mutex::default(),
            held_snapshots: Mutex::default(),
            _owner: owner,
        })
    }

    /// This is for what needs nothing fetched.
    pub fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock()
    }

    /// Takes in a change of rights, and frees what is no longer needed. Meant to be called about once a second.
    /// Gives way to a request that takes long.
    pub fn maintain(&self) -> Result<()> {
        crate::store::block_cache::clear_if_idle();
        let scope = self.upstream.read_scope();
        let Some(_turn) = self.requests.try_lock_for(Duration::from_millis(200)) else { return Ok(()) };
        // A failing disk must not keep a change of rights from showing.
        let tidied = self.table.tidy();
        // With no answer just now, asking more would only hold up the requests.
        if scope.is_ok() && self.table.base() != self.opened_on {
            self.try_release_snapshots();
        }
        self.table.follow_scope(scope)?;
        self.step_plain_directory(PlainDirectory::after, Effect::Looks).and(tidied)
    }

    fn step_plain_directory(
        &self,
        step: fn(&mut PlainDirectory, &SharedTable, Effect) -> Result<()>,
        effect: Effect,
    ) -> Result<()> {
        match &self.plain_directory {
            Some(plain_directory) => step(&mut plain_directory.lock(), &self.table, effect),
            None => Ok(()),
        }
    }

    /// In copy mode, brings the directory and the table into step.
    pub fn settle(&self) -> Result<()> {
        self.step_plain_directory(PlainDirectory::before, Effect::Reads)
    }
}
