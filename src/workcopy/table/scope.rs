//! Keeping a live table in step with what its agent may read.

use std::collections::BTreeMap;

use nix::errno::Errno;

use super::Table;
use crate::RepoPath;
use crate::api::{Listing, PolicyStamp, ReadScope};
use crate::policy::region::{Region, Target};
use crate::staging::Origin;
use crate::store::change::is_dir;
use crate::store::{Change, Entry};
use crate::workcopy::error::{FsError, FsResult};
use crate::workcopy::needs::Need;
use crate::workcopy::node::{Anchor, Ino};

/// The part of the FS that the loaded directories show.
#[derive(Default)]
pub(super) struct ShownScope {
    known: Option<(PolicyStamp, Region)>,
    /// This rises whenever the part changes.
    pub version: u64,
    purges: u64,
}

impl ShownScope {
    pub(super) fn is_everything(&self) -> bool {
        self.known.as_ref().is_some_and(|(_, readable)| readable.is_everything())
    }

    /// Gives the part, unless it is everything or is not known yet.
    pub(crate) fn if_partial(&self) -> Option<&Region> {
        self.known.as_ref().map(|(_, readable)| readable).filter(|readable| !readable.is_everything())
    }
}

/// Finds how the loaded directories differ from what the authority lists now.
#[derive(Default)]
struct Comparison {
    changes: Vec<Change>,
    needs: Vec<Need>,
    /// Nothing has been shown yet and nothing is hidden, so only the names in the journal can be out of step.
    is_first_and_whole: bool,
}

impl Comparison {
    /// Gives what the authority has in a directory, at least under the names that have to be compared.
    fn listing(&self, table: &mut Table, ino: Ino, at: &Origin) -> FsResult<Listing> {
        let dir = table.dir(ino)?;
        if self.is_first_and_whole && !dir.loaded && dir.anchor == Anchor::Inherited {
            let removed = dir.marks.keys().filter(|name| dir.get(name).is_none());
            let names = dir.after(0).map(|(_, name, _)| name).chain(removed);
            if let Some(entries) = table.single_entries(at.clone(), names.map(|name| &**name))? {
                return Ok(entries);
            }
        }
        table.load(ino)?;
        table.listing(at.clone(), false)
    }

    fn add_dir(&mut self, table: &mut Table, dir: Ino, at: &Origin) -> FsResult<()> {
        if table.dir(dir)?.is_untouched() {
            return Ok(());
        }
        let listed = match self.listing(table, dir, at) {
            Err(FsError::Needs(needs)) => {
                self.needs.extend(needs);
                return Ok(());
            }
            listed => listed?,
        };
        let mut names: BTreeMap<String, Option<Entry>> = BTreeMap::new();
        for (_, name, _) in table.dir(dir)?.after(0) {
            names.extend(str::from_utf8(name).map(|name| (name.to_owned(), None)));
        }
        names.extend(listed.into_iter().map(|(name, entry)| (name, Some(entry))));

        for (name, listed) in names {
            let (listing, path) = (table.dir(dir)?, at.path.join(&name));
            let (child, mark) = (listing.get(name.as_bytes()), listing.marks.get(name.as_bytes()));
            let shown = match mark {
                Some(mark) => mark.committed.clone(),
                None => child.and_then(|child| table.entry(child)),
            };
            let descends = match child.and_then(|child| table.dir(child).ok()).map(|dir| &dir.anchor) {
                Some(Anchor::Inherited) => mark.is_some() || listed.is_some(),
                Some(Anchor::Fresh) => shown.is_none() && is_dir(&listed),
                _ => false,
            };
            if shown != listed && (mark.is_none() || listed.is_some()) {
                self.changes.push(Change { path: path.clone(), old: shown, new: listed });
            }
            if descends && let Some(child) = child {
                self.add_dir(table, child, &Origin { commit: at.commit, path })?;
            }
        }
        Ok(())
    }
}

impl Table {
    /// Shows what came into scope and hides what left it, as if a commit had done so. Local changes always stay.
    pub(in crate::workcopy) fn follow_scope(&mut self, scope: &ReadScope) -> FsResult<()> {
        if scope.purges > self.scope.purges {
            self.scope.purges = scope.purges;
            self.note_purge();
        }
        let is_same = match &self.scope.known {
            Some((known, _)) if known.version > scope.stamp.version => return Ok(()),
            Some((_, shown)) => *shown == scope.readable,
            None => false,
        };
        if !is_same {
            if let Some(base) = self.base() {
                let is_first_and_whole = self.scope.known.is_none() && scope.readable.is_everything();
                let mut comparison = Comparison { is_first_and_whole, ..Comparison::default() };
                comparison.add_dir(self, Ino::ROOT, &Origin { commit: base, path: RepoPath::root() })?;
                if !comparison.needs.is_empty() {
                    return Err(FsError::Needs(comparison.needs));
                }
                if !comparison.changes.is_empty() {
                    self.advance_over_theirs(base, &comparison.changes, &[])?;
                }
            }
            self.scope.version += 1;
        }
        self.scope.known = Some((scope.stamp, scope.readable.clone()));
        Ok(())
    }

    pub(in crate::workcopy) fn scope_version(&self) -> u64 {
        self.scope.version
    }

    pub(in crate::workcopy) fn shows_scope(&self, stamp: PolicyStamp) -> bool {
        self.scope.known.as_ref().is_some_and(|(shown, _)| *shown == stamp)
    }

    pub(in crate::workcopy) fn readable(&self) -> FsResult<&Region> {
        self.scope.known.as_ref().map(|(_, readable)| readable).ok_or(Errno::EACCES.into())
    }

    /// A committed directory may hold files outside the scope, and what an agent cannot see it cannot remove or move.
    /// The answer does not depend on whether there are any.
    pub(super) fn check_wholly_readable(&self, ino: Ino) -> FsResult<()> {
        if let Some(readable) = self.scope.if_partial()
            && self.is_dir(ino)
            && let Some(origin) = self.inodes.origin(ino)?
            && !readable.allows(Target::Beneath(&origin.path))
        {
            return Err(Errno::EACCES.into());
        }
        Ok(())
    }
}
