//! From checked changes to an accepted commit.

use serde_json::{Value, json};

use super::head_lock::HeadLock;
use super::repositories;
use super::submit::Checked;
use super::writer::{FencedWriter, check_not_failed};
use crate::api::{CommitView, Landed, Submit, stale_base};
use crate::authority::access::Access;
use crate::authority::{Context, Handler, OpenFs, mirror, objects, proposals};
use crate::base::failpoint::failpoint;
use crate::base::ids::{CommitId, PackId, ProposalId};
use crate::base::text::some_of;
use crate::base::time;
use crate::control::Mode;
use crate::policy::action::Action;
use crate::policy::rights::Permit;
use crate::policy::signing::Domain;
use crate::records::{AuthorizedBy, Commit, EventKind, Materialization, PathRecord, SchemaVersion, key};
use crate::source::Durability;
use crate::store::diff::{Everything, NodeChange};
use crate::store::files::ObjectFile;
use crate::store::{Change, edit};
use crate::{Code, Error, RepoPath, Result};

/// An event names this many paths; the commit has the rest.
const PATHS_IN_EVENT: usize = 20;

pub(in crate::authority) fn describe_paths(changes: &[NodeChange]) -> Value {
    let named = changes.iter().take(PATHS_IN_EVENT).map(NodeChange::change);
    named.map(|it| json!({ "path": it.path, "op": it.op(), "kind": it.kind() })).collect()
}

fn authorized_by(access: &Access, permits: &[Permit]) -> AuthorizedBy {
    match permits.first().and_then(|permit| permit.grant.as_ref()?.grant()) {
        Some(grant) => {
            AuthorizedBy::Grant { grant_id: grant.grant_id, role: grant.role, capabilities: grant.capabilities.clone() }
        }
        None => AuthorizedBy::Owner { agent_id: access.principal.agent },
    }
}

impl Submit {
    fn stale(&self, head: Option<CommitId>) -> Error {
        stale_base(self.fs, self.base, head)
    }

    fn check_base(&self, head: Option<CommitId>) -> Result<()> {
        if head == self.base || self.rebase { Ok(()) } else { Err(self.stale(head)) }
    }

    fn check_drift(&self, cx: &Context<'_>, fs: &OpenFs) -> Result<()> {
        let mut changes: Vec<Change> = self.changes.iter().map(|staged| staged.change.clone()).collect();
        let emptied = fs.emptied_by_purge(&*cx.control().read(|tx| fs.purged(tx))?, changes.iter().cloned())?;
        for change in changes.iter_mut().filter(|change| emptied.contains(&change.path)) {
            change.old = None;
        }
        let drifted = fs.source.checkout.drifted(&changes)?;
        if drifted.is_empty() {
            return Ok(());
        }
        Err(Error::new(
            Code::RemoteDrift,
            format!("{} changed in the backing source, outside any commit", some_of(&drifted)),
        )
        .with("paths", drifted)
        .next(format!(
            "run `section fs drift {}` with `--adopt -m TEXT` or `--discard`, then commit with `--sync` or merge again; if it does not list the path, that is an ignored file there, so move it away", fs.name()
        )))
    }

    /// Gives the signed changes that `made` lacks, because the parent had them.
    fn already_made(&self, made: &[NodeChange]) -> Vec<PathRecord> {
        let signed = self.changes.iter().map(|staged| &staged.change).filter(|change| !change.is_dir_only());
        signed
            .filter(|change| made.binary_search_by(|it| it.path.cmp(&change.path)).is_err())
            .map(PathRecord::from)
            .collect()
    }

    /// Accepts the commit. The grants, the review and the base are checked in the transaction that moves the head.
    fn accept(
        &self,
        cx: &Context<'_>,
        writer: &FencedWriter<'_>,
        commit: &Commit,
        changes: &[NodeChange],
    ) -> Result<()> {
        let action = if commit.review.is_some() { Action::Merge } else { Action::Commit };
        cx.control().run(Mode::Announce(self.fs), |tx| {
            let (fs, access, permits) = self.authorize(cx, tx, action)?;
            if authorized_by(&access, &permits) != commit.authorized_by {
                return Err(Error::new(
                    Code::MetadataWriteConflict,
                    "the author's grant was replaced during the commit",
                ));
            }
            let head = tx.fs(self.fs)?.head;
            if head != commit.parent_commit_id {
                return Err(self.stale(head));
            }
            writer.check_still_held()?;
            tx.append_commit(commit)?;
            tx.note_path_changes(self.fs, commit.height, changes)?;
            cx.bind_credential(tx, self.fs)?;
            access.audit_writes(tx, action, &self.changes, &permits, Some(self.commit))?;
            let mut data = json!({
            "summary": commit.summary,
            "parent_commit_id": commit.parent_commit_id,
            "principal_agent_id": commit.agent_id,
            "authorized_by": commit.authorized_by,
            "path_count": commit.path_count,
            "paths": describe_paths(changes),
            });
            if let Some(review) = &commit.review {
                data["proposal_id"] = json!(review.proposal.proposal_id);
            }
            tx.append_event(self.fs, EventKind::CommitAccepted, cx.caller.agent, self.commit, data)?;
            match &commit.review {
                Some(review) => proposals::conclude(cx, tx, &fs, &access, review, commit),
                None => Ok(()),
            }
        })
    }

