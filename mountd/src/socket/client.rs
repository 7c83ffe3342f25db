//! The client's end of a daemon's socket. Every wait here ends when the daemon has been silent for too long.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crossbeam_channel::RecvTimeoutError;
use nix::libc::{EACCES, EIO, ENOSPC};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr, sockopt};
use section::{Code, Error, Result};
use serde::de::DeserializeOwned;

use super::protocol::{self, FIRST_VERSION, HEARTBEAT_INTERVAL, Message, SOCKET, VERSION};
use crate::mount_points;

/// The seconds that a daemon gets for a message that takes no work to answer.
const ANSWER_SECONDS: u64 = 5;
/// The seconds that a daemon may go without a heartbeat once it is at work. This is longer, because giving up
/// leaves the caller unsure whether the work was done.
pub(crate) const SILENCE_SECONDS: u64 = 60;
/// A daemon that stops syncs all its files first.
const STOP_SECONDS: u64 = 120;
/// The seconds that a call on the mount may take while the daemon answers but receives no writes.
const MOUNT_SECONDS: u64 = 120;
/// Each round empties the kernel's queue. More than this many means a program that never stops flushing.
const BARRIER_ROUNDS: usize = 10_000;

pub(crate) enum Failure {
    /// The daemon or its mount is gone, so starting another may help.
    Gone(Error),
    /// A daemon is there, but it is silent, overloaded or of another version.
    Unusable(Error),
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let (Failure::Gone(error) | Failure::Unusable(error)) = failure;
        error
    }
}

pub(crate) struct DaemonClient {
    reader: BufReader<UnixStream>,
    name: DaemonName,
    version: u32,
}

/// How errors name a daemon.
pub(crate) struct DaemonName {
    pub(crate) root: PathBuf,
    /// This is `None` in a sandbox, which cannot see the daemon's process.
    pub(crate) pid: Option<i32>,
}

impl Display for DaemonName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the daemon of {}", self.root.display())?;
        match self.pid {
            Some(pid) => write!(f, " (process {pid})"),
            None => Ok(()),
        }
    }
}

impl DaemonName {
    fn gone(&self, cause: impl Display) -> Failure {
        let error = Error::new(Code::ServiceUnavailable, format!("{self} stopped answering: {cause}"));
        Failure::Gone(error.next("run the command again: the mount comes back with its work"))
    }

    pub(crate) fn silent(&self, seconds: u64) -> Failure {
        let next = match self.pid {
            Some(pid) => format!(
                "if it is stopped, `kill -CONT {pid}` resumes it; \
                 after `kill -9 {pid}`, the next command brings the mount back with its work"
            ),
            None => "resume or kill that daemon, then try again".to_owned(),
        };
        let error = Error::new(Code::ServiceUnavailable, format!("{self} has not answered for {seconds} seconds"));
        Failure::Unusable(error.next(next))
    }
}

/// The send timeout is set first, because it also bounds a `connect` that finds the daemon's backlog full.
fn open_stream(state_dir: &Path) -> io::Result<UnixStream> {
    let stream = UnixStream::from(socket::socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?);
    stream.set_write_timeout(Some(Duration::from_secs(ANSWER_SECONDS)))?;
    stream.set_read_timeout(Some(HEARTBEAT_INTERVAL))?;
    protocol::with_short_path(state_dir, SOCKET, |path| {
        Ok(socket::connect(stream.as_raw_fd(), &UnixAddr::new(path)?)?)
    })?;
    Ok(stream)
}

impl DaemonClient {
    /// Connects to a daemon of this program's version.
    pub(crate) fn connect(state_dir: &Path, root: &Path) -> Result<Self, Failure> {
        let client = Self::connect_to_any_version(state_dir, root)?;
        if !client.is_same_version() {
            let error = protocol::version_mismatch(&client.name.to_string(), client.version, VERSION);
            let next = format!("run `section fs detach {}`, then attach it again; its work is kept", root.display());
            return Err(Failure::Unusable(error.next(next)));
        }
        Ok(client)
    }

