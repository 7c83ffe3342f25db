//! Staying awake for the next request.
//!
//! A program that has been answered usually asks again within microseconds. Waking this thread on another core for that
//! costs more than the work, and most of all in a virtual machine. So it watches for a moment before it sleeps, and
//! gives that up while it does not pay, as when every core is busy.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

const WATCH: Duration = Duration::from_micros(100);
/// At worst, one request in 2 to this power is followed by a watch in vain.
const MOST_MISSES: u32 = 6;

/// Only the thread that serves requests uses it.
#[derive(Default)]
pub(crate) struct BusyPoll {
    device: OnceLock<OwnedFd>,
    misses: AtomicU32,
    to_skip: AtomicU32,
}

impl BusyPoll {
    /// With one core there is nobody to wait for.
    pub(crate) fn start(&self, device: impl AsFd) -> std::io::Result<()> {
        if std::thread::available_parallelism()?.get() > 1 {
            let _ = self.device.set(device.as_fd().try_clone_to_owned()?);
        }
        Ok(())
    }

    /// This must come after the reply, with no lock held.
    pub(crate) fn poll(&self) {
        let Self { device, misses, to_skip } = self;
        let Some(device) = device.get() else { return };
        if to_skip.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok() {
            return;
        }
        let (began, mut watched) = (Instant::now(), [PollFd::new(device.as_fd(), PollFlags::POLLIN)]);
        while poll(&mut watched, PollTimeout::ZERO) == Ok(0) {
            if began.elapsed() > WATCH {
                let in_a_row = misses.fetch_add(1, Relaxed).min(MOST_MISSES);
                return to_skip.store((1 << in_a_row) - 1, Relaxed);
            }
        }
        misses.store(0, Relaxed);
    }
}
