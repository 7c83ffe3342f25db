//! The contents that have been purged, and what that means for the plain files.

use std::collections::HashSet;
use std::sync::Arc;

use crate::authority::OpenFs;
use crate::base::hash::Hash;
use crate::control::Tx;
use crate::store::{Change, Entry, block_cache};
use crate::{Code, Error, RepoPath, Result};

#[derive(Default)]
pub(crate) struct Purged {
    contents: HashSet<Hash>,
    /// This is how many purges there have been.
    pub count: u64,
}

impl Purged {
    pub(crate) fn add(&mut self, contents: &[Hash]) {
        self.contents.extend(contents);
        self.count += 1;
    }

    pub(crate) fn holds(&self, content: Hash) -> bool {
        self.contents.contains(&content)
    }

    pub(crate) fn holds_entry(&self, entry: &Option<Entry>) -> bool {
        matches!(entry, Some(Entry::File { hash, .. }) if self.holds(*hash))
    }

    pub(crate) fn refusal(path: &RepoPath) -> Error {
        Error::new(Code::ContentPurged, format!("the content of `{path}` was purged")).with("path", path)
    }
}

impl OpenFs {
    pub(in crate::authority) fn purged(&self, tx: &Tx<'_>) -> Result<Arc<Purged>> {
        self.purged_at(tx, tx.policy_version(self.id)?)
    }

    /// Each purge raises the policy's version, so a caller who knows that needs no query.
    pub(in crate::authority) fn purged_at(&self, tx: &Tx<'_>, policy_version: u64) -> Result<Arc<Purged>> {
        let known = self.purged.lock().clone();
        if let Some((_, purged)) = known.as_ref().filter(|(version, _)| *version == policy_version) {
            return Ok(purged.clone());
        }
        let mut purged = Purged::default();
        for row in tx.purges(self.id)? {
            purged.add(&row.purge.contents);
        }
        if known.is_some_and(|(_, known)| known.count < purged.count) {
            self.forget_content();
        }
        Ok(self.purged.lock().insert((policy_version, Arc::new(purged))).1.clone())
    }

    pub(super) fn forget_content(&self) {
        block_cache::clear();
        self.source.storage.forget_cached();
    }

    /// Gives those of `paths`, which are in tree order, at which the backing source has anything.
    pub(super) fn not_absent(&self, paths: impl Iterator<Item = RepoPath>) -> Result<Vec<RepoPath>> {
        self.source.checkout.drifted(&paths.map(|path| Change { path, old: None, new: None }).collect::<Vec<_>>())
    }

    /// Gives the paths at which a change replaces purged content whose plain file has gone. That is no outside edit.
    pub(in crate::authority) fn emptied_by_purge(
        &self,
        purged: &Purged,
        changes: impl Iterator<Item = Change>,
    ) -> Result<HashSet<RepoPath>> {
        if purged.count == 0 {
            return Ok(HashSet::new());
        }
        let paths: Vec<RepoPath> = changes.filter(|it| purged.holds_entry(&it.old)).map(|it| it.path).collect();
        let present = self.not_absent(paths.iter().cloned())?;
        Ok(paths.into_iter().filter(|path| present.binary_search(path).is_err()).collect())
    }
}
