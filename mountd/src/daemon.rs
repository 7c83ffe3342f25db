//! The daemon's life: mount, say so, serve the kernel and the socket, and leave the journal durable.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crossbeam_channel::RecvTimeoutError;
use fuser::{INodeNo, MountOption, Notifier, Session, SessionACL};
use nix::sys::signal::{SigSet, Signal};
use parking_lot::Mutex;
use section::api::working_copy::AnyRequest;
use section::base::error::Context;
use section::base::ids::CommitId;
use section::client::home::Home;
use section::client::mounts::{Mode, MountRecord};
use section::workcopy::IsCancelled;
use section::workcopy::WorkingCopy;
use section::workcopy::table::Invalidation;
use section::{Code, Error, Result};

use crate::adapter::Adapter;
use crate::socket::protocol::{HEARTBEAT, HEARTBEAT_INTERVAL};
use crate::socket::server::{MessageHandler, STACK_BYTES, Server, SocketKind};
use crate::{marker, mount_points};

/// An error has this detail if copy mode would avoid it.
pub const NO_FUSE: &str = "no_fuse";
const PID_FILE: &str = "daemon.pid";
pub(crate) const LOG_FILE: &str = "daemon.log";
const LOG_BYTES: u64 = 1 << 20;

struct Daemon {
    copy: Arc<WorkingCopy>,
    /// This is `None` in copy mode.
    kernel: Option<Notifier>,
    mapped_writes: Arc<AtomicU64>,
    /// The base that `root.json` may be cached with. It is locked while the kernel is told of changes, so that no
    /// reply overtakes those.
    announced: Mutex<Option<CommitId>>,
}

/// Reports on standard output, as one JSON `Result`, whether the mount is ready. Returns only if it is not.
pub fn serve(state_dir: &Path, first_base: Option<CommitId>) -> Error {
    // SAFETY: nothing has been opened yet, so these descriptors are all inherited and owned by no Rust value. Keeping
    // them would hold open whatever pipes and locks the starting shell had.
    unsafe { nix::libc::syscall(nix::libc::SYS_close_range, 3, u32::MAX, 0) };
    // This fails only for a process group's leader, which is as detached as it needs to be.
    let _ = nix::unistd::setsid();
    let stops = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP].into_iter().collect::<SigSet>();
    let blocked = stops.thread_block().doing("blocking signals");
    let started = blocked.and_then(|()| with_heartbeats(|| start(state_dir, first_base)));
    let report = serde_json::to_string(&started.as_ref().map(drop)).unwrap_or_default();
    // The starter may be gone already; the mount is of use without it.
    let _ = writeln!(io::stdout(), "{report}");
    let (daemon, session, servers) = match started {
        Ok(started) => started,
        Err(error) => return error,
    };

    for server in servers.clone() {
        daemon.spawn(move |daemon| server.serve(daemon));
    }
    daemon.spawn(move |_| {
        loop {
            std::thread::sleep(HEARTBEAT_INTERVAL);
            for server in &servers {
                server.send_heartbeats();
            }
        }
    });
    let log = state_dir.join(LOG_FILE);
    daemon.spawn(move |daemon| daemon.maintain(&log));
    let Some(session) = session else {
        let _ = stops.wait();
        daemon.exit()
    };
    daemon.spawn(move |daemon| {
        if stops.wait().is_ok() {
            // Unmounting ends the session below. With files still open it does not, and they get a moment to close.
            mount_points::unmount_lazily(&daemon.copy.record.local_root)
                .unwrap_or_else(|error| tracing::warn!("{error}"));
            std::thread::sleep(Duration::from_secs(2));
            daemon.exit();
        }
    });
    if let Err(error) = session.run() {
        tracing::error!("the session ended: {error}");
    }
    daemon.exit()
}

/// Starting can take long, as when copy mode writes a large tree out, so the starter is sent heartbeats meanwhile.
fn with_heartbeats<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (working, done) = crossbeam_channel::bounded::<()>(0);
    let beat = move || {
        while done.recv_timeout(HEARTBEAT_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            let mut out = io::stdout().lock();
            // The starter may be gone already.
            let _ = out.write_all(HEARTBEAT).and_then(|()| out.flush());
        }
    };
    let beating = std::thread::Builder::new().spawn(beat).doing("starting a thread")?;
    let outcome = work();
    drop(working);
    let _ = beating.join();
    outcome
}

/// The daemon, its FUSE session unless it is in copy mode, and its two sockets.
type Started = (Arc<Daemon>, Option<Session<Adapter>>, [Arc<Server>; 2]);

fn start(state_dir: &Path, first_base: Option<CommitId>) -> Result<Started> {
    let record = MountRecord::load(state_dir)?
        .ok_or_else(|| Error::new(Code::NotAttached, "there is no working copy to serve"))?;
    let copy = Arc::new(WorkingCopy::open(&Home::locate()?, record, first_base)?);
    std::fs::write(state_dir.join(PID_FILE), std::process::id().to_string()).at(state_dir)?;
    // The mount is of use for local work even while the authority is away.
    copy.maintain().unwrap_or_else(|error| tracing::warn!("{error}"));

    let (mapped_writes, base) = (Arc::<AtomicU64>::default(), copy.table().base());
    let session = match copy.record.mode {
        Mode::Fuse => {
            Some(mount(Adapter::new(copy.clone(), state_dir.to_owned(), mapped_writes.clone()), &copy.record)?)
        }
        Mode::Copy => {
            copy.settle()?;
            marker::write(&copy.record, base)?;
            None
        }
    };
    let kernel = session.as_ref().map(Session::notifier);
    let bind = |kind| Server::bind(state_dir, kind).at(state_dir);
    let servers = [bind(SocketKind::Agent)?, bind(SocketKind::Full)?];
    Ok((Arc::new(Daemon { kernel, mapped_writes, copy, announced: Mutex::new(base) }), session, servers))
}

