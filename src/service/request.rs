//! Reading a request's body, within limits on its size, its shape and its silences.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::accounts::{Account, Lane, SMALL_BYTES, Slot};
use crate::base::error::Context;
use crate::base::limits;
use crate::config::Config;
use crate::{Error, Result};

/// How long a client may fall silent in the middle of a body.
const BODY_PATIENCE: Duration = Duration::from_secs(30);
/// A commit whose description is longer than this has thousands of paths.
const LARGE_COMMIT_BYTES: usize = 512 << 10;

pub fn parse<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|cause| Error::invalid(format!("the request is not valid: {cause}")).next("see the protocol"))
}

/// What has been read of a body, and the rest of it.
pub struct Received {
    pub bytes: Vec<u8>,
    /// A large body has this for as long as it, or what is parsed from it, is in memory.
    pub large: Option<Arc<Slot>>,
    rest: BoxStream<'static, io::Result<Bytes>>,
}

impl Received {
    fn begin(body: Body) -> Self {
        let broke_off = || Error::invalid("the request's body broke off").next("send it again").into();
        let parts = futures_util::stream::unfold(body.into_data_stream(), move |mut parts| async move {
            match tokio::time::timeout(BODY_PATIENCE, parts.next()).await {
                Ok(None) => None,
                Ok(Some(Ok(part))) => Some((Ok(part), parts)),
                Ok(Some(Err(_))) | Err(_) => Some((Err(broke_off()), parts)),
            }
        });
        Self { bytes: Vec::new(), large: None, rest: parts.fuse().boxed() }
    }

    /// The whole of a body of up to `limit` bytes.
    pub async fn whole(account: &Account, body: Body, limit: usize) -> Result<Self> {
        let check = |length| limits::check("bytes in a request", length, limit);
        check(body.size_hint().lower() as usize)?;
        let mut received = Self::begin(body);
        while let Some(part) = received.rest.next().await {
            let part = part.doing("reading a request")?;
            let length = received.bytes.len() + part.len();
            check(length)?;
            if length > SMALL_BYTES && received.large.is_none() {
                received.large = Some(account.enter(Lane::LargeRequest).await?);
            }
            received.bytes.extend_from_slice(&part);
        }
        Ok(received)
    }

    /// The first line of an upload, which describes a commit.
    pub async fn first_line(account: &Account, body: Body, config: &Config) -> Result<Self> {
        let mut received = Self::begin(body);
        while let Some(part) = received.rest.next().await {
            let mut part = part.doing("reading a request")?;
            let end = part.iter().position(|byte| *byte == b'\n');
            let length = received.bytes.len() + end.unwrap_or(part.len());
            limits::check("bytes in a commit's description", length, config.commit_bytes()).map_err(commit_less)?;
            if length > LARGE_COMMIT_BYTES && received.large.is_none() {
                received.large = Some(account.enter(Lane::LargeCommit).await?);
            }
            received.bytes.extend_from_slice(&part.split_to(end.map_or(part.len(), |end| end + 1)));
            if end.is_some() {
                received.rest = futures_util::stream::once(async { Ok(part) }).chain(received.rest).boxed();
                break;
            }
        }
        Ok(received)
    }

    pub fn into_parts(self) -> (Vec<u8>, impl Stream<Item = io::Result<Bytes>> + Unpin) {
        (self.bytes, self.rest)
    }
}

/// Each string, list and object takes many times its size once it is parsed, so they are counted first.
pub fn check_shape(json: &[u8]) -> Result<()> {
    let (mut quotes, mut openings) = (0, 0);
    for byte in json {
        quotes += usize::from(*byte == b'"');
        openings += usize::from(matches!(byte, b'[' | b'{'));
    }
    limits::check("strings, lists and objects in a request", quotes / 2 + openings, limits::REQUEST_VALUES)
}

/// Counts the changes of a commit or a proposal without keeping them.
pub fn check_path_count(description: &[u8], config: &Config) -> Result<()> {
    #[derive(Deserialize)]
    struct Outline {
        #[serde(default)]
        changes: Vec<IgnoredAny>,
        submit: Option<Box<Outline>>,
    }
    // Serde would take a list for a struct too, and then the changes would go uncounted.
    if !description.trim_ascii_start().starts_with(b"{") {
        return Err(Error::invalid("a commit's description must be a JSON object").next("see the protocol"));
    }
    let outline: Outline = parse(description)?;
    let count = outline.changes.len() + outline.submit.map_or(0, |submit| submit.changes.len());
    limits::check("paths in one commit to a service", count, config.commit_paths).map_err(commit_less)
}

fn commit_less(error: Error) -> Error {
    error.next("commit it in parts with `--only`, or have the operator raise `commit_paths`")
}
