//! `section rules`.

use clap::Subcommand;
use section::Result;
use section::api::{GetRules, Intent, RulesView};
use section::base::text::count;
use section::policy::capability::words;
use serde_json::json;

use crate::app::App;
use crate::args::FsArg;
use crate::output::Text;

#[derive(Subcommand)]
#[command(defer = true)]
pub(crate) enum Command {
    /// Set the rules, in place of all earlier ones; for the owner alone
    Set {
        #[command(flatten)]
        fs: FsArg,
        /// Paths that change only by a proposal, such as 'src/**'; may be repeated
        #[arg(long, value_name = "GLOB")]
        protect: Vec<String>,
        /// How many agents must approve a proposal
        #[arg(long, value_name = "N", default_value_t = 1)]
        approvals: usize,
        /// A check that a proposal must pass; may be repeated
        #[arg(long, value_name = "NAME")]
        require_check: Vec<String>,
        /// Let a check's result stand when the head moves, for a head that moves faster than the checks run
        #[arg(long)]
        allow_stale_checks: bool,
    },
    /// Show the rules
    Show(FsArg),
}

fn describe(text: &mut Text, rules: &RulesView) {
    let globs =
        rules.protect.iter().map(ToString::to_string).chain(rules.protect_withheld.then(|| "(not shown)".to_owned()));
    let or_none = |list: String| if list.is_empty() { "none".to_owned() } else { list };
    let stale = if rules.allow_stale_checks { " (results stand when the head moves)" } else { "" };
    text.line(format_args!("Protected paths  {}", or_none(words(globs))));
    text.line(format_args!("A proposal needs {}", count(rules.approvals, "approval")));
    text.line(format_args!("Required checks  {}{stale}", or_none(words(&rules.required_checks))));
}

impl Command {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        let (Self::Set { fs, .. } | Self::Show(fs)) = &self;
        let target = app.target(&fs.fs)?;
        let (get, mut before) = (|| target.client.call(GetRules(target.fs)), None);
        if let Self::Set { protect, approvals, require_check, allow_stale_checks, .. } = self {
            // Rules that cannot be read can still be replaced.
            before = get().ok();
            let intent = Intent::SetRules { protect, approvals, required_checks: require_check, allow_stale_checks };
            target.client.change_grants(target.fs, &intent, false)?;
        }
        let rules = get()?;
        let globs = before.iter().flat_map(|old| &old.protect).filter(|glob| !rules.protect.contains(glob));
        let checks = before.iter().flat_map(|old| old.required_checks.difference(&rules.required_checks));
        let dropped: Vec<String> = globs.map(ToString::to_string).chain(checks.cloned()).collect();
        app.out.print(&json!({ "rules": rules, "dropped": dropped }), |text| {
            describe(text, &rules);
            if !dropped.is_empty() {
                text.line(format_args!("No longer in the rules: {}", words(&dropped)));
            }
        })
    }
}
