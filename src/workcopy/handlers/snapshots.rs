//! Taking a snapshot of a working copy, and standing one on a snapshot.

use super::{Effect, Handler};
use crate::Result;
use crate::api::working_copy::{SyncTo, Synced, TakeSnapshot};
use crate::api::{HoldSnapshot, ListSnapshots, NamedSnapshot, ReleaseSnapshot};
use crate::base::ids::CommitId;
use crate::base::text::check_name;
use crate::workcopy::WorkingCopy;
use crate::workcopy::node::Ino;

impl Handler for TakeSnapshot {
    const EFFECT: Effect = Effect::Reads;

    fn run(self, copy: &WorkingCopy) -> Result<NamedSnapshot> {
        check_name("snapshot", &self.name)?;
        let draft = copy.draft_of_work(&self.name, &[], "there is no uncommitted work to take a snapshot of")?;
        copy.upstream.client.take_snapshot(draft, self.name.clone())
    }
}

impl Handler for SyncTo {
    const EFFECT: Effect = Effect::Changes;

    fn run(self, copy: &WorkingCopy) -> Result<Synced> {
        copy.check_writable()?;
        copy.finish_submitted()?;
        copy.check_no_conflicts()?;
        let (fs, name) = (copy.record.fs_id, copy.record.hold_name(self.0));
        copy.upstream.client.call(HoldSnapshot { fs, name, snapshot: self.0 })?;
        *copy.held_snapshots.lock() = None;
        copy.advance_over_theirs(Some(self.0), Vec::new()).inspect(|_| copy.try_release_snapshots())
    }
}

impl WorkingCopy {
    /// A failure only keeps a snapshot for longer.
    pub(in crate::workcopy) fn try_release_snapshots(&self) {
        if let Err(error) = self.release_snapshots() {
            tracing::debug!("a snapshot stays held: {error}");
        }
    }

    /// Lets go of the snapshots that it has stood on, once neither its base nor any file refers to them.
    fn release_snapshots(&self) -> Result<()> {
        let (client, fs, mut held) = (&self.upstream.client, self.record.fs_id, self.held_snapshots.lock());
        let ids: &mut Vec<CommitId> = match &mut *held {
            Some(ids) => ids,
            unknown => {
                let own = client
                    .call(ListSnapshots(fs))?
                    .into_iter()
                    .filter(|it| it.name == self.record.hold_name(it.snapshot_id));
                unknown.insert(own.map(|it| it.snapshot_id).collect())
            }
        };
        for id in ids.clone() {
            if !self.table().refers_to(id) {
                // After power loss the journal must not stand on it again.
                self.table.sync(Ino::ROOT)?;
                client.call(ReleaseSnapshot { fs, name: self.record.hold_name(id) })?;
                ids.retain(|other| *other != id);
            }
        }
        Ok(())
    }
}
