//! The `sectiond` command: the authority as a service, and what its operator does beside it.

mod manual;

use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{CommandFactory, Parser, Subcommand};
use nix::sys::signal::{SigHandler, Signal, signal};
use section::authority::Authority;
use section::base::error::Context;
use section::base::time;
use section::client::home::Home;
use section::config::Config;
use section::service::{self, Listen};
use section::{Code, Error, Result, control};

const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Section's authority, as a service for agents on other machines.
#[derive(Parser)]
#[command(name = "sectiond", version)]
struct Cli {
    /// The configuration file [default: config.toml in SECTION_HOME]
    #[arg(long, global = true, env = "SECTION_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve until SIGTERM or SIGINT, logging JSON lines to standard error
    Serve {
        #[arg(long, default_value = "127.0.0.1:7373")]
        addr: SocketAddr,
        /// The certificate chain, as PEM
        #[arg(long, value_name = "FILE", requires = "tls_key")]
        tls_cert: Option<PathBuf>,
        /// Its private key, as PEM
        #[arg(long, value_name = "FILE", requires = "tls_cert")]
        tls_key: Option<PathBuf>,
        /// Allow plain HTTP beyond loopback, because a proxy in front ends TLS
        #[arg(long)]
        behind_tls_proxy: bool,
    },
    /// Print a token that lets NAME log in once, within a week
    Invite { name: String },
    /// List the installations that have logged in
    Installations,
    /// End an installation's login and credentials
    Revoke { installation_id: String },
    #[command(hide = true)]
    WriteManual { dir: PathBuf },
}

fn described() -> clap::Command {
    let examples = [
        "sectiond serve --addr 0.0.0.0:7373 --tls-cert chain.pem --tls-key key.pem",
        "sectiond invite helper",
        "sectiond installations",
        "sectiond revoke INSTALLATION_ID",
    ];
    manual::with_examples(Cli::command(), "", &examples)
}

fn load(config: Option<PathBuf>) -> Result<(Home, Config)> {
    let home = Home::locate()?;
    let config =
        Config::load(home.dir(), config.map(std::path::absolute).transpose().doing("the configuration")?.as_deref())?;
    if config.endpoint.is_some() {
        return Err(Error::new(Code::InvalidConfig, "`endpoint` is for clients")
            .next("pass the service's own configuration with `--config`"));
    }
    Ok((home, config))
}

fn open(config: Option<PathBuf>) -> Result<Authority> {
    Authority::for_service(load(config)?.1)
}

/// By default glibc makes eight heaps for each core. Cached blocks end up in all of them and keep each at its greatest
/// size, which doubles the service's memory under load.
fn limit_heaps() {
    #[cfg(target_env = "gnu")]
    {
        let heaps = std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 4));
        // SAFETY: the call takes two numbers, and no other thread has started.
        unsafe { nix::libc::mallopt(nix::libc::M_ARENA_MAX, heaps as i32) };
    }
}

/// Waits for as long as the database is down, since it may start after this service does.
fn open_when_up(config: &Config) -> Result<Authority> {
    extern "C" fn exit_cleanly(_signal: i32) {
        signal_hook::low_level::exit(0);
    }
    // There is nothing to finish yet, and the server rolls back a migration that is cut short.
    handle_stop_signals(SigHandler::Handler(exit_cleanly))?;
    let mut pause = Duration::from_millis(100);
    let outcome = loop {
        match Authority::for_service(config.clone()) {
            Err(error) if control::is_down(&error) => {
                tracing::warn!(cause = %error, next = error.next_step(), "waiting for the database");
            }
            outcome => break outcome,
        }
        std::thread::sleep(pause);
        pause = LONGEST_PAUSE.min(2 * pause);
    };
    handle_stop_signals(SigHandler::SigDfl)?;
    outcome
}

fn handle_stop_signals(handler: SigHandler) -> Result<()> {
    for stop in [Signal::SIGTERM, Signal::SIGINT] {
        // SAFETY: the only handler that is passed here calls `_exit`, which is async-signal-safe.
        unsafe { signal(stop, handler) }.doing("catching signals")?;
    }
    Ok(())
}

fn run(cli: Cli) -> Result<()> {
    let say = |line: String| writeln!(std::io::stdout(), "{line}").doing("standard output");
    match cli.command {
        Command::Serve { addr, tls_cert, tls_key, behind_tls_proxy } => {
            let (home, config) = load(cli.config)?;
            let listen = Listen::new(addr, tls_cert.zip(tls_key), behind_tls_proxy)?;
            service::serve(open_when_up(&config)?, home.dir(), listen)
        }
        Command::Invite { name } => say(open(cli.config)?.invite(&name)?),
        Command::Installations => {
            for (name, it) in open(cli.config)?.installations()? {
                let state = if it.revoked_at_ms.is_some() { "revoked" } else { "active " };
                say(format!("{}  {}  {state}  {name}", it.installation_id, time::display(it.created_at_ms)))?;
            }
            Ok(())
        }
        Command::Revoke { installation_id } => open(cli.config)?.revoke_installation(installation_id.trim().parse()?),
        Command::WriteManual { dir } => manual::write(described(), &dir),
    }
}

fn main() -> ExitCode {
    limit_heaps();
    let cli = Cli::try_parse().unwrap_or_else(|usage| described().try_get_matches().err().unwrap_or(usage).exit());
    // A log that cannot be written must not cause a panic.
    tracing_subscriber::fmt().log_internal_errors(false).json().flatten_event(true).with_writer(std::io::stderr).init();
    let Err(error) = run(cli) else { return ExitCode::SUCCESS };
    // With nowhere left to write, the exit status still tells.
    let _ = writeln!(std::io::stderr(), "{}", error.explained());
    ExitCode::from(if error.is_invalid_input() { 2 } else { 1 })
}
