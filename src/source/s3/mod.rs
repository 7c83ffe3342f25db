//! A backing source under a prefix of an S3 bucket.

mod bucket;
mod files;
mod labels;
mod listing;
mod materialize;
mod probe;
mod removal;
mod transport;

use std::io::Read;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use object_store::Attributes;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use rayon::prelude::*;

use self::bucket::Bucket;
use self::files::Prefix;
use self::labels::Labels;
use self::transport::Condition;
use super::scan::ScanRoot;
use super::{Checkout, Difference, Durability, Fence, Link, Progress, RECORDS, Scan, ScanOptions, Storage, Writing};
use crate::base::error::Context;
use crate::base::hash::Hash;
use crate::base::limits;
use crate::base::path::RESERVED;
use crate::base::pool::Pool;
use crate::config::S3Options;
use crate::staging::{StagedChange, Staging};
use crate::store::Change;
use crate::store::diff::NodeChange;
use crate::store::files::{ObjectFile, ObjectFiles};
use crate::store::object::ObjectRef;
use crate::store::reader::Store;
use crate::{Code, Error, RepoPath, Result};

/// Packs are fetched in blocks, so that neighbouring files and trees cost one request together.
const BLOCK: u64 = 2 << 20;
const CACHED_BYTES: u64 = 48 << 20;

type BlockKey = (String, u64);

#[derive(Clone)]
struct ByLength;

impl Weighter<BlockKey, Bytes> for ByLength {
    fn weight(&self, _: &BlockKey, block: &Bytes) -> u64 {
        block.len() as u64 + 256
    }
}

static BLOCKS: LazyLock<Cache<BlockKey, Bytes, ByLength>> =
    LazyLock::new(|| Cache::with_weighter(32, CACHED_BYTES, ByLength));

/// These threads are many because they mostly wait. A commit has its own, so that no scan holds it up.
static COMMITS: Pool = Pool::new(24);
static SCANS: Pool = Pool::new(24);

pub(super) struct S3(Bucket);

fn record_key(key: &str) -> String {
    format!("{RECORDS}/{key}")
}

impl S3 {
    pub(super) fn open(options: &S3Options, bucket: &str, prefix: &str) -> Result<Self> {
        Bucket::open(options, bucket, prefix).map(Self)
    }

    fn put(&self, key: &str, bytes: &[u8], condition: &Condition) -> Result<bool> {
        self.0.put(&record_key(key), bytes.to_vec(), condition, Attributes::new())
    }

    fn top<'a>(&self, folder: Prefix<'a>) -> ScanRoot<Prefix<'a>> {
        ScanRoot { folder, label: self.0.url("") }
    }
}

impl ObjectFiles for S3 {
    fn read_range(&self, file: ObjectFile, offset: u64, len: usize) -> Result<Vec<u8>> {
        let (key, end) = (record_key(&file.key()), offset + len as u64);
        let fetch = |range| self.0.get(&key, Some(range))?.map(|(bytes, _)| bytes).ok_or_else(|| file.missing());
        let mut bytes = Vec::new();
        for start in (offset / BLOCK * BLOCK..end).step_by(BLOCK as usize) {
            let block = BLOCKS.get_or_insert_with(&(self.0.url(&key), start), || fetch(start..start + BLOCK))?;
            bytes.extend_from_slice(
                block.get(offset.saturating_sub(start) as usize..(end - start).min(BLOCK) as usize).unwrap_or_default(),
            );
        }
        if bytes.len() == len { Ok(bytes) } else { Err(file.damaged()) }
    }

    fn record_size(&self, key: &str) -> Result<Option<u64>> {
        Ok(self.0.head(&record_key(key))?.map(|(meta, _)| meta.size))
    }

    fn list_records(&self, dir: &str) -> Result<Vec<String>> {
        Ok(self
            .0
            .list(&record_key(dir))?
            .into_iter()
            .filter_map(|object| Some(object.key.get(RECORDS.len() + 1..)?.to_owned()))
            .collect())
    }
}

impl Storage for S3 {
    fn initialize(&self) -> Result<Vec<String>> {
        let top = self.0.list_from("", false)?;
        if top.objects.iter().any(|object| !object.key.is_empty())
            || top.dirs.iter().any(|dir| dir.strip_suffix('/') != Some(RESERVED))
            || self.read_record(crate::records::key::FS)?.is_some()
        {
            return Err(Error::new(Code::NameTaken, format!("{} already holds objects", self.0.url(""))));
        }
        probe::run(&self.0)
    }

