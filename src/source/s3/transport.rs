//! Carries the storage library's requests, and adds what S3 offers or needs and the library lacks.
//!
//! - A removal and the end of a multipart upload can be conditional.
//! - A request fails for lack of progress, and not for taking long.
//! - A bucket that says to slow down is waited for much longer than one that cannot be reached.
//! - A listing is handed over unparsed, since the library refuses a whole page for one key that it dislikes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use http::header::{CONTENT_LENGTH, IF_MATCH, IF_NONE_MATCH};
use http::request::Parts;
use http::{HeaderName, HeaderValue, Method, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody, HttpService,
};
use object_store::{ClientConfigKey, ClientOptions};
use parking_lot::Mutex;

use crate::base::net;

/// A bucket may go on answering SlowDown, or any other server error, for this long.
pub(crate) const BUSY_TIMEOUT: Duration = Duration::from_secs(90);
const UNREACHABLE_TIMEOUT: Duration = Duration::from_secs(8);
/// Failures that lie further apart than this, which is more than the longest back-off, are separate outages.
const OUTAGE_GAP: Duration = Duration::from_secs(6);
const SILENCE: Duration = Duration::from_secs(30);
/// A body is handed to the connection in pieces of this size, and each piece counts as progress.
const PIECE: usize = 64 << 10;
/// The kernel's buffers take up to this much at once, and then drain unseen, at this many bytes a second or more.
const BUFFERED_BYTES: u64 = 4 << 20;
const SLOWEST_RATE: u64 = 8 << 10;

/// What must be at a key for a write or a removal to go ahead.
#[derive(Clone)]
pub(super) enum Condition {
    None,
    Absent,
    ETag(String),
}

struct Conditional {
    header: Option<(HeaderName, HeaderValue)>,
    is_refused: AtomicBool,
}

tokio::task_local! {
    static CONDITIONAL: Arc<Conditional>;
}

/// Runs a removal, or the end of a multipart upload, under a condition. Gives false if the server refused it for that.
/// The signature covers only the headers that it names, so one can be added afterwards.
pub(crate) async fn on_condition<T>(
    condition: &Condition,
    work: impl Future<Output = object_store::Result<T>>,
) -> object_store::Result<bool> {
    let header = match condition {
        Condition::None => None,
        Condition::Absent => Some((IF_NONE_MATCH, HeaderValue::from_static("*"))),
        Condition::ETag(tag) => Some((IF_MATCH, HeaderValue::from_str(tag).map_err(generic)?)),
    };
    let conditional = Arc::new(Conditional { header, is_refused: AtomicBool::new(false) });
    match CONDITIONAL.scope(conditional.clone(), work).await {
        Ok(_) => Ok(true),
        Err(_) if conditional.is_refused.load(Ordering::Relaxed) => Ok(false),
        Err(error) => Err(error),
    }
}

pub(crate) fn generic(cause: impl std::error::Error + Send + Sync + 'static) -> object_store::Error {
    object_store::Error::Generic { store: "S3", source: Box::new(cause) }
}

/// Among a request's extensions, this asks for the listing as it came. The response's then hold it.
#[derive(Clone, Default)]
pub(super) struct RawListing(pub Bytes);

#[derive(Debug)]
pub(super) struct Connector;

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let is_set = |key| options.get_config_value(&key).is_some_and(|value| value == "true");
        let mut builder = reqwest::Client::builder()
            .connect_timeout(Duration::from_secs(3))
            .https_only(!is_set(ClientConfigKey::AllowHttp));
        if is_set(ClientConfigKey::NoSystemCertificates) {
            builder = builder.tls_certs_only([]);
        }
        Ok(HttpClient::new(Transport { client: builder.build().map_err(generic)?, outage: Mutex::default() }))
    }
}

/// All requests share one, so that when the first has waited in vain, those after it do not each wait again.
#[derive(Debug)]
struct Outage {
    began: Instant,
    last_failure: Instant,
    timeout: Duration,
}

#[derive(Debug)]
struct Transport {
    client: reqwest::Client,
    outage: Mutex<Option<Outage>>,
}

fn failure(kind: HttpErrorKind, message: String) -> HttpError {
    HttpError::new_boxed(kind, message.into())
}

fn silent() -> HttpError {
    failure(HttpErrorKind::Unknown, format!("silent for {SILENCE:?}"))
}

impl Transport {
    /// The library sends a request again after a failure of the kind `Request`, and never after `Unknown`.
    fn note_failure(&self, timeout: Duration, cause: String) -> HttpError {
        let (now, mut outage) = (Instant::now(), self.outage.lock());
        outage.take_if(|outage| now - outage.last_failure > OUTAGE_GAP);
        let outage = outage.get_or_insert(Outage { began: now, last_failure: now, timeout });
        (outage.last_failure, outage.timeout) = (now, outage.timeout.max(timeout));
        let is_over = now - outage.began > outage.timeout;
        failure(if is_over { HttpErrorKind::Unknown } else { HttpErrorKind::Request }, cause)
    }

