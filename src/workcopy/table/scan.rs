//! Follows the marks to list the uncommitted work. Ignore rules apply here, and nowhere earlier.

use std::collections::{HashMap, HashSet};
use std::ops::Bound;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;

use super::Table;
use crate::base::limits::{self, TEXT_BYTES};
use crate::base::path::{bytes_are_beneath, join_bytes};
use crate::ignore_rules::{NameKind, RULE_FILES, Rules, Selection};
use crate::staging::Origin;
use crate::store::change::is_dir;
use crate::store::{Entry, Kind, Op};
use crate::workcopy::error::{FsError, FsResult};
use crate::workcopy::needs::{Answer, Need};
use crate::workcopy::node::{Anchor, Body, Ino, Mark, Name};
use crate::workcopy::snapshot::FileSnapshot;
use crate::{Code, Error, RepoPath};

/// A scan releases the lock this often.
const SLICE: Duration = Duration::from_millis(2);

/// A path that differs from the base, or that has local bytes which may.
#[derive(Clone, Debug)]
pub(crate) struct Work {
    pub path: Vec<u8>,
    pub old: Option<Entry>,
    pub new: Option<Current>,
}

#[derive(Clone, Debug)]
pub enum Current {
    /// All that a commit needs is known. A file's bytes are at the origin.
    Known(Entry, Option<Origin>),
    /// A file with bytes of its own.
    Local { file: FileSnapshot, executable: bool, incomplete: bool },
}

impl Current {
    /// Says where a file's committed bytes are, if it has any.
    pub(crate) fn origin(&self) -> Option<&Origin> {
        match self {
            Self::Known(_, origin) => origin.as_ref(),
            Self::Local { file, .. } => file.underlay.as_ref().map(|underlay| &underlay.file.at),
        }
    }

    /// Gives `None` for a file that has not been hashed.
    pub fn entry(&self) -> Option<Entry> {
        match self {
            Self::Known(entry, _) => Some(entry.clone()),
            Self::Local { file, executable, .. } => {
                Some(Entry::File { hash: file.known_hash?, size: file.size, executable: *executable })
            }
        }
    }
}

impl Work {
    pub(crate) fn op(&self) -> Op {
        Op::between(self.old.is_some(), self.new.is_some())
    }

    pub(crate) fn kind(&self) -> Kind {
        match (&self.new, &self.old) {
            (Some(Current::Known(entry, _)), _) | (None, Some(entry)) => entry.kind(),
            _ => Kind::File,
        }
    }
}

/// Takes out the new paths that are unwanted, unless other work lies beneath them.
pub(crate) fn drop_new(work: &mut Vec<Work>, is_unwanted: impl Fn(&Work) -> bool) {
    for item in std::mem::take(work).into_iter().rev() {
        let holds = |next: &Work| bytes_are_beneath(&next.path, &item.path);
        if item.old.is_some() || work.last().is_some_and(holds) || !is_unwanted(&item) {
            work.push(item);
        }
    }
    work.reverse();
}

/// What a scan does about things that it cannot find out.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Tolerance {
    /// It fails.
    Strict,
    /// It goes on where the authority refuses or is away, with what is known locally.
    Denial,
    /// It also goes on past an ignore file that it cannot use, and then lists more than that file would have let through.
    Export,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Consistency {
    /// Each file is seen as it is when the scan reaches it, and none is missed because it moved.
    PerFile,
    /// All files are seen as they were at one instant.
    Instant,
}

#[derive(Default)]
pub(crate) struct Uncommitted {
    /// These are in tree order.
    pub work: Vec<Work>,
    /// A directory stands for all that it holds.
    pub ignored: Vec<Vec<u8>>,
    /// These directories were moved, and the authority would not list their committed content.
    pub unlisted: Vec<Vec<u8>>,
}

/// This decides which untracked names are ignored.
#[derive(Clone, Default)]
struct Ignoring {
    rules: Rules,
    /// The directory is ignored itself, so no rule file in it counts.
    everything: bool,
    /// A rule file here or above could not be used. It may have lifted any rule from further up.
    is_in_doubt: bool,
}

