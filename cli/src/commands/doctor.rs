//! `section doctor`.

use section::client::check_authority;
use section::config::Config;
use section::{Code, Error, Result};
use section_mountd::Handle;
use serde_json::json;

use super::run::hidden_paths;
use crate::app::App;
use crate::sandbox::Sandbox;

fn fuse() -> Result<()> {
    let missing = |what: String, fix: &str| {
        Error::new(Code::MountFailed, format!("{what}, so working copies use copy mode")).next(fix)
    };
    std::fs::File::options().read(true).write(true).open("/dev/fuse").map_err(|cause| {
        missing(
            format!("/dev/fuse cannot be opened ({cause})"),
            "run `modprobe fuse`, or start the container with `--device /dev/fuse`",
        )
    })?;
    section_mountd::try_mount().map_err(|cause| {
        missing(format!("a trial mount failed ({cause})"), "install fuse3; a container needs `--cap-add SYS_ADMIN` too")
    })
}

fn sandbox(app: &App, config: Option<&Config>) -> Result<()> {
    let hidden = config.map(|config| hidden_paths(app, config, None)).transpose()?.unwrap_or_default();
    let mut sandbox = Sandbox::new(hidden)?;
    sandbox.output_to_stderr = true;
    let fix = "install bubblewrap and util-linux, and allow user namespaces; Linux 6.12 or later is needed";
    match sandbox.run(&["true".into()]).map_err(|error| error.next(fix))? {
        0 => Ok(()),
        status => Err(Error::new(Code::SandboxFailed, format!("`true` exited with {status} in the sandbox")).next(fix)),
    }
}

fn not_enforced(config: Option<&Config>, app: &App) -> Vec<&'static str> {
    let is_remote = config.is_some_and(|config| config.endpoint.is_some());
    let has_copies = app.mounts.iter().any(|copy| copy.attached && copy.mode == section::client::mounts::Mode::Copy);
    let notes = [
        (
            !is_remote,
            "Outside `section run`, a process of your Unix user can edit the backing source and the store by hand.",
        ),
        (true, "Outside `section run`, a process of your Unix user can be any agent that has logged in to this home."),
        (true, "A run has the network, and can read whatever you can outside your home and Section's own directories."),
        (has_copies, "In copy mode, files stay readable after a revocation, and a view of a commit is not read-only."),
    ];
    notes.into_iter().filter_map(|(applies, note)| applies.then_some(note)).collect()
}

/// Gives the exit status.
pub fn run(app: &App) -> Result<u8> {
    let config = app.config();
    let mut checks = vec![
        ("FUSE".to_owned(), fuse()),
        ("sandbox".to_owned(), sandbox(app, config.as_ref().ok())),
        ("configuration".to_owned(), config.clone().map(drop)),
    ];
    let name = |config: &Config| if config.endpoint.is_some() { "service" } else { "embedded authority" }.to_owned();
    checks.extend(config.iter().map(|config| (name(config), check_authority(config.clone()))));
    let runs = app.home.runs()?;
    for copy in app.mounts.iter().filter(|copy| copy.attached) {
        let root = copy.local_root.display();
        let fix = match runs.iter().find(|run| run.installation_id == copy.installation_id) {
            Some(run) => format!("resume it with `section run --name {} -- CMD`, or discard it", run.name),
            None => format!("`section commit status {root}` brings it back with its work"),
        };
        let dead = Error::new(Code::MountFailed, "its daemon is gone").next(fix);
        checks.push((format!("working copy {root}"), if Handle::is_up(&app.home, copy) { Ok(()) } else { Err(dead) }));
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
        notes.iter().for_each(|note| text.line(format_args!("- {note}")));
    })?;
    Ok((!is_well).into())
}
