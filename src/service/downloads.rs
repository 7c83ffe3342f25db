//! Sending files. A part is read only when the client has taken the one before, and no thread waits for the client.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};

use super::accounts::{Account, Lane, SHORT_WAIT, Slot};
use super::admission::Visitor;
use super::handlers::Shared;
use super::job::Job;
use super::request;
use crate::Result;
use crate::api::ReadFiles;
use crate::authority::content::Delivery;
use crate::base::limits;

/// Small files are sent together in parts of about this size.
const PART_BYTES: usize = 256 << 10;

struct Download {
    account: Arc<Account>,
    slot: Arc<Slot>,
    delivery: Delivery,
}

/// The part is empty at the end.
fn read_part(delivery: &mut Delivery) -> Result<Vec<u8>> {
    let mut part = Vec::new();
    for bytes in delivery {
        if part.is_empty() {
            part = bytes?;
        } else {
            part.extend(bytes?);
        }
        if part.len() >= PART_BYTES {
            break;
        }
    }
    Ok(part)
}

/// The first part is read before the status is sent, so that most failures can still be told properly.
async fn begin(job: &mut Job, body: Body) -> Result<(Vec<u8>, Download)> {
    job.enter(Lane::Download).await?;
    let slot = job.slots[0].clone();
    let bytes = request::read_whole(body, limits::REQUEST_BYTES, Some(job)).await?;
    let opened = job.run(move |service, caller| {
        request::check_shape(&bytes)?;
        let request: ReadFiles = request::parse(&bytes)?;
        let mut delivery = request.open(&service.context(caller, &service.scratch))?;
        Ok((read_part(&mut delivery)?, delivery))
    });
    let (first, delivery) = opened.await?;
    Ok((first, Download { account: job.account.clone(), slot, delivery }))
}

async fn next_part(download: Download) -> Result<Option<(Vec<u8>, Download)>> {
    let Download { account, slot, mut delivery } = download;
    if delivery.is_done() {
        return Ok(None);
    }
    let (part, delivery) =
        account.run(std::slice::from_ref(&slot), move || Ok((read_part(&mut delivery)?, delivery))).await?;
    Ok(Some((part, Download { account, slot, delivery })))
}

/// A part keeps the download's slot until it has been sent, even if it is the last.
struct Part {
    bytes: Vec<u8>,
    _slot: Arc<Slot>,
}

impl AsRef<[u8]> for Part {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub(super) async fn content(
    State(service): Shared,
    visitor: Visitor,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    let member = visitor.into_member(&service, &headers, "content").await?;
    // The bytes of files leave no room for heartbeats.
    let mut job = Job::new(&service, &member, "content", SHORT_WAIT);
    let (first, download) = match begin(&mut job, body).await {
        Ok(begun) => begun,
        Err(error) => return Ok(job.finish(Err(error)).await.into_response()),
    };
    let slot = download.slot.clone();
    let parts = stream::once(async { Ok(first) }).chain(stream::try_unfold(download, next_part));
    let parts = parts.map(move |part| part.map(|bytes| bytes::Bytes::from_owner(Part { bytes, _slot: slot.clone() })));
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], Body::from_stream(parts)).into_response())
}
