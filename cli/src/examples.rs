//! The examples in `--help`. The first three are the front page's.

pub const EXAMPLES: &[&str] = &[
    "section init",
    "section run -- my-agent",
    "section log -n 10",
    "section init ~/project --name project",
    "section run --commit -m 'Tidy the docs' --scope 'docs/**' -- my-agent",
    "section run --name fix --env API_KEY --expose ~/.my-agent:rw -- my-agent",
    "section runs list",
    "section runs diff fix",
    "section runs commit fix -m 'Fix the parser'",
    "section runs propose fix -m 'Fix the parser'",
    "section runs discard fix",
    "section mcp ~/project",
    "section doctor",
    "section completions bash",
    "section agent login helper",
    "section agent identify",
    "section agent list",
    "section fs create project --from ~/code",
    "section fs attach project ~/work",
    "section fs grant project helper --role writer --scope 'docs/**' --expires 7d",
    "section fs attach project ~/release --at v1",
    "section fs list",
    "section fs status project",
    "section fs detach ~/work",
    "section fs sync",
    "section fs resolve src/main.rs --take theirs",
    "section fs export ~/saved",
    "section fs drift project --adopt -m 'Edits by hand'",
    "section fs events project --after 12 --limit 50",
    "section fs verify project",
    "section fs verify --source /srv/section/project --owner FINGERPRINT",
    "section fs gc project",
    "section fs revoke project helper",
    "section fs grants project",
    "section fs explain project helper commit docs/a.md",
    "section fs audit project",
    "section fs share project helper --expires 7d",
    "section fs unshare project helper",
    "section fs available",
    "section fs accept shr_0123456789abcdef0123456789abcdef",
    "section commit status",
    "section commit apply -m 'Fix the parser' --sync",
    "section commit repair project",
    "section commit propose -m 'Fix the parser'",
    "section watch project --agentfs",
    "section show HEAD~1 --stat",
    "section diff",
    "section diff v1 HEAD -- src",
    "section restore src/main.rs --from v1",
    "section revert HEAD",
    "section tag project v1",
    "section proposal list project",
    "section proposal show project prp_0123456789",
    "section proposal approve project prp_0123456789 -m 'Reads well'",
    "section proposal reject project prp_0123456789 -m 'It needs a test'",
    "section proposal merge project prp_0123456789",
    "section proposal withdraw project prp_0123456789",
    "section rules set project --protect 'src/**' --approvals 2 --require-check tests",
    "section rules show project",
    "section gate run project --check tests -- cargo test",
    "section web project",
    "section team create project web",
    "section team add project web helper --role writer",
    "section team list project",
    "section team remove project web helper",
    "section team stop project web helper",
    "section team resume project web helper",
    "section delegate project lead --teams web --operations add,remove",
    "section room set project standup helper guest",
    "section room status project standup",
    "section room list project",
    "section room remove project standup",
];

#[cfg(test)]
mod tests {
    use clap::Parser;

    fn check(command: &clap::Command) {
        assert!(
            command.get_after_help().is_some_and(|help| help.to_string().contains('\n')),
            "{command} has no example"
        );
        command.get_subcommands().filter(|inner| !inner.is_hide_set()).for_each(check);
    }

    #[test]
    fn every_command_has_an_example_and_every_example_parses() {
        check(&crate::args::described());
        for example in super::EXAMPLES {
            let words = example
                .split('\'')
                .enumerate()
                .flat_map(|(nth, part)| if nth % 2 == 1 { vec![part] } else { part.split_whitespace().collect() });
            assert_eq!(crate::args::Cli::try_parse_from(words).err().map(|error| error.to_string()), None);
        }
    }
}
