//! The changes between two states, with a way to read the bytes of each side.

use std::cell::RefCell;
use std::path::Path;

use super::patch::{FilePatch, Side};
use crate::api::Diff;
use crate::api::working_copy::{ListChanges, LocalChanges, ReadCommitted, ReadFile};
use crate::base::disk::if_exists;
use crate::base::error::Context;
use crate::base::ids::{CommitId, FsId};
use crate::base::limits::PATH_BYTES;
use crate::client::Client;
use crate::staging::Origin;
use crate::store::Change;
use crate::store::change::compose;
use crate::workcopy::Handler;
use crate::{RepoPath, Result};

/// A way to reach a working copy, which may be in another process.
pub trait RequestPerformer {
    fn perform<R: Handler>(&mut self, request: R) -> Result<R::Reply>;
}

/// Reads a file of a given size from a commit, or else from the working copy.
type Reader<'a> = Box<dyn Fn(Option<CommitId>, &RepoPath, u64) -> Result<Vec<u8>> + 'a>;

pub struct Comparison<'a> {
    pub changes: Vec<Change>,
    pub from: Option<CommitId>,
    pub to: Option<CommitId>,
    read: Reader<'a>,
}

impl<'a> Comparison<'a> {
    /// Compares two commits. `None` stands for the empty tree.
    pub fn between(client: &'a Client, fs: FsId, from: Option<CommitId>, to: Option<CommitId>) -> Result<Self> {
        Self::between_at(client, fs, from, to, RepoPath::root())
    }

    /// Compares one file or directory of two commits.
    pub fn between_at(
        client: &'a Client,
        fs: FsId,
        from: Option<CommitId>,
        to: Option<CommitId>,
        within: RepoPath,
    ) -> Result<Self> {
        let changes = client.call(Diff::new(fs, from, to, within))?;
        let read: Reader<'_> = Box::new(move |commit, path, size| match commit {
            Some(commit) => client.read(fs, &Origin { commit, path: path.clone() }, size),
            None => Ok(Vec::new()),
        });
        Ok(Self { changes, from, to, read })
    }

    /// Compares a commit, or else the base, with the working copy that is attached at `root`.
    pub fn with_attached(
        client: &'a Client,
        fs: FsId,
        from: Option<CommitId>,
        mut copy: impl RequestPerformer + 'a,
        root: &'a Path,
    ) -> Result<Self> {
        let LocalChanges { base, changes: local } = copy.perform(ListChanges)?;
        let Self { changes, from, read, .. } = Self::between(client, fs, from.or(base), base)?;
        let copy = RefCell::new(copy);
        let read: Reader<'_> = Box::new(move |commit, path, size| match commit {
            Some(_) => read(commit, path, size),
            // The kernel takes no path this long.
            None if root.join(path.as_str()).as_os_str().len() > PATH_BYTES => {
                Ok(copy.borrow_mut().perform(ReadFile(path.clone()))?.0)
            }
            // The mount is live, so a file may have gone since it was listed. It then reads as empty.
            None => if_exists(std::fs::read(root.join(path.as_str()))).map(Option::unwrap_or_default).at(path.as_str()),
        });
        Ok(Self { changes: compose(changes, local), from, to: None, read })
    }

    /// Compares a working copy with its base. This needs neither a login nor a mount.
    pub fn uncommitted(mut copy: impl RequestPerformer + 'a) -> Result<Self> {
        let LocalChanges { base: from, changes } = copy.perform(ListChanges)?;
        let copy = RefCell::new(copy);
        let read: Reader<'_> = Box::new(move |commit, path, size| {
            let (mut copy, path) = (copy.borrow_mut(), path.clone());
            let bytes = match commit {
                Some(commit) => copy.perform(ReadCommitted { at: Origin { commit, path }, size })?,
                None => copy.perform(ReadFile(path))?,
            };
            Ok(bytes.0)
        });
        Ok(Self { changes, from, to: None, read })
    }

    /// Keeps the changes at or beneath these paths. With no paths, it keeps them all.
    pub fn within(mut self, paths: &[RepoPath]) -> Self {
        if !paths.is_empty() {
            self.changes.retain(|change| paths.iter().any(|path| change.path.is_within(path)));
        }
        self
    }

    /// Reads both sides of one of the changes.
    pub fn patches(&self, change: &Change) -> Result<Vec<FilePatch>> {
        FilePatch::from_change(change, |side, size| match if side == Side::Old { self.from } else { self.to } {
            // A working copy would give the whole file.
            None if size == 0 => Ok(Vec::new()),
            commit => (self.read)(commit, &change.path, size),
        })
    }

    /// Holds one file's content in memory at a time.
    pub fn each_patch(&self, mut visit: impl FnMut(FilePatch) -> Result<()>) -> Result<()> {
        for change in &self.changes {
            for patch in self.patches(change)? {
                visit(patch)?;
            }
        }
        Ok(())
    }
}
