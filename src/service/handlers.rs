//! Calls and uploads. A caller is authenticated before more than a few kilobytes of its body are read.

use std::io::BufReader;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use serde::Serialize;
use serde_json::value::RawValue;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::Service;
use super::accounts::Lane;
use super::admission::{Member, REFUSAL_PAUSE, Visitor};
use super::reply::{self, when_ready};
use super::request::{self, Received, parse};
use crate::api::{Propose, Submit};
use crate::authority::{Handler, commit, methods};
use crate::base::error::Context;
use crate::base::limits;
use crate::policy::action::Action;
use crate::wire::{self, Answer, Rpc};
use crate::{Code, Error, Result};

/// What may be sent without a credential.
const ANONYMOUS_BYTES: usize = 16 << 10;
/// A run's scopes are compiled as they are parsed, and take a thousand times their size.
const RUN_BYTES: usize = 16 << 10;
const UPLOAD_BUFFER_BYTES: usize = 256 << 10;
/// The answer to a health check serves for this long, however many ask.
const HEALTH_LIFE: Duration = Duration::from_millis(200);
/// In a flood, health checks and metrics wait for less than the second that a load balancer usually allows.
pub const PROBE_PAUSE: Duration = Duration::from_millis(500);

pub type Shared = State<Arc<Service>>;
type RawRpc<'a> = Rpc<Option<&'a RawValue>>;

fn encode(result: impl Serialize) -> Result<Vec<u8>> {
    Answer::Result(result).line()
}

pub async fn rpc(State(service): Shared, visitor: Visitor, headers: HeaderMap, body: Body) -> Response {
    let began = Instant::now();
    when_ready(async move {
        let mut method = String::new();
        let (caller, outcome) = match visitor {
            Visitor::Member(member) => (Some(member.caller.clone()), call(&service, member, body, &mut method).await),
            visitor => (None, log_in(&service, visitor, &headers, body, &mut method).await),
        };
        service.metrics.observe(&method, caller.as_ref(), began, outcome)
    })
    .await
}

