//! Rewrites the packs that hold garbage or are small, and deletes the old ones.
//!
//! In a bucket a collection may be paused, lose its lease, and go on deleting much later. So the old packs are retired
//! first, in a transaction that needs the lease. No writer relies on a retired pack, and no name is used twice.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::packer::Packer;
use super::stock::Stock;
use crate::authority::commit::FencedWriter;
use crate::authority::{Context, OpenFs};
use crate::base::failpoint::failpoint;
use crate::base::hash::Hash;
use crate::base::ids::PackId;
use crate::control::Mode;
use crate::store::files::{ObjectFile, is_damage, unless_damaged};
use crate::store::index::BlockRef;
use crate::store::object;
use crate::store::pack::{HEADER, Span};
use crate::{Error, Result};

/// Smaller packs are joined, since similar versions compress well together.
const SMALL_BYTES: u64 = 4 << 20;
/// A larger pack is left as it is while less than one part in this many is garbage.
const WASTE_ONE_IN: u64 = 50;

struct Pack {
    size: u64,
    is_retired: bool,
    /// Each key comes with whether this is the copy to keep.
    blocks: BTreeMap<Span, Vec<(Hash, bool)>>,
}

impl Pack {
    /// Shares out each block's bytes among its objects, and adds up those that `counts`.
    fn bytes_of(&self, counts: impl Fn(&(Hash, bool)) -> bool) -> u64 {
        let share = |(span, keys): (&Span, &Vec<_>)| {
            (u64::from(span.len) * keys.iter().filter(|key| counts(key)).count() as u64).div_ceil(keys.len() as u64)
        };
        self.blocks.iter().map(share).sum()
    }

    fn waste(&self) -> u64 {
        self.bytes_of(|(_, is_kept)| !is_kept)
    }

    /// Says whether it has bytes in no known block, as after damage or a write that was cut off.
    fn has_unknown_bytes(&self) -> bool {
        self.size != HEADER.len() as u64 + self.blocks.keys().map(|span| u64::from(span.len)).sum::<u64>()
    }
}

#[derive(Default)]
pub(in crate::authority) struct Repacked {
    pub packs_deleted: u64,
    pub bytes_freed: u64,
    /// About this many of those bytes were garbage. Better compression gave the rest.
    pub garbage_bytes: u64,
    /// This many packs held nothing that is live or was asked about.
    pub packs_of_garbage: u64,
    /// About this much of the garbage had one of the keys that were asked about.
    pub named_bytes: u64,
    /// Something that is needed could not be read, so the packs that may hold it were left.
    pub damage: Option<Error>,
}

pub(in crate::authority) struct Repack<'a> {
    pub cx: &'a Context<'a>,
    pub fs: &'a OpenFs,
    pub writer: &'a FencedWriter<'a>,
    pub live: &'a HashSet<Hash>,
    pub named: &'a HashSet<Hash>,
    /// No garbage may stay, however little.
    pub is_thorough: bool,
}

