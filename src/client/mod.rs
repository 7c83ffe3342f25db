//! An agent's side of the authority: its keys, its local state, and the flows that need its signature.

mod create;
pub mod home;
pub mod merge;
pub mod mounts;
mod revert;

use std::io::Read;
use std::sync::Arc;

pub use self::create::Imported;
use self::home::{Home, Login};
use crate::authority::commit::{Landed, Submit};
use crate::authority::content::{READ_MAX, ReadFile};
use crate::authority::governance::{ApplyChange, Intent, Plan, PlanChange};
use crate::authority::{Authority, Call, Caller, Context};
use crate::base::ids::{CommitId, FsId};
use crate::base::time;
use crate::config::Config;
use crate::control::Wakeups;
use crate::policy::signing::Domain;
use crate::records::{Authorship, changes_hash};
use crate::source::Progress;
use crate::staging::{Origin, StagedChange, Staging};
use crate::{Code, Result};

pub const NO_PROGRESS: Progress<'static> = &|_, _| {};

#[derive(Clone)]
pub struct Client {
    authority: Arc<Authority>,
    caller: Caller,
    pub home: Home,
    pub login: Login,
}

/// A commit that is staged and not yet signed.
pub struct Draft<'a> {
    pub staging: Staging,
    pub base: Option<CommitId>,
    pub summary: &'a str,
    pub changes: Vec<StagedChange>,
    pub rebase: bool,
}

impl Client {
    pub fn connect(home: Home, config: Config, login: Login, acting_as: Option<&str>) -> Result<Self> {
        let authority = Arc::new(Authority::open(config)?);
        let caller = authority.authenticate(login.installation_id, &login.token, acting_as)?;
        Ok(Self { authority, caller, home, login })
    }

    /// From here on, calls about `fs` are held to the room's floor.
    pub fn enter_room(&mut self, fs: FsId, room: Option<String>) {
        self.caller.room = room.map(|room| (fs, room));
    }

    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    pub fn control_dir(&self) -> &std::path::Path {
        self.authority.control_dir()
    }

    fn context<'a>(&'a self, progress: Progress<'a>) -> Context<'a> {
        Context { authority: &self.authority, caller: &self.caller, home: self.home.dir(), progress }
    }

    pub fn call<C: Call>(&self, call: C) -> Result<C::Reply> {
        call.run(&self.context(NO_PROGRESS))
    }

    pub fn subscribe(&self, fs: FsId) -> Result<Box<dyn Wakeups>> {
        self.context(NO_PROGRESS).subscribe(fs)
    }

    pub fn open(&self, fs: FsId, at: Origin, size: u64) -> impl Read {
        CommittedFile { client: self, fs, at, offset: 0, size }
    }

    /// The whole of a file that is known to be small enough to hold.
    pub fn read(&self, fs: FsId, at: &Origin, size: u64) -> Result<Vec<u8>> {
        let parts = (0..size)
            .step_by(READ_MAX as usize)
            .map(|offset| self.call(ReadFile { fs, at: at.clone(), offset, len: READ_MAX }));
        Ok(parts.collect::<Result<Vec<_>>>()?.concat())
    }

    /// Signs and submits. The snapshot stays on disk only if the commit stands and still needs it.
    pub fn submit(&self, draft: Draft<'_>, progress: Progress<'_>) -> Result<Landed> {
        let Draft { staging, base, summary, changes, rebase } = draft;
        let (fs, commit) = (staging.fs, staging.commit);
        let snapshot = staging.write_manifest(base, &changes)?;
        let changes_hash = changes_hash(changes.iter().map(AsRef::as_ref));
        let authorship = Authorship { fs_id: fs, commit_id: commit, base_commit_id: base, summary, changes_hash };
        let signature = self.login.key.sign(Domain::Commit, &authorship);
        let submit = Submit { fs, commit, base, summary: summary.to_owned(), changes, snapshot, signature, rebase };
        let landed = submit.run(&self.context(progress))?;
        if landed.failure.is_some() {
            staging.keep();
        }
        Ok(landed)
    }

    /// Plans a change to the grants and, unless it is a dry run, signs and stores it.
    pub fn change_grants(&self, fs: FsId, intent: &Intent, dry_run: bool) -> Result<Plan> {
        const ATTEMPTS: usize = 200;
        let mut attempt = 0;
        loop {
            let change = PlanChange { fs, intent: intent.clone(), issued_at_ms: time::now() };
            let plan = self.call(change.clone())?;
            if dry_run || plan.records.is_empty() {
                return Ok(plan);
            }
            let signatures = plan.records.iter().map(|record| self.login.key.sign(Domain::Policy, record)).collect();
            match self.call(ApplyChange { change, signatures }) {
                // Another manager took these generations first.
                Err(error) if error.code() == Code::MetadataWriteConflict && attempt < ATTEMPTS => attempt += 1,
                outcome => return outcome.map(|()| plan),
            }
        }
    }
}

struct CommittedFile<'a> {
    client: &'a Client,
    fs: FsId,
    at: Origin,
    offset: u64,
    size: u64,
}

impl Read for CommittedFile<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        if self.offset >= self.size {
            return Ok(0);
        }
        let bytes = self.client.call(ReadFile {
            fs: self.fs,
            at: self.at.clone(),
            offset: self.offset,
            len: buffer.len() as u64,
        })?;
        self.offset += bytes.len() as u64;
        bytes.as_slice().read(buffer)
    }
}
