//! From a staged snapshot to an accepted commit.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::head_lock::HeadLock;
use super::writer::{Writer, check_not_failed};
use crate::authority::access::Access;
use crate::authority::history::CommitView;
use crate::authority::{Call, Context, OpenFs, content, mirror};
use crate::base::error::Context as _;
use crate::base::ids::{CommitId, FsId};
use crate::base::text::some_of;
use crate::base::{disk, limits, time};
use crate::control::audit::Use;
use crate::control::{Mode, Tx};
use crate::policy::action::Action;
use crate::policy::region::Target;
use crate::policy::rights::Permit;
use crate::policy::signing::{Domain, Signature};
use crate::records::{
    AuthorizedBy, Authorship, Commit, EventKind, Materialization, SchemaVersion, StagingSnapshot, changes_hash,
};
use crate::source::{Displaced, Durability};
use crate::staging::{self, Content, StagedChange};
use crate::store::diff::{Everything, NodeChange};
use crate::store::edit::{self, Edit};
use crate::store::object::{ObjectFile, ObjectRef, Place};
use crate::store::{Change, Entry};
use crate::{Code, Error, RepoPath, Result};

/// An event names this many paths; the commit has the rest.
const PATHS_IN_EVENT: usize = 20;

#[derive(Serialize, Deserialize)]
pub struct Submit {
    pub fs: FsId,
    pub commit: CommitId,
    pub base: Option<CommitId>,
    pub summary: String,
    pub changes: Vec<StagedChange>,
    pub snapshot: StagingSnapshot,
    /// Over [`Authorship`].
    pub signature: Signature,
    /// Land on a moved head too, if no path of this commit has changed since the base.
    pub rebase: bool,
    /// The changes were read from the backing source, which therefore needs no writing.
    pub adopt: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Landed {
    pub commit: CommitView,
    pub displaced: Vec<Displaced>,
    /// Set if the commit stands but its files could not be written.
    pub failure: Option<Error>,
}

pub fn check_summary(summary: &str) -> Result<()> {
    if summary.trim().is_empty() {
        return Err(Error::invalid("the commit message is blank").next("say what changed, with `-m TEXT`"));
    }
    limits::check("bytes in a commit message", summary.len(), limits::SUMMARY_BYTES)
}

pub fn stale_base(fs: FsId, base: Option<CommitId>, head: Option<CommitId>) -> Error {
    Error::new(Code::StaleBase, "the head has moved since this working copy's base")
        .with("fs_id", fs)
        .with("base_commit_id", base)
        .with("head_commit_id", head)
}

impl Submit {
    pub(super) fn check_form(&self) -> Result<()> {
        check_summary(&self.summary)?;
        if self.changes.is_empty() {
            return Err(Error::new(Code::EmptyCommit, "there is nothing to commit"));
        }
        if !self.changes.is_sorted_by(|a, b| a.change.path < b.change.path) {
            return Err(Error::invalid("a commit's paths must be in tree order, each once"));
        }
        self.changes.iter().try_for_each(|StagedChange { change, .. }| match &change.new {
            Some(Entry::Symlink { target })
                if target.is_empty() || target.len() > limits::PATH_BYTES || target.contains(&0) =>
            {
                Err(Error::new(
                    Code::UnsupportedPath,
                    format!("`{}` is a symlink that no source can hold", change.path),
                ))
            }
            _ => change.path.check_committable(),
        })
    }

    /// Run before any work, and again in the transaction that accepts.
    pub(super) fn authorize(&self, cx: &Context<'_>, tx: &Tx<'_>) -> Result<(Arc<OpenFs>, Arc<Access>, Vec<Permit>)> {
        let (fs, access) = cx.admit(tx, self.fs, Action::Commit)?;
        self.changes.iter().try_for_each(|staged| fs.source.check_path(&staged.change.path))?;
        let permits = access.check_changes(&self.changes).into_iter().collect::<Result<_>>()?;
        Ok((fs, access, permits))
    }

    fn stale(&self, head: Option<CommitId>) -> Error {
        stale_base(self.fs, self.base, head)
    }

    fn check_base(&self, head: Option<CommitId>) -> Result<()> {
        if head == self.base || self.rebase { Ok(()) } else { Err(self.stale(head)) }
    }

    fn edits(&self, tx: &Tx<'_>, fs: &OpenFs, access: &Access, pack: CommitId) -> Result<Vec<Edit>> {
        let edit = |StagedChange { change, content }: &StagedChange| {
            let content = match (&change.new, content) {
                (Some(Entry::File { hash, size, .. }), Some(content)) => {
                    let place = match content {
                        Content::Packed { offset } => Place::Data { commit: pack, offset: *offset },
                        Content::Alone => Place::Alone,
                        // Naming a hash proves nothing: the author must be able to read that content where it is.
                        Content::Copy(origin) => match content::locate(tx, fs, access, origin)?.0 {
                            found if (found.hash, found.size) == (*hash, *size) => found.place,
                            _ => {
                                return Err(Error::invalid(format!(
                                    "`{}` does not hold what `{}` needs",
                                    origin.path, change.path
                                )));
                            }
                        },
                    };
                    Some(ObjectRef { hash: *hash, size: *size, place })
                }
                _ => None,
            };
            let only_if_empty =
                change.is_dir_only() && change.new.is_none() && !access.readable.allows(Target::Beneath(&change.path));
            Ok(Edit { change: change.clone(), content, only_if_empty })
        };
        self.changes.iter().map(edit).collect()
    }

