//! What every command starts from: who is asking, and which FS or working copy is meant.

use std::path::{Path, PathBuf};

use section::api::{ListBackingDirs, ListFs, ResolveFs};
use section::base::ids::FsId;
use section::client::Client;
use section::client::home::Home;
use section::client::mounts::MountRecord;
use section::config::Config;
use section::policy::rights::Rule;
use section::{Code, Error, RepoPath, Result};
use section_mountd::Handle;
use section_runs::{RUN_VARIABLE, Runner, Starter};

use crate::args::Global;
use crate::output::Output;
use crate::render::notices::print_notice;
use crate::typed_path;

#[derive(Clone)]
pub(crate) struct App {
    pub out: Output,
    pub home: Home,
    pub mounts: Vec<MountRecord>,
    pub agent: Option<String>,
    act_as: Option<String>,
    config_file: Option<PathBuf>,
    is_in_run: bool,
}

/// An FS, and a client for it.
pub(crate) struct Target {
    pub client: Client,
    pub fs: FsId,
    /// The working copy through which it was named, if that is the client's own.
    pub copy: Option<MountRecord>,
    /// The working copy or governed directory that typed paths may lie in.
    pub root: Option<PathBuf>,
}

impl Target {
    /// Returns the configuration file that a new working copy of it is to use.
    pub(crate) fn config(&self, app: &App) -> Option<PathBuf> {
        self.copy.as_ref().and_then(|copy| copy.config.clone()).or_else(|| app.config_file())
    }

    pub(crate) fn into_starter(self, app: &App) -> Starter {
        Starter { config_file: self.config(app), client: self.client, fs: self.fs }
    }
}

fn has_path_syntax(word: &str) -> bool {
    word.contains('/') || matches!(word, "." | "..")
}

impl App {
    pub(crate) fn new(global: Global, out: Output) -> Result<Self> {
        let home = Home::locate()?;
        let mounts = home.mounts()?;
        let config_file = global
            .config
            .filter(|file| !file.is_empty())
            .map(|file| typed_path::resolve(Path::new(&file), &mounts))
            .transpose()?;
        let given = |word: Option<String>| word.filter(|word| !word.is_empty());
        let (agent, act_as, is_in_run) =
            (given(global.as_agent), given(global.act_as), std::env::var_os(RUN_VARIABLE).is_some());
        let app = Self { out, home, mounts, agent, act_as, config_file, is_in_run };
        if app.agent.is_some() || app.act_as.is_some() {
            app.check_outside_run()?;
        }
        Ok(app)
    }

