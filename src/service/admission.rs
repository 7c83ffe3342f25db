//! Finding out who is asking, in such a way that a flood of strangers keeps nobody else out.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, header};
use governor::clock::Clock;
use governor::{DefaultDirectRateLimiter, DefaultKeyedRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;
use quick_cache::sync::Cache;

use super::Service;
use super::accounts::{Account, Lane};
use super::connections::Connection;
use crate::authority::Caller;
use crate::authority::identity::{Bearer, not_logged_in};
use crate::base::hash::Hash;
use crate::base::ids::{AgentId, InstallationId};
use crate::base::text::check_name;
use crate::base::time::Millis;
use crate::{Code, Error, Result, wire};

/// Strangers are answered at once this often in a second, and otherwise after a pause.
const PROMPT_ANSWERS: NonZeroU32 = NonZeroU32::new(100).unwrap();
/// A connection carries one request at a time, so this bounds the work that strangers can cause.
pub(crate) const REFUSAL_PAUSE: Duration = Duration::from_secs(2);
const KNOWN_TOKENS: usize = 16_384;

pub(super) struct Admission {
    accounts: Mutex<HashMap<AgentId, Arc<Account>>>,
    pub strangers: Arc<Account>,
    /// Whose tokens were good when last seen. This only chooses the lane in which a token is checked again.
    known_tokens: Cache<Hash, Arc<Account>>,
    requests_per_second: NonZeroU32,
    /// By installation. Requests without a token share one allowance.
    rate: DefaultKeyedRateLimiter<Option<InstallationId>>,
    prompt_answers: DefaultDirectRateLimiter,
}

impl Admission {
    pub(super) fn new(requests_per_second: NonZeroU32) -> Self {
        Self {
            accounts: Mutex::default(),
            strangers: Account::new(None),
            known_tokens: Cache::new(KNOWN_TOKENS),
            requests_per_second,
            rate: RateLimiter::keyed(Quota::per_second(requests_per_second)),
            prompt_answers: RateLimiter::direct(Quota::per_second(PROMPT_ANSWERS)),
        }
    }

    /// A new credential's first use need not wait among strangers.
    pub(crate) fn expect_token(&self, token: &str, account: Arc<Account>) {
        self.known_tokens.insert(Hash::of(token), account);
    }

    /// Comes before any answer to a stranger.
    pub(crate) async fn slow_a_flood(&self, pause: Duration) {
        if self.prompt_answers.check().is_err() {
            tokio::time::sleep(pause).await;
        }
    }

    fn check_rate(&self, installation: Option<InstallationId>) -> Result<()> {
        self.rate.check_key(&installation).map_err(|refusal| {
            let (limit, wait) = (self.requests_per_second, refusal.wait_time_from(self.rate.clock().now()));
            Error::new(Code::LimitExceeded, format!("requests in a second: over the limit of {limit}"))
                .with("limit", limit)
                .with(wire::RETRY_AFTER, wait.as_millis() as u64 + 1)
                .next("slow down, or have the operator raise `requests_per_second`")
        })
    }
}

/// Whoever sent a request.
pub(super) enum Visitor {
    Member(Member),
    /// Its token is a login's, which is good only for asking for a credential.
    Login {
        account: Arc<Account>,
        installation: InstallationId,
        token: String,
    },
    /// It has no good token, or is asking too often. This says which.
    Stranger(Error),
}

/// A caller with a credential.
#[derive(Clone)]
pub(super) struct Member {
    pub caller: Caller,
    pub account: Arc<Account>,
    pub expires_at_ms: Millis,
    pub arrived: Instant,
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn claim(headers: &HeaderMap) -> Option<(InstallationId, String)> {
    let installation = text(headers, wire::INSTALLATION)?.parse().ok()?;
    let token = text(headers, header::AUTHORIZATION.as_str())?.strip_prefix("Bearer ")?;
    Some((installation, token.to_owned()))
}

async fn identify(service: &Arc<Service>, request: &Parts) -> Result<Visitor> {
    let (admission, headers, arrived) = (&service.admission, &request.headers, Instant::now());
    let Some((installation, token)) = claim(headers) else {
        return Err(Error::new(Code::UnknownAgent, "the request has no token, or no installation id"));
    };
    let token_hash = Hash::of(&token);
    let known = admission.known_tokens.get(&token_hash);
    let connection = request.extensions.get::<Arc<Connection>>();
    if let (Some(connection), Some(account)) = (connection, &known) {
        connection.count_against(account.agent);
    }

    let (checking, acting_as) = (service.clone(), text(headers, wire::ACT_AS).map(str::to_owned));
    let check = move || checking.authority.identify(installation, token_hash, acting_as.as_deref());
    let checked = known.as_ref().unwrap_or(&admission.strangers).run_in(Lane::Login, check).await;
    if checked.as_ref().is_err_and(|error| error.code() == Code::UnknownAgent && !error.is_invalid_input()) {
        admission.known_tokens.remove(&token_hash);
    }
    let (mut caller, bearer) = checked?;

    let account = known.unwrap_or_else(|| {
        let agent = caller.account();
        let account = admission.accounts.lock().entry(agent).or_insert_with(|| Account::new(Some(agent))).clone();
        admission.known_tokens.insert(token_hash, account.clone());
        connection.inspect(|connection| connection.count_against(Some(agent)));
        account
    });
    admission.check_rate(Some(installation))?;
    let Bearer::Credential { expires_at_ms } = bearer else {
        return Ok(Visitor::Login { account, installation, token });
    };
    if headers.contains_key(wire::ROOM) {
        let room = text(headers, wire::ROOM).and_then(|value| value.split_once('/'));
        let (fs, room) = room.ok_or_else(|| Error::invalid("a room is given as FS_ID/NAME"))?;
        check_name("room", room)?;
        caller.room = Some((fs.parse()?, room.to_owned()));
    }
    Ok(Visitor::Member(Member { caller, account, expires_at_ms, arrived }))
}

impl FromRequestParts<Arc<Service>> for Visitor {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(request: &mut Parts, service: &Arc<Service>) -> Result<Self, Self::Rejection> {
        Ok(identify(service, request).await.unwrap_or_else(Self::Stranger))
    }
}

impl Visitor {
    /// For a request that needs a credential. A refusal is logged.
    pub(crate) async fn into_member(self, service: &Service, headers: &HeaderMap, method: &str) -> Result<Member> {
        let refusal = Err(match self {
            Self::Member(member) => return Ok(member),
            Self::Login { .. } => not_logged_in(),
            // One whose credential has just run out must hear that, however many strangers there are.
            Self::Stranger(refusal) if claim(headers).is_some() => refusal,
            Self::Stranger(refusal) => service.admission.check_rate(None).err().unwrap_or(refusal),
        });
        service.metrics.observe(method, None, Instant::now(), &refusal);
        service.admission.slow_a_flood(REFUSAL_PAUSE).await;
        refusal
    }
}
