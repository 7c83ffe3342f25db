//! Storing a proposal: its files, and the tree that its base would have with them.

use serde_json::json;

use super::judge::close_own;
use super::view;
use crate::api::{ProposalView, Propose};
use crate::authority::commit::{FencedWriter, describe_paths, repositories};
use crate::authority::{Context, Handler, OpenFs, mirror};
use crate::base::ids::{AgentId, ProposalId};
use crate::base::time;
use crate::control::{Mode, Tx};
use crate::policy::action::Action;
use crate::records::{EventKind, Proposal, ProposalState, SchemaVersion};
use crate::store::diff::Everything;
use crate::store::edit;
use crate::{Code, Error, RepoPath, Result};

/// Whoever could have made the caller write what it did. The owner may review the runs that it starts.
fn authors(cx: &Context<'_>, tx: &Tx<'_>, fs: &OpenFs) -> Result<Vec<AgentId>> {
    let starter = tx.installation(cx.caller.installation)?.and_then(|it| it.run).map(|run_rights| run_rights.starter);
    let mut authors: Vec<AgentId> = [cx.caller.agent, cx.caller.principal()].into_iter().chain(starter).collect();
    authors.retain(|agent| starter.is_none() || *agent != fs.definition.record.owner_agent_id);
    authors.dedup();
    Ok(authors)
}

impl Handler for Propose {
    fn run(self, cx: &Context<'_>) -> Result<ProposalView> {
        let Self { submit, replaces } = self;
        let (checked, id) = (submit.check(cx, Action::Propose)?, ProposalId(submit.commit.0));
        let (fs, access) = (&checked.fs, &checked.access);
        let writer = FencedWriter::acquire(cx, fs)?;
        let (known, base, authors, replaces) = cx.control().read(|tx| {
            let known = tx.find_proposal(fs.id, id)?;
            let is_others = known.as_ref().is_some_and(|row| row.proposal.signature != submit.signature);
            if is_others || tx.find_commit(fs.id, submit.commit)?.is_some() {
                return Err(Error::invalid("that proposal id is taken"));
            }
            let replaces =
                replaces.map(|word| tx.proposal(fs.id, &word)).transpose()?.map(|row| row.proposal.proposal_id);
            Ok((known, fs.root(tx, submit.base)?, authors(cx, tx, fs)?, replaces))
        })?;
        // A request that is sent again finds its own proposal.
        if let Some(own) = known {
            return cx.control().read(|tx| view::describe(tx, fs, access, &own));
        }

        let edited = edit::apply(&fs.store, base, &checked.edits, checked.pack, 0)?;
        if edited.root == base {
            return Err(Error::new(Code::EmptyCommit, "these changes change nothing"));
        }
        fs.source.storage.sync_records(&submit.store_objects(cx, fs, checked.pack, &edited.pack)?)?;
        let changes = fs.store.diff(&Everything, base, edited.root, &RepoPath::root())?;
        repositories::check(fs, base, edited.root, &changes)?;
        let proposal = Proposal {
            schema_version: SchemaVersion,
            proposal_id: id,
            fs_id: fs.id,
            author: cx.caller.party(),
            authors,
            base_commit_id: submit.base,
            summary: submit.summary.clone(),
            created_at_ms: time::now(),
            replaces,
            root_tree: edited.root,
            pack: checked.pack,
            path_count: changes.len(),
            signature: submit.signature,
            changes_hash: checked.changes_hash,
        };
        let stored = cx.control().run(Mode::Announce(fs.id), |tx| {
            let (_, access, permits) = submit.authorize(cx, tx, Action::Propose)?;
            writer.check_still_held()?;
            if let Some(old) = replaces {
                close_own(cx, tx, fs, &old.to_string(), ProposalState::Replaced { replaced_by: id })?;
            }
            access.audit_writes(tx, Action::Propose, &submit.changes, &permits, Some(id.snapshot()))?;
            let data = json!({
                "summary": proposal.summary,
                "principal_agent_id": proposal.author.agent_id,
                "base_commit_id": proposal.base_commit_id,
                "replaces": replaces,
                "path_count": proposal.path_count,
                "paths": describe_paths(&changes),
            });
            tx.append_event(fs.id, EventKind::ProposalCreated, cx.caller.agent, id, data)?;
            tx.insert_proposal(&proposal)?;
            view::describe(tx, fs, &access, &tx.proposal(fs.id, &id.to_string())?)
        })?;
        mirror::catch_up(cx, fs);
        Ok(stored)
    }
}
