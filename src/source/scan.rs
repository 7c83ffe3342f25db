//! Compares plain files with a tree, and stages the difference. Imports and drift both come through here.
//!
//! People and programs go on working in a directory while it is scanned. A path that cannot be read, or that changes
//! its kind or goes in mid-look, is passed over: it counts as unchanged, and never as deleted.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::errno::Errno;
use rayon::prelude::*;

use super::stat_cache::{StatCache, claim};
use super::{Difference, Exclusion, Found, LeftOut, Progress, Scan, ScanOptions, Storage};
use crate::base::beneath::errno;
use crate::base::hash::Hash;
use crate::base::limits;
use crate::base::path::{RESERVED, join_bytes};
use crate::base::text::printable;
use crate::ignore_rules::{NameKind, Rules, Selection, read_rule_file};
use crate::staging::{StagedChange, Staging};
use crate::store::object::ObjectRef;
use crate::store::reader::Store;
use crate::store::tree::{Node, Tree};
use crate::store::{Change, Entry};
use crate::{Error, RepoPath, Result};

/// What a name is, as far as that is cheap to tell.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Probe {
    Dir,
    /// A file or a symlink. The number identifies its present state, if it has settled.
    Leaf(Option<u128>),
    Special,
}

/// One directory of plain files.
pub(super) trait Folder: Sized + Sync {
    /// If not, a directory that is absent has not been removed: it has only no files.
    const HOLDS_EMPTY_DIRS: bool;

    fn names(&self) -> io::Result<Vec<Vec<u8>>>;
    fn probe(&self, name: &[u8]) -> io::Result<Option<Probe>>;
    /// `expected` fills in what the source cannot tell.
    fn examine(&self, name: &str, expected: Option<&Entry>) -> io::Result<Option<Found>>;
    fn folder(&self, name: &str) -> io::Result<Self>;
    /// `path` may lie deeper. `None` if it is no file.
    fn read(&self, path: &str) -> io::Result<Option<impl Read>>;

    /// Fails if the file `name` may not be read.
    fn check_readable(&self, _name: &str) -> io::Result<()> {
        Ok(())
    }

    /// Says whether `name`, as `examine` found it, is exactly `entry`.
    fn matches(&self, name: &str, found: &Found, entry: &Entry) -> io::Result<bool> {
        Ok(match (found, entry) {
            (Found::Dir, Entry::Dir) => true,
            (Found::Symlink(found), Entry::Symlink { target }) => found == target,
            (Found::File { size, executable, hash: known }, Entry::File { hash, size: wanted, executable: was })
                if (size, executable) == (wanted, was) =>
            {
                match known {
                    Some(known) => known == hash,
                    None => self.read(name)?.map(Hash::of_reader).transpose()?.is_some_and(|(found, _)| found == *hash),
                }
            }
            _ => false,
        })
    }

    fn holds_entry(&self, name: &str, entry: &Entry) -> io::Result<bool> {
        self.examine(name, Some(entry))?.map_or(Ok(false), |found| self.matches(name, &found, entry))
    }

    /// Says whether `name` is one of `entries`, where `None` means absent.
    fn holds(&self, name: &str, entries: [Option<&Entry>; 2]) -> io::Result<bool> {
        let Some(found) = self.examine(name, entries[0].or(entries[1]))? else {
            // A special file counts as absent, but is in the way of anything that is to be written or removed.
            return Ok(entries == [None, None]
                || (entries.contains(&None) && self.probe(name.as_bytes())? != Some(Probe::Special)));
        };
        match entries {
            [Some(first), Some(second)] => Ok(self.matches(name, &found, first)? || self.holds_entry(name, second)?),
            [Some(only), None] | [None, Some(only)] => self.matches(name, &found, only),
            [None, None] => Ok(false),
        }
    }
}

/// The root of a scan, and what to call it in an error.
pub(super) struct ScanRoot<F> {
    pub folder: F,
    pub label: String,
}

#[derive(Default)]
struct Findings {
    scan: Scan,
    /// These are claims for the stat cache.
    confirmed: Vec<u128>,
}

