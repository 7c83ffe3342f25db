//! Accepting connections, and bounding how many there are and how long each may stall.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{setsockopt, sockopt};
use parking_lot::Mutex;
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::base::ids::AgentId;
use crate::{Code, Error, Result};

/// For each account, and for all strangers together. One more closes the one that was used longest ago.
const CONNECTIONS: usize = 1024;
const BACKLOG: u32 = 4096;
/// What one connection may buffer in each direction, which bounds a request's headers too.
const BUFFER_BYTES: usize = 32 << 10;
/// For a TLS handshake, and for a request's headers. It is longer than a client keeps an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(100);
/// A client that takes nothing of its reply for this long is cut off by the kernel.
const STALL_TIMEOUT_MS: u32 = 60_000;
/// How long requests under way may take to finish after a signal.
const GRACE: Duration = Duration::from_secs(60);

/// The open connections, by whoever used each last. `None` stands for strangers.
#[derive(Default)]
struct Registry {
    uses: u64,
    by_account: HashMap<Option<AgentId>, BTreeMap<u64, CancellationToken>>,
}

pub(super) struct Connection {
    registry: Arc<Mutex<Registry>>,
    /// Where it is in the registry.
    place: Mutex<(Option<AgentId>, u64)>,
    evicted: CancellationToken,
}

impl Connection {
    pub(crate) fn count_against(&self, account: Option<AgentId>) {
        let (mut registry, mut place) = (self.registry.lock(), self.place.lock());
        registry.by_account.entry(place.0).or_default().remove(&place.1);
        registry.uses += 1;
        *place = (account, registry.uses);
        let open = registry.by_account.entry(account).or_default();
        open.insert(place.1, self.evicted.clone());
        if open.len() > CONNECTIONS
            && let Some((_, oldest)) = open.pop_first()
        {
            oldest.cancel();
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let (account, used) = *self.place.get_mut();
        self.registry.lock().by_account.entry(account).or_default().remove(&used);
    }
}

pub(crate) fn load_tls(certificates: &Path, key: &Path) -> Result<TlsAcceptor> {
    let load = || -> Result<_, Box<dyn std::error::Error>> {
        let chain = CertificateDer::pem_file_iter(certificates)?.collect::<Result<_, _>>()?;
        let provider = CryptoProvider::get_default().ok_or("TLS is not set up")?.clone();
        let builder =
            ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?.with_no_client_auth();
        Ok(builder.with_single_cert(chain, PrivateKeyDer::from_pem_file(key)?)?)
    };
    let mut config = load().map_err(|cause| {
        Error::new(Code::InvalidConfig, format!("the TLS certificate or key cannot be used: {cause}"))
            .next("give two PEM files")
    })?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}

pub(super) fn listen(addr: SocketAddr) -> io::Result<TcpListener> {
    // The usual soft limit of 1,024 descriptors would let strangers take them all.
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)?;
    let socket = if addr.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(addr)?;
    socket.listen(BACKLOG)
}

/// Serves until `stopping`, then lets the requests under way finish. Each request carries its [`Connection`].
pub(super) async fn accept(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    routes: Router,
    stopping: CancellationToken,
) {
    let (registry, tasks) = (Arc::<Mutex<Registry>>::default(), TaskTracker::new());
    while let Some(accepted) = stopping.run_until_cancelled(listener.accept()).await {
        let stream = match accepted.and_then(|(stream, _)| tune(stream)) {
            Ok(stream) => stream,
            Err(error) => {
                tracing::warn!("a connection was not accepted: {error}");
                tokio::time::sleep(Duration::from_millis(10)).await;
                continue;
            }
        };
        let evicted = CancellationToken::new();
        let connection =
            Arc::new(Connection { registry: registry.clone(), place: Mutex::default(), evicted: evicted.clone() });
        connection.count_against(None);
        let (tls, routes, stopping) = (tls.clone(), routes.clone(), stopping.clone());
        tasks.spawn(evicted.run_until_cancelled_owned(async move {
            let Some(tls) = tls else { return speak_http(stream, connection, routes, stopping).await };
            let handshake = tokio::time::timeout(IDLE_TIMEOUT, tls.accept(stream));
            if let Some(Ok(Ok(stream))) = stopping.run_until_cancelled(handshake).await {
                speak_http(stream, connection, routes, stopping).await;
            }
        }));
    }
    drop(listener);
    tasks.close();
    if tokio::time::timeout(GRACE, tasks.wait()).await.is_err() {
        tracing::warn!("stopping with requests under way");
    }
}

fn tune(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true)?;
    setsockopt(&stream, sockopt::TcpUserTimeout, &STALL_TIMEOUT_MS)?;
    Ok(stream)
}

async fn speak_http(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    connection: Arc<Connection>,
    routes: Router,
    stopping: CancellationToken,
) {
    let routes = TowerToHyperService::new(routes);
    let answer = service_fn(move |mut request: http::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(connection.clone());
        routes.call(request)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(BUFFER_BYTES);
    let mut serving = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), answer));
    if stopping.run_until_cancelled(serving.as_mut()).await.is_none() {
        serving.as_mut().graceful_shutdown();
        // A connection that breaks is the client's to report.
        let _ = serving.await;
    }
}
