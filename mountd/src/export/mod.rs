//! Copying a working copy's uncommitted files out, as plain files.

mod partial;
mod tree;

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::fcntl::{AtFlags, OFlag, openat, readlinkat};
use nix::sys::stat::{Mode, SFlag, fstatat};
use nix::unistd::{UnlinkatFlags, symlinkat, unlinkat};
use section::api::working_copy::{ExportSource, ListExport, ReadLocal};
use section::base::beneath::{file_type, is_executable};
use section::base::disk::if_exists;
use section::base::error::Context;
use section::base::path::{is_git_dir, join_bytes};
use section::base::sparse;
use section::base::text::{count, printable, some_of};
use section::client::home::Home;
use section::client::mounts::MountRecord;
use section::{Code, Error, Result};
use serde::Serialize;

use self::partial::PartialFile;
use self::tree::{Tree, split};
use crate::handle::Handle;

fn is_new_or_empty(dir: &Path) -> bool {
    match if_exists(fs::read_dir(dir)) {
        Ok(Some(mut entries)) => entries.next().is_none(),
        Ok(None) => true,
        Err(_) => false,
    }
}

/// This needs no mount and no grant. `dest` is absolute, and is a new or empty directory.
pub fn export(home: &Home, copy: &MountRecord, dest: &Path) -> Result<ExportReport> {
    // The name is checked first, because looking into a mount whose daemon is stopped would hang.
    if (copy.attached && dest.starts_with(&copy.local_root)) || !is_new_or_empty(dest) {
        return Err(Error::invalid(format!("{} holds files, or lies inside the working copy", dest.display()))
            .next("name a new or empty directory outside the working copy"));
    }
    let mut handle = Handle::open_without_mounting(home, copy)?;
    let list = handle.perform(ListExport)?;
    fs::create_dir_all(dest).at(dest)?;
    let report = ExportReport {
        dest: dest.to_string_lossy().into_owned(),
        unreadable: list.unlisted.iter().map(printable).collect(),
        incomplete: list.incomplete.iter().map(printable).collect(),
        ignored: list.ignored.iter().map(printable).collect(),
        withheld_count: list.withheld_count,
        ..ExportReport::default()
    };
    let taken = list.items.iter().map(|item| &item.path).chain(&list.on_disk).map(|path| path.to_vec()).collect();
    let mut exporter =
        Exporter { home, copy, handle, dest: Tree::open(dest).at(dest)?, taken, report, failed: Vec::new() };
    for item in list.items {
        exporter.export_item(&item.path, item.source);
    }
    if !list.on_disk.is_empty() {
        let directory = Tree::open(&copy.local_root).at(&copy.local_root)?;
        exporter.export_from_disk(&directory, list.on_disk.into_iter().rev().map(Vec::from).collect());
    }
    exporter.finish()
}

/// Every uncommitted path is in one of these lists, or beneath a directory that is.
#[derive(Default, Serialize)]
pub struct ExportReport {
    pub dest: String,
    pub exported: Vec<String>,
    pub deleted: Vec<String>,
    /// Committed content that was only moved, and that the authority would not give.
    pub unreadable: Vec<String>,
    /// Large files that were changed in part, and whose other bytes the authority would not give.
    pub partial: Vec<PartialFile>,
    pub incomplete: Vec<String>,
    pub ignored: Vec<String>,
    pub withheld_count: usize,
}

/// A path that fails does not stop the others from getting out.
struct Exporter<'a> {
    home: &'a Home,
    copy: &'a MountRecord,
    handle: Handle,
    dest: Tree,
    /// These paths are in the export, or will be.
    taken: HashSet<Vec<u8>>,
    report: ExportReport,
    failed: Vec<(String, Error)>,
}

