//! The half of a backing source that stores history: records, objects, and the fence that keeps writers apart.

use std::io::Read;
use std::path::Path;
use std::time::Duration;

use crate::Result;
use crate::base::scratch::Freed;
use crate::store::files::{ObjectFile, ObjectFiles};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Durability {
    /// The record survives power loss once the write returns.
    Synced,
    /// After power loss it is the old record or the new, never part of one.
    Whole,
    /// Power loss may leave the record empty, so this is for copies that the control store can rebuild.
    Lazy,
}

/// A lock that keeps other writers out until it is dropped, or its process dies.
pub(crate) trait Fence: Send + Sync {
    fn is_held(&self) -> bool;
}

/// Record keys are relative to `.section/agentfs/`.
pub(crate) trait Storage: ObjectFiles {
    /// Claims the location for a new FS, or refuses if it is in use. Gives what its creator should be warned of.
    fn initialize(&self) -> Result<Vec<String>>;
    /// Undoes `initialize` and whatever a creation wrote after it, plain files included.
    fn destroy(&self) -> Result<()>;

    /// Takes the fence, or gives `None` if another writer kept it for longer than `timeout`. A source with no lock of
    /// its own takes `lease`.
    fn fence(
        &self,
        timeout: Duration,
        lease: &dyn Fn() -> Result<Option<Box<dyn Fence>>>,
    ) -> Result<Option<Box<dyn Fence>>>;
    /// If this is false, a writer that lost the fence while it was paused may still write when it goes on.
    fn keeps_paused_writers_out(&self) -> bool;

    fn read_record(&self, key: &str) -> Result<Option<Vec<u8>>>;
    /// Gives a value that changes whenever the record does.
    fn record_stamp(&self, key: &str) -> Result<Option<String>>;
    /// Reads a file of any size. Gives `None` if it is absent or no regular file.
    fn open_record(&self, key: &str) -> Result<Option<Box<dyn Read>>>;
    fn write_record(&self, key: &str, bytes: &[u8], durability: Durability) -> Result<()>;
    /// Writes only if the key is absent, and says whether it did.
    fn create_record(&self, key: &str, bytes: &[u8]) -> Result<bool>;
    /// Replaces a record, whole, unless a later writer already has.
    fn advance_record(&self, key: &str, bytes: &[u8], _is_behind: &dyn Fn(&[u8]) -> bool) -> Result<()> {
        self.write_record(key, bytes, Durability::Whole)
    }
    fn delete_record(&self, key: &str) -> Result<()>;
    /// Lists the keys at any depth under `dir`, in order.
    fn list_beneath(&self, dir: &str) -> Result<Vec<String>>;
    /// Makes sure that power loss brings back nothing that was deleted.
    fn sync_deletions(&self) -> Result<()> {
        Ok(())
    }
    /// Makes objects, and records that were written lazily, survive power loss.
    fn sync_records(&self, _keys: &[String]) -> Result<()> {
        Ok(())
    }
    /// Removes records that were never finished. The caller holds the fence.
    fn sweep(&self) -> Result<Freed> {
        Ok(Freed::default())
    }

    /// Stores a file of this machine, which must not change afterwards. It is durable after `sync_records`.
    fn put_object(&self, file: ObjectFile, staged: &Path) -> Result<()>;
    /// Makes the next reads come from the source itself.
    fn forget_cached(&self) {}
}
