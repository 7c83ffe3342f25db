//! A backing source in a directory. This file stores its records and objects, and `checkout` has its plain files.

mod checkout;
mod displace;
mod drift;
pub(crate) mod exchange;
mod folder;
mod materialize;
mod progress_log;
mod removal;
mod reuse;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::RenameFlags;
use nix::sys::stat::SFlag;
use parking_lot::Mutex;

pub(crate) use self::checkout::import;
use super::{Durability, Fence, RECORDS, Storage};
use crate::base::beneath::{Dir, errno, file_type};
use crate::base::disk::{self, if_exists};
use crate::base::error::Context;
use crate::base::failpoint::failpoint;
use crate::base::ids::random_bytes;
use crate::base::limits;
use crate::base::path::{RESERVED, TEMPORARY, split};
use crate::base::scratch::Freed;
use crate::base::time::{self, Millis};
use crate::store::files::{INDEXES, ObjectFile, ObjectFiles, PACKS};
use crate::{Code, Error, Result};

const RECORD_DIRS: [&str; 8] = ["commits", "events", "grants", "heads", INDEXES, "locks/head", "policy", PACKS];
const FENCE: &str = "locks/writer";
const KEPT_OPEN: Duration = Duration::from_millis(20);
const OPEN_FILES: usize = 16;

pub(crate) struct Directory {
    root: PathBuf,
    records_elsewhere: Option<PathBuf>,
    /// The files of the store that were read last, and when each was opened. A walk reads them thousands of times.
    open_files: Mutex<Vec<(ObjectFile, Instant, Arc<File>)>>,
}

impl Directory {
    pub(crate) fn new(root: PathBuf, records_elsewhere: Option<PathBuf>) -> Self {
        Self { root, records_elsewhere, open_files: Mutex::default() }
    }

    fn root_dir(&self) -> Result<Dir> {
        Dir::open(&self.root).at(&self.root)
    }

    fn records_path(&self) -> PathBuf {
        self.records_elsewhere.clone().unwrap_or_else(|| self.root.join(RECORDS))
    }

    /// Runs `work` on the directory of records, and names `key` in any failure.
    fn in_records<T>(&self, key: &str, work: impl FnOnce(Dir) -> io::Result<T>) -> Result<T> {
        let records = match &self.records_elsewhere {
            Some(path) => Dir::open(path),
            None => Dir::open(&self.root).and_then(|root| root.dir(RECORDS)),
        };
        let records = records.map_err(|cause| {
            Error::malformed(format!("{} cannot be opened: {cause}", self.records_path().display()))
                .next("put the backing source back, or restore it from a backup")
        })?;
        work(records).map_err(|cause| Error::io(self.records_path().join(key).display(), cause))
    }

    /// Fills a temporary file and renames it to `key`, so that no reader sees part of one.
    fn install(&self, key: &str, how: RenameFlags, fill: impl FnOnce(&Dir, &str) -> io::Result<()>) -> Result<Dir> {
        self.in_records(key, |records| {
            let (parent, name) = split(key);
            let (dir, temporary) =
                (records.make_dirs(parent)?, format!("{TEMPORARY}{}", hex::encode(random_bytes::<8>())));
            let installed = fill(&dir, &temporary).and_then(|()| dir.rename(&temporary, &dir, name, how));
            // Renaming onto another link of the same file succeeds and leaves both names.
            dir.unlink(&temporary)?;
            installed?;
            Ok(dir)
        })
    }

    fn put_record(&self, key: &str, bytes: &[u8], how: RenameFlags, durability: Durability) -> Result<()> {
        let dir = self.install(key, how, |dir, name| {
            let mut file = dir.create(name, 0o666)?;
            file.write_all(bytes)?;
            if durability == Durability::Lazy { Ok(()) } else { file.sync_all() }
        })?;
        if durability == Durability::Synced { dir.sync().at(self.records_path()) } else { Ok(()) }
    }

    fn claim_root(&self) -> Result<()> {
        fs::create_dir_all(&self.root).at(&self.root)?;
        // Empty record directories alone are what a creation leaves when it is killed at its very start.
        let is_bare = self.root_dir()?.names().at(&self.root)?.iter().all(|name| name == RESERVED.as_bytes());
        if !is_bare
            || self.records_path().join(crate::records::key::FS).exists()
            || self.records_path().join(FENCE).exists()
        {
            return Err(Error::new(Code::NameTaken, format!("{} already holds files", self.root.display()))
                .next("choose another name, or govern that directory with `section init`"));
        }
        self.root_dir()?.make_dirs(RECORDS).map(drop).at(&self.root)
    }

