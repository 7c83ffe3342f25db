//! Threads for one kind of parallel work, so that it does not queue behind another kind.

use std::sync::OnceLock;

use rayon::{ThreadPool, ThreadPoolBuilder};

pub(crate) struct Pool {
    /// Zero means one for each core.
    threads: usize,
    started: OnceLock<Option<ThreadPool>>,
}

impl Pool {
    pub(crate) const fn new(threads: usize) -> Self {
        Self { threads, started: OnceLock::new() }
    }

    /// Runs `work`, and the parallel iterators in it, on this pool. If no thread can be started, it runs here.
    pub(crate) fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let build = || ThreadPoolBuilder::new().num_threads(self.threads).build().ok();
        match self.started.get_or_init(build) {
            Some(pool) => pool.install(work),
            None => work(),
        }
    }
}
