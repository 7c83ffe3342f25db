//! Commands that bring committed content into a working copy: `fs sync`, `fs resolve` and `restore`.

use std::path::{Path, PathBuf};

use clap::Args;
use section::Result;
use section::api::working_copy::Take;
use section::api::working_copy::{self};
use section::base::text::count;
use section::client::mounts::MountRecord;
use serde_json::json;

use crate::app::App;
use crate::args::DirArg;
use crate::commands::snapshots::find_tree;
use crate::render::working_copy::{describe_conflicts, describe_synced};

#[derive(Args)]
pub(crate) struct Sync {
    #[command(flatten)]
    dir: DirArg,
    /// Stand on this snapshot, proposal, commit or tag, and not on the head
    #[arg(long, value_name = "NAME")]
    to: Option<String>,
}

impl Sync {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        let copy = app.copy_at(self.dir.dir.as_deref())?;
        let synced = match self.to {
            None => app.open(copy)?.perform(working_copy::Sync)?,
            Some(name) => {
                let target = app.target(&copy.local_root.to_string_lossy())?;
                app.open(copy)?.perform(working_copy::SyncTo(find_tree(&target.client, target.fs, &name)?.0))?
            }
        };
        app.out.print(&synced, |text| describe_synced(text, &synced))
    }
}

/// Finds the working copy that `path` lies in, or else the one around the current directory.
fn copy_of<'a>(app: &'a App, path: &Path) -> Result<&'a MountRecord> {
    app.copy_at(Some(path)).or_else(|error| app.copy_at(None).map_err(|_| error))
}

#[derive(Args)]
pub(crate) struct Resolve {
    /// A file, or a directory for every conflict in it
    path: PathBuf,
    /// `ours` is the working copy's side, `theirs` the head's, and `edited` the file as it is now
    #[arg(long, value_name = "ours|theirs|edited")]
    take: Take,
}

impl Resolve {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        let copy = copy_of(app, &self.path)?;
        let path = app.path_in(Some(&copy.local_root), &self.path)?;
        let working_copy::Resolved { resolved, conflicts } =
            app.open(copy)?.perform(working_copy::Resolve { path, take: self.take })?;
        app.out.print(&json!({ "resolved": resolved, "take": self.take, "conflicts": conflicts }), |text| {
            for path in &resolved {
                text.line(format_args!("Resolved {path}: took {}.", self.take));
            }
            describe_conflicts(text, &conflicts);
        })
    }
}

#[derive(Args)]
pub(crate) struct Restore {
    /// Files or directories; uncommitted changes to them are overwritten
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// The commit or tag to take them from [default: the working copy's base]
    #[arg(long, value_name = "COMMIT")]
    from: Option<String>,
}

impl Restore {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        let copy = copy_of(app, &self.paths[0])?;
        let paths = self.paths.iter().map(|typed| app.path_in(Some(&copy.local_root), typed)).collect::<Result<_>>()?;
        let restored = app.open(copy)?.perform(working_copy::Restore { paths, from: self.from })?;
        app.out.print(&json!({ "restored": restored }), |text| {
            text.line(format_args!("Restored {}.", count(restored.len(), "path")));
            text.some(&restored, 20, |text, path| text.line(format_args!("  {path}")));
        })
    }
}
