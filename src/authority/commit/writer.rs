//! The one writer that an FS's backing source has at a time.
//!
//! A directory's fence holds for as long as its holder lives. A bucket's is a lease, which a paused writer loses
//! without knowing, so there each attempt is recorded, and ends by making its paths what the head has by then.

use std::borrow::Cow;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::json;

use super::queue::Turn;
use crate::authority::access::Access;
use crate::authority::{Context, OpenFs, mirror};
use crate::base::failpoint::failpoint;
use crate::base::ids::{CommitId, LockToken};
use crate::base::time::Millis;
use crate::base::{disk, time};
use crate::control::Mode;
use crate::policy::region::Target;
use crate::records::{Commit, EventKind, Materialization, key};
use crate::source::{Durability, Fence, OutsideEdits, Purpose, Writing};
use crate::staging;
use crate::store::diff::NodeChange;
use crate::{Code, Error, Result};

/// This is long enough to queue behind an import, and short enough to notice a writer that was suspended.
const TIMEOUT: Duration = Duration::from_secs(30);
/// A suspended writer loses a lease by itself. So whoever holds one is at work, perhaps over a slow link.
const LEASE_TIMEOUT: Duration = Duration::from_secs(600);
/// An abandoned attempt is checked for this long after it is first made good, since requests may still be on their way.
const ATTEMPT_WATCH: Millis = 60_000;

/// Holds the fence. Whatever is read through it was read after the fence was taken.
pub(in crate::authority) struct FencedWriter<'a> {
    cx: &'a Context<'a>,
    fs: &'a OpenFs,
    pub fence: Box<dyn Fence>,
    /// This comes after the fence, so that it is dropped after it.
    _turn: Turn<'a>,
    /// These are the outside edits that this writer has met, also while it finished another's commit.
    outside: Mutex<OutsideEdits>,
}

/// Says whether the next writer would finish this commit by itself.
pub(in crate::authority) fn awaits_writer(commit: &Commit) -> bool {
    commit.materialization_state == Materialization::Pending || commit.will_retry
}

/// Says whether the commit's record file is known to be up to date.
pub(in crate::authority) fn is_published(cx: &Context<'_>, fs: &OpenFs, commit: CommitId) -> Result<bool> {
    let known = cx.control().read(|tx| tx.record_stamp(commit))?;
    Ok(known.is_some() && known == fs.source.storage.record_stamp(&key::commit(commit))?)
}

/// The cause may name a path, so only those who may read everything are told it.
pub(in crate::authority) fn check_not_failed(fs: &OpenFs, access: &Access, head: &Commit) -> Result<()> {
    if head.materialization_state != Materialization::FailedToMaterialize {
        return Ok(());
    }
    let mut message = format!("{} was accepted, but its files could not be written", head.commit_id.short());
    if access.reads_everything
        && let Some(cause) = &head.error
    {
        message = format!("{message}: {cause}");
    }
    let repair = format!("run `section commit repair {}`", fs.name());
    let next = if head.will_retry {
        format!("the next commit finishes it once the backing source answers again, or {repair}")
    } else {
        format!("fix the cause, then {repair}")
    };
    Err(Error::new(Code::MaterializationFailed, message)
        .with("fs_id", fs.id)
        .with("commit_id", head.commit_id)
        .next(next))
}

impl<'a> FencedWriter<'a> {
    pub(crate) fn acquire(cx: &'a Context<'a>, fs: &'a OpenFs) -> Result<Self> {
        let timeout = if fs.source.storage.keeps_paused_writers_out() { TIMEOUT } else { LEASE_TIMEOUT };
        let busy = || {
            Error::new(Code::MetadataWriteConflict, format!("another writer has held {} for {timeout:?}", fs.name()))
        };
        let began = Instant::now();
        let turn = fs.writers.wait(cx.caller.account(), timeout).ok_or_else(busy)?;
        let fence = cx.fence(fs, timeout.saturating_sub(began.elapsed()))?.ok_or_else(busy)?;
        Ok(Self { cx, fs, fence, _turn: turn, outside: Mutex::default() })
    }