    async fn send(&self, head: &Parts, pieces: Vec<Bytes>) -> Result<reqwest::Response, HttpError> {
        let (sent, is_large) = (Arc::new(AtomicU64::new(0)), pieces.len() > 1);
        let mut headers = head.headers.clone();
        let body = if is_large {
            headers.insert(CONTENT_LENGTH, pieces.iter().map(Bytes::len).sum::<usize>().into());
            let sent = sent.clone();
            reqwest::Body::wrap_stream(futures_util::stream::iter(pieces).map(move |piece| {
                sent.fetch_add(piece.len() as u64, Ordering::Relaxed);
                Ok::<_, HttpError>(piece)
            }))
        } else {
            pieces.into_iter().next().unwrap_or_default().into()
        };
        let request = self.client.request(head.method.clone(), head.uri.to_string()).headers(headers).body(body);
        let (mut answer, mut moved) = (std::pin::pin!(request.send()), (0, Instant::now()));
        loop {
            match tokio::time::timeout(Duration::from_secs(1), &mut answer).await {
                Ok(Ok(response)) => return Ok(response),
                Ok(Err(error)) if error.is_builder() => return Err(HttpError::new(HttpErrorKind::Unknown, error)),
                Ok(Err(error)) => {
                    // A busy server answers before it has read a large body, which then breaks off here.
                    let timeout = if is_large && !error.is_connect() { BUSY_TIMEOUT } else { UNREACHABLE_TIMEOUT };
                    return Err(self.note_failure(timeout, net::with_causes(&error.without_url())));
                }
                Err(_) => {}
            }
            let sent = sent.load(Ordering::Relaxed);
            if sent != moved.0 {
                moved = (sent, Instant::now());
            } else if moved.1.elapsed() > SILENCE + Duration::from_secs(sent.min(BUFFERED_BYTES) / SLOWEST_RATE) {
                return Err(silent());
            }
        }
    }

    async fn send_on_condition(
        &self,
        mut head: Parts,
        pieces: Vec<Bytes>,
        conditional: &Conditional,
    ) -> Result<reqwest::Response, HttpError> {
        head.headers.extend(conditional.header.clone());
        let mut response = self.send(&head, pieces.clone()).await?;
        // Such a server was named when the FS was created.
        if response.status() == StatusCode::NOT_IMPLEMENTED
            && let Some((name, _)) = &conditional.header
        {
            head.headers.remove(name);
            response = self.send(&head, pieces).await?;
        }
        let refusals = [StatusCode::PRECONDITION_FAILED, StatusCode::CONFLICT, StatusCode::NOT_FOUND];
        conditional.is_refused.store(refusals.contains(&response.status()), Ordering::Relaxed);
        Ok(response)
    }
}

fn takes_condition(head: &Parts) -> bool {
    let names_upload = head.uri.query().is_some_and(|query| query.contains("uploadId="));
    head.method == if names_upload { Method::POST } else { Method::DELETE }
}

fn body_of(response: reqwest::Response) -> HttpResponseBody {
    let parts = tokio_stream::StreamExt::timeout(response.bytes_stream(), SILENCE).map(|part| match part {
        Ok(Ok(bytes)) => Ok(http_body::Frame::data(bytes)),
        Ok(Err(error)) => Err(HttpError::new(HttpErrorKind::Interrupted, error.without_url())),
        Err(_) => Err(silent()),
    });
    HttpResponseBody::new(StreamBody::new(parts))
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (head, body) = request.into_parts();
        let mut pieces = Vec::new();
        for part in body.into_data_stream().try_collect::<Vec<Bytes>>().await? {
            pieces.extend(part.chunks(PIECE).map(|piece| part.slice_ref(piece)));
        }
        let (is_listing, is_put) = (head.extensions.get::<RawListing>().is_some(), head.method == Method::PUT);
        let conditional = if takes_condition(&head) { CONDITIONAL.try_with(Arc::clone).ok() } else { None };
        let mut response = match conditional {
            Some(conditional) => self.send_on_condition(head, pieces, &conditional).await?,
            None => self.send(&head, pieces).await?,
        };
        let status = response.status();
        // Amazon answers a conditional write with 409 while another is under way, and asks that it be sent again.
        let is_busy = (status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED)
            || status == StatusCode::TOO_MANY_REQUESTS
            || (status == StatusCode::CONFLICT && is_put);
        if is_busy {
            return Err(self.note_failure(BUSY_TIMEOUT, format!("it answers {status}")));
        }
        if status == StatusCode::NOT_IMPLEMENTED {
            return Err(failure(HttpErrorKind::Unknown, format!("it answers {status}")));
        }
        self.outage.lock().take();

        let mut answer = HttpResponse::new(Bytes::from_static(b"<ListBucketResult/>").into());
        (*answer.status_mut(), *answer.headers_mut()) = (status, std::mem::take(response.headers_mut()));
        if is_listing && status.is_success() {
            answer.extensions_mut().insert(RawListing(body_of(response).bytes().await?));
        } else {
            *answer.body_mut() = body_of(response);
        }
        Ok(answer)
    }
}
