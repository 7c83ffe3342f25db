//! The journal's records, and what each does to the table.

use serde::{Deserialize, Serialize};

use super::{Conflict, Stale, Table};
use crate::RepoPath;
use crate::base::ids::CommitId;
use crate::workcopy::node::{Anchor, Attr, Body, Data, Dir, Extent, Extra, Ino, Mark, Name, Node, Time};

/// Part of the stored format: add variants at the end.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Record {
    Base {
        commit: Option<CommitId>,
        at: Time,
    },
    Submitted(Option<CommitId>),
    Node {
        ino: Ino,
        attr: Attr,
        body: Body,
    },
    Attr {
        ino: Ino,
        attr: Attr,
    },
    Extra {
        ino: Ino,
        extra: Extra,
    },
    Anchor {
        ino: Ino,
        anchor: Anchor,
    },
    /// Moves a file's bytes to another place, without changing them.
    Data {
        ino: Ino,
        data: Data,
    },
    /// Its bytes follow it in the frame.
    Write {
        ino: Ino,
        offset: u64,
        len: u64,
    },
    Resize {
        ino: Ino,
        size: u64,
    },
    Link {
        dir: Ino,
        name: Name,
        child: Option<Ino>,
    },
    Mark {
        dir: Ino,
        name: Name,
        mark: Option<Mark>,
    },
    Conflicts {
        path: RepoPath,
        conflicts: Vec<Conflict>,
    },
}

/// The records that introduce an inode to a journal, without its bytes, names or marks.
pub(super) fn introduce(ino: Ino, node: &Node) -> impl Iterator<Item = Record> + use<> {
    let body = node.dir().map_or_else(|| node.body.clone(), |dir| Body::Dir(Box::new(Dir::new(dir.anchor.clone()))));
    let extra = node.extra.as_ref().map(|extra| Record::Extra { ino, extra: Extra::clone(extra) });
    [Record::Node { ino, attr: node.attr, body }].into_iter().chain(extra)
}

impl Table {
    /// Journals and applies. The inodes that the record names must be [kept](Table::keep).
    pub(super) fn emit(&mut self, record: Record) {
        self.emit_with(record, &[]);
    }

    pub(super) fn emit_with(&mut self, record: Record, payload: &[u8]) {
        let position = self.journal.append(&record, payload);
        self.apply(record, position);
    }

    pub(super) fn replay(&mut self, frame: &[u8], position: u64) -> Option<()> {
        let mut rest = frame;
        while !rest.is_empty() {
            let (record, after) = postcard::take_from_bytes::<Record>(rest).ok()?;
            let payload = if let Record::Write { len, .. } = record { len as usize } else { 0 };
            rest = after.get(payload..)?;
            self.apply(record, position + (frame.len() - after.len()) as u64)?;
        }
        Some(())
    }

    /// The kernel takes a failed operation to have changed nothing, so it must forget what the records from `start` on
    /// have changed.
    pub(super) fn invalidate_unwritten(&mut self, start: usize) {
        let mut rest = self.journal.unwritten().get(start..).unwrap_or_default();
        while let Ok((record, after)) = postcard::take_from_bytes::<Record>(rest) {
            rest = after;
            match record {
                Record::Link { dir, name, .. } => self.stale.extend([Stale::Entry(dir, name), Stale::Listing(dir)]),
                Record::Attr { ino, .. } => self.stale.push(Stale::Attr(ino)),
                Record::Resize { ino, .. } => self.stale.push(Stale::Listing(ino)),
                Record::Write { ino, len, .. } => {
                    self.stale.push(Stale::Listing(ino));
                    rest = after.get(len as usize..).unwrap_or_default();
                }
                _ => {}
            }
        }
    }

    /// `None` if the record names an inode that is not there. `position` is that of its payload.
    pub(super) fn apply(&mut self, record: Record, position: u64) -> Option<()> {
        match record {
            Record::Base { commit, at } => (self.base, self.base_moved_at) = (commit, at),
            Record::Submitted(commit) => self.submitted = commit,
            Record::Node { ino, attr, body } => {
                self.next_ino = self.next_ino.max(ino.0.checked_add(1)?);
                self.nodes.insert(ino, Node { journaled: true, ..Node::new(attr, body) }.into());
            }
            Record::Attr { ino, attr } => self.nodes.get_mut(&ino)?.attr = attr,
            Record::Extra { ino, extra } => {
                self.nodes.get_mut(&ino)?.extra = (extra != Extra::default()).then(|| Box::new(extra));
            }
            Record::Anchor { ino, anchor: new } => match &mut self.nodes.get_mut(&ino)?.body {
                Body::Dir(dir) => dir.anchor = new,
                Body::File { data: Data::Committed { anchor, .. }, .. } => *anchor = new,
                _ => return None,
            },
            Record::Data { ino, data: new } => {
                let Body::File { data, .. } = &mut self.nodes.get_mut(&ino)?.body else { return None };
                if let Data::Host(number) = std::mem::replace(data, new) {
                    self.host.retired.push(number);
                }
                self.hashes.remove(&ino);
            }
            Record::Write { ino, offset, len } => {
                let (size, Data::Journal(extents)) = self.bytes_change(ino)? else { return None };
                let end = offset.checked_add(len)?;
                extents.retain(|old| old.offset < offset || old.offset + old.len > end);
                extents.push(Extent { offset, len, position });
                *size = end.max(*size);
            }
            Record::Resize { ino, size: new } => {
                let (size, data) = self.bytes_change(ino)?;
                *size = new;
                if let Data::Journal(extents) = data {
                    extents.retain(|extent| extent.offset < new);
                    extents.iter_mut().for_each(|extent| extent.len = extent.len.min(new - extent.offset));
                }
            }
            Record::Link { dir, name, child } => {
                let old = self.dir_mut(dir).ok()?.set(name.clone(), child);
                let [gone, come] = [old, child].map(|ino| u32::from(ino.is_some_and(|ino| self.is_dir(ino))));
                let subdirs = &mut self.dir_mut(dir).ok()?.subdirs;
                *subdirs = (*subdirs + come).checked_sub(gone)?;
                if let Some(old) = old {
                    self.nodes.get_mut(&old)?.links.retain(|(parent, other)| (*parent, &*other) != (dir, &name));
                }
                if let Some(child) = child {
                    self.nodes.get_mut(&child)?.links.push((dir, name));
                }
            }
            Record::Mark { dir, name, mark } => {
                let marks = &mut self.dir_mut(dir).ok()?.marks;
                match mark {
                    Some(mark) => marks.insert(name, mark),
                    None => marks.remove(&name),
                };
            }
            Record::Conflicts { path, conflicts } => {
                conflicts
                    .iter()
                    .filter_map(|conflict| conflict.ours)
                    .for_each(|ours| *self.sides.entry(ours).or_default() += 1);
                let earlier = if conflicts.is_empty() {
                    self.conflicts.remove(&path)
                } else {
                    self.conflicts.insert(path, conflicts)
                };
                for ours in earlier.into_iter().flatten().filter_map(|conflict| conflict.ours) {
                    match self.sides.get_mut(&ours)? {
                        1 => _ = self.sides.remove(&ours),
                        more => *more -= 1,
                    }
                }
            }
        }
        Some(())
    }

    fn bytes_change(&mut self, ino: Ino) -> Option<(&mut u64, &mut Data)> {
        self.hashes.remove(&ino);
        let node = self.nodes.get_mut(&ino)?;
        node.revision = node.revision.wrapping_add(1);
        if let Body::File { size, data } = &mut node.body { Some((size, data)) } else { None }
    }
}
