//! Getting uncommitted files out. This needs no grant: the agent wrote them.

use std::collections::HashSet;

use bstr::BString;

use super::{Effect, Handler};
use crate::api::working_copy::{CommittedParts, ExportItem, ExportList, ExportSource, ListExport, ReadLocal};
use crate::base::file_bytes::FileBytes;
use crate::store::Entry;
use crate::workcopy::WorkingCopy;
use crate::workcopy::table::{CHUNK, Consistency, Current, Tolerance};
use crate::{RepoPath, Result};

impl From<Option<Current>> for ExportSource {
    fn from(current: Option<Current>) -> Self {
        match current {
            Some(Current::Local { file, executable, .. }) => {
                let committed = file.underlay.map(|underlay| CommittedParts {
                    at: underlay.file.at.clone(),
                    ranges: underlay.ranges.iter().cloned().collect(),
                });
                Self::Local { ino: file.ino, size: file.size, executable, committed }
            }
            Some(Current::Known(Entry::File { size, executable, .. }, Some(at))) => {
                Self::Committed { at, size, executable }
            }
            Some(Current::Known(Entry::Symlink { target }, _)) => Self::Symlink(target),
            Some(Current::Known(Entry::Dir, _)) => Self::Dir,
            Some(Current::Known(Entry::File { .. }, None)) | None => Self::Deleted,
        }
    }
}

impl Handler for ListExport {
    const EFFECT: Effect = Effect::Reads;

    fn run(self, copy: &WorkingCopy) -> Result<ExportList> {
        let mut frozen = copy.freeze_work(Tolerance::Export, Consistency::PerFile)?;
        frozen.drop_unchanged()?;
        let withheld = frozen.withhold()?;
        let mut incomplete = Vec::new();
        for work in &frozen.work {
            if let Some(Current::Local { incomplete: true, .. }) = work.new {
                incomplete.push(work.path.clone().into());
            }
        }
        let mut items: Vec<ExportItem> =
            frozen.work.drain(..).map(|work| ExportItem { path: work.path.into(), source: work.new.into() }).collect();
        let (conflicts, all_conflicts) = copy.conflict_lines();
        let withheld_count = withheld + all_conflicts - conflicts.len();
        let shown: HashSet<RepoPath> = conflicts.into_iter().map(|line| line.path).collect();
        let (mut table, mut taken) = (copy.table(), items.iter().map(|item| item.path.clone()).collect::<HashSet<_>>());
        let sides = table.conflicts().filter_map(|(path, conflict)| Some((shown.get(path)?, conflict.ours?)));
        for (path, ours) in sides.collect::<Vec<_>>() {
            let mut name = format!("{path}.ours");
            while !taken.insert(name.as_str().into()) {
                name.push_str(".ours");
            }
            items.push(ExportItem { path: name.into(), source: Some(table.current(ours)?).into() });
        }
        let names = |paths: &[Vec<u8>]| paths.iter().cloned().map(BString::from).collect();
        Ok(ExportList {
            items,
            on_disk: names(&frozen.on_disk.all()),
            unlisted: names(&frozen.unlisted),
            incomplete,
            ignored: names(&frozen.ignored),
            withheld_count,
        })
    }
}

impl Handler for ReadLocal {
    fn run(self, copy: &WorkingCopy) -> Result<FileBytes> {
        copy.table.with(|table| {
            let in_conflict = || table.conflicts().find(|(_, it)| it.ours == Some(self.ino));
            let path = table.path_of(self.ino).or_else(|| in_conflict().map(|(path, _)| path.as_str().into()));
            copy.room.check_name(table, &path.unwrap_or_default(), false)
        })?;
        if self.written_only {
            return Ok(FileBytes(copy.table().read_written(self.ino, self.offset, CHUNK)?));
        }
        Ok(FileBytes(copy.table.read(self.ino, self.offset, CHUNK)?))
    }
}
