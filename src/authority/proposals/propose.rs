//! Storing a proposal: a snapshot of its base with its changes, and the record that asks for their review.

use serde_json::json;

use super::judge::close_own;
use super::view;
use crate::api::{ProposalView, Propose};
use crate::authority::commit::{FencedWriter, describe_paths};
use crate::authority::{Context, Handler, OpenFs, mirror};
use crate::base::ids::{AgentId, ProposalId};
use crate::base::time;
use crate::control::{Mode, Tx};
use crate::policy::action::Action;
use crate::policy::signing::Domain;
use crate::records::{EventKind, Proposal, ProposalState, SchemaVersion};
use crate::{Code, Error, Result};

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
        let (checked, id) = (submit.check(cx, Action::Propose, Domain::Proposal)?, ProposalId(submit.commit.0));
        let (fs, access) = (&checked.fs, &checked.access);
        let writer = FencedWriter::acquire(cx, fs)?;
        let (known, authors, replaces) = cx.control().read(|tx| {
            let known = tx.find_proposal(fs.id, id)?;
            let is_own = known.as_ref().is_some_and(|row| row.proposal.signature == submit.signature);
            if !is_own && fs.knows_id(tx, submit.commit)? {
                return Err(Error::invalid("that proposal id is taken"));
            }
            let replaces =
                replaces.map(|word| tx.proposal(fs.id, &word)).transpose()?.map(|row| row.proposal.proposal_id);
            Ok((known, authors(cx, tx, fs)?, replaces))
        })?;
        // A request that is sent again finds its own proposal.
        if let Some(own) = known {
            return cx.control().read(|tx| view::describe(tx, fs, access, &own));
        }

        let (snapshot, changes) = submit.store_snapshot(cx, &writer, &checked)?;
        if changes.is_empty() {
            return Err(Error::new(Code::EmptyCommit, "these changes change nothing"));
        }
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
            root_tree: snapshot.root_tree,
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
            tx.insert_snapshot(fs.id, id.snapshot(), &snapshot)?;
            tx.insert_proposal(&proposal)?;
            view::describe(tx, fs, &access, &tx.proposal(fs.id, &id.to_string())?)
        })?;
        mirror::catch_up(cx, fs);
        Ok(stored)
    }
}