struct Scanner<'a> {
    label: &'a str,
    known: Option<(&'a Store, &'a StatCache)>,
    options: &'a ScanOptions,
}

impl<F: Folder> ScanRoot<F> {
    pub(super) fn compare(
        &self,
        storage: &dyn Storage,
        store: &Store,
        tree: Option<ObjectRef>,
        options: &ScanOptions,
    ) -> Result<Scan> {
        let cache = if options.distrust { StatCache::default() } else { StatCache::load(storage)? };
        let found = Scanner { label: &self.label, known: Some((store, &cache)), options }.run(&self.folder, tree)?;
        if !options.distrust {
            cache.replace(found.confirmed, storage);
        }
        Ok(found.scan)
    }

    pub(super) fn everything(&self, options: &ScanOptions) -> Result<Scan> {
        Ok(Scanner { label: &self.label, known: None, options }.run(&self.folder, None)?.scan)
    }

    /// With a `storage`, its next scan need not read these files again.
    pub(crate) fn stage(
        &self,
        storage: Option<&dyn Storage>,
        found: Vec<Difference>,
        staging: &Staging,
        progress: Progress<'_>,
    ) -> Result<Vec<StagedChange>> {
        limits::check_changes(found.iter().map(|it| (it.path.as_str().as_bytes(), it.found.is_some())))?;
        let (done, total) = (AtomicUsize::new(0), found.len());
        let stage_one = |difference: Difference| {
            progress(done.fetch_add(1, Ordering::Relaxed) + 1, total);
            self.stage_one(difference, staging).transpose()
        };
        let (staged, confirmed): (Vec<_>, Vec<_>) =
            found.into_par_iter().filter_map(stage_one).collect::<Result<_>>()?;
        if let Some(storage) = storage {
            StatCache::load(storage)?.extend(confirmed.into_iter().flatten().collect(), storage);
        }
        Ok(staged)
    }

    /// Gives the change and its claim for the stat cache, unless the file has gone, or gone back, since the scan.
    fn stage_one(&self, difference: Difference, staging: &Staging) -> Result<Option<(StagedChange, Option<u128>)>> {
        let Difference { path, expected, found, state } = difference;
        let failed = |cause| Error::io(format_args!("{}/{path}", self.label), cause);
        let (new, content) = match found {
            None => (None, None),
            Some(Found::Dir) => (Some(Entry::Dir), None),
            Some(Found::Symlink(target)) => (Some(Entry::Symlink { target }), None),
            Some(Found::File { size, executable, .. }) => match self.folder.read(path.as_str()) {
                Ok(Some(file)) => Some(staging.add(file, size, executable).map_err(failed)?).unzip(),
                Err(error) if reason_to_pass_over(&error).is_none() => return Err(failed(error)),
                Ok(None) | Err(_) => return Ok(None),
            },
        };
        if new == expected {
            return Ok(None);
        }
        let confirmed = state.zip(new.as_ref()).and_then(|(state, new)| claim(state, new));
        Ok(Some((StagedChange { change: Change { path, old: expected, new }, content }, confirmed)))
    }
}

/// Any other error is the disk's, and fails the scan.
fn reason_to_pass_over(error: &io::Error) -> Option<Exclusion> {
    match errno(error) {
        Errno::EACCES | Errno::EPERM => Some(Exclusion::Unreadable),
        Errno::ENOENT | Errno::ENOTDIR | Errno::ELOOP | Errno::EINVAL | Errno::ESTALE => Some(Exclusion::Changing),
        // Another user's FUSE mount is refused, and one whose daemon has died is not connected.
        Errno::ENOTCONN => Some(Exclusion::Unreadable),
        _ => None,
    }
}

/// A directory with the names that it held when it was opened.
struct Listed<F> {
    dir: F,
    names: Vec<Vec<u8>>,
}

impl<F: Folder> Listed<F> {
    fn open(parent: &F, name: &str) -> io::Result<Self> {
        let dir = parent.folder(name)?;
        Ok(Self { names: dir.names()?, dir })
    }
}

