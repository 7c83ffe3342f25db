//! The requests. A caller is authenticated before more than a few kilobytes of its body are read.

use std::io::{self, BufRead, BufReader, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use governor::clock::Clock;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::Service;
use super::reply::{self, blocking, when_ready};
use crate::authority::commit::{self, Submit};
use crate::authority::content::ReadFiles;
use crate::authority::proposals::Propose;
use crate::authority::{Call, Caller, methods};
use crate::base::error::Context;
use crate::base::ids::InstallationId;
use crate::base::limits;
use crate::base::time::Millis;
use crate::policy::action::Action;
use crate::wire::{self, Rpc};
use crate::{Code, Error, Result};

/// What may be sent without a credential.
const ANONYMOUS_BYTES: usize = 16 << 10;
/// How long a client may fall silent in the middle of a body.
const BODY_PATIENCE: Duration = Duration::from_secs(30);
/// Small files are sent together in parts of about this size.
const PART_BYTES: usize = 256 << 10;

pub type Shared = State<Arc<Service>>;

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn claim(headers: &HeaderMap) -> Result<(InstallationId, &str)> {
    let installation = text(headers, wire::INSTALLATION).and_then(|id| id.parse().ok());
    let token = text(headers, header::AUTHORIZATION.as_str()).and_then(|value| value.strip_prefix("Bearer "));
    installation
        .zip(token)
        .ok_or_else(|| Error::new(Code::UnknownAgent, "the request has no token, or no installation id"))
}

pub async fn authenticate(service: &Arc<Service>, headers: &HeaderMap) -> Result<(Caller, Millis)> {
    let (service, headers) = (service.clone(), headers.clone());
    blocking(move || {
        let known = claim(&headers)
            .and_then(|(id, token)| service.authority.check_credential(id, token, text(&headers, wire::ACT_AS)));
        service.check_rate(known.as_ref().ok().map(|(caller, _)| caller.installation))?;
        let (mut caller, expires_at_ms) = known?;
        if headers.contains_key(wire::ROOM) {
            let room = text(&headers, wire::ROOM).and_then(|value| value.split_once('/'));
            let (fs, room) = room.ok_or_else(|| Error::invalid("a room is given as FS_ID/NAME"))?;
            caller.room = Some((fs.parse()?, room.to_owned()));
        }
        Ok((caller, expires_at_ms))
    })
    .await
}

fn parts(body: Body) -> impl Stream<Item = io::Result<Bytes>> + Send + Unpin {
    let broke_off = || Error::invalid("the request's body broke off").next("send it again").into();
    Box::pin(
        tokio_stream::StreamExt::timeout(body.into_data_stream(), BODY_PATIENCE)
            .map(move |part| part.ok().and_then(Result::ok).ok_or_else(broke_off)),
    )
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|cause| Error::invalid(format!("the request is not valid: {cause}")).next("see the protocol"))
}

pub async fn read_json<T: DeserializeOwned>(headers: &HeaderMap, body: Body, limit: usize) -> Result<T> {
    let check = |length| limits::check("bytes in a request", length, limit);
    check(text(headers, header::CONTENT_LENGTH.as_str()).and_then(|length| length.parse().ok()).unwrap_or(0))?;
    let (mut bytes, mut parts) = (Vec::new(), parts(body));
    while let Some(part) = parts.next().await {
        bytes.extend_from_slice(&part.doing("reading a request")?);
        check(bytes.len())?;
    }
    parse(&bytes)
}

impl Service {
    fn check_rate(&self, installation: Option<InstallationId>) -> Result<()> {
        self.rate.check_key(&installation).map_err(|refusal| {
            let (limit, wait) =
                (self.authority.config().requests_per_second, refusal.wait_time_from(self.rate.clock().now()));
            Error::new(Code::LimitExceeded, format!("requests in a second: over the limit of {limit}"))
                .with("limit", limit)
                .with(wire::RETRY_AFTER, wait.as_millis() as u64 + 1)
                .next("slow down, or have the operator raise `requests_per_second`")
        })
    }

    fn answer(
        &self,
        request: &Rpc<Option<Box<RawValue>>>,
        headers: &HeaderMap,
        caller: Result<Caller>,
    ) -> Result<Vec<u8>> {
        let params = request.params.as_deref();
        let encoded = match request.method.as_str() {
            _ if caller.as_ref().is_err_and(|error| error.code() == Code::LimitExceeded) => {
                return caller.map(|_| Vec::new());
            }
            wire::REGISTER => serde_json::to_vec(&self.authority.register(methods::params(params)?)?),
            wire::ISSUE_CREDENTIAL => {
                serde_json::to_vec(&claim(headers).and_then(|(id, token)| self.authority.issue_credential(id, token))?)
            }
            method => return methods::dispatch(method, params, &self.context(&caller?, &self.scratch)),
        };
        encoded.doing("encoding a reply")
    }
}

