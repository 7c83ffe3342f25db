//! Turns the kernel's requests into operations on the table.
//!
//! Speed is the count of round trips. So the kernel caches everything for ever and is told when that is wrong, and opens
//! are never sent. A room gives that up, to check each use.
//!
//! The writeback cache stays off. With it the kernel forgets a file's block count at each `close`, so the next `stat`
//! is a round trip, and a warm `grep -r` takes more than twice the disk's time.
//!
//! One thread serves requests, in the order that the kernel queued them. The write barrier relies on that.

mod callbacks;
mod linger;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use crossbeam_channel::Sender;
use fuser::{FileAttr, FileType, Generation, INodeNo, ReplyEmpty, ReplyEntry};
use nix::errno::Errno;
use section::api::Usage;
use section::workcopy::WorkingCopy;
use section::workcopy::node::{Body, Ino, Node, Special};
use section::workcopy::table::{Fault, FsResult, Table};

use self::linger::Linger;
use crate::marker;
use crate::room::Room;

const FOREVER: Duration = Duration::from_secs(1 << 32);
/// Inode numbers are never used twice in one mount.
const GENERATION: Generation = Generation(0);

pub struct Adapter {
    copy: Arc<WorkingCopy>,
    state_dir: PathBuf,
    room: Option<Room>,
    /// How many times the kernel has written out pages of mapped files.
    mapped_writes: Arc<AtomicU64>,
    /// What waits on the disk or on the network is answered from other threads, so that the rest goes on.
    syncs: Workers,
    fetches: Workers,
    pub linger: Arc<Linger>,
}

struct Workers(Sender<Box<dyn FnOnce() + Send>>);

impl Workers {
    fn new(threads: usize) -> Self {
        let (jobs, queue) = crossbeam_channel::unbounded::<Box<dyn FnOnce() + Send>>();
        for queue in vec![queue; threads] {
            std::thread::spawn(move || queue.iter().for_each(|job| job()));
        }
        Self(jobs)
    }

    /// A job that no worker takes is dropped, and a reply that is dropped answers with EIO.
    fn run(&self, job: impl FnOnce() + Send + 'static) {
        let _ = self.0.send(Box::new(job));
    }
}

/// One line of a listing: its position, name and inode.
type Line<'a> = (u64, &'a [u8], Ino);

impl Adapter {
    pub fn new(copy: Arc<WorkingCopy>, state_dir: PathBuf, mapped_writes: Arc<AtomicU64>) -> Self {
        let (syncs, fetches) = (Workers::new(2), Workers::new(if copy.record.endpoint.is_some() { 4 } else { 0 }));
        Self {
            room: copy.record.room.as_ref().map(|_| Room::default()),
            mapped_writes,
            copy,
            state_dir,
            syncs,
            fetches,
            linger: Arc::default(),
        }
    }

    fn entry_ttl(&self) -> &Duration {
        if self.room.is_some() { &Duration::ZERO } else { &FOREVER }
    }

    fn attr(&self, table: &Table, ino: Ino) -> FsResult<FileAttr> {
        if marker::owns(ino) {
            return Ok(FileAttr { nlink: 1, ..describe(ino, &marker::node(ino, &self.copy.record, table)) });
        }
        let attr = describe(ino, table.node(ino)?);
        // The count would tell a room of directories that it may not see.
        let is_withheld = self.room.is_some() && attr.kind == FileType::Directory;
        Ok(if is_withheld { FileAttr { nlink: attr.nlink.min(1), ..attr } } else { attr })
    }

    /// Answers with an inode, which the kernel holds from then on, or with a cacheable "no such name".
    fn answer_entry(&self, reply: ReplyEntry, work: impl FnOnce(&mut Table) -> FsResult<Option<Ino>>) {
        let _linger = self.linger.afterwards();
        let mut table = self.copy.table();
        let found = work(&mut table).and_then(|ino| match ino {
            Some(ino) => self.attr(&table, ino).inspect(|_| table.hold(ino)),
            None => self.attr(&table, Ino::ROOT).map(|any| FileAttr { ino: INodeNo(0), ..any }),
        });
        drop(table);
        match found {
            Ok(attr) => reply.entry_with_ttls(&FOREVER, self.entry_ttl(), &attr, GENERATION),
            Err(fault) => reply.error(errno(fault)),
        }
    }

    fn find(&self, table: &mut Table, dir: Ino, name: &[u8]) -> FsResult<Option<Ino>> {
        if let Some(answer) = marker::lookup(dir, name) {
            return Ok(answer);
        }
        let Some(room) = &self.room else { return table.lookup(dir, name) };
        let path = room.enter(table, dir)?;
        match table.lookup(dir, name)? {
            Some(ino) if room.sees(table, &path, name, ino)? => Ok(Some(ino)),
            _ => Ok(None),
        }
    }

    fn check_read(&self, table: &mut Table, ino: Ino) -> FsResult<()> {
        self.room.as_ref().map_or(Ok(()), |room| room.check(table, ino, Usage::Read))
    }

    /// Bytes that the embedded authority is about to serve, by this very path, pass the room's guard there.
    fn check_read_at(&self, table: &mut Table, ino: Ino, offset: u64) -> FsResult<()> {
        if self.room.is_some()
            && self.copy.record.endpoint.is_none()
            && let Ok(Some(file)) = table.committed(ino)
            && offset < file.size
            && table.path_of(ino).is_some_and(|path| path == file.at.path.as_str().as_bytes())
        {
            return Ok(());
        }
        self.check_read(table, ino)
    }

