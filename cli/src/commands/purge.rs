//! `section fs purge`.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use clap::Args;
use indicatif::DecimalBytes;
use section::base::error::{Context, NOTES};
use section::base::text::{count, some_of};
use section::{Code, Error, Result};
use section_runs::PlannedPurge;
use serde_json::json;

use crate::app::App;
use crate::args::FsArg;

const REMAINS: &str = "What remains: the names, sizes and hashes of those files; git's own history, in the project and in \
    runs; old versions in a bucket that keeps them; backups, exports, and copies in other homes. Change any secret in them.";

#[derive(Args)]
pub(crate) struct Purge {
    #[command(flatten)]
    fs: FsArg,
    /// Files or directories, as they are or once were
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Do not ask first
    #[arg(long)]
    yes: bool,
}

/// Gives a line for each kind of thing that is destroyed.
fn destroyed(PlannedPurge { plan, uncommitted, .. }: &PlannedPurge) -> Vec<String> {
    let (versions, bytes) = (count(plan.contents.len(), "version"), DecimalBytes(plan.bytes));
    let mut lines =
        vec![format!("{versions} ({bytes}) of {}, in history, proposals and snapshots", some_of(&plan.files))];
    if !plan.is_project && !plan.in_head.is_empty() {
        lines.push(format!("in the backing source, unless edited there: {}", some_of(&plan.in_head)));
    }
    if !plan.displaced.is_empty() {
        lines.push(format!("outside edits that were moved aside: {}", some_of(&plan.displaced)));
    }
    for files in uncommitted {
        let place =
            files.run.as_ref().map_or_else(|| files.local_root.display().to_string(), |run| format!("the run {run}"));
        lines.push(format!("uncommitted, in {place}: {}", some_of(&files.paths)));
    }
    lines
}

fn confirm(app: &App, planned: &PlannedPurge) -> Result<()> {
    if app.out.json || !io::stdin().is_terminal() {
        let notes =
            destroyed(planned).into_iter().map(|line| format!("it would destroy {line}")).chain([REMAINS.to_owned()]);
        return Err(Error::invalid("a purge cannot be undone, and there is no terminal to ask on")
            .with(NOTES, notes.collect::<Vec<_>>())
            .next("add `--yes`"));
    }
    app.out.print(&(), |text| {
        text.line("This destroys, for good:");
        destroyed(planned).iter().for_each(|line| text.line(format_args!("  {line}")));
        text.line(REMAINS);
    })?;
    let mut answer = String::new();
    write!(io::stderr(), "Purge? [y/N] ").and_then(|()| io::stdin().read_line(&mut answer)).doing("asking")?;
    if matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") {
        Ok(())
    } else {
        Err(Error::new(Code::Cancelled, "nothing was purged"))
    }
}

impl Purge {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        let target = app.target(&self.fs.fs)?;
        let here = app.target_at(std::path::Path::new("."))?.filter(|here| here.fs == target.fs);
        let root = here.and_then(|here| here.root).or(target.root);
        let paths = self.paths.iter().map(|typed| app.path_in(root.as_deref(), typed)).collect::<Result<_>>()?;
        let mut planned = app.runner().plan_purge(&target.client, target.fs, paths)?;
        if !self.yes {
            confirm(app, &planned)?;
        }
        let left = app.runner().purge(&target.client, &mut planned)?;
        let (plan, uncommitted) = (&planned.plan, &planned.uncommitted);
        let report = json!({
            "files": plan.files,
            "versions": plan.contents.len(),
            "bytes": plan.bytes,
            "displaced": plan.displaced,
            "uncommitted": uncommitted,
            "still_in_head": plan.in_head,
            "left_in_backing_source": left,
        });
        app.out.print(&report, |text| {
            text.line("Purged:");
            destroyed(&planned).iter().for_each(|line| text.line(format_args!("  {line}")));
            if !left.is_empty() {
                let place = if plan.is_project {
                    "Your own files in the project"
                } else {
                    "Edited files in the backing source"
                };
                text.line(format_args!("{place} were left alone: {}", some_of(&left)));
            }
            if !plan.in_head.is_empty() {
                text.line(format_args!(
                    "The head still lists {}, without content. Commit a removal or a new version.",
                    some_of(&plan.in_head)
                ));
            }
            if self.yes {
                text.line(REMAINS);
            }
        })
    }
}
