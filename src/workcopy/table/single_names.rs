//! Finding names in a large committed directory without its listing.

use std::sync::Arc;

use nix::errno::Errno;

use super::Table;
use crate::staging::Origin;
use crate::store::Entry;
use crate::workcopy::error::FsResult;
use crate::workcopy::needs::{Answer, Need};
use crate::workcopy::node::{Anchor, Ino};

/// After this many questions about one directory, more will probably follow, and its listing is cheaper.
const MOST_QUESTIONS: u32 = 64;
const MOST_NAMES_AT_ONCE: usize = 1024;

impl Table {
    /// Makes a directory's entries and marks answer for these names, as they do for all once it is loaded.
    pub(super) fn load_names<'a>(&mut self, ino: Ino, names: impl IntoIterator<Item = &'a [u8]>) -> FsResult<()> {
        let dir = self.dir(ino)?;
        if dir.loaded {
            return Ok(());
        }
        let names: Vec<&[u8]> = names.into_iter().filter(|name| !dir.known_names.contains(*name)).collect();
        // Local changes answer without the authority, so an agent keeps them after a revocation.
        let unknown: Vec<&[u8]> =
            names.iter().copied().filter(|name| dir.get(name).is_none() && !dir.marks.contains_key(*name)).collect();
        if !unknown.is_empty() && !self.add_single_names(ino, &unknown)? {
            return self.load(ino);
        }
        let dir = self.inodes.dir_mut(ino)?;
        if dir.anchor != Anchor::Fresh {
            // A name that loses its entry and its mark in the middle of a frame must not have to be fetched then.
            dir.known_names.extend(names.into_iter().map(Into::into));
        }
        Ok(())
    }

    /// Gives false if the directory is to be loaded instead.
    fn add_single_names(&mut self, ino: Ino, names: &[&[u8]]) -> FsResult<bool> {
        // Whether part of an FS shows a directory depends on all that the directory holds.
        if !self.scope.is_everything() || self.dir(ino)?.questions >= MOST_QUESTIONS {
            return Ok(false);
        }
        let Some(origin) = self.inodes.origin(ino)?.filter(|origin| !self.has_moved(ino, origin)) else {
            return Ok(false);
        };
        let Some(entries) = self.single_entries(origin, names.iter().copied())? else { return Ok(false) };
        let dir = self.inodes.dir_mut(ino)?;
        dir.questions += 1;
        let arrived = dir.arrived;
        for (name, entry) in entries {
            let child = self.inodes.add_committed(&entry, Anchor::Inherited, arrived);
            self.inodes.link(ino, name.as_bytes().into(), Some(child));
        }
        Ok(true)
    }

    /// Gives those of `names` that a committed directory has, or `None` if its listing is the better way to find out.
    pub(super) fn single_entries<'a>(
        &self,
        dir: Origin,
        names: impl Iterator<Item = &'a [u8]>,
    ) -> FsResult<Option<Vec<(String, Entry)>>> {
        // A name that is not UTF-8 is in no commit.
        let names = names.filter_map(|name| str::from_utf8(name).ok().map(str::to_owned));
        let names = Arc::new(Vec::from_iter(names.take(MOST_NAMES_AT_ONCE + 1)));
        let listing = Need::Listing { dir: dir.clone(), whole: false };
        if names.len() > MOST_NAMES_AT_ONCE || self.fetched.as_ref().is_some_and(|fetched| fetched.has(&listing)) {
            return Ok(None);
        }
        let Answer::Entries(entries) = &*self.answer(Need::Entries { dir, names: names.clone() })? else {
            return Err(Errno::EIO.into());
        };
        Ok(Some(names.iter().zip(entries).filter_map(|(name, entry)| Some((name.clone(), entry.clone()?))).collect()))
    }
}
