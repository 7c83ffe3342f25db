//! Logging in, and proving who is asking.

use serde::{Deserialize, Serialize};

use super::{Authority, Call, Caller, Context};
use crate::base::hash::Hash;
use crate::base::ids::{AgentId, InstallationId};
use crate::base::text::check_name;
use crate::base::time;
use crate::control::Mode;
use crate::control::agents::{Agent, Installation};
use crate::policy::signing::PublicKey;
use crate::{Code, Error, Result};

impl Authority {
    /// Registers an installation, and its agent if the name is new. Whoever can open the control store may.
    pub fn register(&self, name: &str, public_key: PublicKey, token: &str) -> Result<(Agent, InstallationId)> {
        check_name("agent", name)?;
        self.control.run(Mode::Write, |tx| {
            let created_at_ms = time::now();
            let agent = match tx.find_agent(name)? {
                Some(agent) => agent,
                None => {
                    let agent = Agent { agent_id: AgentId::random(), name: name.to_owned(), created_at_ms };
                    tx.insert_agent(&agent)?;
                    tx.roster_may_resolve()?;
                    agent
                }
            };
            let (installation_id, token_hash) = (InstallationId::random(), Hash::of(token));
            tx.insert_installation(&Installation {
                installation_id,
                agent_id: agent.agent_id,
                public_key,
                token_hash,
                created_at_ms,
            })?;
            Ok((agent, installation_id))
        })
    }

    /// The agent comes from the installation's record, never from the caller's word.
    pub fn authenticate(&self, installation: InstallationId, token: &str, acting_as: Option<&str>) -> Result<Caller> {
        self.control.read(|tx| {
            let known = tx.installation(installation)?.filter(|known| known.token_hash == Hash::of(token));
            let agent = known
                .ok_or_else(|| Error::new(Code::UnknownAgent, "this login is not known to the authority"))?
                .agent_id;
            let acting_as = acting_as.map(|word| tx.agent(word)).transpose()?.map(|seat| seat.agent_id);
            Ok(Caller { agent, installation, acting_as: acting_as.filter(|seat| *seat != agent), room: None })
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct ListAgents;

impl Call for ListAgents {
    type Reply = Vec<Agent>;

    fn run(self, cx: &Context<'_>) -> Result<Vec<Agent>> {
        cx.control().read(|tx| tx.agents())
    }
}
