//! Talking to a service. Every wait is bounded by silence, not by length: a transfer may take as long as it moves.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use reqwest::{Body, RequestBuilder, Response, Url};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::home::Login;
use crate::api::{Credential, PresignedFile, Reply};
use crate::authority::Caller;
use crate::base::error::Context;
use crate::base::time::{self, Millis};
use crate::base::{disk, net};
use crate::config::Endpoint;
use crate::records::SchemaVersion;
use crate::wire::{self, Answer, Rpc};
use crate::{Code, Error, Result};

/// A service that is silent for this long has missed several heartbeats.
const SILENCE: Duration = Duration::from_secs(10);
/// A request is sent again for this long while the service says that its sender has too much under way.
const BUSY_TIMEOUT: Duration = Duration::from_secs(90);
const UPLOAD_PART: usize = 256 << 10;

pub(super) struct Http {
    client: reqwest::Client,
    url: Url,
    /// This is set while the last thing heard from the service was a timeout.
    stalled: AtomicBool,
}

/// A body that can be made again, for a second try.
pub(super) type Upload<'a> = &'a dyn Fn() -> WriteBody;
pub(super) type WriteBody = Box<dyn FnOnce(&mut dyn Write) -> io::Result<()> + Send>;

impl Http {
    pub(super) fn new(Endpoint { url, ca_file }: &Endpoint) -> Result<Self> {
        net::runtime();
        let mut builder = reqwest::Client::builder()
            .connect_timeout(SILENCE / 2)
            .redirect(reqwest::redirect::Policy::none())
            .tcp_nodelay(true);
        if let Some(file) = ca_file {
            let bad = |cause: &dyn std::fmt::Display| {
                Error::new(Code::InvalidConfig, format!("`ca_file` {}: {cause}", file.display()))
            };
            let pem = std::fs::read(file).map_err(|cause| bad(&cause))?;
            builder = builder.tls_certs_only(reqwest::Certificate::from_pem_bundle(&pem).map_err(|cause| bad(&cause))?);
        } else if url.scheme() == "http" {
            // Loading the system's certificates takes longer than most commands.
            builder = builder.tls_certs_only([]).no_proxy();
        }
        let client = builder.build().map_err(|cause| Error::new(Code::InvalidConfig, net::with_causes(&cause)))?;
        Ok(Self { client, url: url.clone(), stalled: AtomicBool::new(false) })
    }

    fn unavailable(&self, cause: impl std::fmt::Display) -> Error {
        Error::new(Code::ServiceUnavailable, format!("{} does not answer: {cause}", self.url))
            .next("check the service and the endpoint, then try again")
    }

    /// `moved` counts what is being sent meanwhile, which is a sign of life too.
    fn until_silent<T>(&self, work: impl Future<Output = reqwest::Result<T>>, moved: &AtomicU64) -> Result<T> {
        let mut work = std::pin::pin!(work);
        loop {
            let before = moved.load(Ordering::Relaxed);
            match net::wait(async { tokio::time::timeout(SILENCE, &mut work).await }) {
                Ok(outcome) => {
                    self.stalled.store(outcome.as_ref().is_err_and(reqwest::Error::is_timeout), Ordering::Relaxed);
                    // A presigned URL is as good as a key for a while, so no URL goes into a message.
                    return outcome.map_err(|cause| self.unavailable(net::with_causes(&cause.without_url())));
                }
                Err(_) if moved.load(Ordering::Relaxed) != before => {}
                Err(_) => {
                    self.stalled.store(true, Ordering::Relaxed);
                    return Err(self.unavailable(format_args!("silent for {SILENCE:?}")));
                }
            }
        }
    }

    fn post(&self, route: &str) -> RequestBuilder {
        self.client.post(format!("{}{route}", self.url))
    }

