//! The state that every request to the console shares.

use std::sync::Mutex;

use tokio::sync::watch;

use crate::app::{App, Target};

pub(super) struct Console {
    pub(super) app: App,
    pub(super) target: Target,
    pub(super) token: String,
    pub(super) last_seq: watch::Receiver<u64>,
    /// A run takes one command at a time.
    pub(super) runs: Mutex<()>,
}
