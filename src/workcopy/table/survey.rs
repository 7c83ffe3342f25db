//! Follows the marks to list the uncommitted work. Ignore rules apply here, and nowhere earlier.

use std::collections::HashSet;

use super::{Fault, FsResult, Table};
use crate::RepoPath;
use crate::api::{AskHiddenRules, Diff};
use crate::base::limits::{self, TEXT_BYTES};
use crate::base::path::{bytes_are_beneath, is_git_dir, join_bytes};
use crate::ignore_rules::{RULE_FILES, Rules};
use crate::staging::Origin;
use crate::store::change::is_dir;
use crate::store::{Entry, Kind, Op};
use crate::workcopy::node::{Anchor, Body, Ino, Mark, Name};

/// A path that differs from the base, or that has local bytes which may.
#[derive(Clone, Debug)]
pub struct Work {
    pub path: Vec<u8>,
    pub old: Option<Entry>,
    pub new: Option<Current>,
}

#[derive(Clone, Debug)]
pub enum Current {
    /// All that a commit needs is known. A file's bytes are at the origin.
    Known(Entry, Option<Origin>),
    /// A file with bytes of its own.
    Local { ino: Ino, size: u64, executable: bool, entry: Option<Entry>, incomplete: bool },
}

impl Work {
    pub fn op(&self) -> Op {
        Op::between(self.old.is_some(), self.new.is_some())
    }

    pub fn kind(&self) -> Kind {
        match (&self.new, &self.old) {
            (Some(Current::Known(entry, _)), _) | (None, Some(entry)) => entry.kind(),
            _ => Kind::File,
        }
    }
}

/// Takes out the new paths that are unwanted, unless other work lies beneath them.
pub fn drop_new(work: &mut Vec<Work>, is_unwanted: impl Fn(&Work) -> bool) {
    for item in std::mem::take(work).into_iter().rev() {
        let holds = |next: &Work| bytes_are_beneath(&next.path, &item.path);
        if item.old.is_some() || work.last().is_some_and(holds) || !is_unwanted(&item) {
            work.push(item);
        }
    }
    work.reverse();
}

/// What a survey does about things that it cannot find out.
#[derive(Clone, Copy, PartialEq)]
pub enum Tolerance {
    /// It fails.
    Strict,
    /// It goes on where the authority refuses or is away, with what is known locally.
    Denial,
    /// It also goes on past an ignore file that it cannot use, and then lists more than that file would have let through.
    Export,
}

pub struct Survey {
    /// In tree order.
    pub work: Vec<Work>,
    /// A directory stands for all that it holds.
    pub ignored: Vec<Vec<u8>>,
    /// Directories that were moved, and whose committed content the authority would not list.
    pub unlisted: Vec<Vec<u8>>,
    tolerance: Tolerance,
}

/// What decides which untracked names are ignored.
#[derive(Clone, Default)]
struct Ignoring {
    rules: Rules,
    /// The directory is ignored itself, so no rule file in it counts.
    everything: bool,
    /// A rule file here or above could not be used. It may have lifted any rule from further up.
    is_in_doubt: bool,
}

/// A directory that the survey is in the middle of.
struct Visit {
    dir: Ino,
    path: Vec<u8>,
    remaining: std::vec::IntoIter<(Name, Mark)>,
    ignoring: Ignoring,
    ignored_by_hidden_rules: HashSet<Name>,
    /// If the directory is new: its position in the work, and how many ignored paths came before it.
    new_at: Option<(usize, usize)>,
}

impl Table {
    pub fn survey(&mut self, tolerance: Tolerance) -> FsResult<Survey> {
        let mut survey = Survey { work: Vec::new(), ignored: Vec::new(), unlisted: Vec::new(), tolerance };
        let walked = self.walk_marks(&mut survey);
        // A survey only tidies marks, which the next one can do again. So a full disk need not keep the work out of reach.
        if let Err(error) = self.journal.flush() {
            tracing::error!("the journal cannot be written: {error}");
        }
        walked.map(|()| survey)
    }

