//! Destroying a working copy's own copies of what has been purged.

use super::record::Record;
use super::{SLACK, Table};
use crate::RepoPath;
use crate::base::hash::Hash;
use crate::workcopy::error::FsResult;
use crate::workcopy::node::{Anchor, Body, Data, Ino, Time};

/// A file with bytes of its own.
pub(in crate::workcopy) struct LocalFile {
    pub ino: Ino,
    /// A file that is open but has lost its name has none. Our side of a conflict has the conflict's.
    pub path: Option<RepoPath>,
    pub size: u64,
    /// This is the committed content that it was changed from, if part of that still shows.
    pub underlay: Option<Hash>,
}

impl Table {
    pub(in crate::workcopy) fn local_files(&self) -> Vec<LocalFile> {
        let mut files = Vec::new();
        for (ino, node) in self.inodes.iter().filter(|(_, node)| node.has_local_bytes() && node.size() > 0) {
            let in_conflict = || self.conflicts().find(|(_, it)| it.ours == Some(ino)).map(|(path, _)| path.clone());
            let path = self.path_of(ino).map(|path| RepoPath::lossy(&path)).or_else(in_conflict);
            let underlay = self.inodes.overlays.get(&ino).map(|overlay| overlay.underlay.file.hash);
            files.push(LocalFile { ino, path, size: node.size(), underlay });
        }
        files
    }

    /// Empties a file, and gives each of its names back to what is committed there.
    pub(in crate::workcopy) fn expunge(&mut self, file: &LocalFile) -> FsResult<()> {
        self.edit(SLACK, |table| {
            // The mount is live, so it may have gone since it was listed.
            let Ok(links) = table.node(file.ino).map(|node| node.links.clone()) else { return Ok(()) };
            // A program may have it open, and that would keep its bytes.
            table.conflicts.replaced.remove(&file.ino);
            table.resize(file.ino, 0)?;
            table.invalidations.add_bytes(file.ino);
            for (dir, name) in links {
                let mark = table.dir(dir)?.marks.get(&name);
                let committed = mark.and_then(|mark| mark.committed.clone()).filter(|entry| !entry.is_dir());
                let new =
                    committed.map(|entry| table.inodes.add_committed(&entry, Anchor::Inherited, Some(Time::now())));
                table.put(dir, &name, new)?;
                table.invalidations.add_name(dir, name);
            }
            if let Some(path) = file.path.clone().filter(|path| !table.conflicts.at(path).is_empty()) {
                table.emit(Record::Conflicts { path, conflicts: Vec::new() });
            }
            table.free_if_unused(file.ino);
            Ok(())
        })
    }

    /// The kernel may have cached purged bytes, and the journal may still hold those that were committed from here.
    pub(super) fn note_purge(&mut self) {
        for (ino, node) in self.inodes.iter() {
            if matches!(node.body, Body::File { data: Data::Committed { .. }, .. })
                || self.inodes.overlays.contains_key(&ino)
            {
                self.invalidations.add_bytes(ino);
            }
        }
        self.compaction.is_owed = true;
    }
}
