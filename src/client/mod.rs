//! An agent's side of the authority: its keys, its local state, and the flows that need its signature.

mod create;
mod forget;
pub mod home;

pub mod mounts;
mod proposals;
mod purge;
mod remote;
mod revert;
pub mod runs;

use std::io::{BufRead, Read, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use self::home::{Home, Login};
use self::remote::Remote;
use crate::api::{
    ApplyChange, Cursor, EVENTS_PER_PAGE, FileRange, Intent, Landed, ListAgents, ListChunks, ListEvents, Method, Plan,
    PlanChange, PresignedFile, ReadFiles, Request, Submit,
};
use crate::authority::replay::Ask;
use crate::authority::{Authority, Caller, Context, Handler, access};
use crate::base::error::Context as _;
use crate::base::ids::{AgentId, CommitId, FsId};
use crate::base::text::check_name;
use crate::base::time;
use crate::config::{Config, Provider};
use crate::policy::signing::Domain;
use crate::records::{Authorship, Event, changes_hash};
use crate::source::{NO_PROGRESS, Progress};
use crate::staging::{Origin, Patcher, StagedChange, Staging};
use crate::store::Change;
use crate::wire::{self, Answer, Follow, Rpc};
use crate::{Code, Error, Result};

pub use self::create::Imported;

/// The client waits this long between tries at a service that did not answer.
const PAUSE: Duration = Duration::from_millis(300);
const UPLOAD_ATTEMPTS: usize = 3;

#[derive(Clone)]
enum Route {
    Embedded(Arc<Authority>),
    Remote(Arc<Remote>),
}

#[derive(Clone)]
pub struct Client {
    route: Route,
    caller: Caller,
    pub home: Home,
    pub login: Login,
    pub control_dir: PathBuf,
    /// For a remote authority, this holds its address and how much a working copy may cache.
    pub remote: Option<(String, u64)>,
}

/// A commit that is staged and not yet signed.
pub struct Draft<'a> {
    pub staging: Staging,
    pub base: Option<CommitId>,
    pub summary: &'a str,
    pub changes: Vec<StagedChange>,
    pub rebase: bool,
    /// Its content is the backing source's own.
    pub adopt: bool,
}

/// Checks that the authority answers. This needs no login.
pub fn check_authority(config: Config) -> Result<()> {
    let Some(endpoint) = &config.endpoint else { return Authority::open(config)?.check_health() };
    match remote::Http::new(endpoint)?.call_anonymously::<()>(wire::ISSUE_CREDENTIAL, (), None) {
        Err(error) if error.code() == Code::UnknownAgent => Ok(()),
        other => other,
    }
}

impl Ask for Client {
    fn call<C: Method + Handler>(&self, call: C) -> Result<C::Reply> {
        Client::call(self, call)
    }

    fn read(&self, fs: FsId, at: &Origin, size: u64) -> Result<Vec<u8>> {
        Client::read(self, fs, at, size)
    }
}

impl Client {
    /// A service is not contacted yet, unless `acting_as` is a name.
    pub fn connect(home: Home, config: Config, login: Login, acting_as: Option<&str>) -> Result<Self> {
        let control_dir = config.path.clone();
        let Some(endpoint) = &config.endpoint else {
            let authority = Authority::open(config)?;
            let caller = authority.authenticate(login.installation_id, &login.token, acting_as)?;
            return Ok(Self {
                route: Route::Embedded(Arc::new(authority)),
                caller,
                home,
                login,
                control_dir,
                remote: None,
            });
        };
        let route =
            Route::Remote(Arc::new(Remote::new(endpoint, login.clone(), home.credential_file(login.installation_id))?));
        let caller = Caller {
            agent: login.agent_id,
            installation: login.installation_id,
            acting_as: None,
            room: None,
            run_starter: None,
        };
        let mut client = Self {
            route,
            caller,
            home,
            login,
            control_dir,
            remote: Some((endpoint.url.to_string(), config.cache_bytes)),
        };
        client.caller.acting_as =
            acting_as.map(|word| client.agent_id(word)).transpose()?.filter(|seat| *seat != client.caller.agent);
        Ok(client)
    }

    fn agent_id(&self, word: &str) -> Result<AgentId> {
        word.parse().or_else(|_| {
            let found = self.call(ListAgents)?.into_iter().find(|agent| agent.name.eq_ignore_ascii_case(word));
            found.map(|agent| agent.agent_id).ok_or_else(|| crate::control::agents::unknown_agent(word))
        })
    }

    /// From here on, calls about `fs` are held to the room's floor.
    pub fn enter_room(&mut self, fs: FsId, room: Option<String>) -> Result<()> {
        if let Some(room) = &room {
            check_name("room", room)?;
        }
        self.caller.room = room.map(|room| (fs, room));
        Ok(())
    }

    /// Says whether no call waits on a network.
    pub(crate) fn is_on_this_machine(&self) -> bool {
        let Route::Embedded(authority) = &self.route else { return false };
        let config = authority.config();
        config.database.is_none() && config.profiles.values().all(|it| matches!(it.provider, Provider::Directory(_)))
    }

