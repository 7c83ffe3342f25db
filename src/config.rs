//! `config.toml`: which authority to use, and for an authority, where its state and its filesystems live.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use reqwest::Url;
use serde::Deserialize;

use crate::base::disk::if_exists;
use crate::base::limits::{self, CONFIG_BYTES};
use crate::base::text::check_name;
use crate::base::time::{self, Millis};
use crate::{Code, Error, Result};

/// The source profile that exists without any configuration.
pub const LOCAL_PROFILE: &str = "local";
/// This is more than a mount in a room, which asks about every read, can send.
const REQUESTS_PER_SECOND: NonZeroU32 = NonZeroU32::new(20_000).unwrap();
/// A commit takes a service about a kilobyte of memory for each path.
const COMMIT_PATHS: usize = 150_000;
/// A change with a long path takes this much of a commit's description.
const BYTES_PER_PATH: usize = 400;

#[derive(Clone, Debug)]
pub struct Config {
    /// The control store's directory, unless it is in `database` or behind `endpoint`.
    pub path: PathBuf,
    pub database: Option<Secret>,
    pub endpoint: Option<Endpoint>,
    pub profiles: BTreeMap<String, Profile>,
    pub credential_life: Millis,
    /// A service takes this many from one installation.
    pub requests_per_second: NonZeroU32,
    /// A service takes this many paths in one commit.
    pub commit_paths: usize,
    /// Each working copy of a remote authority may cache this much.
    pub cache_bytes: u64,
    pub run: RunTable,
}

/// What every run is let in, as if by `--expose` and `--env`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct RunTable {
    pub expose: Vec<String>,
    pub env: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Endpoint {
    pub url: Url,
    /// Trusted in place of the system's certificates.
    pub ca_file: Option<PathBuf>,
}

#[derive(Clone, Deserialize)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(secret)")
    }
}

#[derive(Clone, Debug)]
pub struct Profile {
    pub provider: Provider,
    pub creators: Option<Vec<Creator>>,
}

