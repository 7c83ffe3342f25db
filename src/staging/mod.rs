//! A copy of a commit's input. Everything after staging reads from here, never from the live files.

mod patch;

use std::fs::File;
use std::io::{self, BufWriter, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::patch::{Patcher, Segment};
use crate::base::disk;
use crate::base::error::Context;
use crate::base::hash::{Hash, Hashing};
use crate::base::ids::{CommitId, FsId};
use crate::base::scratch::{self, Freed};
use crate::base::time::{self, Millis};
use crate::records::{SchemaVersion, StagingSnapshot};
use crate::store::content::{self, RangeReader};
use crate::store::object::ObjectRef;
use crate::store::pack::{LocalPack, PackWriter};
use crate::store::{Change, Entry, Kind, Op};
use crate::{RepoPath, Result};

/// This pack holds the staged files.
pub(crate) const STAGED_PACK: &str = "files/pack";
/// This one holds what the store has taken of them, and the new trees.
pub(crate) const STORED_PACK: &str = "files/stored";
const STAGING: &str = "agentfs/staging";
const KEPT: &str = "kept";

/// A path in a commit. Content is always asked for this way, so that the authority can check the right to it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Origin {
    pub commit: CommitId,
    pub path: RepoPath,
}

/// Where the authority finds a file's new bytes.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    /// All of them come with the commit.
    #[serde(rename = "alone")]
    Whole,
    /// Some of them are in the version that the base has at the same path.
    Patch(Vec<Segment>),
    /// The bytes are already in the store, as after a move or a `chmod`.
    Copy(Origin),
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct StagedChange {
    pub change: Change,
    pub content: Option<Content>,
}

impl AsRef<Change> for StagedChange {
    fn as_ref(&self) -> &Change {
        &self.change
    }
}

impl StagedChange {
    /// Gives the new content, if it was staged.
    pub fn staged_file(&self) -> Option<ObjectRef> {
        match (&self.content, &self.change.new) {
            (Some(Content::Whole | Content::Patch(_)), Some(Entry::File { hash, size, .. })) => {
                Some(ObjectRef::new(*hash, *size))
            }
            _ => None,
        }
    }

    /// Gives the ranges of the new content that go along with the commit.
    fn sent_ranges(&self, size: u64) -> Vec<std::ops::Range<u64>> {
        let whole = [Segment::Sent(size)];
        let segments = if let Some(Content::Patch(segments)) = &self.content { &segments[..] } else { &whole };
        let (mut ranges, mut offset) = (Vec::new(), 0);
        for segment in segments {
            if let Segment::Sent(len) = segment {
                ranges.push(offset..offset + len);
            }
            offset += segment.len();
        }
        ranges
    }
}

pub(crate) fn dir_of(home: &Path, fs: FsId, commit: CommitId) -> PathBuf {
    home.join(relative_dir(fs, commit))
}

fn relative_dir(fs: FsId, commit: CommitId) -> String {
    format!("{STAGING}/{fs}/{commit}")
}

/// Removes the staging directories that no process holds. One that was kept for a repair goes too, unless it `is_needed`.
pub fn sweep(home: &Path, fs: FsId, is_needed: impl Fn(&Path) -> bool) -> Result<Freed> {
    scratch::sweep(&home.join(format!("{STAGING}/{fs}")), |dir| dir.join(KEPT).exists() && is_needed(dir))
}

/// A staging directory that is being written, from any number of threads. Dropping it removes the directory.
pub struct Staging {
    pub fs: FsId,
    pub commit: CommitId,
    dir: PathBuf,
    pack: PackWriter,
    is_ours: bool,
    _held: File,
}

impl Staging {
    /// Makes a new one. This also clears away what killed commands left, so that it does not pile up.
    pub fn create(home: &Path, fs: FsId) -> Result<Self> {
        if let Err(error) = sweep(home, fs, |_| true) {
            tracing::warn!("leaving old staging behind: {error}");
        }
        Self::create_as(home, fs, CommitId::random())
    }

    /// Refuses an id that is in use, so that nobody can change what is staged after its bytes were checked.
    pub(crate) fn create_as(home: &Path, fs: FsId, commit: CommitId) -> Result<Self> {
        Self::open(home, fs, commit, true)
    }

    /// Adds to an empty one that another part of this process has made.
    pub fn join(home: &Path, fs: FsId, commit: CommitId) -> Result<Self> {
        Self::open(home, fs, commit, false)
    }

