//! From a `Result` to a response.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};

use crate::wire::{Answer, HEARTBEAT, RETRY_AFTER};
use crate::{Code, Error};

pub(crate) fn status_of(error: &Error) -> StatusCode {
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

pub(crate) fn error_line(error: Error) -> Vec<u8> {
    Answer::<()>::Error(error).line().unwrap_or_default()
}

/// An answer that is ready to be sent.
pub(super) struct Encoded {
    pub status: StatusCode,
    pub line: Bytes,
}

impl IntoResponse for Encoded {
    fn into_response(self) -> Response {
        json(self.status, self.line)
    }
}

pub(super) fn json(status: StatusCode, body: impl Into<Body>) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], body.into()).into_response()
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        json(status_of(&self), error_line(self))
    }
}

/// Puts a newline into each silence.
pub(super) fn with_heartbeats(lines: impl Stream<Item = Bytes> + Send + 'static) -> impl Stream<Item = Bytes> + Send {
    stream::unfold(lines.boxed(), async |mut lines| {
        let line = tokio::time::timeout(HEARTBEAT, lines.next()).await.unwrap_or(Some(Bytes::from_static(b"\n")))?;
        Some((line, lines))
    })
}

/// A quick answer gets its status. A slow one is 200, newlines while it is awaited, and then the result or the error.
pub(crate) async fn when_ready(work: impl Future<Output = Encoded> + Send + 'static) -> Response {
    let mut work = Box::pin(work);
    match tokio::time::timeout(2 * HEARTBEAT, &mut work).await {
        Ok(answer) => answer.into_response(),
        Err(_) => {
            let lines = with_heartbeats(stream::once(async { work.await.line }));
            json(StatusCode::OK, Body::from_stream(lines.map(Ok::<_, Infallible>)))
        }
    }
}
