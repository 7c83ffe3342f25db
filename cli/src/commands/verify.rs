//! `section fs verify`.

use std::path::PathBuf;

use clap::Args;
use indicatif::DecimalBytes;
use section::api;
use section::base::hash::Hash;
use section::base::text::{count, some_of};
use section::base::time;
use section::verify::{Report, verify_directory};
use section::{Code, Error, Result};
use section_runs::{project, scan_options};
use serde_json::json;

use crate::app::App;
use crate::output::Text;
use crate::render::commits::short;
use crate::render::notices::print_notice;

#[derive(Args)]
pub(crate) struct Verify {
    /// An id, a name or a path [default: the FS around the current directory]
    fs: Option<String>,
    /// Check this backing directory, or a copy of it, with no login and no authority
    #[arg(long, value_name = "DIR", conflicts_with = "fs")]
    source: Option<PathBuf>,
    /// Fail unless the owner's key has this fingerprint, as `agent identify` prints it
    #[arg(long, value_name = "FINGERPRINT")]
    owner: Option<String>,
}

fn describe(text: &mut Text, report: &Report) {
    let counts = [
        (report.commits, "commit"),
        (report.events, "event"),
        (report.policy_records, "grant record"),
        (report.objects, "object"),
    ];
    text.line(format_args!("FS       {} ({})", report.name, report.fs_id));
    text.line(format_args!("Owner    {}, with the key {}", report.owner_agent_id, report.owner_fingerprint));
    text.line(format_args!("Head     {}", short(report.head_commit_id)));
    text.line(format_args!(
        "Checked  {} ({})",
        counts.map(|(n, noun)| count(n as usize, noun)).join(", "),
        DecimalBytes(report.bytes)
    ));
    if !report.passed_over.is_empty() {
        text.line(format_args!("Ignored  {}", some_of(&report.passed_over)));
    }
    for purge in &report.purges {
        let (versions, when) = (count(purge.versions, "version"), time::display(purge.purged_at_ms));
        text.line(format_args!("Purged   {} ({versions}), by the owner, {when}", some_of(&purge.paths)));
    }
    text.some(&report.problems, 50, |text, it| text.line(format_args!("Problem  {} {}", it.subject, it.message)));
}

impl Verify {
    fn report(&self, app: &App) -> Result<Report> {
        if let Some(dir) = &self.source {
            return verify_directory(&app.resolve(dir)?);
        }
        let target = app.target_or_here(self.fs.as_deref())?;
        project::finish_interrupted_commit(&target.client, target.fs, &print_notice);
        let options =
            project::directory_of(&target.client, target.fs)?.map(|dir| scan_options(&dir, false)).transpose()?;
        target.client.call(api::Verify { fs: target.fs, options })
    }

    pub(crate) fn run(self, app: &App) -> Result<()> {
        let read = |typed: &str| {
            format!("sha256:{}", typed.trim().to_lowercase().trim_start_matches("sha256:")).parse::<Hash>()
        };
        let (pinned, report) = (self.owner.as_deref().map(read).transpose()?, self.report(app)?);
        let failure = if pinned.is_some_and(|pinned| pinned != report.owner_fingerprint) {
            Error::new(
                Code::VerificationFailed,
                format!("the owner's key is {}, and not the one given", report.owner_fingerprint),
            )
            .next("do not trust this copy, unless the fingerprint was mistyped")
        } else if report.problem_count > 0 {
            Error::new(
                Code::VerificationFailed,
                format!("{} has {}", report.name, count(report.problem_count, "problem")),
            )
        } else {
            return app.out.print(&json!({ "verified": true, "report": report }), |text| {
                describe(text, &report);
                text.line("All of it verifies.");
            });
        };
        if !app.out.json {
            app.out.print(&(), |text| describe(text, &report))?;
        }
        Err(failure.with("report", report))
    }
}
