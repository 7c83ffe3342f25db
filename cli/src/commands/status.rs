//! `section fs status` and `fs list`.

use clap::Args;
use section::api::working_copy::{self, StatusReport};
use section::api::{FsState, GetFsState, ListFs};
use section::base::text::count;
use section::policy::capability::words;
use section::records::Materialization;
use section::{Code, Result};
use section_mountd::Handle;
use serde_json::json;

use crate::app::App;
use crate::render::commits::short;

pub(crate) fn list(app: &App) -> Result<()> {
    let all = app.client()?.call(ListFs)?;
    let rows = all.iter().map(|fs| {
        [
            fs.record.name.clone(),
            words(fs.role),
            short(fs.head_commit_id),
            fs.source_name.clone(),
            fs.record.fs_id.to_string(),
        ]
    });
    app.out.print(&json!({ "filesystems": all }), |text| {
        text.table(["NAME", "ROLE", "HEAD", "SOURCE NAME", "ID"], rows, "You can read no FS yet.")
    })
}

#[derive(Args)]
pub(crate) struct Status {
    /// An id, a name or a path [default: the FS around the current directory]
    fs: Option<String>,
}

/// Returns the next safe steps, each with the command that takes it.
fn next_actions(state: &FsState, attached: bool, work: Option<&StatusReport>) -> Vec<(&'static str, String)> {
    let name = &state.summary.record.name;
    let work = if attached { work } else { None };
    let has = |test: fn(&StatusReport) -> bool| work.is_some_and(test);
    let (conflicts, stale, dirty) =
        (has(|it| !it.conflicts.is_empty()), has(|it| it.stale), has(|it| it.dirty_count > 0));
    let refusals = || work.iter().flat_map(|work| &work.paths).flat_map(|path| &path.refused);
    let needs_review = refusals().next().is_some() && refusals().all(|why| why.may_propose());
    let denied = dirty && !needs_review && (!state.may_commit || refusals().any(|why| why.code() == Code::GrantDenied));
    let failed = state.materialization == Materialization::FailedToMaterialize;
    let actions = [
        (state.needs_repair, "repair", format!("section commit repair {name}")),
        (!attached && state.share_waiting, "accept", "section fs available".to_owned()),
        (!attached && !failed, "attach", format!("section fs attach {name} DIR")),
        (conflicts, "resolve", "section fs resolve PATH --take ours|theirs|edited".to_owned()),
        (stale && !conflicts, "sync", "section fs sync".to_owned()),
        (denied, "request_grant", "ask the owner or a manager".to_owned()),
        (needs_review && !conflicts, "propose", "section commit propose -m TEXT".to_owned()),
        (
            dirty && !(denied || needs_review || stale || conflicts || failed),
            "commit",
            "section commit apply -m TEXT".to_owned(),
        ),
    ];
    actions.into_iter().filter_map(|(applies, action, how)| applies.then_some((action, how))).collect()
}

impl Status {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        let target = app.target_or_here(self.fs.as_deref())?;
        let state = target.client.call(GetFsState(target.fs)).map_err(|error| match error.code() {
            Code::GrantDenied => error.with("next_actions", ["request_grant"]),
            _ => error,
        })?;
        let copy = app.own_copy(&target);
        let mut warnings = Vec::new();
        let (mut mounted, mut work) = (None, None);
        if let Some(copy) = &copy {
            let mut handle = None;
            if copy.attached {
                match app.open(copy) {
                    Ok(opened) => (handle, mounted) = (Some(opened), Some(copy)),
                    // A daemon that does not answer still owns the journal, so there is no other way to the work.
                    Err(error) if error.code() == Code::ServiceUnavailable => return Err(error),
                    Err(error) => warnings.push(format!("the mount is down: {error}")),
                }
            }
            let mut handle = match handle {
                Some(handle) => handle,
                None => Handle::open_without_mounting(&app.home, copy)?,
            };
            work = Some(handle.perform(working_copy::Status)?);
        }

        let refused = work
            .iter()
            .flat_map(|work| &work.paths)
            .filter(|path| path.refused.as_ref().is_some_and(|why| !why.may_propose()))
            .count();
        let conflicts = work.as_ref().map_or(0, |work| work.conflicts.len());
        if state.materialization == Materialization::FailedToMaterialize {
            warnings
                .push("the FS is in error: the head's files could not be written, and commits are blocked".to_owned());
        }
        if state.materialization == Materialization::Pending {
            warnings.push("the head's files are not all in the backing source yet".to_owned());
        }
        if mounted.is_none() && work.as_ref().is_some_and(|work| work.dirty) {
            warnings.push("a detached working copy holds uncommitted work".to_owned());
        }
        if conflicts > 0 {
            warnings.push(format!("{} to resolve", count(conflicts, "conflict")));
        }
        if refused > 0 {
            warnings.push(format!("a commit would refuse {}; see `section commit status`", count(refused, "path")));
        }
        let (fs, actions) = (&state.summary, next_actions(&state, mounted.is_some(), work.as_ref()));
        let (base, dirty_count) =
            work.as_ref().map_or((None, 0), |work| (work.base_commit_id, work.dirty_count + work.withheld_count));
        let (dirty, stale) = work.as_ref().map_or((false, false), |work| (work.dirty, work.stale));
        let report = json!({
            "fs": { "fs_id": target.fs, "name": fs.record.name, "head_commit_id": fs.head_commit_id, "materialization_state": state.materialization },
            "agent": { "agent_id": target.client.caller().principal(), "role": fs.role, "capabilities": fs.capabilities },
            "mount": {
                "attached": mounted.is_some(),
                "mount_id": mounted.map(|copy| copy.mount_id()),
                "local_root": mounted.map(|copy| &copy.local_root),
                "base_commit_id": base,
            },
            "worktree": { "dirty": dirty, "dirty_count": dirty_count, "stale": stale },
            "events": { "last_seq": state.last_seq },
            "warnings": warnings,
            "next_actions": actions.iter().map(|(action, _)| action).collect::<Vec<_>>(),
        });
        app.out.print(&report, |text| {
            text.line(format_args!("FS       {} ({})", fs.record.name, target.fs));
            text.line(format_args!(
                "Head     {} ({}), event {}",
                short(fs.head_commit_id),
                state.materialization,
                state.last_seq
            ));
            text.line(format_args!(
                "Agent    {}: {} ({})",
                target.client.login.name,
                words(fs.role),
                words(&fs.capabilities)
            ));
            match mounted {
                Some(copy) => text.line(format_args!(
                    "Mount    {}, at {}{}",
                    copy.local_root.display(),
                    short(base),
                    if stale { " (behind the head)" } else { "" }
                )),
                None => text.line("Mount    not attached"),
            }
            text.line(format_args!("Changes  {}", count(dirty_count, "uncommitted path")));
            for warning in &warnings {
                text.line(format_args!("Warning  {warning}"));
            }
            for (action, how) in &actions {
                text.line(format_args!("Next     {action}: {how}"));
            }
        })
    }
}
