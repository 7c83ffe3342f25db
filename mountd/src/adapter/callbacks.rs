//! Each callback turns one `Result` into one reply.
//!
//! What is not here answers `ENOSYS`, and the kernel then manages by itself: locks stay in the kernel, `create` becomes
//! `mknod` with no `release` to follow, and `copy_file_range` goes through the page cache.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::Ordering;

use fuser::{
    FallocateFlags, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, INodeNo, InitFlags, KernelConfig,
    LockOwner, Mode, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyData, ReplyDirectory, ReplyDirectoryPlus,
    ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr, Request, SecurityContext, SetAttr,
    TimeOrNow, WriteFlags, XattrFlags,
};
use nix::errno::Errno;
use section::base::limits;
use section::workcopy::node::{Body, Ino, Special, Time};
use section::workcopy::table::{Allocation, AttrChange, Rename, XattrMode};
use section::workcopy::upstream::Upstream;
use section::workcopy::{FsError, FsResult};

use super::operations::{Content, Operations};
use super::{Adapter, FOREVER, GENERATION, errno, send_empty};
use crate::marker;

/// Sends `$outcome`'s error, or gives its value to `$send`.
macro_rules! answer {
    ($reply:ident, $outcome:expr, |$value:pat_param| $send:expr) => {
        match $outcome {
            Ok($value) => $send,
            Err(error) => $reply.error(errno(error)),
        }
    };
}

fn send_attr(reply: ReplyAttr, attr: FsResult<FileAttr>) {
    answer!(reply, attr, |attr| reply.attr(&FOREVER, &attr));
}

fn send_data(reply: ReplyData, bytes: FsResult<Vec<u8>>) {
    answer!(reply, bytes, |bytes| reply.data(&bytes));
}

impl Adapter {
    fn make(&self, parent: INodeNo, name: &OsStr, body: Body, perm: u16, owner: Owner, reply: ReplyEntry) {
        let (dir, name, owner) = (Ino(parent.0), name.as_bytes().to_vec(), (owner.uid, owner.gid));
        self.serve_entry(dir, reply, move |it| it.create(dir, &name, body.clone(), perm, owner).map(Some));
    }

    fn remove(&self, parent: INodeNo, name: &OsStr, is_dir: bool, reply: ReplyEmpty) {
        let (dir, name) = (Ino(parent.0), name.as_bytes().to_vec());
        self.serve_empty(dir, reply, move |it| it.remove(dir, &name, is_dir));
    }

    fn sync(&self, ino: INodeNo, reply: ReplyEmpty) {
        let (ino, copy) = (if marker::owns(Ino(ino.0)) { Ino::ROOT } else { Ino(ino.0) }, self.copy.clone());
        self.workers.run(move || send_empty(reply, copy.table.sync(ino)));
    }

    fn change_xattr(&self, ino: INodeNo, name: &OsStr, value: Option<&[u8]>, mode: XattrMode, reply: ReplyEmpty) {
        let (ino, name, value) = (Ino(ino.0), name.as_bytes().to_vec(), value.map(<[u8]>::to_vec));
        self.serve_empty(ino, reply, move |it| {
            it.check_change(ino)?;
            it.table.set_xattr(ino, &name, value.as_deref(), mode)
        });
    }

