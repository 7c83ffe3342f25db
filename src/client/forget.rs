//! Deleting what a home keeps for an FS. Each record goes after what it describes, so that a deletion that is cut short
//! is found again.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::home::Home;
use super::mounts::{self, Mode, MountRecord};
use super::runs::{self, Run};
use crate::Result;
use crate::base::disk::{self, if_exists};
use crate::base::error::Context;
use crate::base::failpoint::failpoint;
use crate::base::ids::FsId;
use crate::base::path::{RESERVED, TEMPORARY};

fn remove_with_record_last(dir: &Path, record: &str) -> Result<()> {
    for entry in if_exists(fs::read_dir(dir)).at(dir)?.into_iter().flatten() {
        let entry = entry.at(dir)?;
        if entry.file_type().at(entry.path())?.is_dir() {
            disk::remove_tree(&entry.path())?;
        } else if entry.file_name() != record {
            if_exists(fs::remove_file(entry.path())).at(entry.path())?;
        }
    }
    failpoint("remove.state_emptied");
    disk::remove_tree(dir)
}

/// Makes the directory of a copy-mode working copy an ordinary one. Whatever may be a person's file stays in it.
fn remove_markers(copy: &MountRecord) -> Result<()> {
    #[derive(Deserialize)]
    struct Marker {
        fs_id: FsId,
    }
    let dir = copy.local_root.join(RESERVED);
    // The directory may have been deleted since it was detached, or put to another use.
    if !matches!(disk::read_json(&dir.join("root.json")), Ok(Some(Marker { fs_id })) if fs_id == copy.fs_id) {
        return Ok(());
    }
    for entry in fs::read_dir(&dir).at(&dir)? {
        let path = entry.at(&dir)?.path();
        if path.is_dir() {
            let _ = fs::remove_dir(&path);
        } else if !path.file_name().unwrap_or_default().as_encoded_bytes().starts_with(TEMPORARY.as_bytes()) {
            fs::remove_file(&path).at(&path)?;
        }
    }
    let _ = fs::remove_dir(&dir);
    Ok(())
}

impl Home {
    /// This directory holds where each `watch --exec` of the FS has got to.
    pub fn watch_dir(&self, fs: FsId) -> PathBuf {
        self.dir().join(format!("agentfs/watch/{fs}"))
    }

    /// Deletes a working copy that is detached, with its work.
    pub fn forget_copy(&self, copy: &MountRecord) -> Result<()> {
        if copy.mode == Mode::Copy {
            remove_markers(copy)?;
        }
        remove_with_record_last(&copy.state_dir(self), mounts::RECORD)
    }

    /// Deletes a run whose working copy is gone.
    pub fn forget_run(&self, run: &Run) -> Result<()> {
        self.forget_run_login(run.installation_id)?;
        remove_with_record_last(&self.run_dir(&run.name), runs::RECORD)
    }

    /// Deletes all that is kept for an FS, other than its working copies and runs.
    pub fn forget_fs(&self, fs: FsId) -> Result<()> {
        disk::remove_tree(&self.dir().join(format!("agentfs/staging/{fs}")))?;
        disk::remove_tree(&self.watch_dir(fs))?;
        let ignored = self.ignored_file(fs);
        if_exists(fs::remove_file(&ignored)).at(&ignored)?;
        failpoint("remove.home_cleared");
        Ok(())
    }

    pub(super) fn ignored_file(&self, fs: FsId) -> PathBuf {
        self.dir().join(format!("agentfs/ignored/{fs}.json"))
    }
}
