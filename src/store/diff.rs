//! The difference between two trees, at a cost that follows the difference.

use super::Change;
use super::object::ObjectRef;
use super::reader::Store;
use super::tree::Node;
use crate::{RepoPath, Result};

/// A change, with the place of each side's content.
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
    /// The changes at and beneath `within` as `view` sees them, in tree order.
    pub fn diff(
        &self,
        view: &dyn View,
        old: Option<ObjectRef>,
        new: Option<ObjectRef>,
        within: &RepoPath,
    ) -> Result<Vec<NodeChange>> {
        let mut changes = Vec::new();
        let (old, new) = (self.find(old, within)?, self.find(new, within)?);
        self.diff_nodes(view, within.clone(), old.as_ref(), new.as_ref(), &mut changes)?;
        Ok(changes)
    }

    fn diff_nodes(
        &self,
        view: &dyn View,
        path: RepoPath,
        old: Option<&Node>,
        new: Option<&Node>,
        out: &mut Vec<NodeChange>,
    ) -> Result<()> {
        let is_seen = |node: Option<&Node>| node.map_or(Ok(false), |node| view.sees(self, &path, node));
        let (old, new) = (if is_seen(old)? { old } else { None }, if is_seen(new)? { new } else { None });
        if old.map(Node::entry) != new.map(Node::entry) {
            out.push(NodeChange { path: path.clone(), old: old.cloned(), new: new.cloned() });
        }
        let (old, new) = (old.and_then(Node::subtree), new.and_then(Node::subtree));
        if old == new {
            return Ok(());
        }
        let (old, new) = (self.tree(old)?, self.tree(new)?);
        let (mut old, mut new) = (old.0.iter().peekable(), new.0.iter().peekable());
        while let Some(name) = old.peek().into_iter().chain(new.peek()).map(|&child| &child.name).min() {
            let before = old.next_if(|child| child.name == *name).map(|child| &child.node);
            let after = new.next_if(|child| child.name == *name).map(|child| &child.node);
            if before != after {
                self.diff_nodes(view, path.join(name), before, after, out)?;
            }
        }
        Ok(())
    }
}
