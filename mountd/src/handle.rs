//! Reaching a working copy: through its daemon, which is started again if it died, or directly if it is detached.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use section::base::disk;
use section::base::error::Context;
use section::base::ids::CommitId;
use section::client::home::Home;
use section::client::mounts::{Mode, MountRecord};
use section::workcopy::WorkingCopy;
use section::workcopy::verbs::{IsCancelled, Verb};
use section::{Code, Error, Result};
use serde::de::DeserializeOwned;

use crate::cancellation::Cancellation;
use crate::daemon::{LOG_FILE, PID_FILE};
use crate::mount_points;
use crate::protocol::{Connection, Message};

/// The hidden subcommand of the running program that calls [`crate::serve`].
pub const DAEMON_COMMAND: &str = "mount-daemon";
/// Each round empties the kernel's queue. More than this many means a program that never stops flushing.
const BARRIER_ROUNDS: usize = 10_000;

pub struct Handle(Route);

enum Route {
    Daemon(Remote),
    Direct(Box<WorkingCopy>, Option<Arc<IsCancelled>>),
}

pub(crate) struct Remote {
    connection: Connection,
    state_dir: PathBuf,
    root: PathBuf,
}

/// Held while a working copy's daemon is started or stopped.
pub(crate) fn take_turn(state_dir: &Path) -> Result<File> {
    disk::create_durable_dir(state_dir)?;
    let turn =
        disk::lock(disk::open_private(&state_dir.join("attach.lock"))?, Duration::from_secs(60)).at(state_dir)?;
    turn.ok_or_else(|| {
        Error::new(Code::MountBusy, "another command is attaching or detaching this working copy").next("try again")
    })
}

impl Handle {
    /// Waits until every write that has returned is in the working copy.
    pub fn open(home: &Home, record: &MountRecord) -> Result<Self> {
        if !record.attached {
            return Self::direct(home, record);
        }
        Remote::settled(home, record)
            .or_else(|_| {
                let _turn = take_turn(&record.state_dir(home))?;
                Remote::settled(home, record).or_else(|_| {
                    let current = MountRecord::load(&record.state_dir(home))?;
                    if current.as_ref() != Some(record) {
                        return Err(Error::new(
                            Code::NotAttached,
                            format!("{} was detached just now", record.local_root.display()),
                        ));
                    }
                    start_daemon(home, record, None)?;
                    Remote::settled(home, record)
                })
            })
            .map(|remote| Self(Route::Daemon(remote)))
    }

    /// Like `open`, but never mounts anything.
    pub fn open_quietly(home: &Home, record: &MountRecord) -> Result<Self> {
        Remote::settled(home, record).map(|remote| Self(Route::Daemon(remote))).or_else(|_| Self::direct(home, record))
    }

    pub fn is_up(home: &Home, record: &MountRecord) -> bool {
        Remote::connect(home, record).and_then(|mut remote| remote.exchange::<u64>(&Message::CountMappedWrites)).is_ok()
            && (record.mode == Mode::Copy || mount_points::is_fuse(&record.local_root))
    }

    /// Brings the mount back if its daemon died.
    pub fn revive(home: &Home, record: &MountRecord) -> Result<()> {
        if Self::is_up(home, record) { Ok(()) } else { Self::open(home, record).map(drop) }
    }

    /// Has a running mount show a change of rights now, and not at its daemon's next look.
    pub fn follow_rights(home: &Home, record: &MountRecord) -> Result<()> {
        Remote::connect(home, record)?.exchange(&Message::FollowRights)
    }

    fn direct(home: &Home, record: &MountRecord) -> Result<Self> {
        WorkingCopy::open(home, record.clone(), None).map(|copy| Self(Route::Direct(Box::new(copy), None)))
    }

    /// Once `cancellation` is cancelled, the verb in progress stops if it still can, and no later one is performed.
    pub fn cancel_by(&mut self, cancellation: &Cancellation) -> Result<()> {
        match &mut self.0 {
            Route::Daemon(remote) => cancellation.pass_on_to(remote.connection.0.get_ref()).at(&remote.state_dir)?,
            Route::Direct(_, is_cancelled) => *is_cancelled = Some(cancellation.as_check()),
        }
        Ok(())
    }

    pub fn perform<V: Verb>(&mut self, verb: V) -> Result<V::Reply> {
        match &mut self.0 {
            Route::Daemon(remote) => remote.exchange(&Message::Verb(verb.into()))?,
            Route::Direct(copy, is_cancelled) => copy.perform_cancellable(verb, is_cancelled.clone()),
        }
    }
}

impl Drop for Handle {
    /// With no daemon, nobody else makes the journal durable.
    fn drop(&mut self) {
        if let Route::Direct(copy, _) = &self.0 {
            copy.table().close().unwrap_or_else(|error| tracing::warn!("{error}"));
        }
    }
}

impl Remote {
    pub fn connect(home: &Home, record: &MountRecord) -> Result<Self> {
        let state_dir = record.state_dir(home);
        let connection = Connection::open(&state_dir).at(&state_dir)?;
        connection.0.get_ref().set_read_timeout(Some(Duration::from_secs(1))).at(&state_dir)?;
        Ok(Self { connection, state_dir, root: record.local_root.clone() })
    }

