//! Opens a connection as libpq does: each host in turn, with and without TLS in the order that `sslmode` gives.

use std::io;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use nix::unistd::{User, geteuid};
use postgres::config::{self, ChannelBinding, LoadBalanceHosts, SslNegotiation, TargetSessionAttrs};
use postgres::{Client, Config, NoTls};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::connection_string::{Parameters, invalid};
use super::tls::{self, SslMode};
use super::{TIMEOUT, password_file};
use crate::base::net;
use crate::control::{down, is_down};
use crate::{Code, Error, Result};

/// This is where Debian's and Red Hat's builds put the socket.
const DEFAULT_SOCKET_DIR: &str = "/var/run/postgresql";
const DEFAULT_PORT: u16 = 5432;
/// An attempt that timed out keeps its thread until the server answers or hangs up. This bounds those, for each host.
const MAX_OPEN_ATTEMPTS: usize = 64;

pub(super) struct Connector {
    parameters: Parameters,
    mode: SslMode,
    /// The settings that all hosts share.
    config: Config,
    hosts: Vec<Host>,
    shuffles_hosts: bool,
    /// It covers the whole handshake, where the client library's own covers only the TCP connection.
    timeout: Duration,
}

struct Host {
    /// A host name, an address, or the directory of a socket.
    name: String,
    address: Option<IpAddr>,
    port: u16,
    /// Each attempt under way holds a clone.
    attempts: Arc<()>,
}

impl Connector {
    pub(super) fn new(connection_string: &str) -> Result<Self> {
        let variable = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into_owned());
        let parameters = Parameters::parse(connection_string, variable)?;
        let mode = tls::mode(&parameters)?;
        let config = shared_config(&parameters, mode)?;
        Ok(Self {
            hosts: hosts(&parameters, mode)?,
            shuffles_hosts: config.get_load_balance_hosts() == LoadBalanceHosts::Random,
            timeout: config.get_connect_timeout().copied().unwrap_or(Duration::MAX),
            parameters,
            mode,
            config,
        })
    }

    /// A host that is down is passed over. One that refuses the connection ends the search.
    pub(super) fn connect(&self) -> Result<Client> {
        let mut hosts: Vec<&Host> = self.hosts.iter().collect();
        if self.shuffles_hosts {
            hosts.sort_by_cached_key(|_| getrandom::u32().unwrap_or_default());
        }
        let mut outcome = Err(invalid("it names no host"));
        for host in hosts {
            outcome = self.connect_to(host);
            if !outcome.as_ref().is_err_and(is_down) {
                break;
            }
        }
        outcome
    }

    fn connect_to(&self, host: &Host) -> Result<Client> {
        use config::SslMode::{Disable, Prefer, Require};

        // A Unix socket never carries TLS, whatever the mode.
        if self.mode == SslMode::Disable || (host.name.starts_with('/') && host.address.is_none()) {
            return self.attempt(host, Disable, None);
        }
        let tls = MakeRustlsConnect::new(tls::client_config(&self.parameters, self.mode)?);
        let (first, fallback) = match self.mode {
            SslMode::Allow => (Disable, Require),
            SslMode::Prefer => (Prefer, Disable),
            _ => return self.attempt(host, Require, Some(tls)),
        };
        let refusal = match self.attempt(host, first, Some(tls.clone())) {
            Err(error) if !is_down(&error) => error,
            outcome => return outcome,
        };
        match self.attempt(host, fallback, Some(tls)) {
            Err(error) if !is_down(&error) && error.to_string() != refusal.to_string() => {
                Err(Error::new(error.code(), format!("{refusal}; then {error}")).next(error.next_step()))
            }
            outcome => outcome,
        }
    }

    fn attempt(&self, host: &Host, mode: config::SslMode, tls: Option<MakeRustlsConnect>) -> Result<Client> {
        let mut config = self.config.clone();
        config.host(&host.name).port(host.port).ssl_mode(mode);
        if let Some(address) = host.address {
            config.hostaddr(address);
        }
        if let Some(password) = self.password(host) {
            config.password(password);
        }
        // The host is named only in the next step, which the pool does not pass on to the service's clients.
        let next = format!("check `database`, and the server at {}, port {}", host.name, host.port);
        if Arc::strong_count(&host.attempts) > MAX_OPEN_ATTEMPTS {
            return Err(down("the server has left too many connections unanswered").next(next));
        }
        let (sender, receiver) = crossbeam_channel::bounded(1);
        let under_way = host.attempts.clone();
        let connect = move || {
            let _under_way = under_way;
            let outcome = match tls {
                Some(tls) => config.connect(tls),
                None => config.connect(NoTls),
            };
            // Nobody receives it after a timeout, and then the connection closes.
            let _ = sender.send(outcome);
        };
        std::thread::Builder::new().spawn(connect).map_err(down)?;
        match receiver.recv_timeout(self.timeout) {
            Ok(outcome) => outcome.map_err(|error| start_up_failure(error).next(next)),
            Err(_) => Err(down("the server did not answer within `connect_timeout`").next(next)),
        }
    }

    fn password(&self, host: &Host) -> Option<String> {
        if let Some(password) = self.parameters.get("password") {
            return Some(password.to_owned());
        }
        let file = match self.parameters.get("passfile") {
            Some(named) => PathBuf::from(named),
            None => std::env::home_dir()?.join(".pgpass"),
        };
        let name = if host.name == DEFAULT_SOCKET_DIR { "localhost" } else { &host.name };
        password_file::find(&file, [name, &host.port.to_string(), self.config.get_dbname()?, self.config.get_user()?])
    }
}

