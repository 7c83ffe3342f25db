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
pub(crate) use repositories::REPOSITORY_PATHS;
pub(super) use submit::Checked;
pub(super) use writer::{FencedWriter, check_not_failed, is_published};