    pub(crate) fn runner(&self) -> Runner<'_> {
        Runner {
            home: &self.home,
            agent: self.agent.as_deref(),
            config_file: self.config_file(),
            notify: &print_notice,
        }
    }

    /// Inside a run, this returns its working copy, which is the only one there.
    pub(crate) fn run_copy(&self) -> Option<&MountRecord> {
        if self.is_in_run { self.mounts.first() } else { None }
    }

    /// This only gives a clear error. What stops a run is that it has no login.
    fn check_outside_run(&self) -> Result<()> {
        if !self.is_in_run {
            return Ok(());
        }
        Err(Error::new(Code::GrantDenied, Rule::OutsideRun.explanation())
            .with("rule", Rule::OutsideRun)
            .next("here you have `commit status`, `commit apply`, `commit propose`, `fs sync`, `fs resolve`, `restore`, `diff`, `log` and `mcp`"))
    }

    pub(crate) fn resolve(&self, typed: &Path) -> Result<PathBuf> {
        typed_path::resolve(typed, &self.mounts)
    }

    fn copy_here(&self) -> Option<&MountRecord> {
        typed_path::copy_around(&typed_path::current_dir().ok()?, &self.mounts)
    }

    /// Inside a working copy, commands go to the authority that it was attached with.
    pub(crate) fn config_file(&self) -> Option<PathBuf> {
        self.config_file.clone().or_else(|| self.copy_here()?.config.clone())
    }

    pub(crate) fn config(&self) -> Result<Config> {
        self.check_outside_run()?;
        Config::load(self.home.dir(), self.config_file().as_deref())
    }

    fn is_own(&self, copy: &MountRecord) -> Result<bool> {
        let Some(agent) = &self.agent else { return Ok(true) };
        Ok(self.home.login_of(copy.installation_id)?.is_called(agent))
    }

    pub(crate) fn client(&self) -> Result<Client> {
        self.client_at(self.copy_here())
    }

    /// In a working copy its agent, seat and room apply, and its mount is brought back if the daemon died.
    fn client_at(&self, copy: Option<&MountRecord>) -> Result<Client> {
        self.check_outside_run()?;
        if let Some(copy) = copy {
            // What cannot be mounted again is reported by the commands that need the mount.
            let _ = Handle::revive(&self.home, copy);
            if self.is_own(copy)? && self.config_file.as_ref().is_none_or(|file| Some(file) == copy.config.as_ref()) {
                return copy.connect_as(&self.home, self.act_as.as_deref());
            }
        }
        let config = Config::load(
            self.home.dir(),
            self.config_file.as_deref().or(copy.and_then(|copy| copy.config.as_deref())),
        )?;
        let login = self.home.find_login(&config, self.agent.as_deref())?;
        Client::connect(self.home.clone(), config, login, self.act_as.as_deref())
    }

    /// Finds the FS whose working copy or backing source holds `path`.
    pub(crate) fn target_at(&self, path: &Path) -> Result<Option<Target>> {
        let path = self.resolve(path)?;
        if let Some(copy) = typed_path::copy_around(&path, &self.mounts) {
            let (client, root) = (self.client_at(Some(copy))?, Some(copy.local_root.clone()));
            return Ok(Some(Target { client, fs: copy.fs_id, copy: self.is_own(copy)?.then(|| copy.clone()), root }));
        }
        let client = self.client()?;
        let source = client.call(ListBackingDirs)?.into_iter().find(|source| path.starts_with(&source.root));
        Ok(source.map(|source| Target { client, fs: source.fs, copy: None, root: Some(source.root) }))
    }

    pub(crate) fn target(&self, word: &str) -> Result<Target> {
        let by_path = |unknown: Error| self.target_at(Path::new(word))?.ok_or(unknown);
        if has_path_syntax(word) {
            return by_path(Error::new(
                Code::UnknownFs,
                format!("{word} is in no working copy and no governed directory"),
            ));
        }
        let client = self.client()?;
        match client.call(ResolveFs(word.to_owned())) {
            Ok(fs) => {
                let here = self.copy_here().filter(|copy| copy.fs_id == fs);
                let copy = here.filter(|copy| copy.installation_id == client.caller().installation).cloned();
                Ok(Target { client, fs, copy, root: here.map(|copy| copy.local_root.clone()) })
            }
            Err(unknown) if unknown.code() == Code::UnknownFs && self.names_a_path(word) => by_path(unknown),
            Err(error) => Err(error),
        }
    }

    /// Returns whether the word is written as a path, or is where a working copy is or was.
    /// Any other word is an FS's name first.
    pub(crate) fn spells_a_path(&self, word: &str) -> bool {
        let is_root = |path: PathBuf| self.mounts.iter().any(|record| record.local_root == path);
        has_path_syntax(word) || self.resolve(Path::new(word)).is_ok_and(is_root)
    }

    fn names_a_path(&self, word: &str) -> bool {
        self.spells_a_path(word) || Path::new(word).symlink_metadata().is_ok()
    }

    /// With no word, this finds the FS around the current directory, or else the only one there is.
    pub(crate) fn target_or_here(&self, word: Option<&str>) -> Result<Target> {
        if let Some(word) = word {
            return self.target(word);
        }
        if let Some(target) = self.target_at(Path::new("."))? {
            return Ok(target);
        }
        let client = self.client()?;
        match client.call(ListFs)?.as_slice() {
            [only] => Ok(Target { fs: only.record.fs_id, client, copy: None, root: None }),
            _ => Err(Error::new(
                Code::UnknownFs,
                "the current directory is in no working copy and no governed directory",
            )
            .next("name the FS; `section fs list` shows them")),
        }
    }

    pub(crate) fn path_in(&self, root: Option<&Path>, typed: &Path) -> Result<RepoPath> {
        typed_path::within(typed, root, &self.mounts)
    }

    /// Finds the working copy around `dir`, or around the current directory. It takes orders from its own agent alone.
    pub(crate) fn copy_at(&self, dir: Option<&Path>) -> Result<&MountRecord> {
        let path = self.resolve(dir.unwrap_or(Path::new(".")))?;
        let mut copy = typed_path::copy_around(&path, &self.mounts);
        if dir.is_none() {
            copy = copy.or(self.run_copy());
        }
        let copy =
            copy.ok_or_else(|| Error::new(Code::NotAttached, format!("{} is in no working copy", path.display())))?;
        self.check_own(copy)?;
        Ok(copy)
    }

    pub(crate) fn check_own(&self, copy: &MountRecord) -> Result<()> {
        if self.is_own(copy)? {
            return Ok(());
        }
        let owner = self.home.login_of(copy.installation_id)?.name;
        Err(Error::new(Code::GrantDenied, format!("the working copy at {} is {owner}'s", copy.local_root.display()))
            .with("rule", "other-agent")
            .next("leave out `--as` and SECTION_AGENT, or attach a working copy of your own"))
    }

    pub(crate) fn open(&self, copy: &MountRecord) -> Result<Handle> {
        Handle::open(&self.home, copy)
    }

    /// Finds the client's working copy of an FS, attached or not.
    pub(crate) fn own_copy(&self, target: &Target) -> Option<MountRecord> {
        let caller = target.client.caller();
        let is_it = |copy: &&MountRecord| {
            (copy.fs_id, copy.installation_id, copy.acting_as, copy.at)
                == (target.fs, caller.installation, caller.acting_as, None)
        };
        target.copy.clone().or_else(|| self.mounts.iter().find(is_it).cloned())
    }

    /// Makes this home's mounts show a change of rights before the command returns. They would within a second anyway.
    pub(crate) fn announce_rights(&self, fs: FsId) {
        for copy in self.mounts.iter().filter(|copy| copy.attached && copy.fs_id == fs) {
            let _ = Handle::follow_rights(&self.home, copy);
        }
    }
}