    /// A daemon of another version takes no requests, but it can still be flushed and stopped.
    pub(crate) fn connect_to_any_version(state_dir: &Path, root: &Path) -> Result<Self, Failure> {
        let began = Instant::now();
        loop {
            let mut client = Self::open(state_dir, root)?;
            match client.exchange::<Result<u32>>(&Message::Hello { version: VERSION }) {
                Ok(Ok(version)) => return Ok(Self { version, ..client }),
                Ok(Err(overloaded)) if began.elapsed().as_secs() >= ANSWER_SECONDS => {
                    let message = format!("{} has too many connections", client.name);
                    return Err(Failure::Unusable(Error::new(overloaded.code(), message).next(overloaded.next_step())));
                }
                Ok(Err(_)) => std::thread::sleep(Duration::from_millis(50)),
                Err(Failure::Gone(error)) => {
                    // A daemon that hangs up on the greeting, and is still there afterwards, has the first version.
                    let mut again = Self::open(state_dir, root)?;
                    again.mapped_writes()?;
                    return if again.name.pid == client.name.pid { Ok(again) } else { Err(Failure::Gone(error)) };
                }
                Err(unusable) => return Err(unusable),
            }
        }
    }

    fn open(state_dir: &Path, root: &Path) -> Result<Self, Failure> {
        let mut name = DaemonName { root: root.to_owned(), pid: None };
        let stream = match open_stream(state_dir) {
            Ok(stream) => stream,
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Err(name.silent(ANSWER_SECONDS)),
            Err(cause) => return Err(name.gone(cause)),
        };
        name.pid = socket::getsockopt(&stream, sockopt::PeerCredentials).ok().map(|it| it.pid()).filter(|pid| *pid > 0);
        Ok(Self { reader: BufReader::new(stream), name, version: FIRST_VERSION })
    }

    pub(crate) fn is_same_version(&self) -> bool {
        self.version == VERSION
    }

    pub(crate) fn name(&self) -> &DaemonName {
        &self.name
    }

    pub(crate) fn stream(&self) -> &UnixStream {
        self.reader.get_ref()
    }

    pub(crate) fn mapped_writes(&mut self) -> Result<u64, Failure> {
        self.exchange(&Message::CountMappedWrites)
    }

    pub(crate) fn exchange<T: DeserializeOwned>(&mut self, message: &Message) -> Result<T, Failure> {
        let silence_seconds = match message {
            Message::Hello { .. } | Message::CountMappedWrites => ANSWER_SECONDS,
            Message::Stop => STOP_SECONDS,
            _ => SILENCE_SECONDS,
        };
        self.exchange_within(message, silence_seconds)
    }

    pub(super) fn exchange_within<T: DeserializeOwned>(
        &mut self,
        message: &Message,
        silence_seconds: u64,
    ) -> Result<T, Failure> {
        match self.send(message).and_then(|()| self.receive(silence_seconds)) {
            Ok(line) => serde_json::from_slice(&line).map_err(|cause| self.name.gone(cause)),
            Err(failure) => {
                // This cancels the request, and keeps a late reply from being taken for the next one.
                let _ = self.stream().shutdown(Shutdown::Both);
                Err(failure)
            }
        }
    }

