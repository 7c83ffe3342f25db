//! Finds every version of some files, and every other place that holds the same bytes.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use crate::api::{PlanPurge, PurgePlan};
use crate::authority::{Context, Handler, OpenFs};
use crate::base::error::Context as _;
use crate::base::hash::Hash;
use crate::base::limits;
use crate::base::text::some_of;
use crate::source::DISPLACED;
use crate::store::diff::{Everything, NodeChange};
use crate::store::object::ObjectRef;
use crate::store::tree::Node;
use crate::{Code, Error, RepoPath, Result};

/// Hands `visit` each file that a commit or a snapshot has brought to a path, at or beneath one of `within`.
fn each_version(
    cx: &Context<'_>,
    fs: &OpenFs,
    within: &[RepoPath],
    visit: &mut dyn FnMut(RepoPath, ObjectRef),
) -> Result<()> {
    let mut visit_new = |old, new| {
        for top in within {
            fs.store.walk_diff(&Everything, old, new, top, None, &mut |change| {
                if let Some(file) = change.new.as_ref().and_then(Node::content).filter(|file| file.size > 0) {
                    visit(change.path, file);
                }
                Ok(true)
            })?;
        }
        Ok(())
    };
    let mut parent = None;
    cx.each_commit(fs, 0, &mut |commit| visit_new(std::mem::replace(&mut parent, commit.root_tree), commit.root_tree))?;
    for (_, snapshot) in cx.control().read(|tx| tx.snapshots(fs.id))? {
        visit_new(cx.control().read(|tx| fs.root(tx, snapshot.base_commit_id))?, snapshot.root_tree)?;
    }
    Ok(())
}

/// Gives the removal of each file of the head that has one of these contents.
pub(super) fn removals(cx: &Context<'_>, fs: &OpenFs, contents: &HashSet<Hash>) -> Result<Vec<NodeChange>> {
    let (root, mut found) = (cx.control().read(|tx| fs.root(tx, tx.fs(fs.id)?.head))?, Vec::new());
    fs.store.walk_diff(&Everything, root, None, &RepoPath::root(), None, &mut |change| {
        if change.old.as_ref().and_then(Node::content).is_some_and(|file| contents.contains(&file.hash)) {
            found.push(change);
        }
        Ok(true)
    })?;
    Ok(found)
}

/// Gives the keys of the displaced files that were taken from `paths`, or have one of these contents.
pub(super) fn displaced(fs: &OpenFs, paths: &[RepoPath], contents: &HashSet<Hash>) -> Result<Vec<String>> {
    let mut found = Vec::new();
    for key in fs.source.storage.list_beneath(DISPLACED)? {
        // A key is `displaced/OCCASION/PATH`, with a number at the end if that was taken.
        let taken_from = key.splitn(3, '/').nth(2).unwrap_or_default();
        let unnumbered = taken_from.rsplit_once('.').filter(|(_, number)| number.parse::<u8>().is_ok_and(|it| it > 1));
        let is_named = |text: &str| text.parse().is_ok_and(|it: RepoPath| paths.iter().any(|path| it.is_within(path)));
        let has_content = || match fs.source.storage.open_record(&key)? {
            Some(file) => Ok::<_, Error>(contents.contains(&Hash::of_reader(file).at(&key)?.0)),
            None => Ok(false),
        };
        if is_named(taken_from) || unnumbered.is_some_and(|(text, _)| is_named(text)) || has_content()? {
            found.push(key);
        }
    }
    Ok(found)
}

pub(super) fn make(cx: &Context<'_>, fs: &OpenFs, paths: &[RepoPath]) -> Result<PurgePlan> {
    if paths.is_empty() || paths.iter().any(RepoPath::is_root) {
        return Err(Error::invalid("a purge takes files or directories, and not the whole FS")
            .next("name them, or let go of the FS with `section fs remove`"));
    }
    limits::check("paths in one purge", paths.len(), limits::PURGED_PATHS)?;
    let (mut files, mut sizes) = (BTreeSet::new(), BTreeMap::new());
    each_version(cx, fs, paths, &mut |path, file| {
        files.insert(path);
        sizes.insert(file.hash, file.size);
    })?;
    if let Some(path) = paths.iter().find(|path| !files.range(*path..).next().is_some_and(|next| next.is_within(path)))
    {
        let message = format!("no commit, proposal or snapshot has any content at `{path}`");
        return Err(Error::new(Code::UnknownPath, message).with("path", path).next("check the spelling"));
    }
    limits::check("versions in one purge", sizes.len(), limits::PURGED_VERSIONS)?;

    let (purged, mut others) = (cx.control().read(|tx| fs.purged(tx))?, BTreeSet::new());
    each_version(cx, fs, &[RepoPath::root()], &mut |path, file| {
        if sizes.contains_key(&file.hash) && !purged.holds(file.hash) && !files.contains(&path) {
            others.insert(path);
        }
    })?;
    if !others.is_empty() {
        let others = Vec::from_iter(others);
        return Err(Error::new(Code::ContentShared, format!("the same bytes are, or were, at {}", some_of(&others)))
            .with("paths", others));
    }
    let contents: HashSet<Hash> = sizes.keys().copied().collect();
    Ok(PurgePlan {
        files: files.into_iter().collect(),
        bytes: sizes.values().sum(),
        sizes: Vec::from_iter(sizes.values().copied().collect::<BTreeSet<_>>()),
        contents: sizes.into_keys().collect(),
        in_head: removals(cx, fs, &contents)?.into_iter().map(|change| change.path).collect(),
        is_project: fs.definition.location.is_taken_over(),
        displaced: displaced(fs, paths, &contents)?,
    })
}

impl Handler for PlanPurge {
    fn run(self, cx: &Context<'_>) -> Result<PurgePlan> {
        make(cx, &cx.control().read(|tx| super::admit(cx, tx, self.fs))?.0, &self.paths)
    }
}
