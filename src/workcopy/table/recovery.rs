//! Opening a table: replaying its journal, and mending what a dead daemon left.

use std::io;
use std::ops::Range;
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
use crate::workcopy::node::{Attr, Body, Data, Ino, Time};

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
            rest = after.get(record.payload_len()..)?;
            self.apply(record, position + (frame.len() - after.len()) as u64)?;
        }
        Some(())
    }

    /// Drops what only the dead daemon's open files held, and sets each large file against its recorded size.
    fn recover(&mut self) -> io::Result<()> {
        for ino in self.inodes.iter().map(|(ino, _)| ino).collect::<Vec<_>>() {
            self.free_if_unused(ino);
        }
        let mut large = Vec::new();
        for (ino, node) in self.inodes.iter_mut() {
            node.synced = true;
            if let Body::File { size, data: Data::Host(number) } = node.body {
                large.push((ino, number, size));
            }
        }
        let mut cut_short = Vec::new();
        for &(ino, number, size) in &large {
            let found = disk::if_exists(self.host.path(number).metadata())?.map_or(0, |found| found.len());
            if found < size {
                let start = self.inodes.overlays.get(&ino).map_or(Some(0), |it| it.first_only_in_host(found..size));
                cut_short.extend(start.map(|start| (ino, start..size)));
            } else if found > size {
                // A write that was never acknowledged must not show when the file grows.
                self.host.get(number)?.set_len(size)?;
            }
        }
        // A file that grew again would hide what power loss took, so that is recorded first.
        self.record_losses(cut_short);
        let mut unpatched = Vec::new();
        for &(ino, number, size) in &large {
            if self.inodes.overlays.contains_key(&ino)
                && let Err(error) = self.redo_patches(ino, number, size)
            {
                tracing::error!("the last writes to a large file cannot be done again: {error}");
                unpatched.push((ino, 0..size));
            }
        }
        self.record_losses(unpatched);
        self.host.reconcile(&large.iter().map(|(_, number, _)| *number).collect())
    }

    fn record_losses(&mut self, losses: Vec<(Ino, Range<u64>)>) {
        if losses.is_empty() {
            return;
        }
        for (ino, range) in losses {
            self.note_lost_write(ino, range);
        }
        // A full disk must not keep the work out of reach.
        if let Err(error) = self.journal.sync() {
            tracing::error!("the journal cannot be written: {error}");
        }
    }
}
