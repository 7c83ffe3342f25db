//! The lock record that keeps writers out of each other's way. Safety does not rest on it, but on the acceptance
//! transaction: clocks can order two records wrongly, and expiry does not stop a paused holder.

use std::time::{Duration, Instant};

use crate::authority::{OpenFs, mirror};
use crate::base::error::Context;
use crate::base::ids::{AgentId, LockToken};
use crate::base::time::{self, Millis};
use crate::records::{LockRecord, SchemaVersion};
use crate::{Code, Error, Result};

const DIR: &str = "locks/head";
/// This file is never written here, but it is honoured until it expires.
const SINGLE_FILE_LOCK: &str = "locks/head.json";
const LIFE: Millis = 30_000;
const TIMEOUT: Duration = Duration::from_millis(1500);

pub(super) struct HeadLock<'a> {
    fs: &'a OpenFs,
    key: String,
}

impl<'a> HeadLock<'a> {
    /// The caller holds the source's fence.
    pub(super) fn take(fs: &'a OpenFs, owner_agent_id: AgentId) -> Result<Self> {
        let (now, lock_token, began) = (time::now(), LockToken::random(), Instant::now());
        let (created_at_ms, expires_at_ms) = (now, now + LIFE);
        let own = LockRecord {
            schema_version: SchemaVersion,
            fs_id: fs.id,
            lock_token,
            owner_agent_id,
            created_at_ms,
            expires_at_ms,
            fenced: true,
        };
        let key = format!("{DIR}/{lock_token}.json");
        if !fs.source.storage.create_record(&key, &serde_json::to_vec_pretty(&own).doing("encoding a record")?)? {
            return Err(Error::new(Code::MetadataWriteConflict, format!("{key} exists already")));
        }
        let lock = Self { fs, key };
        while let Some(holder) = lock.ahead_of(&own)? {
            if began.elapsed() > TIMEOUT {
                return Err(Error::new(
                    Code::MetadataWriteConflict,
                    format!("{} holds the head lock of {}", holder.owner_agent_id, fs.name()),
                )
                .with("lock_token", holder.lock_token)
                .with("expires_at_ms", holder.expires_at_ms));
            }
            std::thread::sleep(TIMEOUT / 50);
        }
        Ok(lock)
    }

    fn ahead_of(&self, own: &LockRecord) -> Result<Option<LockRecord>> {
        let storage = &self.fs.source.storage;
        let others = storage.list_records(DIR)?.into_iter().filter(|key| *key != self.key && key.ends_with(".json"));
        for key in others.chain([SINGLE_FILE_LOCK.to_owned()]) {
            // An empty record is what power loss leaves of one, and its writer is gone with the power.
            let Some(bytes) = storage.read_record(&key)?.filter(|bytes| !bytes.is_empty()) else { continue };
            let other: LockRecord =
                mirror::parse(self.fs, &key, &bytes).map_err(|error| error.next("remove that file"))?;
            let is_earlier = (other.created_at_ms, other.lock_token) < (own.created_at_ms, own.lock_token);
            if other.fs_id != own.fs_id {
                return Err(Error::malformed(format!("{key} belongs to another FS")).next("remove that file"));
            } else if other.fenced {
                storage.delete_record(&key)?;
            } else if other.expires_at_ms > time::now() && (is_earlier || key == SINGLE_FILE_LOCK) {
                return Ok(Some(other));
            }
        }
        Ok(None)
    }
}

impl Drop for HeadLock<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.fs.source.storage.delete_record(&self.key) {
            tracing::warn!("the next writer will clear the head lock: {error}");
        }
    }
}
