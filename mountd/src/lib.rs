//! The FUSE daemon: one process for each working copy. It is a thin adapter between the kernel and
//! [`section::workcopy`], with a socket for the working copy's verbs. The client side of that socket is here too.

mod adapter;
mod attach;
mod cancellation;
mod daemon;
mod handle;
mod marker;
mod mount_points;
mod protocol;

pub use attach::{AttachOptions, Attachment, attach, detach, unattached};
pub use cancellation::Cancellation;
pub use daemon::{NO_FUSE, serve, try_mount};
pub use handle::{DAEMON_COMMAND, Handle};
pub use mount_points::mounted;
pub use protocol::SOCKET;
