//! A command that nobody attends: it has no input and a deadline, and only the end of its output is kept.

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

const GLANCE: Duration = Duration::from_millis(50);

pub enum Ending {
    Exit(u8),
    TimedOut,
}

/// Lets a signal end this process, but only once what it has mounted is put away.
pub struct Interruption {
    is_idle: Arc<AtomicBool>,
    signal: Arc<AtomicUsize>,
}

impl Interruption {
    pub fn watch() -> Result<Self> {
        let it = Self { is_idle: Arc::new(true.into()), signal: Arc::default() };
        for signal in [SIGHUP, SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, it.is_idle.clone())
                .and_then(|_| flag::register_usize(signal, it.signal.clone(), signal as usize))
                .doing("catching signals")?;
        }
        Ok(it)
    }

    fn pending(&self) -> Option<i32> {
        Some(self.signal.load(Ordering::SeqCst) as i32).filter(|signal| *signal != 0)
    }

    pub fn deferred<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.is_idle.store(false, Ordering::SeqCst);
        let outcome = work();
        self.is_idle.store(true, Ordering::SeqCst);
        self.pending().map_or(Ok(()), low_level::emulate_default_handler).doing("stopping").and(outcome)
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
    pub fn capture(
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
                while ended.recv_timeout(GLANCE) == Err(mpsc::RecvTimeoutError::Timeout) {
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
