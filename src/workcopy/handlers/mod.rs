//! How a working copy answers the requests of [`crate::api::working_copy`]. They take turns.

mod commit;
mod export;
mod expunge;
mod files;
mod history;
mod propose;
mod restore;
mod search;
mod snapshots;
mod status;

use std::io::{self, Read};
use std::sync::{Arc, Weak};

use super::WorkingCopy;
use super::copy_mode::{OnlyOnDisk, PlainDirectory};
use super::snapshot::FileSnapshot;
use super::table::{Consistency, Tolerance, Work, drop_new};
use super::upstream::Upstream;
use crate::api::Request;
use crate::api::working_copy::{AnyRequest, every_request};
use crate::source::{Displaced, OutsideEdits};
use crate::{Code, Error, Result};

/// Says whether the caller has given up on a request. It is asked often, and must not wait.
pub type IsCancelled = dyn Fn() -> bool + Send + std::marker::Sync;

/// How much copy mode must do around a request.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Effect {
    /// The changes that were heard of will do.
    Looks,
    /// Work could be lost by a change that went unheard, so the whole directory is scanned first.
    Reads,
    /// As `Reads`, and the directory must follow afterwards.
    Changes,
}

pub trait Handler: Request + Into<AnyRequest> {
    const EFFECT: Effect = Effect::Looks;

    fn run(self, copy: &WorkingCopy) -> Result<Self::Reply>;

    /// Tells of the files that copy mode kept, in place of deleting them, as it made the directory follow this request.
    fn name_displaced(_reply: &mut Self::Reply, displaced: Vec<Displaced>) {
        for note in (OutsideEdits { displaced, drifted: Vec::new() }).notes() {
            tracing::warn!("{note}");
        }
    }
}

impl WorkingCopy {
    /// Gives the request's `Result`, as JSON.
    pub fn answer(&self, request: AnyRequest, is_cancelled: Option<Arc<IsCancelled>>) -> serde_json::Result<Vec<u8>> {
        macro_rules! dispatch {
            ($($name:ident),*) => {
                match request {
                    $(AnyRequest::$name(request) => serde_json::to_vec(&self.perform_cancellable(request, is_cancelled))),*
                }
            };
        }
        every_request!(dispatch)
    }

    pub fn perform<R: Handler>(&self, request: R) -> Result<R::Reply> {
        self.perform_cancellable(request, None)
    }

    /// A request that is cancelled stops at the next point where nothing is half done.
    pub fn perform_cancellable<R: Handler>(
        &self,
        request: R,
        is_cancelled: Option<Arc<IsCancelled>>,
    ) -> Result<R::Reply> {
        let _turn = self.requests.lock();
        *self.is_cancelled.write() = is_cancelled.as_ref().map(Arc::downgrade);
        let outcome = self.perform_in_turn(request);
        *self.is_cancelled.write() = None;
        outcome
    }

    fn check_not_cancelled(&self) -> Result<()> {
        if self.is_cancelled.read().as_ref().and_then(Weak::upgrade).is_some_and(|is_cancelled| is_cancelled()) {
            return Err(Error::new(Code::Cancelled, "the caller cancelled the request"));
        }
        Ok(())
    }

    fn perform_in_turn<R: Handler>(&self, request: R) -> Result<R::Reply> {
        if let Err(error) = self.table.follow_scope(self.upstream.read_scope()) {
            tracing::debug!("the rights cannot be read: {error}");
        }
        self.step_plain_directory(PlainDirectory::before, R::EFFECT)?;
        self.check_not_cancelled()?;
        let outcome = request.run(self);
        let shown = self.step_plain_directory(PlainDirectory::after, R::EFFECT);
        let displaced = self
            .plain_directory
            .as_ref()
            .map(|plain_directory| plain_directory.lock().take_displaced())
            .unwrap_or_default();
        let error = match (outcome, shown) {
            (Ok(mut reply), Ok(())) => {
                R::name_displaced(&mut reply, displaced);
                return Ok(reply);
            }
            (Ok(_), Err(error)) => error.next(
                "it was done, but the directory does not show it yet: fix the cause, and run `section commit status`",
            ),
            (Err(error), _) => error,
        };
        Err(OutsideEdits { displaced, drifted: Vec::new() }.add_to_error(error))
    }
}

/// Uncommitted work, with a snapshot of each file.
struct FrozenWork<'a> {
    copy: &'a WorkingCopy,
    work: Vec<Work>,
    ignored: Vec<Vec<u8>>,
    unlisted: Vec<Vec<u8>>,
    /// This is empty except in copy mode.
    on_disk: OnlyOnDisk,
}

impl WorkingCopy {
    fn freeze_work(&self, tolerance: Tolerance, consistency: Consistency) -> Result<FrozenWork<'_>> {
        let plain_directory = self.plain_directory.as_ref().map(|directory| directory.lock());
        let mut uncommitted = self.table.scan(tolerance, consistency)?;
        let on_disk = match &plain_directory {
            Some(directory) => directory.complete(&mut uncommitted, tolerance)?,
            None => OnlyOnDisk::default(),
        };
        let points = self.mount_points.lock();
        if !points.is_empty() {
            drop_new(&mut uncommitted.work, |work| points.iter().any(|point| point.as_str().as_bytes() == work.path));
        }
        Ok(FrozenWork {
            copy: self,
            work: uncommitted.work,
            ignored: uncommitted.ignored,
            unlisted: uncommitted.unlisted,
            on_disk,
        })
    }

    /// The reader stops when the request is cancelled.
    fn read_snapshot<'a>(&'a self, file: &'a FileSnapshot) -> impl Read + 'a {
        Cancellable { copy: self, inner: self.table.reader(file) }
    }
}

struct Cancellable<'a, R> {
    copy: &'a WorkingCopy,
    inner: R,
}

impl<R: Read> Read for Cancellable<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.copy.check_not_cancelled()?;
        self.inner.read(buffer)
    }
}
