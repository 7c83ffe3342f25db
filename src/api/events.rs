//! The ordered log of what has happened in an FS.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Paged;
use crate::base::ids::{EventId, FsId};
use crate::records::Event;
use crate::{Error, Result};

/// A position in the events, given as a sequence number or as an event id.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Cursor {
    Seq(u64),
    Event(EventId),
}

impl std::str::FromStr for Cursor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let cursor = text.parse().map(Self::Seq).or_else(|_| text.to_owned().try_into().map(Self::Event));
        cursor.map_err(|_| Error::invalid(format!("`{text}` is neither a sequence number nor an event id")))
    }
}

/// One request lists at most this many events.
pub const EVENTS_PER_PAGE: u64 = 1000;

/// Lists the events after a cursor, and at most a thousand of them.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListEvents {
    pub fs: FsId,
    pub after: Cursor,
    pub limit: u64,
    /// If this is set, each event's file in the backing source is checked too.
    pub validate: bool,
}

impl Paged for ListEvents {
    type Item = Event;

    fn skip(&mut self, events: &[Event]) {
        if let Some(last) = events.last() {
            self.after = Cursor::Seq(last.seq);
        }
        self.limit = self.limit.min(EVENTS_PER_PAGE).saturating_sub(events.len() as u64);
    }
}