    fn check_drift(&self, fs: &OpenFs) -> Result<()> {
        let changes: Vec<Change> = self.changes.iter().map(|staged| staged.change.clone()).collect();
        let drifted = fs.source.drifted(&changes)?;
        if drifted.is_empty() {
            return Ok(());
        }
        Err(Error::new(
            Code::RemoteDrift,
            format!("{} changed in the backing source, outside any commit", some_of(&drifted)),
        )
        .with("paths", drifted)
        .next(format!(
            "run `section fs drift {}` with `--adopt -m TEXT` or `--discard`, then commit with `--sync`; if it does not list the path, that is an ignored file there, so move it away", fs.name()
        )))
    }

    fn store_objects(&self, cx: &Context<'_>, fs: &OpenFs, pack: CommitId, trees: &[u8]) -> Result<()> {
        let dir = staging::dir_of(cx.home, self.fs, self.commit);
        let trees_file = ObjectFile::Trees(pack);
        let path = dir.join(staging::staged_path(trees_file));
        std::io::Write::write_all(&mut disk::open_private(&path)?, trees).at(&path)?;
        let files: HashSet<ObjectFile> =
            self.changes.iter().filter_map(|staged| staged.file(pack)).chain([trees_file]).collect();
        let files: Vec<(ObjectFile, PathBuf)> =
            files.into_iter().map(|file| (file, dir.join(staging::staged_path(file)))).collect();
        fs.source.put_objects(&files)
    }

    /// The moment of acceptance: the grants, the base, the head and the event, in one transaction.
    fn accept(&self, cx: &Context<'_>, commit: &Commit, changes: &[NodeChange]) -> Result<()> {
        cx.control().run(Mode::Announce(self.fs), |tx| {
            let (_, access, permits) = self.authorize(cx, tx)?;
            if authorized_by(&access, &permits) != commit.authorized_by {
                return Err(Error::new(Code::MetadataWriteConflict, "the author's grant was replaced during the commit"));
            }
            let head = tx.fs(self.fs)?.head;
            if head != commit.parent_commit_id {
                return Err(self.stale(head));
            }
            tx.append_commit(commit)?;
            cx.bind_credential(tx, self.fs)?;
            for (staged, permit) in self.changes.iter().zip(&permits) {
                let entry = access.audit(Use::Write, &staged.change.path, permit, Some(self.commit));
                entry.map_or(Ok(()), |entry| tx.append_audit(&entry))?;
            }
            let named = changes.iter().take(PATHS_IN_EVENT).map(NodeChange::change);
            let data = json!({
                "summary": commit.summary,
                "parent_commit_id": commit.parent_commit_id,
                "principal_agent_id": commit.agent_id,
                "authorized_by": commit.authorized_by,
                "path_count": commit.path_count,
                "paths": named.map(|it| json!({ "path": it.path, "op": it.op(), "kind": it.kind() })).collect::<Vec<_>>(),
            });
            tx.append_event(self.fs, EventKind::CommitAccepted, cx.caller.agent, self.commit, data)
        })
    }

    /// Large files are left, since another commit may share them. So is the record, if another try has landed.
    fn withdraw(&self, cx: &Context<'_>, fs: &OpenFs, writer: &Writer<'_>, pack: CommitId) {
        let record = match cx.control().read(|tx| tx.find_commit(self.fs, self.commit)) {
            Ok(Some(landed)) => {
                let rewritten = writer.changes_of(self.commit).and_then(|changes| writer.publish(&landed, &changes));
                rewritten
                    .map_or_else(|error| tracing::warn!("the record of {} lags behind: {error}", self.commit), drop);
                None
            }
            Ok(None) => writer.fence.is_held().then(|| mirror::commit_key(self.commit)),
            Err(_) => None,
        };
        for key in record.into_iter().chain([ObjectFile::Data(pack).key(), ObjectFile::Trees(pack).key()]) {
            if let Err(error) = fs.source.delete_record(&key) {
                tracing::warn!("a refused commit leaves {key} behind: {error}");
            }
        }
    }
}

fn authorized_by(access: &Access, permits: &[Permit]) -> AuthorizedBy {
    match permits.first().and_then(|permit| permit.grant.as_ref()?.grant()) {
        Some(grant) => {
            AuthorizedBy::Grant { grant_id: grant.grant_id, role: grant.role, capabilities: grant.capabilities.clone() }
        }
        None => AuthorizedBy::Owner { agent_id: access.principal.agent },
    }
}

impl Call for Submit {
    type Reply = Landed;

