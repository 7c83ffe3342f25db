//! A project's git repository: how git is asked, and what it tracks and ignores.

use std::path::Path;
use std::process::{Command, Stdio};

use section::base::error::Context;
use section::source::ScanOptions;
use section::{Code, Error, RepoPath, Result};

/// Goes by all of git's rules: those above the directory, private and global too.
pub fn scan_options(dir: &Path, no_ignore: bool) -> Result<ScanOptions> {
    let is_repository = |dir: &Path| dir.join(".git").is_file() || dir.join(".git/HEAD").exists();
    if no_ignore || !dir.ancestors().any(is_repository) {
        return Ok(ScanOptions { no_ignore, ..ScanOptions::default() });
    }
    // A directory that the repository around it ignores altogether is no part of it.
    if !is_repository(dir) && git(dir).args(["check-ignore", "-q", "."]).status().is_ok_and(|status| status.success()) {
        return Ok(ScanOptions::default());
    }
    let exclude = list(dir, &["--others", "--ignored", "--exclude-standard", "--directory"])?;
    Ok(ScanOptions { no_ignore, include: list(dir, &["--recurse-submodules"])?, exclude, ..ScanOptions::default() })
}

/// Asking must not run the repository's hooks, write to it, or be pointed at another.
pub fn git(dir: &Path) -> Command {
    let mut git = Command::new("git");
    git.args(["--no-optional-locks", "-c", "core.fsmonitor=false", "-c", "safe.directory=*"])
        .current_dir(dir)
        .stdin(Stdio::null());
    git.env_remove("GIT_DIR").env_remove("GIT_WORK_TREE").env_remove("GIT_INDEX_FILE");
    git
}

pub fn output(git: &mut Command, next: &str) -> Result<Vec<u8>> {
    let done = git.output().doing("running git").map_err(|error| error.next(next))?;
    if !done.status.success() {
        let cause = String::from_utf8_lossy(&done.stderr);
        return Err(Error::new(Code::CommandFailed, format!("git failed: {}", cause.trim())).next(next));
    }
    Ok(done.stdout)
}

fn list(dir: &Path, which: &[&str]) -> Result<Vec<RepoPath>> {
    let next = "install git and check the repository, or pass `--no-ignore`";
    let listed = output(git(dir).args(["ls-files", "-z"]).args(which), next)?;
    let names = listed.split(|byte| *byte == 0).map(|path| path.strip_suffix(b"/").unwrap_or(path));
    let mut paths: Vec<RepoPath> =
        names.filter_map(|path| RepoPath::from_bytes(path).ok()).filter(|path| !path.is_root()).collect();
    paths.sort();
    Ok(paths)
}
