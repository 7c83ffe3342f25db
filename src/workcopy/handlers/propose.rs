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
use crate::{Code, Error, Result};

impl Handler for Propose {
    const EFFECT: Effect = Effect::Reads;

    fn run(self, copy: &WorkingCopy) -> Result<Proposed> {
        check_summary(&self.summary)?;
        copy.check_writable()?;
        copy.finish_submitted()?;
        let (client, (frozen, outlines)) = (&copy.upstream.client, copy.freeze_for_sharing(&self.only, true)?);
        if outlines.is_empty() {
            return Err(Error::new(Code::EmptyCommit, "there is nothing to propose"));
        }
        let (base, staging) = (copy.table().base(), Staging::create(client.home.dir(), copy.record.fs_id)?);
        let changes = frozen.stage(outlines, &staging)?;
        drop(frozen);
        let paths = changes.iter().map(|staged| PathRecord::from(&staged.change)).collect();
        let draft = Draft { staging, base, summary: &self.summary, changes, rebase: false, adopt: false };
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
