//! Decides what one run's sandbox holds: its working copy, a private `.git`, and what its starter lets in.

use std::path::{Path, PathBuf};

use section::api::GetReadScope;
use section::api::working_copy::SetMountPoints;
use section::base::beneath::Dir;
use section::base::disk;
use section::base::error::Context;
use section::base::path::RESERVED;
use section::base::text::printable;
use section::client::Client;
use section::client::home::Home;
use section::client::mounts::{Mode, MountRecord};
use section::config::{Config, RunTable};
use section::policy::scope::Scope;
use section::{Code, Error, RepoPath, Result};
use section_mountd::{AGENT_SOCKET, Handle, SOCKET};

use crate::claimed::ClaimedRun;
use crate::git::private::Repository;
use crate::hidden::hidden_paths;
use crate::sandbox::{INSIDE, Sandbox};

/// This variable is set inside a run, to its name.
pub const RUN_VARIABLE: &str = "SECTION_RUN";

/// What the starter lets into the sandbox, as typed on the command line.
pub struct Exposure {
    /// Each is `PATH`, `PATH:ro` or `PATH:rw`.
    pub paths: Vec<String>,
    /// Each is `NAME` or `NAME=VALUE`.
    pub variables: Vec<String>,
    /// Relative paths start here, and so does the command if this lies in the project.
    pub current_dir: PathBuf,
}

pub(crate) struct Confined {
    pub(crate) sandbox: Sandbox,
    /// The working copy's root on the host.
    root: Dir,
    /// The path of that root in the sandbox.
    inside: PathBuf,
    /// These were made in the working copy only to mount something on. The outermost comes first.
    mount_points: Vec<RepoPath>,
    mode: Mode,
}

impl Confined {
    /// `client` has the run's own identity, and `copy` reaches the working copy that `record` describes.
    pub(crate) fn new(
        claimed: &ClaimedRun<'_>,
        client: &Client,
        record: &MountRecord,
        copy: &mut Handle,
        exposure: &Exposure,
    ) -> Result<Self> {
        let (runner, run, project) = (claimed.runner, &claimed.run, claimed.project.as_deref());
        let mut config = Config::load(runner.home.dir(), run.config.as_deref())?;
        let mut hidden = hidden_paths(runner, &config, Some(&claimed.starter))?;
        hidden.extend(run.config.clone());
        let inside = project.map_or_else(|| Path::new("/section").join(&record.fs_name), Path::to_owned);
        let (sandbox, root) = (Sandbox::new(hidden)?, Dir::open(&record.local_root).at(&record.local_root)?);
        let mut confined = Self { sandbox, root, inside: inside.clone(), mount_points: Vec::new(), mode: record.mode };
        confined.check_other_daemons_answer(runner.home)?;
        confined.sandbox.view.show(&record.local_root, &inside, true);
        if run.scope != [Scope::everything()]
            && confined.root.names().at(&record.local_root)?.iter().all(|name| name == RESERVED.as_bytes())
        {
            runner.warn("no file lies in the scope yet; its globs start at the FS's root");
        }
        confined.sandbox.directory = inside;
        if run.is_check {
            // Code under check gets no way to Section, and none of the logins that the configuration lends to runs.
            config.run = RunTable::default();
        } else {
            confined.give_socket(runner.home, record)?;
            confined.start_in(&exposure.current_dir);
        }

        confined.sandbox.environment.set(RUN_VARIABLE, &run.name);
        for typed in config.run.env.iter().chain(&exposure.variables) {
            confined.sandbox.environment.pass(typed)?;
        }
        for name in &exposure.variables {
            if !name.contains('=') && std::env::var_os(name.trim()).is_none() {
                runner.warn(format!("{} is not set, so the run does not get it", printable(name)));
            }
        }
        for typed in &config.run.expose {
            confined.expose(typed, project.unwrap_or(&exposure.current_dir), project, false)?;
        }
        for typed in &exposure.paths {
            confined.expose(typed, &exposure.current_dir, project, true)?;
        }

        // History holds every file, so it is only for a run that may read them all.
        let sees_all = run.room.is_none() && client.call(GetReadScope(run.fs_id))?.readable.is_everything();
        if let Some(project) = project.filter(|project| sees_all && project.join(".git").exists()) {
            confined.give_private_git(claimed, project)?;
        }
        if let Err(error) = copy.perform(SetMountPoints(confined.mount_points.clone())) {
            if error.code() == Code::ServiceUnavailable {
                confined.leave_mount_alone();
            }
            return Err(error);
        }
        Ok(confined)
    }

    /// Covering another mount means looking at it, which would hang for as long as its daemon is stopped.
    fn check_other_daemons_answer(&self, home: &Home) -> Result<()> {
        for other in home.mounts()? {
            if other.attached
                && other.mode == Mode::Fuse
                && self.sandbox.view.shows_parent_from_host(&other.local_root)
                && let Err(error) = Handle::is_up(home, &other)
                && error.code() == Code::ServiceUnavailable
            {
                return Err(error);
            }
        }
        Ok(())
    }

    /// Waits for the command's last writes, and removes the mount points. This fails only if the daemon is lost.
    pub(crate) fn release(mut self, copy: &mut Handle) -> Result<()> {
        let flushed = copy.flush();
        if flushed.is_err() {
            self.leave_mount_alone();
        }
        flushed
    }

    /// The daemon may only be stopped, and then touching its mount would hang.
    fn leave_mount_alone(&mut self) {
        if self.mode == Mode::Fuse {
            self.mount_points.clear();
        }
    }

