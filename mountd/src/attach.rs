//! Attaching and detaching working copies.

use std::path::{Path, PathBuf};
use std::time::Duration;

use section::api::working_copy::{Status, StatusReport, Sync};
use section::api::{Attached, CredentialBinding, HoldSnapshot, ListBackingDirs, PrepareAttach, ReleaseSnapshot};
use section::base::disk;
use section::base::ids::{CommitId, FsId};
use section::base::path::RESERVED;
use section::base::text::some_of;
use section::client::Client;
use section::client::home::Home;
use section::client::mounts::{Mode, MountRecord};
use section::records::Materialization;
use section::workcopy::WorkingCopy;
use section::{Code, Error, Result};

use crate::daemon::NO_FUSE;
use crate::handle::Handle;
use crate::launch::{lock_attachment, start_daemon};
use crate::mount_points::{self, unusable};
use crate::socket::client::{DaemonClient, Failure};
use crate::socket::protocol::Message;

pub struct AttachOptions {
    /// This is absolute, with no symlink in it.
    pub root: PathBuf,
    pub at: Option<CommitId>,
    pub config: Option<PathBuf>,
    /// The default is FUSE, where it works.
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

/// Decides by names first, so that no dead mount is ever touched.
fn check_root(client: &Client, record: &MountRecord, is_returning: bool) -> Result<()> {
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

/// Returns the record, the head, and how far the head is materialized.
fn new_record(
    client: &Client,
    fs: FsId,
    config: Option<PathBuf>,
) -> Result<(MountRecord, Option<CommitId>, Materialization)> {
    let ticket = client.call(PrepareAttach(fs))?;
    Ok((MountRecord::unattached(client, fs, &ticket, config), ticket.head, ticket.materialization))
}

/// Returns the client's working copy as it is, or else a new one at the head that is attached nowhere.
pub fn find_or_create(client: &Client, fs: FsId, config: Option<PathBuf>) -> Result<MountRecord> {
    let (record, head, _) = new_record(client, fs, config)?;
    let state_dir = record.state_dir(&client.home);
    let _lock = lock_attachment(&state_dir)?;
    if let Some(earlier) = MountRecord::load(&state_dir)? {
        return Ok(earlier);
    }
    WorkingCopy::open(&client.home, record.clone(), head)?;
    record.save(&client.home)?;
    Ok(record)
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
    check_root(client, &record, is_returning)?;

    let lock = lock_attachment(&state_dir)?;
    let earlier = MountRecord::load(&state_dir)?;
    let mounted = earlier.as_ref().filter(|earlier| earlier.attached);
    let mut base = record.at.or(head);
    if mounted != Some(&record) || has_daemon_of_other_version(home, &record)? {
        if !is_returning && mounted.is_none_or(|it| it.local_root != record.local_root || it.mode == Mode::Copy) {
            mount_points::clear_dead(&record.local_root)?;
            mount_points::prepare(&record.local_root)?;
        }
        if let Some(mounted) = mounted {
            stop_daemon(home, mounted)?;
        }
        if let Err(error) = record.save(home).and_then(|()| start_daemon(home, &record, base)) {
            // The earlier record is put back, and its mount returns with the next command there.
            match &earlier {
                Some(earlier) => earlier.save(home)?,
                None => disk::remove_tree(&state_dir)?,
            }
            return Err(error);
        }
    }
    drop(lock);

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
                    handle.perform(Sync)?;
                    status = handle.perform(Status)?;
                }
                base = status.base_commit_id;
                resumed = Some(status).filter(|status| status.dirty);
            }
        }
    }
    let hold = |snapshot| client.call(HoldSnapshot { fs, name: record.hold_name(snapshot), snapshot });
    record.at.map(hold).transpose().inspect_err(|_| _ = detach(home, &record))?;
    let credential =
        client.call(Attached { fs, mount_id: record.mount_id(), base }).inspect_err(|_| _ = detach(home, &record))?;
    let moved_from = mounted.map(|mounted| mounted.local_root.clone()).filter(|old| *old != record.local_root);
    Ok(Attachment { record, base, resumed, moved_from, no_fuse: None, materialization, credential })
}

/// Uncommitted work stays in the home, and returns with the next attach.
pub fn detach(home: &Home, record: &MountRecord) -> Result<()> {
    let state_dir = record.state_dir(home);
    let _lock = lock_attachment(&state_dir)?;
    stop_daemon(home, record)?;
    match record.at {
        Some(at) => {
            // With the authority away, the hold stays until `section snapshot drop`.
            let release = ReleaseSnapshot { fs: record.fs_id, name: record.hold_name(at) };
            if let Err(error) = record.connect(home).and_then(|client| client.call(release)) {
                tracing::debug!("a snapshot may stay held: {error}");
            }
            disk::remove_tree(&state_dir)
        }
        None => MountRecord { attached: false, ..record.clone() }.save(home),
    }
}

/// Returns `None` if no daemon is running.
fn find_daemon(home: &Home, record: &MountRecord) -> Result<Option<DaemonClient>> {
    match DaemonClient::connect_to_any_version(&record.state_dir(home), &record.local_root) {
        Ok(daemon) => Ok(Some(daemon)),
        Err(Failure::Gone(_)) => Ok(None),
        Err(Failure::Unusable(error)) => Err(error),
    }
}

fn has_daemon_of_other_version(home: &Home, record: &MountRecord) -> Result<bool> {
    Ok(find_daemon(home, record)?.is_some_and(|daemon| !daemon.is_same_version()))
}

/// A shell that merely stands in the mount does not keep it. A program that could still write to it does.
fn unmount(daemon: &mut DaemonClient, root: &Path) -> Result<()> {
    match daemon.is_mounted() {
        Ok(true) => {}
        Ok(false) | Err(Failure::Gone(_)) => return Ok(()),
        Err(Failure::Unusable(error)) => return Err(error),
    }
    let writers = mount_points::writers(root);
    if !writers.is_empty() {
        let message = format!("files in {} are open for writing, by process {}", root.display(), some_of(&writers));
        return Err(Error::new(Code::MountBusy, message).with("pids", writers).next("close them, then try again"));
    }
    daemon.barrier()?;
    mount_points::unmount_lazily(root)
}

/// Unmounts the working copy, and waits until its daemon, of whichever version, has exited.
fn stop_daemon(home: &Home, record: &MountRecord) -> Result<()> {
    let root = &record.local_root;
    let mut daemon = find_daemon(home, record)?;
    if daemon.is_none() && record.mode == Mode::Copy && root.exists() {
        // Only a daemon takes in what changed meanwhile. Failing that, the files are still in the directory.
        start_daemon(home, record, None).unwrap_or_else(|error| tracing::warn!("{error}"));
        daemon = find_daemon(home, record)?;
    }
    let mut last_sync = Ok(());
    if let Some(daemon) = &mut daemon {
        if record.mode == Mode::Fuse {
            unmount(daemon, root)?;
        }
        // With no one left in the mount the daemon is stopping by itself, and may not answer.
        last_sync = daemon.exchange(&Message::Stop).unwrap_or(Ok(()));
    }
    if section::workcopy::take_ownership(&record.state_dir(home), Duration::from_secs(120))?.is_none() {
        let message = format!("the daemon of {} has not stopped yet", root.display());
        return Err(Error::new(Code::MountBusy, message).next("try again"));
    }
    mount_points::clear_dead(root)?;
    last_sync
}
