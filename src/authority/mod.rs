//! The authority: the one place that checks grants, and the only one that touches a backing source.
//!
//! It has a [`Handler`] for each request in [`crate::api`]. The same handler runs in a client's process and in a
//! service.

pub(crate) mod access;
pub(crate) mod collect;
pub(crate) mod commit;
pub(crate) mod content;
pub mod create;
pub(crate) mod drift;
pub(crate) mod events;
pub(crate) mod filesystems;
pub mod governance;
pub(crate) mod history;
pub(crate) mod identity;
mod lifecycle;
pub mod methods;
mod mirror;
mod objects;
pub(crate) mod pages;
mod policy_loader;
pub(crate) mod proposals;
pub(crate) mod purge;
pub(crate) mod replay;
pub mod runs;
pub(crate) mod shares;
mod snapshots;
#[cfg(test)]
mod tests;
pub(crate) mod trees;
pub mod verify;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quick_cache::sync::Cache;
use serde::Serialize;

use self::access::{Access, AccessCache};
use self::commit::WriterQueue;
use self::pages::ROWS_AT_ONCE;
use self::purge::Purged;
use crate::api::{Reply, Request};
use crate::base::ids::{AgentId, CommitId, FsId, InstallationId, ProposalId};
use crate::config::Config;
use crate::control::commits::unknown_commit;
use crate::control::filesystems::{FsDefinition, no_such_id};
use crate::control::leases::Lease;
use crate::control::{Control, Tx};
use crate::policy::action::Action;
use crate::policy::region::Target;
use crate::policy::review::Party;
use crate::policy::signing::{Domain, PrivateKey, Signature};
use crate::records::Commit;
use crate::source::{Fence, Progress, Source};
use crate::store::object::ObjectRef;
use crate::store::reader::Store;
use crate::{Code, Error, Result};

/// Carries out one kind of request.
pub trait Handler: Request {
    fn run(self, cx: &Context<'_>) -> Result<Self::Reply>;

    /// Runs the request for a client of the service, which gets a long list a page at a time.
    fn run_paged(self, cx: &Context<'_>) -> Result<Reply<Self::Reply>> {
        Ok(Reply { value: self.run(cx)?, is_partial: false })
    }
}

/// Who is asking, as [`Authority::authenticate`] established it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Caller {
    pub agent: AgentId,
    pub installation: InstallationId,
    /// The seat in whose name it works, if not its own.
    pub acting_as: Option<AgentId>,
    /// The room that sees its output in one FS.
    pub room: Option<(FsId, String)>,
    /// Who started it, if it is a run.
    pub run_starter: Option<AgentId>,
}

impl Caller {
    pub fn principal(&self) -> AgentId {
        self.acting_as.unwrap_or(self.agent)
    }

    /// Whose share of the service it uses. Anyone may start runs, so they count as their starter.
    pub fn account(&self) -> AgentId {
        self.run_starter.unwrap_or(self.agent)
    }

    pub(crate) fn party(&self) -> Party {
        Party { agent_id: self.principal(), actor_agent_id: self.agent, installation_id: self.installation }
    }
}

pub struct Authority {
    control: Control,
    config: Config,
    /// Each FS comes with the stamp of its row.
    open: Cache<FsId, (Arc<str>, Arc<OpenFs>)>,
    /// Its callers are on other machines, and are not trusted with anything of this one.
    is_service: bool,
}

impl Authority {
    pub fn open(config: Config) -> Result<Self> {
        Ok(Self { control: Control::open(&config)?, config, open: Cache::new(256), is_service: false })
    }

