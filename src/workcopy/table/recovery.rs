//! Opening a table: replaying its journal, and mending what a dead daemon left.

use std::collections::HashSet;
use std::io;
use std::path::Path;

use super::Table;
use super::inodes::Inodes;
use super::record::Record;
use crate::Result;
use crate::base::disk;
use crate::base::error::Context;
use crate::base::ids::CommitId;
use crate::workcopy::host_files::{HostFiles, set_aside};
use crate::workcopy::journal::Journal;
use crate::workcopy::node::{Attr, Body, Data, Extra, Ino, Time};

fn default_attr() -> Attr {
    let umask = nix::sys::stat::umask(nix::sys::stat::Mode::empty());
    nix::sys::stat::umask(umask);
    let (uid, gid, now) = (nix::unistd::geteuid().as_raw(), nix::unistd::getegid().as_raw(), Time::now());
    Attr { perm: 0o777 & !(umask.bits() as u16), uid, gid, atime: now, mtime: now, ctime: now }
}

impl Table {
    /// The table starts at `first_base` if `dir` holds no journal yet.
    pub(in crate::workcopy) fn open(dir: &Path, first_base: Option<CommitId>) -> Result<Self> {
        let (path, data) = (dir.join("journal"), dir.join("data"));
        if !path.exists() {
            set_aside(&data, &dir.with_extension(format!("orphaned-{}", crate::base::time::now())))?;
        }
        disk::create_private_dir(&data)?;
        let mut table = Self {
            inodes: Inodes::new(first_base, default_attr()),
            conflicts: Default::default(),
            scope: Default::default(),
            invalidations: Default::default(),
            journal: Journal::begin(&path)?,
            host: HostFiles::new(data),
            compaction: Default::default(),
            fetched: None,
            version: 0,
            moves: 0,
            is_paused: false,
        };
        if path.exists() {
            Journal::abandon(&path)?;
            table.journal = Journal::open(&path, |frame, position| table.replay(frame, position))?;
            let time = table.inodes.base_moved_at;
            table.inodes.defaults = Attr { atime: time, mtime: time, ctime: time, ..table.inodes.defaults };
            if !table.inodes.is_a_tree() {
                return Err(disk::corrupt(&path, "its directories form a circle"));
            }
            table.recover().at(dir)?;
        } else {
            table.inodes.add_root();
            table.compact()?;
        }
        table.dir(Ino::ROOT).map_err(|_| disk::corrupt(&path, "it has no root"))?;
        Ok(table)
    }

    fn replay(&mut self, frame: &[u8], position: u64) -> Option<()> {
        let mut rest = frame;
        while !rest.is_empty() {
            let (record, after) = postcard::take_from_bytes::<Record>(rest).ok()?;
            let payload = if let Record::Write { len, .. } = record { len as usize } else { 0 };
            rest = after.get(payload..)?;
            self.apply(record, position + (frame.len() - after.len()) as u64)?;
        }
        Some(())
    }

    /// Drops what only the dead daemon's open files held, and sets each large file against its recorded size.
    fn recover(&mut self) -> io::Result<()> {
        for ino in self.inodes.iter().map(|(ino, _)| ino).collect::<Vec<_>>() {
            self.free_if_unused(ino);
        }
        let (mut used, mut cut_short) = (HashSet::new(), Vec::new());
        for (ino, node) in self.inodes.iter_mut() {
            node.synced = true;
            let Body::File { size, data: Data::Host(number) } = node.body else { continue };
            used.insert(number);
            let found = disk::if_exists(self.host.path(number).metadata())?.map_or(0, |found| found.len());
            if found < size {
                let extra = node.extra.as_deref().cloned().unwrap_or_default();
                cut_short.push(Record::Extra { ino, extra: Extra { lost: Some(0..size), ..extra } });
            } else if found > size {
                // A write that was never acknowledged must not show when the file grows.
                self.host.get(number)?.set_len(size)?;
            }
        }
        if !cut_short.is_empty() {
            for record in cut_short {
                self.emit(record);
            }
            // A file that grew again would hide what power loss took. A full disk must not keep the work out of reach.
            if let Err(error) = self.journal.sync() {
                tracing::error!("the journal cannot be written: {error}");
            }
        }
        self.host.reconcile(&used)
    }
}
