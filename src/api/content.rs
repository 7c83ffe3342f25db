//! Reading an FS. Content is asked for by commit and path, so that the authority can check the right to it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Paged, Request, array_struct};
use crate::RepoPath;
use crate::base::ids::{CommitId, Fingerprint, FsId};
use crate::base::time::Millis;
use crate::policy::region::Region;
use crate::staging::Origin;

/// A range of bytes in a committed file.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct FileRange {
    #[serde(flatten)]
    pub at: Origin,
    pub offset: u64,
    pub len: u64,
}

/// Reads ranges of files. The reply is not JSON, but the bytes of the ranges, one after another.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ReadFiles {
    pub fs: FsId,
    pub ranges: Vec<FileRange>,
}

/// Lists the chunks of a file from `offset` on, so that a commit of its next version can leave them out.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListChunks {
    pub fs: FsId,
    #[serde(flatten)]
    pub at: Origin,
    #[serde(default)]
    pub offset: u64,
}

impl Paged for ListChunks {
    type Item = Chunk;

    fn skip(&mut self, chunks: &[Chunk]) {
        self.offset += chunks.iter().map(|chunk| chunk.size).sum::<u64>();
    }
}

array_struct! {
    /// A run of a file's bytes.
    pub struct Chunk {
        pub fingerprint: Fingerprint,
        pub size: u64,
    }
}

/// Gives a short-lived link to one large plain file in a bucket, if that is this version. No link leads into the store,
/// whose packs hold other files too.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PresignFile {
    pub fs: FsId,
    #[serde(flatten)]
    pub at: Origin,
}

impl Request for PresignFile {
    type Reply = Option<PresignedFile>;
}

/// A link that reads one file straight from the bucket.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PresignedFile {
    pub url: String,
    /// Sent as `If-Match`, this makes sure that the link still reads the same version.
    pub e_tag: String,
    /// The file is `size` bytes from here.
    pub offset: u64,
    pub size: u64,
}

/// Says which of some new paths in one directory are ignored by rule files that the caller cannot read. The caller
/// learns only what the rules do to its own paths.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct AskHiddenRules {
    pub fs: FsId,
    #[serde(flatten)]
    pub dir: Origin,
    /// Each name comes with whether it is a directory.
    pub names: Vec<(String, bool)>,
}

impl Request for AskHiddenRules {
    type Reply = Vec<bool>;
}

/// Gives the head, and the part of the FS that the caller may read at this moment.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GetReadScope(pub FsId);

impl Request for GetReadScope {
    type Reply = ReadScope;
}

array_struct! {
    /// A value that differs whenever the caller's rights may differ.
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct PolicyStamp {
        /// This rises with each change to the policy.
        pub version: u64,
        /// The next grant expires at this time.
        pub valid_until_ms: Option<Millis>,
    }
}

/// What a caller may read at one moment.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ReadScope {
    pub head: Option<CommitId>,
    pub stamp: PolicyStamp,
    pub readable: Region,
    /// This counts the purges. When it rises, whatever content was cached must go.
    #[serde(default)]
    pub purges: u64,
}

/// Checks one use of a path, committed or not, against the caller's room.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Guard {
    pub fs: FsId,
    pub path: RepoPath,
    pub usage: Usage,
}

impl Request for Guard {
    type Reply = PolicyStamp;
}

/// The way in which a path is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Usage {
    /// Looking up or listing a directory, whose entries are then filtered.
    Enter,
    Read,
    /// A read that the audit log notes.
    Open,
}
