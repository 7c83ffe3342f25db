//! The one writer that an FS's backing source has at a time.
//!
//! A directory's fence holds for as long as its holder lives. A bucket's is a lease, which a paused writer loses without
//! knowing, so there each attempt is recorded, and ends by making its paths what the head has by then.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use crate::authority::access::Access;
use crate::authority::{Context, OpenFs, mirror};
use crate::base::failpoint::failpoint;
use crate::base::ids::{CommitId, LockToken};
use crate::base::time::Millis;
use crate::base::{disk, time};
use crate::control::Mode;
use crate::records::{Commit, EventKind, Materialization, key};
use crate::source::{Displaced, Durability, Fence, Writing};
use crate::staging::{self, StagedFirst};
use crate::store::diff::NodeChange;
use crate::{Code, Error, Result};

/// Long enough to queue behind an import, and short enough to notice a writer that was suspended.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long after it is first made good an abandoned attempt goes on being checked, for requests still on their way.
const ATTEMPT_WATCH: Millis = 60_000;

/// Holds the fence. Whatever is read through it was read after the fence was taken.
pub(in crate::authority) struct Writer<'a> {
    cx: &'a Context<'a>,
    fs: &'a OpenFs,
    pub fence: Box<dyn Fence>,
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
        Ok(Self { cx, fs, fence: cx.fence(fs, PATIENCE)?.ok_or_else(busy)? })
    }

    /// For the transaction that starts to rely on objects. A collection may have freed them if the fence was lost.
    pub fn check_still_held(&self) -> Result<()> {
        let lost = || Error::new(Code::MetadataWriteConflict, "this writer was paused for too long, and lost its turn");
        self.fence.is_held().then_some(()).ok_or_else(lost)
    }

    fn head(&self) -> Result<Option<Commit>> {
        self.cx.control().read(|tx| tx.head(self.fs.id))
    }

    pub fn changes_of(&self, commit: CommitId) -> Result<Vec<NodeChange>> {
        self.cx.control().read(|tx| mirror::changes_of(tx, self.fs, &tx.commit(self.fs.id, commit)?))
    }

    /// The head, once the plain files show it. Finishes what a writer that died left undone.
    pub fn settled_head(&self, access: &Access) -> Result<Option<Commit>> {
        mirror::validate(self.cx, self.fs)?;
        let Some(mut head) = self.head()? else { return Ok(None) };
        let (id, control) = (head.commit_id, self.cx.control());
        match head.materialization_state {
            Materialization::Pending => _ = self.materialize(&mut head, &self.changes_of(id)?)?,
            Materialization::Materialized
                if control.read(|tx| tx.record_stamp(id))? != self.fs.source.record_stamp(&key::commit(id))? =>
            {
                self.publish(&head, &self.changes_of(id)?)?
            }
            _ => {}
        }
        check_not_failed(self.fs, access, &head)?;
        // An attempt at the head itself can only write what belongs there.
        for abandoned in control.read(|tx| tx.open_attempts(self.fs.id))?.into_iter().filter(|commit| *commit != id) {
            self.converge(&self.changes_of(abandoned)?, None)?;
            control.run(Mode::Hint, |tx| tx.attempts_recovered(abandoned, time::now(), time::now() - ATTEMPT_WATCH))?;
        }
        Ok(Some(head))
    }

    /// Writes the head's files and records how that went, in `commit` too. An `Err` means it could not be recorded.
    pub fn materialize(&self, commit: &mut Commit, changes: &[NodeChange]) -> Result<Vec<Displaced>> {
        let (fs, id) = (self.fs, commit.commit_id);
        let written = mirror::advance_head(fs, commit).and_then(|()| {
            failpoint("materialize.head_advanced");
            if commit.adopted { Ok(Vec::new()) } else { self.write(commit, changes) }
        });
        failpoint("materialize.written");
        self.record(commit, &written)?;
        if let Err(error) = self.publish(commit, changes) {
            tracing::warn!("the record of {id} lags behind: {error}");
        }
        if commit.materialization_state == Materialization::Materialized
            && let Err(error) = disk::remove_tree(&staging::dir_of(self.cx.home, fs.id, id))
        {
            tracing::warn!("leaving a staging directory behind: {error}");
        }
        Ok(written.unwrap_or_default())
    }

    fn write(&self, commit: &Commit, changes: &[NodeChange]) -> Result<Vec<Displaced>> {
        let (fs, dir) = (self.fs, staging::dir_of(self.cx.home, self.fs.id, commit.commit_id));
        let store = fs.store.through(|otherwise| Arc::new(StagedFirst { dir, pack: commit.pack(), otherwise }));
        let writing = Writing {
            store: &store,
            progress: self.cx.progress,
            is_current: &|| self.fence.is_held(),
            was_checked: true,
        };
        if fs.source.keeps_paused_writers_out() {
            return fs.source.materialize(changes, &writing);
        }
        let attempt = LockToken::random();
        self.cx.control().run(Mode::Hint, |tx| tx.open_attempt(attempt, fs.id, commit.commit_id))?;
        let mut displaced = match fs.source.materialize(changes, &writing) {
            Ok(displaced) => [displaced, self.converge(changes, Some(commit.commit_id))?].concat(),
            Err(error) if error.code() == Code::MetadataWriteConflict || !self.fence.is_held() => {
                self.converge(changes, None)?
            }
            Err(error) => return Err(error),
        };
        displaced.dedup_by(|a, b| a.kept_at == b.kept_at);
        self.cx.control().run(Mode::Hint, |tx| tx.close_attempt(attempt)).map(|()| displaced)
    }

    /// Makes the paths of `changes` what the head has, again and again until the head stands still. They show `shown`.
    fn converge(&self, changes: &[NodeChange], mut shown: Option<CommitId>) -> Result<Vec<Displaced>> {
        let (fs, mut displaced) = (self.fs, Vec::new());
        while let Some(head) = self.head()?.filter(|head| Some(head.commit_id) != shown) {
            let aim = |it: &NodeChange| {
                let leaf = [&it.new, &it.old].into_iter().flatten().find(|node| !node.entry().is_dir()).cloned();
                leaf.map(|old| {
                    Ok(NodeChange {
                        path: it.path.clone(),
                        old: Some(old),
                        new: fs.store.find(head.root_tree, &it.path)?,
                    })
                })
            };
            let is_current = || self.head().is_ok_and(|now| now.is_some_and(|now| now.commit_id == head.commit_id));
            let writing =
                Writing { store: &fs.store, progress: self.cx.progress, is_current: &is_current, was_checked: true };
            match fs.source.materialize(&changes.iter().filter_map(aim).collect::<Result<Vec<_>>>()?, &writing) {
                Ok(more) => displaced.extend(more),
                Err(error) if is_current() => return Err(error),
                Err(_) => {}
            }
            shown = Some(head.commit_id);
        }
        Ok(displaced)
    }

    /// If another writer has finished the commit meanwhile, its word stands.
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
        *commit = self.cx.control().run(Mode::Announce(fs), |tx| {
            if tx.settle_commit(commit)? {
                kinds.iter().try_for_each(|kind| tx.append_event(fs, *kind, actor, id, data.clone()))?;
            }
            tx.commit(fs, id)
        })?;
        failpoint("materialize.recorded");
        mirror::catch_up(self.cx, self.fs);
        Ok(())
    }

    /// Brings the commit's record file up to date.
    pub fn publish(&self, commit: &Commit, changes: &[NodeChange]) -> Result<()> {
        mirror::write_commit(self.cx, self.fs, commit, changes, Durability::Whole)?;
        let stamp = self.fs.source.record_stamp(&key::commit(commit.commit_id))?;
        failpoint("materialize.published");
        self.cx.control().run(Mode::Hint, |tx| tx.set_record_stamp(commit.commit_id, stamp))
    }
}