/// A directory that the scan is in the middle of.
#[derive(Default)]
struct Visit {
    path: Vec<u8>,
    ignoring: Ignoring,
    /// The question about hidden rules is put once, so that new files cannot keep changing it.
    question: Option<Need>,
    /// This is `None` until the directory's rules have been loaded.
    ignored_by_hidden_rules: Option<HashSet<Name>>,
    last_name: Option<Name>,
    /// A new directory has its position in the work here, and how many ignored paths came before it.
    new_at: Option<(usize, usize)>,
}

/// A working copy can be of any depth, so the scan keeps a stack of its own. That also lets it stop for what it needs,
/// and go on. No step records anything until it has all that it needs.
pub(crate) struct ChangeScan {
    tolerance: Tolerance,
    consistency: Consistency,
    /// The scan is spoiled if the table moves on from one of these versions between two slices.
    layout_version: Option<u64>,
    version: Option<u64>,
    stack: Vec<(Ino, Visit)>,
    found: Uncommitted,
}

impl ChangeScan {
    pub(crate) fn new(tolerance: Tolerance, consistency: Consistency) -> Self {
        let stack = vec![(Ino::ROOT, Visit::default())];
        Self { tolerance, consistency, layout_version: None, version: None, stack, found: Uncommitted::default() }
    }

    pub(crate) fn finish(self) -> Uncommitted {
        self.found
    }

    /// Gives true at the end, and false if the scan is spoiled and must start again.
    pub(crate) fn go_on(&mut self, table: &mut Table) -> FsResult<bool> {
        // The paths on the stack are wrong once a directory has moved. After any other change the scan goes on, so that
        // the next one finds all that it needs already fetched.
        if *self.layout_version.get_or_insert(table.inodes.layout_version) != table.inodes.layout_version {
            return Ok(false);
        }
        let version = match self.consistency {
            Consistency::PerFile => table.moves,
            Consistency::Instant => table.version,
        };
        let is_exact = *self.version.get_or_insert(version) == version;
        let outcome = self.run_slice(table);
        // A scan only clears marks, which the next one can do again. So a full disk need not keep the work out of reach.
        if let Err(error) = table.journal.flush() {
            tracing::error!("the journal cannot be written: {error}");
        }
        outcome.and(Ok(is_exact))
    }

    fn run_slice(&mut self, table: &mut Table) -> FsResult<()> {
        let began = Instant::now();
        while let Some((dir, mut visit)) = self.stack.pop() {
            match self.step(table, dir, &mut visit) {
                Ok(Step::Left) => {}
                Ok(Step::Stayed) => self.stack.push((dir, visit)),
                Ok(Step::Entered(inner, inner_visit)) => self.stack.extend([(dir, visit), (inner, *inner_visit)]),
                Err(error) => {
                    self.stack.push((dir, visit));
                    return Err(error);
                }
            }
            if began.elapsed() > SLICE && !self.stack.is_empty() {
                return Err(Need::Yield.into());
            }
        }
        Ok(())
    }

    fn step(&mut self, table: &mut Table, dir: Ino, visit: &mut Visit) -> FsResult<Step> {
        let after = visit.last_name.as_ref().map_or(Bound::Unbounded, Bound::Excluded);
        let next = table.dir(dir)?.marks.range::<Name, _>((after, Bound::Unbounded)).next();
        let Some((name, mark)) = next.map(|(name, mark)| (name.clone(), mark.clone())) else {
            self.leave(table, dir, visit)?;
            return Ok(Step::Left);
        };
        if visit.ignored_by_hidden_rules.is_none() {
            self.load_rules(table, dir, visit)?;
        }
        let step = self.scan_name(table, dir, visit, &name, &mark)?;
        visit.last_name = Some(name);
        Ok(step)
    }

