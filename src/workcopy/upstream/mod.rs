//! Where a working copy gets what is committed. From a remote authority it fetches ahead, and keeps what it got.

mod blocks;
mod prefetch;

use std::path::Path;
use std::sync::Arc;

use self::prefetch::Prefetcher;
use crate::Result;
use crate::api::{FileRange, GetReadScope, ListDirs, Listing, ReadScope};
use crate::base::hash::Hash;
use crate::base::ids::FsId;
use crate::client::Client;
use crate::staging::Origin;

#[derive(Clone)]
pub struct Upstream {
    pub client: Client,
    pub fs: FsId,
    prefetcher: Option<Arc<Prefetcher>>,
}

/// A committed file, as its listing described it.
#[derive(Clone)]
pub struct Committed {
    pub at: Origin,
    pub hash: Hash,
    pub size: u64,
}

impl Upstream {
    pub fn new(client: Client, fs: FsId, state_dir: &Path) -> Result<Self> {
        let prefetcher = client
            .remote
            .as_ref()
            .map(|(_, bytes)| Prefetcher::new(client.clone(), fs, state_dir, *bytes))
            .transpose()?;
        Ok(Self { client, fs, prefetcher })
    }

    /// Asks what the agent may read now. What was fetched ahead is served only while the answer stands.
    pub fn sight(&self) -> Result<ReadScope> {
        let sight = self.client.probe(GetReadScope(self.fs));
        self.prefetcher.iter().for_each(|prefetcher| prefetcher.note(&sight));
        sight
    }

    /// With `whole`, it is refused unless all that could be beneath the directory may be read.
    pub fn list(&self, at: Option<Origin>, whole: bool) -> Result<Listing> {
        match (at, &self.prefetcher) {
            (None, _) => Ok(Vec::new()),
            (Some(at), Some(prefetcher)) if !whole => prefetcher.list(&at),
            (Some(Origin { commit, path }), _) => {
                let mut listed = self.client.call(ListDirs { whole, ..ListDirs::one(self.fs, commit, path) })?;
                Ok(listed.pop().map(|dir| dir.entries).unwrap_or_default())
            }
        }
    }

    /// Whether reading there would wait on the network.
    pub fn is_far(&self, file: &Committed, offset: u64, len: u64) -> bool {
        self.prefetcher.as_ref().is_some_and(|prefetcher| !prefetcher.has(file, offset, len))
    }

    /// Whole files, each small enough to hold.
    pub fn read_each(&self, files: &[&Committed], mut each: impl FnMut(usize, &[u8])) -> Result<()> {
        let mut deliver = |index, bytes: Vec<u8>| {
            each(index, &bytes);
            Ok(())
        };
        if self.prefetcher.is_some() && files.iter().all(|file| !self.is_far(file, 0, file.size)) {
            return files
                .iter()
                .enumerate()
                .try_for_each(|(index, file)| deliver(index, self.read(file, 0, file.size)?));
        }
        let ranges = files.iter().map(|file| FileRange { at: file.at.clone(), offset: 0, len: file.size });
        self.client.read_ranges(self.fs, ranges.collect(), deliver)
    }

    pub fn read(&self, file: &Committed, offset: u64, len: u64) -> Result<Vec<u8>> {
        let len = len.min(file.size.saturating_sub(offset));
        match &self.prefetcher {
            _ if len == 0 => Ok(Vec::new()),
            Some(prefetcher) => prefetcher.read(file, offset, len),
            None => self.client.read_range(self.fs, file.at.clone(), offset, len),
        }
    }
}
