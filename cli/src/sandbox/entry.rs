//! The first code to run inside the sandbox. It does what bubblewrap cannot, and then becomes the command.

use std::convert::Infallible;
use std::ffi::OsString;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use clap::Args;
use landlock::{CompatLevel, Compatible, Ruleset, RulesetAttr, Scope};
use nix::errno::Errno;
use nix::libc;
use section::{Code, Error, Result};

use super::{DOOR, INSIDE, failed};

pub const ENTRY_COMMAND: &str = "sandbox-entry";

#[derive(Args)]
pub struct Entry {
    #[arg(long)]
    terminal: bool,
    program: OsString,
    arguments: Vec<OsString>,
}

impl Entry {
    /// The connection closes when the command starts, and otherwise carries the error.
    pub fn run(self) -> ExitCode {
        if let Ok(door) = UnixStream::connect(Path::new(INSIDE).join(DOOR)) {
            let Err(error) = self.become_command();
            let _ = serde_json::to_writer(door, &error);
        }
        ExitCode::FAILURE
    }

    fn become_command(self) -> Result<Infallible> {
        // Abstract sockets belong to the network, which stays the host's.
        Ruleset::default()
            .set_compatibility(CompatLevel::HardRequirement)
            .scope(Scope::AbstractUnixSocket)
            .and_then(|rules| rules.create()?.restrict_self())
            .map_err(|cause| failed(cause).next("use Linux 6.12 or later, with Landlock enabled"))?;
        nix::unistd::setsid().map_err(failed)?;
        if self.terminal {
            // SAFETY: this request takes an integer, and touches no memory.
            Errno::result(unsafe { libc::ioctl(0, libc::TIOCSCTTY, 0) }).map_err(failed)?;
        }
        // SAFETY: this closes nothing now. It keeps what the starter's shell had open from the command.
        Errno::result(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) })
            .map_err(failed)?;
        let cause = Command::new(&self.program).args(&self.arguments).exec();
        let program = self.program.to_string_lossy();
        Err(Error::new(Code::CommandFailed, format!("`{program}` cannot be run in the sandbox: {cause}"))
            .next("check its name; if it is installed in your home, let it in with `--expose PATH`"))
    }
}
