//! Where a working copy gets what is committed.

mod authority;
mod blocks;
#[cfg(test)]
pub(super) mod memory;
mod prefetch;

use serde::{Deserialize, Serialize};

pub use self::authority::AuthorityUpstream;
use crate::api::Listing;
use crate::api::{PolicyStamp, ReadScope, Usage};
use crate::base::hash::Hash;
use crate::staging::Origin;
use crate::store::{Change, Entry};
use crate::{RepoPath, Result};

/// A committed file, as its listing described it.
#[derive(Clone, Debug, Eq, Serialize, Deserialize)]
pub struct CommittedFile {
    pub at: Origin,
    pub hash: Hash,
    pub size: u64,
}

/// Only the content counts, so that bytes which were fetched stay of use when the base moves.
impl PartialEq for CommittedFile {
    fn eq(&self, other: &Self) -> bool {
        self.hash == other.hash
    }
}

impl std::hash::Hash for CommittedFile {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        self.hash.hash(hasher);
    }
}

/// Each answer is cut down to what the agent may read. None is asked for while the table is locked.
pub trait Upstream: Send + Sync {
    fn read_scope(&self) -> Result<ReadScope>;

    /// Asks whether the room allows this use of a path now, and gives the stamp of the rights that decided.
    fn ask_permission(&self, path: &RepoPath, usage: Usage) -> Result<PolicyStamp>;

    /// With `whole`, the listing is refused unless all that could be beneath the directory may be read.
    fn list(&self, dir: &Origin, whole: bool) -> Result<Listing>;

    fn entry(&self, at: &Origin) -> Result<Option<Entry>>;

    /// Gives what `dir` has under each name.
    fn entries(&self, dir: &Origin, names: &[String]) -> Result<Vec<Option<Entry>>>;

    /// Gives the changes that remove a directory and all that it holds, in tree order.
    fn removals(&self, dir: &Origin) -> Result<Vec<Change>>;

    /// Says which of some new names in `dir` are ignored by rule files that the agent cannot read.
    fn ask_hidden_rules(&self, dir: &Origin, names: &[(String, bool)]) -> Result<Vec<bool>>;

    /// Gives up to `len` bytes, and fewer only at the end of the file.
    fn read(&self, file: &CommittedFile, offset: u64, len: u64) -> Result<Vec<u8>>;

    /// Says whether no answer waits on a network.
    fn is_on_this_machine(&self) -> bool;

    /// Says whether a listing is short, and needs no network.
    fn is_quick_to_list(&self, dir: &Origin) -> bool;

    /// Says whether a few names in a directory are better looked up than taken from its listing.
    fn prefers_single_names(&self, dir: &Origin) -> bool;

    /// Says whether these bytes can be read without waiting on a network.
    fn is_at_hand(&self, file: &CommittedFile, offset: u64, len: u64) -> bool;
}
