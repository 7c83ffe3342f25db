//! Fetching ahead from a service, so that a cold walk is not a round trip for each file.
//!
//! A lone miss brings little. Each miss that follows soon after brings twice as much, so a walk is soon fed in bulk
//! while a single `cat` stays cheap.

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::CommittedFile;
use super::blocks::{Blocks, Key};
use crate::api::{DirListing, FileRange, ListDirs, Listing, PolicyStamp, PresignFile, PresignedFile, ReadScope};
use crate::base::hash::Hash;
use crate::base::ids::{CommitId, FsId};
use crate::base::time;
use crate::client::Client;
use crate::policy::region::{Region, Target};
use crate::staging::Origin;
use crate::store::Entry;
use crate::{Code, Error, RepoPath, Result};

/// A file up to this size is one block, checked against its hash. A larger one is read in blocks of this size.
const BLOCK: u64 = 4 << 20;
const BLOCKS_AHEAD: u64 = 3;
/// Only files this small come along with their neighbours.
const NEIGHBOUR_BYTES: u64 = 1 << 20;
const FILES_AT_ONCE: usize = 4096;
const LISTED_ENTRIES: usize = 200_000;
/// Well within the life of a signed URL.
const URL_USE: Duration = Duration::from_secs(30);

pub(super) struct Prefetcher {
    client: Client,
    fs: FsId,
    blocks: Blocks,
    most_at_once: u64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// What the agent could read when last asked. `None` once it is refused.
    rights: Option<(PolicyStamp, Region)>,
    purges: u64,
    listings: HashMap<Origin, Listing>,
    listed_entries: usize,
    last_large: Option<Origin>,
    /// Directories that are named in a listing and not listed themselves.
    frontier: VecDeque<Origin>,
    listing_misses: Streak,
    content_misses: Streak,
    /// The last large file that was asked about, and its URL if the agent may have one.
    brokered: Option<(Hash, Instant, Option<Arc<PresignedFile>>)>,
}

#[derive(Default)]
struct Streak(Option<(Instant, u32)>);

impl Streak {
    fn grow(&mut self, first: u64, most: u64) -> u64 {
        let doublings = self
            .0
            .filter(|(last, _)| last.elapsed() < Duration::from_secs(3))
            .map_or(0, |(_, count)| (count + 1).min(16));
        self.0 = Some((Instant::now(), doublings));
        (first << doublings).min(most)
    }
}

impl State {
    fn readable(&self) -> Option<&Region> {
        self.rights
            .as_ref()
            .filter(|(PolicyStamp { valid_until_ms: valid_until, .. }, _)| {
                valid_until.is_none_or(|end| time::now() < end)
            })
            .map(|(_, readable)| readable)
    }

    fn forget_listings(&mut self) {
        (self.listings, self.listed_entries, self.frontier) = Default::default();
    }
}