    fn destroy(&self) -> Result<()> {
        let all = self.0.list("")?;
        COMMITS.run(|| all.par_iter().try_for_each(|object| self.0.delete(&object.key, &Condition::None).map(drop)))
    }

    fn fence(&self, _: Duration, lease: &dyn Fn() -> Result<Option<Box<dyn Fence>>>) -> Result<Option<Box<dyn Fence>>> {
        lease()
    }

    fn keeps_paused_writers_out(&self) -> bool {
        false
    }

    fn read_record(&self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(self
            .0
            .get_if(&record_key(key), None, |size| limits::check_record(key, size))?
            .map(|(bytes, _)| bytes.into()))
    }

    fn record_stamp(&self, key: &str) -> Result<Option<String>> {
        Ok(self.0.head(&record_key(key))?.and_then(|(meta, _)| meta.e_tag))
    }

    fn forget_cached(&self) {
        BLOCKS.clear();
    }

    fn write_record(&self, key: &str, bytes: &[u8], _: Durability) -> Result<()> {
        self.put(key, bytes, &Condition::None).map(drop)
    }

    fn create_record(&self, key: &str, bytes: &[u8]) -> Result<bool> {
        Ok(self.put(key, bytes, &Condition::Absent)? || self.read_record(key)?.is_some_and(|found| found == bytes))
    }

    fn advance_record(&self, key: &str, bytes: &[u8], is_behind: &dyn Fn(&[u8]) -> bool) -> Result<()> {
        loop {
            let condition = match self.0.get(&record_key(key), None)? {
                Some((found, _)) if !is_behind(&found) => return Ok(()),
                Some((_, meta)) => self.0.unchanged(key, meta)?,
                None => Condition::Absent,
            };
            if self.put(key, bytes, &condition)? {
                return Ok(());
            }
        }
    }

    fn delete_record(&self, key: &str) -> Result<()> {
        self.0.delete(&record_key(key), &Condition::None).map(drop)
    }

    fn open_record(&self, key: &str) -> Result<Option<Box<dyn Read>>> {
        Ok(self.0.stream(&record_key(key))?.map(|stream| Box::new(stream) as Box<dyn Read>))
    }

    /// A bucket has no directories, so its listing goes all the way down.
    fn list_beneath(&self, dir: &str) -> Result<Vec<String>> {
        self.list_records(dir)
    }

    fn put_object(&self, file: ObjectFile, staged: &Path) -> Result<()> {
        let (key, size) = (record_key(&file.key()), staged.metadata().at(staged)?.len());
        let fill = |out: &mut dyn std::io::Write| {
            std::fs::File::open(staged)
                .and_then(|file| std::io::copy(&mut std::io::BufReader::with_capacity(1 << 20, file), out))
                .map(drop)
                .at(staged)
        };
        self.0.store(&key, size, &fill)?;
        // The commit that stored it reads it next.
        if size <= BLOCK {
            BLOCKS.insert((self.0.url(&key), 0), std::fs::read(staged).at(staged)?.into());
        }
        Ok(())
    }
}

impl Checkout for S3 {
    fn presign(&self, path: &RepoPath, content: Hash, life: Duration) -> Result<Option<Link>> {
        let Some((meta, metadata)) = self.0.head(path.as_str())? else { return Ok(None) };
        let has_content = |e_tag: &String| Labels::read(&metadata, Some(e_tag)).is_some_and(|it| it.hash == content);
        let link = |e_tag| Ok(Link { url: self.0.presign(path.as_str(), life)?, e_tag });
        meta.e_tag.filter(has_content).map(link).transpose()
    }

    fn check_path(&self, path: &RepoPath) -> Result<()> {
        self.0.path(path.as_str()).map(drop)
    }

    fn drifted(&self, changes: &[Change]) -> Result<Vec<RepoPath>> {
        materialize::drifted(&self.0, changes)
    }

    fn materialize(&self, changes: &[NodeChange], writing: &Writing<'_>) -> Result<()> {
        materialize::run(&self.0, changes, writing)
    }

    fn scan(&self, store: &Store, tree: Option<ObjectRef>, options: &ScanOptions) -> Result<Scan> {
        let (files, not_paths) = Prefix::listed(&self.0)?;
        let mut scan = SCANS.run(|| self.top(files).compare(self, store, tree, options))?;
        scan.left_out.extend(not_paths);
        Ok(scan)
    }

    fn stage(&self, found: Vec<Difference>, staging: &Staging, progress: Progress<'_>) -> Result<Vec<StagedChange>> {
        SCANS.run(|| self.top(Prefix::unlisted(&self.0)).stage(Some(self), found, staging, progress))
    }
}
