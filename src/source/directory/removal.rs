//! Deletes a directory's records and store.

use std::fs;

use super::Directory;
use crate::Result;
use crate::base::disk::{self, if_exists};
use crate::base::error::Context;
use crate::base::path::RESERVED;
use crate::source::removal::{DISPLACED, Removal};

impl Removal for Directory {
    fn displaced_files(&self) -> Result<Vec<String>> {
        let (mut files, mut dirs) = (Vec::new(), vec![self.records_path().join(DISPLACED)]);
        while let Some(dir) = dirs.pop() {
            for entry in if_exists(fs::read_dir(&dir)).at(&dir)?.into_iter().flatten() {
                let entry = entry.at(&dir)?;
                if entry.file_type().at(entry.path())?.is_dir() {
                    dirs.push(entry.path());
                } else {
                    files.push(entry.path().display().to_string());
                }
            }
        }
        files.sort();
        Ok(files)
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
