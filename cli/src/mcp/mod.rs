//! `section mcp`: a working copy's verbs as MCP tools, on standard input and output.

mod tools;

use std::path::Path;
use std::sync::Arc;

use clap::Args;
use rmcp::model::{CallToolResult, ContentBlock};
use rmcp::service::RequestContext;
use rmcp::{RoleServer, ServiceExt};
use section::base::error::Context;
use section::base::text::check_name;
use section::client::home::Home;
use section::client::mounts::MountRecord;
use section::workcopy::verbs::{Status, Sync};
use section::{Code, Error, RepoPath, Result};
use section_mountd::{Cancellation, Handle};
use tokio::sync::Mutex;

use crate::app::App;

/// The most that one call answers with.
const OUTPUT_BYTES: usize = 100_000;

#[derive(Args)]
pub struct Mcp {
    /// A working copy, a governed directory or an FS [default: the one around the current directory]
    dir: Option<String>,
    /// Show and allow only what everyone in this room may see and do
    #[arg(long)]
    room: Option<String>,
}

impl Mcp {
    fn find_copy(&self, app: &App) -> Result<MountRecord> {
        let word = self.dir.as_deref();
        if let Some(copy) = app.run_copy().filter(|copy| word.is_some_and(|word| copy.is_of(word))) {
            return Ok(copy.clone());
        }
        if word.is_none_or(|word| app.spells_a_path(word)) {
            match app.copy_at(word.map(Path::new)) {
                Err(error) if error.code() == Code::NotAttached => {}
                found => return found.cloned(),
            }
        }
        let target = app.target_or_here(word)?;
        section_mountd::unattached(&target.client, target.fs, app.config_file())
    }

    pub fn run(self, app: &App) -> Result<()> {
        self.room.iter().try_for_each(|room| check_name("room", room))?;
        let copy = self.find_copy(app)?;
        let place = Place { home: app.home.clone(), copy: MountRecord { room: self.room.or(copy.room), ..copy } };
        let mut handle = place.open()?;
        // As on attach, a working copy with no work of its own starts from the head.
        if !place.copy.attached && handle.perform(Status).is_ok_and(|status| status.stale && !status.dirty) {
            handle.perform(Sync)?;
        }
        drop(handle);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().doing("starting")?;
        let served = runtime.block_on(async {
            let broken = |cause: &dyn std::fmt::Display| {
                Error::new(Code::IoError, format!("the MCP connection failed: {cause}"))
                    .next("have an MCP client start this command")
            };
            let running = Server(Arc::new(Mutex::new(place)))
                .serve(rmcp::transport::stdio())
                .await
                .map_err(|cause| broken(&cause))?;
            running.waiting().await.map(drop).map_err(|cause| broken(&cause))
        });
        // The thread that reads standard input cannot be woken.
        runtime.shutdown_background();
        served
    }
}

struct Place {
    home: Home,
    copy: MountRecord,
}

impl Place {
    /// Nothing is held between calls, so the working copy can be attached and detached meanwhile.
    fn open(&self) -> Result<Handle> {
        let gone = || Error::new(Code::NotAttached, "the working copy is gone").next("start the server again");
        let mut now = MountRecord::load(&self.copy.state_dir(&self.home))?.ok_or_else(gone)?;
        if let Some(room) = self.copy.room.as_ref().filter(|room| now.room.as_ref() != Some(room)) {
            if now.attached {
                return Err(Error::new(
                    Code::AudienceClosed,
                    format!("the working copy is attached outside room `{room}`"),
                )
                .next("detach it, or attach it with the same `--room`"));
            }
            now.room = Some(room.clone());
        }
        Handle::open(&self.home, &now)
    }

    /// From the FS's root, or absolute within where it is attached.
    fn path(&self, typed: &str) -> Result<RepoPath> {
        let root = self.copy.local_root.to_str().filter(|root| !root.is_empty());
        let inside = root.and_then(|root| Path::new(typed).strip_prefix(root).ok()?.to_str()).unwrap_or(typed);
        if inside.starts_with('/') && inside != "/" {
            return inside.parse();
        }
        inside.split('/').filter(|name| !matches!(*name, "" | ".")).collect::<Vec<_>>().join("/").parse()
    }
}

type Request = RequestContext<RoleServer>;

/// Calls take turns, in the order that they came.
#[derive(Clone)]
struct Server(Arc<Mutex<Place>>);

/// The answer, and a remark on what it leaves out.
type Answer = (String, Option<String>);

impl Server {
    async fn run_in_turn(
        &self,
        request: Request,
        work: impl FnOnce(&Place, Handle) -> Result<Answer> + Send + 'static,
    ) -> Result<Answer> {
        let turn = request.ct.run_until_cancelled(self.0.clone().lock_owned()).await;
        let Some(place) = turn.filter(|_| !request.ct.is_cancelled()) else {
            return Err(Error::new(Code::Cancelled, "the call was cancelled before it began"));
        };
        let cancellation = Cancellation::default();
        let seen_by_work = cancellation.clone();
        let mut running = tokio::task::spawn_blocking(move || {
            let mut handle = place.open()?;
            handle.cancel_by(&seen_by_work)?;
            work(&place, handle)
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
    async fn call(
        &self,
        request: Request,
        work: impl FnOnce(&Place, Handle) -> Result<Answer> + Send + 'static,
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
