//! Reading an FS. Content is served by commit and path, never by hash, and only as the caller's view has it.

use serde::{Deserialize, Serialize};

use super::access::Access;
use super::{Call, Context, OpenFs};
use crate::base::ids::{CommitId, FsId};
use crate::base::time::Millis;
use crate::control::Tx;
use crate::control::audit::Use;
use crate::policy::action::Action;
use crate::policy::region::{Region, Target};
use crate::staging::Origin;
use crate::store::diff::View;
use crate::store::object::ObjectRef;
use crate::store::tree::Node;
use crate::store::{Change, Entry};
use crate::{RepoPath, Result};

/// The most that one call returns.
pub const READ_MAX: u64 = 4 << 20;

impl Context<'_> {
    /// The one way to a file's bytes. The right is checked first, so a refusal says nothing of what is there.
    pub(super) fn deliver(
        &self,
        tx: &Tx<'_>,
        fs: &OpenFs,
        access: &Access,
        at: &Origin,
        audited: bool,
    ) -> Result<ObjectRef> {
        let permit = access.check(Action::Read, Target::Path(&at.path))?;
        let Some(Node::File { content, .. }) = fs.store.find(fs.root(tx, Some(at.commit))?, &at.path)? else {
            return Err(at.path.unknown(&at.commit.short()));
        };
        if let Some(entry) = access.audit(Use::Read, &at.path, &permit, Some(at.commit)).filter(|_| audited) {
            self.control().0.spool(&entry)?;
        }
        Ok(content)
    }
}

#[derive(Serialize, Deserialize)]
pub struct ReadFile {
    pub fs: FsId,
    pub at: Origin,
    pub offset: u64,
    pub len: u64,
}

impl Call for ReadFile {
    type Reply = Vec<u8>;

    fn run(self, cx: &Context<'_>) -> Result<Vec<u8>> {
        cx.reading(self.fs, |tx, fs, access| {
            let first_part = access.first_delivery(&self.at) || self.offset == 0;
            fs.store.read(&cx.deliver(tx, fs, access, &self.at, first_part)?, self.offset, self.len.min(READ_MAX))
        })
    }
}

/// A directory that is absent or out of sight lists as empty.
#[derive(Serialize, Deserialize)]
pub struct ListDir {
    pub fs: FsId,
    pub at: Origin,
}

impl Call for ListDir {
    type Reply = Vec<(String, Entry)>;

    fn run(self, cx: &Context<'_>) -> Result<Self::Reply> {
        cx.reading(self.fs, |tx, fs, access| {
            let dir = fs.store.find(fs.root(tx, Some(self.at.commit))?, &self.at.path)?;
            let mut listing = Vec::new();
            for child in &fs.store.tree(dir.and_then(|dir| dir.subtree()))?.0 {
                if access.reads_everything || access.sees(&fs.store, &self.at.path.join(&child.name), &child.node)? {
                    listing.push((child.name.clone(), child.node.entry()));
                }
            }
            Ok(listing)
        })
    }
}

/// What each path holds in a commit.
#[derive(Serialize, Deserialize)]
pub struct Lookup {
    pub fs: FsId,
    pub commit: Option<CommitId>,
    pub paths: Vec<RepoPath>,
}

impl Call for Lookup {
    type Reply = Vec<Option<Entry>>;

    fn run(self, cx: &Context<'_>) -> Result<Self::Reply> {
        cx.reading(self.fs, |tx, fs, access| {
            let root = fs.root(tx, self.commit)?;
            let look = |path| match fs.store.find(root, path)? {
                Some(node) if access.sees(&fs.store, path, &node)? => Ok(Some(node.entry())),
                _ => Ok(None),
            };
            self.paths.iter().map(look).collect()
        })
    }
}

/// What changes between two commits, at and beneath a path. `None` is the empty state.
#[derive(Serialize, Deserialize)]
pub struct Diff {
    pub fs: FsId,
    pub from: Option<CommitId>,
    pub to: Option<CommitId>,
    pub within: RepoPath,
}

impl Call for Diff {
    type Reply = Vec<Change>;

    fn run(self, cx: &Context<'_>) -> Result<Vec<Change>> {
        cx.reading(self.fs, |tx, fs, access| {
            let changes = fs.store.diff(access, fs.root(tx, self.from)?, fs.root(tx, self.to)?, &self.within)?;
            Ok(changes.iter().map(|change| change.change()).collect())
        })
    }
}

/// The head, and the part of the FS that the caller may read at this moment.
#[derive(Serialize, Deserialize)]
pub struct GetSight(pub FsId);

/// Differs whenever the caller's rights may.
pub type Stamp = (u64, Option<Millis>);

#[derive(Serialize, Deserialize)]
pub struct Sight {
    pub head: Option<CommitId>,
    pub stamp: Stamp,
    pub readable: Region,
}

impl Call for GetSight {
    type Reply = Sight;

    fn run(self, cx: &Context<'_>) -> Result<Sight> {
        cx.reading(self.0, |tx, fs, access| {
            Ok(Sight { head: tx.fs(fs.id)?.head, stamp: access.stamp(), readable: access.readable.clone() })
        })
    }
}

/// A room's guard on one use of a path, committed or not.
#[derive(Serialize, Deserialize)]
pub struct Guard {
    pub fs: FsId,
    pub path: RepoPath,
    pub usage: Usage,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Usage {
    /// Looking up or listing a directory, whose entries are then filtered.
    Enter,
    Read,
    /// A read that the audit log notes.
    Open,
}

impl Call for Guard {
    type Reply = Stamp;

    fn run(self, cx: &Context<'_>) -> Result<Stamp> {
        cx.reading(self.fs, |_, _, access| {
            if self.usage == Usage::Enter && (self.path.is_root() || access.readable.may_reach(&self.path)) {
                return Ok(access.stamp());
            }
            let permit = access.check(Action::Read, Target::Path(&self.path))?;
            let entry = (self.usage == Usage::Open).then(|| access.audit(Use::Read, &self.path, &permit, None));
            entry.flatten().map_or(Ok(()), |entry| cx.control().0.spool(&entry)).map(|()| access.stamp())
        })
    }
}
