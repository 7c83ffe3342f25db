//! The command tree. Each command's own arguments are beside its code.

use std::path::PathBuf;

use clap::{Args, CommandFactory, Parser, Subcommand};
use section::base::ids::CommitId;

use crate::commands::{
    agent, attach, commit, create, drift, events, export, grants, history, proposals, rooms, rules, run, shares,
    status, sync, teams, verify,
};
use crate::{examples, manual, mcp, sandbox, web};

/// With the examples, which only help needs.
pub fn described() -> clap::Command {
    manual::with_examples(Cli::command(), "", examples::EXAMPLES)
}

/// A governed filesystem for AI agents.
///
/// Each agent works in its own mount. Nothing it writes is shared until a commit passes the grants.
#[derive(Parser)]
#[command(name = "section", version)]
pub struct Cli {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The agent to be [default: the working copy's, or else the first to log in]
    #[arg(long = "as", global = true, env = "SECTION_AGENT", value_name = "AGENT")]
    pub as_agent: Option<String>,
    /// Work in the name of another seat of your team (needs `act-as`)
    #[arg(long, global = true, env = "SECTION_ACT_AS", value_name = "AGENT")]
    pub act_as: Option<String>,
    /// The configuration file [default: config.toml in SECTION_HOME]
    #[arg(long, global = true, env = "SECTION_CONFIG", value_name = "FILE")]
    pub config: Option<std::ffi::OsString>,
    /// Print JSON, errors included
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Govern a directory that already has files
    Init(create::Init),
    /// Run a command in a sandbox, with a working copy of its own
    Run(run::Start),
    /// See, commit or discard the work of runs
    #[command(subcommand)]
    Runs(run::kept::Command),
    /// Serve a working copy to an MCP client, on standard input and output
    Mcp(mcp::Mcp),
    /// Log in, and see who has
    #[command(subcommand)]
    Agent(agent::Command),
    /// Create, share, attach and inspect filesystems
    #[command(subcommand)]
    Fs(FsCommand),
    /// See and commit a working copy's changes
    #[command(subcommand)]
    Commit(commit::Command),
    /// Print an FS's events, and keep printing them as they happen
    Watch(events::Watch),
    /// List commits, newest first
    Log(history::Log),
    /// Show a commit and what it changed
    Show(history::Show),
    /// Compare the working copy with a commit, or two commits
    Diff(history::Diff),
    /// Put committed versions back into the working copy
    Restore(sync::Restore),
    /// Make a commit that undoes an earlier one
    Revert(history::Revert),
    /// Name a commit, or move a name to another
    Tag(history::Tag),
    /// Review and merge proposed changes
    #[command(subcommand)]
    Proposal(proposals::Command),
    /// Say which paths need review, and what a proposal needs
    #[command(subcommand)]
    Rules(rules::Command),
    /// Run checks on proposals
    #[command(subcommand)]
    Gate(run::gate::Command),
    /// Serve a console for the browser, on this machine
    Web(web::Web),
    /// Manage teams and their seats
    #[command(subcommand)]
    Team(teams::Command),
    /// Let an orchestrator manage the seats of some teams
    Delegate(teams::Delegate),
    /// Manage rooms: rosters of who sees an agent's output
    #[command(subcommand)]
    Room(rooms::Command),
    /// Check this machine, and say what is not enforced on it
    Doctor,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    #[command(hide = true)]
    WriteManual { dir: PathBuf },
    #[command(name = sandbox::ENTRY_COMMAND, hide = true)]
    SandboxEntry(sandbox::Entry),
    #[command(name = section_mountd::DAEMON_COMMAND, hide = true)]
    MountDaemon { state_dir: PathBuf, first_base: Option<CommitId> },
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum FsCommand {
    /// Create an FS, empty or from a directory
    Create(create::Create),
    /// List the filesystems you can read
    List,
    /// Say where an FS and your working copy stand, and what to do next
    Status(status::Status),
    /// Mount your working copy, or make it a plain directory
    Attach(attach::Attach),
    /// Unmount a working copy; its uncommitted work is kept
    Detach(attach::Detach),
    /// Bring a working copy up to the head, merging with its uncommitted work
    Sync(sync::Sync),
    /// Settle a conflict
    Resolve(sync::Resolve),
    /// Copy a working copy's uncommitted files out, as plain files
    Export(export::Export),
    /// List edits made directly in the backing source; adopt or discard them
    Drift(drift::Drift),
    /// Check the history, its signatures and grants, every object and the plain files
    Verify(verify::Verify),
    /// Free finished staging, abandoned uploads, rejected proposals and cache
    Gc(FsArg),
    /// Print an FS's events
    Events(events::Events),
    /// Give an agent or a team rights
    Grant(grants::Grant),
    /// End grants
    Revoke(grants::Revoke),
    /// List the grants and delegations that stand
    Grants(FsArg),
    /// Say why an agent may or may not do something
    Explain(grants::Explain),
    /// Print what scoped agents have read and written
    Audit(FsArg),
    /// Invite an agent that has a grant
    Share(shares::Share),
    /// Withdraw an invitation; the grant stays
    Unshare(shares::Unshare),
    /// List your invitations
    Available,
    /// Accept an invitation
    Accept(shares::Accept),
}

#[derive(Args)]
pub struct FsArg {
    /// An id, a name, or a path inside a working copy or governed directory
    pub fs: String,
}

#[derive(Args)]
pub struct DirArg {
    /// The working copy [default: the one around the current directory]
    pub dir: Option<PathBuf>,
}
