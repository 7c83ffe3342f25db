//! Threads for one kind of parallel work, so that it does not queue behind another kind.

use std::sync::OnceLock;

use rayon::{ThreadPool, ThreadPoolBuilder};

pub struct Pool {
    /// Zero means one for each core.
    threads: usize,
    gives_way: bool,
    started: OnceLock<Option<ThreadPool>>,
}

impl Pool {
    pub const fn new(threads: usize) -> Self {
        Self { threads, gives_way: false, started: OnceLock::new() }
    }

    /// Its threads get a core only when other work leaves one free.
    pub const fn in_background(threads: usize) -> Self {
        Self { threads, gives_way: true, started: OnceLock::new() }
    }

    /// Runs `work`, and the parallel iterators in it, on this pool. If no thread can be started, it runs here.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let gives_way = self.gives_way;
        let start = move |_| {
            if gives_way {
                // On Linux each thread has a priority of its own. Failing to lower it costs only fairness.
                let _ = rustix::process::nice(19);
            }
        };
        let build = || ThreadPoolBuilder::new().num_threads(self.threads).start_handler(start).build().ok();
        match self.started.get_or_init(build) {
            Some(pool) => pool.install(work),
            None => work(),
        }
    }
}
