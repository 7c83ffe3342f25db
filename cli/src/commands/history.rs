//! `section log`, `show`, `diff`, `revert` and `tag`.

use std::path::{Path, PathBuf};

use clap::Args;
use section::api::{self, CommitView, GetCommit, SetTag};
use section::base::time;
use section::records::{Materialization, PathRecord};
use section::workcopy::verbs;
use section::{Code, Error, RepoPath, Result};
use serde_json::json;

use super::commit::{check_landed, describe_landed};
use super::sync::describe_synced;
use crate::app::{App, Target};
use crate::args::FsArg;
use crate::comparison::Comparison;
use crate::output::Text;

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

/// The principal, and whoever worked in its name.
pub fn byline(agent: &str, actor: &str) -> String {
    if agent == actor { agent.to_owned() } else { format!("{agent} (by {actor})") }
}

fn author(commit: &CommitView) -> String {
    byline(&commit.agent_name, commit.review.as_ref().map_or(&commit.actor_name, |review| &review.proposed_by))
}

pub fn or_withheld(summary: &Option<String>) -> &str {
    summary.as_deref().map_or("(touches paths outside your scope)", str::trim)
}

fn labels(commit: &CommitView) -> String {
    let state = Some(commit.materialization_state).filter(|state| *state != Materialization::Materialized);
    commit.tags.iter().cloned().chain(state.map(|state| state.to_string())).map(|label| format!("[{label}] ")).collect()
}

#[derive(Args)]
pub struct Log {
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
        let target = match if self.which.fs.is_none() { app.target_at(path)? } else { None } {
            Some(target) => target,
            None => match path.to_str().filter(|_| self.which.fs.is_none()).map(|word| app.target(word)) {
                // Outside any working copy, the word may be the FS itself.
                Some(Ok(target)) => return Ok((target, RepoPath::root())),
                _ => self.which.target(app)?,
            },
        };
        app.path_in(target.root.as_deref(), path).map(|path| (target, path))
    }

    pub fn run(self, app: &App) -> Result<()> {
        let (agent, limit) = (self.agent.clone(), self.limit.unwrap_or(u64::MAX));
        let commits = if let Some(copy) = app.run_copy() {
            let path =
                self.path.map(|typed| app.path_in(Some(&copy.local_root), &typed)).transpose()?.unwrap_or_default();
            app.open(copy)?.perform(verbs::Log { path, agent, limit })?
        } else {
            let (target, path) = self.locate(app)?;
            let from = target.copy.as_ref().and_then(|copy| copy.at);
            target.client.call(api::Log { fs: target.fs, from, path, agent, limit })?
        };
        app.out.print(&app.out.json.then(|| json!({ "commits": commits })), |text| describe_log(text, &commits))
    }
}

pub fn describe_log(text: &mut Text, commits: &[CommitView]) {
    for commit in commits {
        let (id, when) = (commit.commit_id.short(), time::display(commit.created_at_ms));
        let first_line = or_withheld(&commit.summary).lines().next().unwrap_or_default();
        text.line(format_args!("{id}  {when}  {}  {}{first_line}", author(commit), labels(commit)));
    }
    if commits.is_empty() {
        text.line("No commits.");
    }
}

#[derive(Args)]
pub struct Show {
    /// An id, a unique prefix, a tag or HEAD, with `~N` to go back
    commit: String,
    /// Count the changed lines instead of printing them
    #[arg(long)]
    stat: bool,
    #[command(flatten)]
    which: Which,
}

impl Show {
    pub fn run(self, app: &App) -> Result<()> {
        let target = self.which.target(app)?;
        let commit = find(&target, &self.commit)?;
        let comparison = Comparison::between(&target, commit.parent_commit_id, Some(commit.commit_id))?;
        let mut record = json!(commit);
        record["paths"] =
            json!(comparison.changes.iter().filter(|_| app.out.json).map(PathRecord::from).collect::<Vec<_>>());
        comparison.print(app, self.stat, json!({ "commit": record }), |text| {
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
            or_withheld(&commit.summary).lines().for_each(|line| text.line(format_args!("    {line}")));
            text.line("");
        })
    }
}

#[derive(Args)]
pub struct Diff {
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
    pub fn run(self, app: &App) -> Result<()> {
        if let Some(copy) = app.run_copy().filter(|_| self.from.is_none()) {
            return self.print(app, Comparison::uncommitted(app.open(copy)?)?, Some(&copy.local_root));
        }
        let target = self.which.target(app)?;
        let id = |name: &str| find(&target, name).map(|commit| commit.commit_id);
        let from = self.from.as_deref().map(id).transpose()?;
        let comparison = match (&target.copy, &self.to) {
            (Some(copy), None) => Comparison::with_attached(&target, from, app.open(copy)?, &copy.local_root)?,
            _ if from.is_some() => Comparison::between(&target, from, Some(id(self.to.as_deref().unwrap_or("HEAD"))?))?,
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
        comparison.within(&only).print(app, self.stat, sides, |_| {})
    }
}

#[derive(Args)]
pub struct Revert {
    commit: String,
    /// The new commit's message [default: names the reverted one]
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    message: Option<String>,
    #[command(flatten)]
    which: Which,
}

impl Revert {
    pub fn run(self, app: &App) -> Result<()> {
        let target = self.which.target(app)?;
        let landed = target.client.revert(&find(&target, &self.commit)?, self.message.as_deref())?;
        check_landed(&landed)?;
        let copy = target.copy.as_ref().filter(|copy| copy.at.is_none());
        let synced = copy.map(|copy| app.open(copy)?.perform(verbs::Sync)).transpose();
        let warnings: Vec<String> =
            synced.as_ref().err().iter().map(|error| format!("this working copy was not synced: {error}")).collect();
        let synced = synced.ok().flatten();
        app.out.print(&json!({ "commit": landed.commit, "displaced": landed.outside.displaced, "sync": synced, "warnings": warnings }), |text| {
            describe_landed(text, &landed);
            synced.iter().for_each(|synced| describe_synced(text, synced));
            warnings.iter().for_each(|warning| text.line(format_args!("Warning: {warning}")));
        })
    }
}

#[derive(Args)]
pub struct Tag {
    #[command(flatten)]
    fs: FsArg,
    name: String,
    /// [default: the head]
    commit: Option<String>,
}

impl Tag {
    pub fn run(self, app: &App) -> Result<()> {
        let target = app.target(&self.fs.fs)?;
        let commit = target.client.call(SetTag { fs: target.fs, name: self.name.clone(), commit: self.commit })?;
        app.out.print(&json!({ "tag": { "name": self.name, "commit_id": commit } }), |text| {
            text.line(format_args!("{} now names {}", self.name, commit.short()));
        })
    }
}
