//! Removing an FS, and moving a project.

mod move_project;
mod remove;
mod resemblance;

use super::{Context, identity};
use crate::base::ids::FsId;
use crate::control::Tx;
use crate::control::filesystems::{FsRow, no_such_id};
use crate::policy::rights::Rule;
use crate::{Code, Error, Result};

impl Context<'_> {
    /// Gives the row of an FS to its owner, in its own name and in no room. The grants are not consulted, so that an FS
    /// whose policy is damaged can still be let go of.
    pub(super) fn owned_fs(&self, tx: &Tx<'_>, fs: FsId, verb: &str) -> Result<FsRow> {
        let caller = self.caller;
        let row = tx.find_fs(fs)?.filter(|row| row.ready).ok_or_else(|| no_such_id(fs))?;
        if tx.installation(caller.installation)?.is_none_or(|it| it.revoked_at_ms.is_some()) {
            return Err(identity::not_logged_in());
        }
        let is_itself = caller.acting_as.is_none() && caller.run_starter.is_none() && caller.room.is_none();
        if is_itself && caller.agent == row.definition.record.owner_agent_id {
            return Ok(row);
        }
        Err(Error::new(Code::GrantDenied, format!("only the owner of {} can {verb} it", row.definition.record.name))
            .with("fs_id", fs)
            .with("rule", Rule::OwnerOnly)
            .next("run this as the owner, without `--act-as`, and outside any room's working copy"))
    }
}