    /// Answers with one attribute's value, or with all the names.
    fn read_xattrs(&self, ino: INodeNo, name: Option<&OsStr>, room: u32, reply: ReplyXattr) {
        let (ino, name) = (Ino(ino.0), name.map(|name| name.as_bytes().to_vec()));
        let read = move |it: &mut Operations<'_>, _: &mut ReplyXattr| {
            let extra = it.table.node(ino).ok().and_then(|node| node.extra.as_ref());
            if extra.is_some() {
                it.check_read(ino)?;
            }
            match &name {
                Some(name) => extra.and_then(|extra| extra.xattrs.get(name).cloned()).ok_or(Errno::ENODATA.into()),
                None => {
                    let names = extra.iter().flat_map(|extra| extra.xattrs.keys());
                    Ok(names.flat_map(|name| name.iter().copied().chain([0])).collect())
                }
            }
        };
        self.serve(ino, reply, read, move |reply, bytes: FsResult<Vec<u8>>| {
            answer!(reply, bytes, |bytes| match room as usize {
                0 => reply.size(bytes.len() as u32),
                room if room < bytes.len() => reply.error(fuser::Errno::ERANGE),
                _ => reply.data(&bytes),
            });
        });
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        let caching = InitFlags::FUSE_DO_READDIRPLUS | InitFlags::FUSE_CACHE_SYMLINKS;
        let always = InitFlags::FUSE_HANDLE_KILLPRIV_V2 | InitFlags::FUSE_PARALLEL_DIROPS;
        let wanted =
            if self.copy.room.is_in_room() { always | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP } else { always | caching };
        let refused = |_| std::io::Error::from(Errno::EPROTO);
        config.add_capabilities(wanted & config.capabilities()).map_err(|_| refused(0))?;
        config.set_max_write(1 << 20).map_err(refused)?;
        // The fewer pages of mapped files wait in the kernel for their turn, the sooner a barrier is through.
        config.set_max_background(u16::MAX).map(drop).map_err(|_| refused(0))
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let (dir, name) = (Ino(parent.0), name.as_bytes().to_vec());
        self.serve_entry(dir, reply, move |it| it.find(dir, &name));
    }

    fn forget(&self, _: &Request, ino: INodeNo, lookups: u64) {
        self.copy.table().forget(Ino(ino.0), lookups);
        self.busy_poll.poll();
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.serve(Ino(ino.0), reply, move |it, _| it.attr(Ino(ino.0)), send_attr);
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
        let ino = Ino(ino.0);
        let set = move |it: &mut Operations<'_>, _: &mut ReplyAttr| {
            it.check_change(ino)?;
            it.table.set_attr(ino, &change)?;
            it.attr(ino)
        };
        self.serve(ino, reply, set, send_attr);
    }

    fn readlink(&self, _: &Request, ino: INodeNo, reply: ReplyData) {
        let ino = Ino(ino.0);
        let read = move |it: &mut Operations<'_>, _: &mut ReplyData| {
            it.check_read(ino)?;
            let Body::Symlink(target) = &it.table.node(ino)?.body else { return Err(Errno::EINVAL.into()) };
            Ok(target.clone())
        };
        self.serve(ino, reply, read, send_data);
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
        self.make(parent, name, body, mode.bits(), owner, reply);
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
        self.make(parent, name, Body::fresh_dir(), mode.bits(), owner, reply);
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
        self.make(parent, name, Body::Symlink(target.as_os_str().as_bytes().to_vec()), 0o777, owner, reply);
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(parent, name, false, reply);
    }

    fn rmdir(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(parent, name, true, reply);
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
        let how = match flags {
            RenameFlags::RENAME_NOREPLACE => Rename::NoReplace,
            RenameFlags::RENAME_EXCHANGE => Rename::Exchange,
            _ if flags.is_empty() => Rename::Replace,
            _ => return reply.error(fuser::Errno::EINVAL),
        };
        let (from_dir, from) = (Ino(parent.0), name.as_bytes().to_vec());
        let (to_dir, to) = (Ino(new_parent.0), new_name.as_bytes().to_vec());
        self.serve_empty(from_dir, reply, move |it| it.rename((from_dir, &from), (to_dir, &to), how));
    }

    fn link(&self, _: &Request, ino: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let (ino, dir, name) = (Ino(ino.0), Ino(parent.0), name.as_bytes().to_vec());
        self.serve_entry(dir, reply, move |it| it.link(ino, dir, &name).and(Ok(Some(ino))));
    }

    fn open(&self, _: &Request, ino: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        if !self.copy.room.is_in_room() {
            return reply.error(fuser::Errno::ENOSYS);
        }
        let ino = Ino(ino.0);
        self.serve(
            ino,
            reply,
            move |it, _| if marker::owns(ino) { Ok(()) } else { it.copy.room.open(it.table, ino) },
            |reply, allowed| answer!(reply, allowed, |()| reply.opened(FileHandle(0), FopenFlags::FOPEN_DIRECT_IO)),
        );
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
        self.copy.room.close(Ino(ino.0));
        reply.ok();
        self.busy_poll.poll();
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        if self.copy.room.is_in_room() {
            reply.opened(FileHandle(0), FopenFlags::empty());
        } else {
            reply.error(fuser::Errno::ENOSYS);
        }
        self.busy_poll.poll();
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
        let (ino, len) = (Ino(ino.0), u64::from(size));
        let (upstream, workers) = (self.copy.upstream.clone(), self.workers.clone());
        let send = move |reply: ReplyData, content| {
            answer!(reply, content, |content| match content {
                Content::Bytes(bytes) => reply.data(&bytes),
                Content::Local(pending) => {
                    let is_at_hand = pending.is_at_hand(&*upstream);
                    let read = move || send_data(reply, pending.finish(&*upstream).map_err(FsError::from));
                    if is_at_hand { read() } else { workers.run(read) }
                }
                Content::Committed(file) => {
                    let is_at_hand = upstream.is_at_hand(&file, offset, len);
                    let read = move || send_data(reply, upstream.read(&file, offset, len).map_err(FsError::from));
                    if is_at_hand { read() } else { workers.run(read) }
                }
            });
        };
        self.serve(ino, reply, move |it, _| it.read(ino, offset, len), send);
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
        let (ino, len, copy) = (Ino(ino.0), bytes.len() as u32, &*self.copy);
        let is_mapped = flags.contains(WriteFlags::FUSE_WRITE_CACHE);
        self.mapped_writes.fetch_add(is_mapped.into(), Ordering::SeqCst);
        // The bytes are copied only for a write that has to wait.
        if let Some(written) = copy.table.try_with(|table| Operations { copy, table }.write(ino, offset, bytes, flags))
        {
            answer!(reply, written, |()| reply.written(len));
            return self.busy_poll.poll();
        }

        let (copy, bytes, pending) = (self.copy.clone(), bytes.to_vec(), self.pending_mapped_writes.clone());
        if is_mapped {
            pending.begin();
        }
        self.workers.run_in_turn(ino, move || {
            let written = copy.table.with(|table| Operations { copy: &copy, table }.write(ino, offset, &bytes, flags));
            answer!(reply, written, |()| reply.written(len));
            if is_mapped {
                pending.end();
            }
        });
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
        let ino = Ino(ino.0);
        self.serve_empty(ino, reply, move |it| {
            it.check_change(ino)?;
            it.table.allocate(ino, offset, len, how, keep_size)
        });
    }

    fn fsync(&self, _: &Request, ino: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.sync(ino, reply);
    }

    fn fsyncdir(&self, _: &Request, ino: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.sync(ino, reply);
    }

    fn readdir(&self, _: &Request, ino: INodeNo, _: FileHandle, position: u64, reply: ReplyDirectory) {
        let dir = Ino(ino.0);
        let list = move |it: &mut Operations<'_>, reply: &mut ReplyDirectory| {
            it.list(dir, position, |entry| {
                reply.add(entry.attr.ino, entry.position, entry.attr.kind, OsStr::from_bytes(entry.name))
            })
        };
        self.serve(dir, reply, list, |reply, listed| answer!(reply, listed, |_| reply.ok()));
    }

    fn readdirplus(&self, _: &Request, ino: INodeNo, _: FileHandle, position: u64, reply: ReplyDirectoryPlus) {
        let dir = Ino(ino.0);
        let list = move |it: &mut Operations<'_>, reply: &mut ReplyDirectoryPlus| {
            let added = it.list(dir, position, |entry| {
                reply.add(entry.position, OsStr::from_bytes(entry.name), &FOREVER, &entry.attr, GENERATION)
            })?;
            for child in added {
                it.table.hold(child);
            }
            Ok(())
        };
        self.serve(dir, reply, list, |reply, listed| answer!(reply, listed, |()| reply.ok()));
    }

    /// The write barrier relies on this being answered only after the mapped pages that the kernel sent before it.
    #[allow(clippy::useless_conversion, reason = "the counts are 32 bits wide on some targets")]
    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let (state_dir, pending) = (self.state_dir.clone(), self.pending_mapped_writes.clone());
        let send = move || {
            answer!(reply, nix::sys::statvfs::statvfs(&state_dir).map_err(FsError::from), |disk| reply.statfs(
                disk.blocks().into(),
                disk.blocks_free().into(),
                disk.blocks_available().into(),
                disk.files().into(),
                disk.files_free().into(),
                disk.block_size() as u32,
                limits::NAME_BYTES as u32,
                disk.fragment_size() as u32,
            ));
        };
        if pending.is_empty() {
            send();
            return self.busy_poll.poll();
        }
        self.workers.run(move || {
            pending.wait_until_empty();
            send();
        });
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
        self.change_xattr(ino, name, Some(value), mode, reply);
    }

    fn removexattr(&self, _: &Request, ino: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.change_xattr(ino, name, None, XattrMode::Replace, reply);
    }

    fn getxattr(&self, _: &Request, ino: INodeNo, name: &OsStr, size: u32, reply: ReplyXattr) {
        self.read_xattrs(ino, Some(name), size, reply);
    }

    fn listxattr(&self, _: &Request, ino: INodeNo, size: u32, reply: ReplyXattr) {
        self.read_xattrs(ino, None, size, reply);
    }
}
