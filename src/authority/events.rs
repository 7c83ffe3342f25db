//! Replaying events, with what a reader may not see taken out.

use serde::{Deserialize, Serialize};

use super::access::Access;
use super::{Call, Context, OpenFs, history, mirror};
use crate::base::ids::{EventId, FsId};
use crate::control::{Tx, Wakeups};
use crate::records::{Event, EventKind};
use crate::{Error, Result};

pub const PAGE: u64 = 1000;

/// Fields that name no path, whatever the event.
const HARMLESS: [&str; 12] = [
    "actor_name",
    "principal_agent_id",
    "parent_commit_id",
    "base_commit_id",
    "installation_id",
    "name",
    "tag",
    "grantee",
    "role",
    "capabilities",
    "team",
    "change",
];

#[derive(Clone, Debug, Serialize, Deserialize)]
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

/// At most a [`PAGE`] at a time.
#[derive(Serialize, Deserialize)]
pub struct ListEvents {
    pub fs: FsId,
    pub after: Cursor,
    pub limit: u64,
    /// Also check each event's file in the backing source.
    pub validate: bool,
}

fn redact(tx: &Tx<'_>, fs: &OpenFs, access: &Access, mut event: Event) -> Result<Event> {
    use EventKind::*;
    let whole = match event.kind {
        _ if access.reads_everything => true,
        CommitAccepted | CommitMaterialized | CommitMaterializationFailed | FsError => {
            history::sees_all_of(tx, fs, access, &tx.commit(fs.id, event.subject_id.parse()?)?)?
        }
        _ => false,
    };
    if let Some(data) = event.data.as_object_mut().filter(|_| !whole) {
        data.retain(|key, _| HARMLESS.contains(&key.as_str()));
    }
    Ok(event)
}

impl Call for ListEvents {
    type Reply = Vec<Event>;

    fn run(self, cx: &Context<'_>) -> Result<Vec<Event>> {
        cx.reading(self.fs, |tx, fs, access| {
            let after = match &self.after {
                Cursor::Seq(seq) => *seq,
                Cursor::Event(id) => tx.seq_of(fs.id, id)?.ok_or_else(|| {
                    Error::invalid(format!("{id} is not an event of {}", fs.name())).next("resume from a `seq` instead")
                })?,
            };
            let events = tx.events_after(fs.id, after, self.limit.min(PAGE))?;
            if self.validate {
                events.iter().try_for_each(|event| mirror::validate_event(fs, event))?;
            }
            events.into_iter().map(|event| redact(tx, fs, access, event)).collect()
        })
    }
}

impl Context<'_> {
    /// Wake-ups carry no content: the events themselves come through [`ListEvents`], checked each time.
    pub fn subscribe(&self, fs: FsId) -> Result<Box<dyn Wakeups>> {
        self.reading(fs, |_, _, _| self.control().0.subscribe(fs))
    }
}
