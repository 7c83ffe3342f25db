//! What the kernel's requests do to the table, with the marker and the room's guard taken into account.
//!
//! Each runs under the table's lock. It may be run again once what it needs has been fetched, so its checks come first.

use fuser::{FileAttr, FileType, INodeNo, WriteFlags};
use nix::errno::Errno;
use section::api::Usage;
use section::base::path::join_bytes;
use section::workcopy::node::{Body, Ino, Node, Special};
use section::workcopy::table::{AttrChange, Rename, Table};
use section::workcopy::upstream::CommittedFile;
use section::workcopy::{FsError, FsResult, PendingRead, WorkingCopy};

use crate::marker;

pub(super) struct Operations<'a> {
    pub copy: &'a WorkingCopy,
    pub table: &'a mut Table,
}

/// One entry of a listing.
pub(super) struct DirEntry<'a> {
    pub position: u64,
    pub name: &'a [u8],
    pub attr: FileAttr,
}

pub(super) enum Content {
    Bytes(Vec<u8>),
    /// These bytes are still to be read, without the lock.
    Committed(CommittedFile),
    /// Some of these may be too.
    Local(PendingRead),
}

impl Operations<'_> {
    pub(crate) fn attr(&self, ino: Ino) -> FsResult<FileAttr> {
        if marker::owns(ino) {
            return Ok(FileAttr { nlink: 1, ..describe(ino, &marker::node(ino, &self.copy.record, self.table)) });
        }
        let attr = describe(ino, self.table.node(ino)?);
        // The count would tell a room of directories that it may not see.
        let is_withheld = self.copy.room.is_in_room() && attr.kind == FileType::Directory;
        Ok(if is_withheld { FileAttr { nlink: attr.nlink.min(1), ..attr } } else { attr })
    }

    /// The kernel holds the inode from now on. For no inode, this gives a "no such name" that the kernel can cache.
    pub(crate) fn hand_over(&mut self, ino: Option<Ino>) -> FsResult<FileAttr> {
        let Some(ino) = ino else { return Ok(FileAttr { ino: INodeNo(0), ..self.attr(Ino::ROOT)? }) };
        let attr = self.attr(ino)?;
        self.table.hold(ino);
        Ok(attr)
    }

    pub(super) fn find(&mut self, dir: Ino, name: &[u8]) -> FsResult<Option<Ino>> {
        if let Some(answer) = marker::lookup(dir, name) {
            return Ok(answer);
        }
        let dir_path = self.copy.room.enter(self.table, dir)?;
        match self.table.lookup(dir, name)? {
            Some(ino) if self.is_shown(dir_path.as_deref(), name, ino)? => Ok(Some(ino)),
            _ => Ok(None),
        }
    }

    /// `dir_path` is known only in a room.
    fn is_shown(&self, dir_path: Option<&[u8]>, name: &[u8], ino: Ino) -> FsResult<bool> {
        match dir_path {
            Some(dir_path) => self.copy.room.sees(self.table, &join_bytes(dir_path, name), ino),
            None => Ok(true),
        }
    }

    pub(crate) fn check_read(&self, ino: Ino) -> FsResult<()> {
        self.copy.room.check_inode(self.table, ino, Usage::Read)
    }

    pub(crate) fn check_change(&self, ino: Ino) -> FsResult<()> {
        if marker::owns(ino) { Err(Errno::EROFS.into()) } else { self.check_read(ino) }
    }

    /// In a room, this gives the name's path for the next check.
    fn check_dir_of_name(&self, dir: Ino, name: &[u8]) -> FsResult<Option<Vec<u8>>> {
        if marker::lookup(dir, name).is_some() {
            return Err(Errno::EROFS.into());
        }
        Ok(self.copy.room.enter(self.table, dir)?.map(|dir_path| join_bytes(&dir_path, name)))
    }

    fn check_name(&self, dir: Ino, name: &[u8], is_dir: bool) -> FsResult<()> {
        match self.check_dir_of_name(dir, name)? {
            Some(path) => self.copy.room.check_name(self.table, &path, is_dir),
            None => Ok(()),
        }
    }

    pub(super) fn create(&mut self, dir: Ino, name: &[u8], body: Body, perm: u16, owner: (u32, u32)) -> FsResult<Ino> {
        let is_dir = matches!(body, Body::Dir(_));
        self.check_name(dir, name, is_dir)?;
        let ino = self.table.create(dir, name, body, perm, owner)?;
        if is_dir {
            self.copy.room.note_made(ino);
        }
        Ok(ino)
    }

    pub(super) fn link(&mut self, ino: Ino, dir: Ino, name: &[u8]) -> FsResult<()> {
        self.check_change(ino)?;
        self.check_name(dir, name, false)?;
        self.table.link(ino, dir, name)
    }

    pub(super) fn remove(&mut self, dir: Ino, name: &[u8], is_dir: bool) -> FsResult<()> {
        self.check_name(dir, name, is_dir)?;
        self.table.remove(dir, name, is_dir)
    }

    pub(super) fn rename(&mut self, from: (Ino, &[u8]), to: (Ino, &[u8]), how: Rename) -> FsResult<()> {
        let moved = self.find(from.0, from.1)?.is_some_and(|ino| self.table.is_dir(ino));
        let replaced = self.find(to.0, to.1)?.map(|ino| self.table.is_dir(ino));
        for (dir, name) in [from, to] {
            let Some(path) = self.check_dir_of_name(dir, name)? else { continue };
            for is_dir in [moved].into_iter().chain(replaced) {
                self.copy.room.check_move(self.table, &path, is_dir)?;
            }
        }
        self.table.rename(from, to, how)
    }

    pub(super) fn read(&mut self, ino: Ino, offset: u64, len: u64) -> FsResult<Content> {
        if ino == marker::FILE {
            let bytes = marker::content(&self.copy.record, self.table.base());
            return Ok(Content::Bytes(bytes.into_iter().skip(offset as usize).take(len as usize).collect()));
        }
        let committed = self.table.committed(ino)?;
        if self.copy.room.is_in_room() {
            // Bytes that the embedded authority is about to serve, by this very path, pass the room's guard there.
            let is_checked_anyway = committed.as_ref().is_some_and(|file| {
                self.copy.record.endpoint.is_none()
                    && offset < file.size
                    && self.table.path_of(ino).is_some_and(|path| path == file.at.path.as_str().as_bytes())
            });
            if !is_checked_anyway {
                self.check_read(ino)?;
            }
        }
        match committed {
            Some(file) => Ok(Content::Committed(file)),
            None => Ok(Content::Local(self.table.begin_read(ino, offset, len)?)),
        }
    }

    pub(super) fn write(&mut self, ino: Ino, offset: u64, bytes: &[u8], flags: WriteFlags) -> FsResult<()> {
        self.check_change(ino)?;
        if flags.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID) && self.table.node(ino)?.attr.perm & 0o6000 != 0 {
            self.table.set_attr(ino, &AttrChange { drop_privileges: true, ..AttrChange::default() })?;
        }
        let written = self.table.write(ino, offset, bytes);
        // A program that stored to a mapping never hears of the failure.
        if flags.contains(WriteFlags::FUSE_WRITE_CACHE) && matches!(written, Err(FsError::Section(_))) {
            self.table.note_lost_write(ino, offset..offset + bytes.len() as u64);
        }
        written
    }

    /// Offers the entries after `position` to `add` until that says it is full. Gives the children that went in.
    pub(super) fn list(
        &mut self,
        dir: Ino,
        position: u64,
        mut add: impl FnMut(DirEntry<'_>) -> bool,
    ) -> FsResult<Vec<Ino>> {
        let mut dir_path = None;
        if dir != marker::DIR {
            dir_path = self.copy.room.enter(self.table, dir)?;
            self.table.open_listing(dir)?;
        }
        let parent = self.table.node(dir).ok().and_then(|node| Some(node.links.first()?.0)).unwrap_or(Ino::ROOT);
        let marker = (dir == marker::DIR).then_some((3, marker::FILE_NAME.as_bytes(), marker::FILE));
        let fixed = [(1, &b"."[..], dir), (2, b"..", parent)].into_iter().chain(marker);
        let names = self.table.dir(dir).into_iter().flat_map(|listing| listing.after(position));
        let mut added = Vec::new();
        for (at, name, ino) in fixed.chain(names.map(|(at, name, ino)| (at, &**name, ino))) {
            let is_child = at > 2;
            if at <= position || (is_child && !self.is_shown(dir_path.as_deref(), name, ino)?) {
                continue;
            }
            if add(DirEntry { position: at, name, attr: self.attr(ino)? }) {
                break;
            }
            if is_child {
                added.push(ino);
            }
        }
        Ok(added)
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
