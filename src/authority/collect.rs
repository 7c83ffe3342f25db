//! Freeing what nothing needs any more. History and displaced files are touched only to finish a purge.
//!
//! Objects are stored, and start to be relied on, only by one who holds the fence. So while it is held here, whatever
//! no commit and no snapshot leads to is garbage.

use std::collections::HashSet;
use std::sync::Arc;

use super::commit::FencedWriter;
use super::objects::repack::Repack;
use super::objects::upgrade;
use super::purge::{self, Purged};
use super::{Context, Handler, OpenFs, mirror};
use crate::api::{Collect, Collected};
use crate::base::failpoint::failpoint;
use crate::base::hash::Hash;
use crate::base::ids::CommitId;
use crate::base::scratch::{self, Freed};
use crate::base::time::{self, Millis};
use crate::control::{Mode, Tx};
use crate::policy::action::Action;
use crate::policy::region::Target;
use crate::records::{CommitRecord, Materialization, key};
use crate::source::stat_cache;
use crate::store::object::ObjectRef;
use crate::store::reach::{Reach, Reached};
use crate::store::{content, version1};
use crate::{RepoPath, Result, staging};

/// Nobody sends a commit again after this long.
const RETRIED_WITHIN: Millis = 24 * 60 * 60 * 1000;

/// What is in use, as far as it has looked.
struct Marks {
    reach: Reach,
    purged: Arc<Purged>,
    objects: HashSet<Hash>,
    records: HashSet<String>,
    height: u64,
}

impl Marks {
    fn mark(&mut self, fs: &OpenFs, root: Option<ObjectRef>) -> Result<()> {
        let mut keep = |key| {
            self.objects.insert(key);
            Ok(())
        };
        self.reach.walk(&fs.store, root, &mut |reached| match reached {
            Reached::Piece(tree) => keep(tree.hash),
            Reached::Content(file) if self.purged.holds(file.hash) => Ok(()),
            Reached::Content(file) => content::each_key(&fs.store, &file, &mut keep),
        })?;
        // What cannot be read may lead to anything, so nothing is known to be garbage.
        self.reach.damage.take().map_or(Ok(()), Err)
    }

    fn mark_new_commits(&mut self, cx: &Context<'_>, fs: &OpenFs) -> Result<()> {
        cx.each_commit(fs, self.height, &mut |commit| {
            self.height = commit.height;
            self.records.insert(key::commit(commit.commit_id));
            self.mark(fs, commit.root_tree)
        })
    }
}

fn remove(fs: &OpenFs, key: &str, freed: &mut Freed) -> Result<()> {
    if let Some(bytes) = fs.source.storage.record_size(key)? {
        fs.source.storage.delete_record(key)?;
        freed.note(bytes);
    }
    Ok(())
}

/// In a bucket, a paused deletion could hit the record of a second try at the same commit.
fn may_be_tried_again(fs: &OpenFs, key: &str) -> Result<bool> {
    if fs.source.storage.keeps_paused_writers_out() {
        return Ok(false);
    }
    let record = fs.source.storage.read_record(key)?.and_then(|bytes| serde_json::from_slice(&bytes).ok());
    Ok(record.is_some_and(|it: CommitRecord| time::now() - it.commit.created_at_ms < RETRIED_WITHIN))
}

fn version1_files(fs: &OpenFs) -> Result<Vec<String>> {
    Ok(version1::DIRS.iter().map(|dir| fs.source.storage.list_records(dir)).collect::<Result<Vec<_>>>()?.concat())
}

fn sweep_staging(cx: &Context<'_>, fs: &OpenFs, collected: &mut Collected) -> Result<()> {
    let head = cx.control().read(|tx| tx.head(fs.id))?;
    let unfinished = head.filter(|head| head.materialization_state != Materialization::Materialized);
    let is_needed =
        |dir: &std::path::Path| unfinished.as_ref().is_some_and(|head| dir.ends_with(head.commit_id.to_string()));
    collected.staging = staging::sweep(cx.home, fs.id, is_needed)?;
    if cx.authority.is_service
        && let Some(uploads) = cx.home.parent()
    {
        collected.uploads = collected.uploads + scratch::sweep(uploads, |_| false)?;
    }
    Ok(())
}

