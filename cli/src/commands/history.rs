//! `section log`, `show`, `diff`, `revert` and `tag`.

use std::path::{Path, PathBuf};

use clap::Args;
use section::api::working_copy::{self};
use section::api::{self, CommitView, GetCommit, SetTag};
use section::base::time;
use section::diff::Comparison;
use section::{Code, Error, RepoPath, Result};
use serde_json::json;

use crate::app::{App, Target};
use crate::args::FsArg;
use crate::commands::snapshots::find_tree;
use crate::render::commits::{author, describe_landed, describe_log, labels, or_withheld};
use crate::render::diff::{paths_for_report, print_comparison};
use crate::render::working_copy::describe_synced;

#[derive(Args)]
struct Which {
    /// The FS [default: the one around the current directory, or the only one]
    #[arg(long)]
    fs: Option<String>,
}

impl Which {
    fn target(&self, app: &App) -> Result<Target> {
        app.target_or_here(self.fs.as_deref())
    }
}

fn find(target: &Target, name: &str) -> Result<CommitView> {
    target.client.call(GetCommit { fs: target.fs, name: name.to_owned() })
}

#[derive(Args)]
pub(crate) struct Log {
    /// Only commits that changed this file or directory
    path: Option<PathBuf>,
    /// Only commits by this agent
    #[arg(long)]
    agent: Option<String>,
    /// Stop after this many
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<u64>,
    #[command(flatten)]
    which: Which,
}

impl Log {
    fn locate(&self, app: &App) -> Result<(Target, RepoPath)> {
        let Some(path) = &self.path else { return Ok((self.which.target(app)?, RepoPath::root())) };
        let mut target = None;
        if self.which.fs.is_none() {
            target = app.target_at(path)?;
            // Outside any working copy, the word may be the FS itself.
            if target.is_none()
                && let Some(word) = path.to_str()
                && let Ok(named) = app.target(word)
            {
                return Ok((named, RepoPath::root()));
            }
        }
        let target = match target {
            Some(target) => target,
            None => self.which.target(app)?,
        };
        let path = app.path_in(target.root.as_deref(), path)?;
        Ok((target, path))
    }

    pub(crate) fn run(self, app: &App) -> Result<()> {
        let (agent, limit) = (self.agent.clone(), self.limit.unwrap_or(u64::MAX));
        let commits = if let Some(copy) = app.run_copy() {
            let path =
                self.path.map(|typed| app.path_in(Some(&copy.local_root), &typed)).transpose()?.unwrap_or_default();
            app.open(copy)?.perform(working_copy::Log { path, agent, limit })?
        } else {
            let (target, path) = self.locate(app)?;
            let from = target.copy.as_ref().and_then(|copy| copy.at);
            target.client.call(api::Log { fs: target.fs, from, path, agent, limit })?
        };
        app.out.print(&app.out.json.then(|| json!({ "commits": commits })), |text| describe_log(text, &commits))
    }
}

#[derive(Args)]
pub(crate) struct Show {
    /// An id, a unique prefix, a tag or HEAD, with `~N` to go back
    commit: String,
    /// Count the changed lines instead of printing them
    #[arg(long)]
    stat: bool,
    #[command(flatten)]
    which: Which,
}

impl Show {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        let target = self.which.target(app)?;
        let commit = find(&target, &self.commit)?;
        let comparison =
            Comparison::between(&target.client, target.fs, commit.parent_commit_id, Some(commit.commit_id))?;
        let mut record = json!(commit);
        record["paths"] = paths_for_report(app.out, &comparison);
        print_comparison(app.out, &comparison, self.stat, json!({ "commit": record }), |text| {
            text.line(format_args!("commit {} {}", commit.commit_id, labels(&commit)));
            text.line(format_args!("Agent: {}", author(&commit)));
            text.line(format_args!("Date:  {}", time::display(commit.created_at_ms)));
            if let Some(review) = &commit.review {
                text.line(format_args!("From:  {}, merged by {}", review.proposal_id.short(), commit.actor_name));
                for (label, names) in [("Approved by", &review.approvers), ("Checks passed:", &review.checks)] {
                    if !names.is_empty() {
                        text.line(format_args!("{label} {}", names.join(", ")));
                    }
                }
            }
            text.line("");
            for line in or_withheld(&commit.summary).lines() {
                text.line(format_args!("    {line}"));
            }
            text.line("");
        })
    }
}