    /// Says whether a listing is little work for the embedded authority. A failure is left for the listing to report.
    pub(crate) fn is_quick_to_list(&self, fs: FsId, dir: &Origin) -> bool {
        let Route::Embedded(authority) = &self.route else { return false };
        self.context(authority, NO_PROGRESS).is_quick_to_list(fs, dir).unwrap_or(false)
    }

    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    fn context<'a>(&'a self, authority: &'a Authority, progress: Progress<'a>) -> Context<'a> {
        Context { authority, caller: &self.caller, home: self.home.dir(), progress }
    }

    /// Runs `work` on a service. In a room, one that cannot be reached closes it.
    fn ask<T>(&self, remote: &Remote, work: impl FnOnce() -> Result<T>) -> Result<T> {
        remote
            .check_not_stalled()
            .and_then(|()| work())
            .map_err(|error| access::close_if_unreachable(error, &self.caller))
    }

    pub fn call<C: Method + Handler>(&self, call: C) -> Result<C::Reply> {
        self.call_with(call, NO_PROGRESS)
    }

    fn call_with<C: Method + Handler>(&self, call: C, progress: Progress<'_>) -> Result<C::Reply> {
        match &self.route {
            Route::Embedded(authority) => self.context(authority, progress).answer(call),
            Route::Remote(remote) => self.ask(remote, || self.probe(call)),
        }
    }

    /// Works like `call`, but tries even a service that has been silent, which is how its return is noticed.
    pub fn probe<C: Method + Handler>(&self, call: C) -> Result<C::Reply> {
        match &self.route {
            Route::Embedded(_) => self.call(call),
            Route::Remote(remote) => call.fetch_whole(|params| {
                remote.request(wire::RPC, &self.caller, &Rpc { method: C::NAME.to_owned(), params })?.reply()
            }),
        }
    }

    /// Hands `each` the bytes of each range, which must lie within its file.
    pub(crate) fn read_ranges(
        &self,
        fs: FsId,
        ranges: Vec<FileRange>,
        mut each: impl FnMut(usize, Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let (lengths, request) = (ranges.iter().map(|range| range.len).collect::<Vec<_>>(), ReadFiles { fs, ranges });
        match &self.route {
            Route::Embedded(authority) => {
                let mut parts = request.open(&self.context(authority, NO_PROGRESS))?;
                for (index, len) in lengths.into_iter().enumerate() {
                    each(index, parts.bytes(len)?)?;
                }
                Ok(())
            }
            Route::Remote(remote) => self.ask(remote, || {
                let mut incoming = remote.request(wire::CONTENT, &self.caller, &request)?;
                for (index, len) in lengths.into_iter().enumerate() {
                    each(index, incoming.exactly(len)?)?;
                }
                Ok(())
            }),
        }
    }

    pub(crate) fn read_range(&self, fs: FsId, at: Origin, offset: u64, len: u64) -> Result<Vec<u8>> {
        let mut found = Vec::new();
        self.read_ranges(fs, vec![FileRange { at, offset, len }], |_, bytes| {
            found = bytes;
            Ok(())
        })?;
        Ok(found)
    }

    /// Gives the whole of a file that is known to be small enough to hold.
    pub fn read(&self, fs: FsId, at: &Origin, size: u64) -> Result<Vec<u8>> {
        self.read_range(fs, at.clone(), 0, size)
    }

    /// Each request is read to its end before `out` is written, since a service cuts off a client that stops reading.
    pub fn copy_file(&self, fs: FsId, at: &Origin, size: u64, out: &mut dyn Write) -> Result<()> {
        const STEP: u64 = 8 << 20;
        for offset in (0..size).step_by(STEP as usize) {
            out.write_all(&self.read_range(fs, at.clone(), offset, STEP.min(size - offset))?)
                .doing("writing a file")?;
        }
        Ok(())
    }

    /// Gives what finds the chunks that a change keeps of the file in `base`. If that cannot be listed, all is sent.
    pub(crate) fn patcher(&self, fs: FsId, base: Option<CommitId>, change: &Change) -> Patcher {
        /// Sending a smaller file costs less than asking.
        const LEAST_BYTES: u64 = 512 << 10;
        let commit = base.filter(|_| change.old.as_ref().is_some_and(|old| old.size() >= LEAST_BYTES));
        let list =
            |commit| self.call(ListChunks { fs, at: Origin { commit, path: change.path.clone() }, offset: 0 }).ok();
        Patcher::new(commit.and_then(list).into_iter().flatten().map(|chunk| (chunk.fingerprint, chunk.size)))
    }

    /// Gives a range of a URL that the authority has signed.
    pub(crate) fn download(&self, link: &PresignedFile, offset: u64, len: u64) -> Result<Vec<u8>> {
        match &self.route {
            Route::Remote(remote) => remote.download(link, offset, len),
            Route::Embedded(_) => Err(Error::invalid("the embedded authority reads the bucket itself")),
        }
    }

    /// Hands `each` the events after `cursor` that there are now, up to `limit`, and moves the cursor along.
    pub fn replay(
        &self,
        fs: FsId,
        cursor: &mut Cursor,
        mut limit: u64,
        validate: bool,
        each: &mut dyn FnMut(&Event) -> Result<()>,
    ) -> Result<()> {
        loop {
            let page = self.call(ListEvents { fs, after: cursor.clone(), limit, validate })?;
            for event in &page {
                each(event)?;
                *cursor = Cursor::Seq(event.seq);
            }
            limit = limit.saturating_sub(page.len() as u64);
            if (page.len() as u64) < EVENTS_PER_PAGE {
                return Ok(());
            }
        }
    }

    /// Hands `each` every event after `cursor`, for ever. A service that goes away is waited for, and nothing is missed
    /// or repeated.
    pub fn follow(&self, fs: FsId, mut cursor: Cursor, each: &mut dyn FnMut(&Event) -> Result<()>) -> Result<()> {
        self.replay(fs, &mut cursor, u64::MAX, false, each)?;
        match &self.route {
            Route::Embedded(authority) => {
                let wakeups = authority.subscribe(fs)?;
                loop {
                    self.replay(fs, &mut cursor, u64::MAX, false, each)?;
                    wakeups.wait(Duration::MAX);
                }
            }
            Route::Remote(remote) => loop {
                let mut listen = || {
                    for line in
                        remote.request(wire::EVENTS, &self.caller, &Follow { fs, after: cursor.clone() })?.lines()
                    {
                        let Ok(answer) = serde_json::from_str::<Answer<Event>>(&line.doing("reading events")?) else {
                            continue;
                        };
                        let event = answer.into_reply()?.value;
                        each(&event)?;
                        cursor = Cursor::Seq(event.seq);
                    }
                    Ok(())
                };
                let is_passing = |error: &Error| {
                    error.code() == Code::ServiceUnavailable || error.detail(wire::RETRY_AFTER).is_some()
                };
                match listen() {
                    Err(error) if !is_passing(&error) => return Err(error),
                    _ => {}
                }
                std::thread::sleep(PAUSE);
            },
        }
    }

    pub(crate) fn sign(&self, draft: Draft<'_>, domain: Domain) -> Result<(Submit, Staging)> {
        let Draft { staging, base, summary, changes, rebase, adopt } = draft;
        let (fs, commit) = (staging.fs, staging.commit);
        let snapshot = staging.write_manifest(base, &changes)?;
        let changes_hash = changes_hash(changes.iter().map(AsRef::as_ref));
        let authorship = Authorship { fs_id: fs, commit_id: commit, base_commit_id: base, summary, changes_hash };
        let signature = self.login.key.sign(domain, &authorship);
        Ok((
            Submit { fs, commit, base, summary: summary.to_owned(), changes, snapshot, signature, rebase, adopt },
            staging,
        ))
    }

    /// Signs and submits. The snapshot stays on disk only if the commit stands and may still need it.
    pub fn submit(&self, draft: Draft<'_>, progress: Progress<'_>) -> Result<Landed> {
        let (submit, staging) = self.sign(draft, Domain::Commit)?;
        match &self.route {
            Route::Remote(remote) => self.ask(remote, || self.upload(remote, wire::COMMIT, &submit, &submit, &staging)),
            Route::Embedded(authority) => submit.run(&self.context(authority, progress)).inspect(|landed| {
                if landed.failure.is_some() {
                    staging.keep();
                }
            }),
        }
    }

    /// Sending it again is safe, since it finds itself by its id. So a lost answer is simply asked for again.
    fn upload<C: Request>(
        &self,
        remote: &Remote,
        route: &str,
        call: &C,
        submit: &Submit,
        staging: &Staging,
    ) -> Result<C::Reply> {
        let description = Arc::new(remote::encode(call)?);
        let body = || -> remote::WriteBody {
            let (description, files) =
                (description.clone(), staging.contents(if submit.adopt { &[] } else { &submit.changes }));
            Box::new(move |out| {
                out.write_all(&description).and_then(|()| out.write_all(b"\n"))?;
                let mut buffer = vec![0; 256 << 10];
                for mut file in files? {
                    while let count @ 1.. = file.read(&mut buffer)? {
                        out.write_all(&buffer[..count])?;
                    }
                }
                Ok(())
            })
        };
        let send = || remote.upload(route, &self.caller, &body)?.answer();
        for _ in 1..UPLOAD_ATTEMPTS {
            match send() {
                Err(error) if error.code() == Code::ServiceUnavailable && remote.check_not_stalled().is_ok() => {
                    std::thread::sleep(PAUSE)
                }
                outcome => return outcome,
            }
        }
        send()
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
                Err(error) => return Err(error),
                Ok(()) => return Ok(plan),
            }
        }
    }
}
