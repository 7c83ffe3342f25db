//! Modes, owners, times and extended attributes. Of these only the executable bit is ever committed.

use nix::errno::Errno;

use super::record::Record;
use super::{SLACK, Table};
use crate::workcopy::error::FsResult;
use crate::workcopy::node::{Attr, Extra, Ino, Time};

/// All of one inode's names and values together.
const XATTR_BYTES: usize = 128 << 10;

#[derive(Default)]
pub struct AttrChange {
    pub perm: Option<u16>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub atime: Option<Time>,
    pub mtime: Option<Time>,
    pub ctime: Option<Time>,
    /// Clear the set-user-id and set-group-id bits, as a write or a `chown` does.
    pub drop_privileges: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum XattrMode {
    Any,
    Create,
    Replace,
}

impl Table {
    pub fn set_attr(&mut self, ino: Ino, change: &AttrChange) -> FsResult<()> {
        let (old, now) = (self.node(ino)?.attr, Time::now());
        let mut attr = Attr {
            perm: change.perm.unwrap_or(old.perm),
            uid: change.uid.unwrap_or(old.uid),
            gid: change.gid.unwrap_or(old.gid),
            atime: change.atime.unwrap_or(old.atime),
            mtime: change.mtime.or(change.size.map(|_| now)).unwrap_or(old.mtime),
            ctime: change.ctime.unwrap_or(now),
        };
        if change.drop_privileges && !self.is_dir(ino) {
            // Without group execute, set-group-id is no privilege.
            attr.perm &= if attr.perm & 0o010 != 0 { !0o6000 } else { !0o4000 };
        }
        if attr == old && change.size.is_none() {
            return Ok(());
        }
        self.edit(4096, |table| {
            if let Some(size) = change.size {
                table.resize(ino, size)?;
            }
            if attr.is_executable() != old.is_executable() && !table.is_dir(ino) {
                table.mark_node(ino);
            }
            table.journal_inode(ino);
            table.emit(Record::Attr { ino, attr });
            Ok(())
        })
    }

    pub(super) fn extra(&self, ino: Ino) -> FsResult<Extra> {
        Ok(self.node(ino)?.extra.as_deref().cloned().unwrap_or_default())
    }

    /// `None` removes the attribute.
    pub fn set_xattr(&mut self, ino: Ino, name: &[u8], value: Option<&[u8]>, mode: XattrMode) -> FsResult<()> {
        // Nothing would enforce an ACL. Refusing one makes `cp -p` and `install` fall back to `chmod`.
        if ![&b"user."[..], b"trusted.", b"security."].iter().any(|space| name.starts_with(space)) {
            return Err(Errno::EOPNOTSUPP.into());
        }
        let mut extra = self.extra(ino)?;
        let old = match value {
            Some(value) => extra.xattrs.insert(name.to_vec(), value.to_vec()),
            None => extra.xattrs.remove(name),
        };
        match (old, mode) {
            (Some(_), XattrMode::Create) => return Err(Errno::EEXIST.into()),
            (None, XattrMode::Replace) => return Err(Errno::ENODATA.into()),
            _ if extra.xattrs.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > XATTR_BYTES => {
                return Err(Errno::ENOSPC.into());
            }
            _ => {}
        }
        self.edit(SLACK + XATTR_BYTES as u64, |table| {
            table.journal_inode(ino);
            table.emit(Record::Extra { ino, extra });
            table.emit(Record::Attr { ino, attr: Attr { ctime: Time::now(), ..table.node(ino)?.attr } });
            Ok(())
        })
    }
}
