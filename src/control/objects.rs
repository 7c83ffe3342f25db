//! What the control store decides about an FS's objects: their version, the packs that are retired, and purges.

use super::sql::values;
use super::{Json, Tx};
use crate::Result;
use crate::base::ids::{FsId, PackId};
use crate::records::Purge;

pub(super) const STORE_VERSION: u64 = 2;

pub(crate) struct PurgeRow {
    pub purge: Purge,
    pub seq: u64,
    pub is_finished: bool,
}

impl Tx<'_> {
    pub(crate) fn is_store_current(&self, fs: FsId) -> Result<bool> {
        let select = "SELECT store_version FROM filesystems WHERE fs_id = ?1";
        Ok(self.one(select, values![fs], |row| Ok(row.number(0)))? == Some(STORE_VERSION))
    }

    pub(crate) fn mark_store_current(&self, fs: FsId) -> Result<()> {
        self.change("UPDATE filesystems SET store_version = ?2 WHERE fs_id = ?1", values![fs, STORE_VERSION])
    }

    pub(crate) fn retire_pack(&self, fs: FsId, pack: PackId) -> Result<()> {
        self.change("INSERT INTO retired_packs VALUES (?1, ?2) ON CONFLICT DO NOTHING", values![fs, pack])
    }

    pub(crate) fn is_pack_retired(&self, fs: FsId, pack: PackId) -> Result<bool> {
        let select = "SELECT pack_id FROM retired_packs WHERE fs_id = ?1 AND pack_id = ?2";
        Ok(self.one(select, values![fs, pack], |_| Ok(()))?.is_some())
    }

    /// The event that announces it must be the FS's last.
    pub(crate) fn insert_purge(&self, purge: &Purge) -> Result<()> {
        let (fs, seq) = (purge.fs_id, self.fs(purge.fs_id)?.last_seq);
        self.change("INSERT INTO purges VALUES (?1, ?2, 0, ?3)", values![fs, seq, Json(purge)])?;
        self.policy_changed(fs)
    }

    pub(crate) fn purges(&self, fs: FsId) -> Result<Vec<PurgeRow>> {
        self.all("SELECT body, seq, is_finished FROM purges WHERE fs_id = ?1 ORDER BY seq", values![fs], |row| {
            Ok(PurgeRow { purge: row.body()?, seq: row.number(1), is_finished: row.number(2) == 1 })
        })
    }

    pub(crate) fn finish_purge(&self, fs: FsId, seq: u64) -> Result<()> {
        self.change("UPDATE purges SET is_finished = 1 WHERE fs_id = ?1 AND seq = ?2", values![fs, seq])
    }
}
