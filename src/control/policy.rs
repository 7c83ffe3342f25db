//! Signed policy records, teams, stops and room rosters. Records come back unverified.

use super::filesystems::no_such_id;
use super::sql::values;
use super::{Json, Row, Tx, Value};
use crate::base::ids::{AgentId, FsId, TeamId};
use crate::policy::record::{Body, Generation, SignedRecord, Subject};
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub struct StoredRecord {
    pub generation: Generation,
    pub name: String,
    pub subject: Subject,
    pub confers: bool,
    pub ended_by: Option<Generation>,
    pub body: String,
}

fn read(row: &Row) -> Result<StoredRecord> {
    Ok(StoredRecord {
        generation: row.number(0),
        name: row.string(1),
        subject: row.id(2).map(Subject::Seat).or_else(|_| row.id(2).map(Subject::Team))?,
        confers: row.number(3) == 1,
        ended_by: Some(row.number(4)).filter(|generation| *generation > 0),
        body: row.string(5),
    })
}

const UNREVOKED: &str = "ends IS NULL AND ended_by IS NULL";

impl Tx<'_> {
    fn records(&self, filter: &str, values: &[Value]) -> Result<Vec<StoredRecord>> {
        let select = "SELECT generation, name, subject, confers, ended_by, body FROM policy_records";
        self.all(&format!("{select} WHERE fs_id = ?1 AND {filter}"), values, read)
    }

    /// Gives what has not been revoked, and the last few records whatever they are, which explain a refusal.
    pub(crate) fn records_about(&self, fs: FsId, subject: Subject) -> Result<Vec<StoredRecord>> {
        let values = values![fs, subject.to_string()];
        let mut records = self.records(&format!("subject = ?2 AND {UNREVOKED}"), values)?;
        records.extend(self.records("subject = ?2 ORDER BY generation DESC LIMIT 3", values)?);
        Ok(records)
    }

    pub(crate) fn record_at(&self, fs: FsId, generation: Generation) -> Result<Option<StoredRecord>> {
        Ok(self.records("generation = ?2", values![fs, generation])?.pop())
    }

    /// Gives the latest grant or delegation of that name, revoked or not.
    pub(crate) fn record_named(&self, fs: FsId, name: &str) -> Result<Option<StoredRecord>> {
        Ok(self.records("name = ?2 AND confers = 1 ORDER BY generation DESC LIMIT 1", values![fs, name])?.pop())
    }

    pub(crate) fn unrevoked_from(&self, fs: FsId, principal: AgentId) -> Result<Vec<StoredRecord>> {
        self.records(&format!("principal = ?2 AND confers = 1 AND {UNREVOKED}"), values![fs, principal])
    }

    pub(crate) fn unrevoked(&self, fs: FsId) -> Result<Vec<StoredRecord>> {
        self.records(&format!("{UNREVOKED} ORDER BY generation"), values![fs])
    }

    /// Gives the highest generation up to `highest` that has no record, or 0.
    pub(crate) fn missing_generation(&self, fs: FsId, highest: Generation) -> Result<Generation> {
        let number = |statement| {
            Ok::<_, Error>(self.one(statement, values![fs, highest], |row| Ok(row.number(0)))?.unwrap_or(0))
        };
        if number("SELECT count(*) FROM policy_records WHERE fs_id = ?1 AND generation BETWEEN 1 AND ?2")? == highest {
            return Ok(0);
        }
        number(
            "SELECT max(above - 1) FROM (
                 SELECT generation AS above FROM policy_records WHERE fs_id = ?1 AND generation <= ?2 UNION SELECT ?2 + 1
             ) AS present
             WHERE NOT EXISTS (SELECT 1 FROM policy_records WHERE fs_id = ?1 AND generation = above - 1)",
        )
    }

    pub(crate) fn append_record(&self, signed: &SignedRecord) -> Result<()> {
        let record = &signed.record;
        let (fs, generation) = (record.fs_id, record.generation);
        let ends =
            if let Body::Revocation { grant_generation, .. } = record.body { Some(grant_generation) } else { None };
        let (subject, confers) = (record.subject.to_string(), u64::from(record.confers()));
        self.change(
            "INSERT INTO policy_records VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, NULL, ?8)",
            values![fs, generation, record.name.as_str(), subject, record.principal, confers, ends, Json(signed)],
        )?;
        self.change(
            "UPDATE policy_records SET ended_by = ?2 WHERE fs_id = ?1 AND generation = ?3",
            values![fs, generation, ends],
        )?;
        if matches!(record.body, Body::Rules(_)) {
            self.change("UPDATE filesystems SET rules_generation = ?2 WHERE fs_id = ?1", values![fs, generation])?;
        }
        self.change("UPDATE filesystems SET generation = ?2 WHERE fs_id = ?1", values![fs, generation])?;
        self.policy_changed(fs)
    }

    pub fn policy_version(&self, fs: FsId) -> Result<u64> {
        let version =
            self.one("SELECT policy_version FROM filesystems WHERE fs_id = ?1", values![fs], |row| Ok(row.number(0)));
        version?.ok_or_else(|| no_such_id(fs))
    }

    pub(crate) fn policy_changed(&self, fs: FsId) -> Result<()> {
        self.change("UPDATE filesystems SET policy_version = policy_version + 1 WHERE fs_id = ?1", values![fs])
    }

    /// This is for what bears on every FS: a new agent may be the one that kept a room closed, and a revoked
    /// installation may be anywhere.
    pub(crate) fn identities_changed(&self) -> Result<()> {
        self.change("UPDATE filesystems SET policy_version = policy_version + 1", &[])
    }

    pub fn teams(&self, fs: FsId) -> Result<Vec<(String, TeamId)>> {
        self.all("SELECT name, team_id FROM teams WHERE fs_id = ?1 ORDER BY name", values![fs], |row| {
            Ok((row.string(0), row.id(1)?))
        })
    }

    /// Finds a team by id, or by name in any letter case, with or without its `@`.
    pub fn team(&self, fs: FsId, word: &str) -> Result<TeamId> {
        let wanted = word.trim().trim_start_matches('@');
        let found = self
            .teams(fs)?
            .into_iter()
            .find(|(name, id)| name.eq_ignore_ascii_case(wanted) || id.to_string() == wanted);
        found.map(|(_, id)| id).ok_or_else(|| {
            Error::invalid(format!("no team is called `{wanted}`")).next("`section team list FS` shows the teams")
        })
    }

    /// Gives an agent's name, or a team's with its `@`.
    pub(crate) fn subject_name(&self, fs: FsId, subject: Subject) -> Result<String> {
        match subject {
            Subject::Seat(agent) => self.agent_name(agent),
            Subject::Team(team) => {
                let name = self.teams(fs)?.into_iter().find(|(_, id)| *id == team);
                Ok(name.map_or_else(|| team.to_string(), |(name, _)| format!("@{name}")))
            }
        }
    }

    pub(crate) fn insert_team(&self, fs: FsId, name: &str, team: TeamId) -> Result<()> {
        self.change("INSERT INTO teams VALUES (?1, ?2, ?3)", values![fs, name, team])
    }

    pub(crate) fn stopped_agents(&self, fs: FsId) -> Result<Vec<AgentId>> {
        self.all("SELECT agent_id FROM stops WHERE fs_id = ?1", values![fs], |row| row.id(0))
    }

    pub fn set_stopped(&self, fs: FsId, agent: AgentId, stopped: bool) -> Result<()> {
        let statement = if stopped {
            "INSERT INTO stops VALUES (?1, ?2) ON CONFLICT DO NOTHING"
        } else {
            "DELETE FROM stops WHERE fs_id = ?1 AND agent_id = ?2"
        };
        self.change(statement, values![fs, agent])?;
        self.policy_changed(fs)
    }

    pub(crate) fn roster(&self, fs: FsId, room: &str) -> Result<Option<Vec<String>>> {
        self.one("SELECT members FROM rooms WHERE fs_id = ?1 AND name = ?2", values![fs, room], Row::body)
    }

    pub fn rooms(&self, fs: FsId) -> Result<Vec<String>> {
        self.all("SELECT name FROM rooms WHERE fs_id = ?1 ORDER BY name", values![fs], |row| Ok(row.string(0)))
    }

    /// `None` removes the room.
    pub(crate) fn set_roster(&self, fs: FsId, room: &str, members: Option<&[String]>) -> Result<()> {
        self.change("DELETE FROM rooms WHERE fs_id = ?1 AND name = ?2", values![fs, room])?;
        if let Some(members) = members {
            self.change("INSERT INTO rooms VALUES (?1, ?2, ?3)", values![fs, room, Json(members)])?;
        }
        self.policy_changed(fs)
    }
}
