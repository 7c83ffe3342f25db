//! A new commit that undoes an earlier one, merged with whatever came since.

use super::{Client, Draft};
use crate::api::{CommitView, GetReadScope, Landed};
use crate::authority::replay::Replay;
use crate::source::NO_PROGRESS;
use crate::staging::Staging;
use crate::{Code, Error, Result};

impl Client {
    /// Changes nothing unless every path can be undone.
    pub fn revert(&self, target: &CommitView, summary: Option<&str>) -> Result<Landed> {
        let (fs, name) = (target.fs_id, target.commit_id.short());
        let Some(old_summary) = &target.summary else {
            return Err(Error::new(Code::GrantDenied, format!("{name} touches paths outside your scope"))
                .with("rule", "outside-scope"));
        };
        let (head, staging) = (self.call(GetReadScope(fs))?.head, Staging::create(self.home.dir(), fs)?);
        let by_hand = format!("run `section restore PATH --from {name}~1` in a working copy");
        let with_way_on = |error: Error| match error.code() {
            Code::MergeConflict => error.next(format!("edit them by hand, or {by_hand}, and commit")),
            Code::ReviewRequired => error.next(format!("{by_hand}, and propose that")),
            _ => error,
        };
        let undo = Replay {
            authority: self,
            staging: &staging,
            from: Some(target.commit_id),
            to: target.parent_commit_id,
            onto: head,
        };
        let changes = undo.run().map_err(with_way_on)?;
        if changes.is_empty() {
            return Err(Error::new(Code::EmptyCommit, format!("{name} is undone already")).next("nothing needs doing"));
        }
        let default = format!("Revert {name}: {}", old_summary.lines().next().unwrap_or_default());
        let draft =
            Draft { staging, base: head, summary: summary.unwrap_or(&default), changes, rebase: true, adopt: false };
        self.submit(draft, NO_PROGRESS).map_err(with_way_on)
    }
}
