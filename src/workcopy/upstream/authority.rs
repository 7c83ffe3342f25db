//! The authority as a working copy's upstream. From a remote one it fetches ahead, and keeps what it got.

use std::path::Path;
use std::sync::Arc;

use super::prefetch::Prefetcher;
use super::{CommittedFile, Upstream};
use crate::api::{AskHiddenRules, FileRange, GetReadScope, Guard, PolicyStamp, ReadScope, Usage};
use crate::api::{Diff, ListDirs, Listing, Lookup};
use crate::base::ids::FsId;
use crate::client::Client;
use crate::staging::Origin;
use crate::store::{Change, Entry};
use crate::{Code, Error, RepoPath, Result};

/// This many of the longest names fit in one request.
const NAMES_AT_ONCE: usize = 16_000;

pub struct AuthorityUpstream {
    pub client: Client,
    fs: FsId,
    prefetcher: Option<Arc<Prefetcher>>,
    is_on_this_machine: bool,
}

impl AuthorityUpstream {
    pub(in crate::workcopy) fn new(client: Client, fs: FsId, state_dir: &Path) -> Result<Self> {
        let prefetcher = match &client.remote {
            Some((_, cache_bytes)) => Some(Prefetcher::new(client.clone(), fs, state_dir, *cache_bytes)?),
            None => None,
        };
        Ok(Self { is_on_this_machine: client.is_on_this_machine(), client, fs, prefetcher })
    }

    /// Reads whole files, each small enough to hold. Those that were purged are passed over.
    pub(in crate::workcopy) fn read_each(
        &self,
        files: &[&CommittedFile],
        mut each: impl FnMut(usize, &[u8]),
    ) -> Result<()> {
        let is_purged = |error: &Error| error.code() == Code::ContentPurged;
        if self.prefetcher.is_some() && files.iter().all(|file| self.is_at_hand(file, 0, file.size)) {
            for (index, file) in files.iter().enumerate() {
                each(index, &self.read(file, 0, file.size)?);
            }
            return Ok(());
        }
        let ranges = files.iter().map(|file| FileRange { at: file.at.clone(), offset: 0, len: file.size });
        let outcome = self.client.read_ranges(self.fs, ranges.collect(), |index, bytes| {
            each(index, &bytes);
            Ok(())
        });
        if !outcome.as_ref().is_err_and(is_purged) {
            return outcome;
        }
        // All ranges are checked before any is sent, so none has been handed over yet.
        for (index, file) in files.iter().enumerate() {
            match self.read(file, 0, file.size) {
                Err(error) if is_purged(&error) => {}
                bytes => each(index, &bytes?),
            }
        }
        Ok(())
    }
}

impl Upstream for AuthorityUpstream {
    /// What was fetched ahead is served only while this answer stands.
    fn read_scope(&self) -> Result<ReadScope> {
        let scope = self.client.probe(GetReadScope(self.fs));
        if let Some(prefetcher) = &self.prefetcher {
            prefetcher.note(&scope);
        }
        scope
    }

    fn ask_permission(&self, path: &RepoPath, usage: Usage) -> Result<PolicyStamp> {
        self.client.call(Guard { fs: self.fs, path: path.clone(), usage })
    }

    fn list(&self, dir: &Origin, whole: bool) -> Result<Listing> {
        if let Some(prefetcher) = &self.prefetcher
            && !whole
        {
            return prefetcher.list(dir);
        }
        let mut listed =
            self.client.call(ListDirs { whole, ..ListDirs::one(self.fs, dir.commit, dir.path.clone()) })?;
        Ok(listed.pop().map(|dir| dir.entries).unwrap_or_default())
    }

    fn entry(&self, at: &Origin) -> Result<Option<Entry>> {
        let lookup = Lookup { fs: self.fs, commit: Some(at.commit), paths: vec![at.path.clone()] };
        Ok(self.client.call(lookup)?.pop().flatten())
    }

    fn entries(&self, dir: &Origin, names: &[String]) -> Result<Vec<Option<Entry>>> {
        let paths = names.iter().map(|name| dir.path.join(name)).collect();
        self.client.call(Lookup { fs: self.fs, commit: Some(dir.commit), paths })
    }

    fn removals(&self, dir: &Origin) -> Result<Vec<Change>> {
        self.client.call(Diff::new(self.fs, Some(dir.commit), None, dir.path.clone()))
    }

    fn ask_hidden_rules(&self, dir: &Origin, names: &[(String, bool)]) -> Result<Vec<bool>> {
        let mut verdicts = Vec::new();
        for names in names.chunks(NAMES_AT_ONCE) {
            verdicts.extend(self.client.call(AskHiddenRules {
                fs: self.fs,
                dir: dir.clone(),
                names: names.to_vec(),
            })?);
        }
        Ok(verdicts)
    }

    fn read(&self, file: &CommittedFile, offset: u64, len: u64) -> Result<Vec<u8>> {
        let len = len.min(file.size.saturating_sub(offset));
        match &self.prefetcher {
            _ if len == 0 => Ok(Vec::new()),
            Some(prefetcher) => prefetcher.read(file, offset, len),
            None => self.client.read_range(self.fs, file.at.clone(), offset, len),
        }
    }

    fn is_on_this_machine(&self) -> bool {
        self.is_on_this_machine
    }

    fn is_quick_to_list(&self, dir: &Origin) -> bool {
        self.is_on_this_machine && self.client.is_quick_to_list(self.fs, dir)
    }

    /// A failure is left for the listing to report.
    fn prefers_single_names(&self, dir: &Origin) -> bool {
        match &self.prefetcher {
            Some(prefetcher) => prefetcher.is_large(dir).unwrap_or(false),
            None => !self.client.is_quick_to_list(self.fs, dir),
        }
    }

    fn is_at_hand(&self, file: &CommittedFile, offset: u64, len: u64) -> bool {
        self.is_on_this_machine || self.prefetcher.as_ref().is_some_and(|prefetcher| prefetcher.has(file, offset, len))
    }
}