    pub fn for_service(config: Config) -> Result<Self> {
        Ok(Self { is_service: true, ..Self::open(config)? })
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub(crate) fn check_health(&self) -> Result<()> {
        self.control.read(|tx| tx.find_agent("").map(drop))
    }

    /// An unfinished FS is not kept: once it is undone, its id and its place may each become another's. The row is
    /// read each time, since another process may have moved or removed the FS.
    fn open_fs(&self, tx: &Tx<'_>, fs: FsId) -> Result<Arc<OpenFs>> {
        let stamp = tx.fs_stamp(fs)?.unwrap_or_default();
        if let Some((_, open)) = self.open.get(&fs).filter(|(known, _)| **known == stamp) {
            return Ok(open);
        }
        let row = tx.fs(fs).inspect_err(|_| _ = self.open.remove(&fs))?;
        let open = Arc::new(OpenFs::new(row.definition, tx.signing_key(fs)?, &self.config)?);
        if row.ready {
            self.open.insert(fs, (stamp.into(), open.clone()));
        }
        Ok(open)
    }
}

impl Fence for Lease {
    fn is_held(&self) -> bool {
        Lease::is_held(self)
    }
}

/// An FS's source and caches. Nothing cached here can go stale unnoticed: it is immutable or carries a version.
pub(crate) struct OpenFs {
    id: FsId,
    definition: FsDefinition,
    signing_key: PrivateKey,
    source: Source,
    store: Store,
    /// A snapshot may have been freed since its root was put here.
    roots: Cache<CommitId, Option<ObjectRef>>,
    /// This comes with the policy's version.
    purged: Mutex<Option<(u64, Arc<Purged>)>>,
    access: AccessCache,
    writers: WriterQueue,
}

impl OpenFs {
    fn new(definition: FsDefinition, signing_key: PrivateKey, config: &Config) -> Result<Self> {
        let source = definition.location.open(config)?;
        let (id, store) = (definition.record.fs_id, Store::new(source.storage.clone()));
        Ok(Self {
            id,
            definition,
            signing_key,
            source,
            store,
            roots: Cache::new(256),
            purged: Mutex::default(),
            access: access::new_cache(),
            writers: WriterQueue::default(),
        })
    }

    /// The seal key tells an FS from a later one that was given its id.
    fn is_as(&self, current: &FsDefinition) -> bool {
        self.definition.seal_key == current.seal_key && self.definition.location == current.location
    }

    fn name(&self) -> &str {
        &self.definition.record.name
    }

    fn find_root(&self, tx: &Tx<'_>, id: CommitId) -> Result<Option<ObjectRef>> {
        if let Some(commit) = tx.find_commit(self.id, id)? {
            return Ok(commit.root_tree);
        }
        if let Some(snapshot) = tx.find_snapshot(self.id, id)? {
            return Ok(snapshot.root_tree);
        }
        let closed = tx.find_proposal(self.id, ProposalId(id.0))?.ok_or_else(|| unknown_commit(id))?;
        let message = format!("{} was closed, and its files have been freed", closed.proposal.proposal_id.short());
        Err(Error::new(Code::ProposalClosed, message))
    }

    /// Gives the root tree of a commit or a snapshot. `None` stands for the empty state before the first commit.
    fn root(&self, tx: &Tx<'_>, commit: Option<CommitId>) -> Result<Option<ObjectRef>> {
        commit.map_or(Ok(None), |id| self.roots.get_or_insert_with(&id, || self.find_root(tx, id)))
    }

    /// Fails unless `id` is a commit, or a snapshot that has not been freed.
    fn check_exists(&self, tx: &Tx<'_>, id: CommitId) -> Result<()> {
        self.find_root(tx, id).map(drop)
    }

    /// Commits, snapshots and proposals share one set of ids.
    fn knows_id(&self, tx: &Tx<'_>, id: CommitId) -> Result<bool> {
        Ok(tx.find_commit(self.id, id)?.is_some()
            || tx.find_snapshot(self.id, id)?.is_some()
            || tx.find_proposal(self.id, ProposalId(id.0))?.is_some())
    }
}

/// What a call runs with.
pub struct Context<'a> {
    pub authority: &'a Authority,
    pub caller: &'a Caller,
    /// The directory that holds `agentfs/staging`.
    pub home: &'a Path,
    pub progress: Progress<'a>,
}

