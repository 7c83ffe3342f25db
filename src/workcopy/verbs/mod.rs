//! What can be asked of one working copy. No verb takes an identity or a command.

mod commit;
mod export;
mod files;
mod history;
mod propose;
mod restore;
mod search;
mod status;

use std::io::{self, Read};
use std::sync::{Arc, Weak};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::commit::{Commit, Committed, Sync, Synced};
pub use self::export::{ExportItem, ExportList, ExportSource, ListExport, ReadLocal};
pub use self::files::{DeleteFile, EditFile, MoveFile, ReadCommitted, ReadFile, WriteFile};
pub use self::history::{Events, ListChanges, Log};
pub use self::propose::{Propose, Proposed, TryProposal};
pub use self::restore::{Resolve, Restore};
pub use self::search::{ListFiles, Listed, Search};
pub use self::status::{ConflictLine, DirtyPath, SetMountPoints, Status, StatusReport};
use super::WorkingCopy;
use super::copy_mode::{Mirror, OnlyOnDisk};
use super::snapshot::FileSnapshot;
use super::table::{Consistency, Tolerance, Work, drop_new};
use super::upstream::Upstream;
use crate::source::{Displaced, OutsideEdits};
use crate::{Code, Error, Result};

/// Says whether the caller has given up on a verb. It is asked often, and must not wait.
pub type IsCancelled = dyn Fn() -> bool + Send + std::marker::Sync;

/// How much copy mode must do around a verb.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Effect {
    /// The changes that were heard of will do.
    Looks,
    /// Work could be lost by a change that went unheard, so the whole directory is scanned first.
    Reads,
    /// As `Reads`, and the directory must follow afterwards.
    Changes,
}

pub trait Verb: Serialize + DeserializeOwned + Into<Request> {
    type Reply: Serialize + DeserializeOwned;
    const EFFECT: Effect = Effect::Looks;

    fn run(self, copy: &WorkingCopy) -> Result<Self::Reply>;

    /// Tells of the files that copy mode kept, in place of deleting them, as it made the directory follow this verb.
    fn name_displaced(_reply: &mut Self::Reply, displaced: Vec<Displaced>) {
        for note in (OutsideEdits { displaced, drifted: Vec::new() }).notes() {
            tracing::warn!("{note}");
        }
    }
}

macro_rules! requests {
    ($($verb:ident),*) => {
        #[derive(Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum Request {
            $($verb($verb)),*
        }

        $(impl From<$verb> for Request {
            fn from(verb: $verb) -> Self {
                Self::$verb(verb)
            }
        })*

        impl Request {
            /// The verb's `Result`, as JSON.
            pub fn answer(self, copy: &WorkingCopy, is_cancelled: Option<Arc<IsCancelled>>) -> serde_json::Result<Vec<u8>> {
                match self {
                    $(Self::$verb(verb) => serde_json::to_vec(&copy.perform_cancellable(verb, is_cancelled))),*
                }
            }
        }
    };
}

requests!(
    Commit,
    DeleteFile,
    EditFile,
    Events,
    ListChanges,
    ListExport,
    ListFiles,
    Log,
    MoveFile,
    Propose,
    ReadCommitted,
    ReadFile,
    ReadLocal,
    Resolve,
    Restore,
    Search,
    SetMountPoints,
    Status,
    Sync,
    TryProposal,
    WriteFile
);

impl WorkingCopy {
    pub fn perform<V: Verb>(&self, verb: V) -> Result<V::Reply> {
        self.perform_cancellable(verb, None)
    }

    /// A verb that is cancelled stops at the next point where nothing is half done.
    pub fn perform_cancellable<V: Verb>(&self, verb: V, is_cancelled: Option<Arc<IsCancelled>>) -> Result<V::Reply> {
        let _turn = self.verbs.lock();
        *self.is_cancelled.write() = is_cancelled.as_ref().map(Arc::downgrade);
        let outcome = self.perform_in_turn(verb);
        *self.is_cancelled.write() = None;
        outcome
    }

    fn check_not_cancelled(&self) -> Result<()> {
        if self.is_cancelled.read().as_ref().and_then(Weak::upgrade).is_some_and(|is_cancelled| is_cancelled()) {
            return Err(Error::new(Code::Cancelled, "the caller cancelled the request"));
        }
        Ok(())
    }

    fn perform_in_turn<V: Verb>(&self, verb: V) -> Result<V::Reply> {
        if let Err(error) = self.table.follow_scope(self.upstream.read_scope()) {
            tracing::debug!("the rights cannot be read: {error}");
        }
        self.mirrored(Mirror::before, V::EFFECT)?;
        self.check_not_cancelled()?;
        let outcome = verb.run(self);
        let shown = self.mirrored(Mirror::after, V::EFFECT);
        let displaced = self.mirror.as_ref().map(|mirror| mirror.lock().take_displaced()).unwrap_or_default();
        let error = match (outcome, shown) {
            (Ok(mut reply), Ok(())) => {
                V::name_displaced(&mut reply, displaced);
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
        let mut survey = self.table.scan(tolerance, consistency)?;
        let on_disk = match &self.mirror {
            Some(mirror) => mirror.lock().complete(&mut survey, tolerance)?,
            None => OnlyOnDisk::default(),
        };
        let points = self.mount_points.lock();
        if !points.is_empty() {
            drop_new(&mut survey.work, |work| points.iter().any(|point| point.as_str().as_bytes() == work.path));
        }
        Ok(FrozenWork { copy: self, work: survey.work, ignored: survey.ignored, unlisted: survey.unlisted, on_disk })
    }

    /// The reader stops when the verb is cancelled.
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
