//! Who gets in: a browser on this machine that has the token, and is on the console's own page.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderName, HeaderValue, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use section::base::hash::Hash;
use section::{Code, Error, Result};

use super::console::Console;

const ON_EVERY_ANSWER: [(HeaderName, &str); 3] = [
    (header::CACHE_CONTROL, "no-store"),
    (header::REFERRER_POLICY, "same-origin"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
];

fn check(console: &Console, request: &Request) -> Result<()> {
    let text = |name| request.headers().get(name).map(|value: &HeaderValue| value.to_str().unwrap_or_default());
    // Another name for this address is how a hostile site would become the same origin.
    let host = text(header::HOST).unwrap_or_default();
    let is_local = host.parse::<Authority>().is_ok_and(|it| matches!(it.host(), "127.0.0.1" | "localhost"));
    if !is_local || text(header::ORIGIN).is_some_and(|origin| origin.strip_prefix("http://") != Some(host)) {
        return Err(Error::new(Code::GrantDenied, "the console answers only its own page, on this machine")
            .with("rule", "other-origin")
            .next("open the link that `section web` printed"));
    }
    // There is no cookie, because a browser would send one to every other port of this machine too.
    let token = match request.uri().path() {
        "/" => request.uri().query().and_then(|query| query.strip_prefix("token=")),
        _ => text(header::AUTHORIZATION).and_then(|value| value.strip_prefix("Bearer ")),
    };
    // Comparing hashes takes no longer for a guess that is nearly right.
    if token.is_some_and(|token| Hash::of(token) == Hash::of(&console.token)) {
        Ok(())
    } else {
        Err(Error::new(Code::UnknownAgent, "the token is missing, or is from another launch")
            .next("open the link that `section web` printed"))
    }
}

pub(super) async fn authenticate(State(console): State<Arc<Console>>, request: Request, next: Next) -> Response {
    let mut response = match check(&console, &request) {
        Ok(()) => next.run(request).await,
        Err(refusal) => refusal.into_response(),
    };
    response.headers_mut().extend(ON_EVERY_ANSWER.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
