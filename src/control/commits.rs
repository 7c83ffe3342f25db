//! Accepted commits and their tags. Nothing else is ever in here.

use super::sql::values;
use super::{Json, Row, Tx};
use crate::base::ids::{AgentId, CommitId, FsId, LockToken};
use crate::base::time::Millis;
use crate::records::{Commit, Materialization};
use crate::{Code, Error, Result};

pub(crate) fn unknown_commit(word: impl std::fmt::Display) -> Error {
    Error::new(Code::UnknownCommit, format!("no commit or tag is called `{word}`"))
}

impl Tx<'_> {
    pub(crate) fn find_commit(&self, fs: FsId, id: CommitId) -> Result<Option<Commit>> {
        self.one("SELECT body FROM commits WHERE commit_id = ?1 AND fs_id = ?2", values![id, fs], Row::body)
    }

    pub fn commit(&self, fs: FsId, id: CommitId) -> Result<Commit> {
        self.find_commit(fs, id)?.ok_or_else(|| unknown_commit(id))
    }

    pub fn head(&self, fs: FsId) -> Result<Option<Commit>> {
        self.fs(fs)?.head.map(|id| self.commit(fs, id)).transpose()
    }

    /// Lists commits newest first, from `height` down.
    pub(crate) fn commits_from(&self, fs: FsId, height: u64, by: Option<AgentId>, limit: u64) -> Result<Vec<Commit>> {
        let select = |filter| {
            format!("SELECT body FROM commits WHERE fs_id = ?1 AND height <= ?2 {filter} ORDER BY height DESC LIMIT ?3")
        };
        match by {
            None => self.all(&select(""), values![fs, height, limit], Row::body),
            Some(agent) => self.all(&select("AND agent_id = ?4"), values![fs, height, limit, agent], Row::body),
        }
    }

    /// Gives at most two, which is enough to tell that a prefix is ambiguous.
    pub(crate) fn commits_with_prefix(&self, fs: FsId, prefix: &str) -> Result<Vec<Commit>> {
        // The cast keeps the planner on the id's index, and off the one that would scan the FS's whole history.
        self.all(
            "SELECT body FROM commits WHERE commit_id >= ?1 AND commit_id < ?2 AND CAST(fs_id AS TEXT) = ?3 LIMIT 2",
            values![prefix, format!("{prefix}g"), fs],
            Row::body,
        )
    }

    /// Appends a commit and moves the head to it. Two at one height cannot both exist.
    pub(crate) fn append_commit(&self, commit: &Commit) -> Result<()> {
        let state = commit.materialization_state.to_string();
        self.change(
            "INSERT INTO commits VALUES (?1, ?2, ?3, ?4, ?5, ?6, NULL)",
            values![commit.commit_id, commit.fs_id, commit.height, commit.agent_id, state, Json(commit)],
        )?;
        self.change(
            "UPDATE filesystems SET head_commit_id = ?1 WHERE fs_id = ?2",
            values![commit.commit_id, commit.fs_id],
        )
    }

    /// Stores a commit's new state, and says whether it did. `materialized` is final.
    pub(crate) fn settle_commit(&self, commit: &Commit) -> Result<bool> {
        let (state, done) = (commit.materialization_state.to_string(), Materialization::Materialized.to_string());
        let changed = self.0.execute(
            "UPDATE commits SET state = ?1, body = ?2, record_stamp = NULL WHERE commit_id = ?3 AND state <> ?4",
            values![state, Json(commit), commit.commit_id, done],
        );
        Ok(changed? == 1)
    }

    pub(crate) fn record_stamp(&self, commit: CommitId) -> Result<Option<String>> {
        let select = "SELECT record_stamp FROM commits WHERE commit_id = ?1 AND record_stamp IS NOT NULL";
        self.one(select, values![commit], |row| Ok(row.string(0)))
    }

    pub(crate) fn set_record_stamp(&self, commit: CommitId, stamp: Option<String>) -> Result<()> {
        self.change("UPDATE commits SET record_stamp = ?1 WHERE commit_id = ?2", values![stamp, commit])
    }

    pub(crate) fn open_attempt(&self, token: LockToken, fs: FsId, commit: CommitId) -> Result<()> {
        self.change("INSERT INTO attempts VALUES (?1, ?2, ?3, NULL)", values![token, fs, commit])
    }

    pub(crate) fn close_attempt(&self, token: LockToken) -> Result<()> {
        self.change("DELETE FROM attempts WHERE token = ?1", values![token])
    }

    /// Gives the commits that some writer may still be writing out.
    pub(crate) fn open_attempts(&self, fs: FsId) -> Result<Vec<CommitId>> {
        self.all("SELECT DISTINCT commit_id FROM attempts WHERE fs_id = ?1", values![fs], |row| row.id(0))
    }

    /// Notes that a commit's attempts have been made good, and closes those that were first made good before `cutoff`.
    pub(crate) fn attempts_recovered(&self, commit: CommitId, now: Millis, cutoff: Millis) -> Result<()> {
        self.change("DELETE FROM attempts WHERE commit_id = ?1 AND recovered_at_ms < ?2", values![commit, cutoff])?;
        self.change(
            "UPDATE attempts SET recovered_at_ms = ?2 WHERE commit_id = ?1 AND recovered_at_ms IS NULL",
            values![commit, now],
        )
    }

    pub fn tags(&self, fs: FsId) -> Result<Vec<(String, CommitId)>> {
        self.all("SELECT name, commit_id FROM tags WHERE fs_id = ?1 ORDER BY name", values![fs], |row| {
            Ok((row.string(0), row.id(1)?))
        })
    }

    pub(crate) fn tags_of(&self, commit: CommitId) -> Result<Vec<String>> {
        self.all("SELECT name FROM tags WHERE commit_id = ?1 ORDER BY name", values![commit], |row| Ok(row.string(0)))
    }

    pub(crate) fn set_tag(&self, fs: FsId, name: &str, commit: CommitId) -> Result<()> {
        self.change(
            "INSERT INTO tags VALUES (?1, ?2, ?3) ON CONFLICT (fs_id, name) DO UPDATE SET commit_id = ?3",
            values![fs, name, commit],
        )
    }
}