fn mount(adapter: Adapter, record: &MountRecord) -> Result<Session<Adapter>> {
    let mut config = fuser::Config::default();
    config.mount_options = vec![
        MountOption::FSName(format!("section-{}", record.fs_name)),
        MountOption::Subtype("section".to_owned()),
        MountOption::DefaultPermissions,
        MountOption::NoAtime,
        if record.at.is_some() { MountOption::RO } else { MountOption::RW },
    ];
    config.acl = if record.allow_other { SessionACL::All } else { SessionACL::Owner };
    let busy_poll = adapter.busy_poll.clone();
    let session = Session::new(adapter, &record.local_root, &config).map_err(|cause| {
        Error::new(Code::MountFailed, format!("{} cannot be mounted: {cause}", record.local_root.display()))
            .with(NO_FUSE, true)
    })?;
    busy_poll.start(&session).doing("starting the mount")?;
    Ok(session)
}

/// Mounts an empty filesystem for a moment, to see whether this machine allows it.
pub fn try_mount() -> io::Result<()> {
    struct Empty;
    impl fuser::Filesystem for Empty {}
    let dir = tempfile::tempdir()?;
    Session::new(Empty, dir.path(), &fuser::Config::default()).map(drop)
}

impl Daemon {
    fn spawn(self: &Arc<Self>, task: impl FnOnce(&Arc<Self>) + Send + 'static) {
        let daemon = self.clone();
        if let Err(error) = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || task(&daemon)) {
            tracing::error!("a thread cannot be started: {error}");
        }
    }

    fn maintain(&self, log: &Path) {
        let mut last_failure = None;
        loop {
            std::thread::sleep(Duration::from_secs(1));
            let failure = self.copy.maintain().err().map(|error| error.to_string());
            if failure != last_failure
                && let Some(error) = &failure
            {
                tracing::warn!("{error}");
            }
            last_failure = failure;
            self.invalidate();
            if log.metadata().is_ok_and(|log| log.len() > LOG_BYTES) {
                // On a full disk the older part is given up.
                let _ = std::fs::copy(log, log.with_extension("log.1"));
                let _ = std::fs::write(log, "");
            }
        }
    }

    /// The kernel may have to wait for a request in flight before it can forget, so the table is not held meanwhile.
    fn invalidate(&self) {
        let mut announced = self.announced.lock();
        let (mut stale, base) = {
            let mut table = self.copy.table();
            (table.take_invalidations(), table.base())
        };
        let has_moved = std::mem::replace(&mut *announced, base) != base;
        let Some(kernel) = &self.kernel else {
            let written = if has_moved { marker::write(&self.copy.record, base) } else { Ok(()) };
            return written.unwrap_or_else(|error| tracing::warn!("{error}"));
        };
        if has_moved {
            stale.push(Invalidation::Listing(marker::FILE));
        }
        for stale in stale {
            let told = match &stale {
                Invalidation::Entry(dir, name) => kernel.inval_entry(INodeNo(dir.0), OsStr::from_bytes(name)),
                Invalidation::Listing(ino) => kernel.inval_inode(INodeNo(ino.0), 0, 0),
                Invalidation::Attr(ino) => kernel.inval_inode(INodeNo(ino.0), -1, 0),
            };
            told.unwrap_or_else(|error| tracing::warn!("the kernel may still cache {stale:?}: {error}"));
        }
    }

    fn exit(&self) -> ! {
        self.stop(&|_| {})
    }
}

impl MessageHandler for Daemon {
    fn mapped_writes(&self) -> u64 {
        self.mapped_writes.load(Ordering::SeqCst)
    }

    fn perform(&self, request: AnyRequest, is_cancelled: Arc<IsCancelled>) -> serde_json::Result<Vec<u8>> {
        let reply = self.copy.answer(request, Some(is_cancelled));
        self.invalidate();
        reply
    }

    fn follow_rights(&self) {
        // The maintenance thread logs a failure that lasts.
        let _ = self.copy.maintain();
        self.invalidate();
    }

    fn rescan(&self) -> Result<()> {
        self.copy.settle()
    }

    /// Keeps the table locked to the end, so that nothing is acknowledged after the last sync.
    fn stop(&self, reply: &dyn Fn(&Result<()>)) -> ! {
        // What cannot be taken in stays in the directory.
        self.copy.settle().unwrap_or_else(|error| tracing::warn!("{error}"));
        let mut table = self.copy.table();
        let closed = table.close();
        reply(&closed);
        if let Err(error) = closed {
            tracing::error!("{error}");
            std::process::exit(1);
        }
        std::process::exit(0)
    }
}
