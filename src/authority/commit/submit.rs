//! Signed changes on their way in, and what is checked and stored alike for a commit and for a proposal.

use std::collections::HashSet;
use std::sync::Arc;

use super::FencedWriter;
use crate::api::{CheckChanges, Refusal, Submit, check_summary};
use crate::authority::access::Access;
use crate::authority::objects::upgrade;
use crate::authority::purge::Purged;
use crate::authority::{Context, Handler, OpenFs, content};
use crate::base::hash::Hash;
use crate::base::limits;
use crate::control::Tx;
use crate::policy::action::Action;
use crate::policy::region::Target;
use crate::policy::rights::Permit;
use crate::policy::signing::Domain;
use crate::records::{Authorship, changes_hash};
use crate::staging::{Content, StagedChange};
use crate::store::Entry;
use crate::store::edit::Edit;
use crate::store::object::ObjectRef;
use crate::{Code, Error, Result};

/// Changes that are allowed, and signed by the caller.
pub(in crate::authority) struct Checked {
    pub fs: Arc<OpenFs>,
    pub access: Arc<Access>,
    pub permits: Vec<Permit>,
    pub changes_hash: Hash,
    pub edits: Vec<Edit>,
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

    pub(in crate::authority) fn check(&self, cx: &Context<'_>, action: Action, domain: Domain) -> Result<Checked> {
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
            cx.has_signed(tx, domain, &authorship, &self.signature)?;
            fs.root(tx, self.base)?;
            let edits = self.changes.iter().map(|staged| edit(tx, &fs, &access, staged)).collect::<Result<_>>()?;
            Ok(Checked { fs, access, permits, changes_hash, edits })
        })
    }

    /// Makes sure that the store has what these changes build on. While the fence is held, none of it can be freed.
    pub(in crate::authority) fn check_sources(
        &self,
        cx: &Context<'_>,
        fs: &OpenFs,
        writer: &FencedWriter<'_>,
    ) -> Result<()> {
        upgrade::run_if_needed(cx, fs, writer)?;
        cx.control().read(|tx| {
            let (purged, mut sources) = (fs.purged(tx)?, HashSet::<_>::from_iter(self.base));
            for StagedChange { change, content } in &self.changes {
                if purged.holds_entry(&change.new) {
                    return Err(Purged::refusal(&change.path));
                }
                if let Some(Content::Copy(origin)) = content {
                    sources.insert(origin.commit);
                }
            }
            sources.into_iter().try_for_each(|id| fs.check_exists(tx, id))
        })
    }
}

fn edit(tx: &Tx<'_>, fs: &OpenFs, access: &Access, StagedChange { change, content }: &StagedChange) -> Result<Edit> {
    match (&change.new, content) {
        (Some(Entry::File { .. }), None) => return Err(Error::invalid(format!("`{}` has no content", change.path))),
        // Naming a hash proves nothing: the author must be able to read that content where it is.
        (Some(Entry::File { hash, size, .. }), Some(Content::Copy(origin)))
            if content::locate(tx, fs, access, origin)?.0 != ObjectRef::new(*hash, *size) =>
        {
            return Err(Error::invalid(format!("`{}` does not hold what `{}` needs", origin.path, change.path)));
        }
        _ => {}
    }
    let only_if_empty =
        change.is_dir_only() && change.new.is_none() && !access.readable.allows(Target::Beneath(&change.path));
    Ok(Edit { change: change.clone(), only_if_empty })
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
