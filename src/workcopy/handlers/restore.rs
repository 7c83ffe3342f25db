//! Requests that put a chosen version in place: a commit's, or one side of a conflict.

use super::{Effect, Handler};
use crate::api::GetCommit;
use crate::api::Lookup;
use crate::api::working_copy::{ListChanges, LocalChanges, Resolve, Resolved, Restore, Take};
use crate::base::limits::TEXT_BYTES;
use crate::staging::Origin;
use crate::store::change::compose;
use crate::store::merge::{ConflictKind, has_conflict_markers};
use crate::store::{Change, Entry};
use crate::workcopy::WorkingCopy;
use crate::workcopy::table::{Consistency, Tolerance, in_the_way};
use crate::{Code, Error, RepoPath, Result};

impl Handler for Restore {
    const EFFECT: Effect = Effect::Changes;

    fn run(self, copy: &WorkingCopy) -> Result<Vec<RepoPath>> {
        copy.check_writable()?;
        let LocalChanges { base, changes: local } = ListChanges.run(copy)?;
        let named = self.from.map(|name| copy.upstream.client.call(GetCommit { fs: copy.record.fs_id, name }));
        let from = named.transpose()?.map(|commit| commit.commit_id).or(base);
        let look =
            |commit| copy.upstream.client.call(Lookup { fs: copy.record.fs_id, commit, paths: self.paths.clone() });
        let mut known = self.paths.iter().zip(look(from)?.into_iter().zip(look(base)?));
        if let Some((path, _)) = known.find(|(_, (there, here))| there.is_none() && here.is_none()) {
            return Err(path.unknown(&from.map_or_else(|| "any commit".to_owned(), |commit| commit.short())));
        }
        let Some(commit) = from else { return Ok(Vec::new()) };

        let mut committed = Vec::new();
        for path in &self.paths {
            committed.extend(copy.changes_from_base(from, path.clone())?);
        }
        let never_committed: std::collections::HashSet<RepoPath> =
            local.iter().filter(|it| it.old.is_none()).map(|it| it.path.clone()).collect();
        let wanted = self.paths.iter().collect();
        let undo_local = local.into_iter().filter(|it| it.path.is_within_any(&wanted)).map(Change::reversed);
        let changes = compose(undo_local.collect(), committed)
            .into_iter()
            .filter(|it| it.new.is_some() || !never_committed.contains(&it.path));
        let versions: Vec<_> = changes.map(|change| (Origin { commit, path: change.path }, change.new)).collect();
        copy.restore_versions(&versions)?;
        Ok(versions.into_iter().map(|(origin, _)| origin.path).collect())
    }
}

impl WorkingCopy {
    pub(super) fn restore_versions(&self, versions: &[(Origin, Option<Entry>)]) -> Result<()> {
        // Otherwise the restore would start again for each directory that it has to fetch.
        for (origin, _) in versions {
            self.table.with(|table| table.load_path(&origin.path))?;
        }
        Ok(self.table.with(|table| table.restore(versions))?)
    }

    fn check_markers_are_gone(&self, path: &RepoPath) -> Result<()> {
        let merged_file = self.table.with(|table| {
            let oldest = table.conflicts().find(|(other, _)| *other == path);
            if oldest.is_none_or(|(_, conflict)| conflict.kind != ConflictKind::SameLines) {
                return Ok(None);
            }
            Ok(table.find(path)?.and_then(|ino| table.snapshot(ino).ok()))
        })?;
        if let Some(file) = merged_file
            && file.size <= 3 * TEXT_BYTES
            && has_conflict_markers(&self.table.read_whole(&file)?)
        {
            let error = Error::new(Code::MergeConflict, format!("`{path}` still holds conflict markers"));
            return Err(error.with("paths", [path]).next("edit them out first, or take `ours` or `theirs`"));
        }
        Ok(())
    }
}

impl Handler for Resolve {
    const EFFECT: Effect = Effect::Changes;

    fn run(self, copy: &WorkingCopy) -> Result<Self::Reply> {
        let mut paths: Vec<RepoPath> = copy
            .conflict_lines()
            .0
            .into_iter()
            .map(|line| line.path)
            .filter(|path| path.is_within(&self.path))
            .collect();
        paths.dedup();
        if paths.is_empty() {
            return Err(Error::new(Code::UnknownPath, format!("`{}` has no conflict", self.path))
                .next("`section commit status` lists the conflicts"));
        }
        // Ignored files were never our side of anything, so giving up our side does not give them up.
        let ignored = if self.take == Take::Theirs {
            std::mem::take(&mut copy.freeze_work(Tolerance::Strict, Consistency::PerFile)?.ignored)
        } else {
            Vec::new()
        };
        for ignored in ignored.iter().map(|path| RepoPath::lossy(path)) {
            if let Some(path) = paths.iter().find(|path| ignored.is_beneath(path)) {
                return Err(in_the_way(&ignored, path).into());
            }
        }
        // Children go first, since their directory may be what the conflict above them replaces.
        for path in paths.iter().rev() {
            if self.take == Take::Edited {
                copy.check_markers_are_gone(path)?;
            }
            copy.table.with(|table| table.resolve(path, self.take))?;
        }
        Ok(Resolved { resolved: paths, conflicts: copy.conflict_lines().0 })
    }
}
