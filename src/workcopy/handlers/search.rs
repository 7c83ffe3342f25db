//! Listing and searching with no mount. Both pass over what the ignore rules leave out, unless it is named.

use std::collections::HashSet;
use std::ops::ControlFlow;

use bstr::ByteSlice;
use rayon::prelude::*;
use regex::bytes::{Regex, RegexBuilder};

use super::Handler;
use crate::api::Usage;
use crate::api::working_copy::{FirstResults, ListFiles, Listed, Match, Search, SearchResults};
use crate::base::limits::TEXT_BYTES;
use crate::store::Kind;
use crate::store::merge::is_binary;
use crate::workcopy::node::{Body, Ino};
use crate::workcopy::table::{Consistency, Table, Tolerance};
use crate::workcopy::upstream::CommittedFile;
use crate::workcopy::{FsResult, WorkingCopy};
use crate::{Error, RepoPath, Result};

const MOST_RESULTS: usize = 5000;
const LINE_BYTES: usize = 300;
/// Files are read from the authority this many at a time, and a search may stop after each wave.
const BATCH: usize = 128;
const WAVE: usize = 16 * BATCH;

/// What a walk has found at one path.
struct Found {
    ino: Ino,
    listed: Listed,
    /// This says where a file's bytes are, unless they are local.
    committed: Option<CommittedFile>,
}

fn describe(table: &Table, ino: Ino, path: RepoPath) -> FsResult<Found> {
    let node = table.node(ino)?;
    let (size, kind, committed) = match node.body {
        Body::Dir(_) => (0, Kind::Dir, None),
        Body::Symlink(_) => (node.size(), Kind::Symlink, None),
        _ => (node.size(), Kind::File, table.committed(ino).ok().flatten()),
    };
    Ok(Found { ino, listed: Listed { path, kind, size }, committed })
}

impl WorkingCopy {
    /// Visits a file, or what a directory holds down to `depth`, in tree order. It locks one directory at a time.
    fn walk(&self, top: &RepoPath, depth: usize, mut visit: impl FnMut(Found) -> ControlFlow<()>) -> Result<()> {
        let ignored = HashSet::from_iter(self.freeze_work(Tolerance::Denial, Consistency::PerFile)?.ignored);
        let start = self.table.with(|table| {
            let ino = self.locate(table, top)?;
            describe(table, ino, top.clone())
        })?;
        let mut waiting = vec![(start, 0)];
        while let Some((found, level)) = waiting.pop() {
            let is_dir = found.listed.kind == Kind::Dir;
            if is_dir && level < depth {
                let children = self.table.with(|table| self.shown_children(table, &found, &ignored))?;
                waiting.extend(children.into_iter().rev().map(|child| (child, level + 1)));
            }
            if (level > 0 || !is_dir) && visit(found).is_break() {
                break;
            }
        }
        Ok(())
    }

    fn shown_children(&self, table: &mut Table, dir: &Found, ignored: &HashSet<Vec<u8>>) -> FsResult<Vec<Found>> {
        // The mount is live, so the directory may have moved or gone since it was listed.
        if table.path_of(dir.ino).is_none_or(|path| path != dir.listed.path.as_str().as_bytes()) {
            return Ok(Vec::new());
        }
        let mut shown = Vec::new();
        for (name, child) in table.children(dir.ino)? {
            let path = dir.listed.path.join(&name);
            if !ignored.contains(path.as_str().as_bytes()) && self.room.sees(table, path.as_str().as_bytes(), child)? {
                shown.push(describe(table, child, path)?);
            }
        }
        Ok(shown)
    }
}

impl<T> FirstResults<T> {
    fn of(mut items: Vec<T>, limit: usize) -> Self {
        let more = items.len() > limit;
        items.truncate(limit);
        Self { items, more }
    }
}

impl Handler for ListFiles {
    fn run(self, copy: &WorkingCopy) -> Result<FirstResults<Listed>> {
        let (limit, mut found) = (self.limit.min(MOST_RESULTS), Vec::new());
        copy.walk(&self.path, if self.recursive { usize::MAX } else { 1 }, |item| {
            found.push(item.listed);
            if found.len() > limit { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        Ok(FirstResults::of(found, limit))
    }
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

type Candidate = (RepoPath, Option<CommittedFile>);

impl WorkingCopy {
    fn search_batch(&self, pattern: Regex, files: &[Candidate], limit: usize) -> Result<Vec<Match>> {
        let mut found = Vec::new();
        for run in files.chunk_by(|a, b| a.1.is_some() && b.1.is_some()) {
            if let [(path, None)] = run {
                let snapshot = self.table.with(|table| {
                    self.room.check_path(table, path.as_str().as_bytes(), Usage::Open)?;
                    Ok(table.find(path)?.and_then(|ino| table.snapshot(ino).ok()))
                })?;
                // The mount is live, so the file may have gone or grown since it was listed.
                let Some(file) = snapshot.filter(|file| file.size <= TEXT_BYTES) else { continue };
                let text = self.table.read_whole(&file)?;
                matches(&pattern, path, &text, limit, &mut found);
            } else {
                let committed: Vec<&CommittedFile> = run.iter().filter_map(|(_, file)| file.as_ref()).collect();
                self.upstream
                    .read_each(&committed, |index, text| matches(&pattern, &run[index].0, text, limit, &mut found))?;
            }
        }
        Ok(found)
    }
}

impl Handler for Search {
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
        copy.walk(&self.path, usize::MAX, |Found { listed: Listed { path, kind, size }, committed, .. }| {
            let is_named = |glob: &globset::GlobSet| glob.is_match(path.as_str()) || glob.is_match(path.name());
            match size {
                _ if kind != Kind::File || size == 0 || !glob.as_ref().is_none_or(is_named) => {}
                ..=TEXT_BYTES => files.push((path, committed)),
                _ => too_large.push(path),
            }
            ControlFlow::Continue(())
        })?;
        let mut found = Vec::new();
        for wave in files.chunks(WAVE) {
            let batches = wave.par_chunks(BATCH).map(|batch| copy.search_batch(pattern.clone(), batch, limit));
            found.extend(batches.collect::<Result<Vec<_>>>()?.into_iter().flatten());
            if found.len() > limit {
                break;
            }
        }
        Ok(SearchResults { matches: FirstResults::of(found, limit), too_large })
    }
}
