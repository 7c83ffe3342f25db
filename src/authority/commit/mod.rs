//! Accepting commits and materializing them.

mod head_lock;
mod receive;
mod repair;
mod submit;
mod writer;

pub use receive::receive;
pub use repair::{Repair, Repaired};
pub use submit::{CheckChanges, Landed, Submit, check_summary, stale_base};
pub(super) use writer::{Writer, check_not_failed};
