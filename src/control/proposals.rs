//! Proposals, and the verdicts on them. Verdicts come back unverified.

use serde::{Deserialize, Serialize};

use super::snapshots::Holder;
use super::sql::values;
use super::{Json, Row, Tx, Value};
use crate::base::ids::{FsId, InstallationId, ProposalId};
use crate::base::time::Millis;
use crate::policy::review::{Finding, SignedVerdict};
use crate::records::{Proposal, ProposalState};
use crate::{Code, Error, Result};

/// A proposal holds its own snapshot under this name, while it is open and once it is merged.
const FILES: &str = "files";

#[derive(Clone, Debug)]
pub struct ProposalRow {
    pub proposal: Proposal,
    pub state: ProposalState,
    pub seq: u64,
    pub is_freed: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredVerdict {
    pub signed: SignedVerdict,
    pub at_ms: Millis,
    /// The end of a check's output.
    pub output: String,
}

pub(crate) fn unknown_proposal(word: impl std::fmt::Display) -> Error {
    Error::new(Code::UnknownProposal, format!("there is no proposal `{word}`"))
}

fn read(row: &Row) -> Result<ProposalRow> {
    Ok(ProposalRow { proposal: row.body()?, state: row.json(1)?, seq: row.number(2), is_freed: row.number(3) == 0 })
}

impl Tx<'_> {
    fn proposals(&self, filter: &str, values: &[Value]) -> Result<Vec<ProposalRow>> {
        let snapshots = "SELECT count(*) FROM snapshots WHERE snapshot_id = 'cmt_' || substr(proposal_id, 5)";
        self.all(&format!("SELECT body, state, seq, ({snapshots}) FROM proposals WHERE {filter}"), values, read)
    }

    pub(crate) fn find_proposal(&self, fs: FsId, id: ProposalId) -> Result<Option<ProposalRow>> {
        Ok(self.proposals("proposal_id = ?1", values![id])?.pop().filter(|row| row.proposal.fs_id == fs))
    }

    /// Finds a proposal by its id or a unique prefix of that, with or without the `prp_`.
    pub fn proposal(&self, fs: FsId, word: &str) -> Result<ProposalRow> {
        let word = word.trim().to_ascii_lowercase();
        let digits = word.strip_prefix("prp_").unwrap_or(&word);
        if digits.is_empty() || !digits.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            return Err(unknown_proposal(word));
        }
        let filter = "proposal_id >= ?1 AND proposal_id < ?2 AND CAST(fs_id AS TEXT) = ?3 LIMIT 2";
        let mut found = self.proposals(filter, values![format!("prp_{digits}"), format!("prp_{digits}g"), fs])?;
        if found.len() > 1 {
            return Err(Error::invalid(format!("several proposals start with `{word}`")).next("give more of the id"));
        }
        found.pop().ok_or_else(|| unknown_proposal(word))
    }

    /// Lists proposals, newest first.
    pub(crate) fn proposals_before(&self, fs: FsId, seq: u64, only_open: bool, limit: u64) -> Result<Vec<ProposalRow>> {
        let open = if only_open { "AND is_open = 1" } else { "" };
        self.proposals(&format!("fs_id = ?1 AND seq < ?2 {open} ORDER BY seq DESC LIMIT ?3"), values![fs, seq, limit])
    }

    /// Lists one installation's proposals that were merged above one height and up to another.
    pub(crate) fn proposals_merged(
        &self,
        fs: FsId,
        by: InstallationId,
        (above, up_to): (u64, u64),
    ) -> Result<Vec<ProposalRow>> {
        let mut merged = self.proposals(
            "installation_id = ?1 AND height > ?2 AND height <= ?3 ORDER BY height",
            values![by, above, up_to],
        )?;
        merged.retain(|row| row.proposal.fs_id == fs);
        Ok(merged)
    }

    /// The event that announces it must be the FS's last, and its snapshot must be there.
    pub(crate) fn insert_proposal(&self, it: &Proposal) -> Result<()> {
        let (seq, by, holder) =
            (self.fs(it.fs_id)?.last_seq, it.author.installation_id, Holder::Proposal(it.proposal_id));
        self.hold_snapshot(it.fs_id, holder, FILES, it.proposal_id.snapshot())?;
        // Its changes are its difference from its base, so a base that is a snapshot lasts as long as its own.
        if let Some(base) = it.base_commit_id
            && self.find_snapshot(it.fs_id, base)?.is_some()
        {
            self.hold_snapshot(it.fs_id, holder, "base", base)?;
        }
        self.change(
            "INSERT INTO proposals VALUES (?1, ?2, ?3, ?4, 1, NULL, ?5, ?6)",
            values![it.proposal_id, it.fs_id, seq, by, Json(ProposalState::Open), Json(it)],
        )
    }

    /// `height` is that of the commit that merged it.
    pub(crate) fn close_proposal(
        &self,
        fs: FsId,
        id: ProposalId,
        state: ProposalState,
        height: Option<u64>,
    ) -> Result<()> {
        if height.is_none() {
            self.release_snapshot(fs, Holder::Proposal(id), FILES)?;
        }
        self.change(
            "UPDATE proposals SET is_open = 0, state = ?2, height = ?3 WHERE proposal_id = ?1",
            values![id, Json(state), height],
        )
    }

    /// Lists a proposal's verdicts, oldest first.
    pub fn verdicts(&self, proposal: ProposalId) -> Result<Vec<StoredVerdict>> {
        self.all("SELECT body FROM verdicts WHERE proposal_id = ?1 ORDER BY at_ms, topic", values![proposal], Row::body)
    }

    pub(crate) fn put_verdict(&self, stored: &StoredVerdict) -> Result<()> {
        let verdict = &stored.signed.verdict;
        let topic = match &verdict.finding {
            Finding::Checked { name, .. } => format!("check {name}"),
            _ => verdict.by.agent_id.to_string(),
        };
        self.change(
            "INSERT INTO verdicts VALUES (?1, ?2, ?3, ?4) ON CONFLICT (proposal_id, topic) DO UPDATE SET at_ms = ?3, body = ?4",
            values![verdict.proposal_id, topic, stored.at_ms, Json(stored)],
        )
    }
}
