//! Writes any number of objects into the store, a pack of bounded size at a time.

use std::path::PathBuf;

use crate::Result;
use crate::authority::{Context, OpenFs};
use crate::base::disk;
use crate::base::error::Context as _;
use crate::base::ids::PackId;
use crate::staging::{self, Staging};
use crate::store::pack::PackWriter;

const FULL_BYTES: u64 = 256 << 20;

pub(super) struct Packer<'a> {
    fs: &'a OpenFs,
    pub pack: PackWriter,
    path: PathBuf,
    /// Each pack that has been stored comes with its size.
    stored: Vec<(PackId, u64)>,
    _scratch: Staging,
}

impl<'a> Packer<'a> {
    pub(super) fn new(cx: &Context<'_>, fs: &'a OpenFs) -> Result<Self> {
        let scratch = Staging::create(cx.home, fs.id)?;
        let path = scratch.dir().join(staging::STORED_PACK);
        let pack = PackWriter::new(disk::open_private(&path)?).at(&path)?;
        Ok(Self { fs, pack, path, stored: Vec::new(), _scratch: scratch })
    }

    pub(super) fn store_if_full(&mut self) -> Result<()> {
        if self.pack.len() >= FULL_BYTES { self.store() } else { Ok(()) }
    }

    fn store(&mut self) -> Result<()> {
        let objects = self.pack.flush().at(&self.path)?;
        if !objects.is_empty() {
            self.stored.push((super::put_pack(self.fs, &self.path, objects)?, self.pack.len()));
            // The store may share this file, so the next pack gets another.
            std::fs::remove_file(&self.path).at(&self.path)?;
            self.pack = PackWriter::new(disk::open_private(&self.path)?).at(&self.path)?;
        }
        Ok(())
    }

    pub(super) fn finish(mut self) -> Result<Vec<(PackId, u64)>> {
        self.store().map(|()| self.stored)
    }
}
