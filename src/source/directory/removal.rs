//! Deletes a directory's records and store.

use super::Directory;
use crate::Result;
use crate::base::disk;
use crate::base::path::RESERVED;
use crate::source::Storage;
use crate::source::removal::{DISPLACED, Removal};

impl Removal for Directory {
    fn displaced_files(&self) -> Result<Vec<String>> {
        Ok(self
            .list_beneath(DISPLACED)?
            .iter()
            .map(|key| self.records_path().join(key).display().to_string())
            .collect())
    }

    fn remove_records(&self) -> Result<()> {
        let records = self.records_elsewhere.clone().unwrap_or_else(|| self.root.join(RESERVED));
        disk::remove_tree(&records)?;
        // The rows go next, and after that nothing would know of records that a power loss brought back.
        match records.parent() {
            Some(parent) if parent.is_dir() => disk::sync_path(parent),
            _ => Ok(()),
        }
    }
}
