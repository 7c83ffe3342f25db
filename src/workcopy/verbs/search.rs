//! Listing and searching with no mount. Both pass over what the ignore rules leave out, unless it is named.

use std::collections::HashSet;
use std::ops::ControlFlow;

use bstr::ByteSlice;
use rayon::prelude::*;
use regex::bytes::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

use super::Verb;
use crate::api::Usage;
use crate::base::limits::TEXT_BYTES;
use crate::store::Kind;
use crate::store::merge::is_binary;
use crate::workcopy::WorkingCopy;
use crate::workcopy::node::{Body, Ino};
use crate::workcopy::table::{FsResult, Table, Tolerance};
use crate::workcopy::upstream::Committed;
use crate::{Error, RepoPath, Result};

const MOST_RESULTS: usize = 5000;
const LINE_BYTES: usize = 300;
/// Files are read from the authority this many at a time, and a search may stop after each wave.
const BATCH: usize = 128;
const WAVE: usize = 16 * BATCH;

#[derive(Serialize, Deserialize)]
pub struct Listed {
    pub path: RepoPath,
    pub kind: Kind,
    pub size: u64,
}

impl WorkingCopy {
    /// Visits a file, or what a directory holds down to `depth`, in tree order.
    fn walk(
        &self,
        top: &RepoPath,
        depth: usize,
        mut visit: impl FnMut(&Table, Ino, Listed) -> FsResult<ControlFlow<()>>,
    ) -> Result<()> {
        let ignored: HashSet<Vec<u8>> = self.hold_work(Tolerance::Denial)?.ignored.drain(..).collect();
        let mut table = self.table();
        let mut waiting = vec![(self.locate(&mut table, top)?, top.clone(), 0)];
        while let Some((ino, path, level)) = waiting.pop() {
            let node = table.node(ino)?;
            let (size, kind) = match node.body {
                Body::Dir(_) => (0, Kind::Dir),
                Body::Symlink(_) => (node.size(), Kind::Symlink),
                _ => (node.size(), Kind::File),
            };
            if kind == Kind::Dir && level < depth {
                for (name, child) in table.children(ino)?.into_iter().rev() {
                    let path = path.join(&name);
                    if !ignored.contains(path.as_str().as_bytes()) && self.shows(&table, child, &path)? {
                        waiting.push((child, path, level + 1));
                    }
                }
            }
            if (level > 0 || kind != Kind::Dir) && visit(&table, ino, Listed { path, kind, size })?.is_break() {
                break;
            }
        }
        Ok(())
    }
}

/// The first results, and whether there are more.
#[derive(Serialize, Deserialize)]
pub struct Page<T> {
    pub items: Vec<T>,
    pub more: bool,
}

impl<T> Page<T> {
    fn of(mut items: Vec<T>, limit: usize) -> Self {
        let more = items.len() > limit;
        items.truncate(limit);
        Self { items, more }
    }
}

#[derive(Serialize, Deserialize)]
pub struct ListFiles {
    pub path: RepoPath,
    pub recursive: bool,
    pub limit: usize,
}

impl Verb for ListFiles {
    type Reply = Page<Listed>;

