//! A run's identity. It holds no grant of its own: it borrows its starter's rights, within bounds, for a short time.

use serde::{Deserialize, Serialize};

use super::identity::Registered;
use super::{Call, Context};
use crate::base::hash::Hash;
use crate::base::ids::{AgentId, FsId, InstallationId};
use crate::base::limits;
use crate::base::text::check_name;
use crate::base::time::{self, Millis};
use crate::control::agents::{Agent, Installation, Loan};
use crate::control::{Mode, Tx};
use crate::policy::action::Action;
use crate::policy::region::Target;
use crate::policy::rights::Rule;
use crate::policy::run::Bounds;
use crate::policy::signing::PublicKey;
use crate::{Code, Error, Result};

/// How long a run's rights last unless its starter renews them.
pub const LOAN_LIFE: Millis = 15 * 60 * 1000;

impl Context<'_> {
    fn lend(&self, tx: &Tx<'_>, fs: FsId, bounds: Bounds) -> Result<Loan> {
        limits::check("scopes of a run", bounds.scope.len(), limits::SCOPES_PER_GRANT)?;
        let (_, access) = self.admit(tx, fs, Action::Read)?;
        for action in [Action::Read].into_iter().chain(bounds.may_commit.then_some(Action::Commit)) {
            access.check(action, Target::Anywhere)?;
            if !access.region(action.needs()).intersect(bounds.region(action.needs())).allows(Target::Anywhere) {
                return Err(access.denied(action.needs(), None, Rule::OutsideScope));
            }
        }
        Ok(Loan {
            fs_id: fs,
            starter: self.caller.agent,
            starter_installation: self.caller.installation,
            principal: self.caller.principal(),
            room: self.caller.room.clone(),
            bounds,
            expires_at_ms: time::now() + LOAN_LIFE,
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct StartRun {
    pub fs: FsId,
    pub name: String,
    pub bounds: Bounds,
    pub public_key: PublicKey,
    pub token_hash: Hash,
}

impl Call for StartRun {
    type Reply = Registered;

    fn run(self, cx: &Context<'_>) -> Result<Registered> {
        check_name("run", &self.name)?;
        cx.control().run(Mode::Write, |tx| {
            let run = Some(cx.lend(tx, self.fs, self.bounds.clone())?);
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

/// Lends a run rights again or, with no bounds, takes them back. For its starter alone.
#[derive(Serialize, Deserialize)]
pub struct RenewRun {
    pub run: InstallationId,
    pub bounds: Option<Bounds>,
}

impl Call for RenewRun {
    type Reply = ();

    fn run(self, cx: &Context<'_>) -> Result<()> {
        cx.control().run(Mode::Write, |tx| {
            let not_own = || Error::new(Code::GrantDenied, "that is no run of yours").with("rule", "other-agent");
            let mut installation = tx.installation(self.run)?.ok_or_else(not_own)?;
            let old = installation.run.take().filter(|it| it.starter == cx.caller.agent).ok_or_else(not_own)?;
            let fs = old.fs_id;
            installation.run = Some(match &self.bounds {
                Some(bounds) => cx.lend(tx, fs, bounds.clone())?,
                None => Loan { expires_at_ms: 0, ..old },
            });
            tx.put_installation(&installation).and_then(|()| tx.policy_changed(fs))
        })
    }
}
