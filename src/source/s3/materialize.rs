//! Writes commits out as objects.
//!
//! S3 cannot keep a paused writer out. So a write is conditional on what was just seen there, and is made only while
//! the writer still believes that it is the one. What slips through is put right by the writer's own next look.

use std::collections::HashSet;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use object_store::{Attributes, PutMode, UpdateVersion};
use rayon::prelude::*;

use super::bucket::Bucket;
use super::files::{Prefix, labelled, labels};
use super::record_key;
use crate::base::error::Context;
use crate::source::scan::Folder;
use crate::source::{Displaced, Writing, displaced_dir};
use crate::store::Change;
use crate::store::change::is_dir;
use crate::store::diff::NodeChange;
use crate::store::tree::Node;
use crate::{Code, Error, RepoPath, Result};

const REQUESTS_AT_ONCE: usize = 24;
/// Larger files go one at a time, which bounds the memory that a commit takes.
const PARALLEL_BYTES: u64 = 2 << 20;
const ATTEMPTS: usize = 5;

static REQUESTS: LazyLock<Option<rayon::ThreadPool>> =
    LazyLock::new(|| rayon::ThreadPoolBuilder::new().num_threads(REQUESTS_AT_ONCE).build().ok());

/// Runs parallel iterators on threads that are many because they mostly wait.
pub fn in_parallel<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    match &*REQUESTS {
        Some(pool) => pool.install(work),
        None => work(),
    }
}

pub fn drifted(bucket: &Bucket, changes: &[Change]) -> Result<Vec<RepoPath>> {
    let touched: HashSet<&str> = changes.iter().map(|change| change.path.as_str()).collect();
    let new_dirs: HashSet<&RepoPath> =
        changes.iter().filter(|change| is_dir(&change.new)).map(|change| &change.path).collect();
    let is_in_new_dir = |change: &Change| new_dirs.contains(&change.path.parent());
    // One listing stands in for a request for each file of a new directory.
    let listed = changes.iter().filter(|change| is_dir(&change.new) && !is_in_new_dir(change)).collect::<Vec<_>>();
    let listed =
        in_parallel(|| listed.par_iter().map(|dir| bucket.list(dir.path.as_str())).collect::<Result<Vec<_>>>())?;
    let present: HashSet<String> = listed.into_iter().flatten().map(|(key, _)| key).collect();

    let is_as_expected = |change: &Change| -> Result<bool> {
        let key = change.path.as_str();
        if is_in_new_dir(change) && !present.contains(key) {
            return Ok(true);
        }
        let takes_a_dirs_place = is_dir(&change.old) && change.new.is_some() && !is_dir(&change.new);
        if takes_a_dirs_place && bucket.list(key)?.iter().any(|(beneath, _)| !touched.contains(beneath.as_str())) {
            return Ok(false);
        }
        Prefix::unlisted(bucket)
            .holds(key, [&change.old, &change.new].map(|entry| entry.as_ref().filter(|it| !it.is_dir())))
            .at(bucket.url(key))
    };
    let verdict = |change: &Change| is_as_expected(change).map(|fine| (!fine).then(|| change.path.clone())).transpose();
    in_parallel(|| changes.par_iter().filter_map(verdict).collect())
}

