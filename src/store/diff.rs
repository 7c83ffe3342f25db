//! The difference between two trees, at a cost that follows the difference.

use super::Change;
use super::object::ObjectRef;
use super::reader::Store;
use super::tree::Node;
use crate::{RepoPath, Result};

/// A change, with each side as the store has it.
#[derive(Clone, Debug)]
pub struct NodeChange {
    pub path: RepoPath,
    pub old: Option<Node>,
    pub new: Option<Node>,
}

impl NodeChange {
    pub fn change(&self) -> Change {
        let entry = |node: &Option<Node>| node.as_ref().map(Node::entry);
        Change { path: self.path.clone(), old: entry(&self.old), new: entry(&self.new) }
    }
}

/// Decides which nodes exist for a reader.
pub trait View {
    fn sees(&self, store: &Store, path: &RepoPath, node: &Node) -> Result<bool>;
}

pub struct Everything;

impl View for Everything {
    fn sees(&self, _: &Store, _: &RepoPath, _: &Node) -> Result<bool> {
        Ok(true)
    }
}

impl Store {
    /// Gives the changes at and beneath `within` as `view` sees them, in tree order.
    pub fn diff(
        &self,
        view: &dyn View,
        old: Option<ObjectRef>,
        new: Option<ObjectRef>,
        within: &RepoPath,
    ) -> Result<Vec<NodeChange>> {
        let mut changes = Vec::new();
        let mut keep = |change| {
            changes.push(change);
            Ok(true)
        };
        self.walk_diff(view, old, new, within, None, &mut keep)?;
        Ok(changes)
    }

    /// Works like [`Self::diff`], but it hands the changes that come after the path `after` to `visit`, one at a time,
    /// for as long as that gives `true`. Says whether it got to the end.
    pub(crate) fn walk_diff(
        &self,
        view: &dyn View,
        old: Option<ObjectRef>,
        new: Option<ObjectRef>,
        within: &RepoPath,
        after: Option<&RepoPath>,
        visit: &mut dyn FnMut(NodeChange) -> Result<bool>,
    ) -> Result<bool> {
        let (old, new) = (self.find(old, within)?, self.find(new, within)?);
        Walk { store: self, view, after, visit }.nodes(within.clone(), old.as_ref(), new.as_ref())
    }
}

struct Walk<'a> {
    store: &'a Store,
    view: &'a dyn View,
    after: Option<&'a RepoPath>,
    visit: &'a mut dyn FnMut(NodeChange) -> Result<bool>,
}

impl Walk<'_> {
    fn nodes(&mut self, path: RepoPath, old: Option<&Node>, new: Option<&Node>) -> Result<bool> {
        let is_passed = self.after.is_some_and(|after| path <= *after);
        if is_passed && !self.after.is_some_and(|after| after.is_within(&path)) {
            return Ok(true);
        }
        let is_seen = |node: Option<&Node>| node.map_or(Ok(false), |node| self.view.sees(self.store, &path, node));
        let (old, new) = (if is_seen(old)? { old } else { None }, if is_seen(new)? { new } else { None });
        if !is_passed && old.map(Node::entry) != new.map(Node::entry) {
            let change = NodeChange { path: path.clone(), old: old.cloned(), new: new.cloned() };
            if !(self.visit)(change)? {
                return Ok(false);
            }
        }
        let (old, new) = (old.and_then(Node::subtree), new.and_then(Node::subtree));
        if old == new {
            return Ok(true);
        }
        let [old, new] = self.store.unshared_children([old, new])?;
        let (mut old, mut new) = (old.0.iter().peekable(), new.0.iter().peekable());
        while let Some(name) = old.peek().into_iter().chain(new.peek()).map(|&child| &child.name).min() {
            let before = old.next_if(|child| child.name == *name).map(|child| &child.node);
            let after = new.next_if(|child| child.name == *name).map(|child| &child.node);
            if before != after && !self.nodes(path.join(name), before, after)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