    fn run(self, copy: &WorkingCopy) -> Result<Page<Listed>> {
        let (limit, mut found) = (self.limit.min(MOST_RESULTS), Vec::new());
        copy.walk(&self.path, if self.recursive { usize::MAX } else { 1 }, |_, _, listed| {
            found.push(listed);
            Ok(if found.len() > limit { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        Ok(Page::of(found, limit))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Search {
    pub pattern: String,
    pub path: RepoPath,
    pub glob: Option<String>,
    pub ignore_case: bool,
    pub limit: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Match {
    pub path: RepoPath,
    pub line: usize,
    /// The part of a long line where the match begins.
    pub text: String,
}

fn matches(pattern: &Regex, path: &RepoPath, text: &[u8], limit: usize, found: &mut Vec<Match>) {
    let (mut from, mut line) = (0, 1);
    while let Some(hit) = (from < text.len() && found.len() <= limit).then(|| pattern.find_at(text, from)).flatten() {
        let start = text[..hit.start()].rfind_byte(b'\n').map_or(0, |newline| newline + 1);
        if start == text.len() || (from == 0 && is_binary(text)) {
            return;
        }
        let end = text[hit.start()..].find_byte(b'\n').map_or(text.len(), |len| hit.start() + len);
        line += text[from..start].iter().filter(|byte| **byte == b'\n').count();
        let first =
            if end - start > LINE_BYTES { start.max(hit.start().saturating_sub(LINE_BYTES / 4)) } else { start };
        let shown = text[first..end.min(first + LINE_BYTES)].trim_end().to_str_lossy().into_owned();
        found.push(Match { path: path.clone(), line, text: shown });
        (from, line) = (end + 1, line + 1);
    }
}

type Candidate = (RepoPath, Option<Committed>);

impl WorkingCopy {
    fn search_batch(&self, pattern: Regex, files: &[Candidate], limit: usize) -> Result<Vec<Match>> {
        let mut found = Vec::new();
        for run in files.chunk_by(|a, b| a.1.is_some() && b.1.is_some()) {
            if let [(path, None)] = run {
                let mut table = self.table();
                self.guard(&mut table, path, Usage::Open)?;
                // The mount is live, so it may have gone since it was listed.
                let is_file = |table: &Table, ino| {
                    matches!(table.node(ino).map(|it| &it.body), Ok(Body::File { size: ..=TEXT_BYTES, .. }))
                };
                let Some(ino) = table.find(path)?.filter(|ino| is_file(&table, *ino)) else { continue };
                let text = table.read_whole(ino)?;
                drop(table);
                matches(&pattern, path, &text, limit, &mut found);
            } else {
                let committed: Vec<&Committed> = run.iter().filter_map(|(_, file)| file.as_ref()).collect();
                self.upstream
                    .read_each(&committed, |index, text| matches(&pattern, &run[index].0, text, limit, &mut found))?;
            }
        }
        Ok(found)
    }
}

impl Verb for Search {
    /// With the files that were too large to search.
    type Reply = (Page<Match>, Vec<RepoPath>);

    fn run(self, copy: &WorkingCopy) -> Result<Self::Reply> {
        let bad = |what: &str, cause: &dyn std::fmt::Display| {
            Error::invalid(format!("the {what} is not valid: {cause}")).next("correct it, or escape it with `\\`")
        };
        let pattern =
            RegexBuilder::new(&self.pattern).case_insensitive(self.ignore_case).multi_line(true).crlf(true).build();
        let pattern = pattern.map_err(|cause| bad("pattern", &cause))?;
        let glob = self.glob.map(|glob| globset::GlobSet::new([globset::Glob::new(&glob)?])).transpose();
        let glob = glob.map_err(|cause| bad("glob", &cause))?;
        let (limit, mut files, mut too_large) = (self.limit.min(MOST_RESULTS), Vec::<Candidate>::new(), Vec::new());
        copy.walk(&self.path, usize::MAX, |table, ino, Listed { path, kind, size }| {
            let is_named = |glob: &globset::GlobSet| glob.is_match(path.as_str()) || glob.is_match(path.name());
            match size {
                _ if kind != Kind::File || size == 0 || !glob.as_ref().is_none_or(is_named) => {}
                ..=TEXT_BYTES => files.push((path, table.committed(ino)?)),
                _ => too_large.push(path),
            }
            Ok(ControlFlow::Continue(()))
        })?;
        let mut found = Vec::new();
        for wave in files.chunks(WAVE) {
            let batches = wave.par_chunks(BATCH).map(|batch| copy.search_batch(pattern.clone(), batch, limit));
            found.extend(batches.collect::<Result<Vec<_>>>()?.into_iter().flatten());
            if found.len() > limit {
                break;
            }
        }
        Ok((Page::of(found, limit), too_large))
    }
}
