//! Where a working copy gets what is committed.

mod authority;
mod blocks;
#[cfg(test)]
pub(super) mod memory;
mod prefetch;

pub use self::authority::AuthorityUpstream;
use crate::api::{ReadScope, PolicyStamp, Usage};
use crate::api::Listing;
use crate::base::hash::Hash;
use crate::staging::Origin;
use crate::store::{Change, Entry};
use crate::{RepoPath, Result};

/// A committed file, as its listing described it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Committed {
    pub at: Origin,
    pub hash: Hash,
    pub size: u64,
}

/// Each answer is cut down to what the agent may read. None is asked for while the table is locked.
pub trait Upstream: Send + Sync {
    fn read_scope(&self) -> Result<ReadScope>;

    /// Asks whether the room allows this use of a path now, and gives the stamp of the rights that decided.
    fn ask_permission(&self, path: &RepoPath, usage: Usage) -> Result<PolicyStamp>;

    /// With `whole`, the listing is refused unless all that could be beneath the directory may be read.
    fn list(&self, dir: &Origin, whole: bool) -> Result<Listing>;

    fn entry(&self, at: &Origin) -> Result<Option<Entry>>;

    /// Gives the changes that remove a directory and all that it holds, in tree order.
    fn removals(&self, dir: &Origin) -> Result<Vec<Change>>;

    /// Says which of some new names in `dir` are ignored by rule files that the agent cannot read.
    fn ask_hidden_rules(&self, dir: &Origin, names: &[(String, bool)]) -> Result<Vec<bool>>;

    /// Gives up to `len` bytes, and fewer only at the end of the file.
    fn read(&self, file: &Committed, offset: u64, len: u64) -> Result<Vec<u8>>;

    /// Says whether no answer waits on a network.
    fn is_on_this_machine(&self) -> bool;

    /// Says whether these bytes can be read without waiting on a network.
    fn is_at_hand(&self, file: &Committed, offset: u64, len: u64) -> bool;
}
