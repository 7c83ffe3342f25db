//! `section fs drift`.

use clap::Args;
use section::api::{self, DiscardDrift, DiscardedDrift, DriftReport, ListDrift};
use section::base::text::count;
use section::source::{Exclusion, OutsideEdits, ScanOptions};
use section::{Code, Error, Result};
use section_runs::{project, scan_options};
use serde_json::json;

use crate::app::App;
use crate::output::{Meter, Text};
use crate::render::commits::{describe_landed, describe_left_out, describe_outside_edits};
use crate::render::notices::{print_notice, warn_of_unreadable};

#[derive(Args)]
pub(crate) struct Drift {
    /// An id, a name or a path [default: the FS around the current directory]
    fs: Option<String>,
    /// Commit the outside edits as your own
    #[arg(long, requires = "message", conflicts_with = "discard")]
    adopt: bool,
    /// The message for `--adopt`
    #[arg(short, long, value_name = "TEXT", requires = "adopt", allow_hyphen_values = true)]
    message: Option<String>,
    /// Put the head's files back, and keep the displaced ones aside
    #[arg(long)]
    discard: bool,
    /// Count what the ignore rules would leave out
    #[arg(long, conflicts_with = "discard")]
    no_ignore: bool,
}

fn describe(text: &mut Text, lead: &str, paths: &[api::Drift]) {
    match paths.len() {
        0 => text.line("The backing source matches the head."),
        all => text.line(format_args!("{lead}{}:", count(all, "outside edit"))),
    }
    for it in paths {
        text.change(it.op, it.kind, &it.path);
    }
}

impl Drift {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        let target = app.target_or_here(self.fs.as_deref())?;
        let (client, fs) = (&target.client, target.fs);
        let finished = project::finish_interrupted_commit(client, fs, &print_notice);
        let options = match project::directory_of(client, fs)? {
            Some(project) => scan_options(&project, self.no_ignore)?,
            None => ScanOptions { no_ignore: self.no_ignore, ..ScanOptions::default() },
        };
        if let Some(message) = &self.message {
            let meter = Meter::new();
            let adopted = client.adopt(fs, message, &options, &|done, all| meter.update(done, all))?;
            drop(meter);
            warn_of_unreadable(&adopted.left_out);
            let nothing =
                || Error::new(Code::EmptyCommit, "the backing source matches the head").next("nothing needs doing");
            let landed = adopted.landed.ok_or_else(nothing)?;
            landed.check_materialized()?;
            app.out.print(&json!({ "commit": landed.commit, "displaced": finished.displaced }), |text| {
                describe_landed(text, &landed)
            })
        } else if self.discard {
            let DiscardedDrift { paths, displaced } = client.call(DiscardDrift { fs, options })?;
            let all = [finished.displaced, displaced.clone()].concat();
            app.out.print(&json!({ "discarded": paths, "displaced": all }), |text| {
                describe(text, "Discarded ", &paths);
                describe_outside_edits(text, &OutsideEdits { displaced, drifted: Vec::new() });
            })
        } else {
            let DriftReport { paths, mut left_out } = client.call(ListDrift { fs, options })?;
            left_out.retain(|it| !matches!(it.reason, Exclusion::Ignored | Exclusion::Local));
            let report = json!({ "drifted": !paths.is_empty(), "paths": paths, "left_out": left_out, "displaced": finished.displaced });
            app.out.print(&report, |text| {
                describe(text, "", &paths);
                describe_left_out(text, &left_out);
            })
        }
    }
}
