//! Logging in, and proving who is asking.
//!
//! An installation has a long-lived login token. A service takes that for one thing only: issuing a short-lived
//! credential, which every other request carries. Both are stored as hashes.

use super::{Authority, Caller, Context, Handler};
use crate::api::{Credential, ListAgents, Registered, Registration};
use crate::base::hash::Hash;
use crate::base::ids::{AgentId, CredentialId, InstallationId, new_token};
use crate::base::text::check_name;
use crate::base::time::{self, Millis};
use crate::control::agents::{Agent, CredentialBinding, Installation};
use crate::control::{Mode, Tx};
use crate::{Code, Error, Result};

const INVITE_LIFE: Millis = 7 * 24 * 60 * 60 * 1000;

/// What a good token turned out to be.
pub enum Bearer {
    Credential { expires_at_ms: Millis },
    Login,
}

pub(crate) fn not_logged_in() -> Error {
    Error::new(Code::UnknownAgent, "this login is unknown to the authority, or has been revoked")
        .with("next_actions", ["login"])
}

fn agent_called(tx: &Tx<'_>, name: &str) -> Result<Agent> {
    check_name("agent", name)?;
    if let Some(agent) = tx.find_agent(name)? {
        return Ok(agent);
    }
    let agent = Agent { agent_id: AgentId::random(), name: name.to_owned(), created_at_ms: time::now() };
    tx.insert_agent(&agent)?;
    tx.identities_changed()?;
    Ok(agent)
}

/// The agent comes from the installation's record, never from the caller's word.
fn caller(tx: &Tx<'_>, installation: &Installation, acting_as: Option<&str>) -> Result<Caller> {
    let (agent, run) = (installation.agent_id, installation.run.as_ref());
    let seat = acting_as.map(|word| tx.agent(word)).transpose()?.map(|seat| seat.agent_id);
    let acting_as = run.map(|run| run.principal).or(seat).filter(|seat| *seat != agent);
    Ok(Caller {
        agent,
        installation: installation.installation_id,
        acting_as,
        room: None,
        run_starter: run.map(|run| run.starter),
    })
}

fn logged_in(tx: &Tx<'_>, installation: InstallationId, token: &str) -> Result<Installation> {
    tx.installation(installation)?.filter(|known| known.token_hash == Hash::of(token)).ok_or_else(not_logged_in)
}

impl Authority {
    /// Makes the agent if it is new, so that it can be given grants before it logs in.
    pub fn invite(&self, name: &str) -> Result<String> {
        let token = new_token();
        self.control.run(Mode::Write, |tx| {
            tx.insert_invite(Hash::of(&token), agent_called(tx, name)?.agent_id, time::now() + INVITE_LIFE)
        })?;
        Ok(token)
    }

    /// A service takes only those who were invited. In-process, whoever can open the control store may register.
    pub(crate) fn register(
        &self,
        Registration { name, invite, public_key, token_hash }: Registration,
    ) -> Result<Registered> {
        check_name("agent", &name)?;
        let needs_invite = self.is_service || invite.is_some();
        let invite = Hash::of(invite.unwrap_or_default().trim());
        let uninvited = || {
            Error::new(Code::UnknownAgent, format!("logging in as `{name}` needs an unused invite for that name"))
                .next(format!("ask the operator to run `sectiond invite {name}`, and pass the token with `--invite`"))
        };
        // A stranger must not get as far as the lock that all writers share.
        if needs_invite && !self.control.read(|tx| tx.has_invite(invite))? {
            return Err(uninvited());
        }
        self.control.run(Mode::Write, |tx| {
            let (agent, now) = (agent_called(tx, &name)?, time::now());
            if needs_invite && !tx.redeem_invite(invite, agent.agent_id, now)? {
                return Err(uninvited());
            }
            let (installation_id, agent_id) = (InstallationId::random(), agent.agent_id);
            tx.put_installation(&Installation {
                installation_id,
                agent_id,
                public_key,
                token_hash,
                created_at_ms: now,
                revoked_at_ms: None,
                run: None,
            })?;
            Ok(Registered { agent, installation_id })
        })
    }

    /// Identifies a caller in this process. A revoked installation is recognized, and then refused everything.
    pub fn authenticate(&self, installation: InstallationId, token: &str, acting_as: Option<&str>) -> Result<Caller> {
        self.control.read(|tx| caller(tx, &logged_in(tx, installation, token)?, acting_as))
    }

    pub(crate) fn issue_credential(&self, installation_id: InstallationId, login_token: &str) -> Result<Credential> {
        let (token, life_ms, issued_at_ms) = (new_token(), self.config.credential_life, time::now());
        self.control.run(Mode::Hint, |tx| {
            let holder = logged_in(tx, installation_id, login_token)?;
            if holder.revoked_at_ms.is_some() {
                return Err(not_logged_in());
            }
            let (credential_binding_id, agent_id, expires_at_ms) =
                (CredentialId::random(), holder.agent_id, issued_at_ms + life_ms);
            let binding = CredentialBinding {
                credential_binding_id,
                fs_id: None,
                agent_id,
                installation_id,
                issued_at_ms,
                expires_at_ms,
            };
            tx.insert_binding(&binding, Some(Hash::of(&token)))
        })?;
        Ok(Credential { token, life_ms })
    }

    /// Gives the caller behind a token that was sent to a service.
    pub fn identify(&self, id: InstallationId, token: Hash, acting_as: Option<&str>) -> Result<(Caller, Bearer)> {
        self.control.read(|tx| {
            let holder = tx.installation(id)?.filter(|it| it.revoked_at_ms.is_none()).ok_or_else(not_logged_in)?;
            if holder.token_hash == token {
                return Ok((caller(tx, &holder, None)?, Bearer::Login));
            }
            let binding = tx.binding_of_token(token)?;
            let binding = binding.filter(|it| it.installation_id == id && it.expires_at_ms > time::now());
            let expires_at_ms = binding.ok_or_else(not_logged_in)?.expires_at_ms;
            Ok((caller(tx, &holder, acting_as)?, Bearer::Credential { expires_at_ms }))
        })
    }

    /// Lists the installations, each with its agent's name.
    pub fn installations(&self) -> Result<Vec<(String, Installation)>> {
        let mut all = self.control.read(|tx| {
            tx.installations()?
                .into_iter()
                .filter(|it| it.run.is_none())
                .map(|it| Ok((tx.agent_name(it.agent_id)?, it)))
                .collect::<Result<Vec<_>>>()
        })?;
        all.sort_by_key(|(name, installation)| (name.clone(), installation.created_at_ms));
        Ok(all)
    }

    /// Its credentials end at once. What it signed before stays valid.
    pub fn revoke_installation(&self, id: InstallationId) -> Result<()> {
        self.control.run(Mode::Write, |tx| {
            let unknown =
                || Error::invalid(format!("there is no installation {id}")).next("`sectiond installations` lists them");
            let mut installation = tx.installation(id)?.ok_or_else(unknown)?;
            installation.revoked_at_ms.get_or_insert(time::now());
            tx.put_installation(&installation).and_then(|()| tx.identities_changed())
        })
    }
}

impl Handler for ListAgents {
    fn run(self, cx: &Context<'_>) -> Result<Vec<Agent>> {
        cx.control().read(|tx| tx.agents())
    }
}
