//! Compares a directory with a tree, and stages the difference. Imports and drift both come through here.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::sys::stat::{FileStat, SFlag};
use rayon::prelude::*;

use super::beneath::{Dir, file_type, is_executable};
use super::stat_cache::{StatCache, claim, stat_key};
use crate::base::disk::if_exists;
use crate::base::error::Context;
use crate::base::hash::Hash;
use crate::base::limits::TEXT_BYTES;
use crate::base::path::{RESERVED, is_git_dir};
use crate::base::text::printable;
use crate::base::time::{self, Millis};
use crate::ignore_rules::{self, RULE_FILES, Rules};
use crate::source::{Difference, Exclusion, Found, LeftOut, Progress, Scan, ScanOptions};
use crate::staging::{StagedChange, Staging};
use crate::store::object::ObjectRef;
use crate::store::reader::Store;
use crate::store::tree::{Node, Tree};
use crate::store::{Change, Entry};
use crate::{RepoPath, Result};

/// Claims for the stat cache.
type Confirmed = Vec<u128>;

#[derive(Default)]
struct Findings {
    scan: Scan,
    confirmed: Confirmed,
}

struct Scanner<'a> {
    root: &'a Path,
    known: Option<(&'a Store, &'a StatCache)>,
    options: &'a ScanOptions,
    began: Millis,
}

pub fn compare(
    root: &Path,
    known: Option<(&Store, &StatCache)>,
    tree: Option<ObjectRef>,
    options: &ScanOptions,
) -> Result<(Scan, Confirmed)> {
    let scanner = Scanner { root, known, options, began: time::now() };
    let dir = Dir::open(root).at(root)?;
    // A repository's private excludes often hide secrets, so they count too, below every other rule.
    let rules = match dir.dir_if_real(".git/info").at(root)? {
        Some(info) => scanner.with_rule_file(Rules::default(), &info, "exclude", &RepoPath::root())?,
        None => Rules::default(),
    };
    let mut found = Findings::default();
    scanner.walk(Some(&dir), &RepoPath::root(), tree, rules, &mut found)?;
    Ok((found.scan, found.confirmed))
}