impl Repack<'_> {
    /// Lists the packs, with one copy of each live object marked. Also says whether every live object has one.
    fn survey(&self) -> Result<(HashMap<PackId, Pack>, bool)> {
        let (store, mut stock) = (&self.fs.store, Stock::new(self.cx, self.fs)?);
        let ((mut entries, listed), mut packs) = (store.index.everything()?, HashMap::new());
        for id in listed {
            if let Some(size) = self.fs.source.storage.record_size(&ObjectFile::Pack(id).key())? {
                packs.insert(id, Pack { size, is_retired: !stock.stays(id)?, blocks: BTreeMap::new() });
            }
        }
        entries.retain(|(_, block)| packs.contains_key(&block.pack));

        let (mut is_sound, mut found) = (HashMap::<BlockRef, bool>::new(), 0);
        for copies in entries.chunk_by_mut(|a, b| a.0 == b.0) {
            let (key, mut kept) = (copies[0].0, None);
            if self.live.contains(&key) {
                copies.sort_by_key(|(_, block)| (packs[&block.pack].is_retired, u64::MAX - packs[&block.pack].size));
                for (_, block) in copies.iter().filter(|_| copies.len() > 1) {
                    if !is_sound.contains_key(block) {
                        is_sound.insert(*block, unless_damaged(store.stored_block(*block))?.is_some());
                    }
                    kept = kept.or(is_sound[block].then_some(*block));
                }
                (kept, found) = (kept.or(Some(copies[0].1)), found + 1);
            }
            for (_, block) in copies {
                if let Some(pack) = packs.get_mut(&block.pack) {
                    pack.blocks.entry(block.span).or_default().push((key, kept == Some(*block)));
                }
            }
        }
        Ok((packs, found == self.live.len()))
    }

    fn copy_kept(&self, id: PackId, pack: &Pack, packer: &mut Packer<'_>) -> Result<()> {
        for (span, keys) in &pack.blocks {
            let kept: HashSet<Hash> = keys.iter().filter(|(_, is_kept)| *is_kept).map(|(key, _)| *key).collect();
            if kept.is_empty() {
                continue;
            }
            let block = self.fs.store.stored_block(BlockRef { pack: id, span: *span })?;
            if !kept.is_subset(&block.keys().collect()) {
                return Err(ObjectFile::Pack(id).damaged());
            }
            packer.pack.add_from(&block, |key| kept.contains(&key))?;
            packer.store_if_full()?;
        }
        Ok(())
    }

    pub(in crate::authority) fn run(&self) -> Result<Repacked> {
        let (fs, (packs, is_whole)) = (self.fs, self.survey()?);
        let mut report = Repacked { damage: (!is_whole).then(object::lost), ..Repacked::default() };
        let small_count = packs.values().filter(|pack| pack.size < SMALL_BYTES).count();
        let is_due = |pack: &Pack| {
            let least_waste = if self.is_thorough || pack.size < SMALL_BYTES { 0 } else { pack.size / WASTE_ONE_IN };
            if pack.has_unknown_bytes() {
                return is_whole;
            }
            pack.is_retired || pack.waste() > least_waste || (pack.size < SMALL_BYTES && small_count > 1)
        };
        let (mut packer, mut old) = (Packer::new(self.cx, fs)?, Vec::new());
        for (id, pack) in packs.iter().filter(|(_, pack)| is_due(pack)) {
            match self.copy_kept(*id, pack, &mut packer) {
                Ok(()) => old.push(*id),
                Err(error) if is_damage(&error) => report.damage = Some(error),
                Err(error) => return Err(error),
            }
        }
        let new = packer.finish()?;
        let synced = super::sync_packs(fs, &[])?;
        failpoint("gc.repacked");
        self.cx.control().run(Mode::Announce(fs.id), |tx| {
            self.writer.check_still_held()?;
            let may_be_paused = !fs.source.storage.keeps_paused_writers_out();
            old.iter().filter(|_| may_be_paused).try_for_each(|pack| tx.retire_pack(fs.id, *pack))
        })?;
        failpoint("gc.retired");

        let mut staying: HashSet<PackId> = packs.keys().chain(new.iter().map(|(id, _)| id)).copied().collect();
        for id in &old {
            staying.remove(id);
        }
        // A pack that a later writer has added must stay in the index, so the list is not used once the lease is lost.
        if self.writer.fence.is_held() {
            super::write_index(fs, &synced, Some(&staying))?;
        }
        for id in &old {
            fs.source.storage.delete_record(&ObjectFile::Pack(*id).key())?;
            failpoint("gc.object_removed");
            let pack = &packs[id];
            report.packs_deleted += 1;
            report.packs_of_garbage +=
                u64::from(pack.bytes_of(|(key, is_kept)| *is_kept || self.named.contains(key)) == 0);
            report.bytes_freed += pack.size;
            report.garbage_bytes +=
                pack.size.saturating_sub(pack.bytes_of(|(_, is_kept)| *is_kept) + HEADER.len() as u64);
            report.named_bytes += pack.bytes_of(|(key, is_kept)| !is_kept && self.named.contains(key));
        }
        fs.store.index.forget_unsaved(|pack| old.contains(&pack))?;
        report.bytes_freed = report.bytes_freed.saturating_sub(new.iter().map(|(_, size)| size).sum());
        report.garbage_bytes = report.garbage_bytes.min(report.bytes_freed);
        report.named_bytes = report.named_bytes.min(report.garbage_bytes);
        Ok(report)
    }
}
