//! Brings what changed in the directory into the table.

use std::collections::{BTreeSet, HashSet};

use nix::errno::Errno;
use nix::sys::stat::SFlag;

use super::inspect::{Found, inspect, open_file};
use super::{Item, LeftOut, PassedOver, PlainDirectory};
use crate::base::beneath::{self, Dir};
use crate::base::error::Context;
use crate::base::limits::PATH_DEPTH;
use crate::base::path::{RESERVED, join_bytes};
use crate::ignore_rules::{NameKind, RULE_FILES, Rules, Selection, UnusableRuleFile, read_rule_file};
use crate::store::Entry;
use crate::workcopy::{FsError, SharedTable};
use crate::{Error, RepoPath, Result};

/// A name that has turned into something else at each of this many looks is passed over.
const LOOKS: usize = 8;

struct Scan<'a> {
    table: &'a SharedTable,
    /// The paths that were heard of, and the directories that lead to them.
    heard: HashSet<RepoPath>,
    leading: HashSet<RepoPath>,
    believes_deletions: bool,
}

/// How much of a directory to look at.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Depth {
    Heard,
    Whole,
    /// It may be another directory than the one that is watched.
    Afresh,
}

/// Gives the text of the rule file at `file`, which lies in `dir`, if there is one.
fn rule_file_text(dir: &Dir, file: &RepoPath) -> Result<Option<Vec<u8>>> {
    match Found::of(dir.stat(file.name().as_bytes())).at(file.as_str())? {
        Found::Is(Some(stat)) if beneath::file_type(&stat) == SFlag::S_IFREG => {}
        _ => return Ok(None),
    }
    match open_file(dir, file.name()).at(file.as_str())? {
        Found::Is(opened) => read_rule_file(opened).map(Some).at(file.as_str()),
        Found::Nothing | Found::Replaced => Ok(None),
        Found::Unreadable => Err(Error::io(format_args!("the ignore file `{file}`"), Errno::EACCES)
            .with("path", file)
            .next("make it readable, or remove it")),
    }
}

impl PlainDirectory {
    pub(super) fn check_in(
        &mut self,
        table: &SharedTable,
        root: &Dir,
        whole: bool,
        believes_deletions: bool,
    ) -> Result<()> {
        let mut heard = self.watch.heard();
        let passed_over = std::mem::take(&mut self.passed_over);
        if let Some(heard) = &mut heard {
            heard.extend(passed_over.into_keys());
        }
        let (depth, heard) = match heard {
            Some(heard) if !believes_deletions => (Depth::Afresh, heard),
            Some(heard) if whole => (Depth::Whole, heard),
            Some(heard) if heard.is_empty() => return Ok(()),
            Some(heard) => (Depth::Heard, heard),
            None => (Depth::Afresh, HashSet::new()),
        };
        let leading = heard.iter().flat_map(RepoPath::ancestors).collect();
        let mut scan = Scan { table, heard, leading, believes_deletions };
        self.scan_dir(&mut scan, root, &RepoPath::root(), Some(&Rules::default()), depth)
            .inspect_err(|_| self.watch.distrust())
    }

