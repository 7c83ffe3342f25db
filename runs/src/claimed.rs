//! A run that one command has to itself: its borrowed rights, and attaching and detaching its working copy.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use section::Result;
use section::api::RUN_RIGHTS_LIFE;
use section::base::disk;
use section::client::Client;
use section::client::home::Home;
use section::client::mounts::{Mode, MountRecord};
use section::client::runs::Run;
use section_mountd::{AttachOptions, Attachment, Handle, NO_FUSE};

use crate::git::private::PrivateGit;
use crate::runner::Runner;
use crate::{project, sandbox};

/// The run's rights end when this is dropped.
pub(crate) struct ClaimedRun<'a> {
    pub(crate) runner: &'a Runner<'a>,
    pub(crate) run: Run,
    pub(crate) starter: Client,
    /// The directory that `init` governs, if the FS is a project.
    pub(crate) project: Option<PathBuf>,
    _claim: File,
}

impl Drop for ClaimedRun<'_> {
    fn drop(&mut self) {
        self.run.revoke_rights(&self.starter);
    }
}

impl<'a> ClaimedRun<'a> {
    pub(crate) fn new(runner: &'a Runner<'a>, run: Run, starter: Client, claim: File) -> Result<Self> {
        Ok(Self { runner, project: project::directory_of(&starter, run.fs_id)?, run, starter, _claim: claim })
    }

    /// This fails with `MountBusy` if the run is still going.
    pub(crate) fn claim(runner: &'a Runner<'a>, name: &str) -> Result<Self> {
        let run = runner.find(name)?;
        let claim = runner.home.claim_run(name)?;
        let starter = run.connect_starter(runner.home)?;
        Self::new(runner, run, starter, claim)
    }

    pub(crate) fn adopt_outside_edits(&self) -> Result<()> {
        // The project may have been moved while the command ran.
        match project::directory_of(&self.starter, self.run.fs_id)? {
            Some(dir) => project::adopt_outside_edits(&self.starter, self.run.fs_id, &dir, self.runner.notify),
            None => Ok(()),
        }
    }

    pub(crate) fn private_git(&self) -> PrivateGit {
        PrivateGit::of(self.runner.home, &self.run)
    }

    /// Opens the work of a run that has ended, by replaying its journal. Returns `None` if it was never attached.
    pub(crate) fn open_detached(&self) -> Result<Option<Handle>> {
        let Some(copy) = detach(self.runner.home, &self.run)? else { return Ok(None) };
        let copy = MountRecord { attached: has_directory(&copy), ..copy };
        Handle::open_without_mounting(self.runner.home, &copy).map(Some)
    }

    /// `client` has the run's own identity.
    pub(crate) fn attach(&self, client: &Client) -> Result<Attachment> {
        let run = &self.run;
        let attach_at = |root: PathBuf, mode| {
            let options =
                AttachOptions { root, at: None, config: run.config.clone(), mode: Some(mode), allow_other: false };
            let attached = section_mountd::attach(client, run.fs_id, &options);
            if attached.is_err() {
                // This removes only an empty directory. One that shows the work by now must stay.
                let _ = std::fs::remove_dir(&options.root);
            }
            attached
        };
        if let Some(earlier) = detach(self.runner.home, run)?.filter(has_directory) {
            return attach_at(earlier.local_root, Mode::Copy);
        }
        match attach_at(sandbox::scratch_dir("/tmp")?.keep(), Mode::Fuse) {
            Err(why) if why.detail(NO_FUSE).is_some() && run.room.is_none() => {
                self.runner.warn(format!("using copy mode, because {why}"));
                // The work is in the directory itself, so that must outlive a reboot.
                attach_at(sandbox::scratch_dir("/var/tmp")?.keep(), Mode::Copy)
            }
            outcome => outcome,
        }
    }

    /// Renews the run's rights for as long as `work` takes.
    pub(crate) fn with_rights<T>(&self, may_commit: bool, work: impl FnOnce() -> T) -> T {
        let (going, ended) = mpsc::channel::<()>();
        let interval = Duration::from_millis(RUN_RIGHTS_LIFE as u64 / 5);
        std::thread::scope(|threads| {
            threads.spawn(move || {
                while ended.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                    // A later try may succeed, and the mount refuses by itself if none does.
                    let _ = self.run.renew_rights(&self.starter, may_commit);
                }
            });
            let _going = going;
            work()
        })
    }
}

/// Detaches the run's working copy, also where an earlier command was killed before it could, and returns its record.
pub(crate) fn detach(home: &Home, run: &Run) -> Result<Option<MountRecord>> {
    let Some(copy) = run.working_copy(home)? else { return Ok(None) };
    if copy.attached {
        section_mountd::detach(home, &copy)?;
        let _ = std::fs::remove_dir(&copy.local_root);
    }
    Ok(Some(MountRecord { attached: false, ..copy }))
}

/// In copy mode the directory stays as long as the run does, since ignored files are nowhere else.
pub(crate) fn has_directory(copy: &MountRecord) -> bool {
    copy.mode == Mode::Copy
        && copy.local_root.symlink_metadata().is_ok_and(|it| it.is_dir() && it.uid() == nix::unistd::geteuid().as_raw())
}

/// Deletes the run and its work.
pub(crate) fn remove(home: &Home, run: &Run) -> Result<()> {
    if let Some(copy) = detach(home, run)?.filter(has_directory) {
        disk::remove_tree(&copy.local_root)?;
    }
    run.remove(home)
}
