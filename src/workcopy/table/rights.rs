//! Keeping a live table in step with what its agent may read, and a room's guard on each use.

use std::collections::BTreeMap;

use nix::errno::Errno;

use super::{FsResult, Table};
use crate::api::{Guard, ReadScope, Usage};
use crate::base::limits::PATH_DEPTH;
use crate::policy::region::{Region, Target};
use crate::staging::Origin;
use crate::store::change::is_dir;
use crate::store::{Change, Entry};
use crate::workcopy::node::{Anchor, Ino};
use crate::{RepoPath, Result};

impl Table {
    /// Shows what came into scope and hides what left it, as if a commit had done so. Local changes always stay.
    /// An agent that lost `read` altogether keeps what it has; the authority refuses it the rest.
    pub fn follow_rights(&mut self, sight: Result<ReadScope>) -> Result<()> {
        let sight = match sight {
            Ok(sight) if self.sight.as_ref().is_some_and(|(known, _)| known.version > sight.stamp.version) => {
                return Ok(());
            }
            Err(error) if error.is_denial() => return Ok(()),
            other => other?,
        };
        let unchanged = match &self.sight {
            Some((_, shown)) => *shown == sight.readable,
            None => self.dir(Ino::ROOT)?.is_empty() && !self.dir(Ino::ROOT)?.loaded,
        };
        if let Some(base) = self.base.filter(|_| !unchanged) {
            let mut changes = Vec::new();
            self.compare_with_listing(Ino::ROOT, &Origin { commit: base, path: RepoPath::root() }, &mut changes)?;
            if !changes.is_empty() {
                self.advance_over_theirs(base, &changes, Vec::new())?;
            }
        }
        self.sight = Some((sight.stamp, sight.readable));
        Ok(())
    }

    fn compare_with_listing(&mut self, dir: Ino, at: &Origin, changes: &mut Vec<Change>) -> FsResult<()> {
        if self.dir(dir)?.is_empty() && !self.dir(dir)?.loaded {
            return Ok(());
        }
        self.load(dir)?;
        let mut names: BTreeMap<String, Option<Entry>> = BTreeMap::new();
        names.extend(
            self.dir(dir)?.after(0).filter_map(|(_, name, _)| Some((str::from_utf8(name).ok()?.to_owned(), None))),
        );
        names.extend(self.upstream.list(Some(at.clone()), false)?.into_iter().map(|(name, entry)| (name, Some(entry))));
        for (name, listed) in names {
            let (listing, path) = (self.dir(dir)?, at.path.join(&name));
            let (child, mark) = (listing.get(name.as_bytes()), listing.marks.get(name.as_bytes()));
            let shown = mark.map_or_else(|| child.and_then(|child| self.entry(child)), |mark| mark.shadow.clone());
            let descend = match child.and_then(|child| self.dir(child).ok()).map(|dir| &dir.anchor) {
                Some(Anchor::Inherited) => mark.is_some() || listed.is_some(),
                Some(Anchor::Fresh) => shown.is_none() && is_dir(&listed),
                _ => false,
            };
            if shown != listed && (mark.is_none() || listed.is_some()) {
                changes.push(Change { path: path.clone(), old: shown, new: listed });
            }
            if let Some(child) = child.filter(|_| descend) {
                self.compare_with_listing(child, &Origin { commit: at.commit, path }, changes)?;
            }
        }
        Ok(())
    }

    /// A committed directory may hold files outside the scope, and what an agent cannot see it cannot remove or move.
    /// The answer does not depend on whether there are any.
    pub(super) fn check_wholly_seen(&self, ino: Ino) -> FsResult<()> {
        let Some((_, readable)) = self.sight.as_ref().filter(|(_, it)| self.is_dir(ino) && !it.is_everything()) else {
            return Ok(());
        };
        let hides = self.origin(ino)?.is_some_and(|origin| !readable.allows(Target::Beneath(&origin.path)));
        if hides { Err(Errno::EACCES.into()) } else { Ok(()) }
    }

    /// Asks the authority whether the room allows this use of a path right now.
    pub fn guard(&mut self, path: &[u8], usage: Usage) -> FsResult<()> {
        let stamp = self.upstream.client.call(Guard { fs: self.upstream.fs, path: RepoPath::lossy(path), usage })?;
        if self.sight.as_ref().is_none_or(|(shown, _)| *shown != stamp) {
            self.follow_rights(self.upstream.sight())?;
        }
        Ok(())
    }

    pub fn readable(&self) -> FsResult<&Region> {
        self.sight.as_ref().map(|(_, readable)| readable).ok_or(Errno::EACCES.into())
    }

    /// Whether the room, as of the last [`Self::guard`], sees the inode at `path`. This covers uncommitted files too.
    pub fn room_sees(&self, ino: Ino, path: &[u8]) -> FsResult<bool> {
        self.sees(ino, &RepoPath::lossy(path), 0)
    }

    fn sees(&self, ino: Ino, path: &RepoPath, depth: usize) -> FsResult<bool> {
        let (readable, node) = (self.readable()?, self.node(ino)?);
        // What was moved here is still read from where it was.
        if let Some(Anchor::Pinned(from)) = node.anchor()
            && from.path != *path
            && !readable.allows(if node.dir().is_some() {
                Target::Beneath(&from.path)
            } else {
                Target::Path(&from.path)
            })
        {
            return Ok(false);
        }
        let Some(dir) = node.dir() else { return Ok(readable.allows(Target::Path(path))) };
        if readable.allows_dir(path) || !readable.may_reach(path) || depth > PATH_DEPTH {
            return Ok(readable.allows_dir(path));
        }
        // An unchanged directory is only here because the authority listed it for this room.
        if dir.anchor == Anchor::Inherited && dir.marks.is_empty() {
            return Ok(true);
        }
        let mut seen = dir
            .after(0)
            .map(|(_, name, child)| self.sees(child, &path.join(&String::from_utf8_lossy(name)), depth + 1));
        seen.find(|seen| !matches!(seen, Ok(false))).unwrap_or(Ok(false))
    }

    /// Whether the room sees a path of that kind, whatever is or is not there.
    pub fn room_allows(&self, path: &[u8], as_dir: bool) -> bool {
        let path = RepoPath::lossy(path);
        self.readable().is_ok_and(|readable| {
            if as_dir { readable.allows_dir(&path) } else { readable.allows(Target::Path(&path)) }
        })
    }

    pub fn room_may_reach(&self, dir: &[u8]) -> bool {
        self.readable().is_ok_and(|readable| readable.may_reach(&RepoPath::lossy(dir)))
    }

    /// Whether all that could be beneath a directory is in the room's sight, as moving it requires.
    pub fn room_covers(&self, dir: &[u8]) -> bool {
        self.readable().is_ok_and(|readable| readable.allows(Target::Beneath(&RepoPath::lossy(dir))))
    }
}
