//! The wording that the commands, the MCP server and the web console share. Nothing here changes any state.

pub mod commits;
pub mod diff;
pub mod notices;
pub mod proposals;
pub mod runs;
pub mod working_copy;
