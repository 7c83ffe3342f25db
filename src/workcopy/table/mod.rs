//! The inode table. Every change to it is a [`Record`], applied by the same code live and on replay.

mod advance;
mod checkpoint;
mod conflicts;
mod data;
mod marks;
mod metadata;
mod namespace;
mod paths;
mod record;
mod rights;
mod survey;

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use foldhash::HashMap;
use nix::errno::Errno;

use self::record::Record;
use super::host_files::{HostFiles, set_aside};
use super::journal::Journal;
use super::node::{Anchor, Attr, Body, Data, Dir, Extra, Ino, Name, Node, Time};
use super::upstream::Upstream;
use crate::api::PolicyStamp;
use crate::base::disk;
use crate::base::error::Context;
use crate::base::hash::Hash;
use crate::base::ids::CommitId;
use crate::policy::region::Region;
use crate::staging::Origin;
use crate::store::Entry;
use crate::{Error, RepoPath, Result};

pub use self::conflicts::{Conflict, ConflictKind, Take, in_the_way};
pub use self::data::{Allocation, CHUNK, Durable};
pub use self::metadata::{AttrChange, XattrMode};
pub use self::namespace::Rename;
pub use self::survey::{Current, Survey, Tolerance, Work, drop_new};

/// Journal space that only removals may use, so that a full disk can be cleared from inside the mount.
const SLACK: u64 = 256 << 10;

/// Why a file operation failed.
#[derive(Debug)]
pub enum Fault {
    Errno(Errno),
    Section(Error),
}

pub type FsResult<T> = Result<T, Fault>;

impl Fault {
    pub fn errno(&self) -> Errno {
        match self {
            Self::Errno(errno) => *errno,
            Self::Section(error) if error.is_denial() => Errno::EACCES,
            Self::Section(error) => {
                error.os_error().filter(|errno| *errno == Errno::ENOSPC as i32).map_or(Errno::EIO, Errno::from_raw)
            }
        }
    }
}

impl From<Errno> for Fault {
    fn from(errno: Errno) -> Self {
        Self::Errno(errno)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Section(error)
    }
}

impl From<std::io::Error> for Fault {
    fn from(error: std::io::Error) -> Self {
        error
            .raw_os_error()
            .map_or_else(|| Error::io("the working copy", error).into(), |errno| Errno::from_raw(errno).into())
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Errno(errno) => Error::io("the working copy", errno),
            Fault::Section(error) => error,
        }
    }
}

/// What the kernel has cached and must now forget.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Stale {
    Entry(Ino, Name),
    /// A directory's listing or a file's bytes, and its attributes.
    Listing(Ino),
    Attr(Ino),
}

pub struct Table {
    /// Boxed, since a hash table is up to half empty.
    nodes: HashMap<Ino, Box<Node>>,
    next_ino: u64,
    base: Option<CommitId>,
    base_moved_at: Time,
    /// A commit that was sent off, and whose fate the base does not show yet.
    submitted: Option<CommitId>,
    conflicts: BTreeMap<RepoPath, Vec<Conflict>>,
    /// How many conflicts keep each inode as their side.
    sides: HashMap<Ino, usize>,
    /// The path that each inode had until a sync gave it to another.
    displaced: HashMap<Ino, RepoPath>,
    /// The hashes of local files, until their next write.
    hashes: HashMap<Ino, Hash>,
    /// What committed files are shown with. The time is when the base last moved before this table was opened: no
    /// older than any file's last change, so that a build tool never takes a stale product for a fresh one.
    defaults: Attr,
    /// The part of the FS that the loaded directories show.
    sight: Option<(PolicyStamp, Region)>,
    stale: Vec<Stale>,
    upstream: Upstream,
    host: HostFiles,
    journal: Journal,
    tidied: checkpoint::Tidied,
}

