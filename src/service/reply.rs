//! From a `Result` to a response.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::stream;

use crate::wire::{Answer, HEARTBEAT, RETRY_AFTER};
use crate::{Code, Error, Result};

pub fn status_of(error: &Error) -> StatusCode {
    use Code::*;
    match error.code() {
        _ if error.is_invalid_input() => StatusCode::BAD_REQUEST,
        UnknownAgent => StatusCode::UNAUTHORIZED,
        GrantDenied | ReviewRequired | AudienceClosed | AudienceDenied => StatusCode::FORBIDDEN,
        UnknownFs | UnknownCommit | UnknownPath | UnknownProposal | UnknownShare => StatusCode::NOT_FOUND,
        StaleBase
        | RemoteDrift
        | MetadataWriteConflict
        | MergeConflict
        | NameTaken
        | ProposalClosed
        | MaterializationFailed => StatusCode::CONFLICT,
        LimitExceeded if error.detail(RETRY_AFTER).is_some() => StatusCode::TOO_MANY_REQUESTS,
        LimitExceeded => StatusCode::PAYLOAD_TOO_LARGE,
        ServiceUnavailable => StatusCode::SERVICE_UNAVAILABLE,
        IoError | MalformedSharedMetadata | MissingCommitSnapshot | CorruptLocalState => {
            StatusCode::INTERNAL_SERVER_ERROR
        }
        _ => StatusCode::UNPROCESSABLE_ENTITY,
    }
}

/// One line of JSON. A result comes encoded already.
pub fn line(outcome: Result<Vec<u8>>) -> Bytes {
    match outcome {
        Ok(result) => [br#"{"result":"#, &result[..], b"}\n"].concat().into(),
        Err(error) => {
            [serde_json::to_vec(&Answer::<()>::Error(error)).unwrap_or_default(), vec![b'\n']].concat().into()
        }
    }
}

pub fn json(status: StatusCode, body: impl Into<Body>) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], body.into()).into_response()
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        json(status_of(&self), line(Err(self)))
    }
}

/// Runs blocking work to its end, even if the client goes away.
pub fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> + Send {
    let task = tokio::task::spawn_blocking(work);
    async { task.await.unwrap_or_else(|_| Err(Error::new(Code::ServiceUnavailable, "the request was cut short"))) }
}

/// A quick answer gets its status. A slow one is 200, newlines while it is awaited, and then the result or the error.
pub async fn when_ready(work: impl Future<Output = Result<Vec<u8>>> + Send + 'static) -> Response {
    let mut work = Box::pin(work);
    if let Ok(outcome) = tokio::time::timeout(2 * HEARTBEAT, &mut work).await {
        return json(outcome.as_ref().map_or_else(status_of, |_| StatusCode::OK), line(outcome));
    }
    let parts = stream::unfold(Some(work), async |work| {
        let mut work = work?;
        Some(match tokio::time::timeout(HEARTBEAT, &mut work).await {
            Ok(outcome) => (Ok::<_, Infallible>(line(outcome)), None),
            Err(_) => (Ok(Bytes::from_static(b"\n")), Some(work)),
        })
    });
    json(StatusCode::OK, Body::from_stream(parts))
}