    /// The record stays if another try has landed. In a bucket the pack stays too: this writer may have been paused, and
    /// another may share its objects by now.
    fn withdraw(&self, cx: &Context<'_>, fs: &OpenFs, writer: &FencedWriter<'_>, pack: Option<PackId>) {
        let record = match cx.control().read(|tx| tx.find_commit(self.fs, self.commit)) {
            Ok(Some(landed)) => {
                let rewritten = writer.changes_of(self.commit).and_then(|changes| writer.publish(&landed, &changes));
                if let Err(error) = rewritten {
                    tracing::warn!("the record of {} lags behind: {error}", self.commit);
                }
                None
            }
            Ok(None) => writer.fence.is_held().then(|| key::commit(self.commit)),
            Err(_) => None,
        };
        let pack = pack.filter(|_| fs.source.storage.keeps_paused_writers_out());
        for key in record.into_iter().chain(pack.map(|pack| ObjectFile::Pack(pack).key())) {
            if let Err(error) = fs.source.storage.delete_record(&key) {
                tracing::warn!("a refused commit leaves {key} behind: {error}");
            }
        }
    }

    /// `merging` is the proposal that these changes come from.
    pub(in crate::authority) fn land(self, cx: &Context<'_>, merging: Option<ProposalId>) -> Result<Landed> {
        let action = if merging.is_some() { Action::Merge } else { Action::Commit };
        let checked = self.check(cx, action, Domain::Commit)?;
        let (fs, access) = (checked.fs.clone(), checked.access.clone());
        let (commit, outside) =
            FencedWriter::run(cx, &fs, &access, |writer| self.land_as(cx, writer, checked, merging))?;
        let failure = check_not_failed(&fs, &access, &commit).err().map(|error| outside.add_to_error(error));
        let commit = cx.control().read(|tx| CommitView::new(tx, &fs, &access, commit));
        Ok(Landed { commit: commit.map_err(|error| outside.add_to_error(error))?, outside, failure })
    }

    fn land_as(
        self,
        cx: &Context<'_>,
        writer: &FencedWriter<'_>,
        Checked { fs, access, permits, changes_hash, edits }: Checked,
        merging: Option<ProposalId>,
    ) -> Result<Commit> {
        failpoint("commit.fenced");
        let head = writer.settled_head(&access);
        // A request that is sent again finds its own commit.
        match cx.control().read(|tx| Ok((tx.find_commit(self.fs, self.commit)?, fs.knows_id(tx, self.commit)?)))? {
            (Some(own), _) if own.signature == self.signature => return Ok(own),
            (_, false) => {}
            _ => return Err(Error::invalid("that commit id is taken")),
        }
        let (parent, parent_root, height) =
            head?.map_or((None, None, 1), |head| (Some(head.commit_id), head.root_tree, head.height + 1));
        self.check_base(parent)?;
        let review =
            merging.map(|id| cx.control().read(|tx| proposals::review(tx, &fs, &access, id, parent))).transpose()?;
        self.check_sources(cx, &fs, writer)?;

        let lock = HeadLock::take(&fs, cx.caller.agent)?;
        failpoint("commit.locked");
        let edited = edit::apply(&fs.store, parent_root, &edits)?;
        drop(edits);
        if edited.root == parent_root {
            return Err(if parent == self.base {
                Error::new(Code::EmptyCommit, "these changes change nothing")
            } else {
                self.stale(parent)
            });
        }
        if !self.adopt {
            self.check_drift(cx, &fs)?;
        }
        let stored = self.store_objects(cx, &fs, &edited);
        let pack = stored.as_ref().ok().copied().flatten();
        let accepted = stored.and_then(|_| {
            let changes = fs.store.diff(&Everything, parent_root, edited.root, &RepoPath::root())?;
            // Adopted files are in the backing source already, and a person put them there.
            if !self.adopt {
                repositories::check(&fs, parent_root, edited.root, &changes)?;
            }
            let commit = Commit {
                schema_version: SchemaVersion,
                commit_id: self.commit,
                fs_id: self.fs,
                parent_commit_id: parent,
                base_commit_id: self.base,
                agent_id: review.as_ref().map_or(cx.caller.principal(), |review| review.proposal.author.agent_id),
                actor_agent_id: cx.caller.agent,
                summary: self.summary.clone(),
                authorized_by: authorized_by(&access, &permits),
                staging_snapshot: self.snapshot.clone(),
                created_at_ms: time::now(),
                materialization_state: Materialization::Pending,
                materialized_at_ms: None,
                error: None,
                will_retry: false,
                height,
                root_tree: edited.root,
                path_count: changes.len(),
                adopted: self.adopt,
                installation_id: cx.caller.installation,
                signature: self.signature,
                changes_hash,
                already: self.already_made(&changes),
                review,
            };
            mirror::write_commit(cx, &fs, &commit, &changes, Durability::Lazy)?;
            objects::save(&fs, &[key::commit(self.commit)])?;
            failpoint("commit.recorded");
            self.accept(cx, writer, &commit, &changes)?;
            Ok((commit, changes))
        });
        failpoint("commit.accepted");
        drop(lock);
        // When the control store itself fails, the transaction may have gone through, and its objects must stay.
        let (mut commit, changes) = accepted.inspect_err(|error| {
            if error.code() != Code::ServiceUnavailable {
                self.withdraw(cx, &fs, writer, pack);
            }
        })?;
        drop((self, edited));
        writer.materialize(&mut commit, &changes, false)?;
        Ok(commit)
    }
}

impl Handler for Submit {
    fn run(self, cx: &Context<'_>) -> Result<Landed> {
        self.land(cx, None)
    }
}
