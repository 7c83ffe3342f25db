//! `section log`, `show`, `diff`, `revert` and `tag`.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use clap::Args;
use section::authority::content;
use section::authority::history::{self, CommitView, GetCommit, SetTag};
use section::base::disk::if_exists;
use section::base::error::Context;
use section::base::ids::CommitId;
use section::base::text::count;
use section::base::time;
use section::records::{Materialization, PathRecord};
use section::staging::Origin;
use section::store::Change;
use section::store::change::compose;
use section::workcopy::verbs::{self, ListChanges};
use section::{Code, Error, RepoPath, Result};
use serde_json::{Value, json};

use super::commit::{check_landed, describe_landed};
use super::sync::describe_synced;
use crate::app::{App, Target};
use crate::args::FsArg;
use crate::output::{self, Text};
use crate::patch::{self, FilePatch, Look, Side};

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

fn author(commit: &CommitView) -> String {
    if commit.actor_agent_id == commit.agent_id {
        commit.agent_name.clone()
    } else {
        format!("{} (by {})", commit.agent_name, commit.actor_name)
    }
}

fn summary(commit: &CommitView) -> &str {
    commit.summary.as_deref().map_or("(touches paths outside your scope)", str::trim)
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
        let (target, path) = self.locate(app)?;
        let from = target.copy.as_ref().and_then(|copy| copy.at);
        let commits = target.client.call(history::Log {
            fs: target.fs,
            from,
            path,
            agent: self.agent,
            limit: self.limit.unwrap_or(u64::MAX),
        })?;
        app.out.print(&app.out.json.then(|| json!({ "commits": commits })), |text| {
            for commit in &commits {
                let (id, when, first_line) =
                    (commit.commit_id.short(), time::display(commit.created_at_ms), summary(commit).lines().next());
                text.line(format_args!(
                    "{id}  {when}  {}  {}{}",
                    author(commit),
                    labels(commit),
                    first_line.unwrap_or_default()
                ));
            }
            if commits.is_empty() {
                text.line("No commits.");
            }
        })
    }
}

/// The mount is live, so a file may have gone since it was listed. It then reads as empty.
fn read_working_file(file: &Path) -> Result<Vec<u8>> {
    if_exists(std::fs::read(file)).map(Option::unwrap_or_default).at(file)
}

/// Changes, and where the bytes of each side are.
struct Comparison<'a> {
    target: &'a Target,
    changes: Vec<Change>,
    from: Option<CommitId>,
    to: Option<CommitId>,
    /// If set, the new side is the working copy here.
    working_root: Option<&'a Path>,
}

impl<'a> Comparison<'a> {
    fn between(target: &'a Target, from: Option<CommitId>, to: Option<CommitId>) -> Result<Self> {
        let changes = target.client.call(content::Diff { fs: target.fs, from, to, within: RepoPath::root() })?;
        Ok(Self { target, changes, from, to, working_root: None })
    }

    fn read(&self, side: Side, path: &RepoPath, size: u64) -> Result<Vec<u8>> {
        match (side, self.working_root, if side == Side::Old { self.from } else { self.to }) {
            (Side::New, Some(root), _) => read_working_file(&root.join(path.as_str())),
            (_, _, Some(commit)) => {
                self.target.client.read(self.target.fs, &Origin { commit, path: path.clone() }, size)
            }
            (_, _, None) => Ok(Vec::new()),
        }
    }

    fn each_patch(&self, mut each: impl FnMut(FilePatch) -> Result<()>) -> Result<()> {
        let read = |side, path: &RepoPath, size| self.read(side, path, size);
        self.changes.iter().try_for_each(|change| patch::split(change, read)?.into_iter().try_for_each(&mut each))
    }

    fn print(&self, app: &App, stat: bool, mut report: Value, heading: impl FnOnce(&mut Text)) -> Result<()> {
        if !stat && !app.out.json {
            app.out.print(&(), heading)?;
            let look = Look { terminal: std::io::stdout().is_terminal(), colour: output::colour() };
            return self.each_patch(|patch| output::write_out(|out| patch.write(out, look)));
        }
        let (mut files, mut text) = (Vec::new(), Vec::new());
        self.each_patch(|patch| {
            files.push(patch.stat());
            if stat {
                Ok(())
            } else {
                patch.write(&mut text, Look { terminal: false, colour: false }).doing("writing a patch")
            }
        })?;
        report["files"] = json!(files);
        report["patch"] = json!((!stat).then(|| String::from_utf8_lossy(&text)));
        app.out.print(&report, |text| {
            heading(text);
            let width = files.iter().map(|file| file.path.as_str().chars().count()).max().unwrap_or(0);
            for file in &files {
                let size = if file.binary { "binary".to_owned() } else { format!("+{} -{}", file.added, file.removed) };
                text.line(format_args!(" {:width$} | {size}", file.path.as_str()));
            }
            let (added, removed) =
                files.iter().fold((0, 0), |(added, removed), file| (added + file.added, removed + file.removed));
            text.line(format_args!(
                " {} changed, {}(+), {}(-)",
                count(files.len(), "file"),
                count(added, "insertion"),
                count(removed, "deletion")
            ));
        })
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
            text.line("");
            summary(&commit).lines().for_each(|line| text.line(format_args!("    {line}")));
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
        let target = self.which.target(app)?;
        let id = |name: &str| find(&target, name).map(|commit| commit.commit_id);
        let from = self.from.as_deref().map(id).transpose()?;
        let mut comparison = match (&target.copy, &self.to) {
            (Some(copy), None) => {
                let (base, local) = app.open(copy)?.perform(ListChanges)?;
                let committed = Comparison::between(&target, from.or(base), base)?;
                Comparison {
                    changes: compose(committed.changes, local),
                    to: None,
                    working_root: Some(&copy.local_root),
                    ..committed
                }
            }
            _ if from.is_some() => Comparison::between(&target, from, Some(id(self.to.as_deref().unwrap_or("HEAD"))?))?,
            _ => {
                return Err(Error::new(Code::NotAttached, "there is no working copy of yours here to compare")
                    .next("name two commits, or see outside edits with `section fs drift`"));
            }
        };
        let only =
            self.paths.iter().map(|typed| app.path_in(target.root.as_deref(), typed)).collect::<Result<Vec<_>>>()?;
        comparison.changes.retain(|change| only.is_empty() || only.iter().any(|path| change.path.is_within(path)));
        comparison.print(app, self.stat, json!({ "from": comparison.from, "to": comparison.to }), |_| {})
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
        app.out.print(&json!({ "commit": landed.commit, "sync": synced, "warnings": warnings }), |text| {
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
