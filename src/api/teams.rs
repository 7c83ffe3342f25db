//! Teams and their seats.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{GrantSummary, Request};
use crate::base::ids::{AgentId, FsId, TeamId};
use crate::policy::capability::{Capabilities, Role};

/// Creates a team with no seats.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct CreateTeam {
    pub fs: FsId,
    pub name: String,
}

impl Request for CreateTeam {
    type Reply = TeamId;
}

/// Stops or resumes a seat. A stopped seat keeps its place and its grants, but none of them counts.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct StopSeat {
    pub fs: FsId,
    pub team: String,
    pub agent: String,
    pub stopped: bool,
}

impl Request for StopSeat {
    type Reply = AgentId;
}

/// Lists the teams of an FS.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListTeams(pub FsId);

impl Request for ListTeams {
    type Reply = Vec<TeamView>;
}

/// A team, the grants that bound it, and its seats.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct TeamView {
    pub team_id: TeamId,
    pub name: String,
    pub envelope: Vec<GrantSummary>,
    pub seats: Vec<SeatView>,
}

/// An agent in a team.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SeatView {
    pub agent_id: AgentId,
    pub name: String,
    pub role: Option<Role>,
    /// This is what is left within the envelope.
    pub capabilities: Capabilities,
    pub stopped: bool,
}
