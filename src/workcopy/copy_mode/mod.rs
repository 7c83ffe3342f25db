//! Copy mode: a plain directory, kept in step with the table where there is no FUSE.
//!
//! The table stays the working copy. Before a request, what changed in the directory is checked in. After
//! the request, what changed in the table is checked out. An index of what both last agreed on tells which side moved.
//! Ignored files stay on disk.

mod check_in;
mod check_out;
mod inspect;
mod watch;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use self::watch::Watch;
use super::SharedTable;
use super::handlers::Effect;
use super::table::{Current, Tolerance, Uncommitted, Work, drop_new};
use crate::base::beneath::Dir;
use crate::base::disk::{self, if_exists};
use crate::base::error::Context;
use crate::base::ids::CommitId;
use crate::base::path::RESERVED;
use crate::policy::region::Region;
use crate::source::Displaced;
use crate::store::Entry;
use crate::{Error, RepoPath, Result};

const HEADER: &[u8; 8] = b"SECTIDX1";
/// Without this file the directory is a new or a wiped one, and what it lacks was not deleted on purpose.
/// It keeps git out of `.section` too.
const FILLED_MARKER: &str = ".gitignore";

#[derive(Clone, Serialize, Deserialize)]
struct Item {
    entry: Entry,
    /// Vouches for `entry` while the file's `stat` gives the same.
    state: Option<u128>,
}

#[derive(Default, Serialize, Deserialize)]
struct Folder {
    items: BTreeMap<String, Item>,
    #[serde(skip)]
    watched: bool,
}

/// What one directory holds that the table does not.
#[derive(Default)]
struct LeftOut {
    ignored: Vec<Vec<u8>>,
    not_utf8: Vec<Vec<u8>>,
    /// New paths that an unusable rule file may or may not ignore.
    undecided: Vec<Vec<u8>>,
}

/// Why a scan left a path as the table had it.
enum PassedOver {
    Unreadable,
    /// No commit can hold this directory, so the scan need not go in.
    TooDeep,
    UnusableRules(Error),
}

/// What may be work, though the table does not hold it. A directory stands for all that it holds.
#[derive(Default)]
pub(super) struct OnlyOnDisk {
    pub unreadable: Vec<Vec<u8>>,
    pub too_deep: Vec<Vec<u8>>,
    not_utf8: Vec<Vec<u8>>,
    /// Unusable rule files, and the new paths beneath them.
    undecided: Vec<Vec<u8>>,
}

impl OnlyOnDisk {
    pub(super) fn all(&self) -> Vec<Vec<u8>> {
        [&self.unreadable[..], &self.too_deep, &self.not_utf8, &self.undecided].concat()
    }
}

pub(super) struct PlainDirectory {
    root: PathBuf,
    index_file: PathBuf,
    folders: HashMap<RepoPath, Folder>,
    unsaved: bool,
    left_out: BTreeMap<RepoPath, LeftOut>,
    /// Every scan looks at these again, whether or not it has heard of them.
    passed_over: BTreeMap<RepoPath, PassedOver>,
    /// The table's base and read scope when it was last checked out, unless it has changed otherwise since.
    shown: Option<(Option<CommitId>, Option<Region>)>,
    watch: Watch,
    /// Files that were kept, and that nobody has been told of yet.
    displaced: Vec<Displaced>,
}

impl PlainDirectory {
    pub(super) fn open(root: &Path, state_dir: &Path) -> Result<Self> {
        let index_file = state_dir.join("index");
        let read = |bytes: Vec<u8>| {
            let body =
                bytes.strip_prefix(HEADER).ok_or_else(|| disk::corrupt(&index_file, "its version is unknown"))?;
            postcard::from_bytes(body).map_err(|cause| disk::corrupt(&index_file, cause))
        };
        let folders = if_exists(std::fs::read(&index_file)).at(&index_file)?.map(read).transpose()?.unwrap_or_default();
        let (root, watch) = (root.to_owned(), Watch::start(root, state_dir));
        Ok(Self {
            root,
            index_file,
            folders,
            unsaved: false,
            left_out: BTreeMap::new(),
            passed_over: BTreeMap::new(),
            shown: None,
            watch,
            displaced: Vec::new(),
        })
    }