    /// Makes the command start in `dir`, if the working copy has that directory.
    fn start_in(&mut self, dir: &Path) {
        if let Ok(beneath) = dir.strip_prefix(&self.inside)
            && beneath.to_str().is_some_and(|beneath| self.root.dir(beneath).is_ok())
        {
            self.sandbox.directory = dir.components().collect();
        }
    }

    fn give_private_git(&mut self, claimed: &ClaimedRun<'_>, project: &Path) -> Result<()> {
        let (private, objects) = (claimed.private_git(), "git-objects");
        let repository = Repository::of(project)?;
        if private.has_objects() {
            claimed
                .runner
                .warn("the run keeps its own .git, which lacks what you have committed to git since it began");
        } else {
            disk::remove_tree(&private.dir)?;
            if let Err(error) = repository.clone_into(&private.dir, &Path::new(INSIDE).join(objects)) {
                let _ = disk::remove_tree(&private.dir);
                return Err(error);
            }
        }
        self.sandbox.give(&repository.objects(), objects)?;
        self.mount_in_copy(&private.dir, &".git".parse()?, true)
    }

    /// The agent may have changed the working copy before, so no symlink is followed.
    fn mount_in_copy(&mut self, source: &Path, at: &RepoPath, writable: bool) -> Result<()> {
        for path in at.ancestors().chain([at.clone()]) {
            let in_the_way = |cause| {
                let message = format!("nothing can be let in at `{path}` of the working copy: {cause}");
                Error::new(Code::UnsupportedPath, message)
            };
            let parent = self.root.dir(path.parent().as_str()).map_err(in_the_way)?;
            let is_dir = path != *at || source.is_dir();
            if parent.stat(path.name().as_bytes()).at(path.as_str())?.is_none() {
                if is_dir {
                    parent.make_dirs(path.name()).at(path.as_str())?;
                } else {
                    parent.create(path.name(), 0o600).at(path.as_str())?;
                }
                self.mount_points.push(path.clone());
            }
            parent.file(path.name()).map_err(in_the_way)?;
        }
        self.sandbox.view.show(source, &self.inside.join(at.as_str()), writable);
        Ok(())
    }

    /// `base` is where a relative path starts from. A missing path is an error only if it `must_exist`.
    fn expose(&mut self, typed: &str, base: &Path, project: Option<&Path>, must_exist: bool) -> Result<()> {
        let refuse = |why: &str| {
            Err(Error::invalid(format!("`{typed}` cannot be exposed: {why}"))
                .next("correct `--expose`, or `expose` in the configuration"))
        };
        let (path, writable) = match typed.strip_suffix(":rw") {
            Some(path) => (path, true),
            None => (typed.strip_suffix(":ro").unwrap_or(typed), false),
        };
        let path = match Path::new(path).strip_prefix("~") {
            Ok(rest) => self.sandbox.environment.home.join(rest),
            Err(_) => base.join(path),
        };
        let Ok(source) = path.canonicalize() else {
            return if must_exist { refuse("it does not exist") } else { Ok(()) };
        };
        let named: PathBuf = std::path::absolute(&path).at(&path)?.components().collect();
        let view = &mut self.sandbox.view;
        match project.and_then(|project| source.strip_prefix(project).ok()) {
            _ if view.hides(&named) && named != source && !typed.contains("..") => {
                refuse("it is a symlink in a governed directory")
            }
            Some(_) if writable => refuse("a run changes the project only by a commit"),
            Some(inside) => {
                let at = RepoPath::from_bytes(inside.as_os_str().as_encoded_bytes())?;
                at.check_committable().or_else(|_| refuse("the project and its `.git` are there already"))?;
                self.mount_in_copy(&source, &at, false)
            }
            None if view.hides(&source) => refuse("it is Section's own, or another working copy or source"),
            None if (writable && view.hides_part_of(&source)) || source.parent().is_none() => {
                refuse("it holds Section's own state, a working copy or a source")
            }
            None => {
                view.show(&source, &source, writable);
                // A dotfile is often a symlink, and is looked for by that name.
                if named != source
                    && named.starts_with(&self.sandbox.environment.home)
                    && !view.hides_part_of(&source)
                    && !typed.contains("..")
                {
                    view.show(&source, &named, writable);
                }
                Ok(())
            }
        }
    }

    /// Inside, `section` finds a home that holds the agent's socket of one working copy, and no login.
    fn give_socket(&mut self, home: &Home, record: &MountRecord) -> Result<()> {
        let state_dir = record.state_dir(home);
        let within_home = Path::new("home").join(state_dir.strip_prefix(home.dir()).unwrap_or(&state_dir));
        self.sandbox.give(&state_dir.join(AGENT_SOCKET), within_home.join(SOCKET))?;
        let shown = MountRecord { local_root: self.inside.clone(), config: None, ..record.clone() };
        shown.save(&Home::at(&self.sandbox.given("home"))?)?;
        self.sandbox.environment.set("SECTION_HOME", Path::new(INSIDE).join("home"));
        Ok(())
    }
}

impl Drop for Confined {
    fn drop(&mut self) {
        for path in self.mount_points.iter().rev() {
            let Ok(parent) = self.root.dir(path.parent().as_str()) else { continue };
            let is_empty =
                parent.stat(path.name().as_bytes()).is_ok_and(|stat| stat.is_some_and(|stat| stat.st_size == 0));
            if parent.remove_dir(path.name()).is_err() && is_empty {
                let _ = parent.unlink(path.name());
            }
        }
    }
}
