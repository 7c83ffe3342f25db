//! Freeing what nothing needs any more. History and displaced files are never touched.
//!
//! Objects are stored, and start to be relied on, only by one who holds the fence. So while it is held here, whatever
//! no commit and no proposal names is garbage.

use std::collections::HashSet;

use super::commit::FencedWriter;
use super::{Context, Handler, OpenFs, mirror};
use crate::api::{Collect, Collected};
use crate::base::failpoint::failpoint;
use crate::base::ids::CommitId;
use crate::base::scratch::{self, Freed};
use crate::control::{Mode, Tx};
use crate::policy::action::Action;
use crate::policy::region::Target;
use crate::records::{Materialization, Proposal, key};
use crate::source::stat_cache;
use crate::store::diff::Everything;
use crate::store::object::{ObjectFile, ObjectRef, Placement};
use crate::store::tree::Node;
use crate::{RepoPath, Result, staging};

const PAGE: u64 = 1000;

/// The keys that are in use, as far as it has looked.
#[derive(Default)]
struct Marks {
    keys: HashSet<String>,
    height: u64,
}

fn packs(pack: CommitId) -> [String; 2] {
    [ObjectFile::Data(pack).key(), ObjectFile::Trees(pack).key()]
}

impl Marks {
    fn mark_large(&mut self, fs: &OpenFs, from: Option<ObjectRef>, to: Option<ObjectRef>) -> Result<()> {
        let files = fs.store.diff(&Everything, from, to, &RepoPath::root())?.into_iter().filter_map(|change| {
            match change.new {
                Some(Node::File { content, .. }) if content.place == Placement::Alone => {
                    Some(content.location().0.key())
                }
                _ => None,
            }
        });
        self.keys.extend(files);
        Ok(())
    }

    fn mark_new_commits(&mut self, cx: &Context<'_>, fs: &OpenFs) -> Result<()> {
        loop {
            let mut page = cx.control().read(|tx| tx.commits_from(fs.id, self.height + PAGE, None, PAGE))?;
            page.retain(|commit| commit.height > self.height);
            let Some(newest) = page.first() else { return Ok(()) };
            self.height = newest.height;
            for commit in page.iter().rev() {
                self.keys.extend(commit.pack().into_iter().flat_map(packs).chain([key::commit(commit.commit_id)]));
                self.mark_large(fs, cx.control().read(|tx| fs.root(tx, commit.parent_commit_id))?, commit.root_tree)?;
            }
        }
    }

    fn mark_proposal(&mut self, cx: &Context<'_>, fs: &OpenFs, proposal: &Proposal) -> Result<()> {
        self.keys.extend(packs(proposal.pack));
        self.mark_large(fs, cx.control().read(|tx| fs.root(tx, proposal.base_commit_id))?, proposal.root_tree)
    }
}

fn remove(fs: &OpenFs, key: &str, freed: &mut Freed) -> Result<()> {
    if let Some(bytes) = fs.source.storage.record_size(key)? {
        fs.source.storage.delete_record(key)?;
        freed.note(bytes);
    }
    Ok(())
}

impl Handler for Collect {
    fn run(self, cx: &Context<'_>) -> Result<Collected> {
        let admit = |tx: &Tx<'_>| {
            let (fs, access) = cx.admit(tx, self.fs, Action::Manage)?;
            access.check(Action::Manage, Target::Beneath(&RepoPath::root())).map(|_| fs)
        };
        let (fs, mut marks, mut collected) = (cx.control().read(admit)?, Marks::default(), Collected::default());
        // The long part comes first, and holds up no commit.
        marks.mark_new_commits(cx, &fs)?;
        failpoint("gc.marked");

        let writer = FencedWriter::acquire(cx, &fs)?;
        // A source that is ahead of the control store, as after a restore, holds history and not garbage.
        mirror::validate(cx, &fs)?;
        // This also waits out the transaction of a writer that has just lost the fence.
        let closed = cx
            .control()
            .run(Mode::Announce(fs.id), |tx| admit(tx).and_then(|_| tx.free_proposals(fs.id, &self.spare)))?;
        for row in &closed {
            fs.roots.remove(&row.proposal.proposal_id.snapshot());
        }
        failpoint("gc.proposals_freed");
        marks.mark_new_commits(cx, &fs)?;
        for row in cx.control().read(|tx| tx.proposals_before(fs.id, u64::MAX, false, u64::MAX))? {
            if !row.is_freed {
                marks.mark_proposal(cx, &fs, &row.proposal)?;
            }
        }
        let mut of_closed = Marks::default();
        for row in &closed {
            // This is only for the report, and damage must not keep them from going.
            let _ = of_closed.mark_proposal(cx, &fs, &row.proposal);
        }

        for dir in ["commits", "packs", "objects"] {
            for key in fs.source.storage.list_records(dir)?.into_iter().filter(|key| !marks.keys.contains(key)) {
                writer.check_still_held()?;
                remove(
                    &fs,
                    &key,
                    if of_closed.keys.contains(&key) { &mut collected.proposals } else { &mut collected.uploads },
                )?;
                failpoint("gc.object_removed");
            }
        }
        collected.uploads = collected.uploads + fs.source.storage.sweep()?;
        remove(&fs, stat_cache::KEY, &mut collected.cache)?;
        failpoint("gc.swept");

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
        Ok(collected)
    }
}
