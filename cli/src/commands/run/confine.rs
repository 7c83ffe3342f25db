//! Decides what one run's sandbox holds: its working copy, a private `.git`, and what its starter lets in.

use std::path::{Path, PathBuf};

use section::api::{GetReadScope, ListBackingDirs};
use section::base::beneath::Dir;
use section::base::disk;
use section::base::error::Context;
use section::base::path::RESERVED;
use section::base::text::printable;
use section::client::Client;
use section::client::home::Home;
use section::client::mounts::MountRecord;
use section::config::{Config, Provider, RunTable};
use section::policy::scope::Scope;
use section::workcopy::verbs::SetMountPoints;
use section::{Code, Error, RepoPath, Result};
use section_mountd::Handle;

use super::fork;
use super::open::OpenRun;
use crate::app::App;
use crate::place;
use crate::sandbox::{INSIDE, Sandbox};

/// Set inside a run, to its name.
pub const RUN_VARIABLE: &str = "SECTION_RUN";

/// Keys, configuration, backing sources and working copies.
pub fn hidden_paths(app: &App, config: &Config, client: Option<&Client>) -> Result<Vec<PathBuf>> {
    let mut paths = vec![app.home.dir().to_owned(), config.path.clone()];
    paths.extend(app.config_file().into_iter().chain([app.home.dir().join("config.toml")]));
    paths.extend(app.mounts.iter().filter_map(|copy| copy.config.clone()));
    paths.extend(
        config
            .profiles
            .values()
            .filter_map(|it| if let Provider::Directory(root) = &it.provider { Some(root.clone()) } else { None }),
    );
    for source in client.map(|client| client.call(ListBackingDirs)).transpose()?.into_iter().flatten() {
        // A repository around a project has all of its files too.
        paths.extend(
            source
                .root
                .ancestors()
                .map(|dir| dir.join(".git"))
                .filter(|_| source.taken_over)
                .flat_map(fork::storage_of),
        );
        paths.push(source.root);
    }
    let mut paths: Vec<PathBuf> = paths.iter().filter_map(|path| path.canonicalize().ok()).collect();
    let has_files = |copy: &&MountRecord| copy.attached || copy.local_root.join(RESERVED).is_dir();
    paths.extend(
        app.mounts.iter().filter(has_files).map(|copy| copy.local_root.clone()).filter(|root| root.is_absolute()),
    );
    paths.extend(section_mountd::mounted()?.into_iter().map(|(point, _)| point));
    Ok(paths)
}

pub struct Confined {
    pub sandbox: Sandbox,
    /// The working copy, on the host and inside.
    root: Dir,
    inside: PathBuf,
    /// What was made in it only to mount something on, outermost first.
    mount_points: Vec<RepoPath>,
}

