//! Inodes.
//!
//! Every directory is an overlay on one committed directory, its anchor. A name that is not marked is exactly what the
//! anchor has there, all the way down; a marked name may differ, and its mark remembers what the anchor has. A mark
//! implies marks on the whole way up, so whatever follows the marks costs what changed.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::base::hash::Hash;
pub use crate::base::ids::Ino;
use crate::staging::Origin;
use crate::store::Entry;

impl Ino {
    pub const ROOT: Self = Self(1);
    /// Those between the root and this are for the mount's own use.
    pub(crate) const FIRST_FREE: Self = Self(16);
}

pub type Name = Arc<[u8]>;

/// Nanoseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Time(#[serde(with = "postcard::fixint::le")] i64);

impl Time {
    pub fn now() -> Self {
        SystemTime::now().into()
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        let nanos = |span: Duration| i64::try_from(span.as_nanos()).unwrap_or(i64::MAX);
        Self(time.duration_since(UNIX_EPOCH).map_or_else(|before| -nanos(before.duration()), nanos))
    }
}

impl From<Time> for SystemTime {
    fn from(Time(nanos): Time) -> Self {
        let span = Duration::from_nanos(nanos.unsigned_abs());
        if nanos < 0 { UNIX_EPOCH - span } else { UNIX_EPOCH + span }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attr {
    pub perm: u16,
    pub uid: u32,
    pub gid: u32,
    pub atime: Time,
    pub mtime: Time,
    pub ctime: Time,
}

impl Attr {
    pub fn is_executable(&self) -> bool {
        self.perm & 0o100 != 0
    }

    pub(crate) fn with_executable(self, executable: bool) -> Self {
        Self { perm: crate::base::beneath::with_executable(self.perm.into(), executable) as u16, ..self }
    }
}

/// Where committed content comes from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Anchor {
    /// The same name in the parent's anchor. For the root, the base commit.
    Inherited,
    /// Set when it is moved, linked or unlinked, after which its place no longer says.
    Pinned(Arc<Origin>),
    /// A directory made here. All its names are marked.
    #[default]
    Fresh,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    /// The anchor has this under the name.
    pub committed: Option<Entry>,
    /// It was tracked in a directory that moved, so ignore rules do not apply to it.
    pub stays_tracked: bool,
}

impl Mark {
    pub(crate) fn is_tracked(&self) -> bool {
        self.committed.is_some() || self.stays_tracked
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Dir {
    pub anchor: Anchor,
    /// Whether the anchor's names have been merged into `entries`.
    #[serde(skip)]
    pub loaded: bool,
    /// Until then, these names have been looked up. Each is absent unless `entries` has it.
    #[serde(skip)]
    pub known_names: BTreeSet<Name>,
    /// The authority has been asked this many times for single names.
    #[serde(skip)]
    pub questions: u32,
    /// How many of `entries` are directories.
    #[serde(skip)]
    pub subdirs: u32,
    /// The time that its anchor's files are shown with, if not the table's.
    #[serde(skip)]
    pub arrived: Option<Time>,
    /// Ordered by a hash of the name, which serves as a listing's position and survives any change around it.
    #[serde(skip)]
    entries: BTreeMap<(u64, Name), Ino>,
    #[serde(skip)]
    pub marks: BTreeMap<Name, Mark>,
}

/// Positions below this are those of `.` and `..`.
pub(crate) const FIRST_POSITION: u64 = 3;

fn position(name: &[u8]) -> u64 {
    (foldhash::quality::FixedState::default().hash_one(name) >> 2) + FIRST_POSITION
}

impl Dir {
    pub fn new(anchor: Anchor) -> Self {
        Self { anchor, ..Self::default() }
    }

    pub fn get(&self, name: &[u8]) -> Option<Ino> {
        let wanted = position(name);
        let mut candidates = self.after(wanted - 1).take_while(|(at, ..)| *at == wanted);
        candidates.find(|(_, other, _)| ***other == *name).map(|(.., ino)| ino)
    }

    /// Gives back what was there.
    pub fn set(&mut self, name: Name, child: Option<Ino>) -> Option<Ino> {
        let key = (position(&name), name);
        match child {
            Some(child) => self.entries.insert(key, child),
            None => self.entries.remove(&key),
        }
    }

    pub fn after(&self, position: u64) -> impl Iterator<Item = (u64, &Name, Ino)> {
        self.entries.range((position.saturating_add(1), Name::default())..).map(|((at, name), ino)| (*at, name, *ino))
    }

    pub fn children(&self) -> Vec<(Name, Ino)> {
        self.after(0).map(|(_, name, ino)| (name.clone(), ino)).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Says whether nothing has been listed, looked up or made in it.
    pub(crate) fn is_untouched(&self) -> bool {
        self.is_empty() && !self.loaded && self.known_names.is_empty()
    }
}

/// A run of a file's bytes in the journal. Later ones lie over earlier ones.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub offset: u64,
    pub len: u64,
    pub position: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Data {
    Committed {
        hash: Hash,
        anchor: Anchor,
    },
    Journal(#[serde(skip)] SmallVec<[Extent; 1]>),
    /// The number of a file beside the journal. With an overlay, that holds only what was written.
    Host(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Special {
    Fifo,
    Socket,
    CharDevice(u32),
    BlockDevice(u32),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Body {
    Dir(Box<Dir>),
    File {
        size: u64,
        data: Data,
    },
    Symlink(Vec<u8>),
    /// These stay local.
    Special(Special),
}

impl Body {
    pub fn empty_file() -> Self {
        Self::File { size: 0, data: Data::Journal(SmallVec::new()) }
    }

    pub fn fresh_dir() -> Self {
        Self::Dir(Box::default())
    }

    pub fn committed(entry: &Entry, anchor: Anchor) -> Self {
        match entry {
            Entry::Dir => Self::Dir(Box::new(Dir::new(anchor))),
            Entry::File { hash, size, .. } => Self::File { size: *size, data: Data::Committed { hash: *hash, anchor } },
            Entry::Symlink { target } => Self::Symlink(target.to_vec()),
        }
    }
}

/// What few inodes have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Extra {
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
    /// Spans the writes that failed. Until it is written again or cut off, the file must not be committed as whole.
    pub lost: Option<std::ops::Range<u64>>,
}

#[derive(Debug)]
pub struct Node {
    pub attr: Attr,
    pub body: Body,
    pub extra: Option<Box<Extra>>,
    pub links: SmallVec<[(Ino, Name); 1]>,
    /// The kernel has looked it up this many times, and not forgotten it.
    pub holds: u64,
    /// Rises whenever its bytes change.
    pub revision: u32,
    /// Whether the journal knows it. Then it knows all its links and their directories too.
    pub journaled: bool,
    /// Some of its local bytes may have been promised to survive power loss.
    pub synced: bool,
}

impl Node {
    pub fn new(attr: Attr, body: Body) -> Self {
        Self { attr, body, extra: None, links: SmallVec::new(), holds: 0, revision: 0, journaled: false, synced: false }
    }

    pub fn dir(&self) -> Option<&Dir> {
        if let Body::Dir(dir) = &self.body { Some(dir) } else { None }
    }

    pub fn size(&self) -> u64 {
        match &self.body {
            Body::File { size, .. } => *size,
            Body::Symlink(target) => target.len() as u64,
            Body::Dir(_) => 4096,
            Body::Special(_) => 0,
        }
    }

    /// A directory that has not been listed yet counts 1, which tools take for "unknown", as on btrfs.
    pub fn link_count(&self, is_root: bool) -> u32 {
        match self.dir() {
            Some(_) if self.links.is_empty() && !is_root => 0,
            Some(dir) if dir.loaded || dir.anchor == Anchor::Fresh => 2 + dir.subdirs,
            Some(_) => 1,
            None => self.links.len() as u32,
        }
    }

    pub(crate) fn anchor(&self) -> Option<&Anchor> {
        match &self.body {
            Body::Dir(dir) => Some(&dir.anchor),
            Body::File { data: Data::Committed { anchor, .. }, .. } => Some(anchor),
            _ => None,
        }
    }

    pub(crate) fn has_local_bytes(&self) -> bool {
        matches!(self.body, Body::File { data: Data::Journal(_) | Data::Host(_), .. })
    }

    pub(crate) fn is_incomplete(&self) -> bool {
        self.extra.as_ref().is_some_and(|extra| extra.lost.is_some())
    }
}
