//! Each account's share of the service. What one asks for waits in its own lanes, so it holds up no other account.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use nix::time::ClockId;
use parking_lot::Mutex;
use strum::{EnumCount, IntoEnumIterator};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::base::ids::AgentId;
use crate::base::pool::Pool;
use crate::{Code, Error, Result, wire};

/// A request or a reply up to this size is too small to account for.
pub(super) const SMALL_BYTES: usize = 32 << 10;
/// Replies that are made and not yet sent. Past this, the account's lanes wait for it to read.
const UNSENT_BYTES: usize = 16 << 20;
/// How long a request waits for a lane while its client is sent heartbeats.
pub(crate) const LONG_WAIT: Duration = Duration::from_secs(120);
/// How long it waits otherwise. Its client is then told to come back, well before it would give up on the silence.
pub(crate) const SHORT_WAIT: Duration = Duration::from_secs(2);
/// An account that has been idle may use this much of its share at once.
const BURST: Duration = Duration::from_secs(1);
/// One long piece of work makes its account rest for no longer than this.
const LONGEST_REST: Duration = Duration::from_secs(1);
/// Work that takes longer is probably waiting for a disk or a bucket, and lets the account's next piece start.
const LONGEST_TURN: Duration = Duration::from_millis(100);

/// Even the least work costs the database and the network this much, which no thread here is charged for.
const OVERHEAD: Duration = Duration::from_micros(150);

static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

fn half_the_cores() -> usize {
    (*CORES / 2).max(1)
}

#[derive(Clone, Copy, PartialEq, strum::EnumCount, strum::EnumIter)]
pub(super) enum Lane {
    /// Checks and renewals of credentials, and what every mount asks all the time.
    Login,
    Read,
    /// Changes to the control store alone.
    Change,
    /// Whatever waits for an FS's fence.
    Commit,
    /// Reads that hold a whole proposal in memory.
    Review,
    Merge,
    /// Whatever walks a whole backing source.
    Scan,
    Download,
    /// This is taken besides another lane, by a request that is not small.
    LargeRequest,
    /// This is taken besides `Commit`, by a commit of thousands of paths.
    LargeCommit,
}

impl Lane {
    pub(super) fn of(method: &str) -> Self {
        match method {
            "get_sight" | "guard" | wire::ISSUE_CREDENTIAL => Self::Login,
            "accept_share"
            | "apply_change"
            | "attached"
            | "create_team"
            | "hold_snapshot"
            | "judge"
            | "release_snapshot"
            | "renew_run"
            | "set_room"
            | "set_tag"
            | "share_fs"
            | "start_run"
            | "stop_seat"
            | "unshare_fs"
            | "withdraw"
            | wire::REGISTER => Self::Change,
            "apply_purge" | "begin_create" | "collect" | "discard_drift" | "end_create" | "finish_commit"
            | "repair" => Self::Commit,
            "begin_remove" | "end_remove" | "move_project" => Self::Commit,
            "get_proposal" | "list_landed" | "plan_merge" => Self::Review,
            "merge" => Self::Merge,
            "list_drift" | "plan_purge" | "stage_drift" | "verify" => Self::Scan,
            _ => Self::Read,
        }
    }

    /// How many requests of one account it serves at once.
    fn width(self) -> usize {
        match self {
            Self::Review | Self::Merge | Self::Scan | Self::LargeRequest | Self::LargeCommit => 1,
            Self::Change => 2,
            Self::Login | Self::Read => 4,
            Self::Commit | Self::Download => 8,
        }
    }
}

/// A place in a lane.
pub(super) struct Slot {
    lane: Lane,
    _permit: OwnedSemaphorePermit,
}

/// An agent with all its installations and runs, or everyone who has not been recognized yet.
pub(super) struct Account {
    pub agent: Option<AgentId>,
    lanes: Vec<Arc<Semaphore>>,
    unsent: Arc<Semaphore>,
    /// Work moves this forward. While it lies ahead, the account has used more than its share of the processor.
    paid_until: Mutex<Instant>,
    /// An account that is over its share needs one of these to start any work.
    turns: Semaphore,
}

fn thread_cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from)
}

fn too_busy(waited: Duration) -> Error {
    let message = format!("this request waited {waited:?} behind others of the same agent and its runs");
    Error::new(Code::LimitExceeded, message).with(wire::RETRY_AFTER, 100).next("try again once those are done")
}

