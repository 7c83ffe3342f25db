//! The plain files of a backing directory.

use std::path::Path;

use super::{Directory, drift, materialize, progress_log};
use crate::base::beneath::Dir;
use crate::base::error::Context;
use crate::source::scan::ScanRoot;
use crate::source::{Checkout, Difference, LeftOut, Progress, Scan, ScanOptions, Storage, Writing};
use crate::staging::{StagedChange, Staging};
use crate::store::Change;
use crate::store::diff::NodeChange;
use crate::store::object::ObjectRef;
use crate::store::reader::Store;
use crate::{RepoPath, Result};

impl Checkout for Directory {
    fn is_on_disk(&self, path: &RepoPath) -> Result<bool> {
        let at = self.root.join(path.as_str());
        let Some(dir) = self.root_dir()?.dir_if_real(path.parent().as_str()).at(&at)? else { return Ok(false) };
        Ok(dir.stat(path.name().as_bytes()).at(&at)?.is_some())
    }

    fn drifted(&self, changes: &[Change]) -> Result<Vec<RepoPath>> {
        drift::drifted(self, changes)
    }

    fn materialize(&self, changes: &[NodeChange], writing: &Writing<'_>) -> Result<()> {
        materialize::run(self, changes, writing)
    }

    fn end_attempts(&self) -> Result<()> {
        self.delete_record(progress_log::KEY)
    }

    fn scan(&self, store: &Store, tree: Option<ObjectRef>, options: &ScanOptions) -> Result<Scan> {
        top(&self.root)?.compare(self, store, tree, options)
    }

    fn stage(&self, found: Vec<Difference>, staging: &Staging, progress: Progress<'_>) -> Result<Vec<StagedChange>> {
        top(&self.root)?.stage(Some(self), found, staging, progress)
    }
}

fn top(root: &Path) -> Result<ScanRoot<Dir>> {
    Ok(ScanRoot { folder: Dir::open(root).at(root)?, label: root.display().to_string() })
}

/// Stages a tree that is not a backing source, and says what was left out.
pub(crate) fn import(
    root: &Path,
    options: &ScanOptions,
    staging: &Staging,
    progress: Progress<'_>,
) -> Result<(Vec<StagedChange>, Vec<LeftOut>)> {
    let top = top(root)?;
    let Scan { differences, left_out } = top.everything(options)?;
    Ok((top.stage(None, differences, staging, progress)?, left_out))
}
