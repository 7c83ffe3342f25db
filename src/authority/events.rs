//! Replaying events, with what a reader may not see taken out.

use std::sync::Arc;

use super::access::Access;
use super::pages::{Page, PagedHandler, ROWS_AT_ONCE};
use super::{Authority, Caller, Context, OpenFs, history, mirror, proposals};
use crate::api::{Cursor, EVENTS_PER_PAGE, ListEvents};
use crate::base::ids::FsId;
use crate::control::{Tx, Wakeups};
use crate::records::{Event, EventKind};
use crate::{Error, Result};

/// These fields name no path, whatever the event.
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
    if !whole && let Some(data) = event.data.as_object_mut() {
        data.retain(|key, _| HARMLESS.contains(&key.as_str()));
    }
    Ok(event)
}

impl PagedHandler for ListEvents {
    fn fill(&self, cx: &Context<'_>, page: &mut Page<Event>) -> Result<()> {
        cx.reading(self.fs, |tx, fs, access| {
            let mut after = self.after.seq(tx, fs)?;
            loop {
                let events =
                    tx.events_after(fs.id, after, ROWS_AT_ONCE.min(self.limit.min(EVENTS_PER_PAGE) - page.len()))?;
                let is_last = (events.len() as u64) < ROWS_AT_ONCE;
                for event in events {
                    if self.validate {
                        mirror::validate_event(fs, &event)?;
                    }
                    after = event.seq;
                    if !page.push(redact(tx, fs, access, event)?) {
                        return Ok(());
                    }
                }
                if is_last {
                    return Ok(());
                }
            }
        })
    }
}

/// An FS's latest events, with nothing taken out.
pub(crate) struct News {
    pub policy_version: u64,
    pub last_seq: u64,
    pub events: Vec<Event>,
}

impl Context<'_> {
    pub(crate) fn seq_at(&self, fs: FsId, cursor: &Cursor) -> Result<u64> {
        self.reading(fs, |tx, fs, _| cursor.seq(tx, fs))
    }
}

impl Authority {
    /// Wake-ups carry no content: the events themselves are checked each time that they are read.
    pub(crate) fn subscribe(&self, fs: FsId) -> Result<Wakeups> {
        self.control.0.subscribe(fs)
    }

    /// Gives the events after `seq`, or the last `count` of them.
    pub(crate) fn news(&self, fs: FsId, seq: u64, count: u64) -> Result<News> {
        self.control.read(|tx| {
            let last_seq = tx.fs(fs)?.last_seq;
            let events = tx.events_after(fs, seq.max(last_seq.saturating_sub(count)), count)?;
            Ok(News { policy_version: tx.policy_version(fs)?, last_seq, events })
        })
    }

    /// Gives a reader's rights, if they have been worked out for that version of the policy and still hold. This never
    /// waits.
    pub(crate) fn known_access(&self, fs: FsId, caller: &Caller, policy_version: u64) -> Option<Arc<Access>> {
        Access::cached(&self.open.get(&fs)?.1, caller, policy_version).filter(|access| access.reads_something)
    }
}
