//! The plain files in a bucket: how one is labelled, and the bucket as a scan sees it.
//!
//! An object carries its mode and its hash as user metadata, and a symlink's content is its target. An object without
//! those labels was written by someone else. A directory is only the prefix of its files.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read};
use std::sync::Arc;

use object_store::{Attribute, Attributes, ObjectMeta};

use super::bucket::Bucket;
use crate::Result;
use crate::base::hash::Hash;
use crate::base::limits::PATH_BYTES;
use crate::base::path::RESERVED;
use crate::source::Found;
use crate::source::scan::{Folder, Probe};
use crate::store::Entry;

const MODE: Attribute = Attribute::Metadata(std::borrow::Cow::Borrowed("section-mode"));
const VERSION: Attribute = Attribute::Metadata(std::borrow::Cow::Borrowed("section-version"));

pub fn labels(entry: &Entry) -> Attributes {
    let version = entry.version().map(|hash| (VERSION, hash.to_string()));
    [(MODE, entry.mode().to_owned())].into_iter().chain(version).collect()
}

/// What an object is, if `labels` are Section's own.
pub fn labelled(bucket: &Bucket, key: &str, meta: &ObjectMeta, labels: &Attributes) -> Result<Option<Found>> {
    let Some((mode, hash)) = labels.get(&MODE).zip(labels.get(&VERSION).and_then(|hash| hash.parse::<Hash>().ok()))
    else {
        return Ok(None);
    };
    Ok(match mode.as_ref() {
        "120000" if (1..=PATH_BYTES as u64).contains(&meta.size) => {
            bucket.get(key, None)?.map(|(target, _)| Found::Symlink(target.to_vec().into()))
        }
        mode => Some(Found::File { size: meta.size, executable: mode == "100755", hash: Some(hash) }),
    })
}

/// For each directory, its names: `None` is a subdirectory, and a number is an object's state.
type Listing = HashMap<String, BTreeMap<String, Option<u128>>>;

pub struct Prefix<'a> {
    bucket: &'a Bucket,
    listing: Arc<Listing>,
    dir: String,
}

impl<'a> Prefix<'a> {
    /// For reading and examining known paths, which needs no listing.
    pub fn unlisted(bucket: &'a Bucket) -> Self {
        Self { bucket, listing: Arc::default(), dir: String::new() }
    }

    pub fn listed(bucket: &'a Bucket) -> Result<Self> {
        let (mut objects, dirs) = bucket.list_top()?;
        for dir in dirs.iter().filter(|dir| *dir != RESERVED) {
            objects.extend(bucket.list(dir)?);
        }
        let mut listing = Listing::new();
        for (key, meta) in &objects {
            let state = Hash::of(format!("{key} {:?} {} {}", meta.e_tag, meta.size, meta.last_modified)).truncated();
            let (mut path, mut state) = (key.as_str(), Some(u128::from_le_bytes(state)));
            while !path.is_empty() {
                let (dir, name) = crate::base::path::split(path);
                // A console's "folder" is an empty object with its directory's name. The directory wins.
                listing
                    .entry(dir.to_owned())
                    .or_default()
                    .entry(name.to_owned())
                    .and_modify(|known| *known = None)
                    .or_insert(state);
                (path, state) = (dir, None);
            }
        }
        Ok(Self { listing: Arc::new(listing), ..Self::unlisted(bucket) })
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
        let Some((meta, labels)) = self.bucket.head(&key)? else { return Ok(None) };
        let executable = matches!(expected, Some(Entry::File { executable: true, .. }));
        Ok(labelled(self.bucket, &key, &meta, &labels)?.or(Some(Found::File {
            size: meta.size,
            executable,
            hash: None,
        })))
    }

    fn folder(&self, name: &str) -> io::Result<Self> {
        Ok(Self { bucket: self.bucket, listing: self.listing.clone(), dir: self.key(name) })
    }

    fn read(&self, path: &str) -> io::Result<Option<impl Read>> {
        Ok(self.bucket.stream(&self.key(path))?)
    }
}
