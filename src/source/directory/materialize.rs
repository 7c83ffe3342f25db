//! Writes commits out as plain files, without destroying anything that a person put there.
//!
//! A path is never overwritten. It is exchanged with a temporary name, and what was displaced is examined afterwards,
//! so an outside edit that races the write is kept too.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::errno::Errno;
use nix::fcntl::RenameFlags;
use nix::sys::stat::{FileStat, SFlag};
use parking_lot::Mutex;
use rayon::prelude::*;

use super::Directory;
use crate::base::beneath::{Dir, errno, file_type, with_executable};
use crate::base::error::Context;
use crate::base::failpoint::failpoint;
use crate::base::hash::Hash;
use crate::base::ids::random_bytes;
use crate::base::path::TEMPORARY;
use crate::source::scan::Folder;
use crate::source::{Displaced, Writing, displaced_dir};
use crate::store::Change;
use crate::store::change::is_dir;
use crate::store::diff::NodeChange;
use crate::store::reader::Store;
use crate::store::tree::Node;
use crate::{RepoPath, Result};

/// Up to this many changes are synced one by one, on one thread. For more, syncing the whole disk is quicker.
const FEW: usize = 64;

pub fn drifted(source: &Directory, changes: &[Change]) -> Result<Vec<RepoPath>> {
    let root = source.root_dir()?;
    let touched: HashSet<&RepoPath> = changes.iter().map(|change| &change.path).collect();
    let is_as_expected = |change: &Change| -> io::Result<bool> {
        let (parent, name) = (change.path.parent(), change.path.name());
        let Some(dir) = root.dir_if_real(parent.as_str())? else {
            return Ok(change.new.is_none() || (change.old.is_none() && touched.contains(&parent)));
        };
        if !dir.holds(name, [change.old.as_ref(), change.new.as_ref()])? {
            return Ok(false);
        }
        // A directory that only goes away may stay for its untracked files. One that a file replaces cannot.
        let replaced = change.old != change.new
            && changes.binary_search_by(|other| other.path.cmp(&change.path)).is_ok_and(|at| {
                let outer = change
                    .path
                    .ancestors()
                    .filter_map(|above| changes[..at].binary_search_by(|it| it.path.cmp(&above)).ok());
                is_dir(&change.old) && outer.chain([at]).any(|at| is_dir(&changes[at].old) && changes[at].new.is_some())
            });
        let left = if replaced { dir.dir_if_real(name)?.map(|dir| dir.names()).transpose()? } else { None };
        Ok(left
            .into_iter()
            .flatten()
            .all(|name| str::from_utf8(&name).is_ok_and(|name| touched.contains(&change.path.join(name)))))
    };
    let mut drifted = Vec::new();
    for change in changes {
        if !is_as_expected(change).at(source.root.join(change.path.as_str()))? {
            drifted.push(change.path.clone());
        }
    }
    Ok(drifted)
}

pub fn run(source: &Directory, changes: &[NodeChange], writing: &Writing<'_>) -> Result<Vec<Displaced>> {
    let Writing { store, progress, was_checked, .. } = *writing;
    let few = changes.len() <= FEW;
    let keep_in = displaced_dir();
    let writer =
        Writer { source, store, root: source.root_dir()?, few, was_checked, keep_in, displaced: Mutex::default() };
    let at = |path: &RepoPath| source.root.join(path.as_str());

    let is_leaf = |change: &&NodeChange| matches!(change.new, Some(Node::File { .. } | Node::Symlink(_)));
    for change in changes.iter().rev().filter(|change| !is_leaf(change)) {
        writer.clear(change).at(at(&change.path))?;
    }
    failpoint("materialize.cleared");
    let new_dirs = changes.iter().filter(|change| matches!(change.new, Some(Node::Dir(_))));
    for change in new_dirs.clone() {
        writer.root.make_dirs(change.path.as_str()).at(at(&change.path))?;
    }

    let mut by_dir = BTreeMap::<RepoPath, Vec<&NodeChange>>::new();
    for change in changes.iter().filter(is_leaf) {
        by_dir.entry(change.path.parent()).or_default().push(change);
    }
    let (done, total) = (AtomicUsize::new(0), by_dir.values().map(Vec::len).sum());
    let write_dir = |(parent, leaves): (&RepoPath, &Vec<&NodeChange>)| -> Result<()> {
        let dir = writer.root.make_dirs(parent.as_str()).at(at(parent))?;
        leaves.iter().try_for_each(|change| writer.place(&dir, change).at(at(&change.path)))?;
        progress(done.fetch_add(leaves.len(), Ordering::Relaxed) + leaves.len(), total);
        Ok(())
    };

    if few {
        by_dir.iter().try_for_each(write_dir)?;
        let parents = changes.iter().map(|change| change.path.parent());
        for path in parents.chain(new_dirs.map(|change| change.path.clone())).collect::<BTreeSet<_>>() {
            writer
                .root
                .dir_if_real(path.as_str())
                .and_then(|dir| dir.map_or(Ok(()), |dir| dir.sync()))
                .at(at(&path))?;
        }
    } else {
        by_dir.par_iter().try_for_each(write_dir)?;
        writer.root.sync_filesystem().at(&source.root)?;
    }
    let displaced = writer.displaced.into_inner();
    if !displaced.is_empty() {
        source.in_records("displaced", |records| records.sync_filesystem())?;
    }
    Ok(displaced)
}

