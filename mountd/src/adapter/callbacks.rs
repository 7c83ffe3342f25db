//! Each callback turns one `Result` into one reply.
//!
//! What is not here answers `ENOSYS`, and the kernel then manages by itself: locks stay in the kernel, `create` becomes
//! `mknod` with no `release` to follow, and `copy_file_range` goes through the page cache.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::Ordering;

use fuser::{
    FallocateFlags, FileHandle, FileType, Filesystem, FopenFlags, INodeNo, InitFlags, KernelConfig, LockOwner, Mode,
    OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyData, ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry,
    ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr, Request, SecurityContext, SetAttr, TimeOrNow, WriteFlags,
    XattrFlags,
};
use nix::errno::Errno;
use section::base::limits;
use section::workcopy::node::{Body, Ino, Special, Time};
use section::workcopy::table::{Allocation, AttrChange, FsResult, Rename, Table, XattrMode};

use super::{Adapter, FOREVER, GENERATION, errno, finish};
use crate::marker;

/// Sends `$outcome`'s error, or gives its value to `$send`.
macro_rules! answer {
    ($reply:ident, $outcome:expr, |$value:pat_param| $send:expr) => {
        match $outcome {
            Ok($value) => $send,
            Err(fault) => $reply.error(errno(fault)),
        }
    };
}

impl Adapter {
    /// Lets go of the table before the reply is sent.
    fn with<T>(&self, work: impl FnOnce(&mut Table) -> FsResult<T>) -> FsResult<T> {
        work(&mut self.copy.table())
    }

    fn changing<T>(&self, ino: INodeNo, work: impl FnOnce(&mut Table, Ino) -> FsResult<T>) -> FsResult<T> {
        self.with(|table| self.check_change(table, Ino(ino.0)).and_then(|()| work(table, Ino(ino.0))))
    }

    fn answer_xattrs(
        &self,
        ino: INodeNo,
        size: u32,
        reply: ReplyXattr,
        pick: impl FnOnce(&mut dyn Iterator<Item = (&Vec<u8>, &Vec<u8>)>) -> Option<Vec<u8>>,
    ) {
        let _linger = self.linger.afterwards();
        let bytes = self.with(|table| {
            let extra = table.node(Ino(ino.0)).ok().and_then(|node| node.extra.clone());
            if extra.is_some() {
                self.check_read(table, Ino(ino.0))?;
            }
            pick(&mut extra.iter().flat_map(|extra| &extra.xattrs)).ok_or(Errno::ENODATA.into())
        });
        answer!(reply, bytes, |bytes| match size as usize {
            0 => reply.size(bytes.len() as u32),
            room if room < bytes.len() => reply.error(fuser::Errno::ERANGE),
            _ => reply.data(&bytes),
        });
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        let caching = InitFlags::FUSE_DO_READDIRPLUS | InitFlags::FUSE_CACHE_SYMLINKS;
        let always = InitFlags::FUSE_HANDLE_KILLPRIV_V2 | InitFlags::FUSE_PARALLEL_DIROPS;
        let wanted = if self.room.is_some() { always | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP } else { always | caching };
        let refused = |_| std::io::Error::from(Errno::EPROTO);
        config.add_capabilities(wanted & config.capabilities()).map_err(|_| refused(0))?;
        config.set_max_write(1 << 20).map_err(refused)?;
        // The fewer pages of mapped files wait in the kernel for their turn, the sooner a barrier is through.
        config.set_max_background(u16::MAX).map(drop).map_err(|_| refused(0))
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.answer_entry(reply, |table| self.find(table, Ino(parent.0), name.as_bytes()));
    }

    fn forget(&self, _: &Request, ino: INodeNo, lookups: u64) {
        let _linger = self.linger.afterwards();
        self.copy.table().forget(Ino(ino.0), lookups);
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let _linger = self.linger.afterwards();
        answer!(reply, self.with(|table| self.attr(table, Ino(ino.0))), |attr| reply.attr(&FOREVER, &attr));
    }

    fn setattr(
        &self,
        _: &Request,
        ino: INodeNo,
        set: SetAttr,
        _: Option<FileHandle>,
        drop_privileges: bool,
        reply: ReplyAttr,
    ) {
        let _linger = self.linger.afterwards();
        let time = |time| if let TimeOrNow::SpecificTime(time) = time { time.into() } else { Time::now() };
        let change = AttrChange {
            perm: set.mode.map(|mode| mode.bits()),
            uid: set.uid,
            gid: set.gid,
            size: set.size,
            atime: set.atime.map(time),
            mtime: set.mtime.map(time),
            ctime: set.ctime.map(Time::from),
            drop_privileges,
        };
        let attr = self.changing(ino, |table, ino| table.set_attr(ino, &change).and_then(|()| self.attr(table, ino)));
        answer!(reply, attr, |attr| reply.attr(&FOREVER, &attr));
    }

