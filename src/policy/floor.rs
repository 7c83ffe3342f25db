//! A room's floor: what everyone who sees an agent's output may do. Within one member rights unite; across members
//! they intersect. The intersection of nothing would be everything, so any doubt about who is present closes the room.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::capability::Capability;
use super::region::Region;
use super::rights::Rights;

#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub name: String,
    /// This is `None` if the name is nobody's.
    pub rights: Option<Rights>,
}

/// An outage, not a policy: it differs from an open floor that happens to allow nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(tag = "reason", rename_all = "snake_case")]
pub enum Closed {
    #[strum(to_string = "there is no such room")]
    UnknownRoom,
    #[strum(to_string = "its roster is empty")]
    EmptyRoster,
    #[strum(to_string = "`{member}` is not a known agent")]
    UnresolvedMember { member: String },
    #[strum(to_string = "the rights of `{member}` could only be read in part")]
    PartialLookup { member: String },
    #[strum(to_string = "the authority cannot be reached")]
    AuthorityUnreachable,
}

#[derive(Clone, Debug)]
pub(crate) struct Floor {
    members: Vec<(String, Rights)>,
}

impl Floor {
    pub(crate) fn of(roster: Vec<Member>) -> Result<Self, Closed> {
        if roster.is_empty() {
            return Err(Closed::EmptyRoster);
        }
        let members = roster.into_iter().map(|Member { name, rights }| match rights {
            None => Err(Closed::UnresolvedMember { member: name }),
            Some(rights) if rights.partial => Err(Closed::PartialLookup { member: name }),
            Some(rights) => Ok((name, rights)),
        });
        Ok(Self { members: members.collect::<Result<_, _>>()? })
    }

    pub(crate) fn members(&self) -> &[(String, Rights)] {
        &self.members
    }

    /// Cuts `own` down to the paths on which every member holds `capability`.
    pub(crate) fn narrow(&self, capability: Capability, own: Region) -> Region {
        let mut floor = own;
        for (_, rights) in &self.members {
            floor = floor.intersect(rights.region(capability));
        }
        floor
    }
}
