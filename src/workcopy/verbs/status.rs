//! What is uncommitted, and what would stand in the way of committing it.

use serde::{Deserialize, Serialize};

use super::{HeldWork, Verb};
use crate::api::{CheckChanges, GetReadScope};
use crate::base::error::Context;
use crate::base::hash::Hash;
use crate::base::ids::CommitId;
use crate::base::path::bytes_are_beneath;
use crate::base::text::printable;
use crate::store::{Change, Entry, Kind, Op};
use crate::workcopy::WorkingCopy;
use crate::workcopy::table::{ConflictKind, Current, Tolerance, Work};
use crate::{Code, Error, RepoPath, Result};

const CHANGES_AT_ONCE: usize = 2000;

#[derive(Serialize, Deserialize)]
pub struct Status;

#[derive(Serialize, Deserialize)]
pub struct StatusReport {
    pub base_commit_id: Option<CommitId>,
    /// `None` for an agent that may no longer read the FS.
    pub head_commit_id: Option<CommitId>,
    pub stale: bool,
    pub dirty: bool,
    pub dirty_count: usize,
    pub paths: Vec<DirtyPath>,
    pub conflicts: Vec<ConflictLine>,
    /// A directory stands for all that it holds.
    pub ignored: Vec<String>,
    /// In copy mode, what could not be read. It may hold work, and counts as it was when it was last read.
    #[serde(default)]
    pub unreadable: Vec<String>,
    /// Dirty paths and conflicts that are not named, because the room may not see them.
    pub withheld_count: usize,
    /// Ignored paths that are not named, for the same reason.
    pub withheld_ignored_count: usize,
}

#[derive(Serialize, Deserialize)]
pub struct DirtyPath {
    /// Bytes that are not UTF-8 are written as `\xNN`.
    pub path: String,
    pub op: Op,
    pub kind: Kind,
    /// What a commit would answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refused: Option<Error>,
}

#[derive(Serialize, Deserialize)]
pub struct ConflictLine {
    pub path: RepoPath,
    pub kind: ConflictKind,
}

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
        path.check_committable().map(|()| path)
    }

    /// A file that has not been hashed gets a hash that matches nothing.
    pub(super) fn outline(&self, path: RepoPath) -> Change {
        let new = self.new.as_ref().map(|current| match current {
            Current::Known(entry, _) | Current::Local { entry: Some(entry), .. } => entry.clone(),
            Current::Local { size, executable, .. } => {
                Entry::File { hash: Hash([0; 32]), size: *size, executable: *executable }
            }
        });
        Change { path, old: self.old.clone(), new }
    }
}

impl HeldWork<'_> {
    /// Drops the files that were written and yet equal the base. Only those of the same size need hashing.
    pub(super) fn drop_unchanged(&mut self) -> Result<()> {
        for work in &mut self.work {
            let (Some(Current::Local { ino, size, executable, entry: entry @ None, incomplete: false }), Some(old)) =
                (&mut work.new, &work.old)
            else {
                continue;
            };
            if old.size() == *size {
                let file = self.copy.open_local(*ino)?;
                let revision = file.revision;
                let (hash, size) = Hash::of_reader(file).doing("hashing a file")?;
                self.copy.table().note_hash(*ino, revision, hash);
                *entry = Some(Entry::File { hash, size, executable: *executable });
            }
        }
        self.work.retain(|work| !matches!(&work.new, Some(Current::Local { entry, incomplete: false, .. }) if entry.is_some() && *entry == work.old));
        Ok(())
    }

    /// In a room, takes out what the room may not see, and says how many paths that was.
    pub(super) fn withhold(&mut self) -> Result<usize> {
        if self.copy.record.room.is_none() {
            return Ok(0);
        }
        self.copy.upstream.client.call(GetReadScope(self.copy.record.fs_id))?;
        let (table, all) = (self.copy.table(), self.work.len());
        let mut seen: Vec<Work> = Vec::new();
        for work in std::mem::take(&mut self.work).into_iter().rev() {
            let is_dir = work.kind() == Kind::Dir;
            let leads_on = seen.last().is_some_and(|next| bytes_are_beneath(&next.path, &work.path));
            let came_from_unseen = matches!(&work.new, Some(Current::Known(_, Some(from))) if !table.room_allows(from.path.as_str().as_bytes(), false));
            if (table.room_allows(&work.path, is_dir) && !came_from_unseen) || (is_dir && leads_on) {
                seen.push(work);
            }
        }
        seen.reverse();
        self.work = seen;
        self.ignored.retain(|path| table.room_allows(path, false));
        self.unlisted.retain(|path| table.room_allows(path, true));
        Ok(all - self.work.len())
    }
}

impl WorkingCopy {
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
        let shown = table
            .conflicts()
            .filter(|(path, _)| self.record.room.is_none() || table.room_allows(path.as_str().as_bytes(), false));
        (
            shown.map(|(path, conflict)| ConflictLine { path: path.clone(), kind: conflict.kind }).collect(),
            table.conflicts().count(),
        )
    }
}

impl Verb for Status {
    type Reply = StatusReport;

    fn run(self, copy: &WorkingCopy) -> Result<StatusReport> {
        let (client, fs) = (&copy.upstream.client, copy.record.fs_id);
        let head = match client.call(GetReadScope(fs)) {
            Ok(sight) => copy.try_finish_submitted().map(|_| Some(sight.head))?,
            Err(error) if error.is_denial() && copy.record.room.is_none() => None,
            Err(error) => return Err(error),
        };
        let mut held = copy.hold_work(Tolerance::Denial)?;
        held.drop_unchanged()?;
        let (all_ignored, withheld) = (held.ignored.len(), held.withhold()?);

        let checked: Vec<Result<RepoPath>> = held.work.iter().map(Work::checked_path).collect();
        let changes: Vec<Change> =
            held.work.iter().zip(&checked).filter_map(|(work, path)| Some(work.outline(path.clone().ok()?))).collect();
        let mut refusals = copy.refusals(&changes, false)?.into_iter().peekable();
        let paths = held.work.iter().zip(checked).map(|(work, checked)| DirtyPath {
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
            ignored: held.ignored.iter().map(printable).collect(),
            unreadable: held.on_disk.unreadable.iter().map(printable).collect(),
            withheld_count: withheld + all_conflicts - conflicts.len(),
            withheld_ignored_count: all_ignored - held.ignored.len(),
            paths,
            conflicts,
        })
    }
}

/// Until it is detached, these paths are not work: they only stand there for a sandbox to mount on.
#[derive(Serialize, Deserialize)]
pub struct SetMountPoints(pub Vec<RepoPath>);

impl Verb for SetMountPoints {
    type Reply = ();

    fn run(self, copy: &WorkingCopy) -> Result<()> {
        *copy.mount_points.lock() = self.0;
        Ok(())
    }
}
