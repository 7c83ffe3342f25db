//! Runs one command in bubblewrap, with the caller's terminal and signals, or does not run it at all.

mod capture;
mod entry;
mod environment;
mod terminal;
mod toolchains;
mod view;

use std::ffi::OsString;
use std::io::Read;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, killpg};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Pid;
use section::base::disk;
use section::base::error::Context;
use section::{Code, Error, Result};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use signal_hook::iterator::Signals;

pub(crate) use self::capture::{Ending, Interruption};
pub use self::entry::{ENTRY_COMMAND, enter_sandbox};
use self::environment::Environment;
use self::terminal::Terminal;
use self::view::View;

/// The sandbox sees what Section gives it at this path.
pub(crate) const INSIDE: &str = "/run/section";
/// The first code inside the sandbox connects to this, to say that the command is starting.
const READY_SOCKET: &str = "ready";
const MOST_RETRIES: u32 = 3;

pub(crate) struct Sandbox {
    pub(crate) view: View,
    pub(crate) environment: Environment,
    pub(crate) directory: PathBuf,
    /// This keeps standard output for Section's own report.
    pub(crate) output_to_stderr: bool,
    /// This directory is shown at [`INSIDE`].
    given: tempfile::TempDir,
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::new(Code::SandboxFailed, format!("the sandbox cannot start, so nothing was run: {cause}"))
}

/// `parent` must be one that no sandbox sees, which TMPDIR may not be.
pub(crate) fn scratch_dir(parent: &str) -> Result<tempfile::TempDir> {
    use std::os::unix::fs::PermissionsExt;
    tempfile::Builder::new()
        .prefix("section-run-")
        .permissions(PermissionsExt::from_mode(0o700))
        .tempdir_in(parent)
        .at(parent)
}

impl Sandbox {
    pub(crate) fn new(hidden: Vec<PathBuf>) -> Result<Self> {
        let environment = Environment::allowed();
        let (mut view, given) = (View::of_host(&environment.home, hidden)?, scratch_dir("/tmp")?);
        for path in toolchains::find(&environment.home, |path| view.hides(path)) {
            view.show(&path, &path, false);
        }
        view.show(given.path(), Path::new(INSIDE), false);
        let mut sandbox = Self { view, environment, directory: "/".into(), output_to_stderr: false, given };
        sandbox.give(&std::env::current_exe().doing("finding this program")?, "bin/section")?;
        Ok(sandbox)
    }

    /// Returns the host's side of a path beneath [`INSIDE`].
    pub(crate) fn given(&self, name: impl AsRef<Path>) -> PathBuf {
        self.given.path().join(name)
    }

    /// Shows a file or a directory, read-only, beneath [`INSIDE`].
    pub(crate) fn give(&mut self, source: &Path, name: impl AsRef<Path>) -> Result<()> {
        let point = self.given(&name);
        disk::create_private_dir(if source.is_dir() { &point } else { point.parent().unwrap_or(&point) })?;
        if !source.is_dir() {
            disk::open_private(&point)?;
        }
        self.view.show(source, &Path::new(INSIDE).join(name), false);
        Ok(())
    }