impl Table {
    pub(super) fn open(dir: &Path, upstream: Upstream, first_base: Option<CommitId>) -> Result<Self> {
        let (path, data, now) = (dir.join("journal"), dir.join("data"), Time::now());
        if !path.exists() {
            set_aside(&data, &dir.with_extension(format!("orphaned-{}", crate::base::time::now())))?;
        }
        disk::create_private_dir(&data)?;
        let umask = nix::sys::stat::umask(nix::sys::stat::Mode::empty());
        nix::sys::stat::umask(umask);
        let (uid, gid) = (nix::unistd::geteuid().as_raw(), nix::unistd::getegid().as_raw());
        let defaults = Attr { perm: 0o777 & !(umask.bits() as u16), uid, gid, atime: now, mtime: now, ctime: now };
        let mut table = Self {
            nodes: HashMap::default(),
            next_ino: Ino::FIRST_FREE.0,
            base: first_base,
            base_moved_at: now,
            submitted: None,
            conflicts: BTreeMap::new(),
            sides: HashMap::default(),
            displaced: HashMap::default(),
            hashes: HashMap::default(),
            defaults,
            sight: None,
            stale: Vec::new(),
            upstream,
            host: HostFiles::new(data),
            journal: Journal::begin(&path)?,
            tidied: Default::default(),
        };
        if path.exists() {
            Journal::abandon(&path)?;
            table.journal = Journal::open(&path, |frame, position| table.replay(frame, position))?;
            table.defaults =
                Attr { atime: table.base_moved_at, mtime: table.base_moved_at, ctime: table.base_moved_at, ..defaults };
            if !table.is_a_tree() {
                return Err(disk::corrupt(&path, "its directories form a circle"));
            }
            table.recover().at(dir)?;
        } else {
            table.nodes.insert(Ino::ROOT, Node::new(defaults, Body::committed(&Entry::Dir, Anchor::Inherited)).into());
            table.checkpoint()?;
        }
        table.dir(Ino::ROOT).map_err(|_| disk::corrupt(&path, "it has no root"))?;
        Ok(table)
    }

    /// Each directory has one name at most, and the way up from it ends.
    fn is_a_tree(&self) -> bool {
        let mut sound = HashSet::new();
        self.nodes.iter().filter(|(_, node)| node.dir().is_some()).all(|(ino, node)| {
            let above = std::iter::successors(Some(*ino), |dir| Some(self.nodes.get(dir)?.links.first()?.0));
            let way: Vec<Ino> = above.take_while(|dir| !sound.contains(dir)).take(self.nodes.len() + 1).collect();
            sound.extend(way.iter().copied());
            way.len() <= self.nodes.len() && node.links.len() <= usize::from(*ino != Ino::ROOT)
        })
    }

    /// Drops what only the dead daemon's open files held, and sets each large file against its recorded size.
    fn recover(&mut self) -> std::io::Result<()> {
        self.nodes.keys().copied().collect::<Vec<_>>().into_iter().for_each(|ino| self.release(ino));
        let (mut used, mut cut_short) = (HashSet::new(), Vec::new());
        for (&ino, node) in &mut self.nodes {
            node.synced = true;
            if let Body::File { size, data: Data::Host(number) } = node.body {
                used.insert(number);
                let found = disk::if_exists(self.host.path(number).metadata())?.map_or(0, |found| found.len());
                if found < size {
                    let extra = node.extra.as_deref().cloned().unwrap_or_default();
                    cut_short.push(Record::Extra { ino, extra: Extra { lost: Some(0..size), ..extra } });
                } else if found > size {
                    // A write that was never acknowledged must not show when the file grows.
                    self.host.get(number)?.set_len(size)?;
                }
            }
        }
        if !cut_short.is_empty() {
            cut_short.into_iter().for_each(|record| self.emit(record));
            // A file that grew again would hide what power loss took. A full disk must not keep the work out of reach.
            if let Err(error) = self.journal.sync() {
                tracing::error!("the journal cannot be written: {error}");
            }
        }
        self.host.reconcile(&used)
    }

