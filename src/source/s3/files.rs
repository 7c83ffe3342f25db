//! The bucket as a scan sees it. A symlink's content is its target, and a directory is only the prefix of its files.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read};
use std::sync::Arc;

use object_store::{Attributes, ObjectMeta};

use super::bucket::Bucket;
use super::labels::Labels;
use crate::Result;
use crate::base::hash::Hash;
use crate::base::limits::PATH_BYTES;
use crate::base::path::RESERVED;
use crate::source::scan::{Folder, Probe};
use crate::source::{Exclusion, Found, LeftOut};
use crate::store::Entry;

/// Says what an object is. Without labels that count, it has the mode of `expected`, and is known only by its bytes.
pub(super) fn describe(
    bucket: &Bucket,
    key: &str,
    (meta, metadata): &(ObjectMeta, Attributes),
    expected: Option<&Entry>,
) -> Result<Found> {
    let labels = Labels::read(metadata, meta.e_tag.as_deref());
    let mode = labels.as_ref().map(|labels| labels.mode.as_str()).or(expected.map(Entry::mode));
    if mode == Some("120000")
        && (1..=PATH_BYTES as u64).contains(&meta.size)
        && let Some((target, _)) = bucket.get(key, Some(0..meta.size))?
        && (labels.is_some() || expected.and_then(Entry::version) == Some(Hash::of(&target)))
    {
        return Ok(Found::Symlink(target.to_vec().into()));
    }
    Ok(Found::File { size: meta.size, executable: mode == Some("100755"), hash: labels.map(|labels| labels.hash) })
}

/// For each directory, its names: `None` is a subdirectory, and a number is an object's state.
type Listing = HashMap<String, BTreeMap<String, Option<u128>>>;

pub(super) struct Prefix<'a> {
    bucket: &'a Bucket,
    listing: Arc<Listing>,
    dir: String,
}

impl<'a> Prefix<'a> {
    /// This serves for reading and examining known paths, which needs no listing.
    pub(super) fn unlisted(bucket: &'a Bucket) -> Self {
        Self { bucket, listing: Arc::default(), dir: String::new() }
    }

    /// Lists the bucket, and also gives the keys that no file could be called.
    pub(super) fn listed(bucket: &'a Bucket) -> Result<(Self, Vec<LeftOut>)> {
        let mut top = bucket.list_from("", false)?;
        for dir in top.dirs.iter().filter(|dir| dir.strip_suffix('/') != Some(RESERVED)) {
            top.objects.extend(bucket.list_from(dir, true)?.objects);
        }
        let (mut listing, mut left_out) = (Listing::new(), Vec::new());
        for object in &top.objects {
            let key = &object.key;
            if !bucket.is_path(key) {
                // A console's "folder" is an empty object whose key ends in a slash.
                let is_folder = key.is_empty() || key.strip_suffix('/').is_some_and(|dir| bucket.is_path(dir));
                if !is_folder || object.size > 0 {
                    left_out.push(LeftOut::new(key.as_bytes(), false, Exclusion::NotAPath));
                }
                continue;
            }
            let state = Hash::of(format!("{key} {:?} {} {}", object.e_tag, object.size, object.last_modified));
            let state = state.truncated();
            let (mut path, mut state) = (key.as_str(), Some(u128::from_le_bytes(state)));
            while !path.is_empty() {
                let (dir, name) = crate::base::path::split(path);
                // Where an object has the name of a directory, the directory wins.
                listing
                    .entry(dir.to_owned())
                    .or_default()
                    .entry(name.to_owned())
                    .and_modify(|known| *known = None)
                    .or_insert(state);
                (path, state) = (dir, None);
            }
        }
        Ok((Self { listing: Arc::new(listing), ..Self::unlisted(bucket) }, left_out))
    }

    fn key(&self, name: &str) -> String {
        if self.dir.is_empty() { name.to_owned() } else { format!("{}/{name}", self.dir) }
    }
}

impl Folder for Prefix<'_> {
    const HOLDS_EMPTY_DIRS: bool = false;

    fn names(&self) -> io::Result<Vec<Vec<u8>>> {
        Ok(self
            .listing
            .get(&self.dir)
            .into_iter()
            .flat_map(BTreeMap::keys)
            .map(|name| name.clone().into_bytes())
            .collect())
    }

    fn probe(&self, name: &[u8]) -> io::Result<Option<Probe>> {
        let found =
            self.listing.get(&self.dir).zip(str::from_utf8(name).ok()).and_then(|(names, name)| names.get(name));
        Ok(found.map(|state| state.map_or(Probe::Dir, |state| Probe::Leaf(Some(state)))))
    }

    fn examine(&self, name: &str, expected: Option<&Entry>) -> io::Result<Option<Found>> {
        let key = self.key(name);
        Ok(self.bucket.head(&key)?.map(|object| describe(self.bucket, &key, &object, expected)).transpose()?)
    }

    fn folder(&self, name: &str) -> io::Result<Self> {
        Ok(Self { bucket: self.bucket, listing: self.listing.clone(), dir: self.key(name) })
    }

    fn read(&self, path: &str) -> io::Result<Option<impl Read>> {
        Ok(self.bucket.stream(&self.key(path))?)
    }
}
