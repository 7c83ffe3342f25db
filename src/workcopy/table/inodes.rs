//! The tree of inodes. It lies wholly in memory, and does no I/O.

use std::collections::HashSet;

use foldhash::HashMap;
use nix::errno::Errno;

use super::record::Record;
use crate::RepoPath;
use crate::base::hash::Hash;
use crate::base::ids::CommitId;
use crate::staging::Origin;
use crate::store::Entry;
use crate::workcopy::error::FsResult;
use crate::workcopy::node::{Anchor, Attr, Body, Data, Dir, Extent, Extra, Ino, Name, Node, Time};
use crate::workcopy::overlay::Overlay;

pub(super) struct Inodes {
    /// The nodes are boxed, since a hash table is up to half empty.
    nodes: HashMap<Ino, Box<Node>>,
    next_ino: u64,
    pub base: Option<CommitId>,
    pub base_moved_at: Time,
    /// This commit was sent off, and the base does not show its fate yet.
    pub submitted: Option<CommitId>,
    /// The hash of a local file is kept here until the file's next write.
    pub hashes: HashMap<Ino, Hash>,
    /// The host files of these inodes lie over committed files.
    pub overlays: HashMap<Ino, Overlay>,
    /// Committed files are shown with these. The time is when the base last moved before the table was opened. That is
    /// no older than any file's last change, so a build tool never takes a stale product for a fresh one.
    pub defaults: Attr,
    /// This rises whenever a directory leaves its path, or the base moves.
    pub layout_version: u64,
}

impl Inodes {
    pub(super) fn new(base: Option<CommitId>, defaults: Attr) -> Self {
        Self {
            nodes: HashMap::default(),
            next_ino: Ino::FIRST_FREE.0,
            base,
            base_moved_at: defaults.mtime,
            submitted: None,
            hashes: HashMap::default(),
            overlays: HashMap::default(),
            defaults,
            layout_version: 0,
        }
    }

