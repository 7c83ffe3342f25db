//! A large committed file that has been changed in part. Its host file is sparse, and holds only what was written.
//!
//! The journal can reach the disk before the host file does, and a hole would then stand for committed bytes. So a write
//! over those goes into the journal as well, as a patch, until the host file has been synced.

use std::ops::Range;
use std::sync::Arc;

use rangemap::{RangeMap, RangeSet};

use super::node::Extent;
use super::upstream::{CommittedFile, Upstream};
use crate::Result;
use crate::base::error::Context;

/// The parts of a committed file that still show.
#[derive(Clone, Debug)]
pub(super) struct Underlay {
    pub file: CommittedFile,
    pub ranges: RangeSet<u64>,
}

impl Underlay {
    /// Gives the parts that lie within `range`.
    pub(super) fn within(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let parts = self.ranges.overlapping(range.clone());
        parts.map(move |part| part.start.max(range.start)..part.end.min(range.end)).filter(|part| !part.is_empty())
    }
}

pub(super) struct Overlay {
    /// Snapshots share this, until the next change to it.
    pub underlay: Arc<Underlay>,
    /// Each patch has its position in the journal less its offset, which stays true when it is split.
    patches: RangeMap<u64, u64>,
}

impl Overlay {
    pub(super) fn new(file: CommittedFile, ranges: Vec<Range<u64>>) -> Option<Self> {
        if ranges.iter().any(|range| range.is_empty() || range.end > file.size) {
            return None;
        }
        let underlay = Arc::new(Underlay { file, ranges: ranges.into_iter().collect() });
        Some(Self { underlay, patches: RangeMap::new() })
    }

    /// A write over a patch must be one too, or recovery would undo it.
    pub(super) fn needs_patch(&self, range: &Range<u64>) -> bool {
        !range.is_empty() && (self.underlay.ranges.overlaps(range) || self.patches.overlaps(range))
    }

    /// From now on the host file alone answers for `range`.
    pub(super) fn cover(&mut self, range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        if self.underlay.ranges.overlaps(&range) {
            Arc::make_mut(&mut self.underlay).ranges.remove(range.clone());
        }
        self.patches.remove(range);
    }

    pub(super) fn patch(&mut self, range: Range<u64>, position: u64) {
        if !range.is_empty() {
            self.cover(range.clone());
            self.patches.insert(range.clone(), position.wrapping_sub(range.start));
        }
    }

    /// Gives the patches that end after `offset`, in order.
    pub(super) fn patches_from(&self, offset: u64) -> impl Iterator<Item = Extent> {
        self.patches.overlapping(offset..u64::MAX).map(|(range, shift)| Extent {
            offset: range.start,
            len: range.end - range.start,
            position: range.start.wrapping_add(*shift),
        })
    }

    pub(super) fn patched_bytes(&self) -> u64 {
        self.patches_from(0).map(|patch| patch.len).sum()
    }

    /// Gives the first offset in `range` for which there is nothing but the host file.
    pub(super) fn first_only_in_host(&self, range: Range<u64>) -> Option<u64> {
        if range.is_empty() {
            return None;
        }
        self.underlay.ranges.gaps(&range).find_map(|written| Some(self.patches.gaps(&written).next()?.start))
    }
}

/// A read that has its local bytes. Any committed ones are still to be fetched, without the table's lock.
pub struct PendingRead {
    pub(super) offset: u64,
    pub(super) bytes: Vec<u8>,
    pub(super) missing: Option<(CommittedFile, Vec<Range<u64>>)>,
}

impl PendingRead {
    /// One fetch of this range serves all the parts, however many writes lie between them.
    pub(super) fn to_fetch(&self) -> Option<(&CommittedFile, Range<u64>)> {
        let (file, parts) = self.missing.as_ref()?;
        Some((file, parts.first()?.start..parts.last()?.end))
    }

    /// Says whether it can be finished without waiting on a network.
    pub fn is_at_hand(&self, upstream: &dyn Upstream) -> bool {
        self.to_fetch().is_none_or(|(file, span)| upstream.is_at_hand(file, span.start, span.end - span.start))
    }

    pub fn finish(self, upstream: &dyn Upstream) -> Result<Vec<u8>> {
        let Some((file, span)) = self.to_fetch() else { return Ok(self.bytes) };
        let fetched = upstream.read(file, span.start, span.end - span.start)?;
        self.fill(&fetched, span.start)
    }

    /// `committed` holds the committed file's bytes from `start` on.
    pub(super) fn fill(mut self, committed: &[u8], start: u64) -> Result<Vec<u8>> {
        for part in self.missing.iter().flat_map(|(_, parts)| parts) {
            let source = committed.get((part.start - start) as usize..(part.end - start) as usize);
            let source = source.ok_or(std::io::Error::from(std::io::ErrorKind::UnexpectedEof));
            let source = source.doing("reading a committed file")?;
            self.bytes[(part.start - self.offset) as usize..][..source.len()].copy_from_slice(source);
        }
        Ok(self.bytes)
    }
}
