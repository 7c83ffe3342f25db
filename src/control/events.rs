//! The event log. An event gets its `seq` in the transaction that makes the change it reports.

use super::sql::values;
use super::{Json, Row, Tx};
use crate::Result;
use crate::base::ids::{AgentId, EventId, FsId};
use crate::base::time;
use crate::records::{Event, EventKind, SchemaVersion};

impl Tx<'_> {
    pub(crate) fn append_event(
        &self,
        fs: FsId,
        kind: EventKind,
        actor: AgentId,
        subject: impl ToString,
        mut data: serde_json::Value,
    ) -> Result<()> {
        self.change("UPDATE filesystems SET last_seq = last_seq + 1 WHERE fs_id = ?1", values![fs])?;
        data["actor_name"] = self.agent_name(actor)?.into();
        if let Some(principal) =
            data["principal_agent_id"].as_str().and_then(|id| id.parse().ok()).filter(|id| *id != actor)
        {
            data["principal_name"] = self.agent_name(principal)?.into();
        }
        let now = time::now();
        let event = Event {
            schema_version: SchemaVersion,
            event_id: EventId::new(now),
            seq: self.fs(fs)?.last_seq,
            fs_id: fs,
            kind,
            actor_agent_id: actor,
            subject_id: subject.to_string(),
            path: None,
            created_at_ms: now,
            data,
        };
        self.change(
            "INSERT INTO events VALUES (?1, ?2, ?3, ?4)",
            values![fs, event.seq, event.event_id.to_string(), Json(&event)],
        )
    }

    pub(crate) fn events_after(&self, fs: FsId, seq: u64, limit: u64) -> Result<Vec<Event>> {
        self.all(
            "SELECT body FROM events WHERE fs_id = ?1 AND seq > ?2 ORDER BY seq LIMIT ?3",
            values![fs, seq, limit],
            Row::body,
        )
    }

    pub(crate) fn seq_of(&self, fs: FsId, event: &EventId) -> Result<Option<u64>> {
        self.one("SELECT seq FROM events WHERE event_id = ?1 AND fs_id = ?2", values![event.to_string(), fs], |row| {
            Ok(row.number(0))
        })
    }

    pub(crate) fn set_mirrored(&self, fs: FsId, seq: u64) -> Result<()> {
        self.change("UPDATE filesystems SET mirrored_seq = ?1 WHERE fs_id = ?2 AND mirrored_seq < ?1", values![seq, fs])
    }
}
