//! Changing who may do what.
//!
//! A change is planned, signed by its author, and then planned again in the transaction that stores it. A dry run is
//! the first step alone, so it refuses exactly what the write refuses.

pub(super) mod admin_right;
pub(crate) mod listing;
mod plan;
pub(crate) mod rooms;
pub(crate) mod teams;

use serde_json::json;

use super::{Caller, Context, Handler, mirror};
use crate::api::{ApplyChange, GrantView, Plan, PlanChange};
use crate::base::hash::Hash;
use crate::base::ids::{FsId, GrantId};
use crate::base::time::{self, Millis};
use crate::control::{Mode, Tx};
use crate::policy::capability::{Role, VOCABULARY};
use crate::policy::record::{Body, Generation, Grant, Record, SignedRecord, Subject};
use crate::policy::scope::Scope;
use crate::policy::signing::Signature;
use crate::records::EventKind;
use crate::{Code, Error, Result};

/// A record's time may be this far from the authority's clock.
const CLOCK_TOLERANCE: Millis = 5 * 60 * 1000;

impl Handler for PlanChange {
    fn run(self, cx: &Context<'_>) -> Result<Plan> {
        cx.control().read(|tx| plan::plan(cx, tx, &self))
    }
}

impl Handler for ApplyChange {
    fn run(self, cx: &Context<'_>) -> Result<()> {
        let fs = cx.control().run(Mode::Announce(self.change.fs), |tx| {
            let records = plan::plan(cx, tx, &self.change)?.records;
            if records.len() != self.signatures.len() {
                return Err(outdated());
            }
            for (record, signature) in records.into_iter().zip(&self.signatures) {
                append(tx, cx.caller, record, *signature)?;
            }
            cx.open(tx, self.change.fs)
        })?;
        mirror::catch_up(cx, &fs);
        Ok(())
    }
}

fn outdated() -> Error {
    Error::new(Code::MetadataWriteConflict, "the grants changed after these records were signed")
}

/// The id is derived, so that planning twice gives the same record.
fn grant_id(fs: FsId, generation: Generation, issued_at_ms: Millis) -> GrantId {
    GrantId(Hash::of(format!("{fs} {generation} {issued_at_ms}")).truncated())
}

/// Makes a record by `caller` on its own authority.
fn record(
    fs_id: FsId,
    caller: &Caller,
    at: (Generation, Millis),
    name: String,
    subject: Subject,
    body: Body,
) -> Record {
    let ((generation, issued_at_ms), principal, installation_id) = (at, caller.agent, caller.installation);
    let (vocabulary, actor) = (VOCABULARY, caller.agent);
    Record {
        name,
        vocabulary,
        fs_id,
        generation,
        issued_at_ms,
        subject,
        principal,
        actor,
        installation_id,
        via: None,
        delegation: None,
        body,
    }
}

/// Makes the first record of every FS.
pub fn owner_grant(fs: FsId, owner: &Caller, issued_at_ms: Millis) -> Record {
    let grant = Grant {
        grant_id: grant_id(fs, 1, issued_at_ms),
        role: Role::Owner,
        capabilities: Role::Owner.capabilities(),
        scope: vec![Scope::everything()],
        expires_at_ms: None,
        team: None,
        line: 1,
    };
    record(fs, owner, (1, issued_at_ms), "owner".to_owned(), Subject::Seat(owner.agent), Body::Grant(grant))
}

/// Stores a record and its event.
pub(super) fn append(tx: &Tx<'_>, caller: &Caller, record: Record, signature: Signature) -> Result<()> {
    if (record.issued_at_ms - time::now()).abs() > CLOCK_TOLERANCE {
        return Err(
            Error::invalid("this machine's clock is more than five minutes from the authority's").next("set the clock")
        );
    }
    let (fs, signed) = (record.fs_id, SignedRecord { record, signature });
    if !tx
        .installation(caller.installation)?
        .is_some_and(|signer| signed.is_valid(fs, signer.agent_id, &signer.public_key))
    {
        return Err(outdated());
    }
    tx.append_record(&signed)?;

    let record = &signed.record;
    let mut data = json!({
        "generation": record.generation,
        "name": record.name,
        "grantee": tx.subject_name(fs, record.subject)?,
        "grantee_id": record.subject.to_string(),
        "principal_agent_id": record.principal,
    });
    let (kind, subject) = match &record.body {
        Body::Grant(grant) => {
            data["role"] = json!(grant.role);
            data["capabilities"] = json!(grant.capabilities);
            data["scope"] = json!(grant.scope);
            (EventKind::GrantCreated, grant.grant_id.to_string())
        }
        Body::Revocation { grant, grant_generation } => {
            data["name"] = json!(grant);
            let ended = tx.record_at(fs, *grant_generation)?.map(|row| GrantView::of_row(tx, fs, &row));
            (
                EventKind::GrantRevoked,
                ended.transpose()?.flatten().map_or_else(|| grant.clone(), |view| view.grant_id.to_string()),
            )
        }
        Body::Seat { team } => {
            data["team"] = json!(team.map(|team| tx.subject_name(fs, Subject::Team(team))).transpose()?);
            data["change"] = json!(if team.is_some() { "joined" } else { "left" });
            (EventKind::SeatChanged, record.subject.to_string())
        }
        Body::Delegation(_) => (EventKind::DelegationCreated, record.subject.to_string()),
        Body::Rules(rules) => {
            data = json!({ "generation": record.generation, "principal_agent_id": record.principal, "rules": rules });
            (EventKind::RulesChanged, fs.to_string())
        }
    };
    tx.append_event(fs, kind, caller.agent, subject, data)
}