    /// A working copy can be of any depth, so this keeps a stack of its own.
    fn walk_marks(&mut self, out: &mut Survey) -> FsResult<()> {
        let mut stack = vec![self.enter(Ino::ROOT, Vec::new(), Ignoring::default(), out)?];
        while let Some(mut visit) = stack.pop() {
            if let Some((name, mark)) = visit.remaining.next() {
                let inner = self.survey_name(&visit, &name, &mark, out)?;
                stack.push(visit);
                stack.extend(inner);
                continue;
            }
            // A new directory that holds only ignored files is no more wanted than they are.
            if let Some((position, ignored_before)) = visit.new_at
                && out.work.len() == position + 1
                && out.ignored.len() > ignored_before
            {
                out.work.pop();
            }
            if let Some((parent, name)) = self.node(visit.dir)?.links.first().cloned() {
                self.settle(parent, &name, &path_in_base(&visit.path))?;
            }
        }
        Ok(())
    }

    fn enter(&mut self, dir: Ino, path: Vec<u8>, mut ignoring: Ignoring, out: &Survey) -> FsResult<Visit> {
        let marks: Vec<(Name, Mark)> =
            self.dir(dir)?.marks.iter().map(|(name, mark)| (name.clone(), mark.clone())).collect();
        let mut ignored_by_hidden_rules = HashSet::new();
        if !marks.is_empty() && !ignoring.everything {
            for name in RULE_FILES {
                let added = self.add_rule_file(&ignoring.rules, dir, &path, name);
                if added.is_err() && out.tolerance == Tolerance::Export {
                    ignoring = Ignoring { is_in_doubt: true, ..Ignoring::default() };
                } else if let Some(rules) = out.unless_denied(added)? {
                    ignoring.rules = rules;
                }
            }
            if !ignoring.is_in_doubt {
                ignored_by_hidden_rules =
                    out.unless_denied(self.ask_hidden_rules(dir, &path, &marks))?.unwrap_or_default();
            }
        }
        Ok(Visit { dir, path, remaining: marks.into_iter(), ignoring, ignored_by_hidden_rules, new_at: None })
    }

    /// The untracked names that rule files outside the agent's scope ignore.
    fn ask_hidden_rules(&self, dir: Ino, path: &[u8], marks: &[(Name, Mark)]) -> FsResult<HashSet<Name>> {
        let is_scoped = self.sight.as_ref().is_some_and(|(_, readable)| !readable.is_everything());
        let untracked = marks.iter().filter(|(_, mark)| is_scoped && mark.shadow.is_none() && !mark.carried);
        let listing = self.dir(dir)?;
        let names: Vec<(String, bool)> = untracked
            .filter_map(|(name, _)| Some((str::from_utf8(name).ok()?.to_owned(), self.is_dir(listing.get(name)?))))
            .collect();
        let Some((commit, path)) = self.base.zip(RepoPath::from_bytes(path).ok()).filter(|_| !names.is_empty()) else {
            return Ok(HashSet::new());
        };
        let verdicts = self.upstream.client.call(AskHiddenRules {
            fs: self.upstream.fs,
            dir: Origin { commit, path },
            names: names.clone(),
        })?;
        Ok(names
            .into_iter()
            .zip(verdicts)
            .filter(|(_, ignored)| *ignored)
            .map(|((name, _), _)| name.into_bytes().into())
            .collect())
    }

    fn add_rule_file(&mut self, rules: &Rules, dir: Ino, path: &[u8], name: &str) -> FsResult<Rules> {
        let Some(ino) = self.lookup(dir, name.as_bytes())? else { return Ok(rules.clone()) };
        let Body::File { size, .. } = self.node(ino)?.body else { return Ok(rules.clone()) };
        limits::check("bytes in an ignore file", size as usize, TEXT_BYTES as usize)?;
        Ok(rules.clone().with(path, name, &self.read_whole(ino)?)?)
    }

