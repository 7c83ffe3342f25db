//! The one writer that an FS's backing source has at a time.

use std::time::Duration;

use serde_json::json;

use crate::authority::access::Access;
use crate::authority::{Context, OpenFs, mirror};
use crate::base::{disk, time};
use crate::control::Mode;
use crate::records::{Commit, EventKind, Materialization};
use crate::source::{Displaced, Durability, Fence};
use crate::store::diff::NodeChange;
use crate::{Code, Error, Result, staging};

/// Long enough to queue behind an import, and short enough to notice a writer that was suspended.
const PATIENCE: Duration = Duration::from_secs(30);

/// Holds the fence. Whatever is read through it was read after the fence was taken.
pub(in crate::authority) struct Writer<'a> {
    cx: &'a Context<'a>,
    fs: &'a OpenFs,
    _fence: Fence,
}

/// The cause may name a path, so only those who may read everything are told it.
pub(in crate::authority) fn check_not_failed(fs: &OpenFs, access: &Access, head: &Commit) -> Result<()> {
    if head.materialization_state != Materialization::FailedToMaterialize {
        return Ok(());
    }
    let cause = head.error.as_ref().filter(|_| access.reads_everything).map(|cause| format!(": {cause}"));
    let message = format!(
        "{} was accepted, but its files could not be written{}",
        head.commit_id.short(),
        cause.unwrap_or_default()
    );
    Err(Error::new(Code::MaterializationFailed, message)
        .with("fs_id", fs.id)
        .with("commit_id", head.commit_id)
        .next(format!("fix the cause, then run `section commit repair {}`", fs.name())))
}

impl<'a> Writer<'a> {
    pub fn acquire(cx: &'a Context<'a>, fs: &'a OpenFs) -> Result<Self> {
        let busy = || {
            Error::new(Code::MetadataWriteConflict, format!("another writer has held {} for {PATIENCE:?}", fs.name()))
        };
        Ok(Self { cx, fs, _fence: fs.source.fence(PATIENCE)?.ok_or_else(busy)? })
    }

    /// The head, once the plain files show it. Finishes a commit whose writer died.
    pub fn settled_head(&self, access: &Access) -> Result<Option<Commit>> {
        mirror::validate(self.cx, self.fs)?;
        let Some(mut head) = self.cx.control().read(|tx| tx.head(self.fs.id))? else { return Ok(None) };
        if head.materialization_state == Materialization::Pending {
            let changes = self.cx.control().read(|tx| mirror::changes_of(tx, self.fs, &head))?;
            self.materialize(&mut head, &changes)?;
        } else if head.materialization_state == Materialization::Materialized
            && self.cx.control().read(|tx| tx.record_stamp(head.commit_id))?.is_none()
        {
            self.publish(&head, &self.cx.control().read(|tx| mirror::changes_of(tx, self.fs, &head))?)?;
        }
        check_not_failed(self.fs, access, &head).map(|()| Some(head))
    }

    /// Writes the head's files and records how that went, in `commit` too. An `Err` means it could not be recorded.
    pub fn materialize(&self, commit: &mut Commit, changes: &[NodeChange]) -> Result<Vec<Displaced>> {
        let (fs, id) = (self.fs, commit.commit_id);
        let written = mirror::write_head(fs, Some(id), Durability::Whole).and_then(|()| match commit.adopted {
            true => Ok(Vec::new()),
            false => fs.source.materialize(&fs.store, changes, self.cx.progress),
        });
        self.record(commit, &written)?;
        if let Err(error) = self.publish(commit, changes) {
            tracing::warn!("the record of {id} lags behind: {error}");
        }
        if written.is_ok()
            && let Err(error) = disk::remove_tree(&staging::dir_of(self.cx.home, fs.id, id))
        {
            tracing::warn!("leaving a staging directory behind: {error}");
        }
        Ok(written.unwrap_or_default())
    }

    pub fn record(&self, commit: &mut Commit, outcome: &Result<Vec<Displaced>>) -> Result<()> {
        let (fs, id, actor) = (self.fs.id, commit.commit_id, self.cx.caller.agent);
        commit.error = outcome.as_ref().err().map(Error::to_string);
        commit.materialized_at_ms = outcome.is_ok().then(time::now);
        let (state, kinds, data): (_, &[EventKind], _) = match outcome {
            Ok(displaced) => {
                (Materialization::Materialized, &[EventKind::CommitMaterialized], json!({ "displaced": displaced }))
            }
            Err(error) => (
                Materialization::FailedToMaterialize,
                &[EventKind::CommitMaterializationFailed, EventKind::FsError],
                json!({ "error": commit.error, "code": error.code() }),
            ),
        };
        commit.materialization_state = state;
        self.cx.control().run(Mode::Announce(fs), |tx| match tx.settle_commit(commit)? {
            true => kinds.iter().try_for_each(|kind| tx.append_event(fs, *kind, actor, id, data.clone())),
            false => Ok(()),
        })?;
        mirror::catch_up(self.cx, self.fs);
        Ok(())
    }

    /// Brings the commit's record file up to date.
    pub fn publish(&self, commit: &Commit, changes: &[NodeChange]) -> Result<()> {
        mirror::write_commit(self.fs, commit, changes, Durability::Whole)?;
        let stamp = self.fs.source.record_stamp(&mirror::commit_key(commit.commit_id))?;
        self.cx.control().run(Mode::Hint, |tx| tx.set_record_stamp(commit.commit_id, stamp))
    }
}
