//! Reading sealed records, and one consistent moment of a source that may be in use.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use nix::libc::{EISDIR, ELOOP, ENXIO};
use rayon::prelude::*;
use serde::de::DeserializeOwned;

use super::{Audit, ProblemKind};
use crate::policy::seal::is_sealed;
use crate::policy::signing::Domain;
use crate::records::{Charter, CharterRecord, Event, FsRecord, HeadRecord, key};
use crate::source::{Fence, Storage};
use crate::{Code, Error, Result};

const LISTINGS: usize = 3;

pub(super) struct RecordListing {
    pub head: Option<HeadRecord>,
    pub events: BTreeMap<u64, Event>,
    /// The commit, policy and grant records that there were.
    pub keys: BTreeSet<String>,
}

pub(super) fn read_charter(storage: &dyn Storage) -> Result<Charter> {
    let bytes = storage.read_record(key::CHARTER)?.unwrap_or_default();
    let is_genuine = |CharterRecord { charter, signature, .. }: &CharterRecord| {
        charter.owner_key.verifies(Domain::Charter, charter, signature)
            && is_sealed(&charter.seal_key, key::CHARTER, &bytes)
    };
    serde_json::from_slice(&bytes).ok().filter(is_genuine).map(|record| record.charter).ok_or_else(|| {
        Error::new(
            Code::VerificationFailed,
            format!("{} is missing or altered, so nothing can be verified", key::CHARTER),
        )
    })
}

impl Audit {
    /// Gives the record, or what is wrong with it.
    pub(super) fn fetch<T: DeserializeOwned>(&self, key: &str) -> Result<Result<T, &'static str>> {
        Ok(match self.source.storage.read_record(key) {
            Ok(None) => Err("is missing"),
            Ok(Some(bytes)) if is_sealed(&self.charter.seal_key, key, &bytes) => {
                serde_json::from_slice(&bytes).map_err(|_| "is of a version that this release does not know")
            }
            Err(error) if matches!(error.os_error(), Some(EISDIR | ELOOP | ENXIO)) => Err("is not a file"),
            Err(error) if error.code() != Code::LimitExceeded => return Err(error),
            _ => Err("has been altered, renamed or added: its seal does not verify"),
        })
    }

    pub(super) fn read<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        Ok(self.fetch(key)?.map_err(|fault| self.find(ProblemKind::Record, key, fault)).ok())
    }

    pub(super) fn list_records(&mut self, fence: Option<Box<dyn Fence>>) -> Result<RecordListing> {
        if self.read::<FsRecord>(key::FS)?.is_some_and(|record| record != self.charter.fs) {
            self.find(ProblemKind::Record, key::FS, "is not what the owner signed");
        }
        let mut listing = RecordListing { head: self.read(key::HEAD)?, events: BTreeMap::new(), keys: BTreeSet::new() };
        for dir in ["commits", "grants", "policy"] {
            listing.keys.extend(self.source.storage.list_records(dir)?);
        }
        let (mut listed, mut read) = (self.source.storage.list_records("events")?, BTreeSet::new());
        drop(fence);
        // Others go on meanwhile. A listing may pass over an event that is being written, and catch the next.
        for round in 1..=LISTINGS {
            let fetched = listed.par_iter().map(|key| self.fetch::<Event>(key)).collect::<Result<Vec<_>>>()?;
            let last = listing.events.keys().next_back().copied();
            for (key, event) in listed.into_iter().zip(fetched) {
                match event {
                    Ok(event) if last.is_some_and(|last| event.seq > last) && !listing.names_record_of(&event) => {
                        continue;
                    }
                    Ok(event) => _ = listing.events.insert(event.seq, event),
                    Err(fault) => self.find(ProblemKind::Record, &key, fault),
                }
                read.insert(key);
            }
            if listing.is_whole() || round == LISTINGS {
                break;
            }
            std::thread::sleep(Duration::from_millis(200));
            listed =
                self.source.storage.list_records("events")?.into_iter().filter(|key| !read.contains(key)).collect();
        }
        Ok(listing)
    }
}

impl RecordListing {
    fn names_record_of(&self, event: &Event) -> bool {
        event.data["generation"].as_u64().is_some_and(|generation| self.keys.contains(&key::policy(generation)))
    }

    fn is_whole(&self) -> bool {
        let announced = self.events.values().filter(|event| self.names_record_of(event)).count();
        self.events.keys().next_back() == Some(&(self.events.len() as u64))
            && announced == self.keys.iter().filter(|key| key.starts_with("policy/")).count()
    }
}