    pub fn base(&self) -> Option<CommitId> {
        self.base
    }

    pub fn defaults(&self) -> Attr {
        self.defaults
    }

    pub fn node(&self, ino: Ino) -> FsResult<&Node> {
        self.nodes.get(&ino).map(Box::as_ref).ok_or(Errno::ESTALE.into())
    }

    fn node_mut(&mut self, ino: Ino) -> FsResult<&mut Node> {
        self.nodes.get_mut(&ino).map(Box::as_mut).ok_or(Errno::ESTALE.into())
    }

    pub fn dir(&self, ino: Ino) -> FsResult<&Dir> {
        self.node(ino)?.dir().ok_or(Errno::ENOTDIR.into())
    }

    fn dir_mut(&mut self, ino: Ino) -> FsResult<&mut Dir> {
        if let Body::Dir(dir) = &mut self.node_mut(ino)?.body { Ok(dir) } else { Err(Errno::ENOTDIR.into()) }
    }

    /// Runs one atomic change, after making sure that the journal has room for `bytes`.
    fn edit<T>(&mut self, bytes: u64, work: impl FnOnce(&mut Self) -> FsResult<T>) -> FsResult<T> {
        self.journal.reserve(bytes)?;
        self.edit_unreserved(work)
    }

    /// If the journal cannot be written, the change has happened in memory but is reported as failed, since it would not
    /// outlive the daemon. Its frame waits, and [`Self::edit`] refuses further changes until that has been written.
    fn edit_unreserved<T>(&mut self, work: impl FnOnce(&mut Self) -> FsResult<T>) -> FsResult<T> {
        let start = self.journal.unwritten().len();
        let outcome = work(self);
        if let Err(error) = self.journal.flush() {
            tracing::error!("the journal cannot be written: {error}");
            self.invalidate_unwritten(start);
            return outcome.and(Err(error.into()));
        }
        outcome
    }

    /// Gives a number to an inode that the journal does not know yet.
    fn add(&mut self, attr: Attr, body: Body) -> Ino {
        let ino = Ino(self.next_ino);
        self.next_ino += 1;
        self.nodes.insert(ino, Node::new(attr, body).into());
        ino
    }

    fn add_committed(&mut self, entry: &Entry, anchor: Anchor, arrived: Option<Time>) -> Ino {
        let time = arrived.unwrap_or(self.defaults.mtime);
        let perm = match entry {
            Entry::Symlink { .. } => 0o777,
            Entry::File { executable: false, .. } => self.defaults.perm & 0o666,
            _ => self.defaults.perm,
        };
        let mut body = Body::committed(entry, anchor);
        if let Body::Dir(dir) = &mut body {
            dir.arrived = arrived;
        }
        self.add(Attr { perm, atime: time, mtime: time, ctime: time, ..self.defaults }, body)
    }

    /// Merges the anchor's names into a directory, once.
    fn load(&mut self, ino: Ino) -> FsResult<()> {
        if self.dir(ino)?.loaded {
            return Ok(());
        }
        // One that has moved takes all that it holds along, so a listing of part of it would lose the rest.
        let origin = self.origin(ino)?;
        let has_moved = origin
            .as_ref()
            .is_some_and(|origin| self.path_of(ino).is_some_and(|path| path != origin.path.as_str().as_bytes()));
        let listing = self.upstream.list(origin, has_moved)?;
        for (name, entry) in listing {
            let dir = self.dir(ino)?;
            if dir.get(name.as_bytes()).is_none() && !dir.marks.contains_key(name.as_bytes()) {
                let child = self.add_committed(&entry, Anchor::Inherited, dir.arrived);
                self.apply(Record::Link { dir: ino, name: name.into_bytes().into(), child: Some(child) }, 0);
            }
        }
        self.dir_mut(ino).map(|dir| dir.loaded = true)
    }

