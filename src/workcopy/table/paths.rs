//! Changes by path, for callers that are not the kernel. A symlink is never followed.

use std::io::{self, Read, Write};

use nix::errno::Errno;

use super::data::CHUNK;
use super::{AttrChange, Rename, SLACK, Table, in_the_way};
use crate::RepoPath;
use crate::base::hash::Hashing;
use crate::base::ids::CommitId;
use crate::base::sparse::is_zero;
use crate::staging::Origin;
use crate::store::Entry;
use crate::workcopy::error::FsResult;
use crate::workcopy::node::{Attr, Body, Dir, Ino, Name, Time};

use super::record::Record;

impl Table {
    pub(in crate::workcopy) fn find(&mut self, path: &RepoPath) -> FsResult<Option<Ino>> {
        let mut found = Ino::ROOT;
        for name in path.segments() {
            if !self.is_dir(found) {
                return Ok(None);
            }
            let Some(child) = self.lookup(found, name.as_bytes())? else { return Ok(None) };
            found = child;
        }
        Ok(Some(found))
    }

    /// Gives a directory's children by name, without those that no commit could hold.
    pub(in crate::workcopy) fn children(&mut self, dir: Ino) -> FsResult<Vec<(String, Ino)>> {
        self.open_listing(dir)?;
        let mut children = Vec::new();
        for (_, name, ino) in self.dir(dir)?.after(0) {
            if let Ok(name) = str::from_utf8(name)
                && !matches!(self.node(ino)?.body, Body::Special(_))
            {
                children.push((name.to_owned(), ino));
            }
        }
        children.sort();
        Ok(children)
    }

    /// Puts `new` at a path, or clears it, and makes the directories on the way. The path must have been looked up.
    pub(super) fn place(&mut self, path: &RepoPath, new: Option<Ino>) -> FsResult<()> {
        let mut dir = Ino::ROOT;
        for above in path.ancestors() {
            let name = Name::from(above.name().as_bytes());
            dir = match self.lookup(dir, &name)? {
                Some(child) if self.is_dir(child) => child,
                _ if new.is_none() => return Ok(()),
                Some(_) => return Err(in_the_way(&above, path)),
                None => {
                    let made = self.inodes.add_local(Body::fresh_dir(), self.defaults().perm);
                    self.swap(dir, &name, &above, Some(made), None)?;
                    made
                }
            };
        }
        let name = Name::from(path.name().as_bytes());
        let old = self.lookup(dir, &name)?;
        let mut beneath = Vec::from_iter(old);
        while let Some(ino) = beneath.pop() {
            self.pin(ino)?;
            if let Ok(dir) = self.dir(ino) {
                beneath.extend(dir.after(0).map(|(.., child)| child));
            }
        }
        self.swap(dir, &name, path, new, None)?;
        if let Some(old) = old {
            self.free_if_unused(old);
        }
        Ok(())
    }

    /// Puts `new` under a name behind the kernel's back. What was there is pinned to `base`, and the caller frees it.
    pub(super) fn swap(
        &mut self,
        dir: Ino,
        name: &Name,
        path: &RepoPath,
        new: Option<Ino>,
        base: Option<CommitId>,
    ) -> FsResult<()> {
        let old = self.dir(dir)?.get(name);
        if let (Some(old), Some(new)) = (old, new) {
            self.keep_local_mode(old, new)?;
        }
        self.put(dir, name, new)?;
        let mut leaving = Vec::from_iter(old.map(|old| (old, path.clone())));
        while let Some((ino, path)) = leaving.pop() {
            self.pin_to(ino, base.map(|commit| Origin { commit, path: path.clone() }));
            for (name, child) in self.dir(ino).map(Dir::children).unwrap_or_default() {
                leaving.push((child, path.join(&String::from_utf8_lossy(&name))));
                self.journal_inode(child);
                self.emit(Record::Link { dir: ino, name, child: None });
            }
            if let Ok(gone) = self.inodes.dir_mut(ino) {
                gone.loaded = true;
            } else if self.node(ino)?.links.is_empty() {
                self.conflicts.replaced.insert(ino, path);
            }
            if Some(ino) != old {
                self.free_if_unused(ino);
            }
        }
        self.invalidations.add_name(dir, name.clone());
        self.touch(dir, Time::now())
    }

