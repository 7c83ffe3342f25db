//! A working copy's part in a purge.

use std::collections::HashSet;

use super::{Effect, Handler};
use crate::api::working_copy::{Expunge, FindPurged, PurgedFiles};
use crate::workcopy::WorkingCopy;
use crate::workcopy::table::{LocalFile, Occasion};
use crate::{RepoPath, Result};

impl WorkingCopy {
    /// Ignored files count too, and so do the sides of conflicts.
    fn local_files_among(&self, purged: &PurgedFiles) -> Result<Vec<LocalFile>> {
        let (paths, sizes): (HashSet<_>, HashSet<_>) = (purged.files.iter().collect(), purged.sizes.iter().collect());
        let (contents, mut found): (HashSet<_>, _) = (purged.contents.iter().collect(), Vec::new());
        let files = self.table().local_files();
        for file in files {
            let has_content = || -> Result<bool> {
                let snapshot = self.table().snapshot(file.ino).ok();
                snapshot.map_or(Ok(false), |snapshot| Ok(contents.contains(&self.table.hash(&snapshot)?)))
            };
            if file.path.as_ref().is_some_and(|path| paths.contains(path))
                || file.underlay.is_some_and(|hash| contents.contains(&hash))
                || (sizes.contains(&file.size) && has_content()?)
            {
                found.push(file);
            }
        }
        Ok(found)
    }
}

fn paths_of(files: Vec<LocalFile>) -> Vec<RepoPath> {
    let mut paths: Vec<RepoPath> = files.into_iter().filter_map(|file| file.path).collect();
    paths.sort();
    paths.dedup();
    paths
}

impl Handler for FindPurged {
    const EFFECT: Effect = Effect::Reads;

    fn run(self, copy: &WorkingCopy) -> Result<Vec<RepoPath>> {
        copy.local_files_among(&self.0).map(paths_of)
    }
}

impl Handler for Expunge {
    const EFFECT: Effect = Effect::Changes;

    fn run(self, copy: &WorkingCopy) -> Result<Vec<RepoPath>> {
        let files = copy.local_files_among(&self.0)?;
        for file in &files {
            copy.table.with(|table| table.expunge(file))?;
        }
        if let Some(directory) = &copy.plain_directory {
            directory.lock().expunge(&self.0)?;
        }
        copy.table.compact(Occasion::GrowingFast)?;
        copy.table.tidy()?;
        Ok(paths_of(files))
    }
}