    fn leave(&mut self, table: &mut Table, dir: Ino, visit: &Visit) -> FsResult<()> {
        // A new directory that holds only ignored files is no more wanted than they are.
        if let Some((position, ignored_before)) = visit.new_at
            && self.found.work.len() == position + 1
            && self.found.ignored.len() > ignored_before
        {
            self.found.work.pop();
        }
        if let Some((parent, name)) = table.inodes.first_link(dir).cloned() {
            table.clear_mark_if_clean(parent, &name, &path_in_base(&visit.path))?;
        }
        Ok(())
    }

    fn load_rules(&self, table: &mut Table, dir: Ino, visit: &mut Visit) -> FsResult<()> {
        let (mut ignoring, mut hidden) = (visit.ignoring.clone(), HashSet::new());
        if !ignoring.everything {
            let mut texts = HashMap::new();
            for name in RULE_FILES {
                match self.unless_denied(read_rule_file(table, dir, name)) {
                    Err(needs @ FsError::Needs(_)) => return Err(needs),
                    text => texts.insert(name, text.map(Option::flatten).map_err(Error::from)),
                };
            }
            match ignoring.rules.enter(&visit.path, |name| texts.remove(name).unwrap_or(Ok(None))) {
                Ok(rules) => ignoring.rules = rules,
                Err(_) if self.tolerance == Tolerance::Export => {
                    ignoring = Ignoring { is_in_doubt: true, ..Ignoring::default() };
                }
                Err(unusable) => return Err(unusable.error.into()),
            }
            if !ignoring.is_in_doubt {
                hidden = self.unless_denied(ask_hidden_rules(table, dir, visit))?.unwrap_or_default();
            }
        }
        (visit.ignoring, visit.ignored_by_hidden_rules) = (ignoring, Some(hidden));
        Ok(())
    }

    fn scan_name(&mut self, table: &mut Table, dir: Ino, visit: &Visit, name: &Name, mark: &Mark) -> FsResult<Step> {
        let path = join_bytes(&visit.path, name);
        let in_base = path_in_base(&path);
        if table.clear_mark_if_clean(dir, name, &in_base)? {
            return Ok(Step::Stayed);
        }
        let child = table.dir(dir)?.get(name);
        let kind = match child.map(|child| table.node(child)).transpose()?.map(|node| &node.body) {
            Some(Body::Dir(_)) => NameKind::Dir,
            Some(Body::Special(_)) => NameKind::Special,
            _ => NameKind::Leaf,
        };
        // A special file is work only as the removal of what it replaced.
        let is_tracked = if kind == NameKind::Special { mark.committed.is_some() } else { mark.is_tracked() };
        let is_hidden = || visit.ignored_by_hidden_rules.as_ref().is_some_and(|names| names.contains(name));
        let selection = visit.ignoring.rules.select(&path, kind, is_tracked, is_hidden);
        if matches!(selection, Selection::Ignore | Selection::KeepLocal) {
            self.found.ignored.push(path);
            return Ok(Step::Stayed);
        }

        let new = match child {
            Some(child) if kind != NameKind::Special => Some(table.current(child)?),
            _ => None,
        };
        let own = Work { path: path.clone(), old: mark.committed.clone(), new };
        let (Some(inner_dir), NameKind::Dir) = (child, kind) else {
            let beneath = if is_dir(&mark.committed) { self.unless_denied(removals(table, in_base))? } else { None };
            self.found.work.push(own);
            self.found.work.extend(beneath.into_iter().flatten());
            return Ok(Step::Stayed);
        };

        let is_moved = matches!(table.dir(inner_dir)?.anchor, Anchor::Pinned(_));
        if self.unless_denied(table.reanchor(inner_dir, &in_base, mark))?.is_none() && is_moved {
            self.found.unlisted.push(path.clone());
        }
        let new_at = mark.committed.is_none().then_some((self.found.work.len(), self.found.ignored.len()));
        if !is_dir(&mark.committed) {
            self.found.work.push(own);
        }
        let mut ignoring = visit.ignoring.clone();
        if selection == Selection::TakeOnlyTracked {
            (ignoring.rules, ignoring.everything) = (Rules::everything(), true);
        }
        Ok(Step::Entered(inner_dir, Visit { path, ignoring, new_at, ..Visit::default() }.into()))
    }

