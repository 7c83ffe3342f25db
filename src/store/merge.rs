//! The three-way merge of one file, for a sync, a revert and a proposal.

use std::time::{Duration, Instant};

use diffy::{ConflictStyle, IncompleteHunkStyle, MergeOptions};
use similar::{Algorithm, DiffTag};

use crate::Result;
use crate::base::hash::Hash;
use crate::base::limits::TEXT_BYTES;
use crate::store::Entry;

/// The time to merge grows with the square of this. A side that differs by more is a rewrite, not an edit.
const DIFFERING_LINES: usize = 20_000;
/// After this the count settles for an upper bound.
const COUNTING_TIME: Duration = Duration::from_secs(1);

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

pub fn has_conflict_markers(bytes: &[u8]) -> bool {
    let has_line = |marker: &[u8]| bytes.split(|byte| *byte == b'\n').any(|line| line.trim_ascii_end() == marker);
    has_line(b"<<<<<<< ours") && has_line(b">>>>>>> theirs")
}

fn differing_lines(a: &[u8], b: &[u8]) -> usize {
    let [a, b] = [a, b].map(|text| text.split(|byte| *byte == b'\n').collect::<Vec<_>>());
    if a.len() + b.len() <= DIFFERING_LINES {
        return a.len() + b.len();
    }
    let steps = similar::capture_diff_slices_deadline(Algorithm::Myers, &a, &b, Some(Instant::now() + COUNTING_TIME));
    steps
        .iter()
        .filter(|step| step.tag() != DiffTag::Equal)
        .map(|step| step.old_range().len() + step.new_range().len())
        .sum()
}

/// `read` is asked only for what the entries alone cannot settle.
pub fn merge(
    ancestor: Option<&Entry>,
    ours: &Entry,
    theirs: &Entry,
    mut read: impl FnMut(Side, u64) -> Result<Vec<u8>>,
) -> Result<Merged> {
    let file = |entry: &Entry| {
        if let Entry::File { hash, size, executable } = entry { Some((*hash, *size, *executable)) } else { None }
    };
    let (Some(ours), Some(theirs)) = (file(ours), file(theirs)) else { return Ok(Merged::Unmergeable) };
    let ancestor = ancestor.and_then(file);
    let executable = if ancestor.is_some_and(|it| it.2) == ours.2 { theirs.2 } else { ours.2 };
    let unchanged = |side: Hash| ancestor.is_some_and(|it| it.0 == side);
    if ours.0 == theirs.0 || unchanged(theirs.0) {
        return Ok(Merged::Ours { executable });
    }
    if unchanged(ours.0) {
        return Ok(Merged::Theirs { executable });
    }
    if [ours, theirs].iter().chain(&ancestor).any(|side| side.1 > TEXT_BYTES) {
        return Ok(Merged::Unmergeable);
    }
    let before = ancestor.map(|it| read(Side::Ancestor, it.1)).transpose()?.unwrap_or_default();
    let (mine, other) = (read(Side::Ours, ours.1)?, read(Side::Theirs, theirs.1)?);
    if [&before, &mine, &other].iter().any(|text| is_binary(text))
        || ancestor.is_some_and(|it| it.0 != Hash::of(&before))
    {
        return Ok(Merged::Unmergeable);
    }
    if [&mine, &other].iter().any(|side| differing_lines(&before, side) > DIFFERING_LINES) {
        return Ok(Merged::Unmergeable);
    }
    let mut options = MergeOptions::new();
    options.set_conflict_style(ConflictStyle::Merge).set_incomplete_hunk_style(IncompleteHunkStyle::Git);
    let merged = options.merge_bytes(&before, &mine, &other);
    Ok(Merged::Text { clean: merged.is_ok(), bytes: merged.unwrap_or_else(|marked| marked), executable })
}
