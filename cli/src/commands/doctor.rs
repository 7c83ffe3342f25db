//! `section doctor`.

use section::Result;
use section::client::check_authority;
use section::client::mounts::Mode;
use section::config::Config;
use section_runs::doctor::{check_fuse, check_sandbox, check_working_copy};
use serde_json::json;

use crate::app::App;

fn not_enforced(config: Option<&Config>, app: &App) -> Vec<&'static str> {
    let mut notes = Vec::new();
    if config.is_none_or(|config| config.endpoint.is_none()) {
        notes.push(
            "Outside `section run`, a process of your Unix user can edit the backing source and the store by hand.",
        );
    }
    notes.push("Outside `section run`, a process of your Unix user can be any agent that has logged in to this home.");
    notes.push("A run has the network, and can read whatever you can outside your home and Section's own directories.");
    if app.mounts.iter().any(|copy| copy.attached && copy.mode == Mode::Copy) {
        notes.push("In copy mode, files stay readable after a revocation, and a view of a commit is not read-only.");
    }
    notes
}

/// Returns the exit status.
pub(crate) fn run(app: &App) -> Result<u8> {
    let config = app.config();
    let mut checks = vec![
        ("FUSE".to_owned(), check_fuse()),
        ("sandbox".to_owned(), check_sandbox(&app.runner(), config.as_ref().ok())),
        ("configuration".to_owned(), config.clone().map(drop)),
    ];
    if let Ok(config) = &config {
        let name = if config.endpoint.is_some() { "service" } else { "embedded authority" };
        checks.push((name.to_owned(), check_authority(config.clone())));
    }
    for copy in app.mounts.iter().filter(|copy| copy.attached) {
        checks.push((format!("working copy {}", copy.local_root.display()), check_working_copy(&app.home, copy)));
    }
    let (notes, is_well) = (not_enforced(config.as_ref().ok(), app), checks.iter().all(|(_, found)| found.is_ok()));
    let describe = |(name, found): &(String, Result<()>)| json!({ "name": name, "ok": found.is_ok(), "error": found.as_ref().err() });
    let report =
        json!({ "ok": is_well, "checks": checks.iter().map(describe).collect::<Vec<_>>(), "not_enforced": notes });
    app.out.print(&report, |text| {
        for (name, found) in &checks {
            match found {
                Ok(()) => text.line(format_args!("ok    {name}")),
                Err(error) => {
                    text.line(format_args!("FAIL  {name}: {error}"));
                    text.line(format_args!("      fix: {}", error.next_step()));
                }
            }
        }
        text.line("");
        text.line("Not enforced in this set-up:");
        for note in &notes {
            text.line(format_args!("- {note}"));
        }
    })?;
    Ok((!is_well).into())
}
