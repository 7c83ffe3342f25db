//! `section snapshot`, and finding a snapshot or a proposal wherever a commit may be named.

use clap::Subcommand;
use section::api::working_copy::TakeSnapshot;
use section::api::{GetCommit, GetProposal, ListSnapshots, Lookup, ReleaseSnapshot};
use section::base::ids::{CommitId, FsId};
use section::base::time;
use section::client::Client;
use section::{Code, Error, Result};
use serde_json::json;

use crate::app::App;
use crate::args::{DirArg, FsArg};
use crate::render::commits::short;

#[derive(Subcommand)]
#[command(defer = true)]
pub(crate) enum Command {
    /// Keep a working copy's files as they are now, without committing them
    Take {
        name: String,
        #[command(flatten)]
        dir: DirArg,
    },
    /// List the snapshots that you hold
    List(FsArg),
    /// Let go of a snapshot, so that `fs gc` frees it unless something else refers to it
    Drop {
        #[command(flatten)]
        fs: FsArg,
        name: String,
    },
}

/// Finds a commit, a tag, a proposal or one of the caller's snapshots. Gives what its files are read by, and a name for it.
pub(crate) fn find_tree(client: &Client, fs: FsId, name: &str) -> Result<(CommitId, String)> {
    if name.starts_with("prp_") {
        let proposal = client.call(GetProposal { fs, proposal: name.to_owned() })?.proposal_id;
        // This fails if its files have been freed.
        client.call(Lookup { fs, commit: Some(proposal.snapshot()), paths: Vec::new() })?;
        return Ok((proposal.snapshot(), proposal.short()));
    }
    match client.call(GetCommit { fs, name: name.to_owned() }) {
        Err(unknown) if unknown.code() == Code::UnknownCommit => {
            let named = client.call(ListSnapshots(fs))?.into_iter().find(|snapshot| snapshot.name == name);
            named.map(|snapshot| (snapshot.snapshot_id, snapshot.name)).ok_or(unknown)
        }
        found => found.map(|commit| (commit.commit_id, commit.commit_id.short())),
    }
}

/// A commit's name is tried first, so a snapshot of the same name could never be reached.
fn check_unused(client: &Client, fs: FsId, name: &str) -> Result<()> {
    match client.call(GetCommit { fs, name: name.to_owned() }) {
        Err(error) if error.code() == Code::UnknownCommit => Ok(()),
        found => Err(found.err().unwrap_or_else(|| Error::new(Code::NameTaken, format!("`{name}` names a commit")))),
    }
}

impl Command {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        match self {
            Self::Take { name, dir } => {
                let copy = app.copy_at(dir.dir.as_deref())?;
                check_unused(&app.target(&copy.local_root.to_string_lossy())?.client, copy.fs_id, &name)?;
                let taken = app.open(copy)?.perform(TakeSnapshot { name })?;
                app.out.print(&json!({ "snapshot": taken }), |text| {
                    text.line(format_args!("Took the snapshot {}. The work is still uncommitted here.", taken.name));
                })
            }
            Self::List(FsArg { fs }) => {
                let target = app.target(&fs)?;
                let snapshots = target.client.call(ListSnapshots(target.fs))?;
                app.out.print(&json!({ "snapshots": snapshots }), |text| {
                    let rows = snapshots
                        .iter()
                        .map(|it| [it.name.clone(), short(it.base_commit_id), time::display(it.created_at_ms)]);
                    text.table(["NAME", "ON", "TAKEN"], rows, "No snapshots.");
                })
            }
            Self::Drop { fs, name } => {
                let target = app.target(&fs.fs)?;
                let held = target.client.call(ListSnapshots(target.fs))?.into_iter().find(|it| it.name == name);
                let unknown = || Error::new(Code::UnknownCommit, format!("you hold no snapshot called `{name}`"));
                let held = held.ok_or_else(|| unknown().next("`section snapshot list FS` shows them"))?;
                if let Some(copy) = app.mounts.iter().find(|copy| copy.hold_name(held.snapshot_id) == name) {
                    return Err(Error::new(
                        Code::MountBusy,
                        format!("the working copy at {} needs it", copy.local_root.display()),
                    )
                    .next("sync that working copy to the head and commit its work, or detach it if it is a view"));
                }
                target.client.call(ReleaseSnapshot { fs: target.fs, name: name.clone() })?;
                app.out
                    .print(&json!({ "dropped": name }), |text| text.line(format_args!("Dropped the snapshot {name}.")))
            }
        }
    }
}