/// Tells a server that is down, which is worth waiting for, from one that refuses this configuration.
pub(crate) fn start_up_failure(error: postgres::Error) -> Error {
    let (cause, may_pass) = if let Some(answer) = error.as_db_error() {
        // These SQLSTATEs are a lost connection, a standby, a conflict, exhausted resources, a lock not granted, a
        // server that is starting or stopping, and a fault of its disk.
        let passing = ["08", "25006", "40", "53", "55P03", "57", "58"];
        let is_passing = passing.iter().any(|prefix| answer.code().code().starts_with(prefix));
        // A pooler may send class 08 both when its server is down and when the password is wrong.
        (answer.message().to_owned(), is_passing && !answer.message().contains("authentication failed"))
    } else {
        // TLS reports its refusals as invalid data or input.
        let cause = std::error::Error::source(&error).and_then(|cause| cause.downcast_ref::<io::Error>());
        let is_network = cause
            .is_some_and(|cause| !matches!(cause.kind(), io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput));
        (net::with_causes(&error), is_network || error.is_closed())
    };
    if may_pass {
        return down(cause);
    }
    Error::new(Code::InvalidConfig, format!("PostgreSQL cannot be used: {cause}"))
        .next("check `database`, and that its role may create tables there")
}

fn hosts(parameters: &Parameters, mode: SslMode) -> Result<Vec<Host>> {
    let (names, addresses, ports) = (parameters.list("host"), parameters.list("hostaddr"), parameters.list("port"));
    let count = names.len().max(addresses.len()).max(1);
    if !names.is_empty() && !addresses.is_empty() && names.len() != addresses.len() {
        return Err(invalid("`host` and `hostaddr` must list as many as each other"));
    }
    if ports.len() > 1 && ports.len() != count {
        return Err(invalid("`port` must give one port, or one for each host"));
    }
    let mut hosts = Vec::new();
    for index in 0..count {
        let port = match ports.get(index).or(ports.first()).map(|port| port.trim()) {
            None | Some("") => DEFAULT_PORT,
            Some(port) => match port.parse() {
                Ok(port @ 1..) => port,
                _ => return Err(invalid("`port` must be a number from 1 to 65535")),
            },
        };
        let address: Option<IpAddr> = match addresses.get(index).copied() {
            None | Some("") => None,
            Some(address) => Some(address.parse().map_err(|_| invalid("`hostaddr` must be an IP address"))?),
        };
        let name = match (names.get(index).copied().unwrap_or_default(), address) {
            ("", None) => DEFAULT_SOCKET_DIR.to_owned(),
            ("", Some(_)) if mode == SslMode::VerifyFull => {
                return Err(invalid("`sslmode=verify-full` needs `host` beside `hostaddr`"));
            }
            ("", Some(address)) => address.to_string(),
            (name, _) if name.starts_with('@') => return Err(invalid("`host` cannot be an abstract socket")),
            (name, _) => name.to_owned(),
        };
        hosts.push(Host { name, address, port, attempts: Arc::default() });
    }
    Ok(hosts)
}

