//! Edits that people make in the backing source: listing, adopting and discarding them.

use std::collections::HashSet;

use parking_lot::Mutex;
use serde_json::json;

use super::access::Access;
use super::commit::{FencedWriter, check_not_failed};
use super::{Context, Handler, OpenFs, mirror};
use crate::api::{DiscardDrift, DiscardedDrift, Drift, DriftReport, FinishCommit, ListDrift, StageDrift, StagedDrift};
use crate::base::time;
use crate::control::Mode;
use crate::ignore_rules::RULE_FILES;
use crate::policy::action::Action;
use crate::policy::region::Target;
use crate::records::{Commit, EventKind, Materialization};
use crate::source::{
    Difference, Exclusion, Expected, Found, LeftOut, OutsideEdits, Purpose, Scan, ScanOptions, Writing, recheck,
};
use crate::staging::{StagedChange, Staging};
use crate::store::change::Outline;
use crate::store::diff::NodeChange;
use crate::store::{Entry, Kind, Op};
use crate::{Code, Error, RepoPath, Result};

/// The change that puts the head's version back. A scan does not hash what plainly differs, so only its kinds are
/// known.
struct Undo<'a>(&'a Difference);

impl Outline for Undo<'_> {
    fn path(&self) -> &RepoPath {
        &self.0.path
    }

    fn old_kind(&self) -> Option<Kind> {
        self.0.found.as_ref().map(Found::kind)
    }

    fn new_kind(&self) -> Option<Kind> {
        self.0.expected.as_ref().map(Entry::kind)
    }
}

fn describe(differences: &[Difference]) -> Vec<Drift> {
    let describe = |Difference { path, expected, found, .. }: &Difference| Drift {
        path: path.clone(),
        op: Op::between(expected.is_some(), found.is_some()),
        kind: found.as_ref().map(Found::kind).or(expected.as_ref().map(Entry::kind)).unwrap_or(Kind::File),
    };
    differences.iter().map(describe).collect()
}

fn head_now(cx: &Context<'_>, fs: &OpenFs) -> Result<(Option<Commit>, Expected)> {
    cx.control().read(|tx| {
        let Some(head) = tx.head(fs.id)? else { return Ok((None, Expected::settled(0, None))) };
        let mut expected = Expected::settled(head.height, head.root_tree);
        if head.materialization_state != Materialization::Materialized {
            expected.earlier_tree = fs.root(tx, head.parent_commit_id)?;
        }
        Ok((Some(head), expected))
    })
}

/// Gives the outside edits that the caller may see, and the head that they were found against. Commits go on meanwhile.
fn scan(cx: &Context<'_>, fs: &OpenFs, access: &Access, options: &ScanOptions) -> Result<(Option<Commit>, Scan)> {
    mirror::validate(cx, fs)?;
    let (head, scanned) = head_now(cx, fs)?;
    let mut scan = fs.source.checkout.scan(&fs.store, scanned.tree, options)?;
    recheck(&*fs.source.checkout, &fs.store, &mut scan, scanned, || Ok(head_now(cx, fs)?.1))?;
    let purged = cx.control().read(|tx| fs.purged(tx))?;
    scan.differences.retain(|it| !(it.found.is_none() && purged.holds_entry(&it.expected)));
    if !access.reads_everything {
        let mut seen: Vec<Difference> = Vec::new();
        for difference in scan.differences.into_iter().rev() {
            let path = &difference.path;
            let leads_on = seen.last().is_some_and(|next| next.path.is_beneath(path));
            let is_dir = Undo(&difference).is_dir_only();
            if access.readable.allows(Target::Path(path)) || (is_dir && (leads_on || access.readable.allows_dir(path)))
            {
                seen.push(difference);
            }
        }
        seen.reverse();
        scan.differences = seen;
        scan.left_out.retain(|it| match it.repo_path() {
            Some(path) if it.path.ends_with('/') => access.readable.allows_dir(&path),
            path => path.is_some_and(|path| access.readable.allows(Target::Path(&path))),
        });
    }
    Ok((head, scan))
}

impl Handler for ListDrift {
    fn run(self, cx: &Context<'_>) -> Result<Self::Reply> {
        let (fs, access) = cx.control().read(|tx| cx.admit(tx, self.fs, Action::Read))?;
        let (_, scan) = scan(cx, &fs, &access, &self.options)?;
        Ok(DriftReport { paths: describe(&scan.differences), left_out: scan.left_out })
    }
}

