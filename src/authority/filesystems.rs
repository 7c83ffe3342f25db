//! Finding filesystems, their state, and being let in to one.

use std::time::Duration;

use serde_json::json;

use super::access::Access;
use super::{Context, Handler, commit, mirror};
use crate::api::{
    AttachTicket, Attached, BackingDir, FsState, FsSummary, GetFsState, ListBackingDirs, ListFs, PrepareAttach,
    ResolveFs,
};
use crate::base::ids::{CredentialId, FsId};
use crate::base::time;
use crate::control::agents::CredentialBinding;
use crate::control::filesystems::{FsRow, unknown_fs};
use crate::control::{Mode, Tx};
use crate::policy::action::Action;
use crate::policy::region::Target;
use crate::records::{EventKind, Materialization};
use crate::{Code, Error, Result};

impl FsSummary {
    pub(super) fn new(row: FsRow, access: &Access) -> Self {
        let (role, capabilities) = (access.principal.role(), access.principal.capabilities());
        Self {
            source_name: row.definition.source_name(),
            record: row.definition.record,
            head_commit_id: row.head,
            role,
            capabilities,
        }
    }
}

impl Context<'_> {
    /// Gives `None` if the caller may not read it.
    pub(super) fn summary(&self, tx: &Tx<'_>, row: FsRow) -> Result<Option<FsSummary>> {
        if row.is_being_removed {
            return Ok(None);
        }
        match self.admit(tx, row.definition.record.fs_id, Action::Read) {
            Ok((_, access)) => Ok(Some(FsSummary::new(row, &access))),
            Err(error) if error.code() == Code::GrantDenied => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Records that this installation was let in, unless a binding with time left says so already.
    pub(super) fn bind_credential(&self, tx: &Tx<'_>, fs: FsId) -> Result<CredentialBinding> {
        let (now, installation_id) = (time::now(), self.caller.installation);
        if let Some(binding) =
            tx.binding_valid_at(installation_id, fs, now + self.authority.config.credential_life / 3)?
        {
            return Ok(binding);
        }
        let binding = CredentialBinding {
            credential_binding_id: CredentialId::random(),
            fs_id: Some(fs),
            agent_id: self.caller.agent,
            installation_id,
            issued_at_ms: now,
            expires_at_ms: now + self.authority.config.credential_life,
        };
        tx.insert_binding(&binding, None)?;
        Ok(binding)
    }
}

fn ready(tx: &Tx<'_>) -> Result<impl Iterator<Item = FsRow>> {
    Ok(tx.filesystems()?.into_iter().filter(|row| row.ready))
}

impl Handler for ListFs {
    fn run(self, cx: &Context<'_>) -> Result<Vec<FsSummary>> {
        cx.control().read(|tx| ready(tx)?.filter_map(|row| cx.summary(tx, row).transpose()).collect())
    }
}

impl Handler for ResolveFs {
    fn run(self, cx: &Context<'_>) -> Result<FsId> {
        let Self(word) = self;
        cx.control().read(|tx| {
            let rows: Vec<FsRow> = ready(tx)?.collect();
            let id = |row: &FsRow| row.definition.record.fs_id;
            if let Some(row) =
                rows.iter().find(|row| id(row).to_string() == word || row.definition.source_name() == word)
            {
                return Ok(id(row));
            }
            let named: Vec<FsRow> = rows.into_iter().filter(|row| row.definition.record.name == word).collect();
            let first = named.first().map(id).ok_or_else(|| unknown_fs(&word))?;
            if named.len() == 1 {
                return Ok(first);
            }
            // Namesakes that the caller cannot read are no candidates, and must not be named to it.
            let readable = named.into_iter().filter_map(|row| cx.summary(tx, row).transpose());
            match readable.collect::<Result<Vec<_>>>()?.as_slice() {
                [] => Ok(first),
                [only] => Ok(only.record.fs_id),
                several => {
                    let names: Vec<&String> = several.iter().map(|fs| &fs.source_name).collect();
                    Err(Error::new(Code::AmbiguousFsRef, format!("{} filesystems are called `{word}`", names.len()))
                        .next(format!("name one of {}", crate::base::text::some_of(&names)))
                        .with("candidates", names))
                }
            }
        })
    }
}

impl Handler for ListBackingDirs {
    fn run(self, cx: &Context<'_>) -> Result<Vec<BackingDir>> {
        let describe = |FsRow { definition, .. }| BackingDir {
            fs: definition.record.fs_id,
            root: definition.location.root(),
            taken_over: definition.location.is_taken_over(),
        };
        // A service's directories are not on its client's machine.
        if cx.authority.is_service {
            return Ok(Vec::new());
        }
        cx.control().read(|tx| Ok(ready(tx)?.map(describe).collect()))
    }
}

impl Handler for GetFsState {
    fn run(self, cx: &Context<'_>) -> Result<FsState> {
        let (fs, _) = cx.control().read(|tx| cx.admit(tx, self.0, Action::Read))?;
        mirror::validate(cx, &fs)?;
        let head_state =
            |tx: &Tx<'_>| Ok(tx.head(self.0)?.map_or(Materialization::Materialized, |head| head.materialization_state));
        // Holding the fence shows that a pending commit has no writer.
        let unattended = match cx.control().read(head_state)? {
            Materialization::Pending => cx.fence(&fs, Duration::ZERO)?,
            _ => None,
        };
        cx.reading(self.0, |tx, _, access| {
            let (row, materialization) = (tx.fs(self.0)?, head_state(tx)?);
            let shares = tx.shares_with(cx.caller.agent, time::now())?;
            Ok(FsState {
                needs_repair: match materialization {
                    Materialization::Pending => unattended.is_some(),
                    state => state == Materialization::FailedToMaterialize,
                },
                materialization,
                last_seq: row.last_seq,
                may_commit: access.check(Action::Commit, Target::Anywhere).is_ok(),
                share_waiting: shares.iter().any(|share| share.fs_id == self.0 && share.accepted_at_ms.is_none()),
                summary: FsSummary::new(row, access),
            })
        })
    }
}

impl Handler for PrepareAttach {
    fn run(self, cx: &Context<'_>) -> Result<AttachTicket> {
        mirror::validate(cx, &cx.control().read(|tx| cx.admit(tx, self.0, Action::Read))?.0)?;
        cx.reading(self.0, |tx, fs, access| {
            let head = tx.head(fs.id)?;
            if let Some(head) = &head
                && !head.will_retry
            {
                commit::check_not_failed(fs, access, head)?;
            }
            Ok(AttachTicket {
                name: fs.name().to_owned(),
                source_profile_id: fs.definition.record.source_profile_id,
                head: head.as_ref().map(|head| head.commit_id),
                materialization: head.map_or(Materialization::Materialized, |head| head.materialization_state),
            })
        })
    }
}

impl Handler for Attached {
    fn run(self, cx: &Context<'_>) -> Result<CredentialBinding> {
        let (fs, binding) = cx.control().run(Mode::Announce(self.fs), |tx| {
            let (fs, _) = cx.admit(tx, self.fs, Action::Read)?;
            let data = json!({
                "installation_id": cx.caller.installation,
                "principal_agent_id": cx.caller.principal(),
                "base_commit_id": self.base,
            });
            tx.append_event(self.fs, EventKind::FsAttached, cx.caller.agent, self.mount_id, data)?;
            Ok((fs, cx.bind_credential(tx, self.fs)?))
        })?;
        mirror::catch_up(cx, &fs);
        Ok(binding)
    }
}
