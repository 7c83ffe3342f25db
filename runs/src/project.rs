//! Projects: governing a directory in place, and adopting the edits that are made directly in it.

use std::path::{Path, PathBuf};

use section::api::{Backing, FinishCommit, GetFsState, ListBackingDirs, ListFs, MoveProject, MovedProject, NewFs};
use section::base::disk;
use section::base::error::NOTES;
use section::base::ids::FsId;
use section::base::text::{check_name, is_name_char};
use section::client::{Client, Imported};
use section::source::{NO_PROGRESS, OutsideEdits, Progress, ScanOptions};
use section::{Code, Error, Result};

use crate::git::scan_options;
use crate::notice::{Notice, Notify};

/// Returns the directory that `init` governs as this FS, if there is one.
pub fn directory_of(client: &Client, fs: FsId) -> Result<Option<PathBuf>> {
    Ok(client.call(ListBackingDirs)?.into_iter().find(|it| it.fs == fs && it.taken_over).map(|it| it.root))
}

/// Makes a valid name of any text, or else returns `fallback`.
pub fn name_from(text: &str, fallback: &str) -> String {
    let plain: String = text.chars().map(|c| if is_name_char(c) { c } else { '-' }).take(56).collect();
    let name = plain.trim_matches(|c: char| !c.is_ascii_alphanumeric());
    if check_name("", name).is_ok() { name } else { fallback }.to_owned()
}

fn check_ungoverned(client: &Client, dir: &Path) -> Result<()> {
    if let Some(known) = client.call(ListBackingDirs)?.into_iter().find(|source| source.root == dir) {
        let name = client.call(GetFsState(known.fs))?.summary.record.name;
        return Err(Error::new(Code::NameTaken, format!("{} is governed already, as {name}", dir.display()))
            .with("fs_id", known.fs)
            .next("`section fs drift .` lists what changed there since the last commit"));
    }
    check_apart(client, dir)
}

fn check_apart(client: &Client, dir: &Path) -> Result<()> {
    let overlaps = |other: &Path| disk::overlap(dir, other);
    if overlaps(client.home.dir()) || client.home.mounts()?.iter().any(|it| it.attached && overlaps(&it.local_root)) {
        return Err(Error::invalid(format!("{} overlaps a working copy or Section's own state", dir.display()))
            .next("name another directory"));
    }
    Ok(())
}

/// Makes `dir`, which is a canonical path, the backing source of a new FS. The default name is the directory's.
pub fn init(
    client: &Client,
    dir: &Path,
    name: Option<&str>,
    no_ignore: bool,
    progress: Progress<'_>,
) -> Result<(NewFs, Imported)> {
    check_ungoverned(client, dir)?;
    let options = scan_options(dir, no_ignore)?;
    let create = |name: &str| client.create(name, Backing::TakeOver(dir.to_owned()), None, &options, progress);
    if let Some(name) = name {
        return create(name);
    }
    // Two projects often have directories of one name, so a number is added until the name is free.
    let stem = name_from(&dir.file_name().unwrap_or_default().to_string_lossy(), "project");
    let taken: Vec<String> = client.call(ListFs)?.into_iter().map(|fs| fs.record.name).collect();
    let (mut name, mut number) = (stem.clone(), 1);
    loop {
        if !taken.contains(&name) {
            match create(&name) {
                Err(error) if error.code() == Code::NameTaken => {}
                outcome => return outcome,
            }
        }
        number += 1;
        name = format!("{stem}-{number}");
    }
}

/// Makes `dir`, which is absolute and has no symlink in it, the project's directory.
pub fn move_to(client: &Client, fs: FsId, dir: PathBuf, force: bool) -> Result<MovedProject> {
    if dir.to_str().is_none() {
        return Err(Error::invalid(format!("{} cannot be used: its path is not UTF-8", dir.display()))
            .next("name another directory"));
    }
    check_apart(client, &dir)?;
    client.call(MoveProject { fs, to: dir, force })
}

/// Finishes a commit that was interrupted, if the agent may, and returns the outside edits that this met.
/// A failure is only reported, since the operation that follows finds out by itself whether it can go on.
pub fn finish_interrupted_commit(client: &Client, fs: FsId, notify: Notify<'_>) -> OutsideEdits {
    match client.call(FinishCommit(fs)) {
        Ok(finished) => {
            notify(Notice::CommitFinished(&finished.outside));
            finished.outside
        }
        Err(error) => {
            if error.code() == Code::MaterializationFailed || error.detail(NOTES).is_some() {
                notify(Notice::CommitNotFinished(&error));
            }
            OutsideEdits::default()
        }
    }
}

/// Commits the edits that were made directly in the project. An agent that may not commit them works from the head.
pub(crate) fn adopt_outside_edits(client: &Client, fs: FsId, project: &Path, notify: Notify<'_>) -> Result<()> {
    if !project.is_dir() {
        let name = client.call(GetFsState(fs)).map_or_else(|_| fs.to_string(), |state| state.summary.record.name);
        return Err(Error::new(Code::IoError, format!("the project is no longer at {}", project.display()))
            .next(format!("say where it is with `section fs move {name} DIR`, or run `section fs remove {name}`")));
    }
    finish_interrupted_commit(client, fs, notify);
    let options = ScanOptions { withhold: client.last_ignored(fs)?, ..scan_options(project, false)? };
    let adopt = || client.adopt(fs, "Adopt edits made in the project", &options, NO_PROGRESS);
    let outcome = match adopt() {
        // Runs that start together find the same edits, and all but one are too late.
        Err(error) if matches!(error.code(), Code::StaleBase | Code::EmptyCommit | Code::RemoteDrift) => adopt(),
        outcome => outcome,
    };
    let adopted = match outcome {
        Err(error) if error.is_denial() || error.code() == Code::ReviewRequired => {
            notify(Notice::Warning(format!("edits made in the project are left out: {error}")));
            return Ok(());
        }
        outcome => outcome?,
    };
    notify(Notice::LeftOut(&adopted.left_out));
    if let Some(landed) = adopted.landed {
        notify(Notice::Adopted(&landed));
        landed.check_materialized()?;
    }
    Ok(())
}
