//! Which commits may have changed a path, so that its log skips the others. It errs only by naming too many.

use std::collections::BTreeSet;

use super::Tx;
use super::sql::values;
use crate::base::hash::Hash;
use crate::base::ids::FsId;
use crate::store::diff::NodeChange;
use crate::store::tree::Node;
use crate::{RepoPath, Result};

/// A commit that would need more rows is noted by the directories above its changes.
const MOST_ROWS: usize = 256;

/// A path may be too long for a database's index, so its hash stands for it.
fn key(path: &RepoPath, ending: &str) -> String {
    hex::encode(&Hash::of(format!("{path}{ending}")).0[..8])
}

/// The path has changed, or something beneath it.
fn own_key(path: &RepoPath) -> String {
    key(path, "")
}

/// Any path beneath this directory may have changed.
fn beneath_key(dir: &RepoPath) -> String {
    key(dir, "/")
}

/// Gives the keys for changes in tree order, naming no path that lies deeper than `depth`, unless they are too many.
fn keys_down_to(changes: &[NodeChange], depth: usize) -> Option<BTreeSet<String>> {
    let (mut keys, mut covered) = (BTreeSet::new(), None::<RepoPath>);
    for change in changes {
        if covered.as_ref().is_some_and(|dir| change.path.is_within(dir)) {
            continue;
        }
        let mut path = RepoPath::root();
        for name in change.path.segments().take(depth) {
            path = path.join(name);
            keys.insert(own_key(&path));
        }
        if path != change.path || change.old.iter().chain(&change.new).any(|node| matches!(node, Node::Dir(_))) {
            keys.insert(beneath_key(&path));
            covered = Some(path);
        }
        if keys.len() > MOST_ROWS {
            return None;
        }
    }
    Some(keys)
}

impl Tx<'_> {
    pub(crate) fn note_path_changes(&self, fs: FsId, height: u64, changes: &[NodeChange]) -> Result<()> {
        let keys = [usize::MAX, 4, 2, 1, 0].into_iter().find_map(|depth| keys_down_to(changes, depth));
        self.insert_path_keys(fs, height, keys.into_iter().flatten())
    }

    /// Notes a commit whose changes cannot be read, so that the log of every path looks at it.
    pub(crate) fn note_unknown_changes(&self, fs: FsId, height: u64) -> Result<()> {
        self.insert_path_keys(fs, height, [beneath_key(&RepoPath::root())])
    }

    fn insert_path_keys(&self, fs: FsId, height: u64, keys: impl IntoIterator<Item = String>) -> Result<()> {
        for key in keys {
            self.change(
                "INSERT INTO path_changes VALUES (?1, ?2, ?3) ON CONFLICT DO NOTHING",
                values![fs, key, height],
            )?;
        }
        Ok(())
    }

    /// Gives the greatest height up to `height` at which `path` may have changed, or 0.
    pub(crate) fn last_path_change(&self, fs: FsId, path: &RepoPath, height: u64) -> Result<u64> {
        let select = "SELECT height FROM path_changes WHERE fs_id = ?1 AND path_key = ?2 AND height <= ?3
                      ORDER BY height DESC LIMIT 1";
        let above = path.ancestors().chain([RepoPath::root()]).map(|dir| beneath_key(&dir));
        let mut last = 0;
        for key in above.chain([own_key(path)]) {
            last = last.max(self.one(select, values![fs, key, height], |row| Ok(row.number(0)))?.unwrap_or(0));
        }
        Ok(last)
    }
}
