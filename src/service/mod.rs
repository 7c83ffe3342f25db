//! The authority over HTTP. It keeps nothing between requests, so any number of these may serve one control store.

mod handlers;
mod metrics;
mod reply;
mod watchers;

use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::routing::{get, post};
use axum_server::accept::NoDelayAcceptor;
use axum_server::tls_rustls::{RustlsAcceptor, RustlsConfig};
use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::authority::{Authority, Caller, Context};
use crate::base::error::Context as _;
use crate::base::ids::{InstallationId, LockToken};
use crate::base::{disk, net, scratch};
use crate::source::NO_PROGRESS;
use crate::{Code, Error, Result, wire};

/// How long requests under way may take to finish after a signal.
const GRACE: Duration = Duration::from_secs(60);

pub struct Listen {
    pub addr: SocketAddr,
    /// The certificate chain and its key, as PEM files.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// The operator's word that something in front ends TLS.
    pub behind_tls_proxy: bool,
}

struct Service {
    authority: Authority,
    /// This process's own place for commits on their way in.
    scratch: PathBuf,
    /// Requests by installation. Those of nobody share one allowance.
    rate: DefaultKeyedRateLimiter<Option<InstallationId>>,
    metrics: metrics::Metrics,
    watchers: watchers::Watchers,
    stopping: CancellationToken,
}

impl Service {
    fn context<'a>(&'a self, caller: &'a Caller, home: &'a Path) -> Context<'a> {
        Context { authority: &self.authority, caller, home, progress: NO_PROGRESS }
    }
}

/// Serves until SIGTERM or SIGINT, then lets the requests under way finish.
pub fn serve(authority: Authority, home: &Path, listen: &Listen) -> Result<()> {
    if listen.tls.is_none() && !listen.behind_tls_proxy && !listen.addr.ip().is_loopback() {
        return Err(Error::invalid(format!("plain HTTP on {} would expose every token", listen.addr))
            .next("pass `--tls-cert` and `--tls-key`, or `--behind-tls-proxy` if a proxy in front ends TLS"));
    }
    let scratch = home.join("uploads").join(LockToken::random().to_string());
    let _held = scratch::hold(&scratch)?;
    scratch::sweep(&home.join("uploads"), |_| false)?;
    let service = Arc::new(Service {
        rate: RateLimiter::keyed(Quota::per_second(authority.config().requests_per_second)),
        authority,
        scratch,
        metrics: Default::default(),
        watchers: Default::default(),
        stopping: CancellationToken::new(),
    });
    let path = |route| format!("/{route}");
    let routes = Router::new()
        .route(&path(wire::RPC), post(handlers::rpc))
        .route(&path(wire::CONTENT), post(handlers::content))
        .route(&path(wire::COMMIT), post(handlers::commit))
        .route(&path(wire::PROPOSE), post(handlers::propose))
        .route(&path(wire::EVENTS), post(watchers::follow))
        .route("/healthz", get(handlers::health))
        .route("/metrics", get(metrics::render))
        .fallback(handlers::unknown)
        .method_not_allowed_fallback(handlers::unknown)
        .with_state(service.clone())
        .into_make_service();

    net::wait(async {
        let unusable = |cause| {
            Error::new(Code::InvalidConfig, format!("the TLS certificate or key cannot be used: {cause}"))
                .next("give two PEM files")
        };
        let tls = match &listen.tls {
            Some((certificate, key)) => Some(RustlsConfig::from_pem_file(certificate, key).await.map_err(unusable)?),
            None => None,
        };
        let listener = TcpListener::bind(listen.addr)
            .and_then(|it| it.set_nonblocking(true).map(|()| it))
            .doing(&listen.addr.to_string())?;
        let (handle, addr) = (axum_server::Handle::new(), listener.local_addr().doing("listening")?);
        let server = axum_server::from_tcp(listener)
            .doing("listening")?
            .handle(handle.clone())
            .http1_only()
            .first_request_timeout(Duration::from_secs(30));
        let mut terminate = signal(SignalKind::terminate()).doing("catching signals")?;
        let stopping = service.stopping.clone();
        tokio::spawn(async move {
            tokio::select! { _ = terminate.recv() => {}, _ = tokio::signal::ctrl_c() => {} }
            tracing::info!("stopping");
            stopping.cancel();
            handle.graceful_shutdown(Some(GRACE));
        });
        tracing::info!(%addr, tls = tls.is_some(), "listening");
        match tls {
            Some(tls) => {
                server.acceptor(RustlsAcceptor::new(only_http1(&tls)).acceptor(NoDelayAcceptor)).serve(routes).await
            }
            None => server.acceptor(NoDelayAcceptor).serve(routes).await,
        }
        .doing("serving")
    })?;
    disk::remove_tree(&service.scratch)
}

/// The library offers HTTP/2 in the handshake even when it will not speak it.
fn only_http1(tls: &RustlsConfig) -> RustlsConfig {
    let mut config = rustls::ServerConfig::clone(&tls.get_inner());
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    RustlsConfig::from_config(Arc::new(config))
}
