//! The guard of a working copy in a room, for the mount and for the requests alike.
//!
//! Each check asks the authority afresh, so someone who joins the room narrows the very next call.

use std::collections::{HashMap, HashSet};

use nix::errno::Errno;
use parking_lot::Mutex;

use super::error::FsResult;
use super::needs::Need;
use super::node::{Anchor, Ino};
use super::table::Table;
use crate::api::Usage;
use crate::base::limits::PATH_DEPTH;
use crate::policy::region::Target;
use crate::{Code, Error, RepoPath};

/// Outside a room it allows everything. Its own lock is taken after the table's.
pub struct RoomGuard(Option<Mutex<State>>);

#[derive(Default)]
struct State {
    /// Each open file has the path at which it was last allowed, for when it has none any more, and its count of opens.
    open: HashMap<Ino, (Vec<u8>, usize)>,
    /// These directories were made in the room. It has seen their names, even while they lead to nothing yet.
    made: HashSet<Ino>,
}

impl RoomGuard {
    pub(super) fn new(is_in_room: bool) -> Self {
        Self(is_in_room.then(Mutex::default))
    }

    pub fn is_in_room(&self) -> bool {
        self.0.is_some()
    }

    /// Checks one use of a path, committed or not.
    pub(crate) fn check_path(&self, table: &Table, path: &[u8], usage: Usage) -> FsResult<()> {
        if self.is_in_room() {
            table.answer(Need::Permission { path: RepoPath::lossy(path), usage })?;
        }
        Ok(())
    }

    /// Checks a lookup or a listing. In a room it gives the directory's path, for [`Self::sees`].
    pub fn enter(&self, table: &Table, dir: Ino) -> FsResult<Option<Vec<u8>>> {
        if !self.is_in_room() {
            return Ok(None);
        }
        let path = table.path_of(dir).ok_or(Errno::ENOENT)?;
        self.check_path(table, &path, Usage::Enter)?;
        Ok(Some(path))
    }

    /// Checks any use of an inode that the caller already has.
    pub fn check_inode(&self, table: &Table, ino: Ino, usage: Usage) -> FsResult<()> {
        let Some(state) = &self.0 else { return Ok(()) };
        let remembered = || state.lock().open.get(&ino).map(|(path, _)| path.clone());
        let path = table.path_of(ino).or_else(remembered).ok_or(Errno::EACCES)?;
        self.check_path(table, &path, if table.is_dir(ino) { Usage::Enter } else { usage })
    }

    /// Checks making or removing a name.
    pub fn check_name(&self, table: &Table, path: &[u8], is_dir: bool) -> FsResult<()> {
        self.check_path(table, path, if is_dir { Usage::Enter } else { Usage::Read })
    }

    /// Checks one end of a move. A directory takes along all that it holds.
    pub fn check_move(&self, table: &Table, path: &[u8], is_dir: bool) -> FsResult<()> {
        self.check_name(table, path, is_dir)?;
        if self.is_in_room() && is_dir {
            let path = RepoPath::lossy(path);
            if !table.readable()?.allows(Target::Beneath(&path)) {
                return Err(Error::new(Code::AudienceDenied, format!("the room sees only part of `{path}`")).into());
            }
        }
        Ok(())
    }

    /// Says whether the room, as of the last check, sees the inode at `path`. This covers uncommitted files too.
    pub fn sees(&self, table: &Table, path: &[u8], ino: Ino) -> FsResult<bool> {
        let Some(state) = &self.0 else { return Ok(true) };
        let path = RepoPath::lossy(path);
        if path.is_root() || is_seen(table, ino, &path, 0)? {
            return Ok(true);
        }
        Ok(state.lock().made.contains(&ino) && table.readable()?.may_reach(&path))
    }

    /// Says whether the room sees a path of that kind, whatever is or is not there.
    pub(super) fn allows(&self, table: &Table, path: &[u8], is_dir: bool) -> bool {
        if !self.is_in_room() {
            return true;
        }
        let (Ok(readable), path) = (table.readable(), RepoPath::lossy(path)) else { return false };
        if is_dir { readable.allows_dir(&path) } else { readable.allows(Target::Path(&path)) }
    }

    pub fn note_made(&self, dir: Ino) {
        if let Some(state) = &self.0 {
            state.lock().made.insert(dir);
        }
    }

    pub fn open(&self, table: &Table, ino: Ino) -> FsResult<()> {
        let Some(state) = &self.0 else { return Ok(()) };
        self.check_inode(table, ino, Usage::Open)?;
        let mut state = state.lock();
        let (path, opens) = state.open.entry(ino).or_default();
        *opens += 1;
        if let Some(current) = table.path_of(ino) {
            *path = current;
        }
        Ok(())
    }

    pub fn close(&self, ino: Ino) {
        let Some(state) = &self.0 else { return };
        let mut state = state.lock();
        match state.open.get_mut(&ino) {
            Some((_, opens)) if *opens > 1 => *opens -= 1,
            _ => _ = state.open.remove(&ino),
        }
    }
}

fn is_seen(table: &Table, ino: Ino, path: &RepoPath, depth: usize) -> FsResult<bool> {
    let (readable, node) = (table.readable()?, table.node(ino)?);
    // What was moved here is still read from where it was.
    if let Some(Anchor::Pinned(from)) = node.anchor()
        && from.path != *path
    {
        let source = if node.dir().is_some() { Target::Beneath(&from.path) } else { Target::Path(&from.path) };
        if !readable.allows(source) {
            return Ok(false);
        }
    }
    if table.underlay(ino).is_some_and(|underlay| !readable.allows(Target::Path(&underlay.file.at.path))) {
        return Ok(false);
    }
    let Some(dir) = node.dir() else { return Ok(readable.allows(Target::Path(path))) };
    if readable.allows_dir(path) || !readable.may_reach(path) || depth > PATH_DEPTH {
        return Ok(readable.allows_dir(path));
    }
    // An unchanged directory is only here because the authority listed it for this room.
    if dir.anchor == Anchor::Inherited && dir.marks.is_empty() {
        return Ok(true);
    }
    for (_, name, child) in dir.after(0) {
        if is_seen(table, child, &path.join(&String::from_utf8_lossy(name)), depth + 1)? {
            return Ok(true);
        }
    }
    Ok(false)
}
