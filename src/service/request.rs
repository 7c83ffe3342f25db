//! Reading a request's body, within limits on its size, its shape and its silences.

use std::io;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::accounts::{Lane, SMALL_BYTES};
use super::job::Job;
use crate::base::error::Context;
use crate::base::limits;
use crate::config::Config;
use crate::{Error, Result};

/// How long a client may fall silent in the middle of a body.
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// A commit whose description is longer than this has thousands of paths.
const LARGE_COMMIT_BYTES: usize = 512 << 10;

pub(super) fn parse<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|cause| Error::invalid(format!("the request is not valid: {cause}")).next("see the protocol"))
}

pub(super) type Parts = BoxStream<'static, io::Result<Bytes>>;

fn parts_of(body: Body) -> Parts {
    let broke_off = || Error::invalid("the request's body broke off").next("send it again").into();
    let parts = stream::unfold(body.into_data_stream(), move |mut parts| async move {
        match tokio::time::timeout(BODY_TIMEOUT, parts.next()).await {
            Ok(None) => None,
            Ok(Some(Ok(part))) => Some((Ok(part), parts)),
            Ok(Some(Err(_))) | Err(_) => Some((Err(broke_off()), parts)),
        }
    });
    parts.fuse().boxed()
}

/// The whole of a body of up to `limit` bytes. One that is not small first waits for a slot of `job`.
pub(crate) async fn read_whole(body: Body, limit: usize, mut job: Option<&mut Job>) -> Result<Vec<u8>> {
    let check = |length| limits::check("bytes in a request", length, limit);
    check(body.size_hint().lower() as usize)?;
    let (mut bytes, mut parts) = (Vec::new(), parts_of(body));
    while let Some(part) = parts.next().await {
        let part = part.doing("reading a request")?;
        check(bytes.len() + part.len())?;
        if bytes.len() + part.len() > SMALL_BYTES
            && let Some(job) = job.take()
        {
            job.enter(Lane::LargeRequest).await?;
        }
        bytes.extend_from_slice(&part);
    }
    Ok(bytes)
}

/// The first line of an upload, which describes a commit, and the rest of the body.
pub(crate) async fn read_description(body: Body, config: &Config, job: &mut Job) -> Result<(Vec<u8>, Parts)> {
    let (mut line, mut parts) = (Vec::new(), parts_of(body));
    while let Some(part) = parts.next().await {
        let mut part = part.doing("reading a request")?;
        let end = part.iter().position(|byte| *byte == b'\n').map(|newline| newline + 1);
        let length = line.len() + end.unwrap_or(part.len());
        limits::check("bytes in a commit's description", length, config.commit_bytes()).map_err(commit_less)?;
        if length > LARGE_COMMIT_BYTES && line.len() <= LARGE_COMMIT_BYTES {
            job.enter(Lane::LargeCommit).await?;
        }
        line.extend_from_slice(&part.split_to(length - line.len()));
        if end.is_some() {
            return Ok((line, stream::once(async { Ok(part) }).chain(parts).boxed()));
        }
    }
    Ok((line, parts))
}

/// Each string, list and object takes many times its size once it is parsed, so they are counted first.
pub(crate) fn check_shape(json: &[u8]) -> Result<()> {
    let (mut quotes, mut openings) = (0, 0);
    for byte in json {
        quotes += usize::from(*byte == b'"');
        openings += usize::from(matches!(byte, b'[' | b'{'));
    }
    limits::check("strings, lists and objects in a request", quotes / 2 + openings, limits::REQUEST_VALUES)
}

/// Counts the changes of a commit or a proposal without keeping them.
pub(crate) fn check_path_count(description: &[u8], config: &Config) -> Result<()> {
    #[derive(Deserialize)]
    struct Counted {
        #[serde(default)]
        changes: Vec<IgnoredAny>,
        submit: Option<Box<Counted>>,
    }
    // Serde would take a list for a struct too, and then the changes would go uncounted.
    if !description.trim_ascii_start().starts_with(b"{") {
        return Err(Error::invalid("a commit's description must be a JSON object").next("see the protocol"));
    }
    let counted: Counted = parse(description)?;
    let count = counted.changes.len() + counted.submit.map_or(0, |submit| submit.changes.len());
    limits::check("paths in one commit to a service", count, config.commit_paths).map_err(commit_less)
}

fn commit_less(error: Error) -> Error {
    error.next("commit it in parts with `--only`, or have the operator raise `commit_paths`")
}
