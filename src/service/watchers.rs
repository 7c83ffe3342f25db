//! Pushing events. One thread for each watched FS reads what is new once, and hands each watcher what it may see.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;

use super::Service;
use super::handlers::{Shared, authenticate, read_json};
use super::reply::{blocking, line};
use crate::Result;
use crate::authority::events::{ListEvents, PAGE};
use crate::authority::{Call, Caller};
use crate::base::error::Context;
use crate::base::ids::FsId;
use crate::base::time;
use crate::control::Wakeups;
use crate::records::Event;
use crate::wire::{Follow, HEARTBEAT};

/// A watcher that falls this many batches behind is dropped, and resumes by its `seq` when it comes back.
const BACKLOG: usize = 64;
/// How soon an FS that nobody watches any more is let go, and a revoked installation's stream is ended.
const REVIEW: Duration = Duration::from_secs(5);

struct Watcher {
    caller: Caller,
    after: u64,
    lines: mpsc::Sender<Bytes>,
}

type Group = Arc<Mutex<Vec<Watcher>>>;

#[derive(Default)]
pub struct Watchers(Mutex<HashMap<FsId, Group>>);

fn lines(events: &[Event]) -> Bytes {
    events.iter().flat_map(|event| line(serde_json::to_vec(event).doing("encoding an event"))).collect()
}

impl Service {
    /// Sends what is new, and drops the watchers that are gone, too slow, or no longer allowed.
    fn push(&self, fs: FsId, watchers: &mut Vec<Watcher>) {
        loop {
            let (mut news, mut more) =
                (self.authority.news(fs, watchers.iter().map(|it| (&it.caller, it.after))).into_iter(), false);
            watchers.retain_mut(|watcher| match news.next().unwrap_or(Ok(Vec::new())) {
                Ok(events) => {
                    more |= events.len() as u64 == PAGE;
                    let Some(last) = events.last() else { return !watcher.lines.is_closed() };
                    watcher.after = last.seq;
                    watcher.lines.try_send(lines(&events)).is_ok()
                }
                Err(error) => watcher.lines.try_send(line(Err(error))).is_ok_and(|()| false),
            });
            if !more {
                return;
            }
        }
    }

    fn join(self: &Arc<Self>, fs: FsId, watcher: Watcher) -> Result<()> {
        let mut groups = self.watchers.0.lock();
        let group = match groups.entry(fs) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(free) => {
                let (service, wakeups) = (self.clone(), self.authority.subscribe(fs)?);
                let group = free.insert(Group::default()).clone();
                std::thread::spawn({
                    let group = group.clone();
                    move || service.tend(fs, &group, &wakeups)
                });
                group
            }
        };
        let (mut watchers, mut newcomer) = (group.lock(), vec![watcher]);
        drop(groups);
        self.push(fs, &mut newcomer);
        watchers.extend(newcomer);
        Ok(())
    }

    fn tend(&self, fs: FsId, group: &Group, wakeups: &Wakeups) {
        loop {
            wakeups.wait(REVIEW);
            self.push(fs, &mut group.lock());
            let mut groups = self.watchers.0.lock();
            if group.lock().is_empty() {
                return drop(groups.remove(&fs));
            }
        }
    }
}

/// The stream ends with the credential that opened it, and the client comes back with a new one.
pub async fn follow(State(service): Shared, headers: HeaderMap, body: Body) -> Result<Response> {
    let (began, (caller, expires_at_ms)) = (Instant::now(), authenticate(&service, &headers).await?);
    let Follow { fs, after } = read_json(&headers, body, 4096).await?;
    let (starting, who) = (service.clone(), caller.clone());
    let mut after = blocking(move || {
        let start = starting.context(&who, &starting.scratch).seq_at(fs, &after);
        starting.metrics.observe("events", Some(&who), began, start)
    })
    .await?;

    let (send, receive) = mpsc::channel(BACKLOG);
    let (catching_up, client) = (service.clone(), send.clone());
    let (live, mut pushed) = mpsc::channel(BACKLOG);
    tokio::task::spawn_blocking(move || {
        let cx = catching_up.context(&caller, &catching_up.scratch);
        let mut catch_up = || loop {
            let events =
                ListEvents { fs, after: crate::authority::events::Cursor::Seq(after), limit: PAGE, validate: false }
                    .run(&cx)?;
            match events.last() {
                Some(last) if client.blocking_send(lines(&events)).is_ok() => after = last.seq,
                _ => return Ok(()),
            }
        };
        if let Err(error) = catch_up()
            .and_then(|()| catching_up.join(fs, Watcher { caller: caller.clone(), after, lines: live.clone() }))
        {
            let _ = client.blocking_send(line(Err(error)));
        }
    });
    tokio::spawn(async move {
        service.metrics.watchers.inc();
        let relay = async {
            while let Some(batch) =
                tokio::time::timeout(HEARTBEAT, pushed.recv()).await.unwrap_or(Some(Bytes::from_static(b"\n")))
            {
                send.send(batch).await.ok()?;
            }
            Some(())
        };
        let life = Duration::from_millis((expires_at_ms - time::now()).max(0).unsigned_abs());
        tokio::select! { _ = tokio::time::timeout(life, relay) => {}, () = send.closed() => {}, () = service.stopping.cancelled() => {} }
        service.metrics.watchers.dec();
    });
    Ok((
        [(header::CONTENT_TYPE, "application/x-ndjson")],
        Body::from_stream(ReceiverStream::new(receive).map(Ok::<_, Infallible>)),
    )
        .into_response())
}