impl Context<'_> {
    fn control(&self) -> &Control {
        &self.authority.control
    }

    fn open(&self, tx: &Tx<'_>, fs: FsId) -> Result<Arc<OpenFs>> {
        self.authority.open_fs(tx, fs)
    }

    fn fence(&self, fs: &OpenFs, timeout: Duration) -> Result<Option<Box<dyn Fence>>> {
        let lease =
            || Ok(self.control().lease(fs.id.to_string(), timeout)?.map(|lease| Box::new(lease) as Box<dyn Fence>));
        let fence = fs.source.storage.fence(timeout, &lease)?;
        match self.control().read(|tx| tx.find_fs(fs.id))? {
            Some(row) if fs.is_as(&row.definition) => Ok(fence),
            Some(_) => Err(Error::new(Code::MetadataWriteConflict, format!("{} was moved just now", fs.name()))),
            None => Err(no_such_id(fs.id)),
        }
    }

    /// Hands `visit` each commit above `height`, oldest first.
    fn each_commit(&self, fs: &OpenFs, mut height: u64, visit: &mut dyn FnMut(&Commit) -> Result<()>) -> Result<()> {
        loop {
            let mut page =
                self.control().read(|tx| tx.commits_from(fs.id, height + ROWS_AT_ONCE, None, ROWS_AT_ONCE))?;
            page.retain(|commit| commit.height > height);
            let Some(newest) = page.first() else { return Ok(()) };
            height = newest.height;
            page.iter().rev().try_for_each(&mut *visit)?;
        }
    }

    /// Checks that the caller's own key made a signature.
    fn has_signed(&self, tx: &Tx<'_>, domain: Domain, statement: &impl Serialize, signature: &Signature) -> Result<()> {
        let key = tx.installation(self.caller.installation)?.map(|it| it.public_key);
        if key.is_some_and(|key| key.verifies(domain, statement, signature)) {
            Ok(())
        } else {
            Err(Error::invalid("the signature does not verify"))
        }
    }

    /// Every request starts here: the caller must be allowed `action` somewhere in the FS.
    fn admit(&self, tx: &Tx<'_>, fs: FsId, action: Action) -> Result<(Arc<OpenFs>, Arc<Access>)> {
        let fs = self.open(tx, fs)?;
        let access = Access::current(tx, &fs, self.caller)?;
        if action != Action::Read || !access.reads_something {
            access.check(action, Target::Anywhere)?;
        }
        Ok((fs, access))
    }

    /// Works like `reading`, for what is about the rights themselves, which a manager or a delegate may see without
    /// `read`.
    fn reading_policy<T>(&self, fs: FsId, work: impl FnOnce(&Tx<'_>, &OpenFs, &Access) -> Result<T>) -> Result<T> {
        self.control().read(|tx| {
            let fs = self.open(tx, fs)?;
            let access = Access::current(tx, &fs, self.caller)?;
            let is_delegate = !access.principal.stopped
                && access.principal.own.iter().any(|held| held.reach.is_ok() && held.record.as_delegation().is_some());
            if !is_delegate && access.check(Action::Manage, Target::Anywhere).is_err() {
                access.check(Action::Read, Target::Anywhere)?;
            }
            work(tx, &fs, &access)
        })
    }

    /// Runs `work` for a reader, on one snapshot of the control store.
    fn reading<T>(&self, fs: FsId, work: impl FnOnce(&Tx<'_>, &OpenFs, &Access) -> Result<T>) -> Result<T> {
        let outcome = self.control().read(|tx| {
            let (fs, access) = self.admit(tx, fs, Action::Read)?;
            work(tx, &fs, &access)
        });
        outcome.map_err(|error| access::close_if_unreachable(error, self.caller))
    }
}
