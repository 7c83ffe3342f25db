//! Running tool calls: one at a time, each open to cancellation, and with a bound on its output.

use std::sync::Arc;

use rmcp::RoleServer;
use rmcp::model::{CallToolResult, ContentBlock};
use rmcp::service::RequestContext;
use section::base::error::Context;
use section::{Code, Error, Result};
use section_mountd::{Cancellation, Handle};
use tokio::sync::Mutex;

use super::served_copy::ServedCopy;

/// The most that one call answers with.
pub(super) const OUTPUT_BYTES: usize = 100_000;

pub(super) type Request = RequestContext<RoleServer>;

/// Calls take turns, in the order that they came.
#[derive(Clone)]
pub(super) struct Server(Arc<Mutex<ServedCopy>>);

/// The answer, and a remark on what it leaves out.
pub(super) type Answer = (String, Option<String>);

impl Server {
    pub(super) fn new(served: ServedCopy) -> Self {
        Self(Arc::new(Mutex::new(served)))
    }

    async fn run_in_turn(
        &self,
        request: Request,
        work: impl FnOnce(&ServedCopy, Handle) -> Result<Answer> + Send + 'static,
    ) -> Result<Answer> {
        let turn = request.ct.run_until_cancelled(self.0.clone().lock_owned()).await;
        let served = match turn {
            Some(served) if !request.ct.is_cancelled() => served,
            _ => return Err(Error::new(Code::Cancelled, "the call was cancelled before it began")),
        };
        let cancellation = Cancellation::default();
        let seen_by_work = cancellation.clone();
        let mut running = tokio::task::spawn_blocking(move || {
            let mut handle = served.open()?;
            handle.cancel_by(&seen_by_work)?;
            work(&served, handle)
        });
        let outcome = match request.ct.run_until_cancelled(&mut running).await {
            Some(outcome) => outcome,
            None => {
                cancellation.cancel();
                running.await
            }
        };
        outcome.doing("running the tool")?
    }

    /// The answer to a cancelled request is never sent: rmcp drops it, as the protocol asks.
    pub(super) async fn call(
        &self,
        request: Request,
        work: impl FnOnce(&ServedCopy, Handle) -> Result<Answer> + Send + 'static,
    ) -> CallToolResult {
        match self.run_in_turn(request, work).await {
            Ok((text, remark)) => {
                let (text, was_cut) = bounded(text);
                let cut = was_cut.then(|| format!("Cut off at {OUTPUT_BYTES} bytes. Ask for less."));
                CallToolResult::success([text].into_iter().chain(cut.or(remark)).map(ContentBlock::text).collect())
            }
            Err(error) => CallToolResult::error(vec![ContentBlock::text(bounded(error.explained()).0)]),
        }
    }
}

fn bounded(mut text: String) -> (String, bool) {
    let was_cut = text.len() > OUTPUT_BYTES;
    text.truncate(text.floor_char_boundary(OUTPUT_BYTES));
    (text, was_cut)
}
