//! Removing an FS, together with this home's working copies and runs of it.

use std::collections::BTreeMap;
use std::fs::File;

use section::api::working_copy::ListExport;
use section::api::{BeginRemove, EndRemove, PlanRemove, RemovalPlan, Unsaved};
use section::base::disk;
use section::base::ids::FsId;
use section::base::text::{count, some_of};
use section::client::Client;
use section::client::home::Home;
use section::client::mounts::{Mode, MountRecord};
use section::client::runs::Run;
use section::{Code, Error, Result};
use section_mountd::Handle;

use crate::claimed::{self, has_directory};
use crate::git::private::PrivateGit;
use crate::runner::Runner;

/// An FS that is gone.
pub struct RemovedFs {
    /// Its `unsaved` lists all that was lost.
    pub plan: RemovalPlan,
    pub working_copies: Vec<MountRecord>,
    pub runs: Vec<String>,
}

/// What one home has of one FS. Its runs cannot be resumed while this lives.
struct LocalState<'a> {
    home: &'a Home,
    fs: FsId,
    runs: BTreeMap<String, (Run, File)>,
    /// The working copies of runs are not among these.
    copies: Vec<MountRecord>,
}

impl Runner<'_> {
    /// Leaves the plain files. A refusal deletes nothing, and a removal that was cut short is finished by another call.
    pub fn remove_fs(&self, owner: &Client, fs: FsId, force: bool) -> Result<RemovedFs> {
        let RemovalPlan { name, is_begun, unsaved: unsaved_there, .. } = owner.call(PlanRemove(fs))?;
        if !is_begun {
            // A run whose proposal was merged holds nothing, but learns that only when it is looked at.
            let runs = self.home.runs()?;
            self.finish_merged(|id| runs.iter().any(|run| run.fs_id == fs && run.proposal == Some(id)))?;
        }
        let mut local = LocalState { home: self.home, fs, runs: BTreeMap::new(), copies: Vec::new() };
        local.refresh()?;

        let mut lost = Vec::new();
        if !is_begun {
            let check = |unsaved: &[Unsaved]| {
                if force || unsaved.is_empty() { Ok(()) } else { Err(Unsaved::refusal(&name, unsaved)) }
            };
            check(&[local.unsaved()?, unsaved_there].concat())?;
            local.detach()?;
            // A program may have written until its mount was taken away.
            lost = local.unsaved()?;
            check(&lost)?;
        }
        let mut plan = owner.call(BeginRemove { fs, force })?;
        plan.unsaved.splice(..0, lost);

        // Nothing can be attached or started from here on, so this is the last that there is.
        local.refresh()?;
        let (working_copies, runs) = (local.copies.clone(), local.runs.keys().cloned().collect());
        local.detach()?;
        local.delete()?;
        owner.call(EndRemove(fs))?;
        Ok(RemovedFs { plan, working_copies, runs })
    }
}

impl LocalState<'_> {
    /// Fails if a run is going, since ending someone's command is for a person to decide.
    fn refresh(&mut self) -> Result<()> {
        let mut going = Vec::new();
        for run in self.home.runs()?.into_iter().filter(|run| run.fs_id == self.fs) {
            if self.runs.contains_key(&run.name) {
                continue;
            }
            match self.home.claim_run(&run.name) {
                Ok(claim) => _ = self.runs.insert(run.name.clone(), (run, claim)),
                Err(error) if error.code() == Code::MountBusy => going.push(run.name),
                Err(error) => return Err(error),
            }
        }
        if !going.is_empty() {
            let names = some_of(&going);
            return Err(Error::new(Code::MountBusy, format!("{} still going: {names}", count(going.len(), "run")))
                .with("runs", going)
                .next("wait for each, or end it; `--force` does not end a run"));
        }
        for copy in self.home.mounts()?.into_iter().filter(|copy| copy.fs_id == self.fs) {
            if !self.runs.values().any(|(run, _)| run.installation_id == copy.installation_id) {
                // The others stay listed, since a view's record goes as soon as it is detached.
                self.copies.retain(|known| known.state_dir(self.home) != copy.state_dir(self.home));
                self.copies.push(copy);
            }
        }
        Ok(())
    }

    fn unsaved(&self) -> Result<Vec<Unsaved>> {
        let mut unsaved = Vec::new();
        for copy in self.copies.iter().filter(|copy| copy.at.is_none()) {
            // In copy mode the directory stays, and its ignored files with it.
            let holds = work_in(self.home, copy, |_| copy.mode == Mode::Fuse);
            if !holds.is_empty() {
                let login = self.home.login_of(copy.installation_id);
                let agent = login.map_or_else(|_| copy.agent_id.to_string(), |login| login.name);
                let local_root = copy.local_root.clone();
                unsaved.push(Unsaved::WorkingCopy { local_root, agent, holds: holds.join(" and ") });
            }
        }
        for (run, _) in self.runs.values() {
            let holds = self.work_of(run)?;
            if !holds.is_empty() {
                unsaved.push(Unsaved::Run { name: run.name.clone(), holds: holds.join(" and ") });
            }
        }
        Ok(unsaved)
    }

    fn work_of(&self, run: &Run) -> Result<Vec<String>> {
        let (git, mut holds) = (PrivateGit::of(self.home, run), Vec::new());
        if let Some(copy) = run.working_copy(self.home)? {
            // Without its rights a run's work is still found, but files that are ignored or unchanged may count too.
            let starter = run.connect_starter(self.home).ok().filter(|it| run.renew_rights(it, false).is_ok());
            let copy = MountRecord { attached: copy.attached || has_directory(&copy), ..copy };
            // A run that was killed left the mount point of its `.git`.
            holds = work_in(self.home, &copy, |path| path != b".git" || !git.dir.exists());
            if let Some(starter) = starter {
                run.revoke_rights(&starter);
            }
        }
        if git.has_commits() {
            holds.push("git commits of its own".to_owned());
        }
        Ok(holds)
    }

    fn detach(&mut self) -> Result<()> {
        for copy in self.copies.iter_mut().filter(|copy| copy.attached) {
            section_mountd::detach(self.home, copy)?;
            copy.attached = false;
        }
        for (run, _) in self.runs.values() {
            claimed::detach(self.home, run)?;
        }
        Ok(())
    }

    fn delete(self) -> Result<()> {
        for copy in &self.copies {
            self.home.forget_copy(copy)?;
        }
        for (run, _) in self.runs.values() {
            if let Some(copy) = run.working_copy(self.home)? {
                if has_directory(&copy) {
                    disk::remove_tree(&copy.local_root)?;
                }
                self.home.forget_copy(&copy)?;
            }
            self.home.forget_run(run)?;
        }
        self.home.forget_fs(self.fs)
    }
}

/// Gives a phrase for each kind of work in a working copy. It asks as an export does, which needs no grant. One that
/// cannot be read may hold anything.
fn work_in(home: &Home, copy: &MountRecord, counts_if_ignored: impl Fn(&[u8]) -> bool) -> Vec<String> {
    let list = match Handle::open_without_mounting(home, copy).and_then(|mut handle| handle.perform(ListExport)) {
        Ok(list) => list,
        Err(error) => return vec![format!("work that cannot be listed ({error})")],
    };
    let uncommitted = list.items.len() + list.on_disk.len() + list.unlisted.len() + list.withheld_count;
    let ignored = list.ignored.iter().filter(|path| counts_if_ignored(path)).count();
    let kinds = [(uncommitted, "uncommitted path"), (ignored, "ignored path")];
    kinds.into_iter().filter(|(number, _)| *number > 0).map(|(number, noun)| count(number, noun)).collect()
}
