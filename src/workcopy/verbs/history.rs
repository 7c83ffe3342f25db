//! What differs from the base, and the history itself for callers that have no login.

use serde::{Deserialize, Serialize};

use super::Verb;
use crate::api::{self, CommitView, Cursor, GetFsState, ListEvents};
use crate::base::ids::CommitId;
use crate::base::text::printable;
use crate::records::Event;
use crate::store::Change;
use crate::workcopy::WorkingCopy;
use crate::workcopy::table::Tolerance;
use crate::{RepoPath, Result};

/// The base, and the changes from it. Files with local bytes may have a hash that matches nothing.
#[derive(Serialize, Deserialize)]
pub struct ListChanges;

impl Verb for ListChanges {
    type Reply = (Option<CommitId>, Vec<Change>);

    fn run(self, copy: &WorkingCopy) -> Result<Self::Reply> {
        copy.try_finish_submitted()?;
        let mut held = copy.hold_work(Tolerance::Strict)?;
        // What lies beneath this is not in the table, so the list would silently lack it.
        if let Some(path) = held.on_disk.too_deep.first() {
            let next = "move it further up; `section fs export DEST` copies it out as it is";
            RepoPath::lossy(path).check_size().map_err(|error| error.with("path", printable(path)).next(next))?;
        }
        held.drop_unchanged()?;
        held.withhold()?;
        let changes =
            held.work.iter().filter_map(|work| Some(work.outline(RepoPath::from_bytes(&work.path).ok()?))).collect();
        let base = copy.table().base();
        Ok((base, changes))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Log {
    pub path: RepoPath,
    pub agent: Option<String>,
    pub limit: u64,
}

impl Verb for Log {
    type Reply = Vec<CommitView>;

    fn run(self, copy: &WorkingCopy) -> Result<Vec<CommitView>> {
        let Self { path, agent, limit } = self;
        copy.upstream.client.call(api::Log { fs: copy.record.fs_id, from: copy.record.at, path, agent, limit })
    }
}

/// With no cursor, the latest.
#[derive(Serialize, Deserialize)]
pub struct Events {
    pub after: Option<Cursor>,
    pub limit: u64,
}

impl Verb for Events {
    type Reply = Vec<Event>;

    fn run(self, copy: &WorkingCopy) -> Result<Vec<Event>> {
        let (client, fs) = (&copy.upstream.client, copy.record.fs_id);
        let latest = || client.call(GetFsState(fs)).map(|it| Cursor::Seq(it.last_seq.saturating_sub(self.limit)));
        client.call(ListEvents { fs, after: self.after.map_or_else(latest, Ok)?, limit: self.limit, validate: false })
    }
}
