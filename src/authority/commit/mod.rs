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
pub(super) use queue::WriterQueue;
pub(crate) use receive::receive;
pub(crate) use repositories::PLANTED;
pub(super) use writer::{Writer, check_not_failed, is_published};