    fn readlink(&self, _: &Request, ino: INodeNo, reply: ReplyData) {
        let _linger = self.linger.afterwards();
        let target = self.with(|table| {
            self.check_read(table, Ino(ino.0))?;
            if let Body::Symlink(target) = &table.node(Ino(ino.0))?.body {
                Ok(target.clone())
            } else {
                Err(Errno::EINVAL.into())
            }
        });
        answer!(reply, target, |target| reply.data(&target));
    }

    fn mknod(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        kind: FileType,
        mode: Mode,
        _: Mode,
        device: u32,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        let body = match kind {
            FileType::RegularFile => Body::empty_file(),
            FileType::NamedPipe => Body::Special(Special::Fifo),
            FileType::Socket => Body::Special(Special::Socket),
            FileType::CharDevice => Body::Special(Special::CharDevice(device)),
            FileType::BlockDevice => Body::Special(Special::BlockDevice(device)),
            FileType::Directory | FileType::Symlink => return reply.error(fuser::Errno::EINVAL),
        };
        self.make(parent, name.as_bytes(), body, mode.bits(), owner, reply);
    }

    fn mkdir(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        self.make(parent, name.as_bytes(), Body::fresh_dir(), mode.bits(), owner, reply);
    }

    fn symlink(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        self.make(parent, name.as_bytes(), Body::Symlink(target.as_os_str().as_bytes().to_vec()), 0o777, owner, reply);
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(parent, name.as_bytes(), false, reply);
    }

    fn rmdir(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(parent, name.as_bytes(), true, reply);
    }

    fn rename(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let _linger = self.linger.afterwards();
        let (from, to) = ((Ino(parent.0), name.as_bytes()), (Ino(new_parent.0), new_name.as_bytes()));
        let renamed = self.with(|table| {
            let how = match flags {
                RenameFlags::RENAME_NOREPLACE => Rename::NoReplace,
                RenameFlags::RENAME_EXCHANGE => Rename::Exchange,
                _ if flags.is_empty() => Rename::Replace,
                _ => return Err(Errno::EINVAL.into()),
            };
            let mut is_dir =
                |(dir, name)| self.find(table, dir, name).map(|found| found.map(|ino| table.dir(ino).is_ok()));
            let (moved, target) = (is_dir(from)?.unwrap_or_default(), is_dir(to)?);
            for is_dir in [moved].into_iter().chain(target) {
                [from, to].into_iter().try_for_each(|(dir, name)| self.check_name(table, dir, name, is_dir, true))?;
            }
            table.rename(from, to, how)
        });
        finish(reply, renamed);
    }

    fn link(&self, _: &Request, ino: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let (ino, dir) = (Ino(ino.0), Ino(parent.0));
        self.answer_entry(reply, |table| {
            self.check_change(table, ino)?;
            self.check_name(table, dir, name.as_bytes(), false, false)?;
            table.link(ino, dir, name.as_bytes()).map(|()| Some(ino))
        });
    }

    fn open(&self, _: &Request, ino: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        let _linger = self.linger.afterwards();
        let Some(room) = &self.room else { return reply.error(fuser::Errno::ENOSYS) };
        let allowed = self.with(|table| if marker::owns(Ino(ino.0)) { Ok(()) } else { room.open(table, Ino(ino.0)) });
        answer!(reply, allowed, |()| reply.opened(FileHandle(0), FopenFlags::FOPEN_DIRECT_IO));
    }

    fn release(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let _linger = self.linger.afterwards();
        self.room.iter().for_each(|room| room.close(Ino(ino.0)));
        reply.ok();
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let _linger = self.linger.afterwards();
        match self.room {
            Some(_) => reply.opened(FileHandle(0), FopenFlags::empty()),
            None => reply.error(fuser::Errno::ENOSYS),
        }
    }

    fn read(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let _linger = self.linger.afterwards();
        let (ino, len, mut table) = (Ino(ino.0), u64::from(size), self.copy.table());
        let bytes = match ino {
            marker::FILE => Ok(marker::content(&self.copy.record, table.base())
                .into_iter()
                .skip(offset as usize)
                .take(len as usize)
                .collect()),
            _ => match self.check_read_at(&mut table, ino, offset).and_then(|()| table.committed(ino)) {
                Ok(Some(file)) if self.copy.upstream.is_far(&file, offset, len) => {
                    let copy = self.copy.clone();
                    return self.fetches.run(move || {
                        answer!(reply, copy.upstream.read(&file, offset, len).map_err(Into::into), |bytes| reply
                            .data(&bytes))
                    });
                }
                Ok(Some(file)) => self.copy.upstream.read(&file, offset, len).map_err(Into::into),
                local => local.and_then(|_| table.read(ino, offset, len)),
            },
        };
        drop(table);
        answer!(reply, bytes, |bytes| reply.data(&bytes));
    }