impl Confined {
    /// The agent had its hands on the working copy before, so no symlink is followed.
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
                    parent.make_dirs(path.name()).map(drop)
                } else {
                    parent.create(path.name(), 0o600).map(drop)
                }
                .at(path.as_str())?;
                self.mount_points.push(path.clone());
            }
            parent.file(path.name()).map_err(in_the_way)?;
        }
        self.sandbox.view.show(source, &self.inside.join(at.as_str()), writable);
        Ok(())
    }

    /// `base` is where a relative path starts from. What `is_wanted` must exist.
    fn expose(&mut self, typed: &str, base: &Path, project: Option<&Path>, is_wanted: bool) -> Result<()> {
        let refuse = |why: &str| {
            Err(Error::invalid(format!("`{typed}` cannot be exposed: {why}"))
                .next("correct `--expose`, or `expose` in the configuration"))
        };
        let (path, writable) =
            typed.strip_suffix(":rw").map_or((typed.strip_suffix(":ro").unwrap_or(typed), false), |path| (path, true));
        let path = Path::new(path)
            .strip_prefix("~")
            .map_or_else(|_| base.join(path), |rest| self.sandbox.environment.home.join(rest));
        let Ok(source) = path.canonicalize() else {
            return if is_wanted { refuse("it does not exist") } else { Ok(()) };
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

    /// Inside, `section` finds a home that holds one working copy's socket, and no login.
    fn give_socket(&mut self, home: &Home, record: &MountRecord) -> Result<()> {
        let state_dir = record.state_dir(home);
        let within_home = Path::new("home").join(state_dir.strip_prefix(home.dir()).unwrap_or(&state_dir));
        self.sandbox.give(&state_dir.join(section_mountd::SOCKET), within_home.join(section_mountd::SOCKET))?;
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

#[derive(clap::Args)]
pub struct LetIn {
    /// Let in a file or directory, read-only, or writable as PATH:rw; may be repeated
    #[arg(long, value_name = "PATH")]
    expose: Vec<String>,
    /// Pass a variable, or set one as NAME=VALUE; may be repeated
    #[arg(long, value_name = "NAME")]
    env: Vec<String>,
}

impl LetIn {
    pub(super) fn confine(&self, open: &OpenRun<'_>, client: &Client, record: &MountRecord) -> Result<Confined> {
        let (app, run, project) = (open.app, &open.run, open.project.as_deref());
        let (mut config, here) = (Config::load(app.home.dir(), run.config.as_deref())?, place::current_dir()?);
        let mut hidden = hidden_paths(app, &config, Some(&open.starter))?;
        hidden.extend(run.config.clone());
        let inside = project.map_or_else(|| Path::new("/section").join(&record.fs_name), Path::to_owned);
        let (sandbox, root) = (Sandbox::new(hidden)?, Dir::open(&record.local_root).at(&record.local_root)?);
        let mut confined = Confined { sandbox, root, inside: inside.clone(), mount_points: Vec::new() };
        confined.sandbox.view.show(&record.local_root, &inside, true);
        if run.scope != [Scope::everything()]
            && confined.root.names().at(&record.local_root)?.iter().all(|name| name == RESERVED.as_bytes())
        {
            tracing::warn!("no file lies in the scope yet; its globs start at the FS's root");
        }
        // Code under check gets no way to Section, and none of the logins that the configuration lends to runs.
        match run.is_check {
            true => config.run = RunTable::default(),
            false => confined.give_socket(&app.home, record)?,
        }

        let beneath = here
            .strip_prefix(&inside)
            .ok()
            .filter(|dir| !run.is_check && dir.to_str().is_some_and(|dir| confined.root.dir(dir).is_ok()));
        confined.sandbox.directory = inside.join(beneath.unwrap_or(Path::new(""))).components().collect();
        confined.sandbox.output_to_stderr = app.out.json;
        confined.sandbox.environment.set(RUN_VARIABLE, &run.name);
        config.run.env.iter().chain(&self.env).try_for_each(|typed| confined.sandbox.environment.pass(typed))?;
        for name in self.env.iter().filter(|typed| !typed.contains('=') && std::env::var_os(typed.trim()).is_none()) {
            tracing::warn!("{} is not set, so the run does not get it", printable(name));
        }
        config
            .run
            .expose
            .iter()
            .try_for_each(|typed| confined.expose(typed, project.unwrap_or(&here), project, false))?;
        self.expose.iter().try_for_each(|typed| confined.expose(typed, &here, project, true))?;

        // History holds every file, so it is only for a run that may read them all.
        let sees_all = run.room.is_none() && client.call(GetReadScope(run.fs_id))?.readable.is_everything();
        if let Some(project) = project.filter(|project| sees_all && project.join(".git").exists()) {
            let (private, objects) = (open.git().dir, "git-objects");
            let repository = fork::Repository::of(project)?;
            if open.git().has_objects() {
                tracing::warn!("the run keeps its own .git, which lacks what you have committed to git since it began");
            } else {
                disk::remove_tree(&private)?;
                repository
                    .fork(&private, &Path::new(INSIDE).join(objects))
                    .inspect_err(|_| _ = disk::remove_tree(&private))?;
            }
            confined.sandbox.give(&repository.objects(), objects)?;
            confined.mount_in_copy(&private, &".git".parse()?, true)?;
        }
        Handle::open(&app.home, record)?.perform(SetMountPoints(confined.mount_points.clone()))?;
        Ok(confined)
    }
}