/// Frees the garbage, and finishes every purge. `free` gives the snapshots that go, in the transaction that removes them.
pub(super) fn collect(
    cx: &Context<'_>,
    fs: &OpenFs,
    free: impl FnOnce(&Tx<'_>) -> Result<Vec<(CommitId, Option<ObjectRef>)>>,
) -> Result<Collected> {
    let mut collected = Collected::default();
    sweep_staging(cx, fs, &mut collected)?;
    let unconverted = version1_files(fs)?;
    if !unconverted.is_empty() {
        let writer = FencedWriter::acquire(cx, fs)?;
        mirror::validate(cx, fs)?;
        upgrade::run_if_needed(cx, fs, &writer)?;
        upgrade::convert(cx, fs)?;
    }
    let (purged, mut unfinished) = cx.control().read(|tx| Ok((fs.purged(tx)?, tx.purges(fs.id)?)))?;
    unfinished.retain(|row| !row.is_finished);
    let mut marks =
        Marks { reach: Reach::default(), purged, objects: HashSet::new(), records: HashSet::new(), height: 0 };
    // The long part comes first, and holds up no commit.
    marks.mark_new_commits(cx, fs)?;
    failpoint("gc.marked");

    let writer = FencedWriter::acquire(cx, fs)?;
    // A source that is ahead of the control store, as after a restore, holds history and not garbage.
    mirror::validate(cx, fs)?;
    // This also waits out the transaction of a writer that has just lost the fence.
    let freed = cx.control().run(Mode::Announce(fs.id), free)?;
    failpoint("gc.proposals_freed");
    marks.mark_new_commits(cx, fs)?;
    for (_, snapshot) in cx.control().read(|tx| tx.snapshots(fs.id))? {
        marks.mark(fs, snapshot.root_tree)?;
    }
    let live = std::mem::take(&mut marks.objects);
    for (id, root) in &freed {
        fs.roots.remove(id);
        // This is only for the report, and damage must not keep them from going.
        let _ = marks.mark(fs, *root);
    }

    let is_thorough = !unfinished.is_empty();
    let repacked = Repack { cx, fs, writer: &writer, live: &live, named: &marks.objects, is_thorough }.run()?;
    collected.proposals = Freed { count: freed.len() as u64, bytes: repacked.named_bytes };
    let abandoned = Freed { count: repacked.packs_of_garbage, bytes: repacked.garbage_bytes - repacked.named_bytes };
    collected.uploads = collected.uploads + abandoned;
    collected.repacked = Freed { count: repacked.packs_deleted, bytes: repacked.bytes_freed - repacked.garbage_bytes };
    if let Some(damage) = repacked.damage {
        return Err(damage);
    }
    for key in unconverted {
        remove(fs, &key, &mut collected.repacked)?;
        failpoint("gc.converted_file_removed");
    }
    for key in fs.source.storage.list_records("commits")?.into_iter().filter(|key| !marks.records.contains(key)) {
        if !may_be_tried_again(fs, &key)? {
            writer.check_still_held()?;
            remove(fs, &key, &mut collected.uploads)?;
        }
    }
    collected.uploads = collected.uploads + fs.source.storage.sweep()?;
    remove(fs, stat_cache::KEY, &mut collected.cache)?;
    failpoint("gc.swept");
    for row in unfinished {
        purge::finish(cx, fs, &writer, &row)?;
    }
    Ok(collected)
}

impl Handler for Collect {
    fn run(self, cx: &Context<'_>) -> Result<Collected> {
        let admit = |tx: &Tx<'_>| {
            let (fs, access) = cx.admit(tx, self.fs, Action::Manage)?;
            access.check(Action::Manage, Target::Beneath(&RepoPath::root())).map(|_| fs)
        };
        let spared: Vec<CommitId> = self.spare.iter().map(|proposal| proposal.snapshot()).collect();
        collect(cx, &*cx.control().read(admit)?, |tx| {
            admit(tx)?;
            Ok(tx.free_snapshots(self.fs, &spared)?.into_iter().map(|(id, it)| (id, it.root_tree)).collect())
        })
    }
}
