//! What differs from the base, and the history itself for callers that have no login.

use super::Handler;
use crate::api::working_copy::{Events, ListChanges, LocalChanges, Log};
use crate::api::{self, CommitView, Cursor, GetFsState, ListEvents};
use crate::base::text::printable;
use crate::records::Event;
use crate::workcopy::WorkingCopy;
use crate::workcopy::table::{Consistency, Tolerance};
use crate::{RepoPath, Result};

impl Handler for ListChanges {
    fn run(self, copy: &WorkingCopy) -> Result<Self::Reply> {
        copy.try_finish_submitted()?;
        let mut frozen = copy.freeze_work(Tolerance::Strict, Consistency::PerFile)?;
        // What lies beneath this is not in the table, so the list would silently lack it.
        if let Some(path) = frozen.on_disk.too_deep.first() {
            let next = "move it further up; `section fs export DEST` copies it out as it is";
            RepoPath::lossy(path).check_size().map_err(|error| error.with("path", printable(path)).next(next))?;
        }
        frozen.drop_unchanged()?;
        frozen.withhold()?;
        let changes =
            frozen.work.iter().filter_map(|work| Some(work.outline(RepoPath::from_bytes(&work.path).ok()?))).collect();
        let base = copy.table().base();
        Ok(LocalChanges { base, changes })
    }
}

impl Handler for Log {
    fn run(self, copy: &WorkingCopy) -> Result<Vec<CommitView>> {
        let Self { path, agent, limit } = self;
        copy.upstream.client.call(api::Log { fs: copy.record.fs_id, from: copy.record.at, path, agent, limit })
    }
}

impl Handler for Events {
    fn run(self, copy: &WorkingCopy) -> Result<Vec<Event>> {
        let (client, fs) = (&copy.upstream.client, copy.record.fs_id);
        let latest = || client.call(GetFsState(fs)).map(|it| Cursor::Seq(it.last_seq.saturating_sub(self.limit)));
        client.call(ListEvents { fs, after: self.after.map_or_else(latest, Ok)?, limit: self.limit, validate: false })
    }
}
