//! Snapshots, and what holds them. A collection frees one that nothing holds.

use serde::{Deserialize, Serialize};

use super::sql::values;
use super::{Json, Row, Tx, Value};
use crate::Result;
use crate::base::ids::{CommitId, FsId, InstallationId, ProposalId};
use crate::base::time::Millis;
use crate::store::object::ObjectRef;

/// A tree in the store that is not on the line of history. It is read by its id, as a commit is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    /// The commit that it descends from, perhaps by way of other snapshots.
    pub base_commit_id: Option<CommitId>,
    pub root_tree: Option<ObjectRef>,
    pub created_at_ms: Millis,
}

#[derive(Clone, Copy)]
pub(crate) enum Holder {
    Proposal(ProposalId),
    Installation(InstallationId),
}

impl From<Holder> for Value {
    fn from(holder: Holder) -> Self {
        match holder {
            Holder::Proposal(id) => id.into(),
            Holder::Installation(id) => id.into(),
        }
    }
}

impl Tx<'_> {
    pub(crate) fn find_snapshot(&self, fs: FsId, id: CommitId) -> Result<Option<Snapshot>> {
        self.one("SELECT body FROM snapshots WHERE snapshot_id = ?1 AND fs_id = ?2", values![id, fs], Row::body)
    }

    pub(crate) fn snapshots(&self, fs: FsId) -> Result<Vec<(CommitId, Snapshot)>> {
        self.all("SELECT body, snapshot_id FROM snapshots WHERE fs_id = ?1", values![fs], |row| {
            Ok((row.id(1)?, row.body()?))
        })
    }

    pub(crate) fn insert_snapshot(&self, fs: FsId, id: CommitId, snapshot: &Snapshot) -> Result<()> {
        self.change("INSERT INTO snapshots VALUES (?1, ?2, ?3)", values![id, fs, Json(snapshot)])
    }

    /// This takes the place of whatever the holder had under that name.
    pub(crate) fn hold_snapshot(&self, fs: FsId, holder: Holder, name: &str, id: CommitId) -> Result<()> {
        self.change(
            "INSERT INTO snapshot_holds VALUES (?1, ?2, ?3, ?4) ON CONFLICT (fs_id, holder, name) DO UPDATE SET snapshot_id = ?4",
            values![fs, holder, name, id],
        )
    }

    /// Says whether there was such a hold.
    pub(crate) fn release_snapshot(&self, fs: FsId, holder: Holder, name: &str) -> Result<bool> {
        let delete = "DELETE FROM snapshot_holds WHERE fs_id = ?1 AND holder = ?2 AND name = ?3";
        Ok(self.0.execute(delete, values![fs, holder, name])? == 1)
    }

    fn release_snapshots(&self, fs: FsId, holder: Holder) -> Result<()> {
        self.change("DELETE FROM snapshot_holds WHERE fs_id = ?1 AND holder = ?2", values![fs, holder])
    }

    pub(crate) fn snapshots_held_by(&self, fs: FsId, holder: Holder) -> Result<Vec<(String, CommitId)>> {
        let select = "SELECT name, snapshot_id FROM snapshot_holds WHERE fs_id = ?1 AND holder = ?2 ORDER BY name";
        self.all(select, values![fs, holder], |row| Ok((row.string(0), row.id(1)?)))
    }

    /// Removes the snapshots that nothing holds, and gives them. A login that has ended holds nothing.
    pub(crate) fn free_snapshots(&self, fs: FsId, spared: &[CommitId]) -> Result<Vec<(CommitId, Snapshot)>> {
        let holders = "SELECT DISTINCT holder FROM snapshot_holds WHERE fs_id = ?1 AND holder LIKE 'ins%'";
        for id in self.all(holders, values![fs], |row| row.id(0))? {
            if self.installation(id)?.is_none_or(|it| it.revoked_at_ms.is_some()) {
                self.release_snapshots(fs, Holder::Installation(id))?;
            }
        }
        let select = "SELECT body, snapshot_id FROM snapshots WHERE fs_id = ?1
                      AND NOT EXISTS (SELECT 1 FROM snapshot_holds WHERE snapshot_holds.snapshot_id = snapshots.snapshot_id)";
        let mut unheld: Vec<(CommitId, _)> = self.all(select, values![fs], |row| Ok((row.id(1)?, row.body()?)))?;
        unheld.retain(|(id, _)| !spared.contains(id));
        for (id, _) in &unheld {
            self.change("DELETE FROM snapshots WHERE snapshot_id = ?1", values![*id])?;
            self.release_snapshots(fs, Holder::Proposal(ProposalId(id.0)))?;
        }
        Ok(unheld)
    }
}
