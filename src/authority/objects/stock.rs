//! Decides whether a writer may rely on the store's copy of an object, and so need not store its own.
//!
//! The index is not taken at its word. The block is read, so that a damaged copy is replaced and never built upon.

use std::collections::{HashMap, HashSet};

use crate::Result;
use crate::authority::{Context, OpenFs};
use crate::base::hash::Hash;
use crate::base::ids::PackId;
use crate::store::files::{ObjectFile, unless_damaged};
use crate::store::index::BlockRef;

pub(super) struct Stock<'a> {
    cx: &'a Context<'a>,
    fs: &'a OpenFs,
    stays: HashMap<PackId, bool>,
    read: HashSet<BlockRef>,
    sound: HashSet<Hash>,
}

impl<'a> Stock<'a> {
    /// The caller holds the fence.
    pub(super) fn new(cx: &'a Context<'a>, fs: &'a OpenFs) -> Result<Self> {
        fs.store.index.refresh()?;
        Ok(Self { cx, fs, stays: HashMap::new(), read: HashSet::new(), sound: HashSet::new() })
    }

    /// A cache may still give the bytes of a pack that has gone, so the source itself is asked.
    pub(super) fn stays(&mut self, pack: PackId) -> Result<bool> {
        if let Some(known) = self.stays.get(&pack) {
            return Ok(*known);
        }
        let storage = &self.fs.source.storage;
        let is_retired =
            !storage.keeps_paused_writers_out() && self.cx.control().read(|tx| tx.is_pack_retired(self.fs.id, pack))?;
        let stays = !is_retired && storage.record_size(&ObjectFile::Pack(pack).key())?.is_some();
        self.stays.insert(pack, stays);
        Ok(stays)
    }

    pub(super) fn has(&mut self, key: Hash) -> Result<bool> {
        if self.sound.contains(&key) {
            return Ok(true);
        }
        for block in self.fs.store.index.find(key)? {
            if self.read.insert(block)
                && self.stays(block.pack)?
                && let Some(stored) = unless_damaged(self.fs.store.stored_block(block))?
            {
                self.sound.extend(stored.keys());
            }
        }
        Ok(self.sound.contains(&key))
    }

    /// Works like `has`, for what only the store can have. A miss may come from a lost index.
    pub(super) fn must_have(&mut self, key: Hash) -> Result<()> {
        if !self.has(key)? {
            self.fs.store.index.recover()?;
        }
        if self.has(key)? { Ok(()) } else { Err(crate::store::object::lost()) }
    }
}
