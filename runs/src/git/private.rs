//! A run's private stand-in for the project's git repository.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use section::Result;
use section::base::error::Context;
use section::client::home::Home;
use section::client::runs::Run;

use super::{git, output};

/// Returns the directories that hold the history behind a `.git`, which in a worktree or a submodule is only a pointer.
pub(crate) fn storage_of(dot_git: PathBuf) -> Vec<PathBuf> {
    if dot_git.is_file()
        && let Some(top) = dot_git.parent()
        && let Ok(repository) = Repository::of(top)
    {
        return vec![repository.own, repository.common];
    }
    vec![dot_git]
}

/// A run's private `.git`. The agent may have put anything in it, so git is never run there from outside.
pub(crate) struct PrivateGit {
    pub(crate) dir: PathBuf,
}

impl PrivateGit {
    pub(crate) fn of(home: &Home, run: &Run) -> Self {
        Self { dir: home.run_dir(&run.name).join("git") }
    }

    pub(crate) fn has_objects(&self) -> bool {
        let names = |dir| fs::read_dir(self.dir.join(dir)).into_iter().flatten().flatten().map(|it| it.file_name());
        names("objects").any(|name| name != "info" && name != "pack") || names("objects/pack").next().is_some()
    }

    /// Staging makes objects too, but only a ref that moves is logged.
    pub(crate) fn has_commits(&self) -> bool {
        self.has_objects() && ["logs", "reftable"].iter().any(|name| self.dir.join(name).exists())
    }
}

pub(crate) struct Repository {
    top: PathBuf,
    /// In a worktree, its own git directory differs from the common one.
    own: PathBuf,
    common: PathBuf,
}

const NEXT_STEP: &str = "check that `git status` works in the project";

impl Repository {
    pub(crate) fn of(top: &Path) -> Result<Self> {
        let said = output(git(top).args(["rev-parse", "--git-dir", "--git-common-dir"]), NEXT_STEP)?;
        let mut dirs = said.split(|byte| *byte == b'\n').map(|line| top.join(OsStr::from_bytes(line)));
        Ok(Self { top: top.to_owned(), own: dirs.next().unwrap_or_default(), common: dirs.next().unwrap_or_default() })
    }

    pub(crate) fn objects(&self) -> PathBuf {
        self.common.join("objects")
    }

    /// Makes a `.git` with the same refs and index, which borrows the objects from `objects`. It gets no remote, hook
    /// or setting but the user's name: those may hold secrets.
    pub(crate) fn clone_into(&self, private: &Path, objects: &Path) -> Result<()> {
        let clone = ["-c", "clone.defaultRemoteName=origin", "clone", "-q", "--mirror", "--shared", "--template=", "."];
        output(git(&self.top).env("GIT_ALLOW_PROTOCOL", "file").args(clone).arg(private), NEXT_STEP)?;
        // Of a shallow repository git makes a pack, despite `--shared`.
        section::base::disk::remove_tree(&private.join("objects/pack"))?;
        let configure = |words: &[&str]| {
            output(git(&self.top).args(["config", "--file"]).arg(private.join("config")).args(words), NEXT_STEP)
                .map(drop)
        };
        configure(&["--remove-section", "remote.origin"])?;
        configure(&["core.bare", "false"])?;
        // This fails where no name is set.
        let user = output(git(&self.top).args(["config", "--get-regexp", r"^user\.(name|email)$"]), NEXT_STEP)
            .unwrap_or_default();
        for (key, value) in String::from_utf8_lossy(&user).lines().filter_map(|line| line.split_once(' ')) {
            configure(&["--", key, value])?;
        }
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
