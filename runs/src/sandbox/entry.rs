//! The first code to run inside the sandbox. It does what bubblewrap cannot, and then becomes the command.

use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use landlock::{CompatLevel, Compatible, Ruleset, RulesetAttr, Scope};
use nix::errno::Errno;
use nix::libc;
use section::{Code, Error, Result};

use super::{INSIDE, READY_SOCKET, failed};

/// The hidden subcommand of the running program that calls [`enter_sandbox`].
pub const ENTRY_COMMAND: &str = "sandbox-entry";

/// Returns only if the command cannot start. The connection closes when it does start, and otherwise carries the error.
pub fn enter_sandbox(program: &OsStr, arguments: &[OsString], has_terminal: bool) -> ExitCode {
    if let Ok(supervisor) = UnixStream::connect(Path::new(INSIDE).join(READY_SOCKET)) {
        let Err(error) = become_command(program, arguments, has_terminal);
        let _ = serde_json::to_writer(supervisor, &error);
    }
    ExitCode::FAILURE
}

fn become_command(program: &OsStr, arguments: &[OsString], has_terminal: bool) -> Result<Infallible> {
    // Abstract sockets belong to the network, which stays the host's.
    Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .scope(Scope::AbstractUnixSocket)
        .and_then(|rules| rules.create()?.restrict_self())
        .map_err(|cause| failed(cause).next("use Linux 6.12 or later, with Landlock enabled"))?;
    nix::unistd::setsid().map_err(failed)?;
    if has_terminal {
        // SAFETY: this request takes an integer, and touches no memory.
        Errno::result(unsafe { libc::ioctl(0, libc::TIOCSCTTY, 0) }).map_err(failed)?;
    }
    // SAFETY: this closes nothing now. It keeps what the starter's shell had open from the command.
    Errno::result(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) })
        .map_err(failed)?;
    let cause = Command::new(program).args(arguments).exec();
    let program = program.to_string_lossy();
    Err(Error::new(Code::CommandFailed, format!("`{program}` cannot be run in the sandbox: {cause}"))
        .next("check its name; if it is installed in your home, let it in with `--expose PATH`"))
}