    fn send(&self, request: RequestBuilder, moved: &AtomicU64) -> Result<Incoming<'_>> {
        let response = self.until_silent(async { request.send().await }, moved)?;
        let (status, incoming) = (response.status(), |response| Incoming { http: self, response, part: Bytes::new() });
        if status.is_success() {
            return Ok(incoming(response));
        }
        match serde_json::from_reader::<_, Answer<()>>(BufReader::new(incoming(response).take(64 << 20))) {
            Ok(Answer::Error(error)) => Err(error),
            _ => Err(self.unavailable(format_args!("HTTP {status}"))),
        }
    }

    /// Calls one of the methods that come before a credential.
    pub(crate) fn call_anonymously<T: DeserializeOwned>(
        &self,
        method: &str,
        params: impl Serialize,
        login: Option<&Login>,
    ) -> Result<T> {
        let mut request = self.post(wire::RPC);
        if let Some(login) = login {
            request = identify(request, login, &login.token);
        }
        self.send(request.body(encode(&Rpc { method: method.to_owned(), params })?), &AtomicU64::new(0))?.answer()
    }
}

fn identify(request: RequestBuilder, login: &Login, token: &str) -> RequestBuilder {
    request.bearer_auth(token).header(wire::INSTALLATION, login.installation_id.to_string())
}

pub(super) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).doing("encoding a request")
}

/// A response's body.
pub(super) struct Incoming<'a> {
    http: &'a Http,
    response: Response,
    part: Bytes,
}

impl Incoming<'_> {
    pub(super) fn answer<T: DeserializeOwned>(self) -> Result<T> {
        Ok(self.reply()?.value)
    }

    pub(super) fn reply<T: DeserializeOwned>(mut self) -> Result<Reply<T>> {
        let mut bytes = Vec::new();
        self.read_to_end(&mut bytes).doing("reading an answer")?;
        serde_json::from_slice::<Answer<T>>(&bytes)
            .map_err(|cause| self.http.unavailable(format_args!("its answer is not Section's: {cause}")))?
            .into_reply()
    }

    pub(crate) fn exactly(&mut self, len: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(len as usize);
        while (bytes.len() as u64) < len {
            let (http, wanted) = (self.http, len as usize - bytes.len());
            let part = self.fill_buf().doing("reading content")?;
            if part.is_empty() {
                return Err(http.unavailable("its answer broke off"));
            }
            let taken = wanted.min(part.len());
            bytes.extend_from_slice(&part[..taken]);
            self.consume(taken);
        }
        Ok(bytes)
    }
}

impl BufRead for Incoming<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.part.is_empty() {
            let Some(part) = self.http.until_silent(self.response.chunk(), &AtomicU64::new(0))? else { break };
            self.part = part;
        }
        Ok(&self.part)
    }

    fn consume(&mut self, taken: usize) {
        self.part.advance(taken);
    }
}

impl Read for Incoming<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?.read(buffer).inspect(|taken| self.consume(*taken))
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct HeldCredential {
    schema_version: SchemaVersion,
    token: String,
    renew_at_ms: Millis,
}

/// One login's connection.
pub(super) struct Remote {
    http: Http,
    login: Login,
    /// The commands of one installation share this file, so that each need not ask for its own credential.
    credential_file: PathBuf,
    credential: Mutex<Option<HeldCredential>>,
}

impl Remote {
    pub(super) fn new(endpoint: &Endpoint, login: Login, credential_file: PathBuf) -> Result<Self> {
        let credential = Mutex::new(disk::read_json(&credential_file).ok().flatten());
        Ok(Self { http: Http::new(endpoint)?, login, credential_file, credential })
    }

    /// Fails at once while the service is known to hang, so that a mount is not held up again and again.
    pub(crate) fn check_not_stalled(&self) -> Result<()> {
        if self.http.stalled.load(Ordering::Relaxed) { Err(self.http.unavailable("it fell silent")) } else { Ok(()) }
    }

