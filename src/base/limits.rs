//! Stated limits. Input past one is refused with `limit_exceeded` before any work is done.

use super::error::{Code, Error, Result};

pub const NAME_BYTES: usize = 255;
pub const PATH_BYTES: usize = 4095;
pub(crate) const PATH_DEPTH: usize = 256;
pub const DIRECTORY_ENTRIES: usize = 500_000;
pub const COMMIT_PATHS: usize = 2_000_000;
pub(crate) const SUMMARY_BYTES: usize = 64 << 10;
pub(crate) const SCOPES_PER_GRANT: usize = 256;
pub(crate) const ROOM_MEMBERS: usize = 1024;
pub(crate) const REQUIRED_APPROVALS: usize = 100;
pub(crate) const REQUIRED_CHECKS: usize = 64;
/// One proposal takes this many approvals and check results.
pub(crate) const VERDICTS: usize = 1024;
/// One login may hold this many snapshots of an FS.
pub(crate) const SNAPSHOTS: usize = 10_000;
pub(crate) const PURGED_PATHS: usize = 1000;
/// A purge's record names each version.
pub(crate) const PURGED_VERSIONS: usize = 100_000;
/// This much of the end of a check's output is kept.
pub const CHECK_OUTPUT_BYTES: usize = 16 << 10;
/// This is the limit for one ignore file.
pub(crate) const IGNORE_RULES: usize = 200_000;
pub(crate) const CONFIG_BYTES: usize = 1 << 20;
const RECORD_BYTES: usize = 16 << 20;
/// A commit's record and the stat cache name every path.
const LONG_RECORD_BYTES: usize = 1 << 30;
pub const REQUEST_BYTES: usize = 32 << 20;
/// One request to a service may hold this many strings, lists and objects.
pub(crate) const REQUEST_VALUES: usize = 600_000;
/// A service gives a longer list in pages of about this size.
pub(crate) const PAGE_BYTES: usize = 2 << 20;
/// This is the limit for one `check_changes`.
pub(crate) const CHECKED_CHANGES: usize = 4096;
/// This bounds the ignore files above one directory that an agent may not read itself.
pub(crate) const HIDDEN_RULE_BYTES: usize = 4 << 20;
/// Larger files count as binary in a merge or a diff.
pub const TEXT_BYTES: u64 = 32 << 20;

pub fn check(what: &str, found: usize, limit: usize) -> Result<()> {
    if found <= limit {
        return Ok(());
    }
    Err(Error::new(Code::LimitExceeded, format!("{what}: {found} is over the limit of {limit}")).with("limit", limit))
}

pub(crate) fn check_record(key: &str, bytes: u64) -> Result<()> {
    let is_long = key.starts_with("commits/") || key.starts_with("cache/");
    check(&format!("bytes in the record {key}"), bytes as usize, if is_long { LONG_RECORD_BYTES } else { RECORD_BYTES })
        .map_err(|error| error.next("remove that file, and run `section commit repair FS`"))
}

/// Refuses what is plainly too much, before any of it is copied. Each path comes with whether it is there afterwards.
pub fn check_changes<'a>(paths: impl ExactSizeIterator<Item = (&'a [u8], bool)>) -> Result<()> {
    check("paths in one commit", paths.len(), COMMIT_PATHS)?;
    if paths.len() <= DIRECTORY_ENTRIES {
        return Ok(());
    }
    let mut entries = std::collections::HashMap::<&[u8], usize>::new();
    for (path, _) in paths.filter(|(_, stays)| *stays) {
        *entries.entry(&path[..path.iter().rposition(|byte| *byte == b'/').unwrap_or(0)]).or_default() += 1;
    }
    check("entries in one directory", entries.into_values().max().unwrap_or(0), DIRECTORY_ENTRIES)
}