impl Exporter<'_> {
    fn export_item(&mut self, path: &[u8], source: ExportSource) {
        let name = printable(path);
        let written = match source {
            ExportSource::Deleted => return self.report.deleted.push(name),
            ExportSource::Dir => self.dest.make_dirs(path).map(drop),
            ExportSource::Symlink(ref target) => write_symlink(&self.dest, path, target),
            ExportSource::Committed { ref at, size, executable } => {
                write_sparse(&self.dest, path, executable, |file| {
                    Ok(self.copy.connect(self.home)?.copy_file(self.copy.fs_id, at, size, file)?)
                })
            }
            ExportSource::Local { ino, size, executable, .. } => write_sparse(&self.dest, path, executable, |file| {
                let mut offset = 0;
                while offset < size {
                    let part = self.handle.perform(ReadLocal { ino, offset, written_only: false })?.0;
                    if part.is_empty() {
                        // The mount is live, and the file has been cut short since it was listed.
                        break;
                    }
                    file.write_all(&part)?;
                    offset += part.len() as u64;
                }
                Ok(())
            }),
        };
        let Err(error) = written.at(&name) else { return self.report.exported.push(name) };
        let is_refused = error.is_denial() || error.code() == Code::ServiceUnavailable;
        match source {
            ExportSource::Committed { .. } if is_refused => self.report.unreadable.push(name),
            // What was written gets out whatever kept the rest from being read.
            ExportSource::Local { ino, size, committed: Some(parts), .. } => {
                match self.export_partial(path, ino, size, &parts).at(&name) {
                    Ok(()) if is_refused => {}
                    outcome => self.failed.push((name, outcome.err().unwrap_or(error))),
                }
            }
            _ => self.failed.push((name, error)),
        }
    }

    /// Copies paths from a copy-mode directory, with all that lies beneath them. No ignore rule applies here.
    fn export_from_disk(&mut self, directory: &Tree, mut waiting: Vec<Vec<u8>>) {
        while let Some(path) = waiting.pop() {
            let name = printable(&path);
            match copy_entry(directory, &self.dest, &path, &mut waiting).at(&name) {
                Ok(true) => self.report.exported.push(name),
                Ok(false) => self.report.ignored.push(name),
                Err(error) => self.failed.push((name, error)),
            }
        }
    }

    fn finish(self) -> Result<ExportReport> {
        // A path can have come from the table and then again from the directory.
        let (mut report, mut seen) = (self.report, HashSet::new());
        report.exported.retain(|path| seen.insert(path.clone()));
        let exported = format!("{} to {}", count(report.exported.len(), "path"), report.dest);
        if let Some((_, cause)) = self.failed.first() {
            let paths: Vec<&String> = self.failed.iter().map(|(path, _)| path).collect();
            let message = format!("exported {exported}, but not {} ({cause})", some_of(&paths));
            return Err(Error::new(cause.code(), message)
                .with("paths", &paths)
                .with("report", &report)
                .next(format!("{}, into a new directory", cause.next_step())));
        }
        Ok(report)
    }
}

/// Returns whether the entry was copied, which `.git` and special files are not.
/// A directory's children are added to `waiting`.
fn copy_entry(from: &Tree, to: &Tree, path: &[u8], waiting: &mut Vec<Vec<u8>>) -> io::Result<bool> {
    let (above, name) = split(path);
    let dir = from.dir(above)?;
    let stat = fstatat(&dir, name, AtFlags::AT_SYMLINK_NOFOLLOW)?;
    // The directory is live, so a FIFO or a symlink may have taken the name by now.
    let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
    match file_type(&stat) {
        _ if is_git_dir(name) => return Ok(false),
        SFlag::S_IFDIR => {
            let mut listing = nix::dir::Dir::openat(&dir, name, flags | OFlag::O_DIRECTORY, Mode::empty())?;
            to.make_dirs(path)?;
            for entry in listing.iter() {
                let entry = entry?;
                let child = entry.file_name().to_bytes();
                if child != b"." && child != b".." {
                    waiting.push(join_bytes(path, child));
                }
            }
        }
        SFlag::S_IFLNK => write_symlink(to, path, readlinkat(&dir, name)?.as_bytes())?,
        SFlag::S_IFREG => {
            let mut source =
                io::BufReader::with_capacity(1 << 18, File::from(openat(&dir, name, flags, Mode::empty())?));
            write_sparse(to, path, is_executable(&stat), |file| io::copy(&mut source, file).map(drop))?;
        }
        _ => return Ok(false),
    }
    Ok(true)
}

/// Opens the directory that is to hold `path`. What is in the directory of a copy replaces the table's older version.
fn clear_name<'a>(dest: &Tree, path: &'a [u8]) -> io::Result<(OwnedFd, &'a [u8])> {
    let (above, name) = split(path);
    let dir = dest.make_dirs(above)?;
    if_exists(unlinkat(&dir, name, UnlinkatFlags::NoRemoveDir))?;
    Ok((dir, name))
}

fn write_symlink(dest: &Tree, path: &[u8], target: &[u8]) -> io::Result<()> {
    let (dir, name) = clear_name(dest, path)?;
    Ok(symlinkat(target, &dir, name)?)
}

fn write_sparse(
    dest: &Tree,
    path: &[u8],
    executable: bool,
    fill: impl FnOnce(&mut dyn io::Write) -> io::Result<()>,
) -> io::Result<()> {
    write_file(dest, path, executable, |file| sparse::fill(file, fill))
}

/// Leaves no file behind if `fill` fails, since a part could be taken for the whole.
fn write_file(
    dest: &Tree,
    path: &[u8],
    executable: bool,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    let (dir, name) = clear_name(dest, path)?;
    let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
    let mode = Mode::from_bits_truncate(if executable { 0o777 } else { 0o666 });
    let filled = fill(&mut File::from(openat(&dir, name, flags, mode)?));
    if filled.is_err() {
        unlinkat(&dir, name, UnlinkatFlags::NoRemoveDir)?;
    }
    filled
}