impl Account {
    pub(super) fn new(agent: Option<AgentId>) -> Arc<Self> {
        let mut lanes = Vec::with_capacity(Lane::COUNT);
        for lane in Lane::iter() {
            lanes.push(Arc::new(Semaphore::new(lane.width())));
        }
        Arc::new(Self {
            agent,
            lanes,
            unsent: Arc::new(Semaphore::new(UNSENT_BYTES)),
            paid_until: Mutex::new(Instant::now() - BURST),
            turns: Semaphore::new(half_the_cores()),
        })
    }

    pub(super) async fn enter(&self, lane: Lane, timeout: Duration) -> Result<Arc<Slot>> {
        match tokio::time::timeout(timeout, self.lanes[lane as usize].clone().acquire_owned()).await {
            Ok(Ok(permit)) => Ok(Arc::new(Slot { lane, _permit: permit })),
            _ => Err(too_busy(timeout)),
        }
    }

    /// Runs blocking work. Once it has begun it keeps its slots and goes on to its end, even if the client goes away.
    pub(super) async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        slots: &[Arc<Slot>],
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let slots = slots.to_vec();
        let turn = if self.is_near_its_share() { self.turns.acquire().await.ok() } else { None };
        let paid_until = *self.paid_until.lock();
        if paid_until > Instant::now() {
            tokio::time::sleep_until(paid_until.into()).await;
        }

        let account = self.clone();
        let mut task = tokio::task::spawn_blocking(move || {
            let measured = || {
                let began = thread_cpu_time();
                let outcome = work();
                account.charge(thread_cpu_time().saturating_sub(began));
                outcome
            };
            // On the shared threads, the parallel steps of everyone else's commits would wait for this.
            if slots.iter().any(|slot| matches!(slot.lane, Lane::Scan | Lane::LargeCommit)) {
                Pool::new(half_the_cores()).run(measured)
            } else {
                measured()
            }
        });
        let outcome = match tokio::time::timeout(LONGEST_TURN, &mut task).await {
            Ok(outcome) => outcome,
            Err(_) => {
                drop(turn);
                task.await
            }
        };
        outcome.unwrap_or_else(|_| Err(Error::new(Code::ServiceUnavailable, "the request was cut short")))
    }

    pub(crate) async fn run_in<T: Send + 'static>(
        self: &Arc<Self>,
        lane: Lane,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run(&[self.enter(lane, SHORT_WAIT).await?], work).await
    }

    fn is_near_its_share(&self) -> bool {
        *self.paid_until.lock() + BURST / 2 > Instant::now()
    }

    /// The share is a quarter of the cores, since the database and the network add as much again.
    fn charge(&self, cpu_time: Duration) {
        let (now, mut paid_until) = (Instant::now(), self.paid_until.lock());
        let cost = (cpu_time + OVERHEAD) * 4 / *CORES as u32;
        *paid_until = (paid_until.max(now - BURST) + cost).min(now + LONGEST_REST);
    }

    /// Counts a reply against the account until it has been sent. The caller keeps its slot while this waits, so a
    /// client that never reads stops its own lanes.
    pub(crate) async fn hold_until_sent(&self, reply: Vec<u8>) -> Bytes {
        if reply.len() <= SMALL_BYTES {
            return reply.into();
        }
        let permit = self.unsent.clone().acquire_many_owned(reply.len().min(UNSENT_BYTES) as u32).await;
        Bytes::from_owner(Unsent { reply, _permit: permit.ok() })
    }
}

struct Unsent {
    reply: Vec<u8>,
    _permit: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.reply
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::METHOD_NAMES;

    /// A new method lands in `Read` unless it is given a lane, so this makes someone decide.
    #[test]
    fn only_reads_are_in_the_lane_for_reads() {
        let others = ["ask_hidden_rules", "broker_file", "check_changes", "diff", "explain", "log", "lookup"];
        for method in METHOD_NAMES.iter().filter(|method| Lane::of(method) == Lane::Read) {
            let is_named_as_a_read =
                ["get_", "list_", "plan_", "prepare_", "resolve_"].iter().any(|start| method.starts_with(start));
            assert!(is_named_as_a_read || others.contains(method), "{method}");
        }
    }
}
