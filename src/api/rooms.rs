//! Rooms. A room lists those who see an agent's output, and limits the agent to what they may all do.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Request;
use crate::base::ids::FsId;
use crate::policy::capability::Capability;
use crate::policy::floor::Closed;
use crate::policy::scope::Scope;

/// Sets the members of a room. An unknown name is stored too: that person is present all the same, so the room closes.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SetRoom {
    pub fs: FsId,
    pub name: String,
    /// `None` removes the room.
    pub members: Option<Vec<String>>,
}

impl Request for SetRoom {
    type Reply = ();
}

/// A room is closed while there is doubt about who is in it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RoomState {
    Open,
    Closed,
}

/// A room, and what the caller could do in it.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct RoomStatus {
    pub name: String,
    pub members: Vec<String>,
    pub state: RoomState,
    #[serde(flatten)]
    pub closed: Option<Closed>,
    /// The room is open, and yet it allows nothing.
    pub empty: bool,
    pub floor: Vec<FloorLine>,
}

/// What a room leaves of one capability that the caller holds.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct FloorLine {
    pub capability: Capability,
    pub allowed: bool,
    /// These globs are allowed in full.
    pub scope: Vec<Scope>,
    /// These globs are allowed only where they overlap the other members'.
    pub in_part: Vec<Scope>,
    pub narrowed_by: Vec<String>,
}

/// Lists one room, or all of them.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListRooms {
    pub fs: FsId,
    pub name: Option<String>,
}

impl Request for ListRooms {
    type Reply = Vec<RoomStatus>;
}
