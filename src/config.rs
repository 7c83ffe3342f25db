//! `config.toml`: where the authority keeps its state, and where filesystems may live.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::base::disk::if_exists;
use crate::base::text::check_name;
use crate::{Code, Error, Result};

/// The source profile that exists without any configuration.
pub const LOCAL_PROFILE: &str = "local";

#[derive(Clone, Debug)]
pub struct Config {
    /// The control store's directory.
    pub path: PathBuf,
    pub profiles: BTreeMap<String, Profile>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    pub provider: Provider,
    /// Who may create an FS here. Without the key, everyone who can open the control store may.
    pub creators: Option<Vec<String>>,
    pub options: ProfileOptions,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Provider {
    Fs,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProfileOptions {
    pub root: PathBuf,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct ConfigFile {
    control_service: ControlService,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct ControlService {
    path: Option<PathBuf>,
    source_profiles: BTreeMap<String, Profile>,
}

impl Config {
    /// Reads `named`, which must exist, or else `config.toml` in `home`, which need not.
    pub fn load(home: &Path, named: Option<&Path>) -> Result<Self> {
        let file = named.map_or_else(|| home.join("config.toml"), Path::to_owned);
        let bad =
            |cause: &dyn std::fmt::Display| Error::new(Code::InvalidConfig, format!("{}: {cause}", file.display()));
        let text = match named {
            Some(_) => std::fs::read_to_string(&file),
            None => if_exists(std::fs::read_to_string(&file)).map(Option::unwrap_or_default),
        };
        let text = text.map_err(|cause| bad(&cause))?;
        // The parser's own rendering quotes the line, which may hold a secret.
        let parsed: ConfigFile = toml::from_str(&text).map_err(|cause| {
            let before = cause.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            bad(&format_args!("line {}: {}", before.matches('\n').count() + 1, cause.message()))
        })?;

        let beside_file = |path: &Path| match (path.strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(user_home)) => user_home.join(rest),
            _ => file.with_file_name("").join(path),
        };
        let path = parsed.control_service.path.map_or_else(|| home.join("control"), |path| beside_file(&path));
        let mut profiles = parsed.control_service.source_profiles;
        for (name, profile) in &mut profiles {
            check_name("source profile", name).map_err(|cause| bad(&cause))?;
            profile.options.root = beside_file(&profile.options.root);
        }
        let options = ProfileOptions { root: home.join("sources") };
        profiles.entry(LOCAL_PROFILE.to_owned()).or_insert(Profile { provider: Provider::Fs, creators: None, options });
        Ok(Self { path, profiles })
    }
}
