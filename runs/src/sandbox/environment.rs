//! The variables that a run gets. Any other might be a secret.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use section::{Error, Result};

use super::INSIDE;

const ALLOWED: [&str; 20] = [
    "COLORTERM",
    "GOROOT",
    "JAVA_HOME",
    "LANG",
    "LANGUAGE",
    "LOGNAME",
    "NO_COLOR",
    "NVM_DIR",
    "PATH",
    "PYENV_ROOT",
    "PYENV_VERSION",
    "RUSTUP_HOME",
    "RUSTUP_TOOLCHAIN",
    "SHELL",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
    "TERM",
    "TZ",
    "USER",
    "VIRTUAL_ENV",
];

pub(crate) struct Environment {
    pub(crate) home: PathBuf,
    variables: BTreeMap<OsString, OsString>,
}

impl Environment {
    pub(crate) fn allowed() -> Self {
        let is_allowed = |name: &str| ALLOWED.contains(&name) || name.starts_with("LC_");
        let variables = std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_allowed)).collect();
        let home =
            std::env::home_dir().and_then(|home| home.canonicalize().ok()).filter(|home| home.parent().is_some());
        let mut environment = Self { home: home.unwrap_or_else(|| "/tmp/home".into()), variables };
        environment.set("HOME", environment.home.clone());
        environment
    }

    pub(crate) fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.variables.insert(name.into(), value.into());
    }

    /// Takes `NAME` or `NAME=VALUE`. A name that is not set stays unset.
    pub(crate) fn pass(&mut self, typed: &str) -> Result<()> {
        let (name, value) = typed.split_once('=').map_or((typed, None), |(name, value)| (name, Some(value.into())));
        let name = name.trim();
        if name.is_empty() || name.starts_with("SECTION_") || typed.contains('\0') {
            return Err(Error::invalid(format!("`{name}` cannot be passed to a run"))
                .next("give NAME or NAME=VALUE, and none of Section's own"));
        }
        if let Some(value) = value.or_else(|| std::env::var_os(name)) {
            self.set(name, value);
        }
        Ok(())
    }

    /// These are inherited and not passed as arguments, which every user of the machine can read.
    pub(super) fn variables(&self) -> &BTreeMap<OsString, OsString> {
        &self.variables
    }

    /// Puts this very `section` first on the PATH.
    pub(super) fn arguments(&self) -> [OsString; 3] {
        let mut path = OsString::from(format!("{INSIDE}/bin:"));
        path.push(self.variables.get(&OsString::from("PATH")).cloned().unwrap_or_else(|| "/usr/bin:/bin".into()));
        ["--setenv".into(), "PATH".into(), path]
    }
}
