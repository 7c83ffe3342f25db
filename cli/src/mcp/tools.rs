//! The tools. Their doc comments are what a model reads.

use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{CallToolResult, Implementation, ServerCapabilities, ServerConfig};
use rmcp::schemars::{self, JsonSchema};
use rmcp::{ServerHandler, tool, tool_handler, tool_router};
use section::api::Cursor;
use section::api::working_copy::Take;
use section::api::working_copy::{self};
use section::base::limits;
use section::base::text::{count, printable, some_of};
use section::diff::Comparison;
use section::store::Kind;
use section::{Error, Result};
use serde::Deserialize;

use super::server::{Answer, OUTPUT_BYTES, Request, Server};
use crate::output::Text;
use crate::render::commits::describe_log;
use crate::render::diff::readable_text;
use crate::render::proposals::describe_proposed;
use crate::render::working_copy::{describe_committed, describe_status, describe_synced};

const WRITE_BYTES: usize = 8 << 20;
const MOST_RECORDS: u64 = 500;

macro_rules! arguments {
    ($($name:ident { $($fields:tt)* })*) => {
        $(#[derive(Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        struct $name { $($fields)* })*
    };
}

arguments! {
    ListFiles {
        /// A directory; the root if left out
        path: Option<String>,
        /// Whether to go into subdirectories; true if left out
        recursive: Option<bool>,
        /// 1000 if left out
        limit: Option<usize>,
    }
    ReadFile {
        path: String,
        /// The first line to read, counting from 1
        offset: Option<usize>,
        /// How many lines
        limit: Option<usize>,
    }
    Search {
        /// A regular expression, as for ripgrep
        pattern: String,
        /// A file or directory; the root if left out
        path: Option<String>,
        /// Only files that match this, such as `*.rs`
        glob: Option<String>,
        ignore_case: Option<bool>,
        /// 200 lines if left out
        limit: Option<usize>,
    }
    WriteFile { path: String, content: String }
    EditFile {
        path: String,
        /// Must occur exactly once, unless `replace_all` is set
        old_text: String,
        new_text: String,
        replace_all: Option<bool>,
    }
    MoveFile { from: String, to: String }
    OnePath { path: String }
    Within {
        /// Only this file or directory
        path: Option<String>,
    }
    Log {
        /// Only commits that changed this file or directory
        path: Option<String>,
        /// 20 if left out
        limit: Option<u64>,
    }
    Resolve {
        path: String,
        /// `ours`, `theirs`, or `edited` for the file as it is now
        take: String,
    }
    Commit {
        /// What changed, and why
        message: String,
        /// Whether to merge with a head that has moved; true if left out
        sync: Option<bool>,
        /// Commit only these files or directories
        paths: Option<Vec<String>>,
    }
    Propose {
        /// What changed, and why
        message: String,
        /// Propose only these files or directories
        paths: Option<Vec<String>>,
        /// The id of your earlier proposal that this revises
        replaces: Option<String>,
    }
    Events {
        /// The `seq` of the last event that you saw; the latest events if left out
        after: Option<u64>,
        /// 50 if left out
        limit: Option<u64>,
    }
}

fn lines(describe: impl FnOnce(&mut Text)) -> Result<Answer> {
    let mut text = Text::default();
    describe(&mut text);
    Ok((text.into(), None))
}

fn remark_on_limit(records: usize) -> Option<String> {
    (records as u64 == MOST_RECORDS).then(|| format!("Cut off at {MOST_RECORDS} records."))
}

fn say(line: String) -> Result<Answer> {
    lines(|text| text.line(line))
}

fn more(applies: bool) -> Option<String> {
    applies.then(|| "There are more. Narrow the request, or raise `limit`.".to_owned())
}

/// Returns whole lines, as far as the bound on output allows.
fn excerpt(text: &str, first: usize, limit: usize) -> Answer {
    let (mut shown, mut last) = (String::new(), first - 1);
    for line in text.split_inclusive('\n').skip(first - 1).take(limit) {
        if !shown.is_empty() && shown.len() + line.len() > OUTPUT_BYTES {
            break;
        }
        shown.push_str(line);
        last += 1;
    }
    let all = text.split_inclusive('\n').count();
    let next_step = if last < all { format!(" Go on with `offset` {}.", last + 1) } else { String::new() };
    (shown, (last != all).then(|| format!("The file has {}.{next_step}", count(all, "line"))))
}

#[tool_router]
impl Server {
    /// List files, one a line with its size. Ignored files are left out.
    #[tool(annotations(
        title = "List files",
        read_only_hint = true,
        destructive_hint = false,
        idempotent_hint = true,
        open_world_hint = false
    ))]
    async fn list_files(&self, request: Request, Parameters(it): Parameters<ListFiles>) -> CallToolResult {
        self.call(request, move |served, mut copy| {
            let (path, recursive) = (served.path(&it.path.unwrap_or_default())?, it.recursive.unwrap_or(true));
            let page = copy.perform(working_copy::ListFiles { path, recursive, limit: it.limit.unwrap_or(1000) })?;
            let line = |working_copy::Listed { path, kind, size }: &working_copy::Listed| match kind {
                Kind::Dir => format!("{}/\n", printable(path.as_str())),
                Kind::File => format!("{}\t{size}\n", printable(path.as_str())),
                Kind::Symlink => format!("{}\tsymlink\n", printable(path.as_str())),
            };
            Ok((page.items.iter().map(line).collect(), more(page.more)))
        })
        .await
    }

    /// Read a text file, or some of its lines.
    #[tool(annotations(
        title = "Read a file",
        read_only_hint = true,
        destructive_hint = false,
        idempotent_hint = true,
        open_world_hint = false
    ))]
    async fn read_file(&self, request: Request, Parameters(it): Parameters<ReadFile>) -> CallToolResult {
        self.call(request, move |served, mut copy| {
            let text = String::from_utf8(copy.perform(working_copy::ReadFile(served.path(&it.path)?))?.0);
            let text = text
                .map_err(|_| Error::invalid(format!("`{}` is not UTF-8 text", it.path)).next("read it in a mount"))?;
            Ok(excerpt(&text, it.offset.unwrap_or(1).max(1), it.limit.unwrap_or(usize::MAX)))
        })
        .await
    }

    /// Find the lines that match a pattern, as `path:line:text`. Ignored and binary files are left out.
    #[tool(annotations(
        title = "Search files",
        read_only_hint = true,
        destructive_hint = false,
        idempotent_hint = true,
        open_world_hint = false
    ))]
    async fn search(&self, request: Request, Parameters(it): Parameters<Search>) -> CallToolResult {
        self.call(request, move |served, mut copy| {
            let (path, ignore_case) = (served.path(&it.path.unwrap_or_default())?, it.ignore_case.unwrap_or_default());
            let search = working_copy::Search {
                pattern: it.pattern,
                path,
                glob: it.glob,
                ignore_case,
                limit: it.limit.unwrap_or(200),
            };
            let working_copy::SearchResults { matches: page, too_large } = copy.perform(search)?;
            let found =
                page.items.iter().map(|it| format!("{}:{}:{}\n", printable(it.path.as_str()), it.line, it.text));
            let passed_over = (!too_large.is_empty()).then(|| format!("Too large to search: {}", some_of(&too_large)));
            Ok((
                if page.items.is_empty() { "No matches.\n".to_owned() } else { found.collect() },
                more(page.more).or(passed_over),
            ))
        })
        .await
    }

    /// Create or replace a file, and any directories that lead to it. Nobody else sees it before a commit.
    #[tool(annotations(
        title = "Write a file",
        read_only_hint = false,
        destructive_hint = true,
        idempotent_hint = true,
        open_world_hint = false
    ))]
    async fn write_file(&self, request: Request, Parameters(it): Parameters<WriteFile>) -> CallToolResult {
        self.call(request, move |served, mut copy| {
            limits::check("bytes in a file to write", it.content.len(), WRITE_BYTES)?;
            copy.perform(working_copy::WriteFile { path: served.path(&it.path)?, content: it.content })?;
            say(format!("Wrote {}.", it.path))
        })
        .await
    }

    /// Replace some exact text in a file.
    #[tool(annotations(
        title = "Edit a file",
        read_only_hint = false,
        destructive_hint = true,
        idempotent_hint = false,
        open_world_hint = false
    ))]
    async fn edit_file(&self, request: Request, Parameters(it): Parameters<EditFile>) -> CallToolResult {
        self.call(request, move |served, mut copy| {
            limits::check("bytes in an edit", it.old_text.len() + it.new_text.len(), WRITE_BYTES)?;
            let (path, everywhere) = (served.path(&it.path)?, it.replace_all.unwrap_or_default());
            let places =
                copy.perform(working_copy::EditFile { path, old: it.old_text, new: it.new_text, everywhere })?;
            say(format!("Changed {} in {}.", count(places, "place"), it.path))
        })
        .await
    }

    /// Move a file or a directory to a path where there is nothing yet.
    #[tool(annotations(
        title = "Move a file",
        read_only_hint = false,
        destructive_hint = true,
        idempotent_hint = true,
        open_world_hint = false
    ))]
    async fn move_file(&self, request: Request, Parameters(it): Parameters<MoveFile>) -> CallToolResult {
        self.call(request, move |served, mut copy| {
            copy.perform(working_copy::MoveFile { from: served.path(&it.from)?, to: served.path(&it.to)? })?;
            say(format!("Moved {} to {}.", it.from, it.to))
        })
        .await
    }

    /// Delete a file, a symlink or an empty directory.
    #[tool(annotations(
        title = "Delete a file",
        read_only_hint = false,
        destructive_hint = true,
        idempotent_hint = true,
        open_world_hint = false
    ))]
    async fn delete_file(&self, request: Request, Parameters(it): Parameters<OnePath>) -> CallToolResult {
        self.call(request, move |served, mut copy| {
            copy.perform(working_copy::DeleteFile(served.path(&it.path)?))?;
            say(format!("Deleted {}.", it.path))
        })
        .await
    }

    /// List the uncommitted changes and conflicts, and any change that a commit would refuse.
    #[tool(annotations(
        title = "Show the status",
        read_only_hint = true,
        destructive_hint = false,
        idempotent_hint = true,
        open_world_hint = false
    ))]
    async fn status(&self, request: Request) -> CallToolResult {
        self.call(request, |served, mut copy| {
            let report = copy.perform(working_copy::Status)?;
            lines(|text| describe_status(text, &served.copy.fs_name, &report))
        })
        .await
    }

    /// Show the uncommitted changes as a unified diff.
    #[tool(annotations(
        title = "Show uncommitted changes",
        read_only_hint = true,
        destructive_hint = false,
        idempotent_hint = true,
        open_world_hint = false
    ))]
    async fn diff(&self, request: Request, Parameters(it): Parameters<Within>) -> CallToolResult {
        self.call(request, move |served, copy| {
            let within = served.path(&it.path.unwrap_or_default())?;
            Ok((readable_text(&Comparison::uncommitted(copy)?.within(&[within]), OUTPUT_BYTES)?, None))
        })
        .await
    }

    /// List commits, newest first.
    #[tool(annotations(
        title = "List commits",
        read_only_hint = true,
        destructive_hint = false,
        idempotent_hint = true,
        open_world_hint = false
    ))]
    async fn log(&self, request: Request, Parameters(it): Parameters<Log>) -> CallToolResult {
        self.call(request, move |served, mut copy| {
            let (path, limit) = (served.path(&it.path.unwrap_or_default())?, it.limit.unwrap_or(20).min(MOST_RECORDS));
            let commits = copy.perform(working_copy::Log { path, agent: None, limit })?;
            let (text, _) = lines(|text| describe_log(text, &commits))?;
            Ok((text, remark_on_limit(commits.len())))
        })
        .await
    }

    /// Bring in what others have committed, merging it with your uncommitted work.
    #[tool(annotations(
        title = "Sync with the head",
        read_only_hint = false,
        destructive_hint = true,
        idempotent_hint = false,
        open_world_hint = false
    ))]
    async fn sync(&self, request: Request) -> CallToolResult {
        self.call(request, |_, mut copy| {
            let synced = copy.perform(working_copy::Sync)?;
            lines(|text| describe_synced(text, &synced))
        })
        .await
    }

    /// Settle a conflict, as `section fs resolve` does.
    #[tool(annotations(
        title = "Resolve a conflict",
        read_only_hint = false,
        destructive_hint = true,
        idempotent_hint = false,
        open_world_hint = false
    ))]
    async fn resolve(&self, request: Request, Parameters(it): Parameters<Resolve>) -> CallToolResult {
        self.call(request, move |served, mut copy| {
            let unknown =
                |_| Error::invalid(format!("`{}` is not a side", it.take)).next("take `ours`, `theirs` or `edited`");
            let take: Take = it.take.trim().parse().map_err(unknown)?;
            let left = copy.perform(working_copy::Resolve { path: served.path(&it.path)?, take })?.conflicts;
            say(format!("Resolved {}; {} left.", it.path, count(left.len(), "conflict")))
        })
        .await
    }

    /// Share your uncommitted changes, if your grants allow them.
    #[tool(annotations(
        title = "Commit changes",
        read_only_hint = false,
        destructive_hint = true,
        idempotent_hint = false,
        open_world_hint = false
    ))]
    async fn commit(&self, request: Request, Parameters(it): Parameters<Commit>) -> CallToolResult {
        self.call(request, move |served, mut copy| {
            let only = it.paths.iter().flatten().map(|typed| served.path(typed)).collect::<Result<_>>()?;
            let done =
                copy.perform(working_copy::Commit { summary: it.message, sync: it.sync.unwrap_or(true), only })?;
            done.landed.check_materialized()?;
            lines(|text| describe_committed(text, &done))
        })
        .await
    }

    /// Offer your uncommitted changes for review. They stay uncommitted until a `sync` after their merge.
    #[tool(annotations(
        title = "Propose changes",
        read_only_hint = false,
        destructive_hint = true,
        idempotent_hint = false,
        open_world_hint = false
    ))]
    async fn propose(&self, request: Request, Parameters(it): Parameters<Propose>) -> CallToolResult {
        self.call(request, move |served, mut copy| {
            let only = it.paths.iter().flatten().map(|typed| served.path(typed)).collect::<Result<_>>()?;
            let done = copy.perform(working_copy::Propose { summary: it.message, only, replaces: it.replaces })?;
            lines(|text| describe_proposed(text, &done))
        })
        .await
    }

    /// List what happened in the FS, one JSON record a line.
    #[tool(annotations(
        title = "List events",
        read_only_hint = true,
        destructive_hint = false,
        idempotent_hint = true,
        open_world_hint = false
    ))]
    async fn events(&self, request: Request, Parameters(it): Parameters<Events>) -> CallToolResult {
        self.call(request, move |_, mut copy| {
            let limit = it.limit.unwrap_or(50).min(MOST_RECORDS);
            let events = copy.perform(working_copy::Events { after: it.after.map(Cursor::Seq), limit })?;
            Ok((
                events.iter().map(|event| format!("{}\n", serde_json::json!(event))).collect(),
                remark_on_limit(events.len()),
            ))
        })
        .await
    }
}

#[tool_handler]
impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("section", env!("CARGO_PKG_VERSION")))
            .with_instructions("These tools work on your own copy of a shared filesystem. Paths start at its root. Your changes stay private until `commit`.")
    }
}
