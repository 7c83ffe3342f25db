//! Replaying events, with what a reader may not see taken out.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::access::Access;
use super::{Authority, Call, Caller, Context, OpenFs, history, mirror, proposals};
use crate::base::ids::{EventId, FsId};
use crate::control::{Tx, Wakeups};
use crate::policy::action::Action;
use crate::policy::region::Target;
use crate::records::{Event, EventKind};
use crate::{Error, Result};

pub const PAGE: u64 = 1000;

/// Fields that name no path, whatever the event.
const HARMLESS: [&str; 18] = [
    "actor_name",
    "principal_name",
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
    "proposal_id",
    "commit_id",
    "replaces",
    "passed",
    "onto",
];

#[derive(Clone, Debug, Serialize, Deserialize)]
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

impl Cursor {
    fn seq(&self, tx: &Tx<'_>, fs: &OpenFs) -> Result<u64> {
        match self {
            Self::Seq(seq) => Ok(*seq),
            Self::Event(id) => tx.seq_of(fs.id, id)?.ok_or_else(|| {
                Error::invalid(format!("{id} is not an event of {}", fs.name())).next("resume from a `seq` instead")
            }),
        }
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
        ProposalCreated | ProposalApproved | ProposalChecked | ProposalRejected | ProposalWithdrawn
        | ProposalMerged => proposals::sees_all_of(tx, fs, access, &tx.proposal(fs.id, &event.subject_id)?)?,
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
            let events = tx.events_after(fs.id, self.after.seq(tx, fs)?, self.limit.min(PAGE))?;
            if self.validate {
                events.iter().try_for_each(|event| mirror::validate_event(fs, event))?;
            }
            events.into_iter().map(|event| redact(tx, fs, access, event)).collect()
        })
    }
}

impl Context<'_> {
    pub fn seq_at(&self, fs: FsId, cursor: &Cursor) -> Result<u64> {
        self.reading(fs, |tx, fs, _| cursor.seq(tx, fs))
    }
}

impl Authority {
    /// Wake-ups carry no content: the events themselves are checked each time that they are read.
    pub fn subscribe(&self, fs: FsId) -> Result<Wakeups> {
        self.control.0.subscribe(fs)
    }

    /// For each watcher, a page of the events after its `seq`. They are read once for all who are equally far.
    pub fn news<'a>(
        &self,
        fs: FsId,
        watchers: impl ExactSizeIterator<Item = (&'a Caller, u64)>,
    ) -> Vec<Result<Vec<Event>>> {
        let count = watchers.len();
        let all = self.control.read(|tx| {
            let (fs, version, mut pages) = (self.open_fs(tx, fs)?, tx.policy_version(fs)?, HashMap::new());
            let for_one = |(caller, after)| {
                let access = Access::as_of(tx, &fs, caller, version)?;
                access.check(Action::Read, Target::Anywhere)?;
                let page: &mut Result<Vec<Event>> =
                    pages.entry(after).or_insert_with(|| tx.events_after(fs.id, after, PAGE));
                page.clone()?.into_iter().map(|event| redact(tx, &fs, &access, event)).collect()
            };
            Ok(watchers.map(for_one).collect())
        });
        all.unwrap_or_else(|error| vec![Err(error); count])
    }
}
