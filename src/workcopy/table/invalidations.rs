//! What the kernel has cached and must now forget.

use std::collections::HashSet;

use super::record::Record;
use crate::workcopy::node::{Ino, Name};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Invalidation {
    Entry(Ino, Name),
    /// A directory's listing or a file's bytes, and its attributes.
    Listing(Ino),
    Attr(Ino),
}

#[derive(Default)]
pub(super) struct Invalidations(Vec<Invalidation>);

impl Invalidations {
    pub(crate) fn add_name(&mut self, dir: Ino, name: Name) {
        self.0.extend([Invalidation::Entry(dir, name), Invalidation::Listing(dir)]);
    }

    pub(crate) fn add_bytes(&mut self, ino: Ino) {
        self.0.push(Invalidation::Listing(ino));
    }

    pub(crate) fn add_attr(&mut self, ino: Ino) {
        self.0.push(Invalidation::Attr(ino));
    }

    /// The kernel takes a failed operation to have changed nothing, so it must forget what these records have changed.
    pub(crate) fn add_unwritten(&mut self, mut records: &[u8]) {
        while let Ok((record, after)) = postcard::take_from_bytes::<Record>(records) {
            records = after.get(record.payload_len()..).unwrap_or_default();
            match record {
                Record::Link { dir, name, .. } => self.add_name(dir, name),
                Record::Attr { ino, .. } => self.add_attr(ino),
                Record::Resize { ino, .. } | Record::Write { ino, .. } => self.0.push(Invalidation::Listing(ino)),
                _ => {}
            }
        }
    }

    /// Gives each once, for the inodes that the kernel knows.
    pub(super) fn take(&mut self, is_known: impl Fn(Ino) -> bool) -> Vec<Invalidation> {
        let (mut all, mut seen) = (std::mem::take(&mut self.0), HashSet::new());
        all.retain(|stale| {
            let (Invalidation::Entry(ino, _) | Invalidation::Listing(ino) | Invalidation::Attr(ino)) = stale;
            is_known(*ino) && seen.insert(stale.clone())
        });
        all
    }
}
