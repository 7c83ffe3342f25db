//! Snapshots: trees that are not on the line of history. A proposal is one, and so is any that an agent takes and names.

use super::commit::{Checked, FencedWriter, repositories};
use super::{Context, Handler, OpenFs, objects};
use crate::api::{HoldSnapshot, ListSnapshots, NamedSnapshot, ReleaseSnapshot, Submit, TakeSnapshot};
use crate::base::ids::CommitId;
use crate::base::text::check_name;
use crate::base::{limits, time};
use crate::control::commits::unknown_commit;
use crate::control::snapshots::{Holder, Snapshot};
use crate::control::{Mode, Tx};
use crate::policy::action::Action;
use crate::policy::signing::Domain;
use crate::store::diff::{Everything, NodeChange};
use crate::store::edit;
use crate::{Error, RepoPath, Result};

impl OpenFs {
    /// Gives the commit that a snapshot descends from. A commit stands for itself.
    pub(super) fn commit_under(&self, tx: &Tx<'_>, id: Option<CommitId>) -> Result<Option<CommitId>> {
        let snapshot = id.map(|id| tx.find_snapshot(self.id, id)).transpose()?.flatten();
        Ok(snapshot.map_or(id, |snapshot| snapshot.base_commit_id))
    }
}

impl Submit {
    /// Stores the tree that the base has with these changes, and gives it with its difference from the base.
    pub(super) fn store_snapshot(
        &self,
        cx: &Context<'_>,
        writer: &FencedWriter<'_>,
        Checked { fs, edits, .. }: &Checked,
    ) -> Result<(Snapshot, Vec<NodeChange>)> {
        self.check_sources(cx, fs, writer)?;
        let (base, base_commit_id) =
            cx.control().read(|tx| Ok((fs.root(tx, self.base)?, fs.commit_under(tx, self.base)?)))?;
        let edited = edit::apply(&fs.store, base, edits)?;
        self.store_objects(cx, fs, &edited)?;
        let changes = fs.store.diff(&Everything, base, edited.root, &RepoPath::root())?;
        repositories::check(fs, base, edited.root, &changes)?;
        objects::save(fs, &[])?;
        Ok((Snapshot { base_commit_id, root_tree: edited.root, created_at_ms: time::now() }, changes))
    }
}

impl Context<'_> {
    fn holder(&self) -> Holder {
        Holder::Installation(self.caller.installation)
    }

    fn hold(&self, tx: &Tx<'_>, fs: &OpenFs, name: &str, id: CommitId) -> Result<()> {
        tx.hold_snapshot(fs.id, self.holder(), name, id)?;
        limits::check("snapshots of one login", tx.snapshots_held_by(fs.id, self.holder())?.len(), limits::SNAPSHOTS)
    }
}

impl Handler for TakeSnapshot {
    fn run(self, cx: &Context<'_>) -> Result<NamedSnapshot> {
        let Self { submit, name } = self;
        check_name("snapshot", &name)?;
        let (checked, id) = (submit.check(cx, Action::Propose, Domain::Snapshot)?, submit.commit);
        let fs = &checked.fs;
        let writer = FencedWriter::acquire(cx, fs)?;
        let describe = |snapshot: Snapshot| NamedSnapshot::new(name.clone(), id, &snapshot);
        let (held, known, is_taken) = cx.control().read(|tx| {
            Ok((tx.snapshots_held_by(fs.id, cx.holder())?, tx.find_snapshot(fs.id, id)?, fs.knows_id(tx, id)?))
        })?;
        match (held.into_iter().find(|(other, _)| *other == name), known) {
            // A request that is sent again finds its own snapshot.
            (Some((_, held)), Some(own)) if held == id => return Ok(describe(own)),
            (Some(_), _) => {
                let taken = Error::new(crate::Code::NameTaken, format!("`{name}` is already the name of a snapshot"));
                return Err(taken.next("choose another name, or drop that snapshot first"));
            }
            _ if is_taken => return Err(Error::invalid("that snapshot id is taken")),
            _ => {}
        }

        let (snapshot, _) = submit.store_snapshot(cx, &writer, &checked)?;
        cx.control().run(Mode::Announce(fs.id), |tx| {
            let (_, access, permits) = submit.authorize(cx, tx, Action::Propose)?;
            writer.check_still_held()?;
            access.audit_writes(tx, Action::Propose, &submit.changes, &permits, Some(id))?;
            tx.insert_snapshot(fs.id, id, &snapshot)?;
            cx.hold(tx, fs, &name, id)
        })?;
        Ok(describe(snapshot))
    }
}

impl NamedSnapshot {
    fn new(name: String, snapshot_id: CommitId, snapshot: &Snapshot) -> Self {
        Self { name, snapshot_id, base_commit_id: snapshot.base_commit_id, created_at_ms: snapshot.created_at_ms }
    }
}

impl Handler for HoldSnapshot {
    fn run(self, cx: &Context<'_>) -> Result<bool> {
        check_name("snapshot", &self.name)?;
        cx.control().run(Mode::Announce(self.fs), |tx| {
            let (fs, _) = cx.admit(tx, self.fs, Action::Read)?;
            fs.check_exists(tx, self.snapshot)?;
            let is_snapshot = tx.find_snapshot(fs.id, self.snapshot)?.is_some();
            if is_snapshot {
                cx.hold(tx, &fs, &self.name, self.snapshot)?;
            }
            Ok(is_snapshot)
        })
    }
}

impl Handler for ReleaseSnapshot {
    /// Letting go needs no right, so that an agent which has lost its grant leaves nothing held.
    fn run(self, cx: &Context<'_>) -> Result<bool> {
        cx.control().run(Mode::Write, |tx| tx.release_snapshot(self.fs, cx.holder(), &self.name))
    }
}

impl Handler for ListSnapshots {
    fn run(self, cx: &Context<'_>) -> Result<Vec<NamedSnapshot>> {
        cx.reading(self.0, |tx, fs, _| {
            let describe = |(name, id)| {
                Ok(NamedSnapshot::new(name, id, &tx.find_snapshot(fs.id, id)?.ok_or_else(|| unknown_commit(id))?))
            };
            tx.snapshots_held_by(fs.id, cx.holder())?.into_iter().map(describe).collect()
        })
    }
}