    /// A file is kept open only briefly, so that one which was deleted or put back is noticed soon.
    fn open_object(&self, file: ObjectFile) -> Result<Arc<File>> {
        let mut kept = self.open_files.lock();
        kept.retain(|(_, since, _)| since.elapsed() < KEPT_OPEN);
        if let Some((.., open)) = kept.iter().find(|(other, ..)| *other == file) {
            return Ok(open.clone());
        }
        drop(kept);
        let key = file.key();
        let open =
            Arc::new(self.in_records(&key, |records| if_exists(records.file(&key)))?.ok_or_else(|| file.missing())?);
        let mut kept = self.open_files.lock();
        if kept.len() < OPEN_FILES {
            kept.push((file, Instant::now(), open.clone()));
        }
        Ok(open)
    }
}

impl ObjectFiles for Directory {
    fn read_range(&self, file: ObjectFile, offset: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        match disk::read_with_neighbours(&*self.open_object(file)?, &mut bytes, offset) {
            Ok(()) => Ok(bytes),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(file.damaged()),
            Err(error) => Err(Error::io(self.records_path().join(file.key()).display(), error)),
        }
    }

    fn record_size(&self, key: &str) -> Result<Option<u64>> {
        Ok(self.in_records(key, |records| records.stat(key.as_bytes()))?.map(|stat| stat.st_size as u64))
    }

    fn list_records(&self, dir: &str) -> Result<Vec<String>> {
        let names = self.in_records(dir, |records| if_exists(records.dir(dir).and_then(|dir| dir.names())))?;
        let names = names.into_iter().flatten().filter_map(|name| String::from_utf8(name).ok());
        Ok(names.filter(|name| !name.starts_with(TEMPORARY)).map(|name| format!("{dir}/{name}")).collect())
    }
}

/// A `flock` lasts as long as its holder, however long that is paused.
impl Fence for File {
    fn is_held(&self) -> bool {
        true
    }
}

impl Storage for Directory {
    fn initialize(&self) -> Result<Vec<String>> {
        match &self.records_elsewhere {
            Some(records) => disk::create_private_dir(records)?,
            None => self.claim_root()?,
        }
        self.in_records("", |records| {
            RECORD_DIRS.iter().try_for_each(|dir| records.make_dirs(dir)?.sync())?;
            records.dir("locks")?.sync()
        })?;
        for dir in self.records_path().ancestors().take(5) {
            // A directory that cannot be read is not one that was made here.
            if let Ok(opened) = File::open(dir) {
                opened.sync_all().at(dir)?;
            }
        }
        Ok(Vec::new())
    }

    fn destroy(&self) -> Result<()> {
        disk::remove_tree(self.records_elsewhere.as_ref().unwrap_or(&self.root))
    }

    fn fence(
        &self,
        timeout: Duration,
        _: &dyn Fn() -> Result<Option<Box<dyn Fence>>>,
    ) -> Result<Option<Box<dyn Fence>>> {
        self.in_records(FENCE, |records| {
            let (parent, name) = split(FENCE);
            let file = match if_exists(records.file(FENCE))? {
                Some(file) => file,
                None => records.make_dirs(parent)?.create(name, 0o666).or_else(|_| records.file(FENCE))?,
            };
            Ok(disk::lock(file, timeout)?.map(|held| Box::new(held) as Box<dyn Fence>))
        })
    }

    fn keeps_paused_writers_out(&self) -> bool {
        true
    }

