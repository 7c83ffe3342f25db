//! Moving a project. The directory is renamed before the row changes, so a move that is cut short looks like a rename by
//! hand, and the same request finishes it.

use std::path::{Component, Path};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};

use super::resemblance::Sample;
use crate::api::{MoveProject, MovedProject};
use crate::authority::commit::FencedWriter;
use crate::authority::{Context, Handler, OpenFs, create};
use crate::base::disk::{self, if_exists};
use crate::base::error::Context as _;
use crate::base::failpoint::failpoint;
use crate::control::Mode;
use crate::control::filesystems::FsDefinition;
use crate::source::Location;
use crate::{Error, Result};

fn unusable(dir: &Path, why: impl std::fmt::Display) -> Error {
    Error::invalid(format!("{} cannot be used: {why}", dir.display())).next("name another directory")
}

/// A symlink that was left in the old place is not the project.
fn is_real_dir(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_dir())
}

fn rename(from: &Path, to: &Path) -> Result<()> {
    let by_hand = "move it yourself, then run this again";
    match renameat2(AT_FDCWD, from, AT_FDCWD, to, RenameFlags::RENAME_NOREPLACE) {
        Ok(()) => [from, to].into_iter().filter_map(Path::parent).try_for_each(disk::sync_path),
        Err(Errno::EXDEV) => Err(unusable(to, "it is on another filesystem").next(by_hand)),
        Err(Errno::ENOENT) => Err(unusable(to, "its parent does not exist").next("make the parent first")),
        Err(cause) => Err(Error::io(format!("renaming {} to {}", from.display(), to.display()), cause).next(by_hand)),
    }
}

impl MoveProject {
    fn check_is_free(&self, cx: &Context<'_>) -> Result<()> {
        let to = &self.to;
        if !to.is_absolute() || to.components().any(|part| part == Component::ParentDir) {
            return Err(unusable(to, "it is not an absolute path without `..`"));
        }
        if disk::overlap(to, cx.home) || disk::overlap(to, &cx.authority.config.path) {
            return Err(unusable(to, "it overlaps Section's own state"));
        }
        for other in cx.control().read(|tx| tx.filesystems())? {
            let root = other.definition.location.root();
            if other.definition.record.fs_id != self.fs && disk::overlap(&root, to) {
                return Err(unusable(to, format_args!("it overlaps the backing source at {}", root.display()))
                    .next("use a directory that no other FS governs"));
            }
        }
        Ok(())
    }

    /// The next run would take any other directory's files for the owner's edits, and commit them.
    fn check_is_the_project(&self, cx: &Context<'_>, fs: &OpenFs, from: &Path) -> Result<()> {
        let (to, name, sample) = (&self.to, fs.name(), Sample::of_head(cx, fs.id)?);
        if is_real_dir(from) && sample.mismatch(from)?.is_none() {
            return Err(unusable(to, format_args!("it exists, and {name} is still at {}", from.display()))
                .next("name a directory that does not exist, or pass `--force` to govern this one instead"));
        }
        match sample.mismatch(to)? {
            Some(why) => Err(unusable(to, format_args!("it does not look like {name}, since {why}"))
                .next("name the project's directory, or pass `--force` if this is it")),
            None => Ok(()),
        }
    }

    /// Says whether it renamed the directory.
    fn put_in_place(&self, cx: &Context<'_>, fs: &OpenFs, from: &Path) -> Result<bool> {
        let to = &self.to;
        match if_exists(to.symlink_metadata()).at(to)? {
            Some(found) if !found.is_dir() => Err(unusable(to, "it is not a directory")),
            Some(_) if self.force || from == to => Ok(false),
            Some(_) => self.check_is_the_project(cx, fs, from).map(|()| false),
            None if !is_real_dir(from) => {
                Err(unusable(to, format_args!("it does not exist, and the project is no longer at {}", from.display()))
                    .next(format!("name the directory where it is now, or run `section fs remove {}`", fs.name())))
            }
            None if to.starts_with(from) => Err(unusable(to, "it lies inside the project")),
            None => rename(from, to).map(|()| true),
        }
    }
}

impl Handler for MoveProject {
    fn run(self, cx: &Context<'_>) -> Result<MovedProject> {
        let fs = cx.control().read(|tx| cx.owned_fs(tx, self.fs, "move").and_then(|_| cx.open(tx, self.fs)))?;
        let (from, records) = match &fs.definition.location {
            Location::Fs { root, records: records @ Some(_) } if !cx.authority.is_service => (root, records),
            _ => {
                let message = format!("{} lies where its source profile puts it, so it cannot be moved", fs.name());
                return Err(Error::invalid(message).next("name a directory that `section init` governs"));
            }
        };
        // The fence comes first, so that no creation waits while a long commit is waited for.
        let _writer = FencedWriter::acquire(cx, &fs)?;
        let _turn = create::take_turn(cx)?;
        self.check_is_free(cx)?;
        let renamed = self.put_in_place(cx, &fs, from)?;
        failpoint("move.renamed");
        let location = Location::Fs { root: self.to.clone(), records: records.clone() };
        cx.control().run(Mode::Write, |tx| tx.redefine(&FsDefinition { location, ..tx.fs(fs.id)?.definition }))?;
        Ok(MovedProject { name: fs.name().to_owned(), from: from.clone(), to: self.to, renamed })
    }
}
