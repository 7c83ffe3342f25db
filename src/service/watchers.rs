//! Pushing events. One thread for each watched FS keeps its latest events ready for all who may read everything. A
//! watcher that is further behind, or that may see less, reads for itself at its own account's cost.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::Service;
use super::accounts::{LONG_WAIT, Lane, SHORT_WAIT, SMALL_BYTES};
use super::admission::{Member, Visitor};
use super::handlers::Shared;
use super::job::Job;
use super::reply::{error_line, with_heartbeats};
use super::request::{parse, read_whole};
use crate::Result;
use crate::api::{Cursor, EVENTS_PER_PAGE, ListEvents};
use crate::authority::events::News;
use crate::authority::pages::Page;
use crate::base::ids::FsId;
use crate::base::time;
use crate::control::Wakeups;
use crate::wire::{Answer, Follow};

/// How many of an FS's latest events are kept ready.
const RECENT_EVENTS: usize = 64;
/// How soon an FS that nobody watches any more is let go, and a revoked installation's stream is ended.
const REVIEW: Duration = Duration::from_secs(5);
const FOLLOW_BYTES: usize = 4096;

/// An FS as it was at one instant.
#[derive(Default)]
struct Recent {
    /// `None` if the control store did not answer.
    policy_version: Option<u64>,
    last_seq: u64,
    /// The lines of the events up to `last_seq`, oldest first.
    lines: VecDeque<Bytes>,
}

impl Recent {
    fn line_after(&self, seq: u64) -> Option<&Bytes> {
        let behind = usize::try_from(self.last_seq.checked_sub(seq)?).ok()?;
        self.lines.get(self.lines.len().checked_sub(behind)?)
    }

    fn add(&mut self, news: News) -> Result<()> {
        (self.policy_version, self.last_seq) = (Some(news.policy_version), news.last_seq);
        for event in &news.events {
            self.lines.push_back(Answer::Result(event).line()?.into());
        }
        // After a gap there are as many new events as are kept, so those from before it all go.
        self.lines.drain(..self.lines.len().saturating_sub(RECENT_EVENTS));
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Feeds(Mutex<HashMap<FsId, watch::Sender<Recent>>>);

impl Service {
    fn subscribe(self: &Arc<Self>, fs: FsId) -> Result<watch::Receiver<Recent>> {
        let mut feeds = self.feeds.0.lock();
        if let Some(feed) = feeds.get(&fs) {
            return Ok(feed.subscribe());
        }
        let (service, wakeups) = (self.clone(), self.authority.subscribe(fs)?);
        let (feed, recent) = watch::channel(Recent::default());
        feeds.insert(fs, feed.clone());
        std::thread::spawn(move || service.keep_feed(fs, &feed, &wakeups));
        Ok(recent)
    }

    fn keep_feed(&self, fs: FsId, feed: &watch::Sender<Recent>, wakeups: &Wakeups) {
        loop {
            let after = feed.borrow().last_seq;
            let news = self.authority.news(fs, after, RECENT_EVENTS as u64);
            feed.send_modify(|recent| {
                // Each watcher then asks for itself, and hears what is wrong.
                if news.and_then(|news| recent.add(news)).is_err() {
                    *recent = Recent::default();
                }
            });
            wakeups.wait(REVIEW);
            let mut feeds = self.feeds.0.lock();
            if feed.is_closed() {
                feeds.remove(&fs);
                return;
            }
        }
    }
}

struct Watcher {
    service: Arc<Service>,
    member: Member,
    fs: FsId,
    after: u64,
    recent: watch::Receiver<Recent>,
}

impl Watcher {
    /// Waits for one or more events.
    async fn next_lines(&mut self) -> Result<Bytes> {
        loop {
            let (ready, is_up_to_date) = {
                let recent = self.recent.borrow_and_update();
                let authority = &self.service.authority;
                let access =
                    recent.policy_version.and_then(|it| authority.known_access(self.fs, &self.member.caller, it));
                let may_read_all = access.as_ref().is_some_and(|access| access.reads_everything());
                let ready = if may_read_all { recent.line_after(self.after).cloned() } else { None };
                (ready, access.is_some() && self.after >= recent.last_seq)
            };
            if let Some(line) = ready {
                self.after += 1;
                return Ok(line);
            }
            if !is_up_to_date && let Some(lines) = self.read_for_itself().await? {
                return Ok(lines);
            }
            // The feed outlives its watchers, so this cannot fail.
            let _ = self.recent.changed().await;
        }
    }

    async fn read_for_itself(&mut self) -> Result<Option<Bytes>> {
        let (service, caller, account) = (self.service.clone(), self.member.caller.clone(), &self.member.account);
        let list = ListEvents { fs: self.fs, after: Cursor::Seq(self.after), limit: EVENTS_PER_PAGE, validate: false };
        let read = move || {
            let page = Page::of_bytes(SMALL_BYTES / 2).filled_by(&list, &service.context(&caller, &service.scratch))?;
            let mut lines = Vec::new();
            for event in &page.value {
                lines.extend(Answer::Result(event).line()?);
            }
            Ok(page.value.last().map(|last| (last.seq, lines)))
        };
        let slots = [account.enter(Lane::Read, LONG_WAIT).await?];
        let Some((last_seq, lines)) = account.run(&slots, read).await? else { return Ok(None) };
        self.after = last_seq;
        Ok(Some(account.hold_until_sent(lines).await))
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.service.metrics.watchers.dec();
    }
}

/// The stream ends with the credential that opened it, and the client comes back with a new one.
pub(super) async fn follow(
    State(service): Shared,
    visitor: Visitor,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    let member = visitor.into_member(&service, &headers, "events").await?;
    let Follow { fs, after } = parse(&read_whole(body, FOLLOW_BYTES, None).await?)?;
    let mut job = Job::new(&service, &member, "events", SHORT_WAIT);
    job.enter(Lane::Read).await?;
    let start = job.run(move |service, caller| {
        Ok((service.context(caller, &service.scratch).seq_at(fs, &after)?, service.subscribe(fs)?))
    });
    let (after, recent) = start.await?;

    let life = Duration::from_millis((member.expires_at_ms - time::now()).max(0).unsigned_abs());
    let ended = tokio::time::timeout(life, service.stopping.clone().cancelled_owned());
    service.metrics.watchers.inc();
    let watcher = Watcher { service, member, fs, after, recent };
    let lines = stream::unfold(Some(watcher), async |watcher| {
        let mut watcher = watcher?;
        Some(match watcher.next_lines().await {
            Ok(lines) => (lines, Some(watcher)),
            Err(error) => (error_line(error).into(), None),
        })
    });
    let body = Body::from_stream(with_heartbeats(lines.take_until(ended)).map(Ok::<_, Infallible>));
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], body).into_response())
}
