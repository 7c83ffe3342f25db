//! How objects lie in files. An object is its bytes, then a CRC-32 for each block, so that a ranged read is checked
//! without hashing the whole. A tree names each object with its place, so there is no index to search or to grow.

use std::io::{self, Write};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::hash::{Hash, Hashing};
use crate::base::ids::CommitId;
use crate::{Code, Error, Result};

pub(crate) const BLOCK: u64 = 64 << 10;
pub(crate) const CHECKSUM: u64 = 4;
/// Larger files are stored alone.
pub(crate) const PACKED_MAX: u64 = 4 << 20;
/// Starts every file of the store, and names the format's version.
pub(crate) const HEADER: &[u8; 8] = b"SECTOBJ1";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct ObjectRef {
    pub hash: Hash,
    pub size: u64,
    pub place: Placement,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Placement {
    Data { commit: CommitId, offset: u64 },
    Trees { commit: CommitId, offset: u64 },
    Alone,
}

/// One file of the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ObjectFile {
    Data(CommitId),
    Trees(CommitId),
    Alone(Hash),
}

impl ObjectFile {
    /// Gives its name beside the FS's records.
    pub fn key(&self) -> String {
        match self {
            Self::Data(commit) => format!("packs/{commit}.data"),
            Self::Trees(commit) => format!("packs/{commit}.trees"),
            Self::Alone(hash) => format!("objects/sha256-{}", hex::encode(hash.0)),
        }
    }

    pub fn missing(&self) -> Error {
        Error::new(Code::MissingCommitSnapshot, format!("{} is missing from the backing source", self.key()))
    }

    pub fn damaged(&self) -> Error {
        Error::malformed(format!("{} is damaged", self.key())).next("restore that file from a backup")
    }
}

impl ObjectRef {
    pub fn location(&self) -> (ObjectFile, u64) {
        match self.place {
            Placement::Data { commit, offset } => (ObjectFile::Data(commit), offset),
            Placement::Trees { commit, offset } => (ObjectFile::Trees(commit), offset),
            Placement::Alone => (ObjectFile::Alone(self.hash), HEADER.len() as u64),
        }
    }
}

/// Ranged reads of the store's files. A missing file is `missing_commit_snapshot`; a short one is damaged.
pub trait ObjectFiles: Send + Sync {
    fn read_range(&self, file: ObjectFile, offset: u64, len: usize) -> Result<Vec<u8>>;
}

pub(crate) fn checksums(bytes: &[u8]) -> impl Iterator<Item = u8> {
    bytes.chunks(BLOCK as usize).flat_map(|block| crc32fast::hash(block).to_le_bytes())
}

/// Reads up to `len` bytes from `offset` of an object of `size` bytes, whose stored form `fetch` reads. Gives `None` if
/// it is damaged.
pub fn read(
    fetch: impl Fn(u64, usize) -> Result<Vec<u8>>,
    size: u64,
    offset: u64,
    len: u64,
) -> Result<Option<Vec<u8>>> {
    let end = offset.saturating_add(len).min(size);
    if offset >= end {
        return Ok(Some(Vec::new()));
    }
    let (first, last) = (offset / BLOCK, end.div_ceil(BLOCK));
    let span = ((last * BLOCK).min(size) - first * BLOCK) as usize;
    let sums_len = ((last - first) * CHECKSUM) as usize;
    let (mut bytes, sums) = if span as u64 == size {
        let mut bytes = fetch(0, span + sums_len)?;
        let sums = bytes.split_off(span.min(bytes.len()));
        (bytes, sums)
    } else {
        (fetch(first * BLOCK, span)?, fetch(size + first * CHECKSUM, sums_len)?)
    };
    if bytes.len() != span || !checksums(&bytes).eq(sums) {
        return Ok(None);
    }
    bytes.truncate((end - first * BLOCK) as usize);
    bytes.drain(..(offset - first * BLOCK) as usize);
    Ok(Some(bytes))
}

/// Turns bytes into their stored form, in place.
pub fn seal(bytes: &mut Vec<u8>) -> Hash {
    let hash = Hash::of(&bytes);
    let sums: Vec<u8> = checksums(bytes).collect();
    bytes.extend(sums);
    hash
}

/// Writes the stored form of a stream too large to hold in memory, and gives its hash and size.
pub(crate) fn seal_stream(input: impl io::Read, out: &mut impl Write) -> io::Result<(Hash, u64)> {
    use io::Read;
    let mut input = input.take(0);
    let (mut hashing, mut sums, mut size) = (Hashing::new(out), Vec::new(), 0);
    let mut chunk = Vec::with_capacity(16 * BLOCK as usize);
    loop {
        chunk.clear();
        input.set_limit(16 * BLOCK);
        if input.read_to_end(&mut chunk)? == 0 {
            let (hash, out) = hashing.finish();
            out.write_all(&sums)?;
            return Ok((hash, size));
        }
        sums.extend(checksums(&chunk));
        hashing.write_all(&chunk)?;
        size += chunk.len() as u64;
    }
}