    fn settled(home: &Home, record: &MountRecord) -> Result<Self> {
        let mut remote = Self::connect(home, record)?;
        if record.mode == Mode::Copy {
            return remote.exchange::<u64>(&Message::CountMappedWrites).map(|_| remote);
        }
        if !remote.barrier()? {
            // It was unmounted by hand while in use. Its daemon must make way for one that can be reached.
            let _ = remote.exchange::<Result<()>>(&Message::Stop);
            return Err(Error::new(Code::MountFailed, format!("{} is not mounted", remote.root.display())));
        }
        Ok(remote)
    }

    /// A `write` has reached the daemon by the time it returns, but what is stored into a mapped file has not, and
    /// `syncfs` only starts its delivery. `statfs` queues behind what is on its way. The kernel holds back what its
    /// queue has no room for, so that is repeated until a round brings nothing. This runs in the client: a daemon
    /// killed while waiting on its own mount could never exit.
    /// Says whether the mount is there at all.
    pub fn barrier(&mut self) -> Result<bool> {
        let mut count = self.exchange::<u64>(&Message::CountMappedWrites)?;
        match File::open(&self.root)
            .and_then(|root| Ok(nix::unistd::syncfs(root)?))
            .map_err(|cause| cause.raw_os_error())
        {
            // A failed write is noted against its own file, and a closed room refuses the verb by itself.
            Ok(()) | Err(Some(nix::libc::ENOSPC | nix::libc::EIO | nix::libc::EACCES)) => {}
            Err(_) if !mount_points::is_fuse(&self.root) => return Ok(false),
            Err(errno) => {
                return Err(Error::io(self.root.display(), io::Error::from_raw_os_error(errno.unwrap_or_default())));
            }
        }
        for _ in 0..BARRIER_ROUNDS {
            if !mount_points::is_fuse(&self.root) {
                return Ok(false);
            }
            if std::mem::replace(&mut count, self.exchange(&Message::CountMappedWrites)?) == count {
                break;
            }
        }
        Ok(true)
    }

    pub fn exchange<T: DeserializeOwned>(&mut self, message: &Message) -> Result<T> {
        let mut line = Vec::new();
        let mut received =
            serde_json::to_vec(message).map_err(io::Error::from).and_then(|request| self.connection.send(request));
        while received.is_ok() && !line.ends_with(b"\n") {
            received = match self.connection.0.read_until(b'\n', &mut line) {
                Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && !self.is_half_dead() => Ok(()),
                other => other.map(drop),
            };
        }
        received.and_then(|()| Ok(serde_json::from_slice(&line)?)).map_err(|cause| {
            Error::new(
                Code::ServiceUnavailable,
                format!("the daemon of {} stopped answering: {cause}", self.root.display()),
            )
            .next("run the command again: the mount comes back with its work")
        })
    }

    /// Whether the daemon was killed and one of its threads is stuck in the kernel. If so, sets that thread free.
    fn is_half_dead(&self) -> bool {
        let status = fs::read_to_string(self.state_dir.join(PID_FILE))
            .and_then(|pid| fs::read_to_string(format!("/proc/{pid}/status")));
        let is_zombie = status.is_ok_and(|status| status.contains("State:\tZ"));
        if is_zombie && let Err(error) = mount_points::abort(&self.root) {
            tracing::warn!("{error}");
        }
        is_zombie
    }
}

/// Returns once the mount is ready. The caller has its turn.
pub(crate) fn start_daemon(home: &Home, record: &MountRecord, first_base: Option<CommitId>) -> Result<()> {
    let (state_dir, root) = (record.state_dir(home), &record.local_root);
    // A daemon that was killed a moment ago may not have let go of its mount yet.
    section::workcopy::take_ownership(&state_dir, Duration::from_secs(10))?;
    mount_points::clear_dead(root)?;
    if record.mode == Mode::Fuse || !root.exists() {
        crate::attach::prepare_mount_point(root)?;
    }

    let log_path = state_dir.join(LOG_FILE);
    let log = OpenOptions::new().append(true).create(true).mode(0o600).open(&log_path).at(&log_path)?;
    let mut command = Command::new(std::env::current_exe().doing("finding this program")?);
    command.arg(DAEMON_COMMAND).arg(&state_dir).args(first_base.map(|base| base.to_string()));
    command.env("SECTION_HOME", home.dir()).current_dir("/").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log);
    let mut child = command.spawn().doing("starting the mount's daemon")?;
    let mut report = String::new();
    child
        .stdout
        .take()
        .map_or(Ok(0), |out| BufReader::new(out).read_line(&mut report))
        .doing("waiting for the mount")?;
    let silent = |_| {
        Err(Error::new(Code::MountFailed, "the mount's daemon ended without a word")
            .next(format!("see {}", log_path.display())))
    };
    serde_json::from_str::<Result<()>>(&report).unwrap_or_else(silent).inspect_err(|_| _ = child.wait())
}