impl Prefetcher {
    pub(super) fn new(client: Client, fs: FsId, dir: &Path, bytes: u64) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            client,
            fs,
            blocks: Blocks::new(dir, bytes)?,
            most_at_once: (bytes / 8).min(32 << 20),
            state: Mutex::default(),
        }))
    }

    /// An outage changes nothing: what is here stays usable.
    pub(super) fn note(&self, scope: &Result<ReadScope>) {
        let mut state = self.state.lock();
        if let Some(scope) = scope.as_ref().ok().filter(|scope| scope.purges > state.purges) {
            (state.purges, state.brokered) = (scope.purges, None);
            self.blocks.clear();
        }
        let rights = match scope {
            Ok(scope) if state.rights.as_ref().is_some_and(|(known, _)| known.version > scope.stamp.version) => return,
            Ok(scope) => Some((scope.stamp, scope.readable.clone())),
            Err(error) if error.is_denial() => None,
            Err(_) => return,
        };
        if rights.as_ref().map(|(_, readable)| readable) != state.rights.as_ref().map(|(_, readable)| readable) {
            state.forget_listings();
        }
        state.rights = rights;
    }

    pub(super) fn list(&self, at: &Origin) -> Result<Listing> {
        Ok(self.list_unless_large(at, false)?.unwrap_or_default())
    }

    /// Says whether a directory is large and has not been listed. A small one is listed on the way.
    pub(super) fn is_large(&self, at: &Origin) -> Result<bool> {
        let state = self.state.lock();
        if state.listings.contains_key(at) || state.last_large.as_ref() == Some(at) {
            return Ok(!state.listings.contains_key(at));
        }
        drop(state);
        let is_large = self.list_unless_large(at, true)?.is_none();
        if is_large {
            self.state.lock().last_large = Some(at.clone());
        }
        Ok(is_large)
    }

    fn list_unless_large(&self, at: &Origin, only_small: bool) -> Result<Option<Listing>> {
        let mut state = self.state.lock();
        if let Some(listing) = state.listings.get(at)
            && state.readable().is_some()
        {
            return Ok(Some(listing.clone()));
        }
        let (more, asked_with) = (state.listing_misses.grow(500, 16_000), state.rights.clone());
        let State { frontier, listings, .. } = &mut *state;
        frontier.retain(|dir| dir.commit == at.commit && dir != at && !listings.contains_key(dir));
        let dirs = [at].into_iter().chain(frontier.iter().take(1000)).map(|dir| dir.path.clone()).collect();
        drop(state);

        let listed = self.client.call(ListDirs {
            fs: self.fs,
            commit: at.commit,
            dirs,
            more,
            whole: false,
            only_small,
            after: None,
        })?;
        let wanted = listed.first().map(|first| first.entries.clone());
        let mut state = self.state.lock();
        if state.listed_entries > LISTED_ENTRIES {
            state.forget_listings();
        }
        let origin = |path| Origin { commit: at.commit, path };
        for DirListing { path, entries: listing } in if state.rights == asked_with { listed } else { Vec::new() } {
            state.listed_entries += listing.len() + 1;
            state
                .frontier
                .extend(listing.iter().filter(|(_, entry)| entry.is_dir()).map(|(name, _)| origin(path.join(name))));
            state.listings.insert(origin(path), listing);
        }
        Ok(wanted)
    }

    fn may_serve(&self, file: &CommittedFile) -> bool {
        self.state.lock().readable().is_some_and(|readable| readable.allows(Target::Path(&file.at.path)))
    }

    fn keys(file: &CommittedFile, offset: u64, len: u64) -> impl Iterator<Item = Key> {
        (offset / BLOCK * BLOCK..(offset + len).min(file.size)).step_by(BLOCK as usize).map(|start| (file.hash, start))
    }

    pub(super) fn has(&self, file: &CommittedFile, offset: u64, len: u64) -> bool {
        self.may_serve(file) && Self::keys(file, offset, len).all(|key| self.blocks.has(&key))
    }

    pub(super) fn read(self: &Arc<Self>, file: &CommittedFile, offset: u64, len: u64) -> Result<Vec<u8>> {
        let directly = || self.client.read_range(self.fs, file.at.clone(), offset, len);
        if !self.may_serve(file) {
            return directly();
        }
        let mut bytes = Vec::new();
        for key @ (_, start) in Self::keys(file, offset, len) {
            if offset <= start {
                self.read_ahead(file, start);
            }
            let (from, to) = (offset.max(start) - start, (offset + len).min(start + BLOCK) - start);
            match self
                .blocks
                .fill(&key, || self.fetch(file, start))
                .map(|block| self.blocks.read(&key, &block, from, to - from))
            {
                Ok(Some(part)) if bytes.is_empty() => bytes = part,
                Ok(Some(part)) => bytes.extend(part),
                // A cache that is full or damaged is only slower.
                Ok(None) => return directly(),
                Err(error) if error.code() == Code::IoError => return directly(),
                Err(error) => return Err(error),
            }
        }
        Ok(bytes)
    }

    /// Reaching the start of a block after the one before it looks like reading the file through.
    fn read_ahead(self: &Arc<Self>, file: &CommittedFile, start: u64) {
        if start == 0 || !self.blocks.has(&(file.hash, start - BLOCK)) {
            return;
        }
        for key in Self::keys(file, start + BLOCK, BLOCKS_AHEAD * BLOCK).filter(|key| !self.blocks.has(key)) {
            let (prefetcher, file) = (self.clone(), file.clone());
            // If this fails, the read that needs the block tries again and reports it.
            std::thread::spawn(move || prefetcher.blocks.fill(&key, || prefetcher.fetch(&file, key.1)).is_ok());
        }
    }

    fn fetch(&self, file: &CommittedFile, start: u64) -> Result<Vec<u8>> {
        if file.size <= BLOCK {
            return self.fetch_with_neighbours(file);
        }
        let len = BLOCK.min(file.size - start);
        self.fetch_from_bucket(file, start, len)
            .map_or_else(|| self.client.read_range(self.fs, file.at.clone(), start, len), Ok)
    }

    /// `None` without `use-broker`, or if the bucket cannot be reached from here.
    fn fetch_from_bucket(&self, file: &CommittedFile, start: u64, len: u64) -> Option<Vec<u8>> {
        let known =
            self.state.lock().brokered.clone().filter(|(hash, at, _)| *hash == file.hash && at.elapsed() < URL_USE);
        let (hash, at, link) = known.unwrap_or_else(|| {
            (
                file.hash,
                Instant::now(),
                self.client.call(PresignFile { fs: self.fs, at: file.at.clone() }).ok().flatten().map(Arc::new),
            )
        });
        self.state.lock().brokered = Some((hash, at, link.clone()));
        let link = link?;
        let bytes = self.client.download(&link, start, len).ok();
        if bytes.is_none() {
            self.state.lock().brokered = Some((hash, Instant::now(), None));
        }
        bytes
    }

    fn fetch_with_neighbours(&self, file: &CommittedFile) -> Result<Vec<u8>> {
        // In a room, nothing is delivered that was not asked for.
        let neighbours = if self.client.caller().room.is_some() { Vec::new() } else { self.neighbours(file) };
        let mut wanted = None;
        let mut fetch = |files: Vec<&CommittedFile>| {
            let ranges = files.iter().map(|it| FileRange { at: it.at.clone(), offset: 0, len: it.size }).collect();
            self.client.read_ranges(self.fs, ranges, |index, bytes| match files[index] {
                other if Hash::of(&bytes) != other.hash => {
                    Err(Error::malformed(format!("`{}` arrived damaged", other.at.path)).next("try again"))
                }
                _ if index == 0 => {
                    wanted = Some(bytes);
                    Ok(())
                }
                other => self.blocks.put((other.hash, 0), &bytes),
            })
        };
        // A neighbour that cannot be had must not stand in the way of the file that is needed.
        let outcome = fetch([file].into_iter().chain(&neighbours).collect()).or_else(|_| fetch(vec![file]));
        if wanted.is_none() {
            outcome?;
        }
        Ok(wanted.unwrap_or_default())
    }

    /// Files that are not here yet, nearest first: the same directory, what lies beneath it, and then further out.
    fn neighbours(&self, file: &CommittedFile) -> Vec<CommittedFile> {
        let (commit, mut around) = (file.at.commit, file.at.path.parent());
        // Without this listing there are no neighbours, which is no failure.
        let _ = self.is_large(&Origin { commit, path: around.clone() });
        let mut state = self.state.lock();
        let mut budget = state.content_misses.grow(128 << 10, self.most_at_once);
        let (mut found, mut seen, mut searched) = (Vec::new(), HashSet::from([file.hash]), None::<RepoPath>);
        loop {
            for neighbour in files_beneath(&state.listings, commit, &around, searched.as_ref()) {
                if (1..=NEIGHBOUR_BYTES).contains(&neighbour.size)
                    && !self.blocks.has(&(neighbour.hash, 0))
                    && seen.insert(neighbour.hash)
                {
                    if neighbour.size > budget || found.len() == FILES_AT_ONCE {
                        return found;
                    }
                    budget -= neighbour.size;
                    found.push(neighbour);
                }
            }
            if around.is_root() {
                return found;
            }
            searched = Some(std::mem::replace(&mut around, RepoPath::root()));
            around = searched.as_ref().map(RepoPath::parent).unwrap_or_default();
        }
    }
}

/// The files that the listings at hand show beneath `top`, leaving out `skip`.
fn files_beneath<'a>(
    listings: &'a HashMap<Origin, Listing>,
    commit: CommitId,
    top: &RepoPath,
    skip: Option<&'a RepoPath>,
) -> impl Iterator<Item = CommittedFile> + 'a {
    let mut dirs = vec![top.clone()];
    let listed = std::iter::from_fn(move || {
        let dir = Origin { commit, path: dirs.pop()? };
        let listing = listings.get(&dir).map_or(&[][..], Vec::as_slice);
        dirs.extend(
            listing
                .iter()
                .rev()
                .filter(|(_, entry)| entry.is_dir())
                .map(|(name, _)| dir.path.join(name))
                .filter(|path| Some(path) != skip),
        );
        Some((dir.path, listing))
    });
    listed.flat_map(move |(dir, listing)| {
        listing.iter().filter_map(move |(name, entry)| match *entry {
            Entry::File { hash, size, .. } => {
                Some(CommittedFile { at: Origin { commit, path: dir.join(name) }, hash, size })
            }
            _ => None,
        })
    })
}
