//! Help that is generated from a command tree: examples, completions, man pages and the reference.

use std::io::Write;
use std::path::Path;

use clap::Command;
use clap_complete::Shell;
use section::Result;
use section::base::error::Context;

/// Gives each command the examples that begin with its name, and a group the first of each of its commands.
pub(crate) fn with_examples(command: Command, above: &str, examples: &[&str]) -> Command {
    let name = format!("{above}{} ", command.get_name());
    let own: Vec<&str> = examples.iter().copied().filter(|line| format!("{line} ").starts_with(&name)).collect();
    let shown = own.iter().take(3).map(|line| format!("\n  {line}")).collect::<String>();
    command.after_help(format!("Examples:{shown}")).mut_subcommands(|inner| with_examples(inner, &name, &own))
}

pub(crate) fn completions(mut command: Command, shell: Shell) -> Vec<u8> {
    let (name, mut script) = (command.get_name().to_owned(), Vec::new());
    clap_complete::generate(shell, &mut command, name, &mut script);
    script
}

fn reference(command: &mut Command, out: &mut dyn Write) -> std::io::Result<()> {
    let name = command.get_bin_name().unwrap_or(command.get_name()).to_owned();
    let is_top = !name.contains(' ');
    let mut own = command.clone().mut_args(|arg| {
        let is_repeated = !is_top && (arg.is_global_set() || arg.get_id() == "help");
        arg.hide(is_repeated).hide_env_values(true)
    });
    let help = own.render_help().to_string();
    writeln!(out, "\n## {name}\n\n```text\n{}\n```", help.lines().map(str::trim_end).collect::<Vec<_>>().join("\n"))?;
    for inner in command.get_subcommands_mut().filter(|inner| !inner.is_hide_set()) {
        reference(inner, out)?;
    }
    Ok(())
}

/// Writes `man/`, `completions/` and `NAME.md`.
pub(crate) fn write(command: Command, dir: &Path) -> Result<()> {
    let (name, mut command) = (command.get_name().to_owned(), command.disable_help_subcommand(true));
    let mut write = || {
        std::fs::create_dir_all(dir.join("man"))?;
        std::fs::create_dir_all(dir.join("completions"))?;
        clap_mangen::generate_to(command.clone(), dir.join("man"))?;
        for shell in [Shell::Bash, Shell::Fish, Shell::Zsh] {
            std::fs::write(dir.join(format!("completions/{name}.{shell}")), completions(command.clone(), shell))?;
        }
        command.build();
        reference(&mut command, &mut std::fs::File::create(dir.join(format!("{name}.md")))?)
    };
    write().at(dir)
}
