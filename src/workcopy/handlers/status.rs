//! What is uncommitted, and what would stand in the way of committing it.

use super::{FrozenWork, Handler};
use crate::api::CheckChanges;
use crate::api::GetReadScope;
use crate::api::working_copy::{ConflictLine, DirtyPath, SetMountPoints, Status, StatusReport};
use crate::base::error::Context;
use crate::base::hash::Hash;
use crate::base::path::bytes_are_beneath;
use crate::base::text::printable;
use crate::store::{Change, Entry, Kind};
use crate::workcopy::WorkingCopy;
use crate::workcopy::snapshot::FileSnapshot;
use crate::workcopy::table::{Consistency, Current, Tolerance, Work};
use crate::{Code, Error, RepoPath, Result};

const CHANGES_AT_ONCE: usize = 2000;

impl Work {
    /// Refuses what can never be committed, whoever asks.
    pub(super) fn checked_path(&self) -> Result<RepoPath> {
        let path = RepoPath::from_bytes(&self.path)?;
        if let Some(Current::Local { incomplete: true, .. }) = self.new {
            return Err(Error::new(
                Code::IncompleteFile,
                format!("a write to `{path}` failed, so it may be incomplete"),
            )
            .with("path", path));
        }
        path.check_committable()?;
        Ok(path)
    }

    /// A file that has not been hashed gets a hash that matches nothing.
    pub(super) fn outline(&self, path: RepoPath) -> Change {
        let new = self.new.as_ref().map(|current| match current {
            Current::Known(entry, _) => entry.clone(),
            Current::Local { file, executable, .. } => {
                Entry::File { hash: file.known_hash.unwrap_or(Hash([0; 32])), size: file.size, executable: *executable }
            }
        });
        Change { path, old: self.old.clone(), new }
    }
}

impl FrozenWork<'_> {
    /// Drops the files that were written and yet equal the base. Only those of the same size need hashing.
    pub(super) fn drop_unchanged(&mut self) -> Result<()> {
        for work in &mut self.work {
            if let (Some(Current::Local { file, incomplete: false, .. }), Some(old)) = (&mut work.new, &work.old)
                && old.size() == file.size
                && file.known_hash.is_none()
            {
                file.known_hash = match self.copy.hash_unless_different(file, old).doing("hashing a file") {
                    // What was written must stay in reach without the committed bytes. A commit reads them again, and fails.
                    Err(error) if file.underlay.is_some() && error.code() != Code::Cancelled => None,
                    hash => hash?,
                };
                if let Some(hash) = file.known_hash {
                    self.copy.table().note_hash(file, hash);
                }
            }
        }
        self.work.retain(|work| match &work.new {
            Some(local @ Current::Local { incomplete: false, .. }) => work.old.is_none() || local.entry() != work.old,
            _ => true,
        });
        Ok(())
    }

    /// In a room, takes out what the room may not see, and says how many paths that was.
    pub(super) fn withhold(&mut self) -> Result<usize> {
        if self.copy.record.room.is_none() {
            return Ok(0);
        }
        self.copy.upstream.client.call(GetReadScope(self.copy.record.fs_id))?;
        let (table, room, all) = (self.copy.table(), &self.copy.room, self.work.len());
        let mut seen: Vec<Work> = Vec::new();
        for work in std::mem::take(&mut self.work).into_iter().rev() {
            let is_dir = work.kind() == Kind::Dir;
            let leads_on = seen.last().is_some_and(|next| bytes_are_beneath(&next.path, &work.path));
            let came_from_unseen = work
                .new
                .as_ref()
                .and_then(Current::origin)
                .is_some_and(|from| !room.allows(&table, from.path.as_str().as_bytes(), false));
            if (room.allows(&table, &work.path, is_dir) && !came_from_unseen) || (is_dir && leads_on) {
                seen.push(work);
            }
        }
        seen.reverse();
        self.work = seen;
        self.ignored.retain(|path| room.allows(&table, path, false));
        self.unlisted.retain(|path| room.allows(&table, path, true));
        Ok(all - self.work.len())
    }
}

