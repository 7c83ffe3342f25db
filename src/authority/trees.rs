//! Listing and comparing the trees of commits, as the caller's view has them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Context;
use super::pages::{Page, PagedHandler};
use crate::Result;
use crate::api::{Diff, DirListing, ListDirs, Listing, Lookup};
use crate::base::ids::FsId;
use crate::policy::action::Action;
use crate::policy::region::Target;
use crate::staging::Origin;
use crate::store::Change;
use crate::store::diff::View;
use crate::store::object::ObjectRef;

/// This is about two thousand entries, which are listed in a millisecond or two.
const SMALL_TREE_BYTES: u64 = 128 * 1024;
const MOST_ENTRIES_AHEAD: u64 = 50_000;
/// Entries that the caller may not see cost time too. They cannot count against `more`, which would tell their number.
const TIME_AHEAD: Duration = Duration::from_millis(100);

fn is_small(tree: Option<ObjectRef>) -> bool {
    tree.is_none_or(|tree| tree.size <= SMALL_TREE_BYTES)
}

impl Context<'_> {
    /// Says whether a directory and those above it are small, and the caller's view needs no walk beneath it.
    pub(crate) fn is_quick_to_list(&self, fs: FsId, dir: &Origin) -> Result<bool> {
        self.reading(fs, |tx, fs, access| {
            let mut tree = fs.root(tx, Some(dir.commit))?;
            for name in dir.path.segments() {
                if !is_small(tree) {
                    return Ok(false);
                }
                tree = fs.store.child(tree, name)?.and_then(|node| node.subtree());
            }
            Ok(access.reads_everything && is_small(tree))
        })
    }
}

impl PagedHandler for ListDirs {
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
                if (!page.reserve(&dir) || began.elapsed() > TIME_AHEAD) && !is_first {
                    break;
                }
                let tree = fs.store.find(root, &dir)?.and_then(|dir| dir.subtree());
                // To anyone else, a directory's size would tell of entries that it may not see.
                if self.only_small && access.reads_everything && !is_small(tree) {
                    if is_first {
                        break;
                    }
                    continue;
                }
                let tree = fs.store.tree(tree)?;
                let after = if is_first { self.after.as_ref() } else { None };
                let start = after.map_or(0, |after| tree.0.partition_point(|child| child.name <= *after));
                for child in &tree.0[start..] {
                    if !access.reads_everything && !access.sees(&fs.store, &dir.join(&child.name), &child.node)? {
                        continue;
                    }
                    let entry = (child.name.clone(), child.node.entry());
                    if !page.reserve(&entry) {
                        // The others are only listed ahead, so one that does not fit is left out.
                        if is_first {
                            page.push_counted(DirListing { path: dir, entries: listing }, false);
                        }
                        return Ok(());
                    }
                    listing.push(entry);
                }

                let left = entries_left.checked_sub(listing.len() as u64 + 1);
                if left.is_some() {
                    queue.extend(listing.iter().filter(|(_, entry)| entry.is_dir()).map(|(name, _)| dir.join(name)));
                }
                page.push_counted(DirListing { path: dir, entries: listing }, true);
                let Some(left) = left else { break };
                entries_left = left;
            }
            Ok(())
        })
    }
}

impl PagedHandler for Lookup {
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
}

impl PagedHandler for Diff {
    fn fill(&self, cx: &Context<'_>, page: &mut Page<Change>) -> Result<()> {
        cx.reading(self.fs, |tx, fs, access| {
            let (old, new, after) = (fs.root(tx, self.from)?, fs.root(tx, self.to)?, self.after.as_ref());
            fs.store.walk_diff(access, old, new, &self.within, after, &mut |it| Ok(page.push(it.change())))?;
            Ok(())
        })
    }
}
