//! `section fs remove` and `section fs move`.

use std::path::{Path, PathBuf};

use clap::Args;
use section::api::ResolveFs;
use section::base::text::count;
use section::{Error, Result};
use section_runs::{RemovedFs, project};
use serde_json::json;

use crate::app::{App, Target};

/// Other commands take any path inside an FS. Here that would make `fs remove notes.txt` remove the whole FS.
fn whole_fs(app: &App, word: &str) -> Result<Target> {
    let target = app.target(word)?;
    let is_its_name = target.client.call(ResolveFs(word.to_owned())).is_ok_and(|fs| fs == target.fs);
    match &target.root {
        Some(root) if !is_its_name && app.resolve(Path::new(word))? != *root => {
            Err(Error::invalid(format!("`{word}` is a path inside an FS, and this command takes a whole one"))
                .next(format!("name the FS, or its top directory, {}", root.display())))
        }
        _ => Ok(target),
    }
}

#[derive(Args)]
pub(crate) struct Remove {
    /// An id, a name, or the top of a working copy or governed directory
    fs: String,
    /// Go on although uncommitted work, open proposals or displaced files are lost
    #[arg(long)]
    force: bool,
}

impl Remove {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        let Target { client, fs, .. } = whole_fs(app, &self.fs)?;
        let RemovedFs { plan, working_copies, runs } = app.runner().remove_fs(&client, fs, self.force)?;
        let report = json!({
            "fs": { "fs_id": fs, "name": plan.name },
            "backing_dir": plan.root.to_string_lossy(),
            "working_copies": working_copies.iter().map(|copy| &copy.local_root).collect::<Vec<_>>(),
            "runs": runs,
            "lost": plan.unsaved,
        });
        app.out.print(&report, |text| {
            text.line(format_args!("Removed {} and its history.", plan.name));
            text.line(format_args!("Its plain files in {} were left as they are.", plan.root.display()));
            for copy in working_copies.iter().filter(|copy| copy.local_root.is_absolute()) {
                text.line(format_args!("Removed the working copy at {}", copy.local_root.display()));
            }
            if !runs.is_empty() {
                text.line(format_args!("Removed {}: {}", count(runs.len(), "run"), runs.join(", ")));
            }
            for lost in &plan.unsaved {
                text.line(format_args!("Discarded {lost}"));
            }
        })
    }
}

#[derive(Args)]
pub(crate) struct Move {
    /// The project: an id, a name, or the directory where it is or was
    fs: String,
    /// Where you have moved it, or a new path to rename it to
    dir: PathBuf,
    /// Govern DIR although it does not look like the project, or the old directory still does
    #[arg(long)]
    force: bool,
}

impl Move {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        let Target { client, fs, .. } = whole_fs(app, &self.fs)?;
        let moved = project::move_to(&client, fs, app.resolve(&self.dir)?, self.force)?;
        let report = json!({
            "fs": { "fs_id": fs, "name": moved.name },
            "backing_dir": moved.to,
            "moved_from": moved.from,
            "renamed": moved.renamed,
        });
        app.out.print(&report, |text| {
            if moved.renamed {
                text.line(format_args!("Renamed {} to {}", moved.from.display(), moved.to.display()));
            }
            text.line(format_args!("The files of {} are in {}", moved.name, moved.to.display()));
        })
    }
}
