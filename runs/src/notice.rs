//! What this library tells its caller while a call is still going.

use section::Error;
use section::api::Landed;
use section::source::{LeftOut, OutsideEdits};

pub enum Notice<'a> {
    /// This is a sentence for the user. The call goes on.
    Warning(String),
    /// An interrupted commit, if there was one, has been finished, and met these outside edits.
    CommitFinished(&'a OutsideEdits),
    /// An interrupted commit could not be finished.
    CommitNotFinished(&'a Error),
    /// A scan of the project left these paths out.
    LeftOut(&'a [LeftOut]),
    /// The edits that were made directly in the project became this commit.
    Adopted(&'a Landed),
}

pub type Notify<'a> = &'a (dyn Fn(Notice<'_>) + Sync);
