//! Remembers which files were found to hold which content, so that a scan reads only those whose `stat` changed.

use std::collections::HashSet;

use super::{Durability, Storage};
use crate::Result;
use crate::store::Entry;

pub(crate) const KEY: &str = "cache/stat";
const HEADER: &[u8; 8] = b"SECTSTA1";

/// Gives the claim that a file in the state that `state` identifies is `entry`.
pub(crate) fn claim(state: u128, entry: &Entry) -> Option<u128> {
    let mode = u128::from_str_radix(entry.mode(), 8).ok()?;
    Some(state ^ u128::from_le_bytes(entry.version()?.truncated()) ^ mode)
}

#[derive(Default)]
pub(crate) struct StatCache(HashSet<u128, foldhash::fast::RandomState>);

impl StatCache {
    /// A damaged cache only claims less.
    pub(crate) fn load(storage: &dyn Storage) -> Result<Self> {
        let bytes = storage.read_record(KEY)?.unwrap_or_default();
        let claims = bytes.strip_prefix(HEADER).unwrap_or_default().as_chunks().0;
        Ok(Self(claims.iter().copied().map(u128::from_le_bytes).collect()))
    }

    pub(crate) fn contains(&self, claim: u128) -> bool {
        self.0.contains(&claim)
    }

    pub(crate) fn replace(self, claims: Vec<u128>, storage: &dyn Storage) {
        if !claims.iter().all(|claim| self.contains(*claim)) {
            Self::default().extend(claims, storage);
        }
    }

    pub(crate) fn extend(mut self, claims: Vec<u128>, storage: &dyn Storage) {
        self.0.extend(claims);
        let bytes: Vec<u8> =
            HEADER.iter().copied().chain(self.0.iter().flat_map(|claim| claim.to_le_bytes())).collect();
        if let Err(error) = storage.write_record(KEY, &bytes, Durability::Lazy) {
            tracing::warn!("the next scan will be slower: {error}");
        }
    }
}
