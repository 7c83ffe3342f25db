//! The runs that this home keeps: who started each, within what bounds, and under which login it works.

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Client;
use super::home::Home;
use super::mounts::MountRecord;
use crate::api::{RenewRun, StartRun};
use crate::base::disk;
use crate::base::error::Context;
use crate::base::hash::Hash;
use crate::base::ids::{AgentId, FsId, InstallationId, ProposalId, new_token};
use crate::base::text::check_name;
use crate::base::time::{self, Millis};
use crate::config::Config;
use crate::policy::run::Bounds;
use crate::policy::scope::Scope;
use crate::policy::signing::PrivateKey;
use crate::records::SchemaVersion;
use crate::{Code, Error, Result};

const RUNS: &str = "runs";
pub(super) const RECORD: &str = "run.json";

#[derive(Clone, Serialize, Deserialize)]
pub struct Run {
    schema_version: SchemaVersion,
    pub name: String,
    pub fs_id: FsId,
    pub installation_id: InstallationId,
    pub starter_installation_id: InstallationId,
    pub acting_as: Option<AgentId>,
    pub room: Option<String>,
    pub scope: Vec<Scope>,
    pub config: Option<PathBuf>,
    pub started_at_ms: Millis,
    /// It holds nobody's work, only a proposal under check.
    #[serde(default)]
    pub is_check: bool,
    /// This is the run's latest proposal. The run stays until that is merged, so that it can be revised.
    #[serde(default)]
    pub proposal: Option<ProposalId>,
}

impl Home {
    pub fn runs(&self) -> Result<Vec<Run>> {
        let mut runs: Vec<Run> = self.read_all(RUNS, |dir| Some(dir.join(RECORD)))?;
        runs.sort_by_key(|run| run.started_at_ms);
        Ok(runs)
    }

    pub fn run_dir(&self, name: &str) -> PathBuf {
        self.dir().join(RUNS).join(name)
    }

    pub fn find_run(&self, name: &str) -> Result<Option<Run>> {
        check_name("run", name)?;
        disk::read_json(&self.run_dir(name).join(RECORD))
    }

    /// Takes the lock that the one command using a run holds. The run need not exist yet.
    pub fn claim_run(&self, name: &str) -> Result<File> {
        check_name("run", name)?;
        let dir = self.run_dir(name);
        disk::create_durable_dir(&dir)?;
        disk::lock(File::open(&dir).at(&dir)?, Duration::from_millis(50)).at(&dir)?.ok_or_else(|| {
            Error::new(Code::MountBusy, format!("the run `{name}` is still going")).next("wait for it, or end it")
        })
    }
}

impl Client {
    pub fn start_run(
        &self,
        fs: FsId,
        name: &str,
        bounds: Bounds,
        config: Option<PathBuf>,
        is_check: bool,
    ) -> Result<Run> {
        let (key, token, scope) = (PrivateKey::generate(), new_token(), bounds.scope.clone());
        let (public_key, token_hash) = (key.public(), Hash::of(&token));
        let registered = self.call(StartRun { fs, name: name.to_owned(), bounds, public_key, token_hash })?;
        let run = Run {
            schema_version: SchemaVersion,
            name: name.to_owned(),
            fs_id: fs,
            installation_id: registered.installation_id,
            starter_installation_id: self.caller.installation,
            acting_as: self.caller.acting_as,
            room: self.caller.room.clone().map(|(_, room)| room),
            scope,
            config,
            started_at_ms: time::now(),
            is_check,
            proposal: None,
        };
        self.home.keep_run_login(&self.login, registered, token, key)?;
        run.save(&self.home)?;
        Ok(run)
    }
}

impl Run {
    pub fn save(&self, home: &Home) -> Result<()> {
        disk::write_json(&home.run_dir(&self.name).join(RECORD), self)
    }

    pub fn note_proposal(&self, home: &Home, proposal: Option<ProposalId>) -> Result<()> {
        Self { proposal, ..self.clone() }.save(home)
    }

    fn connect_with(&self, home: &Home, login: InstallationId) -> Result<Client> {
        let config = Config::load(home.dir(), self.config.as_deref())?;
        let seat = self.acting_as.map(|seat| seat.to_string());
        let mut client = Client::connect(home.clone(), config, home.login_of(login)?, seat.as_deref())?;
        client.enter_room(self.fs_id, self.room.clone())?;
        Ok(client)
    }

    pub fn connect(&self, home: &Home) -> Result<Client> {
        self.connect_with(home, self.installation_id)
    }

    pub fn connect_starter(&self, home: &Home) -> Result<Client> {
        self.connect_with(home, self.starter_installation_id)
    }

    pub fn renew_rights(&self, starter: &Client, may_commit: bool) -> Result<()> {
        let bounds = Some(Bounds { scope: self.scope.clone(), may_commit });
        starter.call(RenewRun { run: self.installation_id, bounds })
    }

    /// If the authority cannot be told, the rights lapse by themselves.
    pub fn revoke_rights(&self, starter: &Client) {
        if let Err(error) = starter.call(RenewRun { run: self.installation_id, bounds: None }) {
            tracing::debug!("the run's rights stand until they lapse: {error}");
        }
    }

    pub fn working_copy(&self, home: &Home) -> Result<Option<MountRecord>> {
        Ok(home.mounts()?.into_iter().find(|copy| copy.installation_id == self.installation_id))
    }

    /// Its working copy must be detached.
    pub fn remove(&self, home: &Home) -> Result<()> {
        if let Some(copy) = self.working_copy(home)? {
            disk::remove_tree(&copy.state_dir(home))?;
        }
        disk::remove_tree(&home.run_dir(&self.name))?;
        home.forget_run_login(self.installation_id)
    }
}
