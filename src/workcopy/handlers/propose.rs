//! Proposing a working copy's changes, and putting a proposal's into one.

use super::{Effect, Handler};
use crate::api::check_summary;
use crate::api::working_copy::{Propose, Proposed, TryProposal};
use crate::authority::replay::Replay;
use crate::client::Draft;
use crate::records::PathRecord;
use crate::staging::{Content, Origin, StagedChange, Staging};
use crate::store::Entry;
use crate::workcopy::WorkingCopy;
use crate::{Code, Error, RepoPath, Result};

impl WorkingCopy {
    /// Stages the work within `only` for a proposal or a snapshot. `if_empty` is what to say if there is none.
    pub(super) fn draft_of_work<'a>(&self, summary: &'a str, only: &[RepoPath], if_empty: &str) -> Result<Draft<'a>> {
        self.check_writable()?;
        self.finish_submitted()?;
        let (frozen, outlines) = self.freeze_for_sharing(only, true)?;
        if outlines.is_empty() {
            return Err(Error::new(Code::EmptyCommit, if_empty));
        }
        let (base, staging) =
            (self.table().base(), Staging::create(self.upstream.client.home.dir(), self.record.fs_id)?);
        let changes = frozen.stage(outlines, &staging)?;
        Ok(Draft { staging, base, summary, changes, rebase: false, adopt: false })
    }
}

impl Handler for Propose {
    const EFFECT: Effect = Effect::Reads;

    fn run(self, copy: &WorkingCopy) -> Result<Proposed> {
        check_summary(&self.summary)?;
        let draft = copy.draft_of_work(&self.summary, &self.only, "there is nothing to propose")?;
        let (client, paths) =
            (&copy.upstream.client, draft.changes.iter().map(|it| PathRecord::from(&it.change)).collect());
        Ok(Proposed { proposal: client.propose(draft, self.replaces)?, paths })
    }
}

impl Handler for TryProposal {
    const EFFECT: Effect = Effect::Changes;

    fn run(self, copy: &WorkingCopy) -> Result<()> {
        copy.check_writable()?;
        let (client, snapshot, onto) = (&copy.upstream.client, self.proposal.snapshot(), copy.table().base());
        let staging = Staging::create(client.home.dir(), copy.record.fs_id)?;
        let changes =
            Replay { authority: client, staging: &staging, from: self.its_base, to: Some(snapshot), onto }.run()?;
        let (merged, whole): (Vec<_>, Vec<_>) = changes.into_iter().partition(|it| it.staged_file().is_some());
        let version = |StagedChange { change, content }| match content {
            Some(Content::Copy(origin)) => (origin, change.new),
            _ => (Origin { commit: snapshot, path: change.path }, change.new),
        };
        copy.restore_versions(&whole.into_iter().map(version).collect::<Vec<_>>())?;
        for (StagedChange { change, .. }, bytes) in merged.iter().zip(staging.contents(&merged)?) {
            let executable = matches!(change.new, Some(Entry::File { executable: true, .. }));
            copy.table.put_file(&change.path, bytes, executable)?;
        }
        Ok(())
    }
}