    /// This recurses no deeper than a committed path may go. There are no rules beneath an unusable rule file.
    fn scan_dir(
        &mut self,
        scan: &mut Scan<'_>,
        dir: &Dir,
        path: &RepoPath,
        outer_rules: Option<&Rules>,
        mut depth: Depth,
    ) -> Result<()> {
        let (on_disk, folder) = (self.root.join(path.as_str()), self.folders.entry(path.clone()).or_default());
        // Watching comes before listing, so that nothing falls between the two.
        if !std::mem::replace(&mut folder.watched, true) || depth == Depth::Afresh {
            self.watch.add(&on_disk);
        }
        if RULE_FILES.iter().any(|name| scan.heard.contains(&path.join(name))) {
            depth = depth.max(Depth::Whole);
        }
        let read = |name: &str| rule_file_text(dir, &path.join(name));
        let rules = match outer_rules.map(|outer| outer.enter(path.as_str().as_bytes(), read)).transpose() {
            Ok(rules) => rules,
            Err(UnusableRuleFile { name, error }) => {
                self.passed_over.insert(path.join(name), PassedOver::UnusableRules(error));
                None
            }
        };

        let listed = match dir.names() {
            Err(error) if path.is_root() => return Err(error).at(&on_disk),
            listed => Found::of(listed).at(&on_disk)?,
        };
        let listed = match listed {
            Found::Is(names) => names,
            Found::Nothing => Vec::new(),
            Found::Unreadable | Found::Replaced => {
                self.passed_over.insert(path.clone(), PassedOver::Unreadable);
                return Ok(());
            }
        };
        for name in self.names_to_scan(dir, path, listed, rules.as_ref())? {
            let child = path.join(&name);
            let was_dir = self.known(&child).map(|known| known.entry.is_dir());
            let is_heard = scan.heard.contains(&child);
            if depth == Depth::Heard && was_dir.is_some() && !is_heard && !scan.leading.contains(&child) {
                continue;
            }
            if let Some(inner) = self.scan_name(scan, dir, &child)? {
                let depth = if is_heard || was_dir != Some(true) { Depth::Afresh } else { depth };
                self.scan_dir(scan, &inner, &child, rules.as_ref(), depth)?;
            }
        }
        Ok(())
    }

    /// Gives the known names, and those of `listed` that belong in the table. The others are noted as left out.
    fn names_to_scan(
        &mut self,
        dir: &Dir,
        path: &RepoPath,
        listed: Vec<Vec<u8>>,
        rules: Option<&Rules>,
    ) -> Result<BTreeSet<String>> {
        let (mut names, mut left_out) = (BTreeSet::from_iter(self.names_in(path)), LeftOut::default());
        for name in listed {
            let text = str::from_utf8(&name).ok();
            if text.is_some_and(|text| names.contains(text) || (path.is_root() && text == RESERVED)) {
                continue;
            }
            let kind = match Found::of(dir.stat(&name)).at(self.root.join(path.as_str()))? {
                Found::Is(Some(stat)) => beneath::file_type(&stat),
                Found::Is(None) | Found::Nothing => continue,
                // The directory has lost its permissions since it was listed.
                Found::Unreadable | Found::Replaced => {
                    self.passed_over.insert(path.clone(), PassedOver::Unreadable);
                    continue;
                }
            };
            let whole = join_bytes(path.as_str().as_bytes(), &name);
            let name_kind = match kind {
                SFlag::S_IFDIR => NameKind::Dir,
                SFlag::S_IFREG | SFlag::S_IFLNK => NameKind::Leaf,
                _ => NameKind::Special,
            };
            let selection = rules.unwrap_or(&Rules::default()).select(&whole, name_kind, false, || false);
            match text {
                Some(text) if kind == SFlag::S_IFREG && RULE_FILES.contains(&text) => _ = names.insert(text.to_owned()),
                _ if selection != Selection::Take => left_out.ignored.push(whole),
                _ if rules.is_none() => left_out.undecided.push(whole),
                Some(text) => _ = names.insert(text.to_owned()),
                None => left_out.not_utf8.push(whole),
            }
        }
        if left_out.ignored.is_empty() && left_out.not_utf8.is_empty() && left_out.undecided.is_empty() {
            self.left_out.remove(path);
        } else {
            self.left_out.insert(path.clone(), left_out);
        }
        Ok(names)
    }

