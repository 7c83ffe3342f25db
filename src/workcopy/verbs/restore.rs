//! Verbs that put a chosen version in place: a commit's, or one side of a conflict.

use serde::{Deserialize, Serialize};

use super::{ConflictLine, Effect, ListChanges, Verb};
use crate::api::{GetCommit, Lookup};
use crate::staging::Origin;
use crate::store::Change;
use crate::store::change::compose;
use crate::workcopy::WorkingCopy;
use crate::workcopy::table::{Take, Tolerance, in_the_way};
use crate::{Error, RepoPath, Result};

/// Files that were never committed are left alone, unless the commit has one at the same path.
#[derive(Serialize, Deserialize)]
pub struct Restore {
    pub paths: Vec<RepoPath>,
    /// A commit's name; the base, if not given.
    pub from: Option<String>,
}

impl Verb for Restore {
    /// The paths that changed.
    type Reply = Vec<RepoPath>;
    const EFFECT: Effect = Effect::Changes;

    fn run(self, copy: &WorkingCopy) -> Result<Vec<RepoPath>> {
        copy.check_writable()?;
        let (base, local) = ListChanges.run(copy)?;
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
        copy.table().restore(&versions)?;
        Ok(versions.into_iter().map(|(origin, _)| origin.path).collect())
    }
}

/// A directory stands for every conflict beneath it.
#[derive(Serialize, Deserialize)]
pub struct Resolve {
    pub path: RepoPath,
    pub take: Take,
}

impl Verb for Resolve {
    /// The paths resolved, and the conflicts that remain.
    type Reply = (Vec<RepoPath>, Vec<ConflictLine>);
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
            return Err(Error::new(crate::Code::UnknownPath, format!("`{}` has no conflict", self.path))
                .next("`section commit status` lists the conflicts"));
        }
        // Ignored files were never our side of anything, so giving up our side does not give them up.
        let ignored = if self.take == Take::Theirs {
            std::mem::take(&mut copy.hold_work(Tolerance::Strict)?.ignored)
        } else {
            Vec::new()
        };
        for ignored in ignored.iter().map(|path| RepoPath::lossy(path)) {
            paths
                .iter()
                .find(|path| ignored.is_beneath(path))
                .map_or(Ok(()), |path| Err(in_the_way(&ignored, path)))?;
        }
        // Children first: their directory may be what the conflict above them replaces.
        paths.iter().rev().try_for_each(|path| copy.table().resolve(path, self.take))?;
        Ok((paths, copy.conflict_lines().0))
    }
}
