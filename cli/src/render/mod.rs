//! The wording that the commands, the MCP server and the web console share. Nothing here changes any state.

pub(crate) mod commits;
pub(crate) mod diff;
pub(crate) mod notices;
pub(crate) mod proposals;
pub(crate) mod runs;
pub(crate) mod working_copy;
