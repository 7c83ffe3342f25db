//! Attaching and detaching working copies.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use section::api::{Attached, CredentialBinding, ListBackingDirs, PrepareAttach};
use section::base::disk;
use section::base::ids::{CommitId, FsId};
use section::base::path::RESERVED;
use section::base::text::some_of;
use section::client::Client;
use section::client::home::Home;
use section::client::mounts::{Mode, MountRecord};
use section::records::{Materialization, SchemaVersion};
use section::workcopy::WorkingCopy;
use section::workcopy::verbs::{Status, StatusReport, Sync};
use section::{Code, Error, Result};

use crate::daemon::NO_FUSE;
use crate::handle::{Handle, Remote, start_daemon, take_turn};
use crate::mount_points;
use crate::protocol::Message;

pub struct AttachOptions {
    /// Absolute, with no symlink in it.
    pub root: PathBuf,
    pub at: Option<CommitId>,
    pub config: Option<PathBuf>,
    /// If not given: FUSE where it works.
    pub mode: Option<Mode>,
    pub allow_other: bool,
}

pub struct Attachment {
    pub record: MountRecord,
    pub base: Option<CommitId>,
    /// The work that an earlier attachment left.
    pub resumed: Option<StatusReport>,
    pub moved_from: Option<PathBuf>,
    /// Why copy mode was chosen, if it was not asked for.
    pub no_fuse: Option<Error>,
    pub materialization: Materialization,
    pub credential: CredentialBinding,
}

fn unusable(root: &Path, why: impl std::fmt::Display) -> Error {
    Error::invalid(format!("{} cannot be a working copy: {why}", root.display()))
        .with("local_root", root.to_string_lossy())
        .next("name a new or empty directory elsewhere")
}

pub(crate) fn prepare_mount_point(root: &Path) -> Result<()> {
    match fs::create_dir_all(root).and_then(|()| fs::read_dir(root)).map(|mut entries| entries.next()) {
        Ok(None) => Ok(()),
        Ok(Some(_)) => Err(unusable(root, "it holds files, which a mount would hide")),
        Err(_) if root.symlink_metadata().is_ok_and(|found| !found.is_dir()) => {
            Err(unusable(root, "it is not a directory"))
        }
        Err(cause) => Err(unusable(root, cause)),
    }
}

/// Decides by names first, so that no dead mount is ever touched.
fn check_place(client: &Client, record: &MountRecord, is_returning: bool) -> Result<()> {
    let (root, home) = (&record.local_root, &client.home);
    let overlaps = |other: &Path| section::base::disk::overlap(root, other);
    if root.to_str().is_none() {
        return Err(unusable(root, "its path is not UTF-8"));
    }
    if overlaps(home.dir()) || overlaps(&client.control_dir) {
        return Err(unusable(root, "it overlaps Section's own state"));
    }
    if let Some(source) = client.call(ListBackingDirs)?.iter().find(|source| overlaps(&source.root)) {
        return Err(unusable(root, format_args!("it overlaps the backing source at {}", source.root.display())));
    }
    let is_this_one =
        |other: &MountRecord| other.local_root == *root && other.state_dir(home) == record.state_dir(home);
    let mounts = home.mounts()?;
    if let Some(other) =
        mounts.iter().find(|other| other.attached && overlaps(&other.local_root) && !is_this_one(other))
    {
        return Err(unusable(root, format_args!("it overlaps the working copy at {}", other.local_root.display()))
            .next("name another directory, or detach that working copy first"));
    }
    let is_ours = is_returning || mounts.iter().any(|other| other.attached && is_this_one(other));
    let is_governed =
        |dir: &&Path| ["root.json", "agentfs/fs.json"].iter().any(|name| dir.join(RESERVED).join(name).exists());
    match root.ancestors().skip(is_ours.into()).find(is_governed) {
        Some(dir) => Err(unusable(root, format_args!("{} belongs to an FS already", dir.display()))),
        None => Ok(()),
    }
}

/// With the head, and how far that is materialized.
fn new_record(
    client: &Client,
    fs: FsId,
    config: Option<PathBuf>,
) -> Result<(MountRecord, Option<CommitId>, Materialization)> {
    let (caller, ticket) = (client.caller(), client.call(PrepareAttach(fs))?);
    let record = MountRecord {
        schema_version: SchemaVersion,
        fs_id: fs,
        fs_name: ticket.name,
        source_profile_id: ticket.source_profile_id,
        agent_id: caller.agent,
        installation_id: caller.installation,
        acting_as: caller.acting_as,
        room: caller.room.clone().filter(|(room_fs, _)| *room_fs == fs).map(|(_, room)| room),
        at: None,
        local_root: PathBuf::new(),
        attached: false,
        mode: Mode::Fuse,
        allow_other: false,
        endpoint: client.remote.as_ref().map(|(url, _)| url.clone()),
        config,
    };
    Ok((record, ticket.head, ticket.materialization))
}

/// The client's working copy as it is, or else a new one at the head that is attached nowhere.
pub fn unattached(client: &Client, fs: FsId, config: Option<PathBuf>) -> Result<MountRecord> {
    let (record, head, _) = new_record(client, fs, config)?;
    let state_dir = record.state_dir(&client.home);
    let _turn = take_turn(&state_dir)?;
    if let Some(earlier) = MountRecord::load(&state_dir)? {
        return Ok(earlier);
    }
    WorkingCopy::open(&client.home, record.clone(), head)?;
    record.save(&client.home).map(|()| record)
}

