//! The control store: identities, policy, heads and events, in SQL.
//!
//! A back end supplies transactions and wake-ups. Each query is written once, in the dialect that SQLite and
//! PostgreSQL share, as a method of [`Tx`].

pub mod agents;
pub mod audit;
pub mod commits;
pub mod events;
pub mod filesystems;
pub mod policy;
pub mod shares;
mod sql;
pub mod sqlite;

use std::time::Duration;

pub use sql::{Json, Row, Sql, Tx, Value};

use crate::Result;
use crate::base::ids::FsId;

/// Each entry takes a store from the version at its index to the next. Released entries never change.
const MIGRATIONS: &[&str] = &[include_str!("schema/1.sql")];

#[derive(Clone, Copy, Debug)]
pub enum Mode {
    /// One consistent snapshot.
    Read,
    /// Serialized with other writers, and durable on return.
    Write,
    /// Like `Write`, and wakes those who watch this FS.
    Announce(FsId),
    /// Like `Write`, but may be lost with the power. For marks that only save work.
    Hint,
}

pub trait Backend: Send + Sync {
    fn transact(&self, mode: Mode, work: &mut dyn FnMut(&dyn Sql) -> Result<()>) -> Result<()>;

    fn subscribe(&self, fs: FsId) -> Result<Box<dyn Wakeups>>;

    /// Notes a delivery in the audit log, cheaply enough to do for every file read.
    fn spool(&self, entry: &audit::AuditEntry) -> Result<()>;

    /// Moves spooled entries into their table.
    fn drain_spool(&self) -> Result<()>;
}

pub trait Wakeups: Send {
    /// Returns once there may be new events since the last call, or after `patience`.
    fn wait(&mut self, patience: Option<Duration>);
}

pub struct Control(pub Box<dyn Backend>);

impl Control {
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