fn shared_config(parameters: &Parameters, mode: SslMode) -> Result<Config> {
    let mut config = Config::new();
    let user = match parameters.get("user") {
        Some(user) => user.to_owned(),
        None => User::from_uid(geteuid()).ok().flatten().ok_or_else(|| invalid("it needs a `user`"))?.name,
    };
    config.user(&user).dbname(parameters.get("dbname").unwrap_or(&user));
    if let Some(options) = parameters.get("options") {
        config.options(options);
    }
    if let Some(name) = parameters.get("application_name").or(parameters.get("fallback_application_name")) {
        config.application_name(name);
    }

    let bindings = [
        ("disable", ChannelBinding::Disable),
        ("prefer", ChannelBinding::Prefer),
        ("require", ChannelBinding::Require),
    ];
    if let Some(binding) = parameters.choice("channel_binding", &bindings)? {
        config.channel_binding(binding);
    }
    // Without GSSAPI, `prefer` is the same as `disable`.
    parameters.choice("gssencmode", &[("disable", ()), ("prefer", ())])?;
    if parameters.choice("sslnegotiation", &[("postgres", false), ("direct", true)])? == Some(true) {
        if mode < SslMode::Require {
            return Err(invalid("`sslnegotiation=direct` needs `sslmode=require` or stronger"));
        }
        config.ssl_negotiation(SslNegotiation::Direct);
    }
    // Section writes, so it has no use for a standby, or for a primary that is read-only.
    let targets = [("any", false), ("read-write", true), ("primary", true)];
    if parameters.choice("target_session_attrs", &targets)? == Some(true) {
        config.target_session_attrs(TargetSessionAttrs::ReadWrite);
    }
    if parameters.choice("load_balance_hosts", &[("disable", false), ("random", true)])? == Some(true) {
        config.load_balance_hosts(LoadBalanceHosts::Random);
    }
    set_timeouts(&mut config, parameters)?;
    Ok(config)
}

/// The defaults are shorter than libpq's, so that a server that vanishes is noticed. Zero or less turns one off.
fn set_timeouts(config: &mut Config, parameters: &Parameters) -> Result<()> {
    let duration = |keyword: &str, unit: Duration, default: Option<Duration>| -> Result<Option<Duration>> {
        match parameters.number::<i32>(keyword)? {
            None => Ok(default),
            Some(count @ 1..) => Ok(Some(unit * count.unsigned_abs())),
            Some(_) => Ok(None),
        }
    };
    let second = Duration::from_secs(1);
    if let Some(timeout) = duration("connect_timeout", second, Some(TIMEOUT))? {
        config.connect_timeout(timeout);
    }
    if let Some(timeout) = duration("tcp_user_timeout", Duration::from_millis(1), Some(4 * TIMEOUT))? {
        config.tcp_user_timeout(timeout);
    }
    if let Some(idle) = duration("keepalives_idle", second, Some(4 * TIMEOUT))? {
        config.keepalives_idle(idle);
    }
    if let Some(interval) = duration("keepalives_interval", second, None)? {
        config.keepalives_interval(interval);
    }
    if let Some(count @ 1..) = parameters.number::<i32>("keepalives_count")? {
        config.keepalives_retries(count.unsigned_abs());
    }
    config.keepalives(parameters.number::<i32>("keepalives")? != Some(0));
    Ok(())
}
