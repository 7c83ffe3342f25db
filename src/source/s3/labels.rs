//! The user metadata that says what an object is, so that it need not be downloaded to be compared.
//!
//! Tools such as s3fs keep metadata when they rewrite an object. So the labels name the ETag that the object was going
//! to get, and count only while it has that one. Where the ETag is not made from MD5, as under SSE-KMS, they never do.

use std::borrow::Cow;
use std::io::{self, Write};

use md5::{Digest, Md5};
use object_store::{Attribute, Attributes};

use super::bucket::{Fill, part_size};
use crate::Result;
use crate::base::hash::Hash;
use crate::store::Entry;

const MODE: Attribute = Attribute::Metadata(Cow::Borrowed("section-mode"));
const VERSION: Attribute = Attribute::Metadata(Cow::Borrowed("section-version"));
const ETAG: Attribute = Attribute::Metadata(Cow::Borrowed("section-etag"));

pub(super) struct Labels {
    /// The mode is spelled as git spells it.
    pub mode: String,
    pub hash: Hash,
}

impl Labels {
    /// Gives `None` unless the labels were written with the bytes that the object has now.
    pub(super) fn read(metadata: &Attributes, e_tag: Option<&str>) -> Option<Self> {
        if metadata.get(&ETAG)?.as_ref() != e_tag?.trim_matches('"') {
            return None;
        }
        Some(Self { mode: metadata.get(&MODE)?.to_string(), hash: metadata.get(&VERSION)?.parse().ok()? })
    }
}

/// Labels `entry`, whose bytes `fill` writes.
pub(super) fn write(entry: &Entry, fill: Fill<'_>) -> Result<Attributes> {
    let mut e_tag = ETagHasher { part_size: part_size(entry.size()), filled: 0, part: Md5::new(), parts: Vec::new() };
    fill(&mut e_tag)?;
    let version = entry.version().map(|hash| (VERSION, hash.to_string()));
    Ok([(MODE, entry.mode().to_owned()), (ETAG, e_tag.finish())].into_iter().chain(version).collect())
}

/// An ETag is the MD5 of the bytes or, after a multipart upload, the MD5 of the parts' MD5s and their count.
struct ETagHasher {
    part_size: Option<usize>,
    filled: usize,
    part: Md5,
    parts: Vec<[u8; 16]>,
}

impl ETagHasher {
    fn end_part(&mut self) {
        self.parts.push(self.part.finalize_reset().into());
        self.filled = 0;
    }

    fn finish(mut self) -> String {
        if self.part_size.is_none() {
            return hex::encode(self.part.finalize());
        }
        if self.filled > 0 {
            self.end_part();
        }
        format!("{}-{}", hex::encode(Md5::digest(self.parts.as_flattened())), self.parts.len())
    }
}

impl Write for ETagHasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let taken = self.part_size.map_or(bytes.len(), |size| bytes.len().min(size - self.filled));
        self.part.update(&bytes[..taken]);
        self.filled += taken;
        if Some(self.filled) == self.part_size {
            self.end_part();
        }
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