    fn check_change(&self, table: &mut Table, ino: Ino) -> FsResult<()> {
        if marker::owns(ino) { Err(Errno::EROFS.into()) } else { self.check_read(table, ino) }
    }

    fn check_name(&self, table: &mut Table, dir: Ino, name: &[u8], is_dir: bool, moves: bool) -> FsResult<()> {
        if marker::lookup(dir, name).is_some() {
            return Err(Errno::EROFS.into());
        }
        self.room.as_ref().map_or(Ok(()), |room| room.check_name(table, dir, name, is_dir, moves))
    }

    fn make(&self, parent: INodeNo, name: &[u8], body: Body, perm: u16, owner: fuser::Owner, reply: ReplyEntry) {
        self.answer_entry(reply, |table| {
            let is_dir = matches!(body, Body::Dir(_));
            self.check_name(table, Ino(parent.0), name, is_dir, false)?;
            let ino = table.create(Ino(parent.0), name, body, perm, (owner.uid, owner.gid))?;
            self.room.iter().filter(|_| is_dir).for_each(|room| room.note_made(ino));
            Ok(Some(ino))
        });
    }

    fn remove(&self, parent: INodeNo, name: &[u8], is_dir: bool, reply: ReplyEmpty) {
        let _linger = self.linger.afterwards();
        let mut table = self.copy.table();
        let removed = self
            .check_name(&mut table, Ino(parent.0), name, is_dir, false)
            .and_then(|()| table.remove(Ino(parent.0), name, is_dir));
        drop(table);
        finish(reply, removed);
    }

    /// Offers the lines after `position` to `add` until it is full, and gives the inodes that went in.
    fn list(
        &self,
        table: &mut Table,
        dir: Ino,
        position: u64,
        mut add: impl FnMut(Line<'_>, &FileAttr) -> bool,
    ) -> FsResult<Vec<Ino>> {
        let path = self.room.as_ref().filter(|_| dir != marker::DIR).map(|room| room.enter(table, dir)).transpose()?;
        let parent = table.node(dir).ok().and_then(|node| Some(node.links.first()?.0)).unwrap_or(Ino::ROOT);
        let own = (dir == marker::DIR).then_some((3, marker::FILE_NAME.as_bytes(), marker::FILE));
        if own.is_none() {
            table.open_listing(dir)?;
        }
        let fixed = [(1, &b"."[..], dir), (2, b"..", parent)].into_iter().chain(own).filter(|line| line.0 > position);
        let names = table
            .dir(dir)
            .into_iter()
            .flat_map(|listing| listing.after(position))
            .map(|(at, name, ino)| (at, &**name, ino));
        let mut added = Vec::new();
        for line @ (at, name, ino) in fixed.chain(names) {
            if let Some((room, path)) = self.room.as_ref().zip(path.as_ref()).filter(|_| at > 2)
                && !room.sees(table, path, name, ino)?
            {
                continue;
            }
            if add(line, &self.attr(table, ino)?) {
                break;
            }
            added.extend(Some(ino).filter(|_| at > 2));
        }
        Ok(added)
    }

    fn sync(&self, ino: INodeNo, reply: ReplyEmpty) {
        let (ino, copy) = (if marker::owns(Ino(ino.0)) { Ino::ROOT } else { Ino(ino.0) }, self.copy.clone());
        let durable = copy.table().durable(ino);
        match durable {
            Ok(durable) => self.syncs.run(move || {
                let synced = durable.sync();
                if let Err(error) = &synced {
                    tracing::error!("a sync failed: {error}");
                    copy.table().note_failed_sync(ino);
                }
                finish(reply, synced.map_err(Fault::from));
            }),
            Err(fault) => reply.error(errno(fault)),
        }
    }
}

fn describe(ino: Ino, node: &Node) -> FileAttr {
    let (kind, rdev) = match node.body {
        Body::Dir(_) => (FileType::Directory, 0),
        Body::File { .. } => (FileType::RegularFile, 0),
        Body::Symlink(_) => (FileType::Symlink, 0),
        Body::Special(Special::Fifo) => (FileType::NamedPipe, 0),
        Body::Special(Special::Socket) => (FileType::Socket, 0),
        Body::Special(Special::CharDevice(device)) => (FileType::CharDevice, device),
        Body::Special(Special::BlockDevice(device)) => (FileType::BlockDevice, device),
    };
    let (attr, size) = (node.attr, node.size());
    FileAttr {
        ino: INodeNo(ino.0),
        size,
        blocks: size.div_ceil(4096) * 8,
        atime: attr.atime.into(),
        mtime: attr.mtime.into(),
        ctime: attr.ctime.into(),
        crtime: attr.ctime.into(),
        kind,
        perm: attr.perm,
        nlink: node.link_count(ino == Ino::ROOT),
        uid: attr.uid,
        gid: attr.gid,
        rdev,
        blksize: 4096,
        flags: 0,
    }
}

fn errno(fault: Fault) -> fuser::Errno {
    if let Fault::Section(error) = &fault
        && !error.is_denial()
    {
        tracing::error!("{error}");
    }
    fuser::Errno::from_i32(fault.errno() as i32)
}

fn finish(reply: ReplyEmpty, outcome: FsResult<()>) {
    match outcome {
        Ok(()) => reply.ok(),
        Err(fault) => reply.error(errno(fault)),
    }
}
