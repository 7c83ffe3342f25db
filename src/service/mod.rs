//! The authority over HTTP. It keeps nothing between requests, so any number of these may serve one control store.

mod accounts;
mod admission;
mod connections;
mod downloads;
mod handlers;
mod job;
mod metrics;
mod reply;
mod request;
mod watchers;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::routing::{get, post};
use tokio::signal::unix::{SignalKind, signal};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use self::admission::Admission;
use crate::authority::{Authority, Caller, Context};
use crate::base::error::Context as _;
use crate::base::ids::LockToken;
use crate::base::{disk, net, scratch};
use crate::source::NO_PROGRESS;
use crate::{Error, Result, wire};

pub struct Listen {
    addr: SocketAddr,
    tls: Option<TlsAcceptor>,
}

impl Listen {
    /// `tls` is the certificate chain and its key, as PEM files. `behind_tls_proxy` is the operator's word that
    /// something in front ends TLS.
    pub fn new(addr: SocketAddr, tls: Option<(PathBuf, PathBuf)>, behind_tls_proxy: bool) -> Result<Self> {
        if tls.is_none() && !behind_tls_proxy && !addr.ip().is_loopback() {
            return Err(Error::invalid(format!("plain HTTP on {addr} would expose every token"))
                .next("pass `--tls-cert` and `--tls-key`, or `--behind-tls-proxy` if a proxy in front ends TLS"));
        }
        net::runtime();
        Ok(Self { addr, tls: tls.map(|(chain, key)| connections::load_tls(&chain, &key)).transpose()? })
    }
}

struct Service {
    authority: Authority,
    /// This process's own place for commits on their way in.
    scratch: PathBuf,
    admission: Admission,
    metrics: metrics::Metrics,
    feeds: watchers::Feeds,
    last_health_check: tokio::sync::Mutex<Option<(Instant, bool)>>,
    stopping: CancellationToken,
}

impl Service {
    fn context<'a>(&'a self, caller: &'a Caller, home: &'a Path) -> Context<'a> {
        Context { authority: &self.authority, caller, home, progress: NO_PROGRESS }
    }
}

/// Serves until SIGTERM or SIGINT, then lets the requests under way finish.
pub fn serve(authority: Authority, home: &Path, listen: Listen) -> Result<()> {
    let scratch = home.join("uploads").join(LockToken::random().to_string());
    let _held = scratch::hold(&scratch)?;
    scratch::sweep(&home.join("uploads"), |_| false)?;
    let service = Arc::new(Service {
        admission: Admission::new(authority.config().requests_per_second),
        authority,
        scratch,
        metrics: Default::default(),
        feeds: Default::default(),
        last_health_check: Default::default(),
        stopping: CancellationToken::new(),
    });
    let path = |route| format!("/{route}");
    let routes = Router::new()
        .route(&path(wire::RPC), post(handlers::rpc))
        .route(&path(wire::CONTENT), post(downloads::content))
        .route(&path(wire::COMMIT), post(handlers::commit))
        .route(&path(wire::PROPOSE), post(handlers::propose))
        .route(&path(wire::SNAPSHOT), post(handlers::snapshot))
        .route(&path(wire::EVENTS), post(watchers::follow))
        .route("/healthz", get(handlers::health))
        .route("/metrics", get(metrics::render))
        .fallback(handlers::unknown)
        .method_not_allowed_fallback(handlers::unknown)
        .with_state(service.clone());

    net::wait(async {
        let listener = connections::listen(listen.addr).doing(&listen.addr.to_string())?;
        let addr = listener.local_addr().doing("listening")?;
        let mut terminate = signal(SignalKind::terminate()).doing("catching signals")?;
        let stopping = service.stopping.clone();
        tokio::spawn(async move {
            tokio::select! { _ = terminate.recv() => {}, _ = tokio::signal::ctrl_c() => {} }
            tracing::info!("stopping");
            stopping.cancel();
        });
        tracing::info!(%addr, tls = listen.tls.is_some(), "listening");
        connections::accept(listener, listen.tls, routes, service.stopping.clone()).await;
        Ok::<_, Error>(())
    })?;
    disk::remove_tree(&service.scratch)
}
