//! `section fs attach` and `detach`.

use std::path::PathBuf;

use clap::Args;
use section::Result;
use section::base::text::count;
use section::client::mounts::Mode;
use section::records::Materialization;
use section_mountd::AttachOptions;
use serde_json::json;

use crate::app::App;
use crate::args::{DirArg, FsArg};
use crate::commands::snapshots::find_tree;
use crate::render::working_copy::describe_conflicts;

#[derive(Args)]
pub(crate) struct Attach {
    #[command(flatten)]
    fs: FsArg,
    /// A new or empty directory
    dir: PathBuf,
    /// `copy` makes a plain directory [default: FUSE, where it works]
    #[arg(long, value_name = "fuse|copy")]
    mode: Option<Mode>,
    /// Mount a read-only view of this commit, tag, proposal or snapshot
    #[arg(long, value_name = "COMMIT")]
    at: Option<String>,
    /// Show and allow only what everyone in this room may see and do
    #[arg(long)]
    room: Option<String>,
    /// Let other Unix users into the mount, as far as its modes allow
    #[arg(long)]
    allow_other: bool,
}

impl Attach {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        let mut target = app.target(&self.fs.fs)?;
        if self.room.is_some() {
            target.client.enter_room(target.fs, self.room)?;
        }
        let (at, at_name) = self.at.map(|name| find_tree(&target.client, target.fs, &name)).transpose()?.unzip();
        let config = target.config(app);
        let attached = section_mountd::attach(
            &target.client,
            target.fs,
            &AttachOptions {
                root: app.resolve(&self.dir)?,
                at,
                config,
                mode: self.mode,
                allow_other: self.allow_other,
            },
        )?;

        let (record, resumed) = (&attached.record, attached.resumed.as_ref());
        let mut warnings = Vec::new();
        if attached.materialization == Materialization::Pending {
            warnings.push("the head's files are not all in the backing source yet".to_owned());
        }
        if resumed.is_some_and(|status| status.stale) {
            warnings.push("the head has moved since; `section fs sync` merges it in".to_owned());
        }
        if let Some(why) = &attached.no_fuse {
            warnings.push(format!("FUSE is unavailable, so this is copy mode: {why}"));
        }
        let report = json!({
            "fs": { "fs_id": record.fs_id, "name": record.fs_name, "materialization_state": attached.materialization },
            "mount": {
                "attached": true,
                "mount_id": record.mount_id(),
                "local_root": record.local_root,
                "base_commit_id": attached.base,
                "mode": record.mode,
                "read_only": record.at.is_some() && record.mode == Mode::Fuse,
                "room": record.room,
            },
            "moved_from": attached.moved_from,
            "dirty_count": resumed.map_or(0, |status| status.dirty_count),
            "conflicts": resumed.map_or(&[][..], |status| &status.conflicts),
            "credential_binding": attached.credential,
            "warnings": warnings,
        });
        app.out.print(&report, |text| {
            let view = match (record.mode, at_name) {
                (Mode::Fuse, None) => String::new(),
                (Mode::Fuse, Some(name)) => format!(", read-only at {name}"),
                (Mode::Copy, None) => ", as a plain copy".to_owned(),
                (Mode::Copy, Some(name)) => format!(", as a plain copy of {name}"),
            };
            let room = record.room.as_ref().map(|room| format!(", in room {room}")).unwrap_or_default();
            text.line(format_args!(
                "Attached {} at {} as {}{view}{room}",
                record.fs_name,
                record.local_root.display(),
                target.client.login.name
            ));
            if let Some(old) = &attached.moved_from {
                text.line(format_args!("It moved here from {}", old.display()));
            }
            if let Some(status) = resumed {
                text.line(format_args!("It holds {} from before.", count(status.dirty_count, "uncommitted path")));
                describe_conflicts(text, &status.conflicts);
            }
            for warning in &warnings {
                text.line(format_args!("Warning: {warning}"));
            }
        })
    }
}

#[derive(Args)]
pub(crate) struct Detach {
    #[command(flatten)]
    dir: DirArg,
}

impl Detach {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        let copy = app.copy_at(self.dir.dir.as_deref())?;
        section_mountd::detach(&app.home, copy)?;
        let mount = json!({ "attached": false, "mount_id": copy.mount_id(), "local_root": copy.local_root });
        app.out.print(&json!({ "fs": { "fs_id": copy.fs_id, "name": copy.fs_name }, "mount": mount }), |text| {
            let kept = if copy.at.is_none() { " Any uncommitted work returns with the next attach." } else { "" };
            let left = if copy.mode == Mode::Copy { " Its files stay there." } else { "" };
            text.line(format_args!("Detached {}.{left}{kept}", copy.local_root.display()));
        })
    }
}
