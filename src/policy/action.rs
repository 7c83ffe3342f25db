//! The closed map from what a command does to the capability that admits it.

use super::capability::Capability;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumIter)]
pub enum Action {
    /// Status, attach, listings, content, history, events and drift.
    Read,
    /// Commit, revert, adopt or discard drift, and repair.
    Commit,
    Propose,
    /// Approving or rejecting a proposal.
    Review,
    /// Reporting a check's result.
    Gate,
    Merge,
    Tag,
    ActAs,
    /// Getting a link to a large file in the bucket.
    Broker,
    /// Grants, shares, teams, delegations, rooms and the audit log.
    Manage,
}

impl Action {
    pub fn needs(self) -> Capability {
        match self {
            Self::Read => Capability::Read,
            Self::Commit => Capability::Commit,
            Self::Propose => Capability::Write,
            Self::Review => Capability::Review,
            Self::Gate => Capability::Gate,
            Self::Merge => Capability::Merge,
            Self::Tag => Capability::Deploy,
            Self::ActAs => Capability::ActAs,
            Self::Broker => Capability::UseBroker,
            Self::Manage => Capability::Manage,
        }
    }
}
