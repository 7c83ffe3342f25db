//! Finds the blocks that hold a key.
//!
//! Each writer saves one index file, and merges the smaller ones into it, so their number grows with the logarithm of
//! the store's size. The index is only a hint: whatever it lacks, or has wrong, is found again by reading the packs.

pub mod table;

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

pub(crate) use self::table::BlockRef;
use self::table::{Located, SMALL, Table};
use super::files::{INDEXES, ObjectFile, ObjectFiles, PACKS, list_ids, unless_damaged};
use super::pack::{self, Contents};
use crate::base::hash::Hash;
use crate::base::ids::{IndexId, PackId};
use crate::{Code, Result};

/// A listing is made again if a writer replaces one of its files before that is opened.
const LISTINGS: usize = 4;

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    File(IndexId),
    /// It lists one pack that no index file covers yet.
    Pack,
    /// This is never saved, so that a pack which is put back whole is read again.
    DamagedPack,
}

#[derive(Clone, Default)]
struct Tables {
    readable: Vec<(Origin, Arc<Table>)>,
    unreadable: Vec<IndexId>,
    is_loaded: bool,
}

impl Tables {
    fn packs(&self, is_counted: impl Fn(Origin) -> bool) -> HashSet<PackId> {
        let tables = self.readable.iter().filter(|(origin, _)| is_counted(*origin));
        tables.flat_map(|(_, table)| table.packs.iter().copied()).collect()
    }

    fn add_pack(&mut self, pack: PackId, Contents { objects, is_damaged }: Contents) {
        let entries = objects.into_iter().map(|(key, span)| (key, BlockRef { pack, span })).collect();
        let origin = if is_damaged { Origin::DamagedPack } else { Origin::Pack };
        self.readable.push((origin, Arc::new(Table::new(vec![pack], entries))));
    }
}

fn is_file(origin: Origin) -> bool {
    matches!(origin, Origin::File(_))
}

/// An index file that is to be written, and those that it makes needless.
pub(crate) struct Merged {
    pub id: IndexId,
    pub table: Table,
    pub replaces: Vec<IndexId>,
}

pub(crate) struct Index {
    files: Arc<dyn ObjectFiles>,
    tables: RwLock<Arc<Tables>>,
    /// Updates take turns, and lookups go on meanwhile.
    updating: Mutex<()>,
}

impl Index {
    pub(super) fn new(files: Arc<dyn ObjectFiles>) -> Self {
        Self { files, tables: RwLock::default(), updating: Mutex::default() }
    }

    fn tables(&self) -> Result<Arc<Tables>> {
        if !self.tables.read().is_loaded {
            self.refresh()?;
        }
        Ok(self.tables.read().clone())
    }

    fn update(&self, change: impl FnOnce(&mut Tables) -> Result<()>) -> Result<()> {
        let _turn = self.updating.lock();
        let mut tables = Tables::clone(&self.tables.read());
        change(&mut tables)?;
        *self.tables.write() = Arc::new(tables);
        Ok(())
    }

    /// A table that turns out to be damaged, or gone, is dropped. Its packs then count as not covered.
    fn read(&self, origin: Origin, entries: Result<Vec<Located>>) -> Result<Option<Vec<Located>>> {
        let entries = unless_damaged(entries)?;
        if let (None, Origin::File(id)) = (&entries, origin) {
            self.update(|tables| {
                tables.readable.retain(|(other, _)| *other != origin);
                tables.unreadable.push(id);
                Ok(())
            })?;
        }
        Ok(entries)
    }

    /// Gives every block that is said to hold `key`, as far as this process knows.
    pub(crate) fn find(&self, key: Hash) -> Result<Vec<BlockRef>> {
        let mut blocks = Vec::new();
        for (origin, table) in &self.tables()?.readable {
            blocks.extend(self.read(*origin, table.find(key))?.into_iter().flatten().map(|(_, block)| block));
        }
        Ok(blocks)
    }

    /// Takes in what other writers have saved.
    pub(crate) fn refresh(&self) -> Result<()> {
        self.update(|tables| {
            for _ in 0..LISTINGS {
                if self.open_listed(tables)? {
                    break;
                }
            }
            let covered = tables.packs(is_file);
            tables.readable.retain(|(origin, table)| is_file(*origin) || !covered.contains(&table.packs[0]));
            tables.is_loaded = true;
            Ok(())
        })
    }

    /// Says whether all the files that it listed were still there.
    fn open_listed(&self, tables: &mut Tables) -> Result<bool> {
        let (listed, mut is_complete) = (list_ids::<IndexId>(&*self.files, INDEXES)?, true);
        tables.readable.retain(|(origin, _)| !matches!(origin, Origin::File(id) if !listed.contains(id)));
        tables.unreadable.retain(|id| listed.contains(id));
        for id in listed {
            if tables.unreadable.contains(&id) || tables.readable.iter().any(|(it, _)| *it == Origin::File(id)) {
                continue;
            }
            match Table::open(&self.files, id) {
                Ok(table) => tables.readable.push((Origin::File(id), Arc::new(table))),
                Err(error) if error.code() == Code::MissingCommitSnapshot => is_complete = false,
                Err(error) if error.code() == Code::MalformedSharedMetadata => tables.unreadable.push(id),
                Err(error) => return Err(error),
            }
        }
        Ok(is_complete)
    }

