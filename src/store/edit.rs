//! Applies changes to a tree, and makes the pieces that change with it.
//!
//! Each change says what it replaces. That one check is also the rebase: changes made on an older commit apply to
//! the head exactly when nobody has touched their paths since.

use super::change::{Branch, branches};
use super::object::ObjectRef;
use super::reader::Store;
use super::split::{NewPieces, UNSPLIT};
use super::tree::{Child, Node, Slice, slice_for};
use super::{Change, Entry};
use crate::base::limits;
use crate::{Code, Error, RepoPath, Result};

pub(crate) struct Edit {
    pub change: Change,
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
    pub pieces: NewPieces,
}

/// `edits` must be in tree order, with each path once. The caller sees to it that the store has each new file's content.
pub(crate) fn apply(store: &Store, root: Option<ObjectRef>, edits: &[Edit]) -> Result<Edited> {
    let mut editor = Editor { store, pieces: NewPieces::default() };
    let root = editor.edit_dir(root, edits, 0)?;
    Ok(Edited { root, pieces: editor.pieces })
}

struct Editor<'a> {
    store: &'a Store,
    pieces: NewPieces,
}

/// Neighbouring leaves of a directory, after an edit.
enum Stretch<'a> {
    Untouched(&'a [Slice]),
    Edited(Vec<Child>),
}

/// Says which leaves must be read. One whose first name may go joins the one before, and a small directory is not cut.
fn touched(leaves: &[Slice], branches: &[Branch<'_, Edit>]) -> Vec<bool> {
    let may_be_small = leaves.iter().map(|leaf| leaf.children as usize).sum::<usize>() <= UNSPLIT + branches.len();
    let mut is_touched = vec![may_be_small; leaves.len()];
    for branch in branches.iter().filter(|_| !may_be_small) {
        let position = slice_for(leaves, branch.name);
        is_touched[position] = true;
        if leaves[position].first == branch.name {
            is_touched[position.saturating_sub(1)] = true;
        }
    }
    is_touched
}

fn overtaken(path: &RepoPath) -> Error {
    Error::new(Code::StaleBase, format!("`{path}` was changed by another commit")).with("path", path)
}

impl Editor<'_> {
    fn edit_dir(&mut self, dir: Option<ObjectRef>, edits: &[Edit], depth: usize) -> Result<Option<ObjectRef>> {
        if edits.is_empty() {
            return Ok(dir);
        }
        let (leaves, branches) = (self.store.leaves(dir)?, branches(edits, depth).collect::<Vec<_>>());
        let is_touched = if leaves.is_empty() { vec![true] } else { touched(&leaves, &branches) };
        let (mut stretches, mut count, mut is_changed) = (Vec::new(), 0, false);
        let (mut later_leaves, mut later_branches) = (leaves.as_slice(), branches.as_slice());
        for flags in is_touched.chunk_by(|a, b| a == b) {
            let own_leaves = later_leaves.split_off(..flags.len()).unwrap_or_default();
            if !flags[0] {
                count += own_leaves.iter().map(|leaf| leaf.children as usize).sum::<usize>();
                stretches.push(Stretch::Untouched(own_leaves));
                continue;
            }
            let is_own = |branch: &Branch<'_, Edit>| later_leaves.first().is_none_or(|next| branch.name < &*next.first);
            let own_branches = later_branches.split_off(..later_branches.partition_point(is_own)).unwrap_or_default();
            let before = self.store.children_of(own_leaves)?;
            let children = self.edit_children(&before.0, own_branches, depth)?;
            is_changed |= children != before.0;
            count += children.len();
            stretches.push(Stretch::Edited(children));
        }
        if !is_changed {
            return Ok(dir);
        }
        limits::check("entries in one directory", count, limits::DIRECTORY_ENTRIES)?;

        let mut leaves = Vec::new();
        for stretch in stretches {
            match stretch {
                Stretch::Untouched(kept) => leaves.extend_from_slice(kept),
                Stretch::Edited(children) if (1..=UNSPLIT).contains(&count) => {
                    leaves.push(self.pieces.add_leaf(&children)?)
                }
                Stretch::Edited(children) => leaves.extend(self.pieces.add_leaves(&children)?),
            }
        }
        self.pieces.join(leaves)
    }

    fn edit_children(&mut self, before: &[Child], branches: &[Branch<'_, Edit>], depth: usize) -> Result<Vec<Child>> {
        let (mut rest, mut children) = (before.iter().peekable(), Vec::with_capacity(before.len()));
        for branch in branches {
            children.extend(std::iter::from_fn(|| rest.next_if(|child| child.name.as_str() < branch.name)).cloned());
            let old = rest.next_if(|child| child.name == branch.name);
            let node = self.edit_child(old.map(|child| &child.node), branch, depth)?;
            children.extend(node.map(|node| Child { name: branch.name.to_owned(), node }));
        }
        children.extend(rest.cloned());
        Ok(children)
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
        match wanted {
            Some(Entry::Dir) => Ok(Some(Node::Dir(subtree))),
            _ if subtree.is_some() => Err(overtaken(&first.change.path)),
            None => Ok(None),
            Some(Entry::Symlink { target }) => Ok(Some(Node::Symlink(target.clone()))),
            Some(Entry::File { hash, size, executable }) => {
                Ok(Some(Node::File { content: ObjectRef::new(*hash, *size), executable: *executable }))
            }
        }
    }
}