    /// A private file must not become public by being updated.
    fn keep_local_mode(&mut self, old: Ino, new: Ino) -> FsResult<()> {
        let is_file = |ino| matches!(self.node(ino).map(|node| &node.body), Ok(Body::File { .. }));
        if is_file(old) && is_file(new) && !self.node(new)?.journaled {
            let old = self.node(old)?.attr;
            let attr = &mut self.inodes.node_mut(new)?.attr;
            let perm = old.with_executable(attr.is_executable()).perm & 0o777;
            *attr = Attr { perm, uid: old.uid, gid: old.gid, ..*attr };
        }
        Ok(())
    }

    /// Makes an inode, lets `fill` write to it, and only then gives it its path.
    fn put_new(
        &mut self,
        path: &RepoPath,
        body: Body,
        perm: u16,
        fill: impl FnOnce(&mut Self, Ino) -> FsResult<()>,
    ) -> FsResult<Ino> {
        if let Some(old) = self.find(path)? {
            self.check_wholly_readable(old)?;
        }
        self.check_not_paused()?;
        let ino = self.inodes.add_local(body, perm);
        let placed = fill(self, ino).and_then(|()| self.edit(SLACK, |table| table.place(path, Some(ino))));
        self.free_if_unused(ino);
        placed.and(Ok(ino))
    }

    /// The path shows the old file or the whole new one, never a part. Nothing is read of `content` before all that is
    /// needed has been fetched.
    pub(in crate::workcopy) fn put_file(
        &mut self,
        path: &RepoPath,
        mut content: impl Read,
        executable: bool,
    ) -> FsResult<Entry> {
        // A private file must not become public by being rewritten.
        let attr = match self.find(path)?.map(|old| self.node(old)).transpose()? {
            Some(old) if matches!(old.body, Body::File { .. }) => old.attr,
            _ => Attr { perm: self.defaults().perm & 0o666, ..self.defaults() },
        };
        let ino =
            self.put_new(path, Body::empty_file(), attr.with_executable(executable).perm & 0o777, |table, ino| {
                let (mut hashing, mut offset, mut part) = (Hashing::new(io::sink()), 0, Vec::new());
                while content.by_ref().take(CHUNK).read_to_end(&mut part)? > 0 {
                    hashing.write_all(&part)?;
                    if part.len() as u64 == CHUNK && is_zero(&part) {
                        table.set_attr(ino, &AttrChange { size: Some(offset + CHUNK), ..AttrChange::default() })?;
                    } else {
                        table.write(ino, offset, &part)?;
                    }
                    offset += part.len() as u64;
                    part.clear();
                }
                table.inodes.hashes.insert(ino, hashing.finish().0);
                Ok(())
            })?;
        self.entry(ino).ok_or(Errno::EINVAL.into())
    }

    pub(in crate::workcopy) fn put_symlink(&mut self, path: &RepoPath, target: &[u8]) -> FsResult<Entry> {
        self.put_new(path, Body::Symlink(target.to_vec()), 0o777, |_, _| Ok(()))?;
        Ok(Entry::Symlink { target: target.into() })
    }

    /// Leaves a directory that is there already as it is.
    pub(in crate::workcopy) fn put_dir(&mut self, path: &RepoPath) -> FsResult<Ino> {
        match self.find(path)? {
            Some(dir) if self.is_dir(dir) => Ok(dir),
            _ => self.put_new(path, Body::fresh_dir(), self.defaults().perm, |_, _| Ok(())),
        }
    }

    /// A directory must be empty.
    pub(in crate::workcopy) fn remove_path(&mut self, path: &RepoPath) -> FsResult<()> {
        let (dir, ino) = self.find(&path.parent())?.zip(self.find(path)?).ok_or(Errno::ENOENT)?;
        self.remove(dir, path.name().as_bytes(), self.is_dir(ino))?;
        self.invalidations.add_name(dir, path.name().as_bytes().into());
        Ok(())
    }

    /// Makes the directories on the way, and replaces nothing.
    pub(in crate::workcopy) fn move_path(&mut self, from: &RepoPath, to: &RepoPath) -> FsResult<()> {
        let (from_dir, moved) = self.find(&from.parent())?.zip(self.find(from)?).ok_or(Errno::ENOENT)?;
        self.check_wholly_readable(moved)?;
        if to.is_beneath(from) {
            return Err(Errno::EINVAL.into());
        }
        let to_dir = match self.find(&to.parent())? {
            Some(dir) => dir,
            None => self.put_dir(&to.parent())?,
        };
        let (old_name, new_name) = (from.name().as_bytes(), to.name().as_bytes());
        self.rename((from_dir, old_name), (to_dir, new_name), Rename::NoReplace)?;
        self.invalidations.add_name(from_dir, old_name.into());
        self.invalidations.add_name(to_dir, new_name.into());
        Ok(())
    }
}
