//! The control store: identities, policy, heads and events, in SQL.
//!
//! A back end supplies transactions and wake-ups. Each query is written once, in the dialect that SQLite and
//! PostgreSQL share, as a method of [`Tx`].

pub(crate) mod agents;
pub(crate) mod audit;
pub(crate) mod commits;
pub(crate) mod events;
pub(crate) mod filesystems;
pub(crate) mod leases;
pub(crate) mod objects;
mod path_changes;
pub mod policy;
mod postgres;
pub(crate) mod proposals;
mod removal;
pub(crate) mod shares;
pub(crate) mod snapshots;
mod sql;
mod sqlite;

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Receiver;

pub use sql::{Json, Row, Sql, Tx, Value};

use crate::base::ids::FsId;
use crate::config::Config;
use crate::{Error, Result};

/// Each entry takes a store from the version at its index to the next. Released entries never change.
const MIGRATIONS: &[&str] = &[include_str!("schema/1.sql"), include_str!("schema/2.sql")];

fn pending_migrations(version: usize) -> Result<&'static [&'static str]> {
    let newer =
        || sql::unavailable(format!("its version, {version}, is newer than this release")).next("upgrade Section");
    MIGRATIONS.get(version..).ok_or_else(newer)
}

const DATABASE_DOWN: &str = "database_down";

fn down(cause: impl std::fmt::Display) -> Error {
    sql::unavailable(cause).with(DATABASE_DOWN, true)
}

/// Says whether [`Control::open`] failed only because the database server is not up, so that waiting may help.
pub fn is_down(error: &Error) -> bool {
    error.detail(DATABASE_DOWN).is_some()
}

#[derive(Clone, Copy, Debug)]
pub enum Mode {
    /// One consistent snapshot.
    Read,
    /// Serialized with other writers, and durable on return.
    Write,
    /// This is a `Write` that also wakes those who watch the FS.
    Announce(FsId),
    /// A write that need not be serialized with others, and may be lost with the power.
    Hint,
}

pub trait Backend: Send + Sync {
    fn transact(&self, mode: Mode, work: &mut dyn FnMut(&dyn Sql) -> Result<()>) -> Result<()>;

    fn subscribe(&self, fs: FsId) -> Result<Wakeups>;

    /// Notes deliveries in the audit log, cheaply enough to do for every file read.
    fn spool(&self, entries: &[audit::AuditEntry]) -> Result<()>;

    /// Moves spooled entries into their table, if they are not there yet.
    fn drain_spool(&self) -> Result<()> {
        Ok(())
    }

    /// Lets go of what it keeps for an FS outside the tables, just before that FS's rows are deleted.
    fn forget(&self, _fs: FsId) -> Result<()> {
        Ok(())
    }
}

pub struct Wakeups {
    receiver: Receiver<()>,
    _watcher: Box<dyn Send>,
}

impl Wakeups {
    fn new(receiver: Receiver<()>, watcher: impl Send + 'static) -> Self {
        Self { receiver, _watcher: Box::new(watcher) }
    }

    /// Waits until there may be new events since the last call, and says whether that came before `timeout` ran out.
    pub fn wait(&self, timeout: Duration) -> bool {
        self.receiver.recv_timeout(timeout).is_ok()
    }
}

#[derive(Clone)]
pub struct Control(pub Arc<dyn Backend>);

impl Control {
    pub fn open(config: &Config) -> Result<Self> {
        Ok(Self(match &config.database {
            Some(url) => Arc::new(postgres::Postgres::open(url)?),
            None => Arc::new(sqlite::Sqlite::open(&config.path)?),
        }))
    }

    pub fn run<T>(&self, mode: Mode, work: impl FnOnce(&Tx<'_>) -> Result<T>) -> Result<T> {
        let (mut work, mut outcome) = (Some(work), None);
        self.0.transact(mode, &mut |sql| {
            outcome = work.take().map(|work| work(&Tx(sql))).transpose()?;
            Ok(())
        })?;
        outcome.ok_or_else(|| sql::unavailable("a transaction did not run"))
    }

    pub fn read<T>(&self, work: impl FnOnce(&Tx<'_>) -> Result<T>) -> Result<T> {
        self.run(Mode::Read, work)
    }
}
