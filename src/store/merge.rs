//! The three-way merge of one path, for a sync, a revert and a proposal.

use serde::{Deserialize, Serialize};

use super::text_merge::merge_text;
use crate::base::hash::Hash;
use crate::base::limits::TEXT_BYTES;
use crate::store::{Change, Entry};
use crate::{Code, Result};

/// This is part of the journal's format: add variants at the end.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum ConflictKind {
    #[strum(to_string = "both sides changed the same lines")]
    SameLines,
    #[strum(to_string = "both sides changed it, and it cannot be merged as text")]
    Binary,
    #[strum(to_string = "deleted here, changed there")]
    DeletedHere,
    #[strum(to_string = "changed here, deleted there")]
    DeletedThere,
    #[strum(to_string = "a file on one side, a directory on the other")]
    FileAgainstDirectory,
    #[strum(to_string = "written through a descriptor opened before it was replaced (`fs export` shows that side)")]
    LateWrite,
}

/// What our side has at a path.
#[derive(Clone, Copy)]
pub enum Ours<'a> {
    Absent,
    Is(&'a Entry),
    /// No commit could hold it, as with a socket or an incomplete file.
    Unusable,
}

#[derive(Debug, PartialEq)]
pub enum Resolution {
    KeepOurs,
    TakeTheirs,
    /// Only [`merge_file`] can tell.
    MergeFiles,
    Conflict(ConflictKind),
}

/// Decides what becomes of a path that the other side changed. A directory comes or goes with what it holds, so its
/// removal conflicts with nothing.
pub(crate) fn resolve_path(theirs: &Change, ours: Ours<'_>) -> Resolution {
    let is_ours = |entry: &Option<Entry>| match ours {
        Ours::Absent => entry.is_none(),
        Ours::Is(ours) => entry.as_ref() == Some(ours),
        Ours::Unusable => false,
    };
    let is_our_dir = matches!(ours, Ours::Is(Entry::Dir));
    match (&theirs.old, ours, &theirs.new) {
        _ if is_ours(&theirs.new) => Resolution::KeepOurs,
        _ if is_ours(&theirs.old) => Resolution::TakeTheirs,
        (Some(old), Ours::Absent, Some(new)) if !old.is_dir() && !new.is_dir() => {
            Resolution::Conflict(ConflictKind::DeletedHere)
        }
        (_, Ours::Absent, _) => Resolution::TakeTheirs,
        (old, _, None) if is_our_dir || *old == Some(Entry::Dir) => Resolution::KeepOurs,
        (.., None) => Resolution::Conflict(ConflictKind::DeletedThere),
        (.., Some(new)) if is_our_dir || new.is_dir() => Resolution::Conflict(ConflictKind::FileAgainstDirectory),
        _ => Resolution::MergeFiles,
    }
}

#[derive(Clone, Copy)]
pub enum Side {
    Ancestor,
    Ours,
    Theirs,
}

pub enum Merged {
    /// One side's bytes stand as they are.
    Ours {
        executable: bool,
    },
    Theirs {
        executable: bool,
    },
    /// If not `clean`, the text holds conflict markers.
    Text {
        bytes: Vec<u8>,
        executable: bool,
        clean: bool,
    },
    /// Not text, or not both files.
    Unmergeable,
}

pub fn is_binary(bytes: &[u8]) -> bool {
    bytes.contains(&0)
}

pub(crate) fn has_conflict_markers(bytes: &[u8]) -> bool {
    let has_line = |marker: &[u8]| bytes.split(|byte| *byte == b'\n').any(|line| line.trim_ascii_end() == marker);
    has_line(b"<<<<<<< ours") && has_line(b">>>>>>> theirs")
}

struct FileEntry {
    hash: Hash,
    size: u64,
    executable: bool,
}

fn as_file(entry: &Entry) -> Option<FileEntry> {
    let Entry::File { hash, size, executable } = *entry else { return None };
    Some(FileEntry { hash, size, executable })
}

/// `read` is asked only for what the entries alone cannot settle.
pub(crate) fn merge_file(
    ancestor: Option<&Entry>,
    ours: &Entry,
    theirs: &Entry,
    mut read: impl FnMut(Side, u64) -> Result<Vec<u8>>,
) -> Result<Merged> {
    let (Some(ours), Some(theirs)) = (as_file(ours), as_file(theirs)) else { return Ok(Merged::Unmergeable) };
    let ancestor = ancestor.and_then(as_file);
    let was_executable = ancestor.as_ref().is_some_and(|ancestor| ancestor.executable);
    let executable = if was_executable == ours.executable { theirs.executable } else { ours.executable };
    let old_hash = ancestor.as_ref().map(|ancestor| ancestor.hash);
    if ours.hash == theirs.hash || old_hash == Some(theirs.hash) {
        return Ok(Merged::Ours { executable });
    }
    if old_hash == Some(ours.hash) {
        return Ok(Merged::Theirs { executable });
    }
    if [&ours, &theirs].into_iter().chain(&ancestor).any(|side| side.size > TEXT_BYTES) {
        return Ok(Merged::Unmergeable);
    }
    let mut read_all = || -> Result<_> {
        let old_text = ancestor.as_ref().map_or(Ok(Vec::new()), |ancestor| read(Side::Ancestor, ancestor.size))?;
        Ok((old_text, read(Side::Ours, ours.size)?, read(Side::Theirs, theirs.size)?))
    };
    let (old_text, our_text, their_text) = match read_all() {
        Err(error) if error.code() == Code::ContentPurged => return Ok(Merged::Unmergeable),
        texts => texts?,
    };
    if [&old_text, &our_text, &their_text].iter().any(|text| is_binary(text))
        || old_hash.is_some_and(|hash| hash != Hash::of(&old_text))
    {
        return Ok(Merged::Unmergeable);
    }
    Ok(match merge_text(&old_text, &our_text, &their_text) {
        Some((bytes, clean)) => Merged::Text { bytes, executable, clean },
        None => Merged::Unmergeable,
    })
}
