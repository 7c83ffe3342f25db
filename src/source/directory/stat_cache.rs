//! Remembers which files were found to hold which content, so that a scan reads only those whose `stat` changed.

use std::collections::HashSet;

use nix::sys::stat::FileStat;

use super::Directory;
use crate::Result;
use crate::base::hash::Hash;
use crate::base::time::Millis;
use crate::source::{Durability, Source};

const KEY: &str = "cache/stat";
const HEADER: &[u8; 8] = b"SECTSTA1";

/// Identifies one state of one file. `None` while a later write could still get the same timestamp.
pub fn stat_key(stat: &FileStat, scan_began: Millis) -> Option<u128> {
    let tick = if stat.st_ctime_nsec == 0 { 2000 } else { 20 };
    let settled = stat.st_ctime * 1000 + stat.st_ctime_nsec / 1_000_000 + tick < scan_began;
    let fields =
        [stat.st_ino as i64, stat.st_size, stat.st_mtime, stat.st_mtime_nsec, stat.st_ctime, stat.st_ctime_nsec];
    settled.then(|| u128::from_le_bytes(Hash::of(fields.map(i64::to_le_bytes).as_flattened()).truncated()))
}

/// The claim that a file in that state holds `content`.
pub fn claim(stat_key: u128, content: &Hash) -> u128 {
    stat_key ^ u128::from_le_bytes(content.truncated())
}

#[derive(Default)]
pub struct StatCache(HashSet<u128, foldhash::fast::RandomState>);

impl StatCache {
    /// A damaged cache only claims less.
    pub fn load(source: &Directory) -> Result<Self> {
        let bytes = source.read_record(KEY)?.unwrap_or_default();
        let claims = bytes.strip_prefix(HEADER).unwrap_or_default().as_chunks().0;
        Ok(Self(claims.iter().copied().map(u128::from_le_bytes).collect()))
    }

    pub fn contains(&self, claim: u128) -> bool {
        self.0.contains(&claim)
    }

    pub fn replace(&mut self, claims: Vec<u128>, source: &Directory) {
        if !claims.iter().all(|claim| self.contains(*claim)) {
            self.0.clear();
            self.extend(claims, source);
        }
    }

    pub fn extend(&mut self, claims: Vec<u128>, source: &Directory) {
        self.0.extend(claims);
        let bytes: Vec<u8> =
            HEADER.iter().copied().chain(self.0.iter().flat_map(|claim| claim.to_le_bytes())).collect();
        if let Err(error) = source.write_record(KEY, &bytes, Durability::Lazy) {
            tracing::warn!("the next scan will be slower: {error}");
        }
    }
}