    /// Gives the directory to go into next, if the name is one.
    fn survey_name(&mut self, visit: &Visit, name: &Name, mark: &Mark, out: &mut Survey) -> FsResult<Option<Visit>> {
        let (dir, path) = (visit.dir, join_bytes(&visit.path, name));
        let in_base = path_in_base(&path);
        if self.settle(dir, name, &in_base)? {
            return Ok(None);
        }
        let child = self.dir(dir)?.get(name);
        let child_is_dir = child.is_some_and(|child| self.is_dir(child));
        let tracked = mark.shadow.is_some() || mark.carried;
        let ignored = child.is_some()
            && (!tracked || child_is_dir)
            && visit
                .ignoring
                .rules
                .verdict(&path, child_is_dir)
                .unwrap_or(visit.ignored_by_hidden_rules.contains(name));
        let is_special = child.is_some_and(|child| matches!(self.node(child).map(|it| &it.body), Ok(Body::Special(_))));
        if is_git_dir(name) || (!tracked && ignored) || (is_special && mark.shadow.is_none()) {
            out.ignored.push(path);
            return Ok(None);
        }

        let new = child.filter(|_| !is_special).map(|child| self.current(child)).transpose()?;
        let own = Work { path: path.clone(), old: mark.shadow.clone(), new };
        let new_at = mark.shadow.is_none().then_some((out.work.len(), out.ignored.len()));
        if !(child_is_dir && is_dir(&mark.shadow)) {
            out.work.push(own);
        }
        if let Some(child) = child.filter(|_| child_is_dir) {
            let is_moved = matches!(self.dir(child)?.anchor, Anchor::Pinned(_));
            if out.unless_denied(self.reanchor(child, &in_base, mark))?.is_none() && is_moved {
                out.unlisted.push(path.clone());
            }
            let mut ignoring = visit.ignoring.clone();
            if ignored {
                (ignoring.rules, ignoring.everything) = (Rules::everything(), true);
            }
            return Ok(Some(Visit { new_at, ..self.enter(child, path, ignoring, out)? }));
        }
        if is_dir(&mark.shadow) {
            let beneath = self.upstream.client.call(Diff::new(self.upstream.fs, self.base, None, in_base));
            let beneath = out.unless_denied(beneath.map_err(Fault::from))?.into_iter().flatten().skip(1);
            out.work.extend(beneath.map(|change| Work {
                path: change.path.as_str().into(),
                old: change.old,
                new: None,
            }));
        }
        Ok(None)
    }

    pub(in crate::workcopy) fn current(&self, ino: Ino) -> FsResult<Current> {
        let node = self.node(ino)?;
        Ok(match self.entry(ino) {
            Some(entry @ Entry::File { .. }) if !node.has_local_bytes() && !node.is_incomplete() => {
                Current::Known(entry, self.origin(ino)?)
            }
            Some(entry @ (Entry::Dir | Entry::Symlink { .. })) => Current::Known(entry, None),
            entry => Current::Local {
                ino,
                size: node.size(),
                executable: node.attr.is_executable(),
                entry,
                incomplete: node.is_incomplete(),
            },
        })
    }
}

/// A name that is not UTF-8 is in no commit, so nothing in the base is ever looked up by one.
fn path_in_base(path: &[u8]) -> RepoPath {
    RepoPath::from_bytes(path).unwrap_or_default()
}

impl Survey {
    fn unless_denied<T>(&self, outcome: FsResult<T>) -> FsResult<Option<T>> {
        match outcome {
            Err(Fault::Section(error))
                if self.tolerance != Tolerance::Strict
                    && (error.is_denial() || error.code() == crate::Code::ServiceUnavailable) =>
            {
                Ok(None)
            }
            other => other.map(Some),
        }
    }
}
