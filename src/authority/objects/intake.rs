//! Takes a commit's staged objects and its new trees into the store, but for those that the store has already.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;

use bytes::Bytes;

use super::stock::Stock;
use crate::Result;
use crate::api::Submit;
use crate::authority::{Context, OpenFs};
use crate::base::disk;
use crate::base::error::Context as _;
use crate::base::failpoint::failpoint;
use crate::base::hash::Hash;
use crate::base::ids::PackId;
use crate::staging::{self, StagedChange};
use crate::store::content;
use crate::store::edit::Edited;
use crate::store::object::Objects;
use crate::store::pack::{LocalPack, PackWriter};
use crate::store::reader::Store;

/// A patched file's list is staged, and some of what it names is only in the store.
struct StagedFirst<'a>(&'a LocalPack, &'a Store);

impl Objects for StagedFirst<'_> {
    fn get(&self, key: Hash) -> Result<Bytes> {
        if self.0.spans.contains_key(&key) { self.0.get(key) } else { self.1.get(key) }
    }
}

impl Submit {
    /// Gives the staged objects that the store lacks. Fails if a file needs one that neither has.
    fn lacking(&self, fs: &OpenFs, staged: &LocalPack, stock: &mut Stock<'_>) -> Result<HashSet<Hash>> {
        let mut lacking = HashSet::new();
        for file in self.changes.iter().filter_map(StagedChange::staged_file) {
            content::each_key(&StagedFirst(staged, &fs.store), &file, &mut |key| {
                if !staged.spans.contains_key(&key) {
                    stock.must_have(key)?;
                } else if !stock.has(key)? {
                    lacking.insert(key);
                }
                Ok(())
            })?;
        }
        Ok(lacking)
    }

    /// Gives the new pack, if one was needed. It stays in staging too, for a repair.
    pub(in crate::authority) fn store_objects(
        &self,
        cx: &Context<'_>,
        fs: &OpenFs,
        edited: &Edited,
    ) -> Result<Option<PackId>> {
        let dir = staging::dir_of(cx.home, self.fs, self.commit);
        let (staged_path, path) = (dir.join(staging::STAGED_PACK), dir.join(staging::STORED_PACK));
        let (staged, mut stock) = (LocalPack::open(&staged_path)?, Stock::new(cx, fs)?);
        let lacking = self.lacking(fs, &staged, &mut stock)?;

        // Mostly all of it is new, and the staged pack need not be copied.
        let is_all_new = lacking.len() == staged.spans.len();
        let mut objects = Vec::new();
        if is_all_new {
            std::fs::rename(&staged_path, &path).at(&path)?;
            objects.extend(staged.spans.iter().map(|(key, span)| (*key, *span)));
        }
        let file: File = disk::open_private(&path)?;
        let pack = PackWriter::new(file).at(&path)?;
        if !is_all_new {
            for span in lacking.iter().filter_map(|key| staged.spans.get(key)).collect::<BTreeSet<_>>() {
                pack.add_from(&staged.stored_block(*span)?, |key| lacking.contains(&key))?;
            }
        }
        for (hash, bytes) in &edited.pieces.0 {
            if !stock.has(*hash)? {
                pack.add_metadata(*hash, bytes).at(&path)?;
            }
        }
        objects.extend(pack.flush().at(&path)?);
        let stored = if objects.is_empty() { None } else { Some(super::put_pack(fs, &path, objects)?) };
        failpoint("commit.objects_stored");
        Ok(stored)
    }
}