    pub(crate) fn add_root(&mut self) {
        self.nodes.insert(Ino::ROOT, Node::new(self.defaults, Body::committed(&Entry::Dir, Anchor::Inherited)).into());
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Ino, &Node)> {
        self.nodes.iter().map(|(ino, node)| (*ino, &**node))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (Ino, &mut Node)> {
        self.nodes.iter_mut().map(|(ino, node)| (*ino, &mut **node))
    }

    pub(super) fn node(&self, ino: Ino) -> FsResult<&Node> {
        self.nodes.get(&ino).map(Box::as_ref).ok_or(Errno::ESTALE.into())
    }

    pub(crate) fn node_mut(&mut self, ino: Ino) -> FsResult<&mut Node> {
        self.nodes.get_mut(&ino).map(Box::as_mut).ok_or(Errno::ESTALE.into())
    }

    pub(super) fn dir(&self, ino: Ino) -> FsResult<&Dir> {
        self.node(ino)?.dir().ok_or(Errno::ENOTDIR.into())
    }

    pub(crate) fn dir_mut(&mut self, ino: Ino) -> FsResult<&mut Dir> {
        if let Body::Dir(dir) = &mut self.node_mut(ino)?.body { Ok(dir) } else { Err(Errno::ENOTDIR.into()) }
    }

    pub(super) fn is_dir(&self, ino: Ino) -> bool {
        self.dir(ino).is_ok()
    }

    /// Gives the directory and the name of an inode's first link.
    pub(crate) fn first_link(&self, ino: Ino) -> Option<&(Ino, Name)> {
        self.nodes.get(&ino)?.links.first()
    }

    /// Gives `dir`, and then each directory above it.
    pub(crate) fn way_up(&self, dir: Ino) -> impl Iterator<Item = Ino> {
        std::iter::successors(Some(dir), |dir| Some(self.first_link(*dir)?.0))
    }

    /// Says whether each directory has one name at most, and the way up from it ends.
    pub(crate) fn is_a_tree(&self) -> bool {
        let mut sound = HashSet::new();
        for (ino, node) in self.iter().filter(|(_, node)| node.dir().is_some()) {
            let unchecked = self.way_up(ino).take_while(|dir| !sound.contains(dir));
            let way: Vec<Ino> = unchecked.take(self.nodes.len() + 1).collect();
            if way.len() > self.nodes.len() || node.links.len() > usize::from(ino != Ino::ROOT) {
                return false;
            }
            sound.extend(way);
        }
        true
    }

    /// Gives a number to an inode that the journal does not know yet.
    pub(super) fn add(&mut self, attr: Attr, body: Body) -> Ino {
        let ino = Ino(self.next_ino);
        self.next_ino += 1;
        self.nodes.insert(ino, Node::new(attr, body).into());
        ino
    }

    /// Adds an inode that was made here and now.
    pub(crate) fn add_local(&mut self, body: Body, perm: u16) -> Ino {
        let now = Time::now();
        self.add(Attr { perm, atime: now, mtime: now, ctime: now, ..self.defaults }, body)
    }

    pub(crate) fn add_committed(&mut self, entry: &Entry, anchor: Anchor, arrived: Option<Time>) -> Ino {
        let time = arrived.unwrap_or(self.defaults.mtime);
        let perm = match entry {
            Entry::Symlink { .. } => 0o777,
            Entry::File { executable: false, .. } => self.defaults.perm & 0o666,
            _ => self.defaults.perm,
        };
        let mut body = Body::committed(entry, anchor);
        if let Body::Dir(dir) = &mut body {
            dir.arrived = arrived;
        }
        self.add(Attr { perm, atime: time, mtime: time, ctime: time, ..self.defaults }, body)
    }

    pub(super) fn remove(&mut self, ino: Ino) -> Option<Box<Node>> {
        self.hashes.remove(&ino);
        self.overlays.remove(&ino);
        self.nodes.remove(&ino)
    }

    /// Says where an inode's committed content is, if it has any.
    pub(super) fn origin(&self, mut ino: Ino) -> FsResult<Option<Origin>> {
        let mut names = Vec::new();
        let mut origin = loop {
            let node = self.node(ino)?;
            match (node.anchor(), node.links.first(), self.base) {
                (Some(Anchor::Pinned(origin)), ..) => break Origin::clone(origin),
                (Some(Anchor::Inherited), Some((parent, name)), _) => {
                    names.push(String::from_utf8_lossy(name));
                    ino = *parent;
                }
                (.., Some(commit)) if ino == Ino::ROOT => break Origin { commit, path: RepoPath::root() },
                _ => return Ok(None),
            }
        };
        for name in names.iter().rev() {
            origin.path = origin.path.join(name);
        }
        Ok(Some(origin))
    }

    /// Gives the path of an inode's first link, or `None` once it has none.
    pub(super) fn path_of(&self, mut ino: Ino) -> Option<Vec<u8>> {
        let mut names: Vec<&[u8]> = Vec::new();
        while ino != Ino::ROOT {
            let (parent, name) = self.first_link(ino)?;
            names.push(name);
            ino = *parent;
        }
        names.reverse();
        Some(names.join(&b'/'))
    }

    /// Gives what a commit would record for an inode. That is `None` for a special file, and for bytes not yet hashed.
    pub(super) fn entry(&self, ino: Ino) -> Option<Entry> {
        let node = self.nodes.get(&ino)?;
        match &node.body {
            Body::Dir(_) => Some(Entry::Dir),
            Body::Symlink(target) => Some(Entry::Symlink { target: target.clone().into() }),
            Body::Special(_) => None,
            Body::File { size, data } => {
                let hash = if let Data::Committed { hash, .. } = data { hash } else { self.hashes.get(&ino)? };
                Some(Entry::File { hash: *hash, size: *size, executable: node.attr.is_executable() })
            }
        }
    }

    /// Gives `None` if the record makes no sense here. `position` is where its payload lies in the journal.
    pub(super) fn apply(&mut self, record: Record, position: u64) -> Option<()> {
        match record {
            Record::Base { commit, at } => {
                (self.base, self.base_moved_at) = (commit, at);
                self.layout_version += 1;
            }
            Record::Submitted(commit) => self.submitted = commit,
            Record::Node { ino, attr, body } => {
                self.next_ino = self.next_ino.max(ino.0.checked_add(1)?);
                self.nodes.insert(ino, Node { journaled: true, ..Node::new(attr, body) }.into());
            }
            Record::Attr { ino, attr } => self.nodes.get_mut(&ino)?.attr = attr,
            Record::Extra { ino, extra } => {
                self.nodes.get_mut(&ino)?.extra = (extra != Extra::default()).then(|| Box::new(extra));
            }
            Record::Anchor { ino, anchor: new } => match &mut self.nodes.get_mut(&ino)?.body {
                Body::Dir(dir) => dir.anchor = new,
                Body::File { data: Data::Committed { anchor, .. }, .. } => *anchor = new,
                _ => return None,
            },
            Record::Data { ino, data: new } => {
                let Body::File { data, .. } = &mut self.nodes.get_mut(&ino)?.body else { return None };
                *data = new;
                self.overlays.remove(&ino);
                self.hashes.remove(&ino);
            }
            Record::Write { ino, offset, len } => {
                let (size, Data::Journal(extents)) = self.change_bytes(ino)? else { return None };
                let end = offset.checked_add(len)?;
                extents.retain(|old| old.offset < offset || old.offset + old.len > end);
                extents.push(Extent { offset, len, position });
                *size = end.max(*size);
            }
            Record::Resize { ino, size: new } => {
                let (size, data) = self.change_bytes(ino)?;
                *size = new;
                if let Data::Journal(extents) = data {
                    extents.retain(|extent| extent.offset < new);
                    for extent in extents {
                        extent.len = extent.len.min(new - extent.offset);
                    }
                } else if let Some(overlay) = self.overlays.get_mut(&ino) {
                    overlay.cover(new..u64::MAX);
                }
            }
            Record::Overlay { ino, file, ranges } => {
                let Body::File { data: Data::Host(_), .. } = self.nodes.get(&ino)?.body else { return None };
                self.overlays.insert(ino, Overlay::new(file, ranges)?);
            }
            Record::Patch { ino, offset, len } => {
                self.overlays.get_mut(&ino)?.patch(offset..offset.checked_add(len)?, position);
            }
            Record::Cover { ino, range } => self.overlays.get_mut(&ino)?.cover(range),
            Record::Link { dir, name, child } => self.link(dir, name, child)?,
            Record::Mark { dir, name, mark } => {
                let marks = &mut self.dir_mut(dir).ok()?.marks;
                match mark {
                    Some(mark) => marks.insert(name, mark),
                    None => marks.remove(&name),
                };
            }
            Record::Conflicts { .. } => return None,
        }
        Some(())
    }

    pub(super) fn link(&mut self, dir: Ino, name: Name, child: Option<Ino>) -> Option<()> {
        let old = self.dir_mut(dir).ok()?.set(name.clone(), child);
        let [dirs_gone, dirs_come] = [old, child].map(|ino| u32::from(ino.is_some_and(|ino| self.is_dir(ino))));
        self.layout_version += u64::from(dirs_gone);
        let subdirs = &mut self.dir_mut(dir).ok()?.subdirs;
        *subdirs = (*subdirs + dirs_come).checked_sub(dirs_gone)?;
        if let Some(old) = old {
            self.nodes.get_mut(&old)?.links.retain(|(parent, other)| (*parent, &*other) != (dir, &name));
        }
        if let Some(child) = child {
            self.nodes.get_mut(&child)?.links.push((dir, name));
        }
        Some(())
    }

    fn change_bytes(&mut self, ino: Ino) -> Option<(&mut u64, &mut Data)> {
        self.hashes.remove(&ino);
        let node = self.nodes.get_mut(&ino)?;
        node.revision = node.revision.wrapping_add(1);
        if let Body::File { size, data } = &mut node.body { Some((size, data)) } else { None }
    }
}
