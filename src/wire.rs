//! What a service and its clients agree on. `docs/protocol.md` describes it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::api::{Cursor, Reply};
use crate::base::error::Context;
use crate::base::ids::FsId;
use crate::{Error, Result};

pub(crate) const RPC: &str = "v1/rpc";
pub(crate) const CONTENT: &str = "v1/content";
pub(crate) const COMMIT: &str = "v1/commit";
pub(crate) const PROPOSE: &str = "v1/propose";
pub(crate) const SNAPSHOT: &str = "v1/snapshot";
pub(crate) const EVENTS: &str = "v1/events";

pub(crate) const INSTALLATION: &str = "section-installation";
pub(crate) const ACT_AS: &str = "section-act-as";
/// An FS's id, a slash, and a room's name.
pub(crate) const ROOM: &str = "section-room";

/// The detail of a refusal for asking too often: how many milliseconds to wait.
pub(crate) const RETRY_AFTER: &str = "retry_after_ms";

/// The two methods that come before a credential.
pub(crate) const REGISTER: &str = "register";
pub(crate) const ISSUE_CREDENTIAL: &str = "issue_credential";

/// A service that has nothing to send yet sends a newline this often, so that silence always means trouble.
pub(crate) const HEARTBEAT: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rpc<P> {
    pub method: String,
    pub params: P,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Answer<T> {
    Result(T),
    /// The first page of a list. The caller asks again for what follows.
    Partial(T),
    Error(Error),
}

impl<T> Answer<T> {
    pub(crate) fn into_reply(self) -> Result<Reply<T>> {
        match self {
            Self::Result(value) => Ok(Reply { value, is_partial: false }),
            Self::Partial(value) => Ok(Reply { value, is_partial: true }),
            Self::Error(error) => Err(error),
        }
    }
}

impl<T> From<Reply<T>> for Answer<T> {
    fn from(reply: Reply<T>) -> Self {
        if reply.is_partial { Self::Partial(reply.value) } else { Self::Result(reply.value) }
    }
}

impl<T: Serialize> Answer<T> {
    /// Gives one line of JSON.
    pub(crate) fn line(&self) -> Result<Vec<u8>> {
        let mut line = serde_json::to_vec(self).doing("encoding a reply")?;
        line.push(b'\n');
        line.shrink_to_fit();
        Ok(line)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Follow {
    pub fs: FsId,
    pub after: Cursor,
}