impl Handler for StageDrift {
    fn run(self, cx: &Context<'_>) -> Result<StagedDrift> {
        let (fs, access) = cx.control().read(|tx| cx.admit(tx, self.fs, Action::Commit))?;
        let outside = FinishCommit(fs.id).run(cx)?.outside;
        if !outside.displaced.is_empty() {
            let stop = Error::new(Code::MetadataWriteConflict, "an interrupted commit had to be finished first");
            return Err(outside.add_to_error(stop));
        }
        let (head, Scan { differences, mut left_out }) = scan(cx, &fs, &access, &self.options)?;
        if let Some(head) = &head {
            check_not_failed(&fs, &access, head)?;
        }
        // A service keeps nothing between requests, and reads the files again when the commit comes.
        let staging = if cx.authority.is_service {
            Staging::create(cx.home, fs.id)?
        } else {
            Staging::join(cx.home, fs.id, self.commit)?
        };
        let mut changes = fs.source.checkout.stage(differences, &staging, cx.progress)?;
        staging.flush()?;
        let purged = cx.control().read(|tx| fs.purged(tx))?;
        for StagedChange { change, .. } in changes.extract_if(.., |it| purged.holds_entry(&it.change.new)) {
            left_out.push(LeftOut::new(change.path.as_str().as_bytes(), false, Exclusion::Purged));
        }
        Ok(StagedDrift { base: head.map(|head| head.commit_id), changes, left_out })
    }
}

impl Handler for DiscardDrift {
    fn run(self, cx: &Context<'_>) -> Result<Self::Reply> {
        let (fs, access) = cx.control().read(|tx| cx.admit(tx, self.fs, Action::Commit))?;
        // A first look keeps a discard that has nothing to do from holding up the writers.
        if scan(cx, &fs, &access, &self.options)?.1.differences.is_empty() {
            return Ok(DiscardedDrift { paths: Vec::new(), displaced: Vec::new() });
        }
        let (discarded, outside) =
            FencedWriter::run(cx, &fs, &access, |writer| self.discard(cx, &fs, &access, writer))?;
        Ok(DiscardedDrift { paths: discarded, displaced: outside.displaced })
    }
}

fn undoing(differences: &[Difference]) -> Vec<Undo<'_>> {
    differences.iter().map(Undo).collect()
}

impl DiscardDrift {
    fn discard(&self, cx: &Context<'_>, fs: &OpenFs, access: &Access, writer: &FencedWriter<'_>) -> Result<Vec<Drift>> {
        writer.settled_head(access)?;
        let (head, Scan { mut differences, .. }) = scan(cx, fs, access, &self.options)?;
        // There is nothing to put back in place of these.
        let purged = cx.control().read(|tx| fs.purged(tx))?;
        differences.retain(|it| !purged.holds_entry(&it.expected));
        if differences.is_empty() {
            return Ok(Vec::new());
        }
        // The wait and the scan take time, so the rights are read again.
        let (_, access) = cx.control().read(|tx| cx.admit(tx, self.fs, Action::Commit))?;
        for verdict in access.check_changes(Action::Commit, &undoing(&differences)) {
            verdict?;
        }
        let outside = Mutex::default();
        let writing = Writing {
            store: &fs.store,
            progress: cx.progress,
            is_current: &|| writer.fence.is_held(),
            purpose: Purpose::Discard(time::now()),
            outside: &outside,
        };
        let root = head.and_then(|head| head.root_tree);
        let undo = |differences: &[Difference]| {
            let change = |it: &Difference| {
                Ok(NodeChange { path: it.path.clone(), old: None, new: fs.store.find(root, &it.path)? })
            };
            fs.source.checkout.materialize(&differences.iter().map(change).collect::<Result<Vec<_>>>()?, &writing)
        };
        let mut undo_all = || {
            // What shows only because an ignore file was edited is not an outside edit, so those files go back first.
            let is_rule_file = |it: &Difference| RULE_FILES.contains(&it.path.name()) && it.expected.is_some();
            let edited =
                |it: &&Difference| is_rule_file(it) && !differences.iter().any(|above| it.path.is_beneath(&above.path));
            let rule_files: Vec<Difference> = differences.iter().filter(edited).cloned().collect();
            if !rule_files.is_empty() {
                undo(&rule_files)?;
                let still: HashSet<RepoPath> =
                    scan(cx, fs, &access, &self.options)?.1.differences.into_iter().map(|it| it.path).collect();
                differences.retain(|it| still.contains(&it.path) || is_rule_file(it));
            }
            undo(&differences)
        };
        let undone = undo_all();
        let outside = outside.into_inner();
        let announced = announce(cx, fs, &access, &differences, undone.as_ref().err(), &outside);
        writer.note(outside);
        undone.and(announced)?;
        Ok(describe(&differences))
    }
}

/// A discard that failed may have moved some files all the same, so it is announced too.
fn announce(
    cx: &Context<'_>,
    fs: &OpenFs,
    access: &Access,
    differences: &[Difference],
    failure: Option<&Error>,
    outside: &OutsideEdits,
) -> Result<()> {
    let undoing = undoing(differences);
    let permits = access.check_changes(Action::Commit, &undoing).into_iter().collect::<Result<Vec<_>>>()?;
    let mut data = json!({
        "path_count": differences.len(),
        "principal_agent_id": cx.caller.principal(),
        "error": failure.map(Error::to_string),
    });
    outside.add_to_event(&mut data);
    cx.control().run(Mode::Announce(fs.id), |tx| {
        access.audit_writes(tx, Action::Commit, &undoing, &permits, None)?;
        tx.append_event(fs.id, EventKind::DriftDiscarded, cx.caller.agent, fs.id, data)
    })?;
    mirror::catch_up(cx, fs);
    Ok(())
}
