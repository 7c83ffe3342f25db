//! What travels on a daemon's socket: one JSON document a line, each way.
//!
//! Until an answer is ready, the daemon sends a space every second as a heartbeat. JSON allows those before a document.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Duration;

use section::api::working_copy::AnyRequest;
use section::{Code, Error};
use serde::{Deserialize, Serialize};

/// This goes up whenever a request or a reply changes its shape.
pub(crate) const VERSION: u32 = 3;
/// A daemon of this version does not know `Hello`, and hangs up on it.
pub(crate) const FIRST_VERSION: u32 = 1;
pub(crate) const HEARTBEAT: &[u8] = b" ";
pub(crate) const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// The socket that clients connect to, in a working copy's state directory.
pub const SOCKET: &str = "socket";
/// The socket beside it that takes only an agent's requests. A sandbox gets this one, under the other's name.
pub const AGENT_SOCKET: &str = "agent.socket";

/// `Hello`, `CountMappedWrites` and `Stop` must never change: with them, any version can replace any other's daemon.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Message {
    /// The answer is a `Result` with the daemon's version. Requests are refused unless the two are the same.
    Hello { version: u32 },
    /// The answer is a count of the writes that the kernel has made for mapped files.
    CountMappedWrites,
    /// The answer is the request's `Result`.
    Request(AnyRequest),
    /// The answer is `null`, and comes once the mount shows the rights as they are now.
    FollowRights,
    /// The answer is a `Result`, and comes once copy mode has looked at its whole directory for changes.
    Rescan,
    /// The answer is a `Result`, and comes just before the daemon exits.
    Stop,
}

impl Message {
    /// Only what is listed here is allowed, so a new request is closed to runs until someone decides otherwise.
    pub(crate) fn is_for_agents(&self) -> bool {
        match self {
            Self::Hello { .. } | Self::CountMappedWrites => true,
            Self::FollowRights | Self::Rescan | Self::Stop => false,
            Self::Request(request) => matches!(
                request,
                AnyRequest::Commit(_)
                    | AnyRequest::DeleteFile(_)
                    | AnyRequest::EditFile(_)
                    | AnyRequest::Events(_)
                    | AnyRequest::ListChanges(_)
                    | AnyRequest::ListFiles(_)
                    | AnyRequest::Log(_)
                    | AnyRequest::MoveFile(_)
                    | AnyRequest::Propose(_)
                    | AnyRequest::ReadCommitted(_)
                    | AnyRequest::ReadFile(_)
                    | AnyRequest::Resolve(_)
                    | AnyRequest::Restore(_)
                    | AnyRequest::Search(_)
                    | AnyRequest::Status(_)
                    | AnyRequest::Sync(_)
                    | AnyRequest::WriteFile(_)
            ),
        }
    }
}

/// The error for a client and a daemon that cannot understand each other's requests.
pub(crate) fn version_mismatch(daemon: &str, daemon_version: u32, client_version: u32) -> Error {
    let message = format!(
        "{daemon} belongs to another version of Section: \
         its socket has version {daemon_version}, and this program's has version {client_version}"
    );
    Error::new(Code::MountFailed, message)
}

/// A socket's path may be 107 bytes at most, and the home's may be longer, so it is reached through a descriptor.
pub(super) fn with_short_path<T>(
    state_dir: &Path,
    name: &str,
    act: impl FnOnce(&str) -> io::Result<T>,
) -> io::Result<T> {
    let dir = File::open(state_dir)?;
    act(&format!("/proc/self/fd/{}/{name}", dir.as_raw_fd()))
}
