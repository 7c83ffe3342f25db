//! Removing an FS. `BeginRemove` closes it in one transaction, and `EndRemove` deletes its row last, so a removal that
//! is cut short leaves either a whole FS or one that can only be removed.

use serde::Deserialize;

use crate::api::{BeginRemove, EndRemove, PlanRemove, RemovalPlan, Unsaved};
use crate::authority::commit::FencedWriter;
use crate::authority::{Context, Handler, OpenFs};
use crate::base::failpoint::failpoint;
use crate::base::ids::FsId;
use crate::control::filesystems::FsRow;
use crate::control::{Mode, Tx};
use crate::records::{Materialization, key};
use crate::{Code, Error, Result, staging};

const VERB: &str = "remove";

/// Prefers the FS that other requests have open, so that this takes its turn among their writers.
fn open(cx: &Context<'_>, fs: FsId) -> Result<(FsRow, std::sync::Arc<OpenFs>)> {
    cx.control().read(|tx| {
        let row = cx.owned_fs(tx, fs, VERB)?;
        let open = if row.is_being_removed {
            OpenFs::new(row.definition.clone(), tx.signing_key(fs)?, &cx.authority.config)?.into()
        } else {
            cx.open(tx, fs)?
        };
        Ok((row, open))
    })
}

/// The fence of a directory lies among its records. Where those are gone there is none, and no writer either.
fn fence_if_any<'a>(cx: &'a Context<'a>, fs: &'a OpenFs) -> Result<Option<FencedWriter<'a>>> {
    match FencedWriter::acquire(cx, fs) {
        Err(error) if error.code() == Code::MalformedSharedMetadata => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Says whether the place was emptied by hand and has become the source of an FS that another authority keeps.
fn holds_another_fs(fs: &OpenFs) -> Result<bool> {
    #[derive(Deserialize)]
    struct Named {
        fs_id: FsId,
    }
    let record = match fs.source.storage.read_record(key::FS) {
        Err(error) if matches!(error.code(), Code::MalformedSharedMetadata | Code::LimitExceeded) => None,
        outcome => outcome?,
    };
    Ok(record.is_some_and(|bytes| serde_json::from_slice(&bytes).is_ok_and(|it: Named| it.fs_id != fs.id)))
}

fn unsaved_in_control_store(tx: &Tx<'_>, fs: FsId) -> Result<Vec<Unsaved>> {
    let mut unsaved = Vec::new();
    let open = tx.proposals_before(fs, u64::MAX, true, u64::MAX)?;
    if !open.is_empty() {
        let proposal_ids = open.iter().take(Unsaved::NAMED).map(|row| row.proposal.proposal_id).collect();
        unsaved.push(Unsaved::Proposals { proposal_ids, count: open.len() });
    }
    if let Some(head) = tx.head(fs)?.filter(|head| head.materialization_state != Materialization::Materialized) {
        unsaved.push(Unsaved::Commit { commit_id: head.commit_id });
    }
    Ok(unsaved)
}

fn plan(cx: &Context<'_>, row: &FsRow, fs: &OpenFs) -> Result<RemovalPlan> {
    let (location, mut unsaved) = (&fs.definition.location, Vec::new());
    if !row.is_being_removed {
        unsaved = cx.control().read(|tx| unsaved_in_control_store(tx, fs.id))?;
        let mut files = location.open_for_removal(&cx.authority.config)?.displaced_files()?;
        if !files.is_empty() && !holds_another_fs(fs)? {
            let count = files.len();
            files.truncate(Unsaved::NAMED);
            unsaved.push(Unsaved::Displaced { files, count });
        }
    }
    Ok(RemovalPlan { name: fs.name().to_owned(), root: location.root(), is_begun: row.is_being_removed, unsaved })
}

impl Handler for PlanRemove {
    fn run(self, cx: &Context<'_>) -> Result<RemovalPlan> {
        let (row, fs) = open(cx, self.0)?;
        plan(cx, &row, &fs)
    }
}

impl Handler for BeginRemove {
    fn run(self, cx: &Context<'_>) -> Result<RemovalPlan> {
        let (row, fs) = open(cx, self.fs)?;
        let writer = fence_if_any(cx, &fs)?;
        let plan = plan(cx, &row, &fs)?;
        if !self.force && !plan.unsaved.is_empty() {
            return Err(Unsaved::refusal(&plan.name, &plan.unsaved));
        }
        failpoint("remove.checked");
        cx.control().run(Mode::Announce(fs.id), |tx| {
            // A lease may have been lost to a writer since the plan was made.
            writer.as_ref().map_or(Ok(()), FencedWriter::check_still_held)?;
            tx.mark_being_removed(&cx.owned_fs(tx, fs.id, VERB)?.definition)
        })?;
        failpoint("remove.begun");
        Ok(plan)
    }
}

impl Handler for EndRemove {
    fn run(self, cx: &Context<'_>) -> Result<()> {
        let (row, fs) = open(cx, self.0)?;
        if !row.is_being_removed {
            return Err(
                Error::invalid(format!("the removal of {} has not begun", fs.name())).next("call `begin_remove` first")
            );
        }
        let _writer = fence_if_any(cx, &fs)?;
        if !holds_another_fs(&fs)? {
            fs.definition.location.open_for_removal(&cx.authority.config)?.remove_records()?;
        }
        failpoint("remove.records_deleted");
        staging::sweep(cx.home, fs.id, |_| false)?;
        cx.control().0.forget(fs.id)?;
        cx.control().run(Mode::Write, |tx| tx.delete_runs_of(fs.id).and_then(|()| tx.delete_fs(fs.id)))?;
        cx.authority.open.remove(&fs.id);
        failpoint("remove.rows_deleted");
        Ok(())
    }
}
