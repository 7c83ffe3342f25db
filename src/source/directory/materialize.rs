//! Writes commits out as plain files, without taking out anything that a person put there.
//!
//! A path is changed only while it holds what the commit replaces. Even then it is not overwritten: it is exchanged
//! with a temporary name and looked at afterwards, so that an edit which races the write is kept too.
//!
//! New files reach the disk before they take their names. Otherwise power loss could leave empty ones, which the next
//! attempt would take for outside edits.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::errno::Errno;
use nix::fcntl::RenameFlags;
use nix::sys::stat::SFlag;
use parking_lot::Mutex;
use rayon::prelude::*;

use super::displace::Displacer;
use super::exchange::{Exchange, Taken};
use super::progress_log::ProgressLog;
use super::{Directory, reuse};
use crate::base::beneath::{Dir, errno, file_type, with_executable};
use crate::base::error::Context;
use crate::base::failpoint::failpoint;
use crate::base::hash::Hash;
use crate::base::path::TEMPORARY;
use crate::base::sparse;
use crate::source::scan::Folder;
use crate::source::{Purpose, Writing};
use crate::store::Change;
use crate::store::diff::NodeChange;
use crate::store::tree::Node;
use crate::{Error, RepoPath, Result};

/// Up to this many changes are synced one by one, on one thread. For more, syncing the whole disk is quicker.
const FEW: usize = 64;

/// A change, with its position in the commit's list.
type Step<'a> = (usize, &'a NodeChange);

/// A path that cannot be written does not keep the others from it. The first such failure is returned at the end.
pub(super) fn run(source: &Directory, changes: &[NodeChange], writing: &Writing<'_>) -> Result<()> {
    let (log, is_retry) = match writing.purpose {
        Purpose::Commit { commit, is_retry } => (ProgressLog::open(source, commit, is_retry), is_retry),
        Purpose::Discard(_) => (ProgressLog::default(), false),
    };
    let root = source.root_dir()?;
    let linked = if is_retry { HashSet::new() } else { reuse::link_moved(&root, changes, incoming_name) };
    let writer = FileWriter {
        source,
        writing,
        displacer: Displacer { source, writing },
        root,
        linked,
        log,
        few: changes.len() <= FEW,
        is_retry,
        failure: Mutex::default(),
    };
    if is_retry {
        for change in changes {
            writer.attempt(&change.path, || writer.clear_leftovers(change));
        }
    }
    for step in changes.iter().enumerate().rev() {
        writer.attempt(&step.1.path, || writer.remove(step));
    }
    failpoint("materialize.cleared");

    let mut by_dir = BTreeMap::<RepoPath, Vec<Step<'_>>>::new();
    for step @ (_, change) in changes.iter().enumerate() {
        match change.new {
            Some(Node::Dir(_)) => _ = writer.attempt(&change.path, || writer.make_dir(step)),
            Some(_) => by_dir.entry(change.path.parent()).or_default().push(step),
            None => {}
        }
    }
    writer.write_files(by_dir.into_iter().collect());
    writer.sync(changes)?;
    writer.failure.into_inner().map_or(Ok(()), Err)
}

struct FileWriter<'a> {
    source: &'a Directory,
    writing: &'a Writing<'a>,
    displacer: Displacer<'a>,
    root: Dir,
    /// These changes move a file, which has its incoming name already.
    linked: HashSet<usize>,
    log: ProgressLog,
    few: bool,
    is_retry: bool,
    failure: Mutex<Option<Error>>,
}

/// Whatever has this name is a person's or a commit's, and is looked at before it goes. Each attempt uses the same.
fn outgoing_name(path: &RepoPath) -> String {
    format!("{TEMPORARY}{}", hex::encode(&Hash::of(path.name()).0[..8]))
}

/// Whatever has this name was written here, perhaps only in part.
fn incoming_name(path: &RepoPath) -> String {
    outgoing_name(path) + "-new"
}

fn is_leaf(node: &Option<Node>) -> bool {
    matches!(node, Some(Node::File { .. } | Node::Symlink(_)))
}

