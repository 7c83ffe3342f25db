//! What a path holds, and how a commit changes it. This is all that a client learns of the store.

use bstr::BString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::RepoPath;
use crate::base::hash::Hash;

/// A directory carries no hash, since that would tell of files outside a reader's scope.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    Dir,
    File {
        hash: Hash,
        size: u64,
        executable: bool,
    },
    Symlink {
        #[schemars(with = "Vec<u8>")]
        target: BString,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    Dir,
    File,
    Symlink,
}

impl Entry {
    pub fn is_dir(&self) -> bool {
        matches!(self, Self::Dir)
    }

    pub fn kind(&self) -> Kind {
        match self {
            Self::Dir => Kind::Dir,
            Self::File { .. } => Kind::File,
            Self::Symlink { .. } => Kind::Symlink,
        }
    }

    /// Gives the hash of a file's bytes, or of a symlink's target.
    pub fn version(&self) -> Option<Hash> {
        match self {
            Self::Dir => None,
            Self::File { hash, .. } => Some(*hash),
            Self::Symlink { target } => Some(Hash::of(target)),
        }
    }

    pub fn size(&self) -> u64 {
        match self {
            Self::Dir => 0,
            Self::File { size, .. } => *size,
            Self::Symlink { target } => target.len() as u64,
        }
    }

    /// Gives the mode as git spells it.
    pub fn mode(&self) -> &'static str {
        match self {
            Self::Dir => "040000",
            Self::File { executable: false, .. } => "100644",
            Self::File { executable: true, .. } => "100755",
            Self::Symlink { .. } => "120000",
        }
    }
}

pub(crate) fn is_dir(entry: &Option<Entry>) -> bool {
    matches!(entry, Some(Entry::Dir))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Op {
    Create,
    Update,
    Delete,
}

impl Op {
    pub fn between(existed: bool, exists: bool) -> Self {
        match (existed, exists) {
            (false, _) => Self::Create,
            (_, false) => Self::Delete,
            _ => Self::Update,
        }
    }
}

/// Lists of changes are in tree order, and name every path beneath a directory that comes or goes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Change {
    pub path: RepoPath,
    pub old: Option<Entry>,
    pub new: Option<Entry>,
}

impl Change {
    pub fn op(&self) -> Op {
        Op::between(self.old.is_some(), self.new.is_some())
    }

    pub fn kind(&self) -> Kind {
        self.new.as_ref().or(self.old.as_ref()).map_or(Kind::File, Entry::kind)
    }

    /// Says whether it only makes or removes a directory.
    pub fn is_dir_only(&self) -> bool {
        self.old.iter().chain(&self.new).all(Entry::is_dir)
    }

    pub(crate) fn reversed(self) -> Self {
        Self { path: self.path, old: self.new, new: self.old }
    }
}

impl AsRef<Change> for Change {
    fn as_ref(&self) -> &Change {
        self
    }
}

/// A change whose content may not be known. Rights depend only on this much.
pub(crate) trait Outline {
    fn path(&self) -> &RepoPath;
    fn old_kind(&self) -> Option<Kind>;
    fn new_kind(&self) -> Option<Kind>;

    /// Says whether it only makes or removes a directory.
    fn is_dir_only(&self) -> bool {
        self.old_kind().into_iter().chain(self.new_kind()).all(|kind| kind == Kind::Dir)
    }
}

impl<T: AsRef<Change>> Outline for T {
    fn path(&self) -> &RepoPath {
        &self.as_ref().path
    }

    fn old_kind(&self) -> Option<Kind> {
        self.as_ref().old.as_ref().map(Entry::kind)
    }

    fn new_kind(&self) -> Option<Kind> {
        self.as_ref().new.as_ref().map(Entry::kind)
    }
}

/// The changes to one name in a directory, and to what lies beneath it.
pub(crate) struct Branch<'a, T> {
    pub name: &'a str,
    pub own: Option<&'a T>,
    pub beneath: &'a [T],
}

/// Groups changes that all lie beneath one directory, `depth` segments from the root, by their next segment.
pub(crate) fn branches<T: AsRef<Change>>(changes: &[T], depth: usize) -> impl Iterator<Item = Branch<'_, T>> {
    fn segment<T: AsRef<Change>>(change: &T, depth: usize) -> Option<&str> {
        change.as_ref().path.segments().nth(depth)
    }
    changes.chunk_by(move |a, b| segment(a, depth) == segment(b, depth)).map(move |group| {
        let own = group.first().filter(|first| segment(*first, depth + 1).is_none());
        Branch { name: segment(&group[0], depth).unwrap_or_default(), own, beneath: &group[own.iter().len()..] }
    })
}

/// Gives the one list that has the effect of `first` and then `second`.
pub(crate) fn compose(first: Vec<Change>, second: Vec<Change>) -> Vec<Change> {
    let mut by_path = std::collections::BTreeMap::new();
    for change in first.into_iter().chain(second) {
        by_path.entry(change.path).or_insert((change.old, None)).1 = change.new;
    }
    by_path
        .into_iter()
        .filter(|(_, (old, new))| old != new)
        .map(|(path, (old, new))| Change { path, old, new })
        .collect()
}
