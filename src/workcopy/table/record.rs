//! The journal's records.

use serde::{Deserialize, Serialize};

use super::Conflict;
use crate::RepoPath;
use crate::base::ids::CommitId;
use crate::workcopy::node::{Anchor, Attr, Body, Data, Dir, Extra, Ino, Mark, Name, Node, Time};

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
