//! What every operation on runs starts from. The operations themselves are in `start`, `kept` and `gate`.

use std::path::PathBuf;

use section::base::ids::FsId;
use section::client::Client;
use section::client::home::Home;
use section::client::runs::Run;
use section::{Code, Error, Result};

use crate::notice::{Notice, Notify};

pub struct Runner<'a> {
    pub home: &'a Home,
    /// If an agent is named, only the runs that it started can be used.
    pub agent: Option<&'a str>,
    /// The caller's configuration file is hidden from every sandbox.
    pub config_file: Option<PathBuf>,
    pub notify: Notify<'a>,
}

/// The agent that lends a new run its rights, and the FS that the run works on.
pub struct Starter {
    pub client: Client,
    pub fs: FsId,
    /// The configuration file that the run is to use.
    pub config_file: Option<PathBuf>,
}

impl Runner<'_> {
    pub(crate) fn warn(&self, warning: impl Into<String>) {
        (self.notify)(Notice::Warning(warning.into()));
    }

    pub(crate) fn find(&self, name: &str) -> Result<Run> {
        let Some(run) = self.home.find_run(name)? else {
            return Err(Error::invalid(format!("no run is called `{name}`")).next("`section runs list` shows them"));
        };
        if let Some(agent) = self.agent
            && !self.home.login_of(run.starter_installation_id)?.is_called(agent)
        {
            let message = format!("`{agent}` did not start the run `{name}`");
            return Err(Error::new(Code::GrantDenied, message).with("rule", "other-agent"));
        }
        Ok(run)
    }
}