impl WorkingCopy {
    /// Gives `None` where it is plain without the hash that the file differs from `old`.
    fn hash_unless_different(&self, file: &FileSnapshot, old: &Entry) -> std::io::Result<Option<Hash>> {
        if let Some(hash) = old.version()
            && let Some(is_equal) = file.equals_underlay(hash, &*self.upstream)?
        {
            return Ok(is_equal.then_some(hash));
        }
        Ok(Some(Hash::of_reader(self.read_snapshot(file))?.0))
    }

    /// Asks in parts that each fit in a request. A directory goes with what follows beneath it, which may allow it.
    pub(super) fn refusals(&self, changes: &[Change], as_proposal: bool) -> Result<Vec<(RepoPath, Error)>> {
        let (mut refusals, mut taken) = (Vec::new(), 0);
        let goes_on = |last: &Change, next: &Change| {
            taken = if taken < CHANGES_AT_ONCE || next.path.is_beneath(&last.path) { taken + 1 } else { 0 };
            taken > 0
        };
        for part in changes.chunk_by(goes_on) {
            let question = CheckChanges { fs: self.record.fs_id, changes: part.to_vec(), as_proposal };
            refusals.extend(self.upstream.client.call(question)?.into_iter().map(|it| (it.path, it.error)));
        }
        Ok(refusals)
    }

    /// The conflicts that may be named, and how many there are in all.
    pub(super) fn conflict_lines(&self) -> (Vec<ConflictLine>, usize) {
        let table = self.table();
        let shown = table.conflicts().filter(|(path, _)| self.room.allows(&table, path.as_str().as_bytes(), false));
        (
            shown.map(|(path, conflict)| ConflictLine { path: path.clone(), kind: conflict.kind }).collect(),
            table.conflicts().count(),
        )
    }
}

impl Handler for Status {
    fn run(self, copy: &WorkingCopy) -> Result<StatusReport> {
        let (client, fs) = (&copy.upstream.client, copy.record.fs_id);
        let head = match client.call(GetReadScope(fs)) {
            Ok(scope) => copy.try_finish_submitted().map(|_| Some(scope.head))?,
            Err(error) if error.is_denial() && copy.record.room.is_none() => None,
            Err(error) => return Err(error),
        };
        let mut frozen = copy.freeze_work(Tolerance::Denial, Consistency::PerFile)?;
        frozen.drop_unchanged()?;
        let (all_ignored, withheld) = (frozen.ignored.len(), frozen.withhold()?);

        let checked: Vec<Result<RepoPath>> = frozen.work.iter().map(Work::checked_path).collect();
        let changes: Vec<Change> = frozen
            .work
            .iter()
            .zip(&checked)
            .filter_map(|(work, path)| Some(work.outline(path.clone().ok()?)))
            .collect();
        let mut refusals = copy.refusals(&changes, false)?.into_iter().peekable();
        let paths = frozen.work.iter().zip(checked).map(|(work, checked)| DirtyPath {
            path: String::from_utf8(work.path.clone()).unwrap_or_else(|_| printable(&work.path)),
            op: work.op(),
            kind: work.kind(),
            refused: checked
                .map_or_else(Some, |path| refusals.next_if(|(refused, _)| *refused == path).map(|(_, why)| why)),
        });
        let paths: Vec<DirtyPath> = paths.collect();
        let ((conflicts, all_conflicts), base) = (copy.conflict_lines(), copy.table().base());
        Ok(StatusReport {
            base_commit_id: base,
            head_commit_id: head.flatten(),
            stale: copy.record.at.is_none() && head.is_some_and(|head| head != base),
            dirty: paths.len() + withheld + all_conflicts > 0,
            dirty_count: paths.len(),
            ignored: frozen.ignored.iter().map(printable).collect(),
            unreadable: frozen.on_disk.unreadable.iter().map(printable).collect(),
            withheld_count: withheld + all_conflicts - conflicts.len(),
            withheld_ignored_count: all_ignored - frozen.ignored.len(),
            paths,
            conflicts,
        })
    }
}

impl Handler for SetMountPoints {
    fn run(self, copy: &WorkingCopy) -> Result<()> {
        *copy.mount_points.lock() = self.0;
        Ok(())
    }
}
