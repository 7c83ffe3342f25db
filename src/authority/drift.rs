//! Edits that people make in the backing source: listing, adopting and discarding them.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::access::Access;
use super::commit::Writer;
use super::{Call, Context, OpenFs, mirror};
use crate::base::hash::Hash;
use crate::base::ids::{CommitId, FsId};
use crate::control::Mode;
use crate::control::audit::Use;
use crate::policy::action::Action;
use crate::policy::region::Target;
use crate::records::{Commit, EventKind};
use crate::source::{Difference, Displaced, Found, LeftOut, Scan, ScanOptions, Writing};
use crate::staging::{StagedChange, Staging};
use crate::store::diff::NodeChange;
use crate::store::{Change, Entry, Kind, Op};
use crate::{RepoPath, Result};

#[derive(Serialize, Deserialize)]
pub struct Drift {
    pub path: RepoPath,
    pub op: Op,
    pub kind: Kind,
}

/// Its shape alone: a scan does not hash what plainly differs.
fn outline(difference: &Difference) -> Change {
    let new = difference.found.as_ref().map(|found| match found {
        Found::Dir => Entry::Dir,
        Found::File { size, executable, .. } => {
            Entry::File { hash: Hash([0; 32]), size: *size, executable: *executable }
        }
        Found::Symlink(target) => Entry::Symlink { target: target.clone() },
    });
    Change { path: difference.path.clone(), old: difference.expected.clone(), new }
}

fn describe(differences: &[Difference]) -> Vec<Drift> {
    differences
        .iter()
        .map(outline)
        .map(|change| Drift { op: change.op(), kind: change.kind(), path: change.path })
        .collect()
}

/// The outside edits that the caller may see. The writer is held so that no commit is half written meanwhile.
fn scan(writer: &Writer<'_>, fs: &OpenFs, access: &Access, options: &ScanOptions) -> Result<(Option<Commit>, Scan)> {
    let head = writer.settled_head(access)?;
    let mut scan = fs.source.scan(&fs.store, head.as_ref().and_then(|head| head.root_tree), options)?;
    if !access.reads_everything {
        let mut seen: Vec<Difference> = Vec::new();
        for difference in scan.differences.into_iter().rev() {
            let path = &difference.path;
            let leads_on = seen.last().is_some_and(|next| next.path.is_beneath(path));
            let is_dir = outline(&difference).is_dir_only();
            if access.readable.allows(Target::Path(path)) || (is_dir && (leads_on || access.readable.allows_dir(path)))
            {
                seen.push(difference);
            }
        }
        seen.reverse();
        scan = Scan { differences: seen, left_out: Vec::new() };
    }
    Ok((head, scan))
}

#[derive(Serialize, Deserialize)]
pub struct ListDrift(pub FsId);

impl Call for ListDrift {
    type Reply = (Vec<Drift>, Vec<LeftOut>);

    fn run(self, cx: &Context<'_>) -> Result<Self::Reply> {
        let (fs, access) = cx.control().read(|tx| cx.admit(tx, self.0, Action::Read))?;
        let (_, scan) = scan(&Writer::acquire(cx, &fs)?, &fs, &access, &ScanOptions::default())?;
        Ok((describe(&scan.differences), scan.left_out))
    }
}

/// Snapshots the outside edits, for the caller to sign and submit like any commit.
#[derive(Serialize, Deserialize)]
pub struct StageDrift {
    pub fs: FsId,
    pub options: ScanOptions,
}

#[derive(Serialize, Deserialize)]
pub struct StagedDrift {
    pub commit: CommitId,
    pub base: Option<CommitId>,
    pub changes: Vec<StagedChange>,
    pub left_out: Vec<LeftOut>,
}

impl Call for StageDrift {
    type Reply = StagedDrift;

    fn run(self, cx: &Context<'_>) -> Result<StagedDrift> {
        let (fs, access) = cx.control().read(|tx| cx.admit(tx, self.fs, Action::Commit))?;
        let writer = Writer::acquire(cx, &fs)?;
        let (head, Scan { differences, left_out }) = scan(&writer, &fs, &access, &self.options)?;
        let staging = Staging::create(cx.home, fs.id)?;
        let changes = fs.source.stage(differences, &staging, cx.progress)?;
        let commit = staging.commit;
        // A service keeps nothing between requests, and reads the files again when the commit comes.
        if !cx.authority.is_service {
            staging.keep();
        }
        Ok(StagedDrift { commit, base: head.map(|head| head.commit_id), changes, left_out })
    }
}

/// Puts the head's content back. What it displaces is kept.
#[derive(Serialize, Deserialize)]
pub struct DiscardDrift(pub FsId);

impl Call for DiscardDrift {
    type Reply = (Vec<Drift>, Vec<Displaced>);

    fn run(self, cx: &Context<'_>) -> Result<Self::Reply> {
        let (fs, access) = cx.control().read(|tx| cx.admit(tx, self.0, Action::Commit))?;
        let writer = Writer::acquire(cx, &fs)?;
        let (head, Scan { differences, .. }) = scan(&writer, &fs, &access, &ScanOptions::default())?;
        if differences.is_empty() {
            return Ok(Default::default());
        }
        // The wait and the scan take time, so the rights are read again.
        let (_, access) = cx.control().read(|tx| cx.admit(tx, self.0, Action::Commit))?;
        let undoing: Vec<Change> = differences.iter().map(|difference| outline(difference).reversed()).collect();
        let permits = access.check_changes(&undoing).into_iter().collect::<Result<Vec<_>>>()?;
        let root = head.and_then(|head| head.root_tree);
        let undo = |Change { path, .. }: &Change| {
            Ok(NodeChange { path: path.clone(), old: None, new: fs.store.find(root, path)? })
        };
        let writing = Writing {
            store: &fs.store,
            progress: cx.progress,
            is_current: &|| writer.fence.is_held(),
            was_checked: false,
        };
        let displaced = fs.source.materialize(&undoing.iter().map(undo).collect::<Result<Vec<_>>>()?, &writing)?;
        cx.control().run(Mode::Announce(fs.id), |tx| {
            let mut entries = undoing
                .iter()
                .zip(&permits)
                .filter_map(|(change, permit)| access.audit(Use::Write, &change.path, permit, None));
            entries.try_for_each(|entry| tx.append_audit(&entry))?;
            let data = json!({ "path_count": differences.len(), "principal_agent_id": cx.caller.principal() });
            tx.append_event(fs.id, EventKind::DriftDiscarded, cx.caller.agent, fs.id, data)
        })?;
        mirror::catch_up(cx, &fs);
        Ok((describe(&differences), displaced))
    }
}
