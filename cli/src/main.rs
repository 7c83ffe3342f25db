//! The `section` command.

mod app;
mod args;
mod command_line;
mod commands;
mod examples;
mod manual;
mod mcp;
mod output;
mod render;
mod typed_path;
mod web;

use std::process::ExitCode;

use clap::Parser;
use section::Error;

use crate::command_line::{Cli, Command};
use crate::output::Output;

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(usage) if usage.use_stderr() && std::env::args_os().any(|word| word == "--json") => {
            let text = usage.render().to_string();
            let cause = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
            return Output { json: true }.fail(&Error::invalid(cause.split_whitespace().collect::<Vec<_>>().join(" ")));
        }
        Err(usage) => command_line::described().try_get_matches().err().unwrap_or(usage).exit(),
    };
    // To report that the log cannot be written would panic, since the report goes to the same full disk.
    let log = tracing_subscriber::fmt().log_internal_errors(false).with_writer(std::io::stderr).with_target(false);
    if let Command::MountDaemon { state_dir, first_base } = &cli.command {
        log.init();
        return Output { json: false }.fail(&section_mountd::serve(state_dir, *first_base));
    }
    log.without_time().with_max_level(tracing::Level::WARN).init();
    let output = Output { json: cli.global.json };
    let done = match cli.command {
        Command::SandboxEntry { terminal, program, arguments } => {
            return section_runs::enter_sandbox(&program, &arguments, terminal);
        }
        Command::Completions { shell } => {
            output::write_out(|out| out.write_all(&manual::completions(command_line::described(), shell))).map(|()| 0)
        }
        Command::WriteManual { dir } => manual::write(command_line::described(), &dir).map(|()| 0),
        command => app::App::new(cli.global, output).and_then(|app| command_line::run(&app, command)),
    };
    done.map_or_else(|error| output.fail(&error), ExitCode::from)
}
