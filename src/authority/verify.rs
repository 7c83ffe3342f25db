//! Verifying an FS as an auditor would, and then holding that against the control store.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::commit::Writer;
use super::{Call, Context, mirror};
use crate::base::ids::FsId;
use crate::policy::action::Action;
use crate::policy::region::Target;
use crate::records::key;
use crate::source::ScanOptions;
use crate::verify::{Audit, Kind, Report};
use crate::{RepoPath, Result};

const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub struct Verify {
    pub fs: FsId,
    /// For a directory that was taken over, which holds files that are not the FS's.
    pub options: Option<ScanOptions>,
}

impl Call for Verify {
    type Reply = Report;

    fn run(self, cx: &Context<'_>) -> Result<Report> {
        let (fs, access) = cx.control().read(|tx| cx.admit(tx, self.fs, Action::Read))?;
        access.check(Action::Read, Target::Beneath(&RepoPath::root()))?;
        // What a crash left undone is no damage. Whatever stops it from being finished is found below.
        if Writer::acquire(cx, &fs).and_then(|writer| writer.settled_head(&access)).is_ok() {
            mirror::catch_up(cx, &fs);
        }
        let (row, head, charter) = cx.control().read(|tx| Ok((tx.fs(fs.id)?, tx.head(fs.id)?, tx.charter(fs.id)?)))?;

        let mut audit = Audit::begin(fs.source.clone(), &|| cx.fence(&fs, PATIENCE))?;
        if charter.is_none_or(|known| known.charter != audit.charter) {
            audit.find(Kind::Record, key::CHARTER, "is not the one that the control store has");
        }
        if audit.report.events < row.mirrored_seq || audit.report.commits < head.map_or(0, |head| head.height) {
            audit.find(Kind::Record, "events", "end before those of the control store");
        }
        for open in cx.control().read(|tx| tx.proposals_before(fs.id, u64::MAX, true, u64::MAX))? {
            let base = cx.control().read(|tx| fs.root(tx, open.proposal.base_commit_id))?;
            audit.check_content(base, open.proposal.root_tree)?;
        }
        audit.finish(self.options, &|| cx.fence(&fs, PATIENCE))
    }
}
