//! Calls and uploads. A caller is authenticated before more than a few kilobytes of its body are read.

use std::io::BufReader;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::Response;
use bytes::Bytes;
use serde::Serialize;
use serde_json::value::RawValue;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::Service;
use super::accounts::{LONG_WAIT, Lane};
use super::admission::{REFUSAL_PAUSE, Visitor};
use super::job::Job;
use super::reply::{self, when_ready};
use super::request::{self, parse, read_description, read_whole};
use crate::api::{Propose, Submit, TakeSnapshot};
use crate::authority::identity::not_logged_in;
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
pub(crate) const PROBE_PAUSE: Duration = Duration::from_millis(500);

pub(super) type Shared = State<Arc<Service>>;
type RawRpc<'a> = Rpc<Option<&'a RawValue>>;

fn encode(result: impl Serialize) -> Result<Vec<u8>> {
    Answer::Result(result).line()
}

pub(super) async fn rpc(State(service): Shared, visitor: Visitor, headers: HeaderMap, body: Body) -> Result<Response> {
    let Visitor::Member(member) = visitor else {
        return Ok(reply::json(StatusCode::OK, log_in(&service, visitor, &headers, body).await?));
    };
    let mut job = Job::new(&service, &member, "", LONG_WAIT);
    let answer = async move {
        let outcome = call(&mut job, body).await;
        job.finish(outcome).await
    };
    Ok(when_ready(answer).await)
}

async fn call(job: &mut Job, body: Body) -> Result<Vec<u8>> {
    let bytes = Bytes::from(read_whole(body, limits::REQUEST_BYTES, Some(job)).await?);
    let read_method = {
        let bytes = bytes.clone();
        move || request::check_shape(&bytes).and_then(|()| Ok(parse::<RawRpc<'_>>(&bytes)?.method))
    };
    let is_large = !job.slots.is_empty();
    let method = if is_large { job.account.run(&job.slots, read_method).await } else { read_method() }?;
    job.set_method(&method);
    if matches!(method.as_str(), "start_run" | "renew_run") {
        limits::check("bytes in a request for a run", bytes.len(), RUN_BYTES)?;
    }

    job.enter(Lane::of(&method)).await?;
    job.run(move |service, caller| {
        let params = parse::<RawRpc<'_>>(&bytes)?.params;
        let line = match method.as_str() {
            wire::REGISTER => encode(service.authority.register(methods::params(params)?)?)?,
            wire::ISSUE_CREDENTIAL => return Err(not_logged_in()),
            method => methods::dispatch(method, params, &service.context(caller, &service.scratch))?,
        };
        limits::check("bytes in a reply", line.len(), service.authority.config().commit_bytes())
            .map_err(|error| error.next("ask for less, or have the operator raise `commit_paths`"))?;
        Ok(line)
    })
    .await
}

/// Answers the two methods that come before a credential, and refuses the others.
async fn log_in(service: &Arc<Service>, visitor: Visitor, headers: &HeaderMap, body: Body) -> Result<Vec<u8>> {
    let (began, bytes) = (Instant::now(), read_whole(body, ANONYMOUS_BYTES, None).await);
    let request = bytes.as_deref().map_err(Error::clone).and_then(parse::<RawRpc<'_>>);
    let method = request.as_ref().map(|request| request.method.clone()).unwrap_or_default();
    let working = service.clone();
    let outcome = match (request, visitor) {
        (Ok(_), Visitor::Login { account, installation, token }) if method == wire::ISSUE_CREDENTIAL => {
            let holder = account.clone();
            let issue = move || {
                let credential = working.authority.issue_credential(installation, &token)?;
                working.admission.expect_token(&credential.token, holder);
                encode(credential)
            };
            account.run_in(Lane::Login, issue).await
        }
        (Ok(request), _) if method == wire::REGISTER => {
            let registration = methods::params(request.params);
            let register = move || encode(working.authority.register(registration?)?);
            service.admission.strangers.run_in(Lane::Change, register).await
        }
        // A client whose credential has just run out must hear that, and not that its request is too large.
        (Err(error), _) if !headers.contains_key(header::AUTHORIZATION) => Err(error),
        (_, visitor) => return visitor.into_member(service, headers, &method).await.map(|_| Vec::new()),
    };
    service.metrics.observe(&method, None, began, &outcome);
    if outcome.is_err() {
        service.admission.slow_a_flood(REFUSAL_PAUSE).await;
    }
    outcome
}

pub(super) async fn commit(
    State(service): Shared,
    visitor: Visitor,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    upload::<Submit>(service, visitor, headers, body, "commit", Action::Commit, |submit| submit).await
}

pub(super) async fn propose(
    State(service): Shared,
    visitor: Visitor,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    upload::<Propose>(service, visitor, headers, body, "propose", Action::Propose, |propose| &mut propose.submit).await
}

pub(super) async fn snapshot(
    State(service): Shared,
    visitor: Visitor,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    upload::<TakeSnapshot>(service, visitor, headers, body, "snapshot", Action::Propose, |take| &mut take.submit).await
}

/// A call on one line, and then the bytes of the files that it names.
async fn upload<C: Handler + 'static>(
    service: Arc<Service>,
    visitor: Visitor,
    headers: HeaderMap,
    body: Body,
    method: &str,
    action: Action,
    submit_of: fn(&mut C) -> &mut Submit,
) -> Result<Response> {
    let mut job = Job::new(&service, &visitor.into_member(&service, &headers, method).await?, method, LONG_WAIT);
    let answer = async move {
        let outcome = receive(&service, &mut job, body, action, submit_of).await;
        job.finish(outcome).await
    };
    Ok(when_ready(answer).await)
}

async fn receive<C: Handler + 'static>(
    service: &Service,
    job: &mut Job,
    body: Body,
    action: Action,
    submit_of: fn(&mut C) -> &mut Submit,
) -> Result<Vec<u8>> {
    job.enter(Lane::Commit).await?;
    let (description, files) = read_description(body, service.authority.config(), job).await?;
    let files = BufReader::with_capacity(UPLOAD_BUFFER_BYTES, SyncIoBridge::new(StreamReader::new(files)));
    job.run(move |service, caller| {
        request::check_path_count(&description, service.authority.config())?;
        let mut call: C = parse(&description)?;
        drop(description);
        // The same commit may be on its way in twice, when a client has lost the answer.
        let home = tempfile::tempdir_in(&service.scratch).at(&service.scratch)?;
        let cx = service.context(caller, home.path());
        let _staging = commit::receive(&cx, submit_of(&mut call), action, files)?;
        encode(call.run(&cx)?)
    })
    .await
}

/// Says only whether the control store answers: the cause is for the log, not for strangers.
pub(crate) async fn health(State(service): Shared) -> Result<Response> {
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

pub(super) async fn unknown(State(service): Shared) -> Response {
    service.admission.slow_a_flood(REFUSAL_PAUSE).await;
    let error = Error::invalid("there is no such endpoint").next("POST to /v1/rpc");
    reply::json(StatusCode::NOT_FOUND, reply::error_line(error))
}
