//! Stated limits. Input past one is refused with `limit_exceeded` before any work is done.

use super::error::{Code, Error, Result};

pub const NAME_BYTES: usize = 255;
pub const PATH_BYTES: usize = 4095;
pub const PATH_DEPTH: usize = 256;
pub const COMMIT_PATHS: usize = 2_000_000;
pub const SUMMARY_BYTES: usize = 64 << 10;
pub const SCOPES_PER_GRANT: usize = 256;
pub const ROOM_MEMBERS: usize = 1024;
pub const REQUIRED_APPROVALS: usize = 100;
pub const REQUIRED_CHECKS: usize = 64;
/// Approvals and check results on one proposal.
pub const VERDICTS: usize = 1024;
/// The end of a check's output that is kept.
pub const CHECK_OUTPUT_BYTES: usize = 16 << 10;
pub const REQUEST_BYTES: usize = 32 << 20;
/// The description of a commit that is sent to a service: about a million paths.
pub const COMMIT_BYTES: usize = 384 << 20;
/// Larger files count as binary in a merge or a diff.
pub const TEXT_BYTES: u64 = 32 << 20;

pub fn check(what: &str, found: usize, limit: usize) -> Result<()> {
    if found <= limit {
        return Ok(());
    }
    Err(Error::new(Code::LimitExceeded, format!("{what}: {found} is over the limit of {limit}")).with("limit", limit))
}