#[derive(Clone, Debug)]
pub enum Provider {
    Directory(PathBuf),
    S3(S3Options),
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct S3Options {
    pub bucket: String,
    #[serde(default)]
    pub prefix: String,
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub access_key_id: Option<Secret>,
    pub secret_access_key: Option<Secret>,
    /// Take keys from the `AWS_*` variables or the machine's role. Never the default, since it may ask the network.
    #[serde(default)]
    pub ambient_credentials: bool,
}

#[derive(Clone, Debug)]
pub struct Creator {
    /// A name, an id, or `*`.
    pub agent: String,
    pub expires_at_ms: Option<Millis>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct ConfigFile {
    control_service: ServiceTable,
    run: RunTable,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct ServiceTable {
    path: Option<PathBuf>,
    database: Option<Secret>,
    endpoint: Option<String>,
    ca_file: Option<PathBuf>,
    allow_http: bool,
    cache_mb: Option<u32>,
    credential_seconds: Option<NonZeroU32>,
    requests_per_second: Option<NonZeroU32>,
    commit_paths: Option<NonZeroU32>,
    source_profiles: BTreeMap<String, ProfileTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ProfileTable {
    provider: String,
    creators: Option<Vec<CreatorEntry>>,
    options: toml::Table,
}

#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = "a creator is a name, or { agent = NAME, expires = DATE }")]
enum CreatorEntry {
    Always(String),
    Until { agent: String, expires: toml::Value },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DirectoryOptions {
    root: PathBuf,
}

impl Config {
    /// Reads `named`, which must exist, or else `config.toml` in `home`, which need not.
    pub fn load(home: &Path, named: Option<&Path>) -> Result<Self> {
        let file = named.map_or_else(|| home.join("config.toml"), Path::to_owned);
        let read =
            std::fs::File::open(&file).and_then(|file| std::io::read_to_string(file.take(CONFIG_BYTES as u64 + 1)));
        let text = if named.is_some() { read } else { if_exists(read).map(Option::unwrap_or_default) };
        limits::check("bytes in the configuration", text.as_ref().map_or(0, String::len), CONFIG_BYTES)?;
        let config = text.map_err(|cause| cause.to_string()).and_then(|text| Self::parse(&text, home, &file));
        config.map_err(|cause| Error::new(Code::InvalidConfig, format!("{}: {cause}", file.display())))
    }

    /// Gives the most that a service takes as a commit's description, or gives as one reply.
    pub(crate) fn commit_bytes(&self) -> usize {
        self.commit_paths.max(COMMIT_PATHS) * BYTES_PER_PATH
    }

    fn parse(text: &str, home: &Path, file: &Path) -> Result<Self, String> {
        // The parser's own rendering quotes the line, which may hold a secret.
        let ConfigFile { control_service: table, run } = toml::from_str(text).map_err(|cause| {
            let before = cause.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            format!("line {}: {}", before.matches('\n').count() + 1, cause.message())
        })?;
        let authorities = [table.path.is_some(), table.database.is_some(), table.endpoint.is_some()];
        if authorities.iter().filter(|given| **given).count() > 1 {
            return Err("give only one of `path`, `database` and `endpoint`".to_owned());
        }
        if table.endpoint.is_some() && !table.source_profiles.is_empty() {
            return Err("source profiles belong in the service's configuration, not beside `endpoint`".to_owned());
        }
        let beside_file = |path: PathBuf| match (path.strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(user_home)) => user_home.join(rest),
            _ => file.with_file_name("").join(path),
        };
        let local = Profile { provider: Provider::Directory(home.join("sources")), creators: None };
        let mut profiles = BTreeMap::from([(LOCAL_PROFILE.to_owned(), local)]);
        for (name, profile) in table.source_profiles {
            check_name("source profile", &name).map_err(|cause| cause.to_string())?;
            profiles.insert(
                name.clone(),
                profile.read(beside_file).map_err(|cause| format!("source profile `{name}`: {cause}"))?,
            );
        }
        let url = table.endpoint.map(|url| read_endpoint(url.trim(), table.allow_http)).transpose()?;
        Ok(Self {
            path: table.path.map_or_else(|| home.join("control"), beside_file),
            database: table.database,
            endpoint: url.map(|url| Endpoint { url, ca_file: table.ca_file.map(beside_file) }),
            profiles,
            run,
            requests_per_second: table.requests_per_second.unwrap_or(REQUESTS_PER_SECOND),
            commit_paths: table.commit_paths.map_or(COMMIT_PATHS, |paths| paths.get() as usize),
            credential_life: table.credential_seconds.map_or(900, |seconds| Millis::from(seconds.get())) * 1000,
            cache_bytes: u64::from(table.cache_mb.unwrap_or(1024).max(64)) << 20,
        })
    }
}

fn read_endpoint(text: &str, allow_http: bool) -> Result<Url, String> {
    let url = Url::parse(&format!("{}/", text.trim_end_matches('/')))
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.ok_or("`endpoint` must be a URL such as https://section.example")?;
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
    match url.scheme() {
        "http" if !is_loopback && !allow_http => {
            Err("`endpoint` would send tokens in the clear; use https, or set `allow_http = true`".to_owned())
        }
        _ => Ok(url),
    }
}

impl ProfileTable {
    fn read(self, beside_file: impl Fn(PathBuf) -> PathBuf) -> Result<Profile, String> {
        let message = |cause: toml::de::Error| cause.message().to_owned();
        let provider = match self.provider.to_lowercase().as_str() {
            "fs" => {
                Provider::Directory(beside_file(self.options.try_into::<DirectoryOptions>().map_err(message)?.root))
            }
            "s3" => match self.options.try_into().map_err(message)? {
                options @ (S3Options { access_key_id: Some(_), secret_access_key: Some(_), .. }
                | S3Options { ambient_credentials: true, .. }) => Provider::S3(options),
                _ => {
                    return Err(
                        "give `access_key_id` and `secret_access_key`, or `ambient_credentials = true`".to_owned()
                    );
                }
            },
            other => return Err(format!("`{other}` is not a provider; use `fs` or `s3`")),
        };
        let creator = |entry| match entry {
            CreatorEntry::Always(agent) => Ok(Creator { agent, expires_at_ms: None }),
            CreatorEntry::Until { agent, expires } => {
                let typed = expires.as_str().map_or_else(|| expires.to_string(), str::to_owned);
                let at =
                    time::parse_date(&typed).ok_or_else(|| format!("`{typed}` is not a date with the year first"))?;
                Ok(Creator { agent, expires_at_ms: Some(at) })
            }
        };
        Ok(Profile {
            provider,
            creators: self
                .creators
                .map(|all| all.into_iter().map(creator).collect::<Result<_, String>>())
                .transpose()?,
        })
    }
}
