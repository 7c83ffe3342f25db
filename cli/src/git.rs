//! A project's git repository: what it tracks and ignores, and a private stand-in for it.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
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
fn git(dir: &Path) -> Command {
    let mut git = Command::new("git");
    git.args(["--no-optional-locks", "-c", "core.fsmonitor=false", "-c", "safe.directory=*"])
        .current_dir(dir)
        .stdin(Stdio::null());
    git.env_remove("GIT_DIR").env_remove("GIT_WORK_TREE").env_remove("GIT_INDEX_FILE");
    git
}

fn output(git: &mut Command, next: &str) -> Result<Vec<u8>> {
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

/// The directories that hold the history behind a `.git`, which in a worktree or a submodule is only a pointer.
pub fn storage_of(dot_git: PathBuf) -> Vec<PathBuf> {
    let pointed_at = dot_git.parent().filter(|_| dot_git.is_file()).and_then(|dir| Repository::of(dir).ok());
    pointed_at.map_or_else(|| vec![dot_git], |it| vec![it.own, it.common])
}

/// A run's private `.git`. The agent may have put anything in it, so git is never run there from outside.
pub struct Fork {
    pub dir: PathBuf,
}

impl Fork {
    pub fn has_objects(&self) -> bool {
        let names = |dir| fs::read_dir(self.dir.join(dir)).into_iter().flatten().flatten().map(|it| it.file_name());
        names("objects").any(|name| name != "info" && name != "pack") || names("objects/pack").next().is_some()
    }

    /// Staging makes objects too, but only a ref that moves is logged.
    pub fn has_commits(&self) -> bool {
        self.has_objects() && ["logs", "reftable"].iter().any(|name| self.dir.join(name).exists())
    }
}

pub struct Repository {
    top: PathBuf,
    /// These differ in a worktree.
    own: PathBuf,
    common: PathBuf,
}

const CHECK: &str = "check that `git status` works in the project";

impl Repository {
    pub fn of(top: &Path) -> Result<Self> {
        let said = output(git(top).args(["rev-parse", "--git-dir", "--git-common-dir"]), CHECK)?;
        let mut dirs = said.split(|byte| *byte == b'\n').map(|line| top.join(OsStr::from_bytes(line)));
        Ok(Self { top: top.to_owned(), own: dirs.next().unwrap_or_default(), common: dirs.next().unwrap_or_default() })
    }

    pub fn objects(&self) -> PathBuf {
        self.common.join("objects")
    }

    /// Makes a `.git` with the same refs and index, which borrows the objects from `objects`. It gets no remote, hook
    /// or setting but the user's name: those may hold secrets.
    pub fn fork(&self, private: &Path, objects: &Path) -> Result<()> {
        output(git(&self.top).args(["clone", "-q", "--mirror", "--shared", "--template=", "."]).arg(private), CHECK)?;
        let configure =
            |words: &[&str]| output(git(private).args(["config", "--file", "config"]).args(words), CHECK).map(drop);
        configure(&["--remove-section", "remote.origin"]).and_then(|()| configure(&["core.bare", "false"]))?;
        // This fails where no name is set.
        let user =
            output(git(&self.top).args(["config", "--get-regexp", r"^user\.(name|email)$"]), CHECK).unwrap_or_default();
        String::from_utf8_lossy(&user)
            .lines()
            .filter_map(|line| line.split_once(' '))
            .try_for_each(|(key, value)| configure(&["--", key, value]))?;
        let copy = || {
            fs::write(private.join("objects/info/alternates"), objects.as_os_str().as_bytes())?;
            for entry in fs::read_dir(&self.own)? {
                let name = entry?.file_name();
                if name == "index" || name.as_bytes().starts_with(b"sharedindex.") {
                    fs::copy(self.own.join(&name), private.join(&name))?;
                }
            }
            fs::create_dir_all(private.join("info"))?;
            let exclude =
                section::base::disk::if_exists(fs::read(self.common.join("info/exclude")))?.unwrap_or_default();
            fs::write(private.join("info/exclude"), [&exclude[..], b"\n/.section/\n"].concat())
        };
        copy().at(private)
    }
}
