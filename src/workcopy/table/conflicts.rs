//! Conflicts, and putting a chosen version at a path. Theirs is always what the base has, so only ours needs keeping.

use std::collections::HashSet;
use std::sync::Arc;

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use super::record::Record;
use super::{Fault, FsResult, SLACK, Stale, Table};
use crate::api::Lookup;
use crate::base::limits::TEXT_BYTES;
use crate::staging::Origin;
use crate::store::Entry;
use crate::store::merge::has_conflict_markers;
use crate::workcopy::node::{Anchor, Attr, Body, Ino, Name, Time};
use crate::{Code, Error, RepoPath};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum ConflictKind {
    #[strum(to_string = "both sides changed the same lines")]
    SameLines,
    #[strum(to_string = "both sides changed it, and it cannot be merged as text")]
    Binary,
    #[strum(to_string = "deleted here, changed there")]
    DeletedHere,
    #[strum(to_string = "changed here, deleted there")]
    DeletedThere,
    #[strum(to_string = "a file on one side, a directory on the other")]
    FileAgainstDirectory,
    #[strum(to_string = "written through a descriptor opened before it was replaced (`fs export` shows that side)")]
    LateWrite,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Conflict {
    pub kind: ConflictKind,
    /// Our side, if it is no longer what the path shows.
    pub ours: Option<Ino>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::EnumString, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum Take {
    Ours,
    Theirs,
    Edited,
}

pub fn in_the_way(obstacle: &RepoPath, path: &RepoPath) -> Fault {
    Error::new(Code::MergeConflict, format!("`{obstacle}` is uncommitted, and in the way of `{path}`"))
        .next("move it away first")
        .into()
}

impl Table {
    pub fn conflicts(&self) -> impl Iterator<Item = (&RepoPath, &Conflict)> {
        self.conflicts.iter().flat_map(|(path, conflicts)| conflicts.iter().map(move |conflict| (path, conflict)))
    }

    pub(super) fn add_conflict(&mut self, path: &RepoPath, conflict: Conflict) {
        let mut conflicts = self.conflicts.get(path).cloned().unwrap_or_default();
        conflicts.push(conflict);
        self.emit(Record::Conflicts { path: path.clone(), conflicts });
    }

    /// A program that still has the old inode open believes that it is writing to the path.
    pub(super) fn note_late_write(&mut self, ino: Ino) {
        let is_noted = |path| {
            self.conflicts
                .get(path)
                .into_iter()
                .flatten()
                .any(|it| it.kind == ConflictKind::LateWrite && it.ours == Some(ino))
        };
        if let Some(path) = self.displaced.get(&ino).filter(|path| !is_noted(*path)).cloned() {
            self.add_conflict(&path, Conflict { kind: ConflictKind::LateWrite, ours: Some(ino) });
        }
    }

    pub fn find(&mut self, path: &RepoPath) -> FsResult<Option<Ino>> {
        path.segments().try_fold(Some(Ino::ROOT), |dir, name| match dir.filter(|dir| self.is_dir(*dir)) {
            Some(dir) => self.lookup(dir, name.as_bytes()),
            None => Ok(None),
        })
    }

    /// Puts `new` at a path, or clears it, making the directories on the way.
    pub(super) fn place(&mut self, path: &RepoPath, new: Option<Ino>) -> FsResult<()> {
        let mut dir = Ino::ROOT;
        for above in path.ancestors() {
            let name = Name::from(above.name().as_bytes());
            dir = match self.lookup(dir, &name)? {
                Some(child) if self.is_dir(child) => child,
                _ if new.is_none() => return Ok(()),
                Some(_) => return Err(in_the_way(&above, path)),
                None => {
                    let now = Time::now();
                    let made =
                        self.add(Attr { atime: now, mtime: now, ctime: now, ..self.defaults }, Body::fresh_dir());
                    self.swap(dir, &name, &above, Some(made), None).map(|()| made)?
                }
            };
        }
        let name = Name::from(path.name().as_bytes());
        let old = self.lookup(dir, &name)?;
        let mut beneath: Vec<Ino> = old.into_iter().collect();
        while let Some(ino) = beneath.pop() {
            self.pin(ino)?;
            beneath.extend(self.dir(ino).iter().flat_map(|dir| dir.after(0)).map(|(.., child)| child));
        }
        self.swap(dir, &name, path, new, None)?;
        old.into_iter().for_each(|old| self.release(old));
        Ok(())
    }

    /// Makes each path what a commit has there, in one frame. A directory that is there already keeps what it holds.
    pub fn restore(&mut self, versions: &[(Origin, Option<Entry>)]) -> FsResult<()> {
        self.check_room_for(versions)?;
        self.edit(SLACK + 256 * versions.len() as u64, |table| {
            // Children first, so that a directory is emptied before it is looked at.
            for (origin, _) in versions.iter().rev().filter(|(_, entry)| entry.is_none()) {
                let found = table.find(&origin.path)?;
                let holds_more = found
                    .filter(|ino| table.is_dir(*ino))
                    .map(|dir| table.load(dir).and_then(|()| Ok(!table.dir(dir)?.is_empty())));
                if found.is_some() && holds_more.transpose()? != Some(true) {
                    table.place(&origin.path, None)?;
                }
            }
            for (origin, entry) in versions.iter().filter_map(|(origin, entry)| Some((origin, entry.as_ref()?))) {
                if !(entry.is_dir() && table.find(&origin.path)?.is_some_and(|ino| table.is_dir(ino))) {
                    let anchor = if entry.is_dir() { Anchor::Fresh } else { Anchor::Pinned(Arc::new(origin.clone())) };
                    let new = table.add_committed(entry, anchor, Some(Time::now()));
                    table.place(&origin.path, Some(new))?;
                }
            }
            Ok(())
        })
    }

    /// Finds what would stop a restore halfway, before any of it is done.
    fn check_room_for(&mut self, versions: &[(Origin, Option<Entry>)]) -> FsResult<()> {
        let named: HashSet<&RepoPath> = versions.iter().map(|(origin, _)| &origin.path).collect();
        for (Origin { path, .. }, entry) in
            versions.iter().filter_map(|(origin, entry)| Some((origin, entry.as_ref()?)))
        {
            for above in path.ancestors().filter(|above| !named.contains(above)) {
                if self.find(&above)?.is_some_and(|ino| !self.is_dir(ino)) {
                    return Err(in_the_way(&above, path));
                }
            }
            let mut dirs: Vec<(Ino, RepoPath)> =
                self.find(path)?.filter(|_| !entry.is_dir()).map(|ino| (ino, path.clone())).into_iter().collect();
            while let Some((dir, at)) = dirs.pop() {
                if !named.contains(&at) {
                    return Err(in_the_way(&at, path));
                }
                if self.is_dir(dir) {
                    self.load(dir)?;
                    dirs.extend(
                        self.dir(dir)?
                            .after(0)
                            .map(|(_, name, child)| (child, at.join(&String::from_utf8_lossy(name)))),
                    );
                }
            }
        }
        Ok(())
    }

    /// Settles the oldest conflict at a path.
    pub fn resolve(&mut self, path: &RepoPath, take: Take) -> FsResult<()> {
        let mut conflicts = self.conflicts.get(path).cloned().ok_or(Errno::ENOENT)?;
        let Conflict { ours, kind } = conflicts.remove(0);
        // Taking our side takes all that was written to it.
        conflicts.retain(|other| take != Take::Ours || ours.is_none() || other.ours != ours);
        self.edit(SLACK, |table| {
            match (take, ours) {
                (Take::Ours, Some(ours)) if table.find(path)? != Some(ours) => {
                    table.place(path, Some(ours))?;
                    table.stale.push(Stale::Attr(ours));
                }
                (Take::Theirs, _) => {
                    let lookup = Lookup { fs: table.upstream.fs, commit: table.base, paths: vec![path.clone()] };
                    let theirs =
                        table.upstream.client.call(lookup)?.pop().flatten().zip(table.base).map(|(entry, commit)| {
                            table.add_committed(
                                &entry,
                                Anchor::Pinned(Arc::new(Origin { commit, path: path.clone() })),
                                Some(Time::now()),
                            )
                        });
                    table.place(path, theirs)?;
                    table.prune_above(path)?;
                }
                (Take::Edited, _) if kind == ConflictKind::SameLines => table.check_edited(path)?,
                _ => {}
            }
            table.emit(Record::Conflicts { path: path.clone(), conflicts });
            if let Some(ours) = ours.filter(|_| take == Take::Ours) {
                table.displaced.remove(&ours);
            }
            ours.into_iter().for_each(|ours| table.release(ours));
            Ok(())
        })
    }

    /// Removes the directories that the other side deleted, and that stayed only for the sake of `path`.
    fn prune_above(&mut self, path: &RepoPath) -> FsResult<()> {
        let dir = path.parent();
        let Some((above, ino)) = self.find(&dir.parent())?.zip(self.find(&dir)?).filter(|_| !dir.is_root()) else {
            return Ok(());
        };
        let lingers =
            self.dir(above)?.marks.get(dir.name().as_bytes()).is_some_and(|mark| mark.carried && mark.shadow.is_none());
        if lingers && self.dir(ino).is_ok_and(|it| it.anchor == Anchor::Fresh && it.is_empty()) {
            self.place(&dir, None)?;
            self.prune_above(&dir)?;
        }
        Ok(())
    }

    fn check_edited(&mut self, path: &RepoPath) -> FsResult<()> {
        let is_text =
            |node: &crate::workcopy::node::Node| matches!(node.body, Body::File { size, .. } if size <= 3 * TEXT_BYTES);
        match self.find(path)?.filter(|ino| self.node(*ino).is_ok_and(is_text)) {
            Some(file) if has_conflict_markers(&self.read_whole(file)?) => {
                let error = Error::new(Code::MergeConflict, format!("`{path}` still holds conflict markers"));
                Err(error.with("paths", [path]).next("edit them out first, or take `ours` or `theirs`").into())
            }
            _ => Ok(()),
        }
    }
}
