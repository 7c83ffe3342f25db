//! Purges. Trees and hashes stay as they are, so every signature still verifies, and only the bytes go.
//!
//! One transaction records a purge, and from then on nobody reads or commits those bytes. A collection then destroys them,
//! and any later one does if that is cut short.

mod plan;
mod purged;

use std::collections::HashSet;

use parking_lot::Mutex;
use serde_json::json;

pub(crate) use self::purged::Purged;
use super::access::Access;
use super::commit::FencedWriter;
use super::{Context, Handler, OpenFs, collect, mirror};
use crate::api::ApplyPurge;
use crate::base::failpoint::failpoint;
use crate::base::hash::Hash;
use crate::base::ids::FsId;
use crate::control::objects::PurgeRow;
use crate::control::{Mode, Tx};
use crate::policy::action::Action;
use crate::policy::signing::Domain;
use crate::records::{EventKind, SignedPurge};
use crate::source::{Purpose, Writing};
use crate::store::diff::NodeChange;
use crate::{Code, Error, RepoPath, Result};

fn admit(cx: &Context<'_>, tx: &Tx<'_>, fs: FsId) -> Result<(std::sync::Arc<OpenFs>, std::sync::Arc<Access>)> {
    cx.owned_fs(tx, fs, "purge files from")?;
    cx.admit(tx, fs, Action::Read)
}

impl ApplyPurge {
    fn record(&self, cx: &Context<'_>, fs: &OpenFs, access: &Access, writer: &FencedWriter<'_>) -> Result<()> {
        // A commit whose files are still to be written may need these bytes.
        writer.settled_head(access)?;
        if plan::make(cx, fs, &self.purge.paths)?.contents != self.purge.contents {
            let changed =
                Error::new(Code::MetadataWriteConflict, "those files have changed since the purge was planned");
            return Err(changed.next("purge them again"));
        }
        cx.control().run(Mode::Announce(fs.id), |tx| {
            admit(cx, tx, fs.id)?;
            writer.check_still_held()?;
            let is_same = |row: &PurgeRow| {
                !row.is_finished && (&row.purge.paths, &row.purge.contents) == (&self.purge.paths, &self.purge.contents)
            };
            if tx.purges(fs.id)?.iter().any(is_same) {
                return Ok(());
            }
            let signers = mirror::signers(tx, [cx.caller.installation])?;
            let signed = SignedPurge { purge: self.purge.clone(), signature: self.signature, signers };
            tx.append_event(fs.id, EventKind::FsPurged, cx.caller.agent, fs.id, json!(signed))?;
            tx.insert_purge(&self.purge)
        })
    }
}

impl Handler for ApplyPurge {
    fn run(self, cx: &Context<'_>) -> Result<Vec<RepoPath>> {
        let (fs, access) = cx.control().read(|tx| {
            let admitted = admit(cx, tx, self.purge.fs_id)?;
            cx.has_signed(tx, Domain::Purge, &self.purge, &self.signature).map(|()| admitted)
        })?;
        FencedWriter::run(cx, &fs, &access, |writer| self.record(cx, &fs, &access, writer))?;
        failpoint("purge.recorded");
        // An auditor must find the record before it misses the bytes.
        mirror::copy_events(cx, &fs)?;
        collect::collect(cx, &fs, |_| Ok(Vec::new())).map_err(|error| {
            let next =
                format!("the files are unreadable but not yet destroyed; {}, then purge again", error.next_step());
            error.next(next)
        })?;
        let in_head = plan::removals(cx, &fs, &self.purge.contents.iter().copied().collect())?;
        fs.not_absent(in_head.into_iter().map(|change| change.path))
    }
}

/// Destroys the copies that lie outside the store, once the store's are gone.
pub(super) fn finish(cx: &Context<'_>, fs: &OpenFs, writer: &FencedWriter<'_>, row: &PurgeRow) -> Result<()> {
    let contents: HashSet<Hash> = row.purge.contents.iter().copied().collect();
    if let Some(head) = cx.control().read(|tx| tx.fs(fs.id))?.head
        && !fs.definition.location.is_taken_over()
    {
        let removals: Vec<NodeChange> = plan::removals(cx, fs, &contents)?;
        let writing = Writing {
            store: &fs.store,
            progress: cx.progress,
            is_current: &|| writer.fence.is_held(),
            purpose: Purpose::Commit { commit: head, is_retry: true },
            outside: &Mutex::default(),
        };
        fs.source.checkout.materialize(&removals, &writing)?;
        fs.source.checkout.end_attempts()?;
    }
    failpoint("purge.files_removed");
    for key in plan::displaced(fs, &row.purge.paths, &contents)? {
        fs.source.storage.delete_record(&key)?;
    }
    fs.source.storage.sync_deletions()?;
    fs.forget_content();
    cx.control().run(Mode::Write, |tx| tx.finish_purge(fs.id, row.seq))
}
