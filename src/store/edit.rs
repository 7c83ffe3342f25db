//! Applies changes to a tree, and writes the trees that result into one pack.
//!
//! Each change says what it replaces. That one check is also the rebase: changes made on an older commit apply to
//! the head exactly when nobody has touched their paths since.

use super::change::{Branch, branches};
use super::object::{self, HEADER, ObjectRef, Placement};
use super::reader::Store;
use super::tree::{Child, Node, Tree};
use super::{Change, Entry};
use crate::base::ids::CommitId;
use crate::base::limits;
use crate::{Code, Error, RepoPath, Result};

pub(crate) struct Edit {
    pub change: Change,
    /// This is where the new bytes are, when the change leaves a file.
    pub content: Option<ObjectRef>,
    /// Lets a directory stay when it still has children, as those outside the author's scope.
    pub only_if_empty: bool,
}

impl AsRef<Change> for Edit {
    fn as_ref(&self) -> &Change {
        &self.change
    }
}

pub(crate) struct Edited {
    pub root: Option<ObjectRef>,
    pub pack: Vec<u8>,
}

/// `edits` must be in tree order, with each path once.
pub(crate) fn apply(
    store: &Store,
    root: Option<ObjectRef>,
    edits: &[Edit],
    commit: CommitId,
    height: u64,
) -> Result<Edited> {
    let mut editor = Editor { store, commit, height, pack: HEADER.to_vec() };
    let root = editor.edit_dir(root, edits, 0)?;
    Ok(Edited { root, pack: editor.pack })
}

struct Editor<'a> {
    store: &'a Store,
    commit: CommitId,
    height: u64,
    pack: Vec<u8>,
}

fn overtaken(path: &RepoPath) -> Error {
    Error::new(Code::StaleBase, format!("`{path}` was changed by another commit")).with("path", path)
}

impl Editor<'_> {
    fn edit_dir(&mut self, dir: Option<ObjectRef>, edits: &[Edit], depth: usize) -> Result<Option<ObjectRef>> {
        if edits.is_empty() {
            return Ok(dir);
        }
        let before = self.store.tree(dir)?;
        let mut rest = before.0.iter().peekable();
        let mut children = Vec::with_capacity(before.0.len());
        for branch in branches(edits, depth) {
            children.extend(std::iter::from_fn(|| rest.next_if(|child| child.name.as_str() < branch.name)).cloned());
            let old = rest.next_if(|child| child.name == branch.name);
            let node = self.edit_child(old.map(|child| &child.node), &branch, depth)?;
            children.extend(node.map(|node| match old {
                Some(old) if old.node == node => old.clone(),
                _ => Child { name: branch.name.to_owned(), node, changed_at: self.height },
            }));
        }
        children.extend(rest.cloned());
        if children == before.0 {
            return Ok(dir);
        }
        limits::check("entries in one directory", children.len(), limits::DIRECTORY_ENTRIES)?;
        if children.is_empty() {
            return Ok(None);
        }
        let mut bytes = Tree(children).encode()?;
        let (size, offset) = (bytes.len() as u64, self.pack.len() as u64);
        let hash = object::seal(&mut bytes);
        self.pack.extend(bytes);
        Ok(Some(ObjectRef { hash, size, place: Placement::Trees { commit: self.commit, offset } }))
    }

    fn edit_child(&mut self, old: Option<&Node>, branch: &Branch<'_, Edit>, depth: usize) -> Result<Option<Node>> {
        let found = old.map(Node::entry);
        let subtree = self.edit_dir(old.and_then(Node::subtree), branch.beneath, depth + 1)?;
        let wanted = match branch.own {
            Some(Edit { change, .. }) if found != change.old && found != change.new => {
                return Err(overtaken(&change.path));
            }
            Some(edit) if edit.only_if_empty && subtree.is_some() => &found,
            Some(edit) => &edit.change.new,
            None => &found,
        };
        let Some(first) = branch.own.or(branch.beneath.first()) else { return Ok(old.cloned()) };
        match (wanted, branch.own.and_then(|edit| edit.content)) {
            (Some(Entry::Dir), _) => Ok(Some(Node::Dir(subtree))),
            _ if subtree.is_some() => Err(overtaken(&first.change.path)),
            _ if *wanted == found => Ok(old.cloned()),
            (None, _) => Ok(None),
            (Some(Entry::Symlink { target }), _) => Ok(Some(Node::Symlink(target.clone()))),
            (Some(Entry::File { executable, .. }), Some(content)) => {
                Ok(Some(Node::File { content, executable: *executable }))
            }
            (Some(Entry::File { .. }), None) => Err(Error::invalid(format!("`{}` has no content", first.change.path))),
        }
    }
}
