//! Writes commits out as objects.
//!
//! A key is changed only while it holds what the commit replaces, and on the condition that it still does.
//! S3 cannot keep a paused writer out. What such a writer slips through is put right by its own next look.

use std::collections::HashSet;
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering};

use object_store::{Attributes, ObjectMeta};
use rayon::prelude::*;

use super::bucket::{Bucket, part_size};
use super::files::{Prefix, describe};
use super::transport::Condition;
use super::{COMMITS, labels, record_key};
use crate::base::error::Context;
use crate::base::ids::random_bytes;
use crate::source::scan::Folder;
use crate::source::{Displaced, Purpose, Writing};
use crate::store::change::is_dir;
use crate::store::diff::NodeChange;
use crate::store::tree::Node;
use crate::store::{Change, Entry};
use crate::{Code, Error, RepoPath, Result};

/// Larger files go one at a time, which bounds the memory that a commit takes.
const PARALLEL_BYTES: u64 = 1 << 20;
const ATTEMPTS: usize = 5;

pub(super) fn drifted(bucket: &Bucket, changes: &[Change]) -> Result<Vec<RepoPath>> {
    let touched: HashSet<&str> = changes.iter().map(|change| change.path.as_str()).collect();
    let is_new_dir = |change: &&Change| is_dir(&change.new) && !is_dir(&change.old);
    let new_dirs: HashSet<&RepoPath> = changes.iter().filter(is_new_dir).map(|change| &change.path).collect();
    let is_in_new_dir = |change: &Change| new_dirs.contains(&change.path.parent());
    // One listing stands in for a request for each file of a new directory.
    let listed = changes.iter().filter(|change| is_new_dir(change) && !is_in_new_dir(change)).collect::<Vec<_>>();
    let listed =
        COMMITS.run(|| listed.par_iter().map(|dir| bucket.list(dir.path.as_str())).collect::<Result<Vec<_>>>())?;
    let present: HashSet<String> = listed.into_iter().flatten().map(|object| object.key).collect();

    let is_as_expected = |change: &Change| -> Result<bool> {
        let key = change.path.as_str();
        if is_in_new_dir(change) && !present.contains(key) {
            return Ok(true);
        }
        let takes_a_dirs_place = is_dir(&change.old) && change.new.is_some() && !is_dir(&change.new);
        if takes_a_dirs_place && bucket.list(key)?.iter().any(|beneath| !touched.contains(beneath.key.as_str())) {
            return Ok(false);
        }
        Prefix::unlisted(bucket)
            .holds(key, [&change.old, &change.new].map(|entry| entry.as_ref().filter(|it| !it.is_dir())))
            .at(bucket.url(key))
    };
    let verdict = |change: &Change| is_as_expected(change).map(|fine| (!fine).then(|| change.path.clone())).transpose();
    COMMITS.run(|| changes.par_iter().filter_map(verdict).collect())
}

pub(super) fn run(bucket: &Bucket, changes: &[NodeChange], writing: &Writing<'_>) -> Result<()> {
    let is_discarding = matches!(writing.purpose, Purpose::Discard(_));
    let (mut removals, mut small, mut large) = (Vec::new(), Vec::new(), Vec::new());
    for change in changes {
        match leaf(&change.new) {
            Some(entry) if entry.size() > PARALLEL_BYTES => large.push(change),
            Some(_) => small.push(change),
            None if is_discarding || leaf(&change.old).is_some() => removals.push(change),
            None => {}
        }
    }
    let (done, total) = (AtomicUsize::new(0), removals.len() + large.len() + small.len());
    let apply = |change: &&NodeChange| {
        (writing.progress)(done.fetch_add(1, Ordering::Relaxed) + 1, total);
        write_key(bucket, change, writing)
    };
    // Removals go first: some servers hide `a/b` while `a` exists.
    for batch in [removals, small] {
        COMMITS.run(|| batch.par_iter().with_max_len(1).try_for_each(apply))?;
    }
    large.iter().try_for_each(apply)
}

/// A directory is no object.
fn leaf(node: &Option<Node>) -> Option<Entry> {
    node.as_ref().map(Node::entry).filter(|entry| !entry.is_dir())
}

fn holds(bucket: &Bucket, key: &str, found: Option<&(ObjectMeta, Attributes)>, entry: Option<&Entry>) -> Result<bool> {
    let (Some(object), Some(entry)) = (found, entry) else { return Ok(found.is_none() && entry.is_none()) };
    Prefix::unlisted(bucket).matches(key, &describe(bucket, key, object, Some(entry))?, entry).at(bucket.url(key))
}

fn write_key(bucket: &Bucket, change: &NodeChange, writing: &Writing<'_>) -> Result<()> {
    let (key, old, new) = (change.path.as_str(), leaf(&change.old), leaf(&change.new));
    let fill = |out: &mut dyn Write| match &change.new {
        Some(Node::File { content, .. }) => writing.store.copy_to(content, out),
        Some(Node::Symlink(target)) => out.write_all(target).at(bucket.url(key)),
        _ => Ok(()),
    };
    // A small new file is sent without a look first, since its condition tells as much.
    let is_small_and_new = old.is_none() && new.as_ref().is_some_and(|entry| part_size(entry.size()).is_none());
    for attempt in 0..ATTEMPTS {
        let found = if attempt == 0 && is_small_and_new { None } else { bucket.head(key)? };
        // The old content is asked for first: without labels, a change of mode alone would look made already.
        if !holds(bucket, key, found.as_ref(), old.as_ref())? {
            if holds(bucket, key, found.as_ref(), new.as_ref())? {
                return Ok(());
            }
            match (writing.purpose, &found) {
                (Purpose::Discard(_), Some((meta, _))) => keep(bucket, &change.path, meta.size, writing)?,
                _ => {
                    writing.outside.lock().drifted.push(change.path.clone());
                    return Ok(());
                }
            }
        }
        if !(writing.is_current)() {
            return Err(Error::new(Code::MetadataWriteConflict, "another writer has taken over"));
        }
        let condition = found.map_or(Ok(Condition::Absent), |(meta, _)| bucket.unchanged(key, meta))?;
        let is_done = match &new {
            Some(entry) => bucket.upload(key, entry.size(), &fill, &condition, labels::write(entry, &fill)?)?,
            None => matches!(condition, Condition::Absent) || bucket.delete(key, &condition)?,
        };
        if is_done {
            return Ok(());
        }
    }
    Err(Error::new(Code::MetadataWriteConflict, format!("{} keeps changing", bucket.url(key))))
}

/// Copies an outside edit aside, by download and upload, since a copy within the bucket stops at 5 GiB.
fn keep(bucket: &Bucket, path: &RepoPath, size: u64, writing: &Writing<'_>) -> Result<()> {
    let dir = record_key(&writing.purpose.displaced_dir());
    let mut key = format!("{dir}/{path}");
    if bucket.path(&key).is_err() || bucket.head(&key)?.is_some() {
        key = format!("{dir}/{}", hex::encode(random_bytes::<16>()));
    }
    let fill = |out: &mut dyn Write| match bucket.stream(path.as_str())? {
        Some(mut input) => std::io::copy(&mut input, out).map(drop).at(bucket.url(&key)),
        None => Ok(()),
    };
    bucket.store(&key, size, &fill)?;
    writing.outside.lock().displaced.push(Displaced { path: path.clone(), kept_at: bucket.url(&key), open: false });
    Ok(())
}
