//! The life of an [overlay](crate::workcopy::overlay)'s patches: redone after a crash, and dropped once they are synced.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::record::Record;
use super::{SLACK, Table};
use crate::workcopy::error::FsResult;
use crate::workcopy::host_files::HostSync;
use crate::workcopy::node::{Extent, Ino};

/// Fewer bytes of patches are not worth a sync, and stay in the journal as a small file does.
const WORTH_A_SYNC: u64 = 256 << 10;
/// The lock is released after this many patches.
const PATCHES_AT_ONCE: usize = 1024;

/// Once `file` is synced, it holds the patches that lie before `end` in `journal`.
pub(in crate::workcopy) struct Settlement {
    pub file: HostSync,
    ino: Ino,
    journal: Arc<File>,
    end: u64,
    next_offset: u64,
}

impl Table {
    pub(in crate::workcopy) fn files_to_settle(&self) -> Vec<Ino> {
        let worth_it = self.inodes.overlays.iter().filter(|(_, overlay)| overlay.patched_bytes() > WORTH_A_SYNC);
        worth_it.map(|(ino, _)| *ino).collect()
    }

    /// Gives `None` if the file has no overlay any more, or can never be synced.
    pub(in crate::workcopy) fn begin_settling(&mut self, ino: Ino) -> FsResult<Option<Settlement>> {
        if !self.inodes.overlays.contains_key(&ino) || self.host_number(ino).is_some_and(|it| self.host.has_failed(it))
        {
            return Ok(None);
        }
        let (journal, end) = (self.journal.file(), self.journal.len());
        Ok(self.host_sync(ino)?.map(|file| Settlement { file, ino, journal, end, next_offset: 0 }))
    }

    /// Drops some of the patches that are synced, and says whether that was the last of them. Nobody can see this change,
    /// so it need not wait for a pause.
    pub(in crate::workcopy) fn settle_some(&mut self, settlement: &mut Settlement) -> FsResult<bool> {
        let ino = settlement.ino;
        // A compaction gives the patches other positions.
        let is_same_journal = Arc::ptr_eq(&settlement.journal, &self.journal.file());
        let Some(overlay) = self.inodes.overlays.get(&ino).filter(|_| is_same_journal) else { return Ok(true) };
        let patches: Vec<Extent> = overlay.patches_from(settlement.next_offset).take(PATCHES_AT_ONCE).collect();
        self.journal.reserve(SLACK)?;
        for &Extent { offset, len, position } in &patches {
            if position < settlement.end {
                self.emit(Record::Cover { ino, range: offset..offset + len });
            }
            settlement.next_offset = offset + len;
        }
        self.journal.flush()?;
        Ok(patches.len() < PATCHES_AT_ONCE)
    }

    /// Gives a host file its length and its patches. What is there already is not written, so a full disk does no harm.
    pub(super) fn redo_patches(&mut self, ino: Ino, number: u64, size: u64) -> io::Result<()> {
        let file = self.host.get(number)?;
        if file.metadata()?.len() < size {
            file.set_len(size)?;
        }
        for patch in self.inodes.overlays.get(&ino).into_iter().flat_map(|overlay| overlay.patches_from(0)) {
            let (mut wanted, mut found) = (vec![0; patch.len as usize], vec![0; patch.len as usize]);
            self.journal.read(patch.position, &mut wanted)?;
            file.read_exact_at(&mut found, patch.offset)?;
            if found != wanted {
                file.write_all_at(&wanted, patch.offset)?;
            }
        }
        Ok(())
    }
}
