//! Converts the objects that version 1 of the store wrote. Readers need none of this, but the first writer does.
//!
//! Each object keeps its hash, so no record or signature changes. Nothing is deleted here, and every step can be made
//! again, so it may be killed at any moment.

use super::packer::Packer;
use super::stock::Stock;
use crate::authority::commit::FencedWriter;
use crate::authority::{Context, OpenFs, mirror};
use crate::base::error::Context as _;
use crate::base::failpoint::failpoint;
use crate::control::Mode;
use crate::store::content::{self, RangeReader};
use crate::store::files::unless_damaged;
use crate::store::object::{self, ObjectRef};
use crate::store::reach::{Reach, Reached};
use crate::{Error, Result};

pub(in crate::authority) fn run_if_needed(cx: &Context<'_>, fs: &OpenFs, writer: &FencedWriter<'_>) -> Result<()> {
    if cx.control().read(|tx| tx.is_store_current(fs.id))? {
        return Ok(());
    }
    convert(cx, fs)?;
    cx.each_commit(fs, 0, &mut |commit| {
        let changes = unless_damaged(cx.control().read(|tx| mirror::changes_of(tx, fs, commit)))?;
        cx.control().run(Mode::Hint, |tx| match &changes {
            Some(changes) => tx.note_path_changes(fs.id, commit.height, changes),
            // The damaged file may yet be restored, and this is not done a second time.
            None => tx.note_unknown_changes(fs.id, commit.height),
        })
    })?;
    failpoint("upgrade.indexed");
    cx.control()
        .run(Mode::Announce(fs.id), |tx| writer.check_still_held().and_then(|()| tx.mark_store_current(fs.id)))?;
    failpoint("upgrade.finished");
    Ok(())
}

/// Stores all that history and the snapshots need. What is damaged is passed over, so that it does not block every
/// commit; its file stays, and a collection tries again.
pub(in crate::authority) fn convert(cx: &Context<'_>, fs: &OpenFs) -> Result<()> {
    // An attempt that was killed has left packs that no index file names.
    fs.store.index.recover()?;
    let purged = cx.control().read(|tx| fs.purged(tx))?;
    let mut converter = Converter { fs, stock: Stock::new(cx, fs)?, packer: Packer::new(cx, fs)? };
    let mut reach = Reach::default();
    let mut walk = |root| {
        reach.walk(&fs.store, root, &mut |reached| match reached {
            Reached::Piece(tree) => converter.add_tree(&tree),
            Reached::Content(file) if purged.holds(file.hash) => Ok(()),
            Reached::Content(file) => converter.add_file(&file),
        })
    };
    cx.each_commit(fs, 0, &mut |commit| walk(commit.root_tree))?;
    for (_, snapshot) in cx.control().read(|tx| tx.snapshots(fs.id))? {
        walk(snapshot.root_tree)?;
    }
    if let Some(damage) = reach.damage {
        tracing::warn!("part of the history of {} cannot be converted: {damage}", fs.name());
    }
    converter.packer.finish()?;
    failpoint("upgrade.packed");
    super::save(fs, &[])?;
    failpoint("upgrade.saved");
    Ok(())
}

struct Converter<'a> {
    fs: &'a OpenFs,
    stock: Stock<'a>,
    packer: Packer<'a>,
}

impl Converter<'_> {
    fn add_tree(&mut self, tree: &ObjectRef) -> Result<()> {
        if tree.place.is_none() || self.stock.has(tree.hash)? {
            return Ok(());
        }
        self.packer.pack.add_metadata(tree.hash, &self.fs.store.piece_bytes(tree)?).doing("writing a pack")
    }

    fn is_stored(&mut self, file: &ObjectRef) -> Result<bool> {
        if !self.fs.store.is_converted(file)? {
            return Ok(false);
        }
        let mut check = |key| if self.stock.has(key)? { Ok(()) } else { Err(object::lost()) };
        Ok(unless_damaged(content::each_key(&self.fs.store, file, &mut check))?.is_some())
    }

    fn add_file(&mut self, file: &ObjectRef) -> Result<()> {
        if file.place.is_none() || self.is_stored(file)? {
            return Ok(());
        }
        let input = RangeReader { fetch: |offset, len| self.fs.store.read(file, offset, len), range: 0..file.size };
        // A chunk that cannot be looked up is only stored twice.
        let is_needed = |chunk: content::Part| !self.stock.has(chunk.hash).unwrap_or(false);
        if content::write(&self.packer.pack, input, file.size, is_needed).doing("writing a pack")? != *file {
            return Err(Error::malformed(format!("{} does not have its own hash", file.hash)));
        }
        failpoint("upgrade.file_packed");
        self.packer.store_if_full()
    }
}