    /// Reads the packs that no index file covers, and gives all the packs that there are.
    pub(crate) fn recover(&self) -> Result<Vec<PackId>> {
        let listed = list_ids::<PackId>(&*self.files, PACKS)?;
        self.refresh()?;
        self.update(|tables| {
            tables.readable.retain(|(origin, _)| *origin != Origin::DamagedPack);
            let covered = tables.packs(|_| true);
            for pack in listed.iter().filter(|pack| !covered.contains(pack)) {
                if let Some(contents) = self.scan(*pack)? {
                    tables.add_pack(*pack, contents);
                }
            }
            Ok(())
        })?;
        Ok(listed)
    }

    /// Gives `None` if the pack has gone.
    fn scan(&self, pack: PackId) -> Result<Option<Contents>> {
        let file = ObjectFile::Pack(pack);
        let Some(size) = self.files.record_size(&file.key())? else { return Ok(None) };
        unless_damaged(pack::scan(size, |offset, len| self.files.read_range(file, offset, len)))
    }

    /// Makes a pack that was just stored readable in this process.
    pub(crate) fn add_pack(&self, pack: PackId, contents: Contents) -> Result<()> {
        self.update(|tables| {
            tables.add_pack(pack, contents);
            Ok(())
        })
    }

    /// Forgets the packs that are known here alone, if they are to go.
    pub(crate) fn forget_unsaved(&self, is_gone: impl Fn(PackId) -> bool) -> Result<()> {
        self.update(|tables| {
            tables.readable.retain(|(origin, table)| is_file(*origin) || !is_gone(table.packs[0]));
            Ok(())
        })
    }

    /// Gives the packs that no index file covers. They may not have reached the disk yet.
    pub(crate) fn unsaved_packs(&self) -> Result<Vec<PackId>> {
        Ok(self.tables()?.packs(|origin| !is_file(origin)).into_iter().collect())
    }

    pub(crate) fn saved_packs(&self) -> Result<HashSet<PackId>> {
        Ok(self.tables()?.packs(is_file))
    }

    /// Gives every entry, in order, and the packs that there are.
    pub(crate) fn everything(&self) -> Result<(Vec<Located>, Vec<PackId>)> {
        'again: loop {
            let (packs, mut entries) = (self.recover()?, Vec::new());
            for (origin, table) in &self.tables()?.readable {
                let Some(read) = self.read(*origin, table.all())? else { continue 'again };
                entries.extend(read);
            }
            entries.sort_unstable();
            entries.dedup();
            return Ok((entries, packs));
        }
    }

    /// Joins the tables of the packs that are `synced` and not yet saved with the files that are not much larger. With
    /// `only`, it joins every table, and keeps those packs alone.
    pub(crate) fn merge(&self, synced: &[PackId], only: Option<&HashSet<PackId>>) -> Result<Merged> {
        let mut tables = self.tables()?.readable.clone();
        tables.retain(|(origin, table)| {
            is_file(*origin) || (*origin == Origin::Pack && synced.contains(&table.packs[0]))
        });
        tables.sort_by_key(|(origin, table)| (is_file(*origin), table.len));
        let (mut packs, mut entries, mut replaces) = (Vec::new(), Vec::new(), Vec::new());
        for (origin, table) in tables {
            if let Origin::File(id) = origin {
                if only.is_none() && table.len > (2 * entries.len()).max(SMALL / 2) {
                    break;
                }
                replaces.push(id);
            }
            if let Some(read) = self.read(origin, table.all())? {
                entries.extend(read);
                packs.extend(&table.packs);
            }
        }
        if let Some(kept) = only {
            packs.retain(|pack| kept.contains(pack));
            entries.retain(|(_, block)| kept.contains(&block.pack));
        }
        replaces.extend(&self.tables()?.unreadable);
        Ok(Merged { id: IndexId::random(), table: Table::new(packs, entries), replaces })
    }

    /// Takes in a file that was just written.
    pub(crate) fn note_saved(&self, Merged { id, table, replaces }: Merged) -> Result<()> {
        let table = if table.len <= SMALL { table } else { Table::open(&self.files, id)? };
        self.update(|tables| {
            tables.readable.retain(|(origin, old)| match origin {
                Origin::File(old_id) => *old_id != id && !replaces.contains(old_id),
                _ => table.packs.binary_search(&old.packs[0]).is_err(),
            });
            tables.unreadable.retain(|old_id| !replaces.contains(old_id));
            if !table.packs.is_empty() {
                tables.readable.push((Origin::File(id), Arc::new(table)));
            }
            Ok(())
        })
    }
}
