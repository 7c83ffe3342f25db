//! Checks of what mounts and runs need from this machine. Each error's next step is the fix.

use std::sync::mpsc;
use std::time::Duration;

use section::base::error::Context;
use section::client::home::Home;
use section::client::mounts::MountRecord;
use section::config::Config;
use section::{Code, Error, Result};
use section_mountd::Handle;

use crate::hidden::hidden_paths;
use crate::runner::Runner;
use crate::sandbox::Sandbox;

const SANDBOX_LIMIT: Duration = Duration::from_secs(10);

pub fn check_fuse() -> Result<()> {
    let missing = |what: String, fix: &str| {
        Error::new(Code::MountFailed, format!("{what}, so working copies use copy mode")).next(fix)
    };
    std::fs::File::options().read(true).write(true).open("/dev/fuse").map_err(|cause| {
        missing(
            format!("/dev/fuse cannot be opened ({cause})"),
            "run `modprobe fuse`, or start the container with `--device /dev/fuse`",
        )
    })?;
    section_mountd::try_mount().map_err(|cause| {
        missing(format!("a trial mount failed ({cause})"), "install fuse3; a container needs `--cap-add SYS_ADMIN` too")
    })
}

/// Runs `true` in a sandbox.
pub fn check_sandbox(runner: &Runner<'_>, config: Option<&Config>) -> Result<()> {
    let hidden = match config {
        Some(config) => hidden_paths(runner, config, None)?,
        None => Vec::new(),
    };
    let try_true = move || {
        let fix = "install bubblewrap and util-linux, and allow user namespaces; Linux 6.12 or later is needed";
        let mut sandbox = Sandbox::new(hidden)?;
        sandbox.output_to_stderr = true;
        let status = sandbox.run_without_signals(&["true".into()]).map_err(|error| error.next(fix))?;
        if status != 0 {
            return Err(
                Error::new(Code::SandboxFailed, format!("`true` exited with {status} in the sandbox")).next(fix)
            );
        }
        Ok(())
    };
    // Hiding a mount means looking at it, which blocks while its daemon is stopped, so another thread does the work.
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new().spawn(move || sender.send(try_true())).doing("starting a thread")?;
    receiver.recv_timeout(SANDBOX_LIMIT).unwrap_or_else(|_| {
        Err(Error::new(Code::SandboxFailed, format!("the sandbox did not start within {SANDBOX_LIMIT:?}"))
            .next("resume or kill any mount's daemon that does not answer, then try again"))
    })
}

/// Checks that an attached working copy has a daemon that answers.
pub fn check_working_copy(home: &Home, copy: &MountRecord) -> Result<()> {
    if Handle::is_up(home, copy)? {
        return Ok(());
    }
    let fix = match home.runs()?.iter().find(|run| run.installation_id == copy.installation_id) {
        Some(run) => format!("resume it with `section run --name {} -- CMD`, or discard it", run.name),
        None => format!("`section commit status {}` brings it back with its work", copy.local_root.display()),
    };
    Err(Error::new(Code::MountFailed, "its daemon is gone").next(fix))
}
