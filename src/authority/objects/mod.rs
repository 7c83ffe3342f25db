//! Changing an FS's store. Whoever does holds the fence.
//!
//! A pack is synced before an index file names it, and before anything that relies on it is accepted.

mod intake;
mod packer;
pub(super) mod repack;
mod stock;
pub(super) mod upgrade;

use std::collections::HashSet;
use std::path::Path;

use super::OpenFs;
use crate::Result;
use crate::base::failpoint::failpoint;
use crate::base::hash::Hash;
use crate::base::ids::PackId;
use crate::source::Durability;
use crate::store::files::ObjectFile;
use crate::store::pack::{Contents, Span};

/// A smaller index file is not synced, since making it again after power loss is quick.
const SYNCED_ENTRIES: usize = 4096;

/// Stores a pack that lies on this machine, and makes it readable in this process. It is durable after [`save`].
pub(super) fn put_pack(fs: &OpenFs, path: &Path, objects: Vec<(Hash, Span)>) -> Result<PackId> {
    let pack = PackId::random();
    fs.source.storage.put_object(ObjectFile::Pack(pack), path)?;
    fs.store.index.add_pack(pack, Contents { objects, is_damaged: false })?;
    Ok(pack)
}

/// Makes the new packs durable, together with some records, and lets other processes find them.
pub(super) fn save(fs: &OpenFs, records: &[String]) -> Result<()> {
    let packs = sync_packs(fs, records)?;
    if packs.is_empty() { Ok(()) } else { write_index(fs, &packs, None) }
}

/// Syncs the packs that no index file names, and gives them.
fn sync_packs(fs: &OpenFs, records: &[String]) -> Result<Vec<PackId>> {
    let (storage, mut packs) = (&fs.source.storage, fs.store.index.unsaved_packs()?);
    // A pack that a reader has come across may have been withdrawn or collected since.
    if packs.len() > 1 || storage.keeps_paused_writers_out() {
        let mut gone = Vec::new();
        for pack in &packs {
            if storage.record_size(&ObjectFile::Pack(*pack).key())?.is_none() {
                gone.push(*pack);
            }
        }
        packs.retain(|pack| !gone.contains(pack));
        fs.store.index.forget_unsaved(|pack| gone.contains(&pack))?;
    }
    let keys = packs.iter().map(|pack| ObjectFile::Pack(*pack).key()).chain(records.iter().cloned());
    storage.sync_records(&keys.collect::<Vec<_>>())?;
    Ok(packs)
}

/// With `only`, one file takes the place of all, and names those packs alone.
fn write_index(fs: &OpenFs, synced: &[PackId], only: Option<&HashSet<PackId>>) -> Result<()> {
    let (storage, merged) = (&fs.source.storage, fs.store.index.merge(synced, only)?);
    let replaced = merged.replaces.clone();
    if !merged.table.packs.is_empty() {
        let durability = if merged.table.len > SYNCED_ENTRIES { Durability::Synced } else { Durability::Lazy };
        storage.write_record(&ObjectFile::Index(merged.id).key(), &merged.table.encode()?, durability)?;
        failpoint("index.written");
    }
    fs.store.index.note_saved(merged)?;
    replaced.into_iter().try_for_each(|id| storage.delete_record(&ObjectFile::Index(id).key()))
}
