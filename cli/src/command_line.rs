//! The command tree, and what each command calls. Each command's own arguments are beside its code.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{CommandFactory, Parser, Subcommand};
use section::base::ids::CommitId;
use section::{Error, Result};

use crate::app::App;
use crate::args::{FsArg, Global};
use crate::commands::{
    agent, attach, commit, create, doctor, drift, events, export, gate, gc, grants, history, lifecycle, proposals,
    purge, rooms, rules, run, runs, shares, snapshots, status, sync, teams, verify,
};
use crate::{examples, manual, mcp, web};

/// Returns the tree with its examples, which only help needs.
pub(crate) fn described() -> clap::Command {
    manual::with_examples(Cli::command(), "", examples::EXAMPLES)
}

/// A governed filesystem for AI agents.
///
/// Each agent works in its own mount. Nothing it writes is shared until a commit passes the grants.
#[derive(Parser)]
#[command(name = "section", version)]
pub(crate) struct Cli {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub(crate) enum Command {
    /// Govern a directory that already has files
    Init(create::Init),
    /// Run a command in a sandbox, with a working copy of its own
    Run(run::Start),
    /// See, commit or discard the work of runs
    #[command(subcommand)]
    Runs(runs::Command),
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
    /// Keep states of a working copy beside the history
    #[command(subcommand)]
    Snapshot(snapshots::Command),
    /// Review and merge proposed changes
    #[command(subcommand)]
    Proposal(proposals::Command),
    /// Say which paths need review, and what a proposal needs
    #[command(subcommand)]
    Rules(rules::Command),
    /// Run checks on proposals
    #[command(subcommand)]
    Gate(gate::Command),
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
    #[command(name = section_runs::ENTRY_COMMAND, hide = true)]
    SandboxEntry {
        #[arg(long)]
        terminal: bool,
        program: OsString,
        arguments: Vec<OsString>,
    },
    #[command(name = section_mountd::DAEMON_COMMAND, hide = true)]
    MountDaemon { state_dir: PathBuf, first_base: Option<CommitId> },
}

#[derive(Subcommand)]
#[command(defer = true)]
pub(crate) enum FsCommand {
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
    /// Free what nothing needs any more, and repack the rest
    Gc(FsArg),
    /// Destroy every version of some files, for good
    Purge(purge::Purge),
    /// Rename the directory that `init` governs, or say where you have moved it
    Move(lifecycle::Move),
    /// Delete an FS's history, grants, working copies and runs; its plain files stay
    Remove(lifecycle::Remove),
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

/// Returns the exit status.
pub(crate) fn run(app: &App, command: Command) -> Result<u8> {
    let done = match command {
        Command::Run(args) => return args.run(app),
        Command::Doctor => return doctor::run(app),
        Command::Runs(command) => command.run(app),
        Command::Mcp(args) => args.run(app),
        Command::Init(args) => args.run(app),
        Command::Agent(command) => command.run(app),
        Command::Fs(command) => run_fs(app, command),
        Command::Commit(command) => command.run(app),
        Command::Watch(args) => args.run(app),
        Command::Log(args) => args.run(app),
        Command::Show(args) => args.run(app),
        Command::Diff(args) => args.run(app),
        Command::Restore(args) => args.run(app),
        Command::Revert(args) => args.run(app),
        Command::Tag(args) => args.run(app),
        Command::Snapshot(command) => command.run(app),
        Command::Proposal(command) => command.run(app),
        Command::Rules(command) => command.run(app),
        Command::Gate(command) => command.run(app),
        Command::Web(args) => args.run(app),
        Command::Team(command) => command.run(app),
        Command::Delegate(args) => args.run(app),
        Command::Room(command) => command.run(app),
        Command::MountDaemon { .. }
        | Command::SandboxEntry { .. }
        | Command::Completions { .. }
        | Command::WriteManual { .. } => Err(Error::invalid("that command needs no home")),
    };
    done?;
    Ok(0)
}

fn run_fs(app: &App, command: FsCommand) -> Result<()> {
    match command {
        FsCommand::Create(args) => args.run(app),
        FsCommand::List => status::list(app),
        FsCommand::Status(args) => args.run(app),
        FsCommand::Attach(args) => args.run(app),
        FsCommand::Detach(args) => args.run(app),
        FsCommand::Sync(args) => args.run(app),
        FsCommand::Resolve(args) => args.run(app),
        FsCommand::Export(args) => args.run(app),
        FsCommand::Drift(args) => args.run(app),
        FsCommand::Verify(args) => args.run(app),
        FsCommand::Gc(args) => gc::run(app, &args.fs),
        FsCommand::Move(args) => args.run(app),
        FsCommand::Remove(args) => args.run(app),
        FsCommand::Purge(args) => args.run(app),
        FsCommand::Events(args) => args.run(app),
        FsCommand::Grant(args) => args.run(app),
        FsCommand::Revoke(args) => args.run(app),
        FsCommand::Grants(args) => grants::list(app, &args.fs),
        FsCommand::Explain(args) => args.run(app),
        FsCommand::Audit(args) => grants::audit(app, &args.fs),
        FsCommand::Share(args) => args.run(app),
        FsCommand::Unshare(args) => args.run(app),
        FsCommand::Available => shares::available(app),
        FsCommand::Accept(args) => args.run(app),
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    fn check(command: &clap::Command) {
        assert!(
            command.get_after_help().is_some_and(|help| help.to_string().contains('\n')),
            "{command} has no example"
        );
        for inner in command.get_subcommands().filter(|inner| !inner.is_hide_set()) {
            check(inner);
        }
    }

    #[test]
    fn every_command_has_an_example_and_every_example_parses() {
        check(&super::described());
        for example in crate::examples::EXAMPLES {
            let words = example
                .split('\'')
                .enumerate()
                .flat_map(|(nth, part)| if nth % 2 == 1 { vec![part] } else { part.split_whitespace().collect() });
            assert_eq!(super::Cli::try_parse_from(words).err().map(|error| error.to_string()), None);
        }
    }
}