    /// Makes the table show the directory, ahead of a request.
    pub(super) fn before(&mut self, table: &SharedTable, effect: Effect) -> Result<()> {
        let root = self.open_root()?;
        let marker = format!("{RESERVED}/{FILLED_MARKER}");
        let is_filled = root.file(&marker).is_ok();
        if is_filled || self.shown.is_none() {
            self.after(table, Effect::Looks)?;
        }
        self.check_in(table, &root, effect >= Effect::Reads || !is_filled, is_filled)?;
        if !is_filled {
            self.after(table, Effect::Changes)?;
            root.make_dirs(RESERVED)
                .and_then(|dir| {
                    dir.unlink(FILLED_MARKER).and_then(|()| dir.create(FILLED_MARKER, 0o444)?.write_all(b"*\n"))
                })
                .at(&self.root)?;
        }
        self.save(table)
    }

    /// Makes the directory show the table.
    pub(super) fn after(&mut self, table: &SharedTable, effect: Effect) -> Result<()> {
        let current = Some((table.base(), table.readable()));
        if effect >= Effect::Changes || self.shown != current {
            self.shown = None;
            self.check_out(table, &self.open_root()?)?;
            self.shown = current;
        }
        self.save(table)
    }

    pub(crate) fn take_displaced(&mut self) -> Vec<Displaced> {
        std::mem::take(&mut self.displaced)
    }

    fn open_root(&self) -> Result<Dir> {
        Dir::open(&self.root).at(&self.root).map_err(|error| error.next("if it was moved, move it back; if it was deleted, attach elsewhere, and the work that was seen returns"))
    }

    fn save(&mut self, table: &SharedTable) -> Result<()> {
        if self.unsaved {
            // An index ahead of the journal would have an edit taken for outdated.
            table.close()?;
            let body = postcard::to_stdvec(&self.folders).map_err(io::Error::other).at(&self.index_file)?;
            disk::replace(&self.index_file, |out| out.write_all(HEADER).and_then(|()| out.write_all(&body)))?;
        }
        self.unsaved = false;
        Ok(())
    }

    fn known(&self, path: &RepoPath) -> Option<&Item> {
        self.folders.get(&path.parent())?.items.get(path.name())
    }

    fn names_in(&self, dir: &RepoPath) -> Vec<String> {
        self.folders.get(dir).iter().flat_map(|folder| folder.items.keys()).cloned().collect()
    }

    fn update_index(&mut self, path: &RepoPath, item: Option<Item>) {
        self.unsaved = true;
        if !item.as_ref().is_some_and(|item| item.entry.is_dir()) {
            self.folders.remove(path);
            self.left_out.remove(path);
        }
        let items = &mut self.folders.entry(path.parent()).or_default().items;
        match item {
            Some(item) => items.insert(path.name().to_owned(), item),
            None => items.remove(path.name()),
        };
    }

    /// Adds to a scan what only the directory holds.
    pub(super) fn complete(&self, uncommitted: &mut Uncommitted, tolerance: Tolerance) -> Result<OnlyOnDisk> {
        let mut on_disk = OnlyOnDisk::default();
        for left_out in self.left_out.values() {
            uncommitted.ignored.extend_from_slice(&left_out.ignored);
            on_disk.not_utf8.extend_from_slice(&left_out.not_utf8);
            on_disk.undecided.extend_from_slice(&left_out.undecided);
        }
        uncommitted.ignored.sort();
        for (path, why) in &self.passed_over {
            match why {
                PassedOver::Unreadable => on_disk.unreadable.push(path.as_str().into()),
                PassedOver::TooDeep => on_disk.too_deep.push(path.as_str().into()),
                PassedOver::UnusableRules(_) if tolerance == Tolerance::Export => {
                    on_disk.undecided.push(path.as_str().into())
                }
                // To go on without the rules could commit what they keep out.
                PassedOver::UnusableRules(error) => return Err(error.clone()),
            }
        }

        // As in a mount, a new directory that holds only ignored files is no more wanted than they are.
        let mut unwanted: Vec<&Vec<u8>> = uncommitted.ignored.iter().chain(&on_disk.unreadable).collect();
        unwanted.sort();
        drop_new(&mut uncommitted.work, |item| {
            let inside = [&item.path[..], b"/"].concat();
            let first_after = unwanted.get(unwanted.partition_point(|path| **path < inside));
            first_after.is_some_and(|path| path.starts_with(&inside))
        });

        // These are refused by name, whatever they hold. An export copies them from the directory instead.
        if tolerance != Tolerance::Export {
            let mut refused: BTreeSet<&Vec<u8>> = on_disk.not_utf8.iter().chain(&on_disk.too_deep).collect();
            for work in &uncommitted.work {
                refused.remove(&work.path);
            }
            for path in refused {
                uncommitted.work.push(Work {
                    path: path.clone(),
                    old: None,
                    new: Some(Current::Known(Entry::Dir, None)),
                });
            }
        }
        Ok(on_disk)
    }
}