impl Scanner<'_> {
    fn with_rule_file(&self, rules: Rules, dir: &Dir, name: &str, path: &RepoPath) -> Result<Rules> {
        let at = || self.root.join(path.join(name).as_str());
        if self.options.no_ignore || dir.stat(name.as_bytes()).at(at())?.as_ref().map(file_type) != Some(SFlag::S_IFREG)
        {
            return Ok(rules);
        }
        let mut text = Vec::new();
        dir.file(name).and_then(|file| file.take(TEXT_BYTES).read_to_end(&mut text)).at(at())?;
        rules.with(path.as_str().as_bytes(), &text)
    }

    /// `dir` is `None` where the tree has a directory and the disk does not.
    fn walk(
        &self,
        dir: Option<&Dir>,
        path: &RepoPath,
        tree: Option<ObjectRef>,
        mut rules: Rules,
        out: &mut Findings,
    ) -> Result<()> {
        let tree = self.known.map_or_else(|| Ok(Arc::<Tree>::default()), |(store, _)| store.tree(tree))?;
        let mut names: BTreeSet<Vec<u8>> = tree.0.iter().map(|child| child.name.clone().into_bytes()).collect();
        if let Some(dir) = dir {
            names.extend(dir.names().at(self.root.join(path.as_str()))?);
            for name in RULE_FILES.iter().filter(|name| names.contains(name.as_bytes())) {
                rules = self.with_rule_file(rules, dir, name, path)?;
            }
        }
        let names: Vec<Vec<u8>> = names.into_iter().collect();
        let parts = names.par_iter().try_fold(Findings::default, |mut found, name| {
            self.visit(dir, path, name, &tree, &rules, &mut found).map(|()| found)
        });
        for part in parts.collect::<Result<Vec<_>>>()? {
            out.scan.differences.extend(part.scan.differences);
            out.scan.left_out.extend(part.scan.left_out);
            out.confirmed.extend(part.confirmed);
        }
        Ok(())
    }

    fn visit(
        &self,
        dir: Option<&Dir>,
        parent: &RepoPath,
        name: &[u8],
        tree: &Tree,
        rules: &Rules,
        out: &mut Findings,
    ) -> Result<()> {
        let bytes = ignore_rules::join(parent.as_str().as_bytes(), name);
        let failed = |cause| crate::Error::io(self.root.join(printable(&bytes)).display(), cause);
        let stat = dir.map(|dir| dir.stat(name)).transpose().map_err(failed)?.flatten();
        let kind = stat.as_ref().map(file_type);
        let is_dir = kind == Some(SFlag::S_IFDIR);
        let old = str::from_utf8(name).ok().and_then(|name| tree.get(name)).map(|child| &child.node);
        let ignored = (old.is_none() || is_dir) && rules.ignores(&bytes, is_dir);
        let path = RepoPath::from_bytes(&bytes).ok().filter(|path| path.check_committable().is_ok());

        let is_special = !matches!(kind, None | Some(SFlag::S_IFDIR | SFlag::S_IFREG | SFlag::S_IFLNK));
        let exclusion = match &path {
            _ if old.is_some() => None,
            _ if is_special || is_git_dir(name) || bytes == RESERVED.as_bytes() => Some(Exclusion::Local),
            _ if ignored && !path.as_ref().is_some_and(|path| self.is_included(path)) => Some(Exclusion::Ignored),
            None => Some(Exclusion::BadName),
            Some(_) => None,
        };
        let (None, Some(path)) = (exclusion, path) else {
            let path = printable(&bytes) + if is_dir { "/" } else { "" };
            out.scan.left_out.extend(exclusion.map(|reason| LeftOut { path, reason }));
            return Ok(());
        };

        let found = dir.zip(stat).map(|(dir, stat)| self.examine(dir, path.name(), &stat)).transpose();
        let found = found.map_err(failed)?.flatten();
        let own_position = out.scan.differences.len();
        if !self.is_same(dir, path.name(), old, found.as_ref(), out).map_err(failed)? {
            out.scan.differences.push(Difference { path: path.clone(), expected: old.map(Node::entry), found });
        }
        let subtree = old.and_then(Node::subtree);
        if is_dir || subtree.is_some() {
            let inner = dir.filter(|_| is_dir).map(|dir| dir.dir(path.name())).transpose().map_err(failed)?;
            let left_out = out.scan.left_out.len();
            self.walk(inner.as_ref(), &path, subtree, if ignored { Rules::everything() } else { rules.clone() }, out)?;
            // A new directory that holds only what is left out is no more wanted than its content.
            if old.is_none() && out.scan.differences.len() == own_position + 1 && out.scan.left_out.len() > left_out {
                out.scan.differences.pop();
            }
        }
        Ok(())
    }

    /// Whether `path` is to be taken whatever the rules say, or leads to something that is.
    fn is_included(&self, path: &RepoPath) -> bool {
        let include = &self.options.include;
        include.get(include.partition_point(|other| other < path)).is_some_and(|next| next.is_within(path))
    }

    fn examine(&self, dir: &Dir, name: &str, stat: &FileStat) -> io::Result<Option<Found>> {
        Ok(match file_type(stat) {
            SFlag::S_IFDIR => Some(Found::Dir),
            SFlag::S_IFLNK => Some(Found::Symlink(dir.read_link(name)?.into())),
            SFlag::S_IFREG => Some(Found::File {
                size: stat.st_size as u64,
                executable: is_executable(stat),
                stat_key: stat_key(stat, self.began),
            }),
            _ => None,
        })
    }

    fn is_same(
        &self,
        dir: Option<&Dir>,
        name: &str,
        old: Option<&Node>,
        found: Option<&Found>,
        out: &mut Findings,
    ) -> io::Result<bool> {
        match (old, found, dir) {
            (None, None, _) | (Some(Node::Dir(_)), Some(Found::Dir), _) => Ok(true),
            (Some(Node::Symlink(old)), Some(Found::Symlink(new)), _) => Ok(old == new),
            (
                Some(Node::File { content, executable: was }),
                Some(Found::File { size, executable, stat_key }),
                Some(dir),
            ) if (content.size, was) == (*size, executable) => {
                let claim = stat_key.map(|key| claim(key, &content.hash));
                let cached = claim.zip(self.known).is_some_and(|(claim, (_, cache))| cache.contains(claim));
                let same = cached || Hash::of_reader(dir.file(name)?)?.0 == content.hash;
                out.confirmed.extend(claim.filter(|_| same));
                Ok(same)
            }
            _ => Ok(false),
        }
    }
}

pub fn stage(
    root: &Path,
    found: Vec<Difference>,
    staging: &Staging,
    progress: Progress<'_>,
) -> Result<(Vec<StagedChange>, Confirmed)> {
    let dir = Dir::open(root).at(root)?;
    let (done, total) = (AtomicUsize::new(0), found.len());
    let stage_one = |Difference { path, expected, found }| -> Result<(StagedChange, Option<u128>)> {
        let (new, content, key) = match found {
            None => (None, None, None),
            Some(Found::Dir) => (Some(Entry::Dir), None, None),
            Some(Found::Symlink(target)) => (Some(Entry::Symlink { target }), None, None),
            Some(Found::File { size, executable, stat_key }) => {
                let file = if_exists(dir.file(path.as_str()));
                let staged = file.and_then(|file| file.map(|file| staging.add(file, size, executable)).transpose());
                let (entry, content) = staged.at(root.join(path.as_str()))?.unzip();
                (entry, content, stat_key)
            }
        };
        progress(done.fetch_add(1, Ordering::Relaxed) + 1, total);
        let confirmed = key.zip(new.as_ref().and_then(Entry::version)).map(|(key, hash)| claim(key, &hash));
        Ok((StagedChange { change: Change { path, old: expected, new }, content }, confirmed))
    };
    let (mut staged, confirmed): (Vec<_>, Vec<_>) = found.into_par_iter().map(stage_one).collect::<Result<_>>()?;
    // A file may have gone, or gone back, since the scan.
    staged.retain(|staged| staged.change.old != staged.change.new);
    Ok((staged, confirmed.into_iter().flatten().collect()))
}
