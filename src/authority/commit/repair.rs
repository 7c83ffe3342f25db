//! Finishing a commit whose files were not written, and rewriting damaged records. The head never moves here.

use serde::{Deserialize, Serialize};

use super::writer::{Writer, check_not_failed};
use crate::authority::access::Access;
use crate::authority::governance::mandate;
use crate::authority::{Call, Context, OpenFs, mirror};
use crate::base::ids::{CommitId, FsId};
use crate::control::Tx;
use crate::policy::action::Action;
use crate::policy::region::Target;
use crate::records::{Commit, Materialization};
use crate::source::Displaced;
use crate::store::diff::NodeChange;
use crate::store::object::ObjectFile;
use crate::store::tree::Node;
use crate::{Code, Result, staging};

#[derive(Serialize, Deserialize)]
pub struct Repair {
    pub fs: FsId,
    pub commit: Option<CommitId>,
}

#[derive(Serialize, Deserialize)]
pub struct Repaired {
    /// `None` if every commit was materialized already.
    pub commit_id: Option<CommitId>,
    pub displaced: Vec<Displaced>,
}

fn admit(cx: &Context<'_>, tx: &Tx<'_>, fs: &OpenFs, access: &Access) -> Result<()> {
    let by_grant = access.check(Action::Commit, Target::Anywhere);
    if by_grant.is_ok() || access.check(Action::Manage, Target::Anywhere).is_ok() {
        return Ok(());
    }
    if mandate::may_repair(cx, tx, fs)? { Ok(()) } else { by_grant.map(drop) }
}

/// The commit's changes, once the store has all that they need. What it lacks is put back from staging.
fn recover_snapshot(cx: &Context<'_>, fs: &OpenFs, commit: &Commit) -> Result<Vec<NodeChange>> {
    let dir = staging::dir_of(cx.home, fs.id, commit.commit_id);
    let restore = |file| {
        let staged = dir.join(staging::staged_path(file));
        if staged.exists() {
            fs.source.put_objects(&[(file, staged)]).and_then(|()| fs.source.sync_records(&[file.key()]))
        } else {
            Ok(())
        }
    };
    commit
        .pack()
        .into_iter()
        .flat_map(|pack| [ObjectFile::Trees(pack), ObjectFile::Data(pack)])
        .try_for_each(restore)?;
    let changes = cx.control().read(|tx| mirror::changes_of(tx, fs, commit))?;
    for change in &changes {
        if let Some(Node::File { content, .. }) = &change.new {
            if let (file @ ObjectFile::Alone(_), _) = content.location() {
                restore(file)?;
            }
            fs.store.read(content, content.size.saturating_sub(1), 1)?;
        }
    }
    Ok(changes)
}

impl Call for Repair {
    type Reply = Repaired;

    fn run(self, cx: &Context<'_>) -> Result<Repaired> {
        let (fs, access) = cx.control().read(|tx| {
            let fs = cx.open(tx, self.fs)?;
            let access = Access::current(tx, &fs, cx.caller)?;
            admit(cx, tx, &fs, &access)?;
            fs.root(tx, self.commit).map(|_| (fs, access))
        })?;
        let writer = Writer::acquire(cx, &fs)?;
        let head = cx.control().read(|tx| tx.head(fs.id))?;
        mirror::write_fs_and_head(&fs, head.as_ref())?;
        mirror::rebuild(cx, &fs)?;
        let nothing = Repaired { commit_id: None, displaced: Vec::new() };
        let Some(mut head) = head else { return Ok(nothing) };

        // Only the head can be unfinished, since no commit is accepted on top of one that is.
        let unfinished = head.materialization_state != Materialization::Materialized;
        if !unfinished || self.commit.is_some_and(|named| named != head.commit_id) {
            writer.publish(&head, &writer.changes_of(head.commit_id)?)?;
            return Ok(nothing);
        }
        let changes = match recover_snapshot(cx, &fs, &head) {
            Ok(changes) => changes,
            Err(error) => {
                writer.record(&mut head, &Err(error.clone()))?;
                return if error.code() == Code::MissingCommitSnapshot {
                    Err(error)
                } else {
                    check_not_failed(&fs, &access, &head).and(Err(error))
                };
            }
        };
        let mut displaced = writer.materialize(&mut head, &changes)?;
        displaced.retain(|kept| access.readable.allows(Target::Path(&kept.path)));
        check_not_failed(&fs, &access, &head).map(|()| Repaired { commit_id: Some(head.commit_id), displaced })
    }
}
