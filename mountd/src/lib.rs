//! The FUSE daemon: one process for each working copy. It is a thin adapter between the kernel and
//! [`section::workcopy`], with a socket for the working copy's requests. The client side of that socket is here too.

mod adapter;
mod attach;
mod cancellation;
mod daemon;
mod export;
mod handle;
mod launch;
mod marker;
mod mount_points;
mod socket;

pub use attach::{AttachOptions, Attachment, attach, detach, find_or_create};
pub use cancellation::Cancellation;
pub use daemon::{NO_FUSE, serve, try_mount};
pub use export::{ExportReport, export};
pub use handle::Handle;
pub use launch::DAEMON_COMMAND;
pub use mount_points::mounted;
pub use socket::protocol::{AGENT_SOCKET, SOCKET};