    fn run(self, cx: &Context<'_>) -> Result<Landed> {
        self.check_form()?;
        let changes_hash = changes_hash(self.changes.iter().map(AsRef::as_ref));
        let (fs, access, permits, edits, pack) = cx.control().read(|tx| {
            let (fs, access, permits) = self.authorize(cx, tx)?;
            let authorship = Authorship {
                fs_id: self.fs,
                commit_id: self.commit,
                base_commit_id: self.base,
                summary: &self.summary,
                changes_hash,
            };
            if !tx
                .installation(cx.caller.installation)?
                .is_some_and(|it| it.public_key.verifies(Domain::Commit, &authorship, &self.signature))
            {
                return Err(Error::invalid("the commit's signature does not verify"));
            }
            fs.root(tx, self.base)?;
            // A paused first try at this commit must not overwrite the packs of a second that has landed.
            let pack = if fs.source.keeps_paused_writers_out() { self.commit } else { CommitId::random() };
            let edits = self.edits(tx, &fs, &access, pack)?;
            Ok((fs, access, permits, edits, pack))
        })?;
        let landed = |commit: Commit, displaced| {
            let failure = check_not_failed(&fs, &access, &commit).err();
            Ok(Landed {
                commit: cx.control().read(|tx| CommitView::new(tx, &fs, &access, commit))?,
                displaced,
                failure,
            })
        };

        let writer = Writer::acquire(cx, &fs)?;
        let head = writer.settled_head(&access);
        // A request that is sent again finds its own commit.
        if let Some(own) = cx.control().read(|tx| tx.find_commit(self.fs, self.commit))? {
            return if own.signature == self.signature {
                landed(own, Vec::new())
            } else {
                Err(Error::invalid("that commit id is taken"))
            };
        }
        let (parent, parent_root, height) =
            head?.map_or((None, None, 1), |head| (Some(head.commit_id), head.root_tree, head.height + 1));
        self.check_base(parent)?;
        let lock = HeadLock::take(&fs, cx.caller.agent)?;
        let edited = edit::apply(&fs.store, parent_root, &edits, pack, height)?;
        drop(edits);
        if edited.root == parent_root {
            return Err(if parent == self.base {
                Error::new(Code::EmptyCommit, "these changes change nothing")
            } else {
                self.stale(parent)
            });
        }
        if !self.adopt {
            self.check_drift(&fs)?;
        }

        let accepted = self.store_objects(cx, &fs, pack, &edited.pack).and_then(|()| {
            let changes = fs.store.diff(&Everything, parent_root, edited.root, &RepoPath::root())?;
            let commit = Commit {
                schema_version: SchemaVersion,
                commit_id: self.commit,
                fs_id: self.fs,
                parent_commit_id: parent,
                base_commit_id: self.base,
                agent_id: cx.caller.principal(),
                actor_agent_id: cx.caller.agent,
                summary: self.summary.clone(),
                authorized_by: authorized_by(&access, &permits),
                staging_snapshot: self.snapshot.clone(),
                created_at_ms: time::now(),
                materialization_state: Materialization::Pending,
                materialized_at_ms: None,
                error: None,
                height,
                root_tree: edited.root,
                path_count: changes.len(),
                adopted: self.adopt,
                installation_id: cx.caller.installation,
                signature: self.signature,
                changes_hash,
            };
            mirror::write_commit(&fs, &commit, &changes, Durability::Synced)?;
            self.accept(cx, &commit, &changes).map(|()| (commit, changes))
        });
        drop(lock);
        // When the control store itself fails, the transaction may have gone through, and its objects must stay.
        let (mut commit, changes) = accepted.inspect_err(|error| {
            if error.code() != Code::ServiceUnavailable {
                self.withdraw(cx, &fs, &writer, pack);
            }
        })?;
        drop(self);
        let displaced = writer.materialize(&mut commit, &changes)?;
        drop(writer);
        landed(commit, displaced)
    }
}

/// Which of these changes a commit would be refused for, and why.
#[derive(Serialize, Deserialize)]
pub struct CheckChanges {
    pub fs: FsId,
    pub changes: Vec<Change>,
}

impl Call for CheckChanges {
    type Reply = Vec<(RepoPath, Error)>;

    fn run(self, cx: &Context<'_>) -> Result<Self::Reply> {
        let (access, fs) = cx
            .control()
            .read(|tx| cx.open(tx, self.fs).and_then(|fs| Ok((Access::current(tx, &fs, cx.caller)?, fs))))?;
        let verdicts = access.check_changes(&self.changes);
        let refusals = self.changes.into_iter().zip(verdicts).filter_map(|(change, verdict)| {
            let refusal =
                change.path.check_committable().and(verdict).and_then(|_| fs.source.check_path(&change.path)).err()?;
            Some((change.path, refusal))
        });
        Ok(refusals.collect())
    }
}
