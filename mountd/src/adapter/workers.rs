//! Threads for the requests that have to wait, so that the thread which takes requests from the kernel never does.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use section::workcopy::node::Ino;

/// With this many requests waiting on a silent service, further ones wait for a thread.
const MOST_THREADS: usize = 256;
const IDLE_LIFE: Duration = Duration::from_secs(10);

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(super) struct Workers {
    pool: Mutex<Pool>,
    job_added: Condvar,
    /// An inode is in here while one of its jobs runs, with those that wait for it.
    by_inode: Mutex<HashMap<Ino, VecDeque<Job>>>,
}

#[derive(Default)]
struct Pool {
    jobs: VecDeque<Job>,
    threads: usize,
    idle: usize,
}

impl Workers {
    pub(super) fn run(self: &Arc<Self>, job: impl FnOnce() + Send + 'static) {
        let mut pool = self.pool.lock();
        pool.jobs.push_back(Box::new(job));
        if pool.jobs.len() <= pool.idle || pool.threads >= MOST_THREADS {
            self.job_added.notify_one();
            return;
        }
        let workers = self.clone();
        match std::thread::Builder::new().spawn(move || workers.work()) {
            Ok(_) => pool.threads += 1,
            Err(_) if pool.threads > 0 => {}
            Err(error) => {
                tracing::error!("a thread cannot be started: {error}");
                let job = pool.jobs.pop_back();
                drop(pool);
                if let Some(job) = job {
                    job();
                }
            }
        }
    }

    /// One inode's jobs run in turn, so that many requests cause one fetch, and take up one thread.
    pub(super) fn run_in_turn(self: &Arc<Self>, ino: Ino, job: impl FnOnce() + Send + 'static) {
        match self.by_inode.lock().entry(ino) {
            Entry::Occupied(mut waiting) => return waiting.get_mut().push_back(Box::new(job)),
            Entry::Vacant(free) => free.insert(VecDeque::new()),
        };
        let workers = self.clone();
        self.run(move || {
            job();
            while let Some(job) = workers.next_of(ino) {
                job();
            }
        });
    }

    fn next_of(&self, ino: Ino) -> Option<Job> {
        let mut by_inode = self.by_inode.lock();
        let job = by_inode.get_mut(&ino)?.pop_front();
        if job.is_none() {
            by_inode.remove(&ino);
        }
        job
    }

    fn work(&self) {
        let mut pool = self.pool.lock();
        loop {
            if let Some(job) = pool.jobs.pop_front() {
                parking_lot::MutexGuard::unlocked(&mut pool, job);
                continue;
            }
            pool.idle += 1;
            let waited = self.job_added.wait_for(&mut pool, IDLE_LIFE);
            pool.idle -= 1;
            if waited.timed_out() && pool.jobs.is_empty() {
                pool.threads -= 1;
                return;
            }
        }
    }
}

/// Counts the writes of mapped pages that were handed to a worker and are not done yet.
#[derive(Default)]
pub(super) struct PendingWrites {
    count: Mutex<usize>,
    changed: Condvar,
}

impl PendingWrites {
    pub(super) fn begin(&self) {
        *self.count.lock() += 1;
    }

    pub(super) fn end(&self) {
        *self.count.lock() -= 1;
        self.changed.notify_all();
    }

    pub(super) fn is_empty(&self) -> bool {
        *self.count.lock() == 0
    }

    pub(crate) fn wait_until_empty(&self) {
        self.changed.wait_while(&mut self.count.lock(), |count| *count > 0);
    }
}