    fn send(&mut self, message: &Message) -> Result<(), Failure> {
        let mut line = serde_json::to_vec(message).map_err(|cause| Failure::Unusable(Error::io("a request", cause)))?;
        line.push(b'\n');
        match self.stream().write_all(&line) {
            Ok(()) => Ok(()),
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => Err(self.name.silent(ANSWER_SECONDS)),
            // A daemon that hangs up may have said why, so the caller goes on to read.
            Err(cause) if matches!(cause.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => Ok(()),
            Err(cause) => Err(self.name.gone(cause)),
        }
    }

    /// Timeouts are counted in place of reading a clock, so time that this process spends suspended does not count.
    fn receive(&mut self, silence_seconds: u64) -> Result<Vec<u8>, Failure> {
        let (mut line, mut silent_seconds) = (Vec::new(), 0);
        loop {
            let before = line.len();
            match self.reader.read_until(b'\n', &mut line) {
                Ok(_) if line.ends_with(b"\n") => return Ok(line),
                Ok(_) => return Err(self.name.gone("it closed the connection")),
                Err(cause) if cause.kind() != ErrorKind::WouldBlock => return Err(self.name.gone(cause)),
                Err(_) if self.release_if_killed() => return Err(self.name.gone("it was killed")),
                Err(_) if line.len() > before => silent_seconds = 1,
                Err(_) => silent_seconds += 1,
            }
            if silent_seconds >= silence_seconds {
                return Err(self.name.silent(silence_seconds));
            }
        }
    }

    /// Returns whether the daemon was killed while one of its threads was stuck in the kernel, and frees that thread.
    fn release_if_killed(&self) -> bool {
        let Some(pid) = self.name.pid else { return false };
        let is_zombie = fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|it| it.contains("State:\tZ"));
        if is_zombie && let Err(error) = mount_points::abort(&self.name.root) {
            tracing::warn!("{error}");
        }
        is_zombie
    }

    /// A call on a mount has no timeout, so another thread makes it while this one checks that the daemon answers.
    fn call_mount<T: Send + 'static>(&mut self, call: fn(&Path) -> T) -> Result<T, Failure> {
        let ((sender, receiver), root) = (crossbeam_channel::bounded(1), self.name.root.clone());
        let spawned = std::thread::Builder::new().spawn(move || sender.send(call(&root)));
        spawned.map_err(|cause| Failure::Unusable(Error::io("starting a thread", cause)))?;
        let (mut last_count, mut idle_seconds) = (None, 0);
        while idle_seconds < MOUNT_SECONDS {
            match receiver.recv_timeout(Duration::from_secs(1)) {
                Ok(outcome) => return Ok(outcome),
                Err(RecvTimeoutError::Disconnected) => return Err(self.name.gone("a call on its mount failed")),
                Err(RecvTimeoutError::Timeout) => {}
            }
            let count = Some(self.mapped_writes()?);
            idle_seconds = if count == last_count { idle_seconds + 1 } else { 0 };
            last_count = count;
        }
        Err(self.name.silent(MOUNT_SECONDS))
    }

    pub(crate) fn is_mounted(&mut self) -> Result<bool, Failure> {
        self.call_mount(mount_points::is_fuse)
    }

    /// Waits until the kernel has delivered every write, and returns whether the mount is there at all.
    ///
    /// A `write` has reached the daemon by the time it returns, but what is stored into a mapped file has not, and
    /// `syncfs` only starts its delivery. `statfs` queues behind what is on its way. The kernel holds back what its
    /// queue has no room for, so that is repeated until a round brings nothing. This runs in the client: a daemon
    /// killed while waiting on its own mount could never exit.
    pub(crate) fn barrier(&mut self) -> Result<bool, Failure> {
        let mut count = self.mapped_writes()?;
        let (synced, mut is_mounted) = self.call_mount(|root| {
            let synced = File::open(root).and_then(|root| Ok(nix::unistd::syncfs(root)?));
            (synced, mount_points::is_fuse(root))
        })?;
        // A failed write is noted against its own file, and a closed room refuses the request by itself.
        if let Err(cause) = synced
            && is_mounted
            && !matches!(cause.raw_os_error(), Some(ENOSPC | EIO | EACCES))
        {
            return Err(Failure::Gone(Error::io(self.name.root.display(), cause)));
        }
        for _ in 0..BARRIER_ROUNDS {
            if !is_mounted {
                break;
            }
            let previous = std::mem::replace(&mut count, self.mapped_writes()?);
            if count == previous {
                break;
            }
            is_mounted = self.is_mounted()?;
        }
        Ok(is_mounted)
    }
}