    fn unless_denied<T>(&self, outcome: FsResult<T>) -> FsResult<Option<T>> {
        match outcome {
            Err(FsError::Section(error))
                if self.tolerance != Tolerance::Strict
                    && (error.is_denial() || error.code() == Code::ServiceUnavailable) =>
            {
                Ok(None)
            }
            other => other.map(Some),
        }
    }
}

enum Step {
    Entered(Ino, Box<Visit>),
    Stayed,
    Left,
}

fn read_rule_file(table: &mut Table, dir: Ino, name: &str) -> FsResult<Option<Vec<u8>>> {
    let Some(ino) = table.lookup(dir, name.as_bytes())? else { return Ok(None) };
    let Body::File { size, .. } = table.node(ino)?.body else { return Ok(None) };
    limits::check("bytes in an ignore file", size as usize, TEXT_BYTES as usize)?;
    table.read_start(ino, size).map(Some)
}

/// Gives the untracked names that rule files outside the agent's scope ignore.
fn ask_hidden_rules(table: &Table, dir: Ino, visit: &mut Visit) -> FsResult<HashSet<Name>> {
    if visit.question.is_none()
        && table.scope.if_partial().is_some()
        && let (Some(commit), Ok(path)) = (table.base(), RepoPath::from_bytes(&visit.path))
    {
        let (listing, mut names) = (table.dir(dir)?, Vec::new());
        for (name, _) in listing.marks.iter().filter(|(_, mark)| !mark.is_tracked()) {
            if let (Ok(text), Some(child)) = (str::from_utf8(name), listing.get(name)) {
                names.push((text.to_owned(), table.is_dir(child)));
            }
        }
        if !names.is_empty() {
            visit.question = Some(Need::HiddenRules { dir: Origin { commit, path }, names: Arc::new(names) });
        }
    }
    let Some(question @ Need::HiddenRules { names, .. }) = &visit.question else { return Ok(HashSet::new()) };
    let Answer::HiddenRules(verdicts) = &*table.answer(question.clone())? else { return Err(Errno::EIO.into()) };
    let ignored = names.iter().zip(verdicts).filter(|(_, is_ignored)| **is_ignored);
    Ok(ignored.map(|((name, _), _)| name.as_bytes().into()).collect())
}

/// Gives the removal of all that the base has beneath a directory.
fn removals(table: &Table, dir: RepoPath) -> FsResult<Vec<Work>> {
    let Some(commit) = table.base() else { return Ok(Vec::new()) };
    let Answer::Removals(changes) = &*table.answer(Need::Removals(Origin { commit, path: dir }))? else {
        return Err(Errno::EIO.into());
    };
    let beneath = changes.iter().skip(1);
    Ok(beneath.map(|change| Work { path: change.path.as_str().into(), old: change.old.clone(), new: None }).collect())
}

impl Table {
    pub(in crate::workcopy) fn current(&mut self, ino: Ino) -> FsResult<Current> {
        let node = self.node(ino)?;
        let (executable, incomplete) = (node.attr.is_executable(), node.is_incomplete());
        Ok(match self.entry(ino) {
            Some(entry @ Entry::File { .. }) if !node.has_local_bytes() && !incomplete => {
                Current::Known(entry, self.inodes.origin(ino)?)
            }
            Some(entry @ (Entry::Dir | Entry::Symlink { .. })) => Current::Known(entry, None),
            _ => Current::Local { file: self.snapshot(ino)?, executable, incomplete },
        })
    }
}

/// A name that is not UTF-8 is in no commit, so nothing in the base is ever looked up by one.
fn path_in_base(path: &[u8]) -> RepoPath {
    RepoPath::from_bytes(path).unwrap_or_default()
}
