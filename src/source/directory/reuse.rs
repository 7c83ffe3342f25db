//! Spares a commit from writing a file's bytes again when only its name or its mode changes.
//!
//! All of this is a short cut. Wherever it cannot be taken, the file is written as any other is.

use std::collections::{HashMap, HashSet};
use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::SystemTime;

use crate::RepoPath;
use crate::base::beneath::{Dir, with_executable};
use crate::source::scan::Folder;
use crate::store::Entry;
use crate::store::diff::NodeChange;
use crate::store::tree::Node;

fn file_entry(node: &Option<Node>) -> Option<Entry> {
    node.as_ref().map(Node::entry).filter(|entry| matches!(entry, Entry::File { .. }))
}

/// Links each file that goes away to the `incoming` name of a new path that is to hold the same. Gives the positions of
/// the changes that have such a link.
pub(super) fn link_moved(root: &Dir, changes: &[NodeChange], incoming: fn(&RepoPath) -> String) -> HashSet<usize> {
    let mut leaving = HashMap::<Entry, Vec<&RepoPath>>::new();
    for change in changes.iter().filter(|change| change.new.is_none()) {
        if let Some(entry) = file_entry(&change.old) {
            leaving.entry(entry).or_default().push(&change.path);
        }
    }
    let link = |from: &RepoPath, to: &RepoPath| {
        root.dir(from.parent().as_str())?.link(from.name(), &root.make_dirs(to.parent().as_str())?, &incoming(to))
    };
    let mut linked = HashSet::new();
    for (position, change) in changes.iter().enumerate().filter(|(_, change)| change.old.is_none()) {
        let from = file_entry(&change.new).and_then(|entry| leaving.get_mut(&entry)?.pop());
        if from.is_some_and(|from| link(from, &change.path).is_ok()) {
            linked.insert(position);
        }
    }
    linked
}

/// Opens `name` if it holds `entry` and has no other name, through which a change to it would show.
fn open_if_sole(dir: &Dir, name: &str, entry: &Entry) -> io::Result<Option<File>> {
    let file = dir.file(name)?;
    Ok((file.metadata()?.nlink() == 1 && dir.holds_entry(name, entry)?).then_some(file))
}

/// Gives the linked file, if its old name has gone and it is still what the change wants.
pub(super) fn take_linked(dir: &Dir, incoming: &str, change: &NodeChange) -> Option<File> {
    let file = open_if_sole(dir, incoming, &file_entry(&change.new)?).ok()??;
    // A build tool must see that this path has changed.
    file.set_modified(SystemTime::now()).ok().map(|()| file)
}

/// Gives the file, if the change is one of mode alone and has been made in place.
pub(super) fn change_mode(dir: &Dir, change: &NodeChange) -> Option<File> {
    let Some(Node::File { content, executable }) = change.new else { return None };
    let old = file_entry(&change.old).filter(|old| old.version() == Some(content.hash))?;
    let file = open_if_sole(dir, change.path.name(), &old).ok()??;
    let mode = with_executable(file.metadata().ok()?.mode() & 0o777, executable);
    file.set_permissions(Permissions::from_mode(mode)).ok().map(|()| file)
}
