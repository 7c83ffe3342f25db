//! A purge, together with its part in this home's working copies and runs.

use std::path::PathBuf;

use section::api::working_copy::{Expunge, FindPurged, PurgedFiles};
use section::api::{PlanPurge, PurgePlan};
use section::base::ids::FsId;
use section::client::Client;
use section::client::mounts::MountRecord;
use section::workcopy::Handler;
use section::{Code, RepoPath, Result};
use section_mountd::Handle;
use serde::Serialize;

use crate::claimed::{ClaimedRun, has_directory};
use crate::runner::Runner;

/// The uncommitted files of one working copy that are at a purged path, or hold purged bytes.
#[derive(Serialize)]
pub struct UncommittedFiles {
    pub run: Option<String>,
    pub local_root: PathBuf,
    pub paths: Vec<RepoPath>,
}

pub struct PlannedPurge {
    fs: FsId,
    paths: Vec<RepoPath>,
    pub plan: PurgePlan,
    pub uncommitted: Vec<UncommittedFiles>,
}

impl Runner<'_> {
    /// Changes nothing.
    pub fn plan_purge(&self, owner: &Client, fs: FsId, paths: Vec<RepoPath>) -> Result<PlannedPurge> {
        let plan = owner.call(PlanPurge { fs, paths: paths.clone() })?;
        let uncommitted = self.in_each_copy(fs, || FindPurged(PurgedFiles::from(&plan)))?;
        Ok(PlannedPurge { fs, paths, plan, uncommitted })
    }

    /// Gives the plain files that stay. A purge that was cut short is finished by another.
    pub fn purge(&self, owner: &Client, planned: &mut PlannedPurge) -> Result<Vec<RepoPath>> {
        let left = owner.purge(planned.fs, planned.paths.clone(), &planned.plan)?;
        planned.uncommitted = self.in_each_copy(planned.fs, || Expunge(PurgedFiles::from(&planned.plan)))?;
        Ok(left)
    }

    fn in_each_copy<R>(&self, fs: FsId, request: impl Fn() -> R) -> Result<Vec<UncommittedFiles>>
    where
        R: Handler<Reply = Vec<RepoPath>>,
    {
        let (runs, mut found) = (self.home.runs()?, Vec::new());
        for mut copy in self.home.mounts()?.into_iter().filter(|copy| copy.fs_id == fs) {
            let run = runs.iter().find(|run| run.installation_id == copy.installation_id).map(|run| run.name.clone());
            // A kept run has no rights until they are lent again. One that is going has its own.
            let claimed = match run.as_ref().map(|name| ClaimedRun::claim(self, name)).transpose() {
                Err(error) if error.code() == Code::MountBusy => None,
                outcome => outcome?,
            };
            if let Some(claimed) = &claimed {
                // Its own files can be destroyed without them.
                let _ = claimed.run.renew_rights(&claimed.starter, false);
                copy = MountRecord { attached: copy.attached || has_directory(&copy), ..copy };
            }
            let paths =
                Handle::open_without_mounting(self.home, &copy).and_then(|mut handle| handle.perform(request()));
            let paths = paths.map_err(|error| {
                let next = format!(
                    "{}; then purge again, for the working copy at {}",
                    error.next_step(),
                    copy.local_root.display()
                );
                error.next(next)
            })?;
            if !paths.is_empty() {
                found.push(UncommittedFiles { run, local_root: copy.local_root, paths });
            }
        }
        Ok(found)
    }
}
