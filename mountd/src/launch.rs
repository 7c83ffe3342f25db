//! Starting a working copy's daemon, and waiting for it to report.

use std::fs::{File, OpenOptions};
use std::io::{BufRead, BufReader, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use section::base::disk;
use section::base::error::Context;
use section::base::ids::CommitId;
use section::client::home::Home;
use section::client::mounts::{Mode, MountRecord};
use section::{Code, Error, Result};

use crate::daemon::LOG_FILE;
use crate::mount_points;
use crate::socket::client::{DaemonName, SILENCE_SECONDS};

/// The hidden subcommand of the running program that calls [`crate::serve`].
pub const DAEMON_COMMAND: &str = "mount-daemon";

/// This lock is held while a working copy's daemon is started or stopped.
pub(crate) fn lock_attachment(state_dir: &Path) -> Result<File> {
    disk::create_durable_dir(state_dir)?;
    let file = disk::open_private(&state_dir.join("attach.lock"))?;
    disk::lock(file, Duration::from_secs(60)).at(state_dir)?.ok_or_else(|| {
        Error::new(Code::MountBusy, "another command is attaching or detaching this working copy").next("try again")
    })
}

/// Returns once the mount is ready. The caller holds the attachment's lock.
pub(crate) fn start_daemon(home: &Home, record: &MountRecord, first_base: Option<CommitId>) -> Result<()> {
    let (state_dir, root) = (record.state_dir(home), &record.local_root);
    // A daemon that was killed a moment ago may not have let go of its mount yet.
    if section::workcopy::take_ownership(&state_dir, Duration::from_secs(20))?.is_none() {
        let message = format!("an earlier daemon or another command still has {} open", root.display());
        return Err(Error::new(Code::MountBusy, message).next("try again"));
    }
    mount_points::clear_dead(root)?;
    if record.mode == Mode::Fuse || !root.exists() {
        mount_points::prepare(root)?;
    }

    let log_path = state_dir.join(LOG_FILE);
    let log = OpenOptions::new().append(true).create(true).mode(0o600).open(&log_path).at(&log_path)?;
    // The daemon reports on a socket, because a pipe has no timeout.
    let (ours, theirs) = UnixStream::pair().doing("starting the mount's daemon")?;
    ours.set_read_timeout(Some(Duration::from_secs(SILENCE_SECONDS))).doing("starting the mount's daemon")?;
    let mut child = Command::new(std::env::current_exe().doing("finding this program")?)
        .arg(DAEMON_COMMAND)
        .arg(&state_dir)
        .args(first_base.map(|base| base.to_string()))
        .env("SECTION_HOME", home.dir())
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(OwnedFd::from(theirs))
        .stderr(log)
        .spawn()
        .doing("starting the mount's daemon")?;

    let name = DaemonName { root: root.clone(), pid: child.id().try_into().ok() };
    let failed = |what: &str| {
        Error::new(Code::MountFailed, format!("{name} {what}")).next(format!("see {}", log_path.display()))
    };
    let mut report = String::new();
    if let Err(cause) = BufReader::new(ours).read_line(&mut report) {
        // It must not mount after the caller has been told that it failed.
        let _ = child.kill();
        return Err(match cause.kind() {
            ErrorKind::WouldBlock => failed(&format!("was silent for {SILENCE_SECONDS} seconds as it started")),
            _ => Error::io("waiting for the mount", cause),
        });
    }
    let started = serde_json::from_str::<Result<()>>(&report).unwrap_or_else(|_| Err(failed("ended without a word")));
    if started.is_err() {
        let _ = child.wait();
    }
    started
}