    fn open(home: &Path, fs: FsId, commit: CommitId, is_ours: bool) -> Result<Self> {
        let dir = dir_of(home, fs, commit);
        let (_held, path) = (scratch::hold(&dir)?, dir.join(STAGED_PACK));
        disk::create_private_dir(&dir.join("files"))?;
        let pack = File::options().write(true).create_new(is_ours).mode(0o600).open(&path).at(&path)?;
        Ok(Self { fs, commit, dir, pack: PackWriter::new(pack).at(&path)?, is_ours, _held })
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Leaves it on disk for `commit repair`.
    pub fn keep(mut self) {
        self.is_ours = File::create(self.dir.join(KEPT)).is_err();
    }

    /// Copies in one file of about `size` bytes. The entry describes the copy, whatever happens to the original.
    pub fn add(&self, input: impl Read, size: u64, executable: bool) -> io::Result<(Entry, Content)> {
        self.add_patched(input, size, executable, Patcher::default())
    }

    /// Works like [`Self::add`], and leaves out the chunks that `patcher` finds in the old version.
    pub fn add_patched(
        &self,
        input: impl Read,
        size: u64,
        executable: bool,
        mut patcher: Patcher,
    ) -> io::Result<(Entry, Content)> {
        let ObjectRef { hash, size, .. } = content::write(&self.pack, input, size, |chunk| patcher.add(chunk))?;
        Ok((Entry::File { hash, size, executable }, patcher.finish().map_or(Content::Whole, Content::Patch)))
    }

    /// Makes all that has been added readable from the directory.
    pub(crate) fn flush(&self) -> Result<()> {
        self.pack.flush().map(drop).at(&self.dir)
    }

    /// Gives the bytes that go along with the commit, a range at a time, in the order of `changes`. A file that is not a
    /// patch is one range.
    pub fn contents(&self, changes: &[StagedChange]) -> Result<Vec<impl Read + Send + use<>>> {
        self.flush()?;
        let (pack, mut readers) = (Arc::new(LocalPack::open(&self.dir.join(STAGED_PACK))?), Vec::new());
        for (staged, file) in changes.iter().filter_map(|staged| Some((staged, staged.staged_file()?))) {
            for range in staged.sent_ranges(file.size) {
                let pack = pack.clone();
                readers
                    .push(RangeReader { fetch: move |offset, len| content::read(&*pack, &file, offset, len), range });
            }
        }
        Ok(readers)
    }

    pub(crate) fn write_manifest(&self, base: Option<CommitId>, changes: &[StagedChange]) -> Result<StagingSnapshot> {
        self.flush()?;
        let manifest = Manifest {
            schema_version: SchemaVersion,
            fs_id: self.fs,
            commit_id: self.commit,
            base_commit_id: base,
            created_at_ms: time::now(),
            paths: changes.iter().map(ManifestPath::new).collect(),
        };
        let path = self.dir.join("manifest.json");
        let mut out = BufWriter::new(Hashing::new(disk::open_private(&path)?));
        serde_json::to_writer(&mut out, &manifest).at(&path)?;
        let manifest_hash = out.into_inner().at(&path)?.finish().0;
        let manifest_path = format!("{}/manifest.json", relative_dir(self.fs, self.commit));
        Ok(StagingSnapshot { manifest_path, manifest_hash })
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if self.is_ours
            && let Err(error) = disk::remove_tree(&self.dir)
        {
            tracing::warn!("leaving a staging directory behind: {error}");
        }
    }
}

#[derive(Serialize)]
struct Manifest<'a> {
    schema_version: SchemaVersion,
    fs_id: FsId,
    commit_id: CommitId,
    base_commit_id: Option<CommitId>,
    created_at_ms: Millis,
    paths: Vec<ManifestPath<'a>>,
}

#[derive(Serialize)]
struct ManifestPath<'a> {
    path: &'a RepoPath,
    op: Op,
    kind: Kind,
    hash: Option<Hash>,
    size: Option<u64>,
    staged_path: Option<&'static str>,
    content: &'a Option<Content>,
}

impl<'a> ManifestPath<'a> {
    fn new(staged: &'a StagedChange) -> Self {
        let change = &staged.change;
        Self {
            path: &change.path,
            op: change.op(),
            kind: change.kind(),
            hash: change.new.as_ref().and_then(Entry::version),
            size: change.new.as_ref().map(Entry::size),
            staged_path: staged.staged_file().map(|_| STAGED_PACK),
            content: &staged.content,
        }
    }
}