    /// Runs `work` as the writer. What became of people's files meanwhile comes with its result, or in its error.
    pub(crate) fn run<T>(
        cx: &'a Context<'a>,
        fs: &'a OpenFs,
        access: &Access,
        work: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<(T, OutsideEdits)> {
        let writer = Self::acquire(cx, fs)?;
        let outcome = work(&writer);
        let mut outside = writer.outside.into_inner();
        outside.displaced.retain(|kept| access.readable.allows(Target::Path(&kept.path)));
        outside.drifted.retain(|path| access.readable.allows(Target::Path(path)));
        match outcome {
            Ok(value) => Ok((value, outside)),
            // Callers try again after these without a word, and then nobody would hear of what was moved.
            Err(error)
                if !outside.displaced.is_empty()
                    && matches!(error.code(), Code::StaleBase | Code::EmptyCommit | Code::RemoteDrift) =>
            {
                let message = format!("an interrupted commit was finished first, and then: {error}");
                Err(outside.add_to_error(Error::new(Code::MetadataWriteConflict, message)))
            }
            Err(error) => Err(outside.add_to_error(error)),
        }
    }

    pub(crate) fn note(&self, outside: OutsideEdits) {
        self.outside.lock().extend(outside);
    }

    /// The transaction that starts to rely on objects calls this. A collection may have freed them if the fence was
    /// lost.
    pub(crate) fn check_still_held(&self) -> Result<()> {
        if self.fence.is_held() {
            return Ok(());
        }
        Err(Error::new(Code::MetadataWriteConflict, "this writer was paused for too long, and lost its turn"))
    }

    fn head(&self) -> Result<Option<Commit>> {
        self.cx.control().read(|tx| tx.head(self.fs.id))
    }

    pub(crate) fn changes_of(&self, commit: CommitId) -> Result<Vec<NodeChange>> {
        self.cx.control().read(|tx| mirror::changes_of(tx, self.fs, &tx.commit(self.fs.id, commit)?))
    }

    /// Gives the head, once the plain files show it. This finishes what a writer that died or was cut off left undone.
    pub(crate) fn settled_head(&self, access: &Access) -> Result<Option<Commit>> {
        mirror::validate(self.cx, self.fs)?;
        let Some(mut head) = self.head()? else { return Ok(None) };
        let (id, control) = (head.commit_id, self.cx.control());
        if awaits_writer(&head) {
            self.materialize(&mut head, &self.changes_of(id)?, true)?;
        } else if head.materialization_state == Materialization::Materialized && !is_published(self.cx, self.fs, id)? {
            self.publish(&head, &self.changes_of(id)?)?;
        }
        check_not_failed(self.fs, access, &head)?;
        // An attempt at the head itself can only write what belongs there.
        for abandoned in control.read(|tx| tx.open_attempts(self.fs.id))?.into_iter().filter(|commit| *commit != id) {
            self.converge(abandoned, &self.changes_of(abandoned)?)?;
            control.run(Mode::Hint, |tx| tx.attempts_recovered(abandoned, time::now(), time::now() - ATTEMPT_WATCH))?;
        }
        Ok(Some(head))
    }

    /// Writes the head's files and records how that went, in `commit` too. An `Err` means it could not be recorded.
    pub(crate) fn materialize(&self, commit: &mut Commit, changes: &[NodeChange], is_retry: bool) -> Result<()> {
        let (fs, id, outside) = (self.fs, commit.commit_id, Mutex::default());
        let written = mirror::advance_head(fs, commit).and_then(|()| {
            failpoint("materialize.head_advanced");
            if commit.adopted { Ok(()) } else { self.write(commit, changes, is_retry, &outside) }
        });
        failpoint("materialize.written");
        let outside = outside.into_inner();
        let recorded = self.record(commit, written.err(), &outside);
        self.note(outside);
        recorded?;
        if let Err(error) = self.publish(commit, changes) {
            tracing::warn!("the record of {id} lags behind: {error}");
        }
        if commit.materialization_state == Materialization::Materialized
            && let Err(error) =
                disk::remove_tree(&staging::dir_of(self.cx.home, fs.id, id)).and(fs.source.checkout.end_attempts())
        {
            tracing::warn!("leaving scratch files behind: {error}");
        }
        Ok(())
    }

    fn is_head(&self, commit: CommitId) -> bool {
        self.head().is_ok_and(|head| head.is_some_and(|head| head.commit_id == commit))
    }

    fn write(
        &self,
        commit: &Commit,
        changes: &[NodeChange],
        is_retry: bool,
        outside: &Mutex<OutsideEdits>,
    ) -> Result<()> {
        let (fs, id) = (self.fs, commit.commit_id);
        let purged = self.cx.control().read(|tx| fs.purged(tx))?;
        let emptied = fs.emptied_by_purge(&purged, changes.iter().map(NodeChange::change))?;
        let mut changes = Cow::Borrowed(changes);
        if !emptied.is_empty() {
            for change in changes.to_mut().iter_mut().filter(|change| emptied.contains(&change.path)) {
                change.old = None;
            }
        }
        let changes = &*changes;
        let is_current = || self.fence.is_held() || self.is_head(id);
        let purpose = Purpose::Commit { commit: id, is_retry };
        let writing =
            Writing { store: &fs.store, progress: self.cx.progress, is_current: &is_current, purpose, outside };
        if fs.source.storage.keeps_paused_writers_out() {
            return fs.source.checkout.materialize(changes, &writing);
        }
        let attempt = LockToken::random();
        self.cx.control().run(Mode::Hint, |tx| tx.open_attempt(attempt, fs.id, id))?;
        let written = fs.source.checkout.materialize(changes, &writing);
        if self.head()?.is_some_and(|head| head.commit_id == id) {
            written?;
        } else {
            // Another writer has finished this commit and gone on, so what differed is that writer's work.
            outside.lock().drifted.clear();
            self.converge(id, changes)?;
        }
        self.cx.control().run(Mode::Hint, |tx| tx.close_attempt(attempt))
    }

    /// Where a late write has left a path as the earlier `commit` has it, makes it what the head has. This goes on
    /// until the head stands still. Any other content is an outside edit, or is right already.
    fn converge(&self, commit: CommitId, changes: &[NodeChange]) -> Result<()> {
        let (fs, mut shown) = (self.fs, commit);
        // Each of these is a version that a late write may have left: the commit's own, or one from a round below.
        let mut versions: Vec<Vec<_>> = vec![changes.iter().map(|change| change.new.clone()).collect()];
        while let Some(head) = self.head()?.filter(|head| head.commit_id != shown) {
            shown = head.commit_id;
            let wanted =
                changes.iter().map(|it| fs.store.find(head.root_tree, &it.path)).collect::<Result<Vec<_>>>()?;
            let writing = Writing {
                store: &fs.store,
                progress: self.cx.progress,
                is_current: &|| self.is_head(shown),
                purpose: Purpose::Commit { commit: shown, is_retry: true },
                outside: &Mutex::default(),
            };
            for version in &versions {
                let mut corrections = Vec::new();
                for ((change, old), new) in changes.iter().zip(version).zip(&wanted) {
                    if old != new {
                        corrections.push(NodeChange { path: change.path.clone(), old: old.clone(), new: new.clone() });
                    }
                }
                if let Err(error) = fs.source.checkout.materialize(&corrections, &writing)
                    && self.is_head(shown)
                {
                    return Err(error);
                }
            }
            versions.push(wanted);
        }
        Ok(())
    }

    /// If another writer has finished the commit meanwhile, its word stands.
    pub(crate) fn record(&self, commit: &mut Commit, failure: Option<Error>, outside: &OutsideEdits) -> Result<()> {
        let (fs, id, actor) = (self.fs.id, commit.commit_id, self.cx.caller.agent);
        let code = failure.as_ref().map(Error::code);
        commit.error = failure.map(|error| error.to_string());
        commit.will_retry = matches!(code, Some(Code::ServiceUnavailable | Code::MetadataWriteConflict));
        commit.materialized_at_ms = code.is_none().then(time::now);
        let (state, kinds, mut data): (_, &[EventKind], _) = match code {
            None => (Materialization::Materialized, &[EventKind::CommitMaterialized], json!({})),
            Some(code) => (
                Materialization::FailedToMaterialize,
                &[EventKind::CommitMaterializationFailed, EventKind::FsError],
                json!({ "error": commit.error, "code": code }),
            ),
        };
        commit.materialization_state = state;
        outside.add_to_event(&mut data);
        *commit = self.cx.control().run(Mode::Announce(fs), |tx| {
            if tx.settle_commit(commit)? {
                for kind in kinds {
                    tx.append_event(fs, *kind, actor, id, data.clone())?;
                }
            }
            tx.commit(fs, id)
        })?;
        failpoint("materialize.recorded");
        mirror::catch_up(self.cx, self.fs);
        Ok(())
    }

    /// Brings the commit's record file up to date.
    pub(crate) fn publish(&self, commit: &Commit, changes: &[NodeChange]) -> Result<()> {
        mirror::write_commit(self.cx, self.fs, commit, changes, Durability::Whole)?;
        let stamp = self.fs.source.storage.record_stamp(&key::commit(commit.commit_id))?;
        failpoint("materialize.published");
        self.cx.control().run(Mode::Hint, |tx| tx.set_record_stamp(commit.commit_id, stamp))
    }
}
