//! `.section/root.json`: made up on demand, absent from listings, and read-only.

use std::io::Write;

use section::base::beneath::Dir;
use section::base::error::Context;
use section::base::ids::{AgentId, CommitId, FsId, InstallationId, ProfileId};
use section::base::path::RESERVED;
use section::client::mounts::MountRecord;
use section::records::SchemaVersion;
use section::workcopy::node::{Attr, Body, Ino, Node};
use section::workcopy::table::Table;
use serde::Serialize;

pub(crate) const DIR: Ino = Ino(2);
pub(crate) const FILE: Ino = Ino(3);
pub(crate) const FILE_NAME: &str = "root.json";

#[derive(Serialize)]
struct RootMarker<'a> {
    schema_version: SchemaVersion,
    fs_id: FsId,
    source_profile_id: ProfileId,
    agent_id: AgentId,
    installation_id: InstallationId,
    local_root: &'a std::path::Path,
    base_commit_id: Option<CommitId>,
    control_plane_endpoint: &'a str,
}

pub(crate) fn owns(ino: Ino) -> bool {
    ino == DIR || ino == FILE
}

/// `Some` if the name is the marker's to answer for.
pub(crate) fn lookup(dir: Ino, name: &[u8]) -> Option<Option<Ino>> {
    match dir {
        Ino::ROOT if name == RESERVED.as_bytes() => Some(Some(DIR)),
        DIR => Some((name == FILE_NAME.as_bytes()).then_some(FILE)),
        _ => None,
    }
}

/// Padded to one length whatever the base, so that the size that the kernel has cached stays true.
pub(crate) fn content(record: &MountRecord, base: Option<CommitId>) -> Vec<u8> {
    let encode = |base_commit_id| {
        let marker = RootMarker {
            schema_version: SchemaVersion,
            fs_id: record.fs_id,
            source_profile_id: record.source_profile_id,
            agent_id: record.agent_id,
            installation_id: record.installation_id,
            local_root: &record.local_root,
            base_commit_id,
            control_plane_endpoint: record.endpoint.as_deref().unwrap_or("section-control-service"),
        };
        serde_json::to_vec_pretty(&marker).unwrap_or_default()
    };
    let mut bytes = encode(base);
    bytes.resize(encode(Some(CommitId([0; 16]))).len(), b' ');
    bytes.push(b'\n');
    bytes
}

/// In copy mode it is a real file.
pub(crate) fn write(record: &MountRecord, base: Option<CommitId>) -> section::Result<()> {
    let written = Dir::open(&record.local_root).and_then(|root| root.make_dirs(RESERVED)).and_then(|dir| {
        dir.unlink(FILE_NAME)?;
        dir.create(FILE_NAME, 0o444)?.write_all(&content(record, base))
    });
    written.at(&record.local_root)
}

pub(crate) fn node(ino: Ino, record: &MountRecord, table: &Table) -> Node {
    let (perm, body) = match ino {
        DIR => (0o555, Body::fresh_dir()),
        _ => (
            0o444,
            Body::File { size: content(record, None).len() as u64, data: section::workcopy::node::Data::Host(0) },
        ),
    };
    Node::new(Attr { perm, ..table.defaults() }, body)
}
