//! A new version of a large file, as ranges of the old version and the bytes between them.

use std::collections::HashMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::ids::Fingerprint;
use crate::store::content::Part;

/// One run of a new version's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Segment {
    /// The version that the change replaces has these bytes.
    Kept { offset: u64, len: u64 },
    /// This many bytes come with the commit.
    Sent(u64),
}

impl Segment {
    pub(crate) fn len(self) -> u64 {
        match self {
            Self::Kept { len, .. } | Self::Sent(len) => len,
        }
    }
}

/// Works out the segments of a new version, from its chunks and those of the old one.
#[derive(Default)]
pub struct Patcher {
    offsets: HashMap<(Fingerprint, u64), u64>,
    /// No more may be kept than the old version has, or a short request could make a service read for ever.
    keepable: u64,
    segments: Vec<Segment>,
}

impl Patcher {
    /// Takes the fingerprint and the size of each chunk of the old version, in order.
    pub(crate) fn new(chunks: impl IntoIterator<Item = (Fingerprint, u64)>) -> Self {
        let mut patcher = Self::default();
        for chunk in chunks {
            patcher.offsets.entry(chunk).or_insert(patcher.keepable);
            patcher.keepable += chunk.1;
        }
        patcher
    }

    /// Adds the next chunk, and says whether it must be sent.
    pub(super) fn add(&mut self, chunk: Part) -> bool {
        let kept = self.offsets.get(&(chunk.hash.fingerprint(), chunk.size)).filter(|_| chunk.size <= self.keepable);
        match (self.segments.last_mut(), kept) {
            (Some(Segment::Sent(len)), None) => *len += chunk.size,
            (Some(Segment::Kept { offset, len }), Some(next)) if *offset + *len == *next => *len += chunk.size,
            (_, None) => self.segments.push(Segment::Sent(chunk.size)),
            (_, Some(offset)) => self.segments.push(Segment::Kept { offset: *offset, len: chunk.size }),
        }
        self.keepable -= kept.map_or(0, |_| chunk.size);
        kept.is_none()
    }

    /// Gives `None` if nothing is kept.
    pub(super) fn finish(self) -> Option<Vec<Segment>> {
        self.segments.iter().any(|segment| matches!(segment, Segment::Kept { .. })).then_some(self.segments)
    }
}
