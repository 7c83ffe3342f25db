//! A run's identity. It holds no grant of its own: it borrows its starter's rights, within bounds, for a short time.

use super::{Context, Handler};
use crate::api::{RUN_RIGHTS_LIFE, Registered, RenewRun, StartRun};
use crate::base::ids::{AgentId, FsId, InstallationId};
use crate::base::text::check_name;
use crate::base::{limits, time};
use crate::control::agents::{Agent, Installation, RunRights};
use crate::control::{Mode, Tx};
use crate::policy::action::Action;
use crate::policy::region::Target;
use crate::policy::rights::Rule;
use crate::policy::run::Bounds;
use crate::{Code, Error, Result};

impl Context<'_> {
    fn run_rights_for(&self, tx: &Tx<'_>, fs: FsId, bounds: Bounds) -> Result<RunRights> {
        limits::check("scopes of a run", bounds.scope.len(), limits::SCOPES_PER_GRANT)?;
        let (_, access) = self.admit(tx, fs, Action::Read)?;
        for action in [Action::Read].into_iter().chain(bounds.may_commit.then_some(Action::Commit)) {
            access.check(action, Target::Anywhere)?;
            if !access.region(action.needs()).intersect(bounds.region(action.needs())).allows(Target::Anywhere) {
                return Err(access.denied(action.needs(), None, Rule::OutsideScope));
            }
        }
        Ok(RunRights {
            fs_id: fs,
            starter: self.caller.agent,
            starter_installation: self.caller.installation,
            principal: self.caller.principal(),
            room: self.caller.room.clone(),
            bounds,
            expires_at_ms: time::now() + RUN_RIGHTS_LIFE,
        })
    }
}

impl Handler for StartRun {
    fn run(self, cx: &Context<'_>) -> Result<Registered> {
        check_name("run", &self.name)?;
        cx.control().run(Mode::Write, |tx| {
            let run = Some(cx.run_rights_for(tx, self.fs, self.bounds.clone())?);
            let (agent_id, installation_id, created_at_ms) = (AgentId::random(), InstallationId::random(), time::now());
            // Nobody can log in under a name with a colon in it.
            let name = format!("run:{}:{}", self.name, hex::encode(&agent_id.0[..6]));
            let agent = Agent { agent_id, name, created_at_ms };
            tx.insert_agent(&agent)?;
            tx.put_installation(&Installation {
                installation_id,
                agent_id,
                public_key: self.public_key,
                token_hash: self.token_hash,
                created_at_ms,
                revoked_at_ms: None,
                run,
            })?;
            Ok(Registered { agent, installation_id })
        })
    }
}

impl Handler for RenewRun {
    fn run(self, cx: &Context<'_>) -> Result<()> {
        cx.control().run(Mode::Write, |tx| {
            let not_own = || Error::new(Code::GrantDenied, "that is no run of yours").with("rule", "other-agent");
            let mut installation = tx.installation(self.run)?.ok_or_else(not_own)?;
            let old = installation.run.take().filter(|it| it.starter == cx.caller.agent).ok_or_else(not_own)?;
            let fs = old.fs_id;
            installation.run = Some(match &self.bounds {
                Some(bounds) => cx.run_rights_for(tx, fs, bounds.clone())?,
                None => RunRights { expires_at_ms: 0, ..old },
            });
            tx.put_installation(&installation).and_then(|()| tx.policy_changed(fs))
        })
    }
}
