//! One module for each family of commands.

pub mod agent;
pub mod attach;
pub mod commit;
pub mod create;
pub mod doctor;
pub mod drift;
pub mod events;
pub mod export;
pub mod gc;
pub mod grants;
pub mod history;
pub mod proposals;
pub mod rooms;
pub mod rules;
pub mod run;
pub mod shares;
pub mod status;
pub mod sync;
pub mod teams;
pub mod verify;

use section::{Error, Result};

use crate::app::App;
use crate::args::{Command, FsCommand};

/// Gives the exit status.
pub fn run(app: &App, command: Command) -> Result<u8> {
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
        Command::Proposal(command) => command.run(app),
        Command::Rules(command) => command.run(app),
        Command::Gate(command) => command.run(app),
        Command::Web(args) => args.run(app),
        Command::Team(command) => command.run(app),
        Command::Delegate(args) => args.run(app),
        Command::Room(command) => command.run(app),
        Command::MountDaemon { .. }
        | Command::SandboxEntry(_)
        | Command::Completions { .. }
        | Command::WriteManual { .. } => Err(Error::invalid("that command needs no home")),
    };
    done.map(|()| 0)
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
