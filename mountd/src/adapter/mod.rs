//! Turns the kernel's requests into operations on the table.
//!
//! Speed is the count of round trips. So the kernel caches everything for ever and is told when that is wrong, and opens
//! are never sent. A room gives that up, to check each use.
//!
//! The writeback cache stays off. With it the kernel forgets a file's block count at each `close`, so the next `stat`
//! is a round trip, and a warm `grep -r` takes more than twice the disk's time.
//!
//! One thread takes the requests, in the order that the kernel queued them. It answers those that need nothing slow, and
//! hands the others to workers.

mod busy_poll;
mod callbacks;
mod operations;
mod workers;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use fuser::{FileAttr, Generation, ReplyEmpty, ReplyEntry};
use section::workcopy::node::Ino;
use section::workcopy::{FsError, FsResult, WorkingCopy};

use self::busy_poll::BusyPoll;
use self::operations::Operations;
use self::workers::{PendingWrites, Workers};

const FOREVER: Duration = Duration::from_secs(1 << 32);
/// Inode numbers are never used twice in one mount.
const GENERATION: Generation = Generation(0);

pub(crate) struct Adapter {
    copy: Arc<WorkingCopy>,
    state_dir: PathBuf,
    /// The kernel has written out pages of mapped files this many times.
    mapped_writes: Arc<AtomicU64>,
    pending_mapped_writes: Arc<PendingWrites>,
    workers: Arc<Workers>,
    pub busy_poll: Arc<BusyPoll>,
}

impl Adapter {
    pub(crate) fn new(copy: Arc<WorkingCopy>, state_dir: PathBuf, mapped_writes: Arc<AtomicU64>) -> Self {
        let (pending_mapped_writes, workers, busy_poll) = Default::default();
        Self { copy, state_dir, mapped_writes, pending_mapped_writes, workers, busy_poll }
    }

    /// Runs `work` here if nothing slow is needed, and otherwise on a worker, after the other requests about `ino`.
    /// Then `send` answers, with the table's lock released.
    fn serve<R: Send + 'static, T>(
        &self,
        ino: Ino,
        mut reply: R,
        mut work: impl FnMut(&mut Operations<'_>, &mut R) -> FsResult<T> + Send + 'static,
        send: impl FnOnce(R, FsResult<T>) + Send + 'static,
    ) {
        let copy = &*self.copy;
        if let Some(outcome) = copy.table.try_with(|table| work(&mut Operations { copy, table }, &mut reply)) {
            send(reply, outcome);
            return self.busy_poll.poll();
        }
        let copy = self.copy.clone();
        self.workers.run_in_turn(ino, move || {
            let outcome = copy.table.with(|table| work(&mut Operations { copy: &copy, table }, &mut reply));
            send(reply, outcome);
        });
    }

    fn serve_empty(
        &self,
        ino: Ino,
        reply: ReplyEmpty,
        mut work: impl FnMut(&mut Operations<'_>) -> FsResult<()> + Send + 'static,
    ) {
        self.serve(ino, reply, move |operations, _| work(operations), send_empty);
    }

    /// Answers with the inode that `work` finds or makes in `dir`.
    fn serve_entry(
        &self,
        dir: Ino,
        reply: ReplyEntry,
        mut work: impl FnMut(&mut Operations<'_>) -> FsResult<Option<Ino>> + Send + 'static,
    ) {
        let entry_life = if self.copy.room.is_in_room() { Duration::ZERO } else { FOREVER };
        let find = move |operations: &mut Operations<'_>, _: &mut ReplyEntry| {
            let ino = work(operations)?;
            operations.hand_over(ino)
        };
        self.serve(dir, reply, find, move |reply, found: FsResult<FileAttr>| match found {
            Ok(attr) => reply.entry_with_ttls(&FOREVER, &entry_life, &attr, GENERATION),
            Err(error) => reply.error(errno(error)),
        });
    }
}

fn errno(error: FsError) -> fuser::Errno {
    if let FsError::Section(error) = &error
        && !error.is_denial()
    {
        tracing::error!("{error}");
    }
    fuser::Errno::from_i32(error.errno() as i32)
}

fn send_empty(reply: ReplyEmpty, outcome: FsResult<()>) {
    match outcome {
        Ok(()) => reply.ok(),
        Err(error) => reply.error(errno(error)),
    }
}