    fn token(&self, renew: bool) -> Result<String> {
        if let Some(held) = self.credential.lock().as_ref().filter(|held| !renew && time::now() < held.renew_at_ms) {
            return Ok(held.token.clone());
        }
        let Credential { token, life_ms } =
            self.http.call_anonymously(wire::ISSUE_CREDENTIAL, (), Some(&self.login))?;
        let held = HeldCredential {
            schema_version: SchemaVersion,
            token: token.clone(),
            renew_at_ms: time::now() + life_ms / 2,
        };
        // Without the file the next command only asks for another.
        let _ = disk::write_json(&self.credential_file, &held);
        *self.credential.lock() = Some(held);
        Ok(token)
    }

    fn send(&self, route: &str, caller: &Caller, body: impl Fn(&Arc<AtomicU64>) -> Body) -> Result<Incoming<'_>> {
        let attempt = |token: String| {
            let moved = Arc::default();
            let mut request = identify(self.http.post(route), &self.login, &token).body(body(&moved));
            if let Some(seat) = caller.acting_as {
                request = request.header(wire::ACT_AS, seat.to_string());
            }
            if let Some((fs, room)) = &caller.room {
                request = request.header(wire::ROOM, format!("{fs}/{room}"));
            }
            self.http.send(request, &moved)
        };
        let began = Instant::now();
        loop {
            let outcome = match self.token(false).and_then(attempt) {
                Err(error) if error.code() == Code::UnknownAgent && !error.is_invalid_input() => {
                    self.token(true).and_then(attempt)
                }
                other => other,
            };
            // A mount that is told to slow down does so, and fails no file operation for it.
            match outcome.as_ref().err().and_then(|error| error.detail(wire::RETRY_AFTER)?.as_u64()) {
                Some(wait) if began.elapsed() < BUSY_TIMEOUT => {
                    std::thread::sleep(Duration::from_millis(wait).min(SILENCE))
                }
                _ => return outcome,
            }
        }
    }

    pub(super) fn request(&self, route: &str, caller: &Caller, request: &impl Serialize) -> Result<Incoming<'_>> {
        let body = Bytes::from(encode(request)?);
        self.send(route, caller, |_| body.clone().into())
    }

    pub(crate) fn upload(&self, route: &str, caller: &Caller, upload: Upload<'_>) -> Result<Incoming<'_>> {
        self.send(route, caller, |moved| {
            let ((send, receive), write, moved) = (tokio::sync::mpsc::channel(2), upload(), moved.clone());
            std::thread::spawn(move || {
                let mut out = io::BufWriter::with_capacity(UPLOAD_PART, Outgoing { send: send.clone(), moved });
                // Failing the body is what tells the service that it is not whole. A request that is over needs no
                // telling.
                let _ = write(&mut out).and_then(|()| out.flush()).map_err(|error| send.blocking_send(Err(error)));
            });
            Body::wrap_stream(tokio_stream::wrappers::ReceiverStream::new(receive))
        })
    }

    /// Reads a range of a presigned URL. The service's credential is not sent there.
    pub(crate) fn download(&self, link: &PresignedFile, offset: u64, len: u64) -> Result<Vec<u8>> {
        let direct =
            Http { client: self.http.client.clone(), url: self.http.url.clone(), stalled: AtomicBool::new(false) };
        let request = direct
            .client
            .get(&link.url)
            .header(reqwest::header::IF_MATCH, &link.e_tag)
            .header(reqwest::header::RANGE, format!("bytes={offset}-{}", offset + len - 1));
        direct.send(request, &AtomicU64::new(0))?.exactly(len)
    }
}

struct Outgoing {
    send: tokio::sync::mpsc::Sender<io::Result<Vec<u8>>>,
    moved: Arc<AtomicU64>,
}

impl Write for Outgoing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.moved.fetch_add(1, Ordering::Relaxed);
        self.send.blocking_send(Ok(bytes.to_vec())).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
