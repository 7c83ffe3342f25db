//! A project's git repository: how git is asked, and what it tracks and ignores.

pub(crate) mod private;

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};

use section::base::error::Context;
use section::source::ScanOptions;
use section::{Code, Error, RepoPath, Result};

/// Returns the options for a scan of `dir` that follows all of git's rules: those above it, private and global too.
pub fn scan_options(dir: &Path, no_ignore: bool) -> Result<ScanOptions> {
    let has_git = |dir: &&Path| dir.join(".git").is_file() || dir.join(".git/HEAD").exists();
    if no_ignore {
        return Ok(ScanOptions { no_ignore, ..ScanOptions::default() });
    }
    let Some(top) = dir.ancestors().find(has_git) else { return Ok(ScanOptions::default()) };
    let within = dir.strip_prefix(top).unwrap_or(dir);
    // A directory that the repository around it ignores altogether is no part of it.
    let is_ignored = || git(top).args(["check-ignore", "-q"]).arg(Path::new(".").join(within)).output();
    if top != dir && is_ignored().is_ok_and(|done| done.status.success()) {
        return Ok(ScanOptions::default());
    }
    let exclude = list(top, within, &["--others", "--ignored", "--exclude-standard", "--directory"])?;
    Ok(ScanOptions { include: list(top, within, &["--recurse-submodules"])?, exclude, ..ScanOptions::default() })
}

/// Prepares git to run at the top of a work tree. Agents can commit files there, so none of those may steer it.
///
/// Git looks for `.git` first, so started at the top it takes no committed directory for the repository. The owner's
/// settings may point at committed hooks or include a committed file, so hooks, the monitor and fetching are off.
fn git(top: &Path) -> Command {
    let mut git = Command::new("git");
    git.arg("--no-optional-locks").current_dir(top).stdin(Stdio::null());
    for setting in ["core.fsmonitor=", "core.hooksPath=/dev/null", "safe.bareRepository=explicit"] {
        git.args(["-c", setting]);
    }
    for variable in ["GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY"] {
        git.env_remove(variable);
    }
    git.env("GIT_ALLOW_PROTOCOL", "").env("GIT_NO_LAZY_FETCH", "1").env("PATH", path_outside(top));
    git
}

/// A PATH such as `./bin:/usr/bin` would find a committed program called `git`.
fn path_outside(top: &Path) -> OsString {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_outside = |dir: &Path| dir.is_absolute() && dir.canonicalize().is_ok_and(|dir| !dir.starts_with(top));
    let dirs = std::env::split_paths(&path).filter(|dir| is_outside(dir));
    // An empty PATH would mean the current directory.
    std::env::join_paths(dirs.chain(["/usr/bin".into()])).unwrap_or_else(|_| "/usr/bin".into())
}

fn output(git: &mut Command, next: &str) -> Result<Vec<u8>> {
    let done = git.output().doing("running git").map_err(|error| error.next(next))?;
    if !done.status.success() {
        let cause = String::from_utf8_lossy(&done.stderr);
        return Err(Error::new(Code::CommandFailed, format!("git failed: {}", cause.trim())).next(next));
    }
    Ok(done.stdout)
}

/// Returns the paths that `git ls-files` gives in the directory `within`, from there and in tree order.
fn list(top: &Path, within: &Path, which: &[&str]) -> Result<Vec<RepoPath>> {
    let next = "install git and check the repository, or pass `--no-ignore`";
    let mut command = git(top);
    command.args(["--literal-pathspecs", "ls-files", "-z"]).args(which);
    let mut prefix = within.as_os_str().as_encoded_bytes().to_vec();
    if !prefix.is_empty() {
        command.arg("--").arg(within);
        prefix.push(b'/');
    }
    let mut paths = Vec::new();
    for line in output(&mut command, next)?.split(|byte| *byte == 0) {
        let Some(path) = line.strip_prefix(&prefix[..]) else { continue };
        paths.extend(RepoPath::from_bytes(path.strip_suffix(b"/").unwrap_or(path)).ok().filter(|path| !path.is_root()));
    }
    paths.sort();
    Ok(paths)
}
