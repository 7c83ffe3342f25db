//! Reaching a working copy: through its daemon, which is started again if it died, or directly if it is detached.

use std::sync::Arc;

use section::base::error::Context;
use section::client::home::Home;
use section::client::mounts::{Mode, MountRecord};
use section::diff::RequestPerformer;
use section::workcopy::WorkingCopy;
use section::workcopy::{Handler, IsCancelled};
use section::{Code, Error, Result};

use crate::cancellation::Cancellation;
use crate::launch::{lock_attachment, start_daemon};
use crate::socket::client::{DaemonClient, Failure};
use crate::socket::protocol::Message;

pub struct Handle(Route);

enum Route {
    Daemon(DaemonClient, Mode),
    Direct(Box<WorkingCopy>, Option<Arc<IsCancelled>>),
}

/// Waits until every write that has returned is in the working copy.
fn flush(daemon: &mut DaemonClient, mode: Mode) -> Result<(), Failure> {
    if mode == Mode::Copy {
        daemon.mapped_writes()?;
    } else if !daemon.barrier()? {
        // It was unmounted by hand while in use. Its daemon must make way for one that can be reached.
        let _ = daemon.exchange::<Result<()>>(&Message::Stop);
        let message = format!("{} is not mounted", daemon.name().root.display());
        return Err(Failure::Gone(Error::new(Code::MountFailed, message)));
    }
    Ok(())
}

impl Handle {
    /// Waits until every write that has returned is in the working copy, and starts its daemon again if that died.
    pub fn open(home: &Home, record: &MountRecord) -> Result<Self> {
        if !record.attached {
            return Self::direct(home, record);
        }
        if let Some(handle) = Self::through_live_daemon(home, record)? {
            return Ok(handle);
        }
        let state_dir = record.state_dir(home);
        let _lock = lock_attachment(&state_dir)?;
        // Another command may have started the daemon while this one waited for the lock.
        if let Some(handle) = Self::through_live_daemon(home, record)? {
            return Ok(handle);
        }
        if MountRecord::load(&state_dir)?.as_ref() != Some(record) {
            let message = format!("{} was detached just now", record.local_root.display());
            return Err(Error::new(Code::NotAttached, message));
        }
        start_daemon(home, record, None)?;
        Ok(Self::through_daemon(home, record)?)
    }

    /// This is like `open`, but it reads the journal itself if there is no daemon.
    pub fn open_without_mounting(home: &Home, record: &MountRecord) -> Result<Self> {
        match Self::through_live_daemon(home, record)? {
            Some(handle) => Ok(handle),
            None => Self::direct(home, record),
        }
    }

    /// Returns whether the daemon and its mount are there. A daemon that is silent or of another version is an error.
    pub fn is_up(home: &Home, record: &MountRecord) -> Result<bool> {
        let probe = || {
            let mut daemon = DaemonClient::connect(&record.state_dir(home), &record.local_root)?;
            Ok(record.mode == Mode::Copy || daemon.is_mounted()?)
        };
        match probe() {
            Err(Failure::Gone(_)) => Ok(false),
            outcome => Ok(outcome?),
        }
    }

    /// Brings the mount back if its daemon died.
    pub fn revive(home: &Home, record: &MountRecord) -> Result<()> {
        if !Self::is_up(home, record)? {
            Self::open(home, record)?;
        }
        Ok(())
    }

    /// Makes a running mount show a change of rights now, and not at its daemon's next look.
    pub fn follow_rights(home: &Home, record: &MountRecord) -> Result<()> {
        let mut daemon = DaemonClient::connect(&record.state_dir(home), &record.local_root)?;
        Ok(daemon.exchange(&Message::FollowRights)?)
    }

    fn through_daemon(home: &Home, record: &MountRecord) -> Result<Self, Failure> {
        let mut daemon = DaemonClient::connect(&record.state_dir(home), &record.local_root)?;
        if record.mode == Mode::Fuse {
            flush(&mut daemon, record.mode)?;
        }
        Ok(Self(Route::Daemon(daemon, record.mode)))
    }

    fn through_live_daemon(home: &Home, record: &MountRecord) -> Result<Option<Self>> {
        match Self::through_daemon(home, record) {
            Ok(handle) => Ok(Some(handle)),
            Err(Failure::Gone(_)) => Ok(None),
            Err(Failure::Unusable(error)) => Err(error),
        }
    }

    fn direct(home: &Home, record: &MountRecord) -> Result<Self> {
        let copy = WorkingCopy::open(home, record.clone(), None)?;
        Ok(Self(Route::Direct(Box::new(copy), None)))
    }

    /// Waits for the writes made since the handle was opened. This fails if the daemon that it was opened on has died,
    /// even if another has taken its place.
    pub fn flush(&mut self) -> Result<()> {
        if let Route::Daemon(daemon, mode) = &mut self.0 {
            flush(daemon, *mode)?;
        }
        Ok(())
    }

    /// In copy mode, a daemon's status relies on the changes that it was notified of. This makes it look at every file.
    pub fn rescan(&mut self) -> Result<()> {
        match &mut self.0 {
            Route::Daemon(daemon, Mode::Copy) => daemon.exchange(&Message::Rescan)?,
            _ => Ok(()),
        }
    }

    /// Once `cancellation` is cancelled, the request in progress stops if it still can, and no later one is performed.
    pub fn cancel_by(&mut self, cancellation: &Cancellation) -> Result<()> {
        match &mut self.0 {
            Route::Daemon(daemon, _) => cancellation.pass_on_to(daemon.stream()).at(&daemon.name().root)?,
            Route::Direct(_, is_cancelled) => *is_cancelled = Some(cancellation.as_check()),
        }
        Ok(())
    }

    pub fn perform<R: Handler>(&mut self, request: R) -> Result<R::Reply> {
        match &mut self.0 {
            Route::Daemon(daemon, _) => daemon.exchange(&Message::Request(request.into()))?,
            Route::Direct(copy, is_cancelled) => copy.perform_cancellable(request, is_cancelled.clone()),
        }
    }
}

impl RequestPerformer for Handle {
    fn perform<R: Handler>(&mut self, request: R) -> Result<R::Reply> {
        Handle::perform(self, request)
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
