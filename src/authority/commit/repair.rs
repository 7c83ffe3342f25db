//! Finishing a commit whose files were not written, and rewriting damaged records. The head never moves here.

use super::writer::{FencedWriter, awaits_writer, check_not_failed, is_published};
use crate::api::{FinishCommit, Repair, Repaired};
use crate::authority::access::Access;
use crate::authority::governance::admin_right;
use crate::authority::{Context, Handler, OpenFs, mirror, objects};
use crate::base::ids::CommitId;
use crate::control::Tx;
use crate::policy::action::Action;
use crate::policy::region::Target;
use crate::records::{Commit, Materialization};
use crate::source::OutsideEdits;
use crate::store::diff::NodeChange;
use crate::store::pack::LocalPack;
use crate::store::tree::Node;
use crate::{Code, Result, staging};

fn admit(cx: &Context<'_>, tx: &Tx<'_>, fs: &OpenFs, access: &Access) -> Result<()> {
    let by_grant = access.check(Action::Commit, Target::Anywhere);
    if by_grant.is_ok() || access.check(Action::Manage, Target::Anywhere).is_ok() {
        return Ok(());
    }
    if admin_right::may_repair(cx, tx, fs)? { Ok(()) } else { by_grant.map(drop) }
}

/// Gives the commit's changes, once the store has all that they need. What it lacks is put back from staging.
fn recover_snapshot(cx: &Context<'_>, fs: &OpenFs, commit: &Commit) -> Result<Vec<NodeChange>> {
    let kept = staging::dir_of(cx.home, fs.id, commit.commit_id).join(staging::STORED_PACK);
    // One that is damaged itself is of no help, and the store may well be whole.
    if let Ok(pack) = LocalPack::open(&kept) {
        objects::put_pack(fs, &kept, pack.spans.into_iter().collect())?;
        objects::save(fs, &[])?;
    }
    let changes = cx.control().read(|tx| mirror::changes_of(tx, fs, commit))?;
    for change in &changes {
        if let Some(Node::File { content, .. }) = &change.new {
            fs.store.read(content, content.size.saturating_sub(1), 1)?;
        }
    }
    Ok(changes)
}

impl Handler for Repair {
    fn run(self, cx: &Context<'_>) -> Result<Repaired> {
        let (fs, access) = cx.control().read(|tx| {
            let fs = cx.open(tx, self.fs)?;
            let access = Access::current(tx, &fs, cx.caller)?;
            admit(cx, tx, &fs, &access)?;
            fs.root(tx, self.commit).map(|_| (fs, access))
        })?;
        mirror::rebuild(cx, &fs)?;
        let (commit_id, outside) =
            FencedWriter::run(cx, &fs, &access, |writer| self.repair_head(cx, &fs, &access, writer))?;
        Ok(Repaired { commit_id, outside })
    }
}

impl Repair {
    /// Only the head can be unfinished, since no commit is accepted on top of one that is.
    fn repair_head(
        &self,
        cx: &Context<'_>,
        fs: &OpenFs,
        access: &Access,
        writer: &FencedWriter<'_>,
    ) -> Result<Option<CommitId>> {
        let head = cx.control().read(|tx| tx.head(fs.id))?;
        mirror::write_fs_and_head(fs, head.as_ref())?;
        let Some(mut head) = head else { return Ok(None) };
        let unfinished = head.materialization_state != Materialization::Materialized;
        if !unfinished || self.commit.is_some_and(|named| named != head.commit_id) {
            writer.publish(&head, &writer.changes_of(head.commit_id)?)?;
            return Ok(None);
        }
        match recover_snapshot(cx, fs, &head) {
            Ok(changes) => writer.materialize(&mut head, &changes, true)?,
            Err(error) => {
                writer.record(&mut head, Some(error.clone()), &OutsideEdits::default())?;
                if error.code() != Code::MissingCommitSnapshot {
                    check_not_failed(fs, access, &head)?;
                }
                return Err(error);
            }
        }
        check_not_failed(fs, access, &head)?;
        Ok(Some(head.commit_id))
    }
}

impl Handler for FinishCommit {
    fn run(self, cx: &Context<'_>) -> Result<Repaired> {
        let (fs, access, may_repair, head, attempts) = cx.control().read(|tx| {
            let (fs, access) = cx.admit(tx, self.0, Action::Read)?;
            let may_repair = admit(cx, tx, &fs, &access).is_ok();
            Ok((fs, access, may_repair, tx.head(self.0)?, tx.open_attempts(self.0)?))
        })?;
        let head = match head {
            Some(head) if may_repair => head,
            _ => return Ok(Repaired::default()),
        };
        let is_needed = match head.materialization_state {
            Materialization::Materialized => {
                attempts.iter().any(|commit| *commit != head.commit_id) || !is_published(cx, &fs, head.commit_id)?
            }
            _ => awaits_writer(&head),
        };
        if !is_needed {
            return Ok(Repaired::default());
        }
        let (_, outside) = FencedWriter::run(cx, &fs, &access, |writer| writer.settled_head(&access))?;
        Ok(Repaired { commit_id: awaits_writer(&head).then_some(head.commit_id), outside })
    }
}
