//! Listing and comparing the trees of commits, as the caller's view has them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Context;
use super::pages::{List, Page};
use crate::base::ids::{CommitId, FsId};
use crate::policy::action::Action;
use crate::policy::region::Target;
use crate::store::diff::View;
use crate::store::{Change, Entry};
use crate::{RepoPath, Result};

const MOST_ENTRIES_AHEAD: u64 = 50_000;
/// Entries that the caller may not see cost time too. They cannot count against `more`, which would tell their number.
const TIME_AHEAD: Duration = Duration::from_millis(100);

pub type Listing = Vec<(String, Entry)>;

/// Lists the first of `dirs`. Then goes on, through the others and breadth first beneath them all, for about `more`
/// entries. A directory that is absent or out of sight lists as empty.
#[derive(Serialize, Deserialize)]
pub struct ListDirs {
    pub fs: FsId,
    pub commit: CommitId,
    pub dirs: Vec<RepoPath>,
    pub more: u64,
    /// Refuse, unless all that could be beneath `dirs` may be read.
    #[serde(default)]
    pub whole: bool,
    /// The first directory's listing starts after this name.
    #[serde(default)]
    pub after: Option<String>,
}

impl ListDirs {
    pub fn one(fs: FsId, commit: CommitId, dir: RepoPath) -> Self {
        Self { fs, commit, dirs: vec![dir], more: 0, whole: false, after: None }
    }
}

impl List for ListDirs {
    type Item = (RepoPath, Listing);

    fn fill(&self, cx: &Context<'_>, page: &mut Page<Self::Item>) -> Result<()> {
        cx.reading(self.fs, |tx, fs, access| {
            if self.whole {
                for dir in &self.dirs {
                    access.check(Action::Read, Target::Beneath(dir))?;
                }
            }
            let (root, began) = (fs.root(tx, Some(self.commit))?, Instant::now());
            let (mut queue, mut entries_left) = (VecDeque::from(self.dirs.clone()), self.more.min(MOST_ENTRIES_AHEAD));
            while let Some(dir) = queue.pop_front() {
                let (is_first, mut listing) = (page.len() == 0, Listing::new());
                if (!page.make_room(&dir) || began.elapsed() > TIME_AHEAD) && !is_first {
                    break;
                }
                let tree = fs.store.tree(fs.store.find(root, &dir)?.and_then(|dir| dir.subtree()))?;
                let after = self.after.as_ref().filter(|_| is_first);
                let start = after.map_or(0, |after| tree.0.partition_point(|child| child.name <= *after));
                for child in &tree.0[start..] {
                    if !access.reads_everything && !access.sees(&fs.store, &dir.join(&child.name), &child.node)? {
                        continue;
                    }
                    let entry = (child.name.clone(), child.node.entry());
                    if !page.make_room(&entry) {
                        // The others are only listed ahead, so one that does not fit is left out.
                        if is_first {
                            page.push_counted((dir, listing), false);
                        }
                        return Ok(());
                    }
                    listing.push(entry);
                }

                let left = entries_left.checked_sub(listing.len() as u64 + 1);
                if left.is_some() {
                    queue.extend(listing.iter().filter(|(_, entry)| entry.is_dir()).map(|(name, _)| dir.join(name)));
                }
                page.push_counted((dir, listing), true);
                let Some(left) = left else { break };
                entries_left = left;
            }
            Ok(())
        })
    }

    fn skip(&mut self, listed: &[Self::Item]) {
        self.after = listed.first().and_then(|(_, listing)| listing.last()).map(|(name, _)| name.clone());
        self.more = 0;
    }

    fn join(all: &mut Vec<Self::Item>, listed: Vec<Self::Item>) {
        match all.first_mut() {
            Some((_, listing)) => listing.extend(listed.into_iter().flat_map(|(_, rest)| rest)),
            None => *all = listed,
        }
    }
}

/// What each path holds in a commit.
#[derive(Serialize, Deserialize)]
pub struct Lookup {
    pub fs: FsId,
    pub commit: Option<CommitId>,
    pub paths: Vec<RepoPath>,
}

impl List for Lookup {
    type Item = Option<Entry>;

    fn fill(&self, cx: &Context<'_>, page: &mut Page<Self::Item>) -> Result<()> {
        cx.reading(self.fs, |tx, fs, access| {
            let root = fs.root(tx, self.commit)?;
            for path in &self.paths {
                let entry = match fs.store.find(root, path)? {
                    Some(node) if access.sees(&fs.store, path, &node)? => Some(node.entry()),
                    _ => None,
                };
                if !page.push(entry) {
                    break;
                }
            }
            Ok(())
        })
    }

    fn skip(&mut self, entries: &[Self::Item]) {
        self.paths.drain(..entries.len().min(self.paths.len()));
    }
}

/// What changes between two commits, at and beneath a path, in tree order. `None` is the empty state.
#[derive(Serialize, Deserialize)]
pub struct Diff {
    pub fs: FsId,
    pub from: Option<CommitId>,
    pub to: Option<CommitId>,
    pub within: RepoPath,
    /// The changes start after this path.
    #[serde(default)]
    pub after: Option<RepoPath>,
}

impl Diff {
    pub fn new(fs: FsId, from: Option<CommitId>, to: Option<CommitId>, within: RepoPath) -> Self {
        Self { fs, from, to, within, after: None }
    }
}

impl List for Diff {
    type Item = Change;

    fn fill(&self, cx: &Context<'_>, page: &mut Page<Change>) -> Result<()> {
        cx.reading(self.fs, |tx, fs, access| {
            let (old, new, after) = (fs.root(tx, self.from)?, fs.root(tx, self.to)?, self.after.as_ref());
            fs.store.walk_diff(access, old, new, &self.within, after, &mut |it| Ok(page.push(it.change())))?;
            Ok(())
        })
    }

    fn skip(&mut self, changes: &[Change]) {
        self.after = changes.last().map(|last| last.path.clone());
    }
}
