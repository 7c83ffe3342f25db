//! Leases: locks that hold across machines, and end by themselves when their holder dies or is paused.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{RecvTimeoutError, Sender};
use parking_lot::Mutex;

use super::sql::values;
use super::{Control, Mode};
use crate::Result;
use crate::base::ids::LockToken;
use crate::base::time;

const LIFE: Duration = Duration::from_secs(6);
const RENEWAL: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(15);

pub(crate) struct Lease {
    control: Control,
    name: String,
    token: String,
    held_until: Arc<Mutex<Instant>>,
    _renewing: Sender<()>,
}

fn expiry() -> i64 {
    time::now() + LIFE.as_millis() as i64
}

impl Control {
    /// Gives `None` if another holder kept it for longer than `timeout`.
    pub(crate) fn lease(&self, name: String, timeout: Duration) -> Result<Option<Lease>> {
        let (token, began) = (LockToken::random().to_string(), Instant::now());
        let take = "INSERT INTO leases VALUES (?1, ?2, ?3)
                    ON CONFLICT (name) DO UPDATE SET token = ?2, expires_at_ms = ?3 WHERE leases.expires_at_ms < ?4";
        let taken_at = loop {
            let asked = Instant::now();
            if self.run(Mode::Hint, |tx| tx.0.execute(take, values![&*name, &*token, expiry(), time::now()]))? == 1 {
                break asked;
            }
            if began.elapsed() >= timeout {
                return Ok(None);
            }
            std::thread::sleep(RETRY);
        };
        let (renewing, ended) = crossbeam_channel::bounded(0);
        let held_until = Arc::new(Mutex::new(taken_at + LIFE));
        let (control, key, until) = (self.clone(), (name.clone(), token.clone()), held_until.clone());
        std::thread::spawn(move || {
            while ended.recv_timeout(RENEWAL) == Err(RecvTimeoutError::Timeout) {
                let (asked, renew) =
                    (Instant::now(), "UPDATE leases SET expires_at_ms = ?3 WHERE name = ?1 AND token = ?2");
                if let Ok(1) = control.run(Mode::Hint, |tx| tx.0.execute(renew, values![&*key.0, &*key.1, expiry()])) {
                    *until.lock() = asked + LIFE;
                }
            }
        });
        Ok(Some(Lease { control: self.clone(), name, token, held_until, _renewing: renewing }))
    }
}

impl Lease {
    /// Gives true only while nobody else can have taken it, as far as the clocks agree.
    pub(crate) fn is_held(&self) -> bool {
        Instant::now() < *self.held_until.lock()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let release = "DELETE FROM leases WHERE name = ?1 AND token = ?2";
        if let Err(error) = self.control.run(Mode::Hint, |tx| tx.change(release, values![&*self.name, &*self.token])) {
            tracing::warn!("a lease is left to expire: {error}");
        }
    }
}