    fn read_record(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.in_records(key, |records| {
            let Some(mut file) = if_exists(records.file(key))? else { return Ok(None) };
            limits::check_record(key, file.metadata()?.len())?;
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes).map(|_| Some(bytes))
        })
    }

    fn record_stamp(&self, key: &str) -> Result<Option<String>> {
        let stat = self.in_records(key, |records| records.stat(key.as_bytes()))?;
        Ok(stat.map(|it| format!("{}-{}-{}.{}", it.st_ino, it.st_size, it.st_ctime, it.st_ctime_nsec)))
    }

    fn sweep(&self) -> Result<Freed> {
        let mut freed = Freed::default();
        for name in RECORD_DIRS.into_iter().chain(["", "cache"]) {
            // These are written without the fence, so a young one may be in use.
            let min_age = if matches!(name, "events" | "grants" | "policy") { 60_000 } else { Millis::MIN };
            self.in_records(name, |records| {
                let Some(dir) = records.dir_if_real(name)? else { return Ok(()) };
                for name in dir
                    .names()?
                    .iter()
                    .filter_map(|name| str::from_utf8(name).ok())
                    .filter(|name| name.starts_with(TEMPORARY))
                {
                    if let Some(stat) =
                        dir.stat(name.as_bytes())?.filter(|stat| time::now() - stat.st_mtime * 1000 > min_age)
                    {
                        dir.unlink(name)?;
                        freed.note(stat.st_size as u64);
                    }
                }
                Ok(())
            })?;
        }
        Ok(freed)
    }

    fn write_record(&self, key: &str, bytes: &[u8], durability: Durability) -> Result<()> {
        self.put_record(key, bytes, RenameFlags::empty(), durability)
    }

    fn create_record(&self, key: &str, bytes: &[u8]) -> Result<bool> {
        match self.put_record(key, bytes, RenameFlags::RENAME_NOREPLACE, Durability::Lazy) {
            Ok(()) => Ok(true),
            Err(error) if error.os_error() == Some(Errno::EEXIST as i32) => Ok(false),
            Err(error) => Err(error),
        }
    }

    fn delete_record(&self, key: &str) -> Result<()> {
        let (parent, name) = split(key);
        self.in_records(key, |records| if_exists(records.dir(parent))?.map_or(Ok(()), |dir| dir.unlink(name)))
    }

    fn open_record(&self, key: &str) -> Result<Option<Box<dyn Read>>> {
        self.in_records(key, |records| {
            let is_file = records.stat(key.as_bytes())?.is_some_and(|stat| file_type(&stat) == SFlag::S_IFREG);
            is_file.then(|| Ok(Box::new(records.file(key)?) as Box<dyn Read>)).transpose()
        })
    }

    fn list_beneath(&self, dir: &str) -> Result<Vec<String>> {
        let (records, mut keys, mut dirs) = (self.records_path(), Vec::new(), vec![dir.to_owned()]);
        while let Some(dir) = dirs.pop() {
            let path = records.join(&dir);
            for entry in if_exists(fs::read_dir(&path)).at(&path)?.into_iter().flatten() {
                let entry = entry.at(&path)?;
                let found = if entry.file_type().at(entry.path())?.is_dir() { &mut dirs } else { &mut keys };
                found.push(format!("{dir}/{}", entry.file_name().display()));
            }
        }
        keys.sort();
        Ok(keys)
    }

    fn sync_deletions(&self) -> Result<()> {
        self.in_records("", |records| records.sync_filesystem())
    }

    fn forget_cached(&self) {
        self.open_files.lock().clear();
    }

    fn put_object(&self, file: ObjectFile, staged: &Path) -> Result<()> {
        let put =
            |dir: &Dir, name: &str| link_or_copy(staged, dir, name).inspect(|()| failpoint("commit.object_ready"));
        self.install(&file.key(), RenameFlags::empty(), put).map(drop)
    }

    /// All are set going before any is waited for, so that they share the disk's round trips and its journal's commit.
    fn sync_records(&self, keys: &[String]) -> Result<()> {
        self.in_records("", |records| {
            for keys in keys.chunks(OPEN_FILES) {
                let files = keys.iter().map(|key| records.file(key)).collect::<io::Result<Vec<_>>>()?;
                files.iter().for_each(disk::start_sync);
                files.iter().try_for_each(File::sync_all)?;
            }
            for dir in keys.iter().map(|key| split(key).0).collect::<BTreeSet<_>>() {
                records.dir(dir)?.sync()?;
            }
            Ok(())
        })
    }
}

/// Staged files never change, so on one filesystem the store can share them.
fn link_or_copy(staged: &Path, dir: &Dir, name: &str) -> io::Result<()> {
    match dir.link_from(staged, name) {
        Err(error) if matches!(errno(&error), Errno::EXDEV | Errno::EPERM) => {
            io::copy(&mut File::open(staged)?, &mut dir.create(name, 0o600)?).map(drop)
        }
        linked => linked,
    }
}
