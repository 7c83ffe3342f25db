//! The journal's records.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Conflict;
use crate::RepoPath;
use crate::base::ids::CommitId;
use crate::workcopy::node::{Anchor, Attr, Body, Data, Dir, Extra, Ino, Mark, Name, Node, Time};
use crate::workcopy::upstream::CommittedFile;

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
    /// These ranges of a file come from a committed one, and not from its host file.
    Overlay {
        ino: Ino,
        file: CommittedFile,
        ranges: Vec<Range<u64>>,
    },
    /// A write to an overlay's host file, to be done again after a crash. Its bytes follow it in the frame.
    Patch {
        ino: Ino,
        offset: u64,
        len: u64,
    },
    /// From now on, an overlay's host file alone answers for this range.
    Cover {
        ino: Ino,
        range: Range<u64>,
    },
}

impl Record {
    /// This many bytes follow it in the frame.
    pub(super) fn payload_len(&self) -> usize {
        if let Self::Write { len, .. } | Self::Patch { len, .. } = self { *len as usize } else { 0 }
    }
}

/// The records that introduce an inode to a journal, without its bytes, names or marks.
pub(super) fn introduce(ino: Ino, node: &Node) -> impl Iterator<Item = Record> + use<> {
    let body = node.dir().map_or_else(|| node.body.clone(), |dir| Body::Dir(Box::new(Dir::new(dir.anchor.clone()))));
    let extra = node.extra.as_ref().map(|extra| Record::Extra { ino, extra: Extra::clone(extra) });
    [Record::Node { ino, attr: node.attr, body }].into_iter().chain(extra)
}