/// Attaching again resumes the earlier work, wherever it was. A working copy with none moves on to the head.
pub fn attach(client: &Client, fs: FsId, options: &AttachOptions) -> Result<Attachment> {
    let may_copy = options.mode.is_none() && !options.allow_other && client.caller().room.is_none();
    match attach_in(client, fs, options, options.mode) {
        Err(error) if error.detail(NO_FUSE).is_some() && may_copy => {
            attach_in(client, fs, options, Some(Mode::Copy)).map(|it| Attachment { no_fuse: Some(error), ..it })
        }
        outcome => outcome,
    }
}

fn attach_in(client: &Client, fs: FsId, options: &AttachOptions, mode: Option<Mode>) -> Result<Attachment> {
    let (home, (record, head, materialization)) = (&client.home, new_record(client, fs, options.config.clone())?);
    let mut record = MountRecord {
        at: options.at,
        local_root: options.root.clone(),
        attached: true,
        allow_other: options.allow_other,
        ..record
    };
    let state_dir = record.state_dir(home);
    let was_copied_here =
        MountRecord::load(&state_dir)?.is_some_and(|it| it.mode == Mode::Copy && it.local_root == record.local_root);
    record.mode = mode.unwrap_or(if was_copied_here { Mode::Copy } else { Mode::Fuse });
    if record.mode == Mode::Copy && record.room.is_some() {
        return Err(Error::invalid("a room checks each read, which a plain directory cannot")
            .next("attach with FUSE, or use `section mcp --room`"));
    }
    // Copy mode leaves its files behind, and takes them up again.
    let is_returning = was_copied_here && record.mode == Mode::Copy && record.local_root.join(RESERVED).exists();
    check_place(client, &record, is_returning)?;

    let turn = take_turn(&state_dir)?;
    let earlier = MountRecord::load(&state_dir)?;
    let mounted = earlier.as_ref().filter(|earlier| earlier.attached);
    let mut base = record.at.or(head);
    if mounted != Some(&record) {
        if !is_returning && mounted.is_none_or(|it| it.local_root != record.local_root || it.mode == Mode::Copy) {
            mount_points::clear_dead(&record.local_root)?;
            prepare_mount_point(&record.local_root)?;
        }
        mounted.map_or(Ok(()), |mounted| take_down(home, mounted))?;
        if let Err(error) = record.save(home).and_then(|()| start_daemon(home, &record, base)) {
            // The earlier place is put back on record, and its mount returns with the next command there.
            earlier.as_ref().map_or_else(|| disk::remove_tree(&state_dir), |earlier| earlier.save(home))?;
            return Err(error);
        }
    }
    drop(turn);

    let mut resumed = None;
    if earlier.is_some() {
        let mut handle = Handle::open(home, &record)?;
        match handle.perform(Status) {
            // What is in the way of a status can only be mended from inside.
            Err(error) if matches!(error.code(), Code::LimitExceeded | Code::InvalidIgnoreFile) => {
                tracing::warn!("{error}");
            }
            status => {
                let mut status = status?;
                if status.stale && !status.dirty {
                    status = handle.perform(Sync).and_then(|_| handle.perform(Status))?;
                }
                base = status.base_commit_id;
                resumed = Some(status).filter(|status| status.dirty);
            }
        }
    }
    let credential =
        client.call(Attached { fs, mount_id: record.mount_id(), base }).inspect_err(|_| _ = detach(home, &record))?;
    let moved_from = mounted.map(|mounted| mounted.local_root.clone()).filter(|old| *old != record.local_root);
    Ok(Attachment { record, base, resumed, moved_from, no_fuse: None, materialization, credential })
}

/// Uncommitted work stays in the home, and returns with the next attach.
pub fn detach(home: &Home, record: &MountRecord) -> Result<()> {
    let state_dir = record.state_dir(home);
    let _turn = take_turn(&state_dir)?;
    take_down(home, record)?;
    match record.at {
        Some(_) => disk::remove_tree(&state_dir),
        None => MountRecord { attached: false, ..record.clone() }.save(home),
    }
}

/// A shell that merely stands in the mount does not keep it. A program that could still write to it does.
fn take_down(home: &Home, record: &MountRecord) -> Result<()> {
    let root = &record.local_root;
    let mut stopped = Ok(());
    if record.mode == Mode::Copy && root.exists() && !Handle::is_up(home, record) {
        // Only a daemon takes in what changed meanwhile. Failing that, the files are still in the directory.
        start_daemon(home, record, None).unwrap_or_else(|error| tracing::warn!("{error}"));
    }
    if let Ok(mut daemon) = Remote::connect(home, record) {
        if record.mode == Mode::Fuse && mount_points::is_fuse(root) {
            let writers = mount_points::writers(root);
            if !writers.is_empty() {
                let message =
                    format!("files in {} are open for writing, by process {}", root.display(), some_of(&writers));
                return Err(Error::new(Code::MountBusy, message)
                    .with("pids", writers)
                    .next("close them, then try again"));
            }
            daemon.barrier()?;
            mount_points::lazily(root)?;
        }
        // With no one left in the mount the daemon is stopping by itself, and may not answer.
        stopped = daemon.exchange(&Message::Stop).unwrap_or(Ok(()));
    }
    let gone = section::workcopy::take_ownership(&record.state_dir(home), Duration::from_secs(120))?;
    gone.ok_or_else(|| Error::new(Code::MountBusy, "the mount's daemon has not stopped yet").next("try again"))?;
    mount_points::clear_dead(root).and(stopped)
}