    /// Where an inode's committed content is, if it has any.
    fn origin(&self, mut ino: Ino) -> FsResult<Option<Origin>> {
        let mut names = Vec::new();
        let start = loop {
            let node = self.node(ino)?;
            match (node.anchor(), node.links.first()) {
                (Some(Anchor::Pinned(origin)), _) => break Some(Origin::clone(origin)),
                (Some(Anchor::Inherited), Some((parent, name))) => {
                    names.push(String::from_utf8_lossy(name));
                    ino = *parent;
                }
                _ => {
                    break self
                        .base
                        .filter(|_| ino == Ino::ROOT)
                        .map(|commit| Origin { commit, path: RepoPath::root() });
                }
            }
        };
        Ok(start.map(|Origin { commit, path }| Origin {
            commit,
            path: names.iter().rev().fold(path, |path, name| path.join(name)),
        }))
    }

    /// The path of an inode's first link, or `None` once it has none.
    pub fn path_of(&self, mut ino: Ino) -> Option<Vec<u8>> {
        let mut names: Vec<&[u8]> = Vec::new();
        while ino != Ino::ROOT {
            let (parent, name) = self.nodes.get(&ino)?.links.first()?;
            names.push(name);
            ino = *parent;
        }
        names.reverse();
        Some(names.join(&b'/'))
    }

    /// What a commit would record for an inode. `None` for a special file, and for local bytes not yet hashed.
    fn entry(&self, ino: Ino) -> Option<Entry> {
        let node = self.nodes.get(&ino)?;
        match &node.body {
            Body::Dir(_) => Some(Entry::Dir),
            Body::Symlink(target) => Some(Entry::Symlink { target: target.clone().into() }),
            Body::Special(_) => None,
            Body::File { size, data } => {
                let hash = if let Data::Committed { hash, .. } = data { hash } else { self.hashes.get(&ino)? };
                Some(Entry::File { hash: *hash, size: *size, executable: node.attr.is_executable() })
            }
        }
    }

    pub fn hold(&mut self, ino: Ino) {
        if let Some(node) = self.nodes.get_mut(&ino) {
            node.holds += 1;
        }
    }

    pub fn forget(&mut self, ino: Ino, holds: u64) {
        if let Some(node) = self.nodes.get_mut(&ino) {
            node.holds = node.holds.saturating_sub(holds);
            self.release(ino);
        }
    }

    /// Frees an inode that nothing names or holds any more, and then whatever only it named.
    fn release(&mut self, ino: Ino) {
        let mut unsure = smallvec::SmallVec::<[Ino; 1]>::from([ino]);
        while let Some(ino) = unsure.pop() {
            let is_free = |node: &Node| node.links.is_empty() && node.holds == 0;
            if ino == Ino::ROOT || !self.node(ino).is_ok_and(is_free) || self.sides.contains_key(&ino) {
                continue;
            }
            for (name, child) in self.dir(ino).map(Dir::children).unwrap_or_default() {
                self.apply(Record::Link { dir: ino, name, child: None }, 0);
                unsure.push(child);
            }
            if let Some(Node { body: Body::File { data: Data::Host(number), .. }, .. }) =
                self.nodes.remove(&ino).map(|node| *node)
            {
                self.host.retired.push(number);
            }
            self.hashes.remove(&ino);
            self.displaced.remove(&ino);
        }
    }

    /// What changed behind the kernel's back since the last call.
    pub fn take_stale(&mut self) -> Vec<Stale> {
        let mut seen = HashSet::new();
        let mut stale = std::mem::take(&mut self.stale);
        stale.retain(|it| {
            let (Stale::Entry(ino, _) | Stale::Listing(ino) | Stale::Attr(ino)) = it;
            (*ino == Ino::ROOT || self.nodes.get(ino).is_some_and(|node| node.holds > 0)) && seen.insert(it.clone())
        });
        stale
    }
}
