//! Walks all that some trees lead to, and meets each piece and each content once however many trees share it.

use std::collections::HashSet;

use super::content;
use super::files::is_damage;
use super::object::ObjectRef;
use super::reader::Store;
use super::tree::{Node, Piece};
use crate::Result;
use crate::base::hash::Hash;

pub(crate) enum Reached {
    Piece(ObjectRef),
    Content(ObjectRef),
}

#[derive(Default)]
pub(crate) struct Reach {
    pieces: HashSet<Hash>,
    contents: HashSet<Hash>,
    /// What cannot be read is passed over, with whatever only it leads to. This is the first such failure.
    pub damage: Option<crate::Error>,
}

impl Reach {
    /// Hands `visit` whatever `root` leads to that no earlier walk has met.
    pub(crate) fn walk(
        &mut self,
        store: &Store,
        root: Option<ObjectRef>,
        visit: &mut dyn FnMut(Reached) -> Result<()>,
    ) -> Result<()> {
        let mut waiting = Vec::from_iter(root);
        while let Some(tree) = waiting.pop() {
            if !self.pieces.insert(tree.hash) {
                continue;
            }
            let piece = visit(Reached::Piece(tree)).and_then(|()| store.piece(&tree));
            match self.note_damage(piece)? {
                Some(Piece::Branch { slices, .. }) => waiting.extend(slices.iter().rev().map(|slice| slice.tree)),
                Some(Piece::Leaf(leaf)) => {
                    waiting.extend(leaf.0.iter().rev().filter_map(|child| child.node.subtree()));
                    for content in leaf.0.iter().map(|child| &child.node).filter_map(Node::content) {
                        if content::key_of(&content).is_some() && self.contents.insert(content.hash) {
                            let visited = visit(Reached::Content(content));
                            self.note_damage(visited)?;
                        }
                    }
                }
                None => {}
            }
        }
        Ok(())
    }

    fn note_damage<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(error) if is_damage(&error) => {
                self.damage.get_or_insert(error);
                Ok(None)
            }
            other => other.map(Some),
        }
    }
}
