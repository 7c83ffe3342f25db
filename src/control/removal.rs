//! Deleting every row that belongs to an FS.

use super::Tx;
use super::sql::values;
use crate::Result;
use crate::base::ids::FsId;

const BY_FS_ID: &str = "fs_id = ?1";

/// Every table that holds rows of one FS, with the condition that selects them. A table that is reached through another
/// comes before it. A test holds this list against the schema.
const PER_FS_TABLES: &[(&str, &str)] = &[
    ("verdicts", "proposal_id IN (SELECT proposal_id FROM proposals WHERE fs_id = ?1)"),
    ("attempts", BY_FS_ID),
    ("audit", BY_FS_ID),
    ("commits", BY_FS_ID),
    ("credential_bindings", BY_FS_ID),
    ("events", BY_FS_ID),
    ("path_changes", BY_FS_ID),
    ("policy_records", BY_FS_ID),
    ("proposals", BY_FS_ID),
    ("purges", BY_FS_ID),
    ("retired_packs", BY_FS_ID),
    ("rooms", BY_FS_ID),
    ("shares", BY_FS_ID),
    ("snapshot_holds", BY_FS_ID),
    ("snapshots", BY_FS_ID),
    ("stops", BY_FS_ID),
    ("tags", BY_FS_ID),
    ("teams", BY_FS_ID),
    ("filesystems", BY_FS_ID),
];

impl Tx<'_> {
    pub(crate) fn delete_fs(&self, fs: FsId) -> Result<()> {
        for (table, condition) in PER_FS_TABLES {
            self.change(&format!("DELETE FROM {table} WHERE {condition}"), values![fs])?;
        }
        Ok(())
    }

    /// A run's identity serves one FS, and no column says which.
    pub(crate) fn delete_runs_of(&self, fs: FsId) -> Result<()> {
        for it in self.installations()?.iter().filter(|it| it.run.as_ref().is_some_and(|run| run.fs_id == fs)) {
            self.change("DELETE FROM credential_bindings WHERE installation_id = ?1", values![it.installation_id])?;
            self.change("DELETE FROM installations WHERE installation_id = ?1", values![it.installation_id])?;
            self.change("DELETE FROM agents WHERE agent_id = ?1", values![it.agent_id])?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::PER_FS_TABLES;
    use crate::control::MIGRATIONS;

    /// These belong to no one FS. A lease is deleted by its holder.
    const SHARED_TABLES: [&str; 5] = ["agents", "installations", "invites", "leases", "source_profiles"];

    #[test]
    fn every_table_is_either_removed_with_an_fs_or_shared() {
        let store = rusqlite::Connection::open_in_memory().unwrap();
        for migration in MIGRATIONS {
            store.execute_batch(migration).unwrap();
        }
        let mut query = store.prepare("SELECT name FROM sqlite_master WHERE type = 'table'").unwrap();
        let tables: BTreeSet<String> = query.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect();
        let listed = PER_FS_TABLES.iter().map(|(table, _)| *table).chain(SHARED_TABLES);
        assert_eq!(tables, listed.map(String::from).collect());
    }
}