/// Leaves the method's name in `method`, once that is known.
async fn call(service: &Arc<Service>, member: Member, body: Body, method: &mut String) -> Result<Bytes> {
    let Member { caller, account, .. } = member;
    let Received { bytes, large, .. } = Received::whole(&account, body, limits::REQUEST_BYTES).await?;
    let bytes = Bytes::from(bytes);
    let read_method = {
        let bytes = bytes.clone();
        move || request::check_shape(&bytes).and_then(|()| Ok(parse::<RawRpc<'_>>(&bytes)?.method))
    };
    *method = if large.is_some() { account.run(&large, read_method).await } else { read_method() }?;
    if matches!(method.as_str(), "start_run" | "renew_run") {
        limits::check("bytes in a request for a run", bytes.len(), RUN_BYTES)?;
    }

    let (slot, service) = (account.enter(Lane::of(method)).await?, service.clone());
    let answer = move || {
        let Rpc { method, params } = parse::<RawRpc<'_>>(&bytes)?;
        let line = match method.as_str() {
            wire::REGISTER => encode(service.authority.register(methods::params(params)?)?)?,
            wire::ISSUE_CREDENTIAL => return Err(crate::authority::identity::not_logged_in()),
            method => methods::dispatch(method, params, &service.context(&caller, &service.scratch))?,
        };
        limits::check("bytes in a reply", line.len(), service.authority.config().commit_bytes())
            .map_err(|error| error.next("ask for less, or have the operator raise `commit_paths`"))?;
        Ok(line)
    };
    let line = account.run(large.iter().chain([&slot]), answer).await?;
    Ok(account.hold_until_sent(line).await)
}

/// Answers the two methods that come before a credential, and refuses the others.
async fn log_in(
    service: &Arc<Service>,
    visitor: Visitor,
    headers: &HeaderMap,
    body: Body,
    method: &mut String,
) -> Result<Bytes> {
    let (strangers, working) = (&service.admission.strangers, service.clone());
    let received = Received::whole(strangers, body, ANONYMOUS_BYTES).await.map(|received| received.bytes);
    let request = received.as_deref().map_err(Error::clone).and_then(parse::<RawRpc<'_>>);
    if let Ok(request) = &request {
        method.clone_from(&request.method);
    }
    let outcome = match (request, visitor) {
        (Ok(_), Visitor::Login { account, installation, token }) if method == wire::ISSUE_CREDENTIAL => {
            account.run_in(Lane::Login, move || encode(working.authority.issue_credential(installation, &token)?)).await
        }
        (Ok(request), _) if method == wire::REGISTER => match methods::params(request.params) {
            Ok(who) => strangers.run_in(Lane::Change, move || encode(working.authority.register(who)?)).await,
            Err(error) => Err(error),
        },
        // A client whose credential has just run out must hear that, and not that its request is too large.
        (Err(error), _) if !headers.contains_key(header::AUTHORIZATION) => Err(error),
        (_, visitor) => return visitor.into_member(service, headers).await.map(|_| Bytes::new()),
    };
    if outcome.is_err() {
        service.admission.slow_a_flood(REFUSAL_PAUSE).await;
    }
    outcome.map(Bytes::from)
}

pub async fn commit(State(service): Shared, visitor: Visitor, headers: HeaderMap, body: Body) -> Response {
    upload::<Submit>(service, visitor, headers, body, Action::Commit, |submit| submit).await
}

pub async fn propose(State(service): Shared, visitor: Visitor, headers: HeaderMap, body: Body) -> Response {
    upload::<Propose>(service, visitor, headers, body, Action::Propose, |propose| &mut propose.submit).await
}

/// A call on one line, and then the bytes of the files that it names.
async fn upload<C: Handler + 'static>(
    service: Arc<Service>,
    visitor: Visitor,
    headers: HeaderMap,
    body: Body,
    action: Action,
    submit_of: fn(&mut C) -> &mut Submit,
) -> Response {
    let (began, method) = (Instant::now(), if action == Action::Commit { "commit" } else { "propose" });
    let member = match visitor.into_member(&service, &headers).await {
        Ok(member) => member,
        Err(error) => return service.metrics.observe::<()>(method, None, began, Err(error)).into_response(),
    };
    when_ready(async move {
        let outcome = receive(service.clone(), member.clone(), body, action, submit_of).await;
        service.metrics.observe(method, Some(&member.caller), began, outcome)
    })
    .await
}

async fn receive<C: Handler + 'static>(
    service: Arc<Service>,
    Member { caller, account, .. }: Member,
    body: Body,
    action: Action,
    submit_of: fn(&mut C) -> &mut Submit,
) -> Result<Bytes> {
    let slot = account.enter(Lane::Commit).await?;
    let received = Received::first_line(&account, body, service.authority.config()).await?;
    let large = received.large.clone();
    let (description, files) = received.into_parts();
    let files = BufReader::with_capacity(UPLOAD_BUFFER_BYTES, SyncIoBridge::new(StreamReader::new(files)));
    let land = move || {
        request::check_path_count(&description, service.authority.config())?;
        let mut call: C = parse(&description)?;
        drop(description);
        // The same commit may be on its way in twice, when a client has lost the answer.
        let home = tempfile::tempdir_in(&service.scratch).at(&service.scratch)?;
        let cx = service.context(&caller, home.path());
        let _staging = commit::receive(&cx, submit_of(&mut call), action, files)?;
        encode(call.run(&cx)?)
    };
    let line = account.run(large.iter().chain([&slot]), land).await?;
    Ok(account.hold_until_sent(line).await)
}

/// Says only whether the control store answers: the cause is for the log, not for strangers.
pub async fn health(State(service): Shared) -> Result<Response> {
    service.admission.slow_a_flood(PROBE_PAUSE).await;
    let mut last = service.last_health_check.lock().await;
    let is_healthy = match *last {
        Some((at, is_healthy)) if at.elapsed() < HEALTH_LIFE => is_healthy,
        _ => {
            let checking = service.clone();
            let checked = service.admission.strangers.run_in(Lane::Read, move || checking.authority.check_health());
            let is_healthy = checked.await.inspect_err(|error| tracing::error!("unhealthy: {error}")).is_ok();
            *last = Some((Instant::now(), is_healthy));
            is_healthy
        }
    };
    if !is_healthy {
        return Err(Error::new(Code::ServiceUnavailable, "the control store does not answer"));
    }
    Ok(reply::json(StatusCode::OK, r#"{"status":"ok"}"#))
}

pub async fn unknown(State(service): Shared) -> Response {
    service.admission.slow_a_flood(REFUSAL_PAUSE).await;
    let error = Error::invalid("there is no such endpoint").next("POST to /v1/rpc");
    reply::json(StatusCode::NOT_FOUND, reply::error_line(error))
}
