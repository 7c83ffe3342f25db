//! One member's request, from its admission to its answer: the slots that it holds, and its line in the log.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use parking_lot::Mutex;

use super::Service;
use super::accounts::{Account, Lane, Slot};
use super::admission::Member;
use super::reply::{self, Encoded};
use crate::authority::Caller;
use crate::{Code, Error, Result};

pub(super) struct Job {
    pub account: Arc<Account>,
    pub slots: Vec<Arc<Slot>>,
    /// How long it may wait for each lane.
    timeout: Duration,
    record: Arc<Record>,
}

/// It is logged when it is dropped, so that work which outlives its client is logged too.
struct Record {
    service: Arc<Service>,
    caller: Caller,
    began: Instant,
    method: Mutex<String>,
    outcome: Mutex<Result<()>>,
}

impl Record {
    fn note<T>(&self, outcome: &Result<T>) {
        *self.outcome.lock() = outcome.as_ref().map(drop).map_err(Error::clone);
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.service.metrics.observe(self.method.get_mut(), Some(&self.caller), self.began, self.outcome.get_mut());
    }
}

impl Job {
    pub(super) fn new(service: &Arc<Service>, member: &Member, method: &str, timeout: Duration) -> Self {
        let record = Record {
            service: service.clone(),
            caller: member.caller.clone(),
            began: member.arrived,
            method: Mutex::new(method.to_owned()),
            outcome: Mutex::new(Err(Error::new(Code::Cancelled, "the client went away"))),
        };
        Self { account: member.account.clone(), slots: Vec::new(), timeout, record: Arc::new(record) }
    }

    pub(crate) fn set_method(&self, method: &str) {
        method.clone_into(&mut self.record.method.lock());
    }

    pub(super) async fn enter(&mut self, lane: Lane) -> Result<()> {
        self.slots.push(self.account.enter(lane, self.timeout).await?);
        Ok(())
    }

    /// Runs the request's blocking work, under all the slots that it has taken.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Arc<Service>, &Caller) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let record = self.record.clone();
        let logged = move || {
            let outcome = work(&record.service, &record.caller);
            record.note(&outcome);
            outcome
        };
        self.account.run(&self.slots, logged).await
    }

    /// An error can be as long as the request that it quotes, so it is held against the account like any other answer.
    pub(super) async fn finish(self, outcome: Result<Vec<u8>>) -> Encoded {
        self.record.note(&outcome);
        let (status, line) = match outcome {
            Ok(line) => (StatusCode::OK, line),
            Err(error) => (reply::status_of(&error), reply::error_line(error)),
        };
        Encoded { status, line: self.account.hold_until_sent(line).await }
    }
}
