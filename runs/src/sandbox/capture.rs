//! An unattended command has no input and a deadline, and only the end of its output is kept.

use std::ffi::OsString;
use std::io::Read;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use section::Result;
use section::base::error::Context;
use section::base::limits::CHECK_OUTPUT_BYTES;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::{flag, low_level};

use super::Sandbox;

const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) enum Ending {
    Exit(u8),
    TimedOut,
}

/// This lets a signal end the process, but only once what it has mounted is detached.
pub(crate) struct Interruption {
    is_idle: Arc<AtomicBool>,
    signal: Arc<AtomicUsize>,
}

impl Interruption {
    pub(crate) fn watch() -> Result<Self> {
        let it = Self { is_idle: Arc::new(true.into()), signal: Arc::default() };
        for signal in [SIGHUP, SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, it.is_idle.clone()).doing("catching signals")?;
            flag::register_usize(signal, it.signal.clone(), signal as usize).doing("catching signals")?;
        }
        Ok(it)
    }

    fn pending(&self) -> Option<i32> {
        Some(self.signal.load(Ordering::SeqCst) as i32).filter(|signal| *signal != 0)
    }

    pub(crate) fn deferred<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.is_idle.store(false, Ordering::SeqCst);
        let outcome = work();
        self.is_idle.store(true, Ordering::SeqCst);
        if let Some(signal) = self.pending() {
            low_level::emulate_default_handler(signal).doing("stopping")?;
        }
        outcome
    }
}

fn tail(mut output: impl Read) -> String {
    let mut kept = Vec::new();
    while output.by_ref().take(CHECK_OUTPUT_BYTES as u64).read_to_end(&mut kept).is_ok_and(|read| read > 0) {
        kept.drain(..kept.len().saturating_sub(CHECK_OUTPUT_BYTES));
    }
    String::from_utf8_lossy(&kept).into_owned()
}

impl Sandbox {
    /// Every process in the sandbox ends with the command, and so does its output.
    pub(crate) fn capture(
        &self,
        words: &[OsString],
        timeout: Duration,
        interruption: &Interruption,
    ) -> Result<(Ending, String)> {
        self.retry_if_view_changed(|| self.capture_once(words, timeout, interruption))
    }

    fn capture_once(
        &self,
        words: &[OsString],
        timeout: Duration,
        interruption: &Interruption,
    ) -> Result<(Ending, String)> {
        let ((output, into), mut command) = (std::io::pipe().doing("making a pipe")?, self.command(words, false));
        command.stdin(Stdio::null()).stdout(into.try_clone().doing("making a pipe")?).stderr(into);
        let reading = std::thread::spawn(move || tail(output));
        let ((going, ended), began, mut was_killed) = (mpsc::channel::<()>(), Instant::now(), false);
        let status = self.start(
            command,
            move || drop(going),
            |group| {
                while ended.recv_timeout(POLL_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
                    if began.elapsed() >= timeout || interruption.pending().is_some() {
                        was_killed = true;
                        // It may have ended just now.
                        let _ = killpg(group, Signal::SIGKILL);
                    }
                }
            },
        )?;
        Ok((if was_killed { Ending::TimedOut } else { Ending::Exit(status) }, reading.join().unwrap_or_default()))
    }
}