impl Scanner<'_> {
    fn failed(&self, path: &[u8]) -> impl Fn(io::Error) -> Error {
        move |cause| Error::io(format_args!("{}/{}", self.label, printable(path)), cause)
    }

    fn run(&self, root: &impl Folder, tree: Option<ObjectRef>) -> Result<Findings> {
        let mut found = Findings::default();
        let names = root.names().map_err(self.failed(b""))?;
        self.walk(Some(root), names, &RepoPath::root(), tree, Rules::default(), &mut found)?;
        Ok(found)
    }

    fn pass_over(&self, path: &[u8], is_dir: bool, error: io::Error, out: &mut Findings) -> Result<()> {
        let Some(reason) = reason_to_pass_over(&error) else { return Err(self.failed(path)(error)) };
        out.scan.left_out.push(LeftOut::new(path, is_dir, reason));
        Ok(())
    }

    /// Gives the rules in force inside `dir`, which holds `names`.
    fn enter(&self, rules: &Rules, dir: &impl Folder, path: &RepoPath, names: &BTreeSet<Vec<u8>>) -> Result<Rules> {
        let read = |name: &str| {
            if self.options.no_ignore || !names.contains(name.as_bytes()) {
                return Ok(None);
            }
            let text = dir.read(name).and_then(|file| file.map(read_rule_file).transpose());
            text.map_err(self.failed(path.join(name).as_str().as_bytes()))
        };
        Ok(rules.enter(path.as_str().as_bytes(), read)?)
    }

    /// `dir` is `None` where the tree has a directory and the source does not.
    fn walk<F: Folder>(
        &self,
        dir: Option<&F>,
        listed: Vec<Vec<u8>>,
        path: &RepoPath,
        tree: Option<ObjectRef>,
        mut rules: Rules,
        out: &mut Findings,
    ) -> Result<()> {
        let tree = self.known.map_or_else(|| Ok(Arc::<Tree>::default()), |(store, _)| store.tree(tree))?;
        let mut names: BTreeSet<Vec<u8>> = tree.0.iter().map(|child| child.name.clone().into_bytes()).collect();
        names.extend(listed);
        if let Some(dir) = dir {
            rules = self.enter(&rules, dir, path, &names)?;
        }
        let names: Vec<Vec<u8>> = names.into_iter().collect();
        let parts = names.par_iter().try_fold(Findings::default, |mut found, name| {
            self.visit(dir, path, name, &tree, &rules, &mut found)?;
            Ok(found)
        });
        for part in parts.collect::<Result<Vec<_>>>()? {
            out.scan.differences.extend(part.scan.differences);
            out.scan.left_out.extend(part.scan.left_out);
            out.confirmed.extend(part.confirmed);
        }
        Ok(())
    }

    fn visit<F: Folder>(
        &self,
        dir: Option<&F>,
        parent: &RepoPath,
        name: &[u8],
        tree: &Tree,
        rules: &Rules,
        out: &mut Findings,
    ) -> Result<()> {
        let bytes = join_bytes(parent.as_str().as_bytes(), name);
        let old = str::from_utf8(name).ok().and_then(|name| tree.get(name)).map(|child| &child.node);
        let implied =
            (dir.is_some() && !F::HOLDS_EMPTY_DIRS && matches!(old, Some(Node::Dir(_)))).then_some(Probe::Dir);
        let probe = match dir.map(|dir| dir.probe(name)).transpose() {
            Ok(probe) => probe.flatten().or(implied),
            Err(error) => return self.pass_over(&bytes, false, error, out),
        };
        let is_dir = probe == Some(Probe::Dir);
        let path = RepoPath::from_bytes(&bytes).ok().filter(|path| path.check_committable().is_ok());
        let is_in = |paths: &[RepoPath]| path.as_ref().is_some_and(|path| paths.binary_search(path).is_ok());
        let kind = match probe {
            Some(Probe::Dir) => NameKind::Dir,
            Some(Probe::Special) => NameKind::Special,
            Some(Probe::Leaf(_)) | None => NameKind::Leaf,
        };
        let everything = Rules::everything();
        let deciding = if is_in(&self.options.withhold) { &everything } else { rules };
        let selection = deciding.select(&bytes, kind, old.is_some(), || is_in(&self.options.exclude));
        let exclusion = match &path {
            _ if old.is_some() => None,
            _ if selection == Selection::KeepLocal || bytes == RESERVED.as_bytes() => Some(Exclusion::Local),
            _ if selection == Selection::Ignore && !path.as_ref().is_some_and(|path| self.is_included(path)) => {
                Some(Exclusion::Ignored)
            }
            None => Some(Exclusion::BadName),
            Some(_) => None,
        };
        let (None, Some(path)) = (exclusion, path) else {
            out.scan.left_out.extend(exclusion.map(|reason| LeftOut::new(&bytes, is_dir, reason)));
            return Ok(());
        };

        let (inner, names) = match dir {
            Some(dir) if is_dir => match Listed::open(dir, path.name()) {
                Ok(Listed { dir, names }) => (Some(dir), names),
                Err(error) => return self.pass_over(&bytes, is_dir, error, out),
            },
            _ => (None, Vec::new()),
        };
        let own_position = out.scan.differences.len();
        if let Err(error) = self.compare(dir.zip(probe), &path, old.map(Node::entry), out) {
            return self.pass_over(&bytes, is_dir, error, out);
        }
        let subtree = old.and_then(Node::subtree);
        if is_dir || subtree.is_some() {
            let left_out = out.scan.left_out.len();
            // The options can leave out a directory that no rule does.
            let rules = if selection == Selection::Take { rules.clone() } else { everything };
            self.walk(inner.as_ref(), names, &path, subtree, rules, out)?;
            // A new directory that holds only what is left out is no more wanted than its content.
            if old.is_none() && out.scan.differences.len() == own_position + 1 && out.scan.left_out.len() > left_out {
                out.scan.differences.pop();
            }
        }
        Ok(())
    }

    /// Says whether `path` is to be taken whatever the rules say, or leads to something that is.
    fn is_included(&self, path: &RepoPath) -> bool {
        let include = &self.options.include;
        include.get(include.partition_point(|other| other < path)).is_some_and(|next| next.is_within(path))
    }

    fn compare(
        &self,
        there: Option<(&impl Folder, Probe)>,
        path: &RepoPath,
        expected: Option<Entry>,
        out: &mut Findings,
    ) -> io::Result<()> {
        let (found, state) = match there {
            None | Some((_, Probe::Special)) => (None, None),
            Some((_, Probe::Dir)) if expected == Some(Entry::Dir) => return Ok(()),
            Some((_, Probe::Dir)) => (Some(Found::Dir), None),
            Some((dir, Probe::Leaf(state))) => {
                let claim = state.zip(expected.as_ref()).and_then(|(state, expected)| claim(state, expected));
                let cached = claim.zip(self.known).is_some_and(|(claim, (_, cache))| cache.contains(claim));
                let mut found = if cached { None } else { dir.examine(path.name(), expected.as_ref())? };
                if self.options.distrust
                    && let Some(Found::File { hash, .. }) = &mut found
                {
                    *hash = None;
                }
                let is_as_expected = match (&found, &expected) {
                    (Some(found), Some(expected)) => dir.matches(path.name(), found, expected)?,
                    _ => cached,
                };
                if is_as_expected {
                    out.confirmed.extend(claim);
                    return Ok(());
                }
                match found {
                    Some(Found::File { .. }) => dir.check_readable(path.name())?,
                    Some(Found::Symlink(_)) => {}
                    // It was a file or a symlink a moment ago.
                    Some(Found::Dir) | None => return Err(Errno::ENOENT.into()),
                }
                (found, state)
            }
        };
        if expected.is_some() || found.is_some() {
            out.scan.differences.push(Difference { path: path.clone(), expected, found, state });
        }
        Ok(())
    }
}
