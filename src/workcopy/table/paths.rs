//! Changes by path, for callers that are not the kernel. A symlink is never followed.

use std::io::{self, Read, Write};

use nix::errno::Errno;

use super::data::CHUNK;
use super::{FsResult, Rename, SLACK, Stale, Table};
use crate::RepoPath;
use crate::base::hash::Hashing;
use crate::store::Entry;
use crate::workcopy::node::{Attr, Body, Ino, Time};

impl Table {
    /// A directory's children by name, without those that no commit could hold.
    pub fn children(&mut self, dir: Ino) -> FsResult<Vec<(String, Ino)>> {
        self.open_listing(dir)?;
        let is_special = |ino| matches!(self.node(ino).map(|node| &node.body), Ok(Body::Special(_)));
        let named = self.dir(dir)?.after(0).filter(|(.., ino)| !is_special(*ino));
        let mut children: Vec<_> =
            named.filter_map(|(_, name, ino)| Some((str::from_utf8(name).ok()?.to_owned(), ino))).collect();
        children.sort();
        Ok(children)
    }

    pub fn hashed_entry(&mut self, ino: Ino) -> FsResult<Entry> {
        self.hash(ino)?;
        self.entry(ino).ok_or(Errno::EINVAL.into())
    }

    fn add_local(&mut self, body: Body, perm: u16) -> Ino {
        let now = Time::now();
        self.add(Attr { perm, atime: now, mtime: now, ctime: now, ..self.defaults }, body)
    }

    fn settle_at(&mut self, path: &RepoPath, ino: Ino, filled: FsResult<()>) -> FsResult<Entry> {
        let placed = filled.and_then(|()| {
            self.find(path)?.map_or(Ok(()), |old| self.check_wholly_seen(old))?;
            self.edit(SLACK, |table| table.place(path, Some(ino)))
        });
        self.release(ino);
        placed.and_then(|()| self.hashed_entry(ino))
    }

    /// The path shows the old file or the whole new one, never a part.
    pub fn put_file(&mut self, path: &RepoPath, mut content: impl Read, executable: bool) -> FsResult<Entry> {
        // A private file must not become public by being rewritten.
        let old =
            self.find(path)?.and_then(|old| self.nodes.get(&old)).filter(|old| matches!(old.body, Body::File { .. }));
        let attr = old.map_or(Attr { perm: self.defaults.perm & 0o666, ..self.defaults }, |old| old.attr);
        let ino = self.add_local(Body::empty_file(), attr.with_executable(executable).perm & 0o777);
        let mut fill = || {
            let (mut hashing, mut offset, mut part) = (Hashing::new(io::sink()), 0, Vec::new());
            while content.by_ref().take(CHUNK).read_to_end(&mut part)? > 0 {
                hashing.write_all(&part)?;
                self.write(ino, offset, &part)?;
                offset += part.len() as u64;
                part.clear();
            }
            self.hashes.insert(ino, hashing.finish().0);
            Ok(())
        };
        let filled = fill();
        self.settle_at(path, ino, filled)
    }

    pub fn put_symlink(&mut self, path: &RepoPath, target: &[u8]) -> FsResult<Entry> {
        let ino = self.add_local(Body::Symlink(target.to_vec()), 0o777);
        self.settle_at(path, ino, Ok(()))
    }

    /// Leaves a directory that is there already as it is.
    pub fn put_dir(&mut self, path: &RepoPath) -> FsResult<Ino> {
        if let Some(dir) = self.find(path)?.filter(|ino| self.is_dir(*ino)) {
            return Ok(dir);
        }
        let ino = self.add_local(Body::fresh_dir(), self.defaults.perm);
        self.settle_at(path, ino, Ok(())).map(|_| ino)
    }

    fn note_stale(&mut self, dir: Ino, path: &RepoPath) {
        self.stale.extend([Stale::Entry(dir, path.name().as_bytes().into()), Stale::Listing(dir)]);
    }

    /// A directory must be empty.
    pub fn remove_path(&mut self, path: &RepoPath) -> FsResult<()> {
        let (dir, ino) = self.find(&path.parent())?.zip(self.find(path)?).ok_or(Errno::ENOENT)?;
        self.remove(dir, path.name().as_bytes(), self.is_dir(ino))?;
        self.note_stale(dir, path);
        Ok(())
    }

    /// Makes the directories on the way, and replaces nothing.
    pub fn move_path(&mut self, from: &RepoPath, to: &RepoPath) -> FsResult<()> {
        let (from_dir, moved) = self.find(&from.parent())?.zip(self.find(from)?).ok_or(Errno::ENOENT)?;
        self.check_wholly_seen(moved)?;
        if to.is_beneath(from) {
            return Err(Errno::EINVAL.into());
        }
        let to_dir = self.find(&to.parent())?.map_or_else(|| self.put_dir(&to.parent()), Ok)?;
        self.rename((from_dir, from.name().as_bytes()), (to_dir, to.name().as_bytes()), Rename::NoReplace)?;
        self.note_stale(from_dir, from);
        self.note_stale(to_dir, to);
        Ok(())
    }
}
