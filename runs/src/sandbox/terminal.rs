//! A terminal of the run's own, relayed to the user's. The real one never controls the command, which therefore
//! cannot type into it.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::process::Command;
use std::thread::JoinHandle;

use nix::libc;
use nix::pty::{OpenptyResult, Winsize, openpty};
use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use nix::unistd::{getpgrp, tcgetpgrp};

pub(crate) struct Terminal {
    ours: File,
    theirs: Option<OwnedFd>,
    settings: Termios,
    output: Option<JoinHandle<io::Result<u64>>>,
}

impl Terminal {
    /// Returns `None` in a pipeline, and in the background.
    pub(crate) fn open() -> io::Result<Option<Self>> {
        if !io::stdout().is_terminal() || tcgetpgrp(io::stdin()) != Ok(getpgrp()) {
            return Ok(None);
        }
        let settings = tcgetattr(io::stdin())?;
        let OpenptyResult { master, slave } = openpty(None, &settings)?;
        // The copies, unlike the originals, close when a program is started.
        let terminal =
            Self { ours: master.try_clone()?.into(), theirs: Some(slave.try_clone()?), settings, output: None };
        terminal.copy_size();
        Ok(Some(terminal))
    }

    pub(crate) fn connect(&mut self, command: &mut Command) -> io::Result<()> {
        let theirs = self.theirs.take().ok_or(io::ErrorKind::NotConnected)?;
        command.stdin(theirs.try_clone()?).stdout(theirs.try_clone()?);
        if io::stderr().is_terminal() {
            command.stderr(theirs);
        }
        let mut raw = self.settings.clone();
        cfmakeraw(&mut raw);
        tcsetattr(io::stdin(), SetArg::TCSADRAIN, &raw)?;
        let relay = |mut from: File, mut to: File| std::thread::spawn(move || io::copy(&mut from, &mut to));
        relay(io::stdin().as_fd().try_clone_to_owned()?.into(), self.ours.try_clone()?);
        self.output = Some(relay(self.ours.try_clone()?, io::stdout().as_fd().try_clone_to_owned()?.into()));
        Ok(())
    }

    pub(crate) fn copy_size(&self) {
        let mut size = Winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: both requests take a pointer to one `winsize`, which outlives them.
        unsafe {
            if libc::ioctl(libc::STDIN_FILENO, libc::TIOCGWINSZ, &raw mut size) == 0 {
                libc::ioctl(self.ours.as_raw_fd(), libc::TIOCSWINSZ, &raw const size);
            }
        }
    }
}

impl Drop for Terminal {
    /// The output ends when the last process in the sandbox has.
    fn drop(&mut self) {
        let _ = self.output.take().map(JoinHandle::join);
        let _ = tcsetattr(io::stdin(), SetArg::TCSADRAIN, &self.settings);
    }
}
