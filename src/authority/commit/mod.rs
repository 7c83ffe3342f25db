//! Accepting commits and materializing them.

mod head_lock;
mod land;
mod queue;
mod receive;
mod repair;
pub(super) mod repositories;
mod submit;
mod writer;

pub(super) use land::describe_paths;
pub use land::{Landed, stale_base};
pub(super) use queue::WriterQueue;
pub use receive::receive;
pub use repair::{FinishCommit, Repair, Repaired};
pub use repositories::PLANTED;
pub use submit::{CheckChanges, Submit, check_summary};
pub(super) use writer::{Writer, check_not_failed, is_published};