#[derive(Args)]
pub(crate) struct Diff {
    /// The older side [default: the working copy's base]
    from: Option<String>,
    /// The newer side [default: the working copy, or the head outside of one]
    to: Option<String>,
    /// Only these files or directories
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Count the changed lines instead of printing them
    #[arg(long)]
    stat: bool,
    #[command(flatten)]
    which: Which,
}

impl Diff {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        if self.from.is_none()
            && let Some(copy) = app.run_copy()
        {
            return self.print(app, Comparison::uncommitted(app.open(copy)?)?, Some(&copy.local_root));
        }
        let target = self.which.target(app)?;
        let id = |name: &str| find_tree(&target.client, target.fs, name).map(|(id, _)| id);
        let from = self.from.as_deref().map(id).transpose()?;
        let comparison = match (&target.copy, &self.to) {
            (Some(copy), None) => {
                Comparison::with_attached(&target.client, target.fs, from, app.open(copy)?, &copy.local_root)?
            }
            _ if from.is_some() => {
                Comparison::between(&target.client, target.fs, from, Some(id(self.to.as_deref().unwrap_or("HEAD"))?))?
            }
            _ => {
                return Err(Error::new(Code::NotAttached, "there is no working copy of yours here to compare")
                    .next("name two commits, or see outside edits with `section fs drift`"));
            }
        };
        self.print(app, comparison, target.root.as_deref())
    }

    fn print(&self, app: &App, comparison: Comparison<'_>, root: Option<&Path>) -> Result<()> {
        let only = self.paths.iter().map(|typed| app.path_in(root, typed)).collect::<Result<Vec<_>>>()?;
        let sides = json!({ "from": comparison.from, "to": comparison.to });
        print_comparison(app.out, &comparison.within(&only), self.stat, sides, |_| {})
    }
}

#[derive(Args)]
pub(crate) struct Revert {
    commit: String,
    /// The new commit's message [default: names the reverted one]
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    message: Option<String>,
    #[command(flatten)]
    which: Which,
}

impl Revert {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        let target = self.which.target(app)?;
        let landed = target.client.revert(&find(&target, &self.commit)?, self.message.as_deref())?;
        landed.check_materialized()?;
        let (mut synced, mut warnings) = (None, Vec::new());
        if let Some(copy) = target.copy.as_ref().filter(|copy| copy.at.is_none()) {
            match app.open(copy).and_then(|mut copy| copy.perform(working_copy::Sync)) {
                Ok(done) => synced = Some(done),
                Err(error) => warnings.push(format!("this working copy was not synced: {error}")),
            }
        }
        let displaced = &landed.outside.displaced;
        let report = json!({ "commit": landed.commit, "displaced": displaced, "sync": synced, "warnings": warnings });
        app.out.print(&report, |text| {
            describe_landed(text, &landed);
            if let Some(synced) = &synced {
                describe_synced(text, synced);
            }
            for warning in &warnings {
                text.line(format_args!("Warning: {warning}"));
            }
        })
    }
}

#[derive(Args)]
pub(crate) struct Tag {
    #[command(flatten)]
    fs: FsArg,
    name: String,
    /// [default: the head]
    commit: Option<String>,
}

impl Tag {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        let target = app.target(&self.fs.fs)?;
        let commit = target.client.call(SetTag { fs: target.fs, name: self.name.clone(), commit: self.commit })?;
        app.out.print(&json!({ "tag": { "name": self.name, "commit_id": commit } }), |text| {
            text.line(format_args!("{} now names {}", self.name, commit.short()));
        })
    }
}