    fn command(&self, words: &[OsString], has_terminal: bool) -> Command {
        // Bubblewrap alone would let in what the host mounts later, such as another agent's working copy.
        let mut command = Command::new("unshare");
        command.args(["--user", "--map-current-user", "--mount", "--propagation", "private", "bwrap"]);
        command.args(["--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]);
        command.args(["--cap-drop", "ALL", "--die-with-parent", "--new-session"]);
        command.args(self.view.arguments()).arg("--chdir").arg(&self.directory);
        command.args(self.environment.arguments());
        command.arg("--").arg(Path::new(INSIDE).join("bin/section")).arg(ENTRY_COMMAND);
        if has_terminal {
            command.arg("--terminal");
        }
        command.arg("--").args(words);
        // In its own group, it is not ended by a signal that is meant for the command.
        command.env_clear().envs(self.environment.variables()).current_dir("/").process_group(0);
        if self.output_to_stderr {
            command.stdout(Stdio::from(std::io::stderr()));
        }
        command
    }

    /// Passes this process's terminal and signals on to the command, and returns its exit status as a shell would.
    pub(crate) fn run(&self, words: &[OsString]) -> Result<u8> {
        self.retry_if_view_changed(|| self.run_once(words))
    }

    /// Bubblewrap gives up if a path that it was to hide has just been removed. Nothing has run by then.
    fn retry_if_view_changed<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        for _ in 0..MOST_RETRIES {
            let view = self.view.arguments();
            match attempt() {
                Err(error) if error.code() == Code::SandboxFailed && self.view.arguments() != view => {}
                outcome => return outcome,
            }
            let ready_socket = self.given(READY_SOCKET);
            std::fs::remove_file(&ready_socket).at(&ready_socket)?;
        }
        attempt()
    }

    fn run_once(&self, words: &[OsString]) -> Result<u8> {
        let mut signals =
            Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH]).doing("catching signals")?;
        let stop_signals = signals.handle();
        let mut terminal = if self.output_to_stderr { None } else { Terminal::open().doing("opening a terminal")? };
        let mut command = self.command(words, terminal.is_some());
        if let Some(terminal) = &mut terminal {
            terminal.connect(&mut command).doing("opening a terminal")?;
        }
        self.start(
            command,
            move || stop_signals.close(),
            |group| {
                for signal in signals.forever() {
                    match (&terminal, Signal::try_from(signal)) {
                        (Some(terminal), Ok(Signal::SIGWINCH)) => terminal.copy_size(),
                        (_, Ok(signal)) => _ = killpg(group, signal),
                        (_, Err(_)) => {}
                    }
                }
            },
        )
    }

    /// This is like `run`, but signals keep their usual effect on this process, and the sandbox dies with it.
    pub(crate) fn run_without_signals(&self, words: &[OsString]) -> Result<u8> {
        self.retry_if_view_changed(|| self.start(self.command(words, false), || {}, |_| {}))
    }

    /// `supervise` is given the command's process group, and must return once `ended` has been called.
    fn start(&self, mut command: Command, ended: impl FnOnce() + Send, supervise: impl FnOnce(Pid)) -> Result<u8> {
        let ready_socket = self.given(READY_SOCKET);
        let listener = UnixListener::bind(&ready_socket).at(&ready_socket)?;
        let mut child = command.spawn().map_err(|cause| failed(format_args!("`unshare`: {cause}")))?;
        drop(command);
        std::thread::scope(|threads| {
            let waiting = threads.spawn(|| {
                let status = child.wait();
                // This ends the wait below if the sandbox died before it could connect.
                let _ = UnixStream::connect(&ready_socket);
                ended();
                status
            });
            let started = wait_until_ready(&listener);
            drop(listener);
            if let Ok(group) = started {
                supervise(group);
            }
            let status =
                waiting.join().map_err(|_| failed("it was lost track of"))?.doing("waiting for the command")?;
            started?;
            Ok(status.code().unwrap_or(128 + status.signal().unwrap_or_default()) as u8)
        })
    }
}

/// Waits for [`enter_sandbox`], which gives the command's process id or the reason that it did not start.
fn wait_until_ready(listener: &UnixListener) -> Result<Pid> {
    let (mut caller, mut said) = (listener.accept().map_err(failed)?.0, Vec::new());
    let pid = Pid::from_raw(getsockopt(&caller, sockopt::PeerCredentials).map_err(failed)?.pid());
    if pid == Pid::this() {
        return Err(failed("bubblewrap is missing, or gave up"));
    }
    caller.read_to_end(&mut said).map_err(failed)?;
    if said.is_empty() { Ok(pid) } else { Err(serde_json::from_slice(&said).map_err(failed)?) }
}
