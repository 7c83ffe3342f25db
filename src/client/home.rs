//! `SECTION_HOME`, and the logins in it. A private key is made here and never leaves.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::remote::Http;
use crate::api::{Registered, Registration};
use crate::authority::Authority;
use crate::base::disk::{self, if_exists};
use crate::base::error::Context;
use crate::base::hash::Hash;
use crate::base::ids::{AgentId, InstallationId, new_token};
use crate::base::time::{self, Millis};
use crate::config::Config;
use crate::control::agents::Agent;
use crate::policy::signing::PrivateKey;
use crate::records::SchemaVersion;
use crate::{Code, Error, Result, wire};

#[derive(Clone, Debug)]
pub struct Home(PathBuf);

/// One agent's installation.
#[derive(Clone, Serialize, Deserialize)]
pub struct Login {
    schema_version: SchemaVersion,
    pub agent_id: AgentId,
    pub name: String,
    pub installation_id: InstallationId,
    /// The service or control store that knows it. A path is relative to the home if it lies inside.
    authority: PathBuf,
    created_at_ms: Millis,
    pub(super) token: String,
    pub(crate) key: PrivateKey,
}

impl Login {
    pub fn fingerprint(&self) -> Hash {
        self.key.public().fingerprint()
    }

    pub fn is_called(&self, word: &str) -> bool {
        self.name.eq_ignore_ascii_case(word) || self.agent_id.to_string() == word
    }
}

impl Home {
    /// Opens `SECTION_HOME`, or else `section` in the XDG data directory.
    pub fn locate() -> Result<Self> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let data = || {
            variable("XDG_DATA_HOME")
                .filter(|dir| dir.is_absolute())
                .or_else(|| Some(std::env::home_dir()?.join(".local/share")))
        };
        let dir = variable("SECTION_HOME").or_else(|| Some(data()?.join("section")));
        Self::at(
            &dir.ok_or_else(|| Error::new(Code::InvalidConfig, "there is no home directory").next("set SECTION_HOME"))?,
        )
    }

    pub fn at(dir: &Path) -> Result<Self> {
        disk::create_durable_dir(&std::path::absolute(dir).at(dir)?)?;
        dir.canonicalize().at(dir).map(Self)
    }

    pub fn dir(&self) -> &Path {
        &self.0
    }

    /// Gives the record that `file_of` names for each entry of a directory of the home.
    pub(super) fn read_all<T: DeserializeOwned>(
        &self,
        dir: &str,
        file_of: impl Fn(PathBuf) -> Option<PathBuf>,
    ) -> Result<Vec<T>> {
        let dir = self.0.join(dir);
        let mut records = Vec::new();
        for entry in if_exists(std::fs::read_dir(&dir)).at(&dir)?.into_iter().flatten() {
            if let Some(file) = file_of(entry.at(&dir)?.path()) {
                records.extend(disk::read_json(&file)?);
            }
        }
        Ok(records)
    }

    fn authority_of(&self, config: &Config) -> PathBuf {
        match (&config.endpoint, &config.database) {
            (Some(endpoint), _) => endpoint.url.as_str().into(),
            (_, Some(_)) => "postgres:".into(),
            _ => config.path.strip_prefix(&self.0).unwrap_or(&config.path).to_owned(),
        }
    }

    fn login_file(&self, installation: InstallationId) -> PathBuf {
        self.0.join(format!("installations/{installation}.json"))
    }

    pub(super) fn credential_file(&self, installation: InstallationId) -> PathBuf {
        self.login_file(installation).with_extension("credential")
    }

    /// Gives the logins to the configured authority, earliest first.
    pub fn logins(&self, config: &Config) -> Result<Vec<Login>> {
        let mut logins: Vec<Login> =
            self.read_all("installations", |file| (file.extension()? == "json").then_some(file))?;
        logins.retain(|login| login.authority == self.authority_of(config));
        logins.sort_by_key(|login| login.created_at_ms);
        Ok(logins)
    }

    /// A login that has ended is found too, so that its working copies can still be exported.
    pub fn login_of(&self, installation: InstallationId) -> Result<Login> {
        let file = self.login_file(installation);
        for kind in ["json", "run", "ended"] {
            if let Some(login) = disk::read_json(&file.with_extension(kind))? {
                return Ok(login);
            }
        }
        Err(Error::new(Code::UnknownAgent, format!("the login {installation} is gone from this home")))
    }

    pub(super) fn keep_run_login(
        &self,
        starter: &Login,
        run: Registered,
        token: String,
        key: PrivateKey,
    ) -> Result<()> {
        let Registered { agent: Agent { agent_id, name, created_at_ms }, installation_id } = run;
        let login = Login { agent_id, name, installation_id, created_at_ms, token, key, ..starter.clone() };
        disk::write_json(&self.login_file(installation_id).with_extension("run"), &login)
    }

    pub(super) fn forget_run_login(&self, run: InstallationId) -> Result<()> {
        for file in [self.login_file(run).with_extension("run"), self.credential_file(run)] {
            if_exists(std::fs::remove_file(&file)).at(&file)?;
        }
        Ok(())
    }

    /// Gives the named agent's login, or else the first.
    pub fn find_login(&self, config: &Config, agent: Option<&str>) -> Result<Login> {
        let found = self.logins(config)?.into_iter().find(|login| agent.is_none_or(|word| login.is_called(word)));
        found.ok_or_else(|| {
            let who = agent.map_or_else(|| "no agent has".to_owned(), |word| format!("`{word}` has not"));
            Error::new(Code::UnknownAgent, format!("{who} logged in here"))
                .next(format!("run `section agent login {}`", agent.unwrap_or("NAME")))
                .with("next_actions", ["login"])
        })
    }

    /// Logging in again keeps the installation, as long as the authority still knows it.
    pub fn log_in(&self, config: &Config, name: &str, invite: Option<String>) -> Result<Login> {
        let turn = disk::open_private(&self.0.join("login.lock"))?;
        turn.lock().at(&self.0)?;
        let (service, earlier) = (config.endpoint.as_ref().map(Http::new).transpose()?, self.logins(config)?);
        let embedded = || Authority::open(config.clone());
        if let Some(login) = earlier.iter().find(|login| login.is_called(name)) {
            let file = self.login_file(login.installation_id);
            let issued = match &service {
                Some(service) => service.call_anonymously(wire::ISSUE_CREDENTIAL, (), Some(login)),
                None => embedded()?.issue_credential(login.installation_id, &login.token),
            };
            match issued {
                Err(error) if error.code() == Code::UnknownAgent => {
                    std::fs::rename(&file, file.with_extension("ended")).at(&file)?
                }
                outcome => return outcome.map(|_| login.clone()),
            }
        }
        let (key, token) = (PrivateKey::generate(), new_token());
        let registration =
            Registration { name: name.to_owned(), invite, public_key: key.public(), token_hash: Hash::of(&token) };
        let Registered { agent, installation_id } = match &service {
            Some(service) => service.call_anonymously(wire::REGISTER, registration, None)?,
            None => embedded()?.register(registration)?,
        };
        let login = Login {
            schema_version: SchemaVersion,
            agent_id: agent.agent_id,
            name: agent.name,
            installation_id,
            authority: self.authority_of(config),
            // "The first to log in" must not change when the clock does.
            created_at_ms: earlier.last().map_or(0, |last| last.created_at_ms + 1).max(time::now()),
            token,
            key,
        };
        disk::write_json(&self.login_file(installation_id), &login)?;
        Ok(login)
    }
}
