//! Projects, runs and gates, with the git and sandbox code that they need.
//!
//! A *project* is a directory that `init` governs. A *run* is one command in a sandbox, with an identity and a working
//! copy of its own. A *gate* checks each proposal in a run that is thrown away.
//!
//! Nothing here prints. Calls return data, and report what happens on the way as a [`Notice`].

mod claimed;
mod confine;
pub mod doctor;
mod finish;
mod gate;
mod git;
mod hidden;
mod kept;
mod notice;
pub mod project;
mod purge;
mod removal;
mod runner;
mod sandbox;
mod start;

pub use confine::{Exposure, RUN_VARIABLE};
pub use finish::{KeptWork, Shared, Sharing};
pub use gate::{CheckResult, Gate, GateOptions};
pub use git::scan_options;
pub use kept::{RunState, RunSummary};
pub use notice::{Notice, Notify};
pub use purge::{PlannedPurge, UncommittedFiles};
pub use removal::RemovedFs;
pub use runner::{Runner, Starter};
pub use sandbox::{ENTRY_COMMAND, enter_sandbox};
pub use start::{RunOptions, RunOutcome};