pub async fn rpc(State(service): Shared, headers: HeaderMap, body: Body) -> Response {
    let (began, caller) = (Instant::now(), authenticate(&service, &headers).await.map(|(caller, _)| caller));
    let request = read_json::<Rpc<Option<Box<RawValue>>>>(
        &headers,
        body,
        if caller.is_ok() { limits::REQUEST_BYTES } else { ANONYMOUS_BYTES },
    )
    .await;
    // A client whose credential has just run out must hear that, and not that its request is too large for a stranger.
    let request = request.map_err(|error| match &caller {
        Err(refusal) if error.code() == Code::LimitExceeded && headers.contains_key(header::AUTHORIZATION) => {
            refusal.clone()
        }
        _ => error,
    });
    when_ready(blocking(move || {
        let (method, who) =
            (request.as_ref().map(|it| it.method.clone()).unwrap_or_default(), caller.as_ref().ok().cloned());
        let outcome = request.and_then(|request| service.answer(&request, &headers, caller));
        service.metrics.observe(&method, who.as_ref(), began, outcome)
    }))
    .await
}

pub async fn commit(State(service): Shared, headers: HeaderMap, body: Body) -> Response {
    upload::<Submit>(service, headers, body, ("commit", Action::Commit), |submit| submit).await
}

pub async fn propose(State(service): Shared, headers: HeaderMap, body: Body) -> Response {
    upload::<Propose>(service, headers, body, ("propose", Action::Propose), |propose| &mut propose.submit).await
}

/// A call on one line, and then the bytes of the files that it names.
async fn upload<C: Call + 'static>(
    service: Arc<Service>,
    headers: HeaderMap,
    body: Body,
    (method, action): (&'static str, Action),
    submit_of: fn(&mut C) -> &mut Submit,
) -> Response {
    let began = Instant::now();
    let caller = match authenticate(&service, &headers).await {
        Ok((caller, _)) => caller,
        Err(error) => return service.metrics.observe::<()>(method, None, began, Err(error)).into_response(),
    };
    let mut input = BufReader::with_capacity(PART_BYTES, SyncIoBridge::new(StreamReader::new(parts(body))));
    when_ready(blocking(move || {
        let mut receive = || {
            let mut line = Vec::new();
            input
                .by_ref()
                .take(limits::COMMIT_BYTES as u64 + 1)
                .read_until(b'\n', &mut line)
                .doing("reading a request")?;
            limits::check("bytes in a commit's description", line.len(), limits::COMMIT_BYTES)?;
            // The same commit may be on its way in twice, when a client has lost the answer.
            let (mut call, home) =
                (parse(&std::mem::take(&mut line))?, tempfile::tempdir_in(&service.scratch).at(&service.scratch)?);
            let cx = service.context(&caller, home.path());
            let _staging = commit::receive(&cx, submit_of(&mut call), action, &mut input)?;
            serde_json::to_vec(&call.run(&cx)?).doing("encoding a reply")
        };
        service.metrics.observe(method, Some(&caller), began, receive())
    }))
    .await
}

pub async fn content(State(service): Shared, headers: HeaderMap, body: Body) -> Result<Response> {
    let (began, (caller, _)) = (Instant::now(), authenticate(&service, &headers).await?);
    let request: ReadFiles = read_json(&headers, body, limits::REQUEST_BYTES).await?;
    // The first part is read before the status is sent, so that most failures can still be told properly.
    let (first, mut rest) = blocking(move || {
        let opened = request.open(&service.context(&caller, &service.scratch));
        let started = opened.and_then(|mut parts| Ok((parts.next().transpose()?.unwrap_or_default(), parts)));
        service.metrics.observe("content", Some(&caller), began, started)
    })
    .await?;
    let (send, receive) = tokio::sync::mpsc::channel::<Result<Vec<u8>>>(1);
    tokio::task::spawn_blocking(move || {
        let mut ready = first;
        for part in rest.by_ref() {
            let full =
                if ready.len() >= PART_BYTES { send.blocking_send(Ok(std::mem::take(&mut ready))) } else { Ok(()) };
            match part {
                _ if full.is_err() => return,
                Ok(part) if ready.is_empty() => ready = part,
                Ok(part) => ready.extend(part),
                Err(error) => return drop(send.blocking_send(Err(error))),
            }
        }
        // A client that has gone needs no last part.
        let _ = send.blocking_send(Ok(ready));
    });
    Ok((
        [(header::CONTENT_TYPE, "application/octet-stream")],
        Body::from_stream(tokio_stream::wrappers::ReceiverStream::new(receive)),
    )
        .into_response())
}

/// Says only whether the control store answers: the cause is for the log, not for strangers.
pub async fn health(State(service): Shared) -> Result<Response> {
    let checked = blocking(move || service.authority.check_health())
        .await
        .inspect_err(|error| tracing::error!("unhealthy: {error}"));
    checked.map_err(|_| Error::new(Code::ServiceUnavailable, "the control store does not answer"))?;
    Ok(reply::json(StatusCode::OK, r#"{"status":"ok"}"#))
}

pub async fn unknown() -> Response {
    reply::json(
        StatusCode::NOT_FOUND,
        reply::line(Err(Error::invalid("there is no such endpoint").next("POST to /v1/rpc"))),
    )
}
