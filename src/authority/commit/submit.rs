//! Signed changes on their way in, and what is checked and stored alike for a commit and for a proposal.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use crate::api::{CheckChanges, Refusal, Submit, check_summary};
use crate::authority::access::Access;
use crate::authority::{Context, Handler, OpenFs, content};
use crate::base::error::Context as _;
use crate::base::failpoint::failpoint;
use crate::base::hash::Hash;
use crate::base::ids::CommitId;
use crate::base::{disk, limits};
use crate::control::Tx;
use crate::policy::action::Action;
use crate::policy::region::Target;
use crate::policy::rights::Permit;
use crate::policy::signing::Domain;
use crate::records::{Authorship, changes_hash};
use crate::staging::{self, Content, StagedChange};
use crate::store::Entry;
use crate::store::edit::Edit;
use crate::store::object::{ObjectFile, ObjectRef, Placement};
use crate::{Code, Error, Result};

/// Changes that are allowed, and signed by the caller.
pub(in crate::authority) struct Checked {
    pub fs: Arc<OpenFs>,
    pub access: Arc<Access>,
    pub permits: Vec<Permit>,
    pub changes_hash: Hash,
    pub edits: Vec<Edit>,
    /// This is what its packs are to be named after.
    pub pack: CommitId,
}

impl Submit {
    pub(in crate::authority) fn check_form(&self) -> Result<()> {
        check_summary(&self.summary)?;
        if self.changes.is_empty() {
            return Err(Error::new(Code::EmptyCommit, "there is nothing to commit"));
        }
        limits::check("paths in one commit", self.changes.len(), limits::COMMIT_PATHS)?;
        limits::check("bytes in a manifest's path", self.snapshot.manifest_path.len(), limits::PATH_BYTES)?;
        if !self.changes.is_sorted_by(|a, b| a.change.path < b.change.path) {
            return Err(Error::invalid("a commit's paths must be in tree order, each once"));
        }
        for StagedChange { change, .. } in &self.changes {
            if let Some(Entry::Symlink { target }) = &change.new
                && (target.is_empty() || target.len() > limits::PATH_BYTES || target.contains(&0))
            {
                let message = format!("`{}` is a symlink that no source can hold", change.path);
                return Err(Error::new(Code::UnsupportedPath, message));
            }
            change.path.check_committable()?;
        }
        Ok(())
    }

    /// This runs before any work, and again in the transaction that accepts.
    pub(in crate::authority) fn authorize(
        &self,
        cx: &Context<'_>,
        tx: &Tx<'_>,
        action: Action,
    ) -> Result<(Arc<OpenFs>, Arc<Access>, Vec<Permit>)> {
        let (fs, access) = cx.admit(tx, self.fs, action)?;
        for staged in &self.changes {
            fs.source.checkout.check_path(&staged.change.path)?;
        }
        let permits = access.check_submitted(action, &self.changes).into_iter().collect::<Result<_>>()?;
        Ok((fs, access, permits))
    }

    pub(in crate::authority) fn check(&self, cx: &Context<'_>, action: Action) -> Result<Checked> {
        self.check_form()?;
        let changes_hash = changes_hash(self.changes.iter().map(AsRef::as_ref));
        let authorship = Authorship {
            fs_id: self.fs,
            commit_id: self.commit,
            base_commit_id: self.base,
            summary: &self.summary,
            changes_hash,
        };
        cx.control().read(|tx| {
            let (fs, access, permits) = self.authorize(cx, tx, action)?;
            let domain = if action == Action::Propose { Domain::Proposal } else { Domain::Commit };
            cx.has_signed(tx, domain, &authorship, &self.signature)?;
            // A merge's changes are the authority's own work, and the only ones that take content from a proposal.
            for staged in &self.changes {
                if action != Action::Merge
                    && let Some(Content::Copy(origin)) = &staged.content
                {
                    fs.check_accepted(tx, origin.commit)?;
                }
            }
            if let Some(base) = self.base {
                fs.check_accepted(tx, base)?;
            }
            // A paused first try at this commit must not overwrite the packs of a second that has landed.
            let pack = if fs.source.storage.keeps_paused_writers_out() { self.commit } else { CommitId::random() };
            let edits = self.edits(tx, &fs, &access, pack)?;
            Ok(Checked { fs, access, permits, changes_hash, edits, pack })
        })
    }

    fn edits(&self, tx: &Tx<'_>, fs: &OpenFs, access: &Access, pack: CommitId) -> Result<Vec<Edit>> {
        let edit = |StagedChange { change, content }: &StagedChange| {
            let content = match (&change.new, content) {
                (Some(Entry::File { hash, size, .. }), Some(content)) => {
                    let place = match content {
                        Content::Packed { offset } => Placement::Data { commit: pack, offset: *offset },
                        Content::Alone => Placement::Alone,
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

    /// Stores the staged objects and the new trees. Gives their keys, which are still to be synced.
    pub(in crate::authority) fn store_objects(
        &self,
        cx: &Context<'_>,
        fs: &OpenFs,
        pack: CommitId,
        trees: &[u8],
    ) -> Result<Vec<String>> {
        let dir = staging::dir_of(cx.home, self.fs, self.commit);
        let trees_file = ObjectFile::Trees(pack);
        let path = dir.join(staging::staged_path(trees_file));
        std::io::Write::write_all(&mut disk::open_private(&path)?, trees).at(&path)?;
        let files: HashSet<ObjectFile> =
            self.changes.iter().filter_map(|staged| staged.file(pack)).chain([trees_file]).collect();
        let files: Vec<(ObjectFile, PathBuf)> =
            files.into_iter().map(|file| (file, dir.join(staging::staged_path(file)))).collect();
        fs.source.storage.put_objects(&files)?;
        failpoint("commit.objects_stored");
        Ok(files.iter().map(|(file, _)| file.key()).collect())
    }
}

impl Handler for CheckChanges {
    fn run(self, cx: &Context<'_>) -> Result<Self::Reply> {
        limits::check("changes to check at once", self.changes.len(), limits::CHECKED_CHANGES)?;
        let (access, fs) = cx
            .control()
            .read(|tx| cx.open(tx, self.fs).and_then(|fs| Ok((Access::current(tx, &fs, cx.caller)?, fs))))?;
        let verdicts =
            access.check_submitted(if self.as_proposal { Action::Propose } else { Action::Commit }, &self.changes);
        let refusals = self.changes.into_iter().zip(verdicts).filter_map(|(change, verdict)| {
            let refusal = change
                .path
                .check_committable()
                .and(verdict)
                .and_then(|_| fs.source.checkout.check_path(&change.path))
                .err()?;
            Some(Refusal { path: change.path, error: refusal })
        });
        Ok(refusals.collect())
    }
}
