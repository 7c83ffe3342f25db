//! The daemon's socket: one JSON document a line, each way.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use section::workcopy::verbs::Request;
use serde::{Deserialize, Serialize};

/// Room for the largest file that may be written in one request, however it is escaped.
const REQUEST_BYTES: u64 = 64 << 20;
pub const SOCKET: &str = "socket";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    /// Answered with a count of the writes that the kernel has made for mapped files.
    CountMappedWrites,
    Verb(Request),
    /// Answered with `null`, once the mount shows the rights as they are now.
    FollowRights,
    /// Answered with a `Result`, just before the daemon exits.
    Stop,
}

/// A socket's path may be 107 bytes at most, and the home's may be longer, so it is reached through a descriptor.
fn with_socket_path<T>(state_dir: &Path, act: impl FnOnce(&str) -> io::Result<T>) -> io::Result<T> {
    let dir = File::open(state_dir)?;
    act(&format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd()))
}

/// The caller owns the working copy, so any socket there is a dead daemon's.
pub fn listen(state_dir: &Path) -> io::Result<UnixListener> {
    section::base::disk::if_exists(std::fs::remove_file(state_dir.join(SOCKET)))?;
    with_socket_path(state_dir, |path| UnixListener::bind(path))
}

pub struct Connection(pub BufReader<UnixStream>);

impl Connection {
    pub fn open(state_dir: &Path) -> io::Result<Self> {
        with_socket_path(state_dir, |path| UnixStream::connect(path)).map(Self::new)
    }

    pub fn new(stream: UnixStream) -> Self {
        Self(BufReader::new(stream))
    }

    pub fn send(&mut self, mut line: Vec<u8>) -> io::Result<()> {
        line.push(b'\n');
        self.0.get_mut().write_all(&line)
    }

    /// `None` when the client has gone.
    pub fn receive(&mut self) -> io::Result<Option<Message>> {
        let mut line = Vec::new();
        match self.0.by_ref().take(REQUEST_BYTES).read_until(b'\n', &mut line)? {
            0 => Ok(None),
            _ => Ok(serde_json::from_slice(&line)?),
        }
    }
}