    /// Brings one name into the table. Gives the directory to scan next, if it is one.
    fn scan_name(&mut self, scan: &mut Scan<'_>, dir: &Dir, path: &RepoPath) -> Result<Option<Dir>> {
        for _ in 0..LOOKS {
            let found = inspect(dir, path.name(), self.known(path));
            let found = found.or_else(|cause| Err(cause).at(self.root.join(path.as_str())))?;
            match found.and_then(|item| self.take_item(scan, dir, path, item))? {
                Found::Is(inner) => return Ok(inner),
                Found::Nothing => {
                    self.take_removal(scan, path)?;
                    return Ok(None);
                }
                Found::Unreadable => break,
                Found::Replaced => {}
            }
        }
        self.passed_over.entry(path.clone()).or_insert(PassedOver::Unreadable);
        Ok(None)
    }

    /// Changes nothing unless what was `seen` can still be opened.
    fn take_item(&mut self, scan: &mut Scan<'_>, dir: &Dir, path: &RepoPath, seen: Item) -> Result<Found<Option<Dir>>> {
        if seen.entry.is_dir() {
            return self.take_dir(scan, dir, path);
        }
        if let Some(known) = self.known(path).filter(|known| known.entry == seen.entry) {
            if known.state != seen.state {
                self.update_index(path, Some(seen));
            }
            return Ok(Found::Is(None));
        }
        let taken = if let Entry::Symlink { target } = &seen.entry {
            self.make_way(scan, path)?;
            Found::Is(scan.table.put_symlink(path, target)?)
        } else {
            let executable = matches!(seen.entry, Entry::File { executable: true, .. });
            open_file(dir, path.name()).at(self.root.join(path.as_str()))?.and_then(|file| -> Result<_> {
                self.make_way(scan, path)?;
                Ok(Found::Is(scan.table.put_file(path, file, executable)?))
            })?
        };
        taken.and_then(|entry| {
            let state = if entry == seen.entry { seen.state } else { None };
            self.update_index(path, Some(Item { entry, state }));
            Ok(Found::Is(None))
        })
    }

    fn take_dir(&mut self, scan: &mut Scan<'_>, dir: &Dir, path: &RepoPath) -> Result<Found<Option<Dir>>> {
        if path.segments().count() > PATH_DEPTH {
            self.passed_over.insert(path.clone(), PassedOver::TooDeep);
            return Ok(Found::Is(None));
        }
        let is_known = self.known(path).is_some_and(|known| known.entry.is_dir());
        let mut opened = dir.dir(path.name());
        if !is_known {
            // Opening it takes the right to read it, and this takes the right to search it too.
            opened = opened.and_then(|inner| inner.dir(""));
        }
        Found::of(opened).at(self.root.join(path.as_str()))?.and_then(|inner| {
            if !is_known {
                scan.table.put_dir(path)?;
                self.update_index(path, Some(Item { entry: Entry::Dir, state: None }));
            }
            Ok(Found::Is(Some(inner)))
        })
    }

    /// Removes a directory whose place a file or a symlink has taken.
    fn make_way(&mut self, scan: &mut Scan<'_>, path: &RepoPath) -> Result<()> {
        if self.known(path).is_some_and(|known| known.entry.is_dir()) {
            self.take_removal(scan, path)?;
        }
        Ok(())
    }

    /// Work that came from a mount can be of any depth, so this does not recurse.
    fn take_removal(&mut self, scan: &mut Scan<'_>, top: &RepoPath) -> Result<()> {
        let (mut parents_first, mut waiting) = (Vec::new(), vec![top.clone()]);
        while let Some(path) = waiting.pop() {
            waiting.extend(self.names_in(&path).iter().map(|name| path.join(name)));
            parents_first.push(path);
        }
        for path in parents_first.iter().rev() {
            match scan.believes_deletions.then(|| scan.table.remove_path(path)) {
                // It holds what the agent cannot see, so it stays, and comes back on disk.
                Some(Err(FsError::Errno(Errno::EACCES | Errno::ENOTEMPTY))) => self.shown = None,
                None | Some(Ok(()) | Err(FsError::Errno(Errno::ENOENT))) => {}
                Some(Err(fault)) => return Err(fault.into()),
            }
            self.update_index(path, None);
        }
        Ok(())
    }
}