impl FileWriter<'_> {
    fn attempt<T>(&self, path: &RepoPath, work: impl FnOnce() -> io::Result<T>) -> Option<T> {
        match work().at(self.source.root.join(path.as_str())) {
            Ok(value) => Some(value),
            Err(error) => {
                self.failure.lock().get_or_insert(error);
                None
            }
        }
    }

    fn is_discarding(&self) -> bool {
        matches!(self.writing.purpose, Purpose::Discard(_))
    }

    fn leave(&self, path: &RepoPath) {
        self.writing.outside.lock().drifted.push(path.clone());
    }

    /// What an earlier attempt has replaced once is a person's doing if it is back.
    fn may_replace(&self, dir: &Dir, (position, change): Step<'_>) -> io::Result<bool> {
        if self.is_discarding() {
            return Ok(true);
        }
        match &change.old {
            Some(old) if is_leaf(&change.old) && !self.log.was_made(position) => {
                dir.holds_entry(change.path.name(), &old.entry())
            }
            _ => Ok(false),
        }
    }

    fn clear_leftovers(&self, change: &NodeChange) -> io::Result<()> {
        let Some(dir) = self.root.dir_if_real(change.path.parent().as_str())? else { return Ok(()) };
        self.displacer.report_earlier(&dir, &change.path)?;
        if dir.stat(incoming_name(&change.path).as_bytes())?.is_some() {
            dir.unlink(&incoming_name(&change.path))?;
        }
        self.with_exchange(&dir, change, |exchange, keep| exchange.dispose(keep))
    }

    /// Calls `work` with the change's outgoing name, and with the way to keep a person's file that turns up there.
    fn with_exchange<T>(
        &self,
        dir: &Dir,
        change: &NodeChange,
        work: impl FnOnce(&Exchange<'_>, &dyn Fn(Taken) -> io::Result<()>) -> T,
    ) -> T {
        let (outgoing, Change { path, old, new }) = (outgoing_name(&change.path), change.change());
        let exchange = Exchange { scratch: dir, temporary: &outgoing, expected: [old.as_ref(), new.as_ref()] };
        work(&exchange, &|taken| self.displacer.keep(dir, &outgoing, &path, taken))
    }

    /// Takes away what cannot be exchanged with its successor: a directory, or a file that no file follows.
    fn remove(&self, step @ (position, change): Step<'_>) -> io::Result<()> {
        let (name, was_dir) = (change.path.name(), matches!(change.old, Some(Node::Dir(_))));
        if is_leaf(&change.new) && !was_dir {
            return Ok(());
        }
        let Some(dir) = self.root.dir_if_real(change.path.parent().as_str())? else { return Ok(()) };
        match dir.stat(name.as_bytes())?.as_ref().map(file_type) {
            None => {}
            Some(SFlag::S_IFDIR) if matches!(change.new, Some(Node::Dir(_))) => {}
            // A directory stays while it holds a person's untracked files.
            Some(SFlag::S_IFDIR) if self.is_discarding() || (was_dir && !self.log.was_made(position)) => {
                dir.remove_dir(name)?;
            }
            Some(_) if self.may_replace(&dir, step)? => {
                self.with_exchange(&dir, change, |exchange, keep| exchange.remove(&dir, name, keep))?;
            }
            Some(_) if change.new.is_none() => self.leave(&change.path),
            Some(_) => {}
        }
        if change.new.is_none() {
            self.log.note(position);
        }
        Ok(())
    }

    /// Gives `None` if a person's file or symlink is in the way.
    fn make_dirs(&self, path: &RepoPath) -> io::Result<Option<Dir>> {
        match self.root.make_dirs(path.as_str()) {
            Err(error) if matches!(errno(&error), Errno::ENOTDIR | Errno::ELOOP) => Ok(None),
            made => made.map(Some),
        }
    }

    fn make_dir(&self, (position, change): Step<'_>) -> io::Result<()> {
        if !self.log.was_made(position) && self.make_dirs(&change.path)?.is_none() {
            self.leave(&change.path);
        }
        self.log.note(position);
        Ok(())
    }

    fn write_files(&self, mut by_dir: Vec<(RepoPath, Vec<Step<'_>>)>) {
        let (done, total) = (AtomicUsize::new(0), by_dir.iter().map(|(_, steps)| steps.len()).sum());
        let prepare = |(parent, steps): &mut (RepoPath, Vec<Step<'_>>)| {
            let count = steps.len();
            self.prepare_dir(parent, steps);
            (self.writing.progress)(done.fetch_add(count, Ordering::Relaxed) + count, total);
        };
        if self.few {
            by_dir.iter_mut().for_each(prepare);
            for (parent, steps) in &by_dir {
                self.install_dir(parent, steps, true);
            }
        } else {
            by_dir.par_iter_mut().for_each(prepare);
            let is_durable = self.attempt(&RepoPath::root(), || self.root.sync_filesystem()).is_some();
            by_dir.par_iter().for_each(|(parent, steps)| self.install_dir(parent, steps, is_durable));
        }
    }

    /// Writes the new files of one directory under temporary names, and leaves in `steps` those that it wrote.
    fn prepare_dir(&self, parent: &RepoPath, steps: &mut Vec<Step<'_>>) {
        let is_needed = steps.iter().any(|(position, change)| change.old.is_none() && !self.log.was_made(*position));
        let open = || if is_needed { self.make_dirs(parent) } else { self.root.dir_if_real(parent.as_str()) };
        match self.attempt(parent, open) {
            Some(Some(dir)) => {
                steps.retain(|step| self.attempt(&step.1.path, || self.prepare(&dir, *step)) == Some(true))
            }
            Some(None) => {
                for (_, change) in steps.drain(..) {
                    self.leave(&change.path);
                }
            }
            None => steps.clear(),
        }
    }

    fn prepare(&self, dir: &Dir, (position, change): Step<'_>) -> io::Result<bool> {
        if self.is_retry && self.is_made(dir, change)? {
            self.log.note(position);
            return Ok(false);
        }
        if self.log.was_made(position) {
            self.leave(&change.path);
            return Ok(false);
        }
        if let Some(file) = reuse::change_mode(dir, change) {
            self.sync_if_few(&file)?;
            self.log.note(position);
            return Ok(false);
        }
        let incoming = incoming_name(&change.path);
        if self.linked.contains(&position)
            && let Some(file) = reuse::take_linked(dir, &incoming, change)
        {
            return self.sync_if_few(&file).map(|()| true);
        }
        let mut written = self.write(dir, &incoming, change);
        if written.as_ref().is_err_and(|error| errno(error) == Errno::EEXIST) {
            written = dir.unlink(&incoming).and_then(|()| self.write(dir, &incoming, change));
        }
        written.inspect_err(|_| _ = dir.unlink(&incoming))?;
        failpoint("materialize.file_ready");
        Ok(true)
    }

    fn is_made(&self, dir: &Dir, change: &NodeChange) -> io::Result<bool> {
        change.new.as_ref().map_or(Ok(false), |new| dir.holds_entry(change.path.name(), &new.entry()))
    }

    fn write(&self, dir: &Dir, name: &str, change: &NodeChange) -> io::Result<()> {
        let (content, executable) = match &change.new {
            Some(Node::File { content, executable }) => (content, *executable),
            Some(Node::Symlink(target)) => return dir.symlink(name, target),
            _ => return Ok(()),
        };
        let file = dir.create(name, if executable { 0o777 } else { 0o666 })?;
        // A person's file keeps its owner and permissions: a private one must not become public by being edited.
        if (change.old.is_some() || self.is_discarding())
            && let Some(old) = dir.stat(change.path.name().as_bytes())?.filter(|old| file_type(old) == SFlag::S_IFREG)
        {
            // Only root may give a file away. For anyone else it is theirs from now on.
            let _ = std::os::unix::fs::fchown(&file, Some(old.st_uid), Some(old.st_gid));
            file.set_permissions(Permissions::from_mode(with_executable(old.st_mode & 0o777, executable)))?;
        }
        sparse::fill(&file, |out| Ok(self.writing.store.copy_to(content, out)?))?;
        self.sync_if_few(&file)
    }

    fn sync_if_few(&self, file: &File) -> io::Result<()> {
        if self.few { file.sync_all() } else { Ok(()) }
    }

    fn install_dir(&self, parent: &RepoPath, steps: &[Step<'_>], is_durable: bool) {
        let Some(dir) = self.attempt(parent, || self.root.dir_if_real(parent.as_str())) else { return };
        for step @ (position, change) in steps.iter().copied() {
            let Some(dir) = &dir else {
                self.leave(&change.path);
                continue;
            };
            if is_durable && self.attempt(&change.path, || self.install(dir, step)).is_some() {
                self.log.note(position);
            } else {
                // The next attempt removes it if this cannot.
                let _ = dir.unlink(&incoming_name(&change.path));
            }
        }
    }

    fn install(&self, dir: &Dir, step @ (_, change): Step<'_>) -> io::Result<()> {
        let (name, incoming) = (change.path.name(), incoming_name(&change.path));
        if !is_leaf(&change.old) {
            match dir.rename(&incoming, dir, name, RenameFlags::RENAME_NOREPLACE) {
                Err(error) if errno(&error) == Errno::EEXIST => {}
                created => return created,
            }
        }
        if !self.may_replace(dir, step)? {
            if !self.is_made(dir, change)? {
                self.leave(&change.path);
            }
            return dir.unlink(&incoming);
        }
        let is_replaced = self.with_exchange(dir, change, |exchange, keep| {
            // A discard that died may have left a person's file under the outgoing name.
            exchange.dispose(keep)?;
            dir.rename(&incoming, dir, exchange.temporary, RenameFlags::RENAME_NOREPLACE)?;
            failpoint("materialize.file_checked");
            exchange.replace(dir, name, keep)
        })?;
        if !is_replaced {
            self.leave(&change.path);
        }
        Ok(())
    }

    fn sync(&self, changes: &[NodeChange]) -> Result<()> {
        if !self.few || !self.writing.outside.lock().displaced.is_empty() {
            return self.root.sync_filesystem().at(&self.source.root);
        }
        let mut dirs = BTreeSet::new();
        for change in changes {
            dirs.insert(change.path.parent());
            if matches!(change.new, Some(Node::Dir(_))) {
                dirs.insert(change.path.clone());
            }
        }
        for path in dirs {
            self.attempt(&path, || self.root.dir_if_real(path.as_str())?.map_or(Ok(()), |dir| dir.sync()));
        }
        Ok(())
    }
}
