//! The snapshot of a commit's input. Everything after staging reads from here, never from the live files.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::disk;
use crate::base::error::Context;
use crate::base::hash::{Hash, Hashing};
use crate::base::ids::{CommitId, FsId};
use crate::base::scratch::{self, Freed};
use crate::base::time::{self, Millis};
use crate::records::{SchemaVersion, StagingSnapshot};
use crate::store::object::{self, HEADER, ObjectFile, ObjectFiles, PACKED_MAX};
use crate::store::{Change, Entry, Kind, Op};
use crate::{RepoPath, Result};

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
    Packed {
        offset: u64,
    },
    Alone,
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
    /// Gives the staged file that holds its bytes.
    pub fn file(&self, commit: CommitId) -> Option<ObjectFile> {
        match (&self.content, &self.change.new) {
            (Some(Content::Packed { .. }), _) => Some(ObjectFile::Data(commit)),
            (Some(Content::Alone), Some(Entry::File { hash, .. })) => Some(ObjectFile::Alone(*hash)),
            _ => None,
        }
    }
}

pub(crate) fn dir_of(home: &Path, fs: FsId, commit: CommitId) -> PathBuf {
    home.join(relative_dir(fs, commit))
}

fn relative_dir(fs: FsId, commit: CommitId) -> String {
    format!("{STAGING}/{fs}/{commit}")
}

/// Says where a file of the store waits, relative to the staging directory.
pub(crate) fn staged_path(file: ObjectFile) -> String {
    match file {
        ObjectFile::Data(_) => "files/pack".to_owned(),
        ObjectFile::Trees(_) => "files/trees".to_owned(),
        ObjectFile::Alone(hash) => format!("files/sha256-{}", hex::encode(hash.0)),
    }
}

/// Removes the snapshots that no process holds. One that was kept for a repair goes too, unless it `is_needed`.
pub fn sweep(home: &Path, fs: FsId, is_needed: impl Fn(&Path) -> bool) -> Result<Freed> {
    scratch::sweep(&home.join(format!("{STAGING}/{fs}")), |dir| dir.join(KEPT).exists() && is_needed(dir))
}

/// A snapshot being written, from any number of threads. Dropping it removes the directory.
pub struct Staging {
    pub fs: FsId,
    pub commit: CommitId,
    dir: PathBuf,
    pack: File,
    pack_end: AtomicU64,
    is_ours: bool,
    _held: File,
}

impl Staging {
    /// Begins a snapshot. This also clears away what killed commands left, so that it does not pile up.
    pub fn create(home: &Path, fs: FsId) -> Result<Self> {
        if let Err(error) = sweep(home, fs, |_| true) {
            tracing::warn!("leaving old staging behind: {error}");
        }
        Self::create_as(home, fs, CommitId::random())
    }

    /// Refuses an id that is in use, so that nobody can change a snapshot after its bytes were checked.
    pub(crate) fn create_as(home: &Path, fs: FsId, commit: CommitId) -> Result<Self> {
        Self::open(home, fs, commit, true)
    }

    /// Adds to an empty snapshot that another part of this process has made.
    pub fn join(home: &Path, fs: FsId, commit: CommitId) -> Result<Self> {
        Self::open(home, fs, commit, false)
    }

    fn open(home: &Path, fs: FsId, commit: CommitId, is_ours: bool) -> Result<Self> {
        let dir = dir_of(home, fs, commit);
        let (_held, path) = (scratch::hold(&dir)?, dir.join(staged_path(ObjectFile::Data(commit))));
        disk::create_private_dir(&dir.join("files"))?;
        let pack = File::options().write(true).create_new(is_ours).mode(0o600).open(&path).at(&path)?;
        let staging = Self { fs, commit, dir, pack, pack_end: AtomicU64::new(HEADER.len() as u64), is_ours, _held };
        staging.pack.write_all_at(HEADER, 0).at(&staging.dir)?;
        Ok(staging)
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Leaves the snapshot on disk for `commit repair`.
    pub fn keep(mut self) {
        self.is_ours = File::create(self.dir.join(KEPT)).is_err();
    }

    /// Copies in one file of about `size` bytes. The entry describes the copy, whatever happens to the original.
    pub fn add(&self, mut input: impl Read, size: u64, executable: bool) -> io::Result<(Entry, Content)> {
        if size > PACKED_MAX {
            let mut file = tempfile::NamedTempFile::new_in(&self.dir)?;
            file.write_all(HEADER)?;
            let (hash, size) = object::seal_stream(input, &mut file)?;
            file.persist(self.dir.join(staged_path(ObjectFile::Alone(hash))))?;
            return Ok((Entry::File { hash, size, executable }, Content::Alone));
        }
        let mut bytes = Vec::with_capacity(size as usize + 512);
        let size = input.read_to_end(&mut bytes)? as u64;
        let hash = object::seal(&mut bytes);
        let offset = self.pack_end.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        self.pack.write_all_at(&bytes, offset)?;
        Ok((Entry::File { hash, size, executable }, Content::Packed { offset }))
    }

    /// Gives the bytes of every staged file, one after another in the order of `changes`.
    pub fn contents(
        &self,
        changes: &[StagedChange],
    ) -> impl Iterator<Item = io::Result<impl Read + use<>>> + Send + use<> {
        let place = |staged: &StagedChange| {
            let offset =
                if let Some(Content::Packed { offset }) = staged.content { offset } else { HEADER.len() as u64 };
            Some((self.dir.join(staged_path(staged.file(self.commit)?)), offset, staged.change.new.as_ref()?.size()))
        };
        changes.iter().filter_map(place).collect::<Vec<_>>().into_iter().map(|(path, offset, size)| {
            let mut file = File::open(path)?;
            file.seek(io::SeekFrom::Start(offset)).map(|_| file.take(size))
        })
    }

    pub(crate) fn write_manifest(&self, base: Option<CommitId>, changes: &[StagedChange]) -> Result<StagingSnapshot> {
        let manifest = Manifest {
            schema_version: SchemaVersion,
            fs_id: self.fs,
            commit_id: self.commit,
            base_commit_id: base,
            created_at_ms: time::now(),
            paths: changes.iter().map(|staged| ManifestPath::new(staged, self.commit)).collect(),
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

/// Reads a commit's own files from its snapshot, if that is here, to save fetching what was just sent.
pub struct StagedFirst {
    pub dir: PathBuf,
    /// This is what the snapshot's pack is called in the store.
    pub pack: Option<CommitId>,
    pub otherwise: Arc<dyn ObjectFiles>,
}

impl ObjectFiles for StagedFirst {
    fn read_range(&self, file: ObjectFile, offset: u64, len: usize) -> Result<Vec<u8>> {
        let is_own = matches!(file, ObjectFile::Alone(_)) || self.pack.map(ObjectFile::Data) == Some(file);
        let mut bytes = vec![0; len];
        match is_own.then(|| File::open(self.dir.join(staged_path(file)))?.read_exact_at(&mut bytes, offset)) {
            Some(Ok(())) => Ok(bytes),
            _ => self.otherwise.read_range(file, offset, len),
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
    staged_path: Option<String>,
    content: &'a Option<Content>,
}

impl<'a> ManifestPath<'a> {
    fn new(staged: &'a StagedChange, commit: CommitId) -> Self {
        let change = &staged.change;
        Self {
            path: &change.path,
            op: change.op(),
            kind: change.kind(),
            hash: change.new.as_ref().and_then(Entry::version),
            size: change.new.as_ref().map(Entry::size),
            staged_path: staged.file(commit).map(staged_path),
            content: &staged.content,
        }
    }
}
