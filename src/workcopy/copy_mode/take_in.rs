//! From the directory into the table.

use std::collections::{BTreeSet, HashSet};
use std::io::Read;

use nix::errno::Errno;
use nix::sys::stat::SFlag;

use super::{Item, LeftOut, Mirror, observe};
use crate::base::beneath::{self, Dir};
use crate::base::disk::if_exists;
use crate::base::error::Context;
use crate::base::limits::{self, PATH_DEPTH, TEXT_BYTES};
use crate::base::path::{RESERVED, is_git_dir, join_bytes};
use crate::ignore_rules::{RULE_FILES, Rules};
use crate::store::Entry;
use crate::workcopy::table::{Fault, Table};
use crate::{RepoPath, Result};

struct Scan<'a> {
    table: &'a mut Table,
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

impl Mirror {
    pub(super) fn take_in(
        &mut self,
        table: &mut Table,
        root: &Dir,
        whole: bool,
        believes_deletions: bool,
    ) -> Result<()> {
        let (depth, heard) = match self.watch.heard() {
            Some(heard) if !believes_deletions => (Depth::Afresh, heard),
            Some(heard) if whole => (Depth::Whole, heard),
            Some(heard) if heard.is_empty() => return Ok(()),
            Some(heard) => (Depth::Heard, heard),
            None => (Depth::Afresh, HashSet::new()),
        };
        let leading = heard.iter().flat_map(RepoPath::ancestors).collect();
        let mut scan = Scan { table, heard, leading, believes_deletions };
        self.scan_dir(&mut scan, root, &RepoPath::root(), Rules::default(), depth)
            .inspect_err(|_| self.watch.distrust())
    }

    fn scan_dir(
        &mut self,
        scan: &mut Scan<'_>,
        dir: &Dir,
        path: &RepoPath,
        mut rules: Rules,
        mut depth: Depth,
    ) -> Result<()> {
        limits::check("directories in one path", path.segments().count(), PATH_DEPTH)?;
        let (on_disk, folder) = (self.root.join(path.as_str()), self.folders.entry(path.clone()).or_default());
        // Watching comes before listing, so that nothing falls between the two.
        if !std::mem::replace(&mut folder.watched, true) || depth == Depth::Afresh {
            self.watch.add(&on_disk);
        }
        for name in RULE_FILES {
            if scan.heard.contains(&path.join(name)) {
                depth = depth.max(Depth::Whole);
            }
            if dir.stat(name.as_bytes()).at(&on_disk)?.is_some_and(|stat| beneath::file_type(&stat) == SFlag::S_IFREG) {
                let mut text = Vec::new();
                dir.file(name)
                    .and_then(|file| file.take(TEXT_BYTES + 1).read_to_end(&mut text))
                    .at(on_disk.join(name))?;
                rules = rules.with(path.as_str().as_bytes(), name, &text)?;
            }
        }

        let (mut names, mut left_out) = (BTreeSet::from_iter(self.names_in(path)), LeftOut::default());
        for name in dir.names().at(&on_disk)? {
            let text = str::from_utf8(&name).ok();
            if text.is_some_and(|text| names.contains(text) || (path.is_root() && text == RESERVED)) {
                continue;
            }
            let Some(kind) = dir.stat(&name).at(&on_disk)?.as_ref().map(beneath::file_type) else { continue };
            let whole = join_bytes(path.as_str().as_bytes(), &name);
            let stays_local = is_git_dir(&name) || ![SFlag::S_IFDIR, SFlag::S_IFREG, SFlag::S_IFLNK].contains(&kind);
            match text {
                Some(text) if kind == SFlag::S_IFREG && RULE_FILES.contains(&text) => _ = names.insert(text.to_owned()),
                _ if stays_local || rules.ignores(&whole, kind == SFlag::S_IFDIR) => left_out.ignored.push(whole),
                Some(text) => _ = names.insert(text.to_owned()),
                None => left_out.not_utf8.push(whole),
            }
        }
        match left_out.ignored.len() + left_out.not_utf8.len() {
            0 => self.left_out.remove(path),
            _ => self.left_out.insert(path.clone(), left_out),
        };

        for name in names {
            let child = path.join(&name);
            let was_dir = self.known(&child).map(|known| known.entry.is_dir());
            let is_heard = scan.heard.contains(&child);
            if depth == Depth::Heard && was_dir.is_some() && !is_heard && !scan.leading.contains(&child) {
                continue;
            }
            if self.scan_name(scan, dir, &child)?
                && let Some(inner) = dir.dir_if_real(&name).at(on_disk.join(&name))?
            {
                let is_ignored = rules.ignores(child.as_str().as_bytes(), true);
                let depth = if is_heard || was_dir != Some(true) { Depth::Afresh } else { depth };
                self.scan_dir(
                    scan,
                    &inner,
                    &child,
                    if is_ignored { Rules::everything() } else { rules.clone() },
                    depth,
                )?;
            }
        }
        Ok(())
    }

    /// Says whether a directory is there.
    fn scan_name(&mut self, scan: &mut Scan<'_>, dir: &Dir, path: &RepoPath) -> Result<bool> {
        let (known, on_disk) = (self.known(path), || self.root.join(path.as_str()));
        let found = observe(dir, path.name(), known).or_else(|cause| Err(cause).at(on_disk()))?;
        let is_dir = found.as_ref().is_some_and(|found| found.entry.is_dir());
        if let Some((found, known)) = found.as_ref().zip(known).filter(|(found, known)| found.entry == known.entry) {
            if found.state != known.state {
                self.agree(path, Some(found.clone()));
            }
            return Ok(is_dir);
        }
        let on_disk = on_disk();
        if found.is_none() || known.is_some_and(|known| known.entry.is_dir()) {
            self.take_removal(scan, path)?;
        }
        let Some(Item { entry: seen, state }) = found else { return Ok(false) };
        let entry = match &seen {
            Entry::Dir => scan.table.put_dir(path).map(|_| Entry::Dir)?,
            Entry::Symlink { target } => scan.table.put_symlink(path, target)?,
            Entry::File { executable, .. } => match if_exists(dir.file(path.name())).at(on_disk)? {
                Some(file) => scan.table.put_file(path, file, *executable)?,
                None => return Ok(false),
            },
        };
        self.agree(path, Some(Item { state: state.filter(|_| entry == seen), entry }));
        Ok(is_dir)
    }

    fn take_removal(&mut self, scan: &mut Scan<'_>, path: &RepoPath) -> Result<()> {
        self.names_in(path).iter().try_for_each(|name| self.take_removal(scan, &path.join(name)))?;
        match scan.believes_deletions.then(|| scan.table.remove_path(path)) {
            // It holds what the agent cannot see, so it stays, and comes back on disk.
            Some(Err(Fault::Errno(Errno::EACCES | Errno::ENOTEMPTY))) => self.shown = None,
            None | Some(Ok(()) | Err(Fault::Errno(Errno::ENOENT))) => {}
            Some(Err(fault)) => return Err(fault.into()),
        }
        self.agree(path, None);
        Ok(())
    }
}
