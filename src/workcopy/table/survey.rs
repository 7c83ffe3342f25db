//! Follows the marks to list the uncommitted work. Ignore rules apply here, and nowhere earlier.

use std::collections::HashSet;

use super::{Fault, FsResult, Table};
use crate::RepoPath;
use crate::authority::content::{AskHiddenRules, Diff};
use crate::base::limits::{self, PATH_DEPTH, TEXT_BYTES};
use crate::base::path::{bytes_are_beneath, is_git_dir, join_bytes};
use crate::ignore_rules::{RULE_FILES, Rules};
use crate::staging::Origin;
use crate::store::change::is_dir;
use crate::store::{Entry, Kind, Op};
use crate::workcopy::node::{Body, Ino, Mark, Name};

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

#[derive(Default)]
pub struct Survey {
    /// In tree order.
    pub work: Vec<Work>,
    /// A directory stands for all that it holds.
    pub ignored: Vec<Vec<u8>>,
    /// Go on where the authority refuses, with what is known locally.
    despite_denial: bool,
}

impl Table {
    pub fn survey(&mut self, despite_denial: bool) -> FsResult<Survey> {
        let mut survey = Survey { despite_denial, ..Survey::default() };
        let walked = self.survey_dir(Ino::ROOT, b"", 0, Rules::default(), &mut survey);
        // A survey only tidies marks, which the next one can do again. So a full disk need not keep the work out of reach.
        if let Err(error) = self.journal.flush() {
            tracing::error!("the journal cannot be written: {error}");
        }
        walked?;
        Ok(survey)
    }

    fn survey_dir(&mut self, dir: Ino, path: &[u8], depth: usize, mut rules: Rules, out: &mut Survey) -> FsResult<()> {
        let marks: Vec<(Name, Mark)> =
            self.dir(dir)?.marks.iter().map(|(name, mark)| (name.clone(), mark.clone())).collect();
        if marks.is_empty() || depth > PATH_DEPTH {
            return Ok(());
        }
        for name in RULE_FILES {
            if let Some(text) = out.unless_denied(self.rule_file(dir, name))?.flatten() {
                rules = rules.with(path, &text)?;
            }
        }
        let hidden = out.unless_denied(self.ask_hidden_rules(dir, path, &marks))?.unwrap_or_default();
        marks.iter().try_for_each(|(name, mark)| {
            self.survey_name(dir, (name, mark), (path, depth), (&rules, hidden.contains(name)), out)
        })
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

    fn rule_file(&mut self, dir: Ino, name: &str) -> FsResult<Option<Vec<u8>>> {
        let Some(ino) = self.lookup(dir, name.as_bytes())? else { return Ok(None) };
        let Body::File { size, .. } = self.node(ino)?.body else { return Ok(None) };
        limits::check("bytes in an ignore file", size as usize, TEXT_BYTES as usize)?;
        self.read_whole(ino).map(Some)
    }

    fn survey_name(
        &mut self,
        dir: Ino,
        (name, mark): (&Name, &Mark),
        (parent, depth): (&[u8], usize),
        (rules, hidden_rules_ignore): (&Rules, bool),
        out: &mut Survey,
    ) -> FsResult<()> {
        let path = join_bytes(parent, name);
        // A name that is not UTF-8 is in no commit, so nothing in the base is ever looked up by one.
        let in_base = RepoPath::from_bytes(&path).unwrap_or_default();
        if self.settle(dir, name, &in_base)? {
            return Ok(());
        }
        let child = self.dir(dir)?.get(name);
        let child_is_dir = child.is_some_and(|child| self.is_dir(child));
        let tracked = mark.shadow.is_some() || mark.carried;
        let ignored = child.is_some()
            && (!tracked || child_is_dir)
            && rules.verdict(&path, child_is_dir).unwrap_or(hidden_rules_ignore);
        let is_special = child.is_some_and(|child| matches!(self.node(child).map(|it| &it.body), Ok(Body::Special(_))));
        if is_git_dir(name) || (!tracked && ignored) || (is_special && mark.shadow.is_none()) {
            out.ignored.push(path);
            return Ok(());
        }

        let new = child.filter(|_| !is_special).map(|child| self.current(child)).transpose()?;
        let own = Work { path: path.clone(), old: mark.shadow.clone(), new };
        let (position, ignored_before) = (out.work.len(), out.ignored.len());
        if !(child_is_dir && is_dir(&mark.shadow)) {
            out.work.push(own);
        }
        if let Some(child) = child.filter(|_| child_is_dir) {
            out.unless_denied(self.reanchor(child, &in_base, mark))?;
            self.survey_dir(child, &path, depth + 1, if ignored { Rules::everything() } else { rules.clone() }, out)?;
            // A new directory that holds only ignored files is no more wanted than they are.
            if mark.shadow.is_none() && out.work.len() == position + 1 && out.ignored.len() > ignored_before {
                out.work.pop();
            }
            self.settle(dir, name, &in_base)?;
        } else if is_dir(&mark.shadow) {
            let beneath =
                self.upstream.client.call(Diff { fs: self.upstream.fs, from: self.base, to: None, within: in_base });
            let beneath = out.unless_denied(beneath.map_err(Fault::from))?.into_iter().flatten().skip(1);
            out.work.extend(beneath.map(|change| Work {
                path: change.path.as_str().into(),
                old: change.old,
                new: None,
            }));
        }
        Ok(())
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

impl Survey {
    fn unless_denied<T>(&self, outcome: FsResult<T>) -> FsResult<Option<T>> {
        match outcome {
            Err(Fault::Section(error))
                if self.despite_denial && (error.is_denial() || error.code() == crate::Code::ServiceUnavailable) =>
            {
                Ok(None)
            }
            other => other.map(Some),
        }
    }
}
