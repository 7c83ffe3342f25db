//! A working copy: an inode table over a base commit, plus local changes in a journal. No FUSE in here.
//!
//! Lock order: `verbs`, `mirror`, then `table`. Nothing waits on the kernel while holding `table`, which every file operation
//! needs.

mod copy_mode;
mod host_files;
mod journal;
pub mod node;
pub mod table;
pub mod upstream;
pub mod verbs;

use std::fs::File;
use std::path::Path;
use std::sync::Weak;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard, RwLock};

use self::copy_mode::Mirror;
use self::table::Table;
use self::upstream::Upstream;
use self::verbs::{Effect, IsCancelled};
use crate::base::disk;
use crate::base::error::Context;
use crate::base::ids::CommitId;
use crate::client::mounts::{Mode, MountRecord};
use crate::{Code, Error, Result};

pub struct WorkingCopy {
    pub record: MountRecord,
    pub upstream: Upstream,
    table: Mutex<Table>,
    /// Status, commit and sync take turns. File operations go on meanwhile.
    verbs: Mutex<()>,
    /// That of the verb whose turn it is. It is weak, so that a verb that panics does not keep its client's socket open.
    is_cancelled: RwLock<Option<Weak<IsCancelled>>>,
    /// Only while it is attached in copy mode.
    mirror: Option<Mutex<Mirror>>,
    /// What stands there only for a sandbox to mount on.
    mount_points: Mutex<Vec<crate::RepoPath>>,
    _owner: File,
}

/// Held by the one process that has a working copy open.
pub fn take_ownership(state_dir: &Path, patience: Duration) -> Result<Option<File>> {
    disk::lock(disk::open_private(&state_dir.join("owner.lock"))?, patience).at(state_dir)
}

impl WorkingCopy {
    /// `first_base` is where it starts if it has no journal yet.
    pub fn open(home: &crate::client::home::Home, record: MountRecord, first_base: Option<CommitId>) -> Result<Self> {
        let dir = record.state_dir(home);
        let busy = || Error::new(Code::MountBusy, "another process has this working copy open").next("try again");
        let owner = take_ownership(&dir, Duration::from_secs(10))?.ok_or_else(busy)?;
        let upstream = Upstream::new(record.connect(home)?, record.fs_id, &dir)?;
        let table = Table::open(&dir, upstream.clone(), first_base)?;
        let mirror = (record.attached && record.mode == Mode::Copy).then(|| Mirror::open(&record.local_root, &dir));
        Ok(Self {
            mirror: mirror.transpose()?.map(Mutex::new),
            record,
            upstream,
            table: Mutex::new(table),
            verbs: Mutex::default(),
            is_cancelled: RwLock::default(),
            mount_points: Mutex::default(),
            _owner: owner,
        })
    }

    pub fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock()
    }

    /// Takes in a change of rights, and frees what is no longer needed. Meant to be called about once a second.
    /// Gives way to a verb that takes long.
    pub fn maintain(&self) -> Result<()> {
        let sight = self.upstream.sight();
        let Some(_turn) = self.verbs.try_lock_for(Duration::from_millis(200)) else { return Ok(()) };
        // A failing disk must not keep a change of rights from showing.
        let tidied = self.table().tidy();
        self.table().follow_rights(sight)?;
        self.mirrored(Mirror::after, Effect::Looks).and(tidied)
    }

    fn mirrored(&self, step: fn(&mut Mirror, &mut Table, Effect) -> Result<()>, effect: Effect) -> Result<()> {
        self.mirror.iter().try_for_each(|mirror| step(&mut mirror.lock(), &mut self.table(), effect))
    }

    /// In copy mode, brings the directory and the table into step.
    pub fn settle(&self) -> Result<()> {
        self.mirrored(Mirror::before, Effect::Reads)
    }
}