    fn write(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        bytes: &[u8],
        flags: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let _linger = self.linger.afterwards();
        self.mapped_writes.fetch_add(flags.contains(WriteFlags::FUSE_WRITE_CACHE).into(), Ordering::SeqCst);
        let written = self.changing(ino, |table, ino| {
            if flags.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID) && table.node(ino)?.attr.perm & 0o6000 != 0 {
                table.set_attr(ino, &AttrChange { drop_privileges: true, ..AttrChange::default() })?;
            }
            table.write(ino, offset, bytes)
        });
        answer!(reply, written, |()| reply.written(bytes.len() as u32));
    }

    fn fallocate(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        len: u64,
        mode: FallocateFlags,
        reply: ReplyEmpty,
    ) {
        let zeroes = mode.intersects(FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_ZERO_RANGE);
        let (how, keep_size) = (
            if zeroes { Allocation::Zero } else { Allocation::Reserve },
            mode.contains(FallocateFlags::FALLOC_FL_KEEP_SIZE),
        );
        finish(reply, self.changing(ino, |table, ino| table.allocate(ino, offset, len, how, keep_size)));
    }

    fn fsync(&self, _: &Request, ino: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.sync(ino, reply);
    }

    fn fsyncdir(&self, _: &Request, ino: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.sync(ino, reply);
    }

    fn readdir(&self, _: &Request, ino: INodeNo, _: FileHandle, position: u64, mut reply: ReplyDirectory) {
        let _linger = self.linger.afterwards();
        let listed = self.with(|table| {
            self.list(table, Ino(ino.0), position, |(at, name, _), attr| {
                reply.add(attr.ino, at, attr.kind, OsStr::from_bytes(name))
            })
        });
        answer!(reply, listed, |_| reply.ok());
    }

    fn readdirplus(&self, _: &Request, ino: INodeNo, _: FileHandle, position: u64, mut reply: ReplyDirectoryPlus) {
        let _linger = self.linger.afterwards();
        let listed = self.with(|table| {
            let added = self.list(table, Ino(ino.0), position, |(at, name, _), attr| {
                reply.add(at, OsStr::from_bytes(name), &FOREVER, attr, GENERATION)
            })?;
            added.into_iter().for_each(|ino| table.hold(ino));
            Ok(())
        });
        answer!(reply, listed, |()| reply.ok());
    }

    #[allow(clippy::useless_conversion, reason = "the counts are 32 bits wide on some targets")]
    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let _linger = self.linger.afterwards();
        answer!(reply, nix::sys::statvfs::statvfs(&self.state_dir).map_err(Into::into), |disk| reply.statfs(
            disk.blocks().into(),
            disk.blocks_free().into(),
            disk.blocks_available().into(),
            disk.files().into(),
            disk.files_free().into(),
            disk.block_size() as u32,
            limits::NAME_BYTES as u32,
            disk.fragment_size() as u32,
        ));
    }

    fn setxattr(
        &self,
        _: &Request,
        ino: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: XattrFlags,
        _: u32,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let mode = match flags {
            XattrFlags::XATTR_CREATE => XattrMode::Create,
            XattrFlags::XATTR_REPLACE => XattrMode::Replace,
            _ => XattrMode::Any,
        };
        finish(reply, self.changing(ino, |table, ino| table.set_xattr(ino, name.as_bytes(), Some(value), mode)));
    }

    fn removexattr(&self, _: &Request, ino: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        finish(reply, self.changing(ino, |table, ino| table.set_xattr(ino, name.as_bytes(), None, XattrMode::Replace)));
    }

    fn getxattr(&self, _: &Request, ino: INodeNo, name: &OsStr, size: u32, reply: ReplyXattr) {
        self.answer_xattrs(ino, size, reply, |all| {
            all.filter(|(key, _)| *key == name.as_bytes()).last().map(|(_, value)| value.clone())
        });
    }

    fn listxattr(&self, _: &Request, ino: INodeNo, size: u32, reply: ReplyXattr) {
        self.answer_xattrs(ino, size, reply, |all| {
            Some(all.flat_map(|(key, _)| key.iter().copied().chain([0])).collect())
        });
    }
}