struct Writer<'a> {
    source: &'a Directory,
    store: &'a Store,
    root: Dir,
    few: bool,
    was_checked: bool,
    keep_in: String,
    displaced: Mutex<Vec<Displaced>>,
}

/// The same for each attempt at a path, so that a retry finds what a crash left.
fn temporary_name(path: &RepoPath) -> String {
    format!("{TEMPORARY}{}", hex::encode(&Hash::of(path.name()).0[..8]))
}

impl Writer<'_> {
    /// Frees a path that is to be a directory or nothing.
    fn clear(&self, change: &NodeChange) -> io::Result<()> {
        let Some(dir) = self.root.dir_if_real(change.path.parent().as_str())? else { return Ok(()) };
        let (name, temporary) = (change.path.name(), temporary_name(&change.path));
        self.dispose(&dir, &temporary, change)?;
        match dir.stat(name.as_bytes())?.as_ref().map(file_type) {
            None => Ok(()),
            Some(SFlag::S_IFDIR) if change.new.is_some() => Ok(()),
            Some(SFlag::S_IFDIR) => dir.remove_dir(name).map(drop),
            Some(_) => {
                dir.rename(name, &dir, &temporary, RenameFlags::RENAME_NOREPLACE)?;
                self.dispose(&dir, &temporary, change)
            }
        }
    }

    fn place(&self, dir: &Dir, change: &NodeChange) -> io::Result<()> {
        let (name, temporary) = (change.path.name(), temporary_name(&change.path));
        let existing = if change.old.is_some() || !self.was_checked { dir.stat(name.as_bytes())? } else { None };
        let mut written = self.write(dir, &temporary, change, existing);
        if written.as_ref().is_err_and(|error| errno(error) == Errno::EEXIST) {
            self.dispose(dir, &temporary, change)?;
            written = self.write(dir, &temporary, change, existing);
        }
        failpoint("materialize.file_ready");
        let exchanged = written.and_then(|()| match dir.rename(&temporary, dir, name, RenameFlags::RENAME_NOREPLACE) {
            Err(error) if errno(&error) == Errno::EEXIST => {
                dir.rename(&temporary, dir, name, RenameFlags::RENAME_EXCHANGE).map(|()| true)
            }
            other => other.map(|()| false),
        });
        failpoint("materialize.file_exchanged");
        match exchanged {
            Ok(true) => self.dispose(dir, &temporary, change),
            Ok(false) => Ok(()),
            Err(error) => dir.unlink(&temporary).and(Err(error)),
        }
    }

    fn write(&self, dir: &Dir, name: &str, change: &NodeChange, existing: Option<FileStat>) -> io::Result<()> {
        let (content, executable) = match &change.new {
            Some(Node::File { content, executable }) => (content, *executable),
            Some(Node::Symlink(target)) => return dir.symlink(name, target),
            _ => return Ok(()),
        };
        let mut file = dir.create(name, if executable { 0o777 } else { 0o666 })?;
        // A person's file keeps its owner and permissions: a private one must not become public by being edited.
        if let Some(old) = existing.filter(|old| file_type(old) == SFlag::S_IFREG) {
            // Only root may give a file away. For anyone else it is theirs from now on.
            let _ = std::os::unix::fs::fchown(&file, Some(old.st_uid), Some(old.st_gid));
            file.set_permissions(Permissions::from_mode(with_executable(old.st_mode & 0o777, executable)))?;
        }
        self.store.copy_to(content, &mut file)?;
        if self.few { file.sync_all() } else { Ok(()) }
    }

    /// Removes what lies under a temporary name if the store has it, and otherwise moves it to safety.
    fn dispose(&self, dir: &Dir, temporary: &str, change: &NodeChange) -> io::Result<()> {
        let Some(kind) = dir.stat(temporary.as_bytes())?.as_ref().map(file_type) else { return Ok(()) };
        let Change { old, new, path } = change.change();
        match kind {
            SFlag::S_IFDIR if dir.remove_dir(temporary)? => return Ok(()),
            SFlag::S_IFDIR => {}
            _ if dir.holds(temporary, [old.as_ref(), new.as_ref()])? => return dir.unlink(temporary),
            _ => {}
        }
        let key = format!("{}/{path}", self.keep_in);
        let safe = self.source.in_records(&key, |records| records.make_dirs(super::split(&key).0))?;
        let mut kept_at = self.source.records_path().join(&key);
        match dir.rename(temporary, &safe, path.name(), RenameFlags::RENAME_NOREPLACE) {
            Ok(()) => {}
            Err(error) if errno(&error) == Errno::EXDEV && kind == SFlag::S_IFREG => {
                let mut copy = safe.create(path.name(), 0o600)?;
                io::copy(&mut dir.file(temporary)?, &mut copy)?;
                copy.sync_all()?;
                dir.unlink(temporary)?;
            }
            Err(error) if errno(&error) == Errno::EXDEV && kind == SFlag::S_IFLNK => {
                safe.symlink(path.name(), &dir.read_link(temporary)?)?;
                dir.unlink(temporary)?;
            }
            Err(_) => {
                let beside = format!("displaced-{}", hex::encode(random_bytes::<8>()));
                dir.rename(temporary, dir, &beside, RenameFlags::RENAME_NOREPLACE)?;
                kept_at = self.source.root.join(path.parent().join(&beside).as_str());
            }
        }
        self.displaced.lock().push(Displaced { path, kept_at: kept_at.display().to_string() });
        Ok(())
    }
}
