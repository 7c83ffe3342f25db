//! Verifying an FS as an auditor would, and then holding that against the control store.

use std::time::Duration;

use super::commit::is_published;
use super::{Context, Handler, OpenFs, mirror};
use crate::api::Verify;
use crate::policy::action::Action;
use crate::policy::region::Target;
use crate::records::{Materialization, key};
use crate::verify::{Audit, Extent, ProblemKind, Report};
use crate::{RepoPath, Result};

/// Gives the height of the last commit that no writer is at work on.
fn height_at_rest(cx: &Context<'_>, fs: &OpenFs) -> Result<u64> {
    let Some(head) = cx.control().read(|tx| tx.head(fs.id))? else { return Ok(0) };
    let is_finished =
        head.materialization_state == Materialization::Materialized && is_published(cx, fs, head.commit_id)?;
    let is_attended = !is_finished && cx.fence(fs, Duration::ZERO)?.is_none();
    Ok(head.height - u64::from(is_attended))
}

impl Handler for Verify {
    fn run(self, cx: &Context<'_>) -> Result<Report> {
        let (fs, access) = cx.control().read(|tx| cx.admit(tx, self.fs, Action::Read))?;
        access.check(Action::Read, Target::Beneath(&RepoPath::root()))?;
        let height = height_at_rest(cx, &fs)?;
        // Event files that lag behind, as after a crash, are no damage.
        mirror::catch_up(cx, &fs);
        let (row, charter) = cx.control().read(|tx| Ok((tx.fs(fs.id)?, tx.charter(fs.id)?)))?;

        let mut audit = Audit::begin(fs.source.clone(), Extent::UpTo(height))?;
        if charter.is_none_or(|known| known.charter != audit.charter) {
            audit.find(ProblemKind::Record, key::CHARTER, "is not the one that the control store has");
        }
        if audit.report.events < row.mirrored_seq || audit.report.commits < height {
            audit.find(ProblemKind::Record, "events", "end before those of the control store");
        }
        for (base, root) in cx.control().read(|tx| {
            tx.snapshots(fs.id)?
                .iter()
                .map(|(_, it)| Ok((fs.root(tx, it.base_commit_id)?, it.root_tree)))
                .collect::<Result<Vec<_>>>()
        })? {
            audit.check_content(base, root)?;
        }
        audit.finish(self.options)
    }
}
