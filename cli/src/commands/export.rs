//! `section fs export`.

use std::ffi::OsStr;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use clap::Args;
use section::base::disk::if_exists;
use section::base::error::Context;
use section::base::text::{count, printable};
use section::client::mounts::MountRecord;
use section::workcopy::verbs::{ExportSource, ListExport, ReadLocal};
use section::{Code, Error, Result};
use section_mountd::Handle;
use serde_json::json;

use crate::app::App;
use crate::comparison::from_hex;
use crate::place;

#[derive(Args)]
pub struct Export {
    /// A new or empty directory
    dest: PathBuf,
    /// The working copy, by its FS or by where it is or was attached [default: the one here, or your only one]
    #[arg(long, value_name = "FS|DIR")]
    from: Option<String>,
}

impl Export {
    /// Goes by the mount store alone, so that it works with no mount and no grant.
    fn find_copy<'a>(&self, app: &'a App) -> Result<&'a MountRecord> {
        let word = self.from.as_deref();
        let path = app.resolve(Path::new(word.unwrap_or(".")))?;
        let copies = || app.mounts.iter().filter(|copy| copy.at.is_none());
        let named = |copy: &&MountRecord| word.is_some_and(|word| copy.is_of(word));
        let here = place::copy_around(&path, &app.mounts)
            .or_else(|| copies().find(|copy| path.starts_with(&copy.local_root) && app.check_own(copy).is_ok()));
        if let Some(copy) =
            here.filter(|_| word.is_none_or(|word| app.spells_a_path(word)) && !copies().any(|copy| named(&copy)))
        {
            return app.check_own(copy).map(|()| copy);
        }
        let login = app.client()?.login;
        let own: Vec<_> = copies()
            .filter(|copy| copy.installation_id == login.installation_id && (word.is_none() || named(copy)))
            .collect();
        match own[..] {
            [only] => Ok(only),
            [] => Err(Error::new(Code::NotAttached, format!("{} has no such working copy", login.name))
                .next("check `--as` and `--from`")),
            _ => Err(Error::invalid(format!("{} has {} working copies", login.name, own.len()))
                .next("choose one with `--from FS`")),
        }
    }

    pub fn run(self, app: &App) -> Result<()> {
        let (copy, dest) = (self.find_copy(app)?, app.resolve(&self.dest)?);
        let is_used = if_exists(fs::read_dir(&dest))
            .map_or(true, |entries| entries.is_some_and(|mut entries| entries.next().is_some()));
        if is_used || (copy.attached && dest.starts_with(&copy.local_root)) {
            return Err(Error::invalid(format!("{} holds files, or lies inside the working copy", dest.display()))
                .next("name a new or empty directory outside the working copy"));
        }
        let mut handle = Handle::open_quietly(&app.home, copy)?;
        let items = handle.perform(ListExport)?;
        fs::create_dir_all(&dest).at(&dest)?;
        let (mut exported, mut deleted, mut unreadable) = (Vec::new(), Vec::new(), Vec::new());
        for item in items {
            let (name, to) = (printable(&item.path), dest.join(OsStr::from_bytes(&item.path)));
            if matches!(item.source, ExportSource::Deleted) {
                deleted.push(name);
                continue;
            }
            match write(app, copy, &mut handle, item.source, &to).at(&to) {
                Ok(()) => exported.push(name),
                Err(error) if error.is_denial() || error.code() == Code::ServiceUnavailable => {
                    fs::remove_file(&to).at(&to).map(|()| unreadable.push(name))?
                }
                Err(error) => return Err(error),
            }
        }
        let report = json!({ "dest": dest.to_string_lossy(), "exported": exported, "deleted": deleted, "unreadable": unreadable });
        app.out.print(&report, |text| {
            text.line(format_args!("Exported {} to {}", count(exported.len(), "path"), dest.display()));
            for (paths, why) in [
                (&deleted, "Deleted in the working copy:"),
                (&unreadable, "Only moved, and not to be had from the authority:"),
            ] {
                paths.first().into_iter().for_each(|_| text.line(why));
                text.some(paths, 20, |text, path| text.line(format_args!("  {path}")));
            }
        })
    }
}

fn write(app: &App, copy: &MountRecord, handle: &mut Handle, source: ExportSource, to: &Path) -> io::Result<()> {
    let create = |executable| {
        OpenOptions::new().write(true).create_new(true).mode(if executable { 0o777 } else { 0o666 }).open(to)
    };
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    match source {
        ExportSource::Deleted => Ok(()),
        ExportSource::Dir => fs::create_dir_all(to),
        ExportSource::Symlink(target) => std::os::unix::fs::symlink(OsStr::from_bytes(&target), to),
        ExportSource::Committed { at, size, executable } => {
            Ok(copy.connect(&app.home)?.copy_file(copy.fs_id, &at, size, &mut create(executable)?)?)
        }
        ExportSource::Local { ino, size, executable } => {
            let (mut file, mut offset) = (create(executable)?, 0);
            while offset < size {
                let part = from_hex(handle.perform(ReadLocal { ino, offset })?)?;
                offset = if part.is_empty() { size } else { offset + part.len() as u64 };
                file.write_all(&part)?;
            }
            Ok(())
        }
    }
}
