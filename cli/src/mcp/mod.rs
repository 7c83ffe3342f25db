//! `section mcp`: a working copy's requests as MCP tools, on standard input and output.

mod served_copy;
mod server;
mod tools;

use std::path::Path;

use clap::Args;
use rmcp::ServiceExt;
use section::api::working_copy::{Status, Sync};
use section::base::error::Context;
use section::base::text::check_name;
use section::client::mounts::MountRecord;
use section::{Code, Error, Result};

use self::served_copy::ServedCopy;
use self::server::Server;
use crate::app::App;

#[derive(Args)]
pub(crate) struct Mcp {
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
        section_mountd::find_or_create(&target.client, target.fs, app.config_file())
    }

    pub(crate) fn run(self, app: &App) -> Result<()> {
        if let Some(room) = &self.room {
            check_name("room", room)?;
        }
        let copy = self.find_copy(app)?;
        let served = ServedCopy { home: app.home.clone(), copy: MountRecord { room: self.room.or(copy.room), ..copy } };
        let mut handle = served.open()?;
        // As on attach, a working copy with no work of its own starts from the head.
        if !served.copy.attached && handle.perform(Status).is_ok_and(|status| status.stale && !status.dirty) {
            handle.perform(Sync)?;
        }
        drop(handle);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().doing("starting")?;
        let outcome = runtime.block_on(async {
            let broken = |cause: &dyn std::fmt::Display| {
                Error::new(Code::IoError, format!("the MCP connection failed: {cause}"))
                    .next("have an MCP client start this command")
            };
            let running = Server::new(served).serve(rmcp::transport::stdio()).await.map_err(|cause| broken(&cause))?;
            running.waiting().await.map(drop).map_err(|cause| broken(&cause))
        });
        // The thread that reads standard input cannot be woken.
        runtime.shutdown_background();
        outcome
    }
}