pub fn run(bucket: &Bucket, changes: &[NodeChange], writing: &Writing<'_>) -> Result<Vec<Displaced>> {
    let size = |change: &NodeChange| {
        change.new.as_ref().map(Node::entry).filter(|entry| !entry.is_dir()).map(|entry| entry.size())
    };
    let (writes, removals): (Vec<_>, Vec<_>) = changes.iter().partition(|change| size(change).is_some());
    let removals: Vec<_> = removals
        .into_iter()
        .filter(|change| !change.change().is_dir_only() || change.old.is_none() && !writing.was_checked)
        .collect();
    let (large, small): (Vec<_>, Vec<_>) = writes.into_iter().partition(|change| size(change) > Some(PARALLEL_BYTES));
    let (done, total, keep_in) = (AtomicUsize::new(0), removals.len() + large.len() + small.len(), displaced_dir());
    let apply = |change: &&NodeChange| {
        (writing.progress)(done.fetch_add(1, Ordering::Relaxed) + 1, total);
        put_right(bucket, change, writing, &keep_in).transpose()
    };
    // Removals go first: some servers hide `a/b` while `a` exists.
    let mut displaced = Vec::new();
    for batch in [removals, small] {
        displaced
            .extend(in_parallel(|| batch.par_iter().with_max_len(1).filter_map(apply).collect::<Result<Vec<_>>>())?);
    }
    displaced.extend(large.iter().filter_map(apply).collect::<Result<Vec<_>>>()?);
    Ok(displaced)
}

/// Makes one key what the change leaves there, and copies aside anything that someone else had put in its place.
fn put_right(bucket: &Bucket, change: &NodeChange, writing: &Writing<'_>, keep_in: &str) -> Result<Option<Displaced>> {
    let (key, Change { old, new, .. }) = (change.path.as_str(), change.change());
    let new = new.filter(|entry| !entry.is_dir());
    let (files, mut displaced) = (Prefix::unlisted(bucket), None);
    let mut surely_absent = old.is_none() && new.as_ref().is_some_and(|entry| Bucket::is_conditional(entry.size()));
    for _ in 0..ATTEMPTS {
        let found = if std::mem::take(&mut surely_absent) { None } else { bucket.head(key)? };
        if let Some((meta, labels)) = &found {
            match labelled(bucket, key, meta, labels)? {
                Some(own)
                    if new.as_ref().map_or(Ok(false), |new| files.matches(key, &own, new)).at(bucket.url(key))? =>
                {
                    return Ok(displaced);
                }
                Some(_) if writing.was_checked || old.is_some() => {}
                None if files.holds(key, [old.as_ref(), new.as_ref()]).at(bucket.url(key))? => {}
                _ => displaced = Some(keep(bucket, &change.path, meta.size, keep_in)?),
            }
        }
        if !(writing.is_current)() {
            return Err(Error::new(Code::MetadataWriteConflict, "another writer has taken over"));
        }
        let Some(entry) = &new else { return found.map_or(Ok(()), |_| bucket.delete(key)).map(|()| displaced) };
        let fill = |out: &mut dyn std::io::Write| match &change.new {
            Some(Node::File { content, .. }) => writing.store.copy_to(content, out),
            Some(Node::Symlink(target)) => out.write_all(target).at(bucket.url(key)),
            _ => Ok(()),
        };
        let mode = found
            .map_or(PutMode::Create, |(meta, _)| PutMode::Update(UpdateVersion { e_tag: meta.e_tag, version: None }));
        if bucket.upload(key, entry.size(), &fill, mode, labels(entry))? {
            return Ok(displaced);
        }
    }
    Err(Error::new(Code::MetadataWriteConflict, format!("{} keeps changing", bucket.url(key))))
}

/// By download and upload, since a copy within the bucket stops at 5 GiB.
fn keep(bucket: &Bucket, path: &RepoPath, size: u64, keep_in: &str) -> Result<Displaced> {
    let whole = record_key(&format!("{keep_in}/{path}"));
    let shortened = || record_key(&format!("{keep_in}/{}", crate::base::hash::Hash::of(path.as_str())));
    let key = if bucket.path(&whole).is_ok() { whole } else { shortened() };
    let fill = |out: &mut dyn std::io::Write| {
        bucket
            .stream(path.as_str())?
            .map_or(Ok(0), |mut input| std::io::copy(&mut input, out))
            .map(drop)
            .at(bucket.url(&key))
    };
    bucket.upload(&key, size, &fill, PutMode::Overwrite, Attributes::new())?;
    Ok(Displaced { path: path.clone(), kept_at: bucket.url(&key) })
}
