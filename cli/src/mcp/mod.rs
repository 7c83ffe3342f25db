//! `section mcp`: a working copy's verbs as MCP tools, on standard input and output.

mod tools;

use std::path::Path;
use std::sync::{Arc, Mutex};

use clap::Args;
use rmcp::ServiceExt;
use rmcp::model::{CallToolResult, ContentBlock};
use section::base::error::Context;
use section::base::text::check_name;
use section::client::home::Home;
use section::client::mounts::MountRecord;
use section::workcopy::verbs::{Status, Sync};
use section::{Code, Error, RepoPath, Result};
use section_mountd::Handle;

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

/// Calls take turns.
#[derive(Clone)]
struct Server(Arc<Mutex<Place>>);

/// The answer, and a remark on what it leaves out.
type Answer = (String, Option<String>);

impl Server {
    async fn call(&self, work: impl FnOnce(&Place, Handle) -> Result<Answer> + Send + 'static) -> CallToolResult {
        let shared = self.0.clone();
        let outcome = tokio::task::spawn_blocking(move || {
            let place = shared.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
            work(&place, place.open()?)
        });
        match outcome.await.doing("running the tool").flatten() {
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
