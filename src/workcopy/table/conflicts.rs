//! The unresolved conflicts. Their side is always what the base has, so only ours needs keeping.

use std::collections::BTreeMap;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::RepoPath;
pub(crate) use crate::store::merge::ConflictKind;
use crate::workcopy::node::Ino;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Conflict {
    pub kind: ConflictKind,
    /// This is our side, if that is no longer what the path shows.
    pub ours: Option<Ino>,
}

#[derive(Default)]
pub(super) struct Conflicts {
    by_path: BTreeMap<RepoPath, Vec<Conflict>>,
    /// This counts the conflicts that keep each inode as their side.
    sides: HashMap<Ino, usize>,
    /// Each of these inodes had its path until a sync gave that to another. A write to one is a conflict.
    pub replaced: HashMap<Ino, RepoPath>,
}

impl Conflicts {
    pub(super) fn iter(&self) -> impl Iterator<Item = (&RepoPath, &Conflict)> {
        self.by_path.iter().flat_map(|(path, conflicts)| conflicts.iter().map(move |conflict| (path, conflict)))
    }

    pub(super) fn by_path(&self) -> &BTreeMap<RepoPath, Vec<Conflict>> {
        &self.by_path
    }

    /// Gives the oldest first.
    pub(super) fn at(&self, path: &RepoPath) -> &[Conflict] {
        self.by_path.get(path).map_or(&[], Vec::as_slice)
    }

    pub(super) fn keeps(&self, ino: Ino) -> bool {
        self.sides.contains_key(&ino)
    }

    pub(super) fn set(&mut self, path: RepoPath, conflicts: Vec<Conflict>) -> Option<()> {
        for ours in conflicts.iter().filter_map(|conflict| conflict.ours) {
            *self.sides.entry(ours).or_default() += 1;
        }
        let earlier =
            if conflicts.is_empty() { self.by_path.remove(&path) } else { self.by_path.insert(path, conflicts) };
        for ours in earlier.into_iter().flatten().filter_map(|conflict| conflict.ours) {
            match self.sides.get_mut(&ours)? {
                1 => _ = self.sides.remove(&ours),
                more => *more -= 1,
            }
        }
        Some(())
    }

    /// Gives the path that a write to `ino` was meant for, unless that is a conflict already.
    pub(crate) fn new_late_write(&self, ino: Ino) -> Option<&RepoPath> {
        let path = self.replaced.get(&ino)?;
        let is_noted = self.at(path).iter().any(|it| it.kind == ConflictKind::LateWrite && it.ours == Some(ino));
        if is_noted { None } else { Some(path) }
    }
}
