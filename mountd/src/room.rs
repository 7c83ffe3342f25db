//! The guards of a room mount. Each asks the authority afresh, so someone who joins narrows the very next call.

use std::collections::{HashMap, HashSet};

use nix::errno::Errno;
use parking_lot::Mutex;
use section::api::Usage;
use section::base::path::join_bytes;
use section::workcopy::node::Ino;
use section::workcopy::table::{FsResult, Table};

/// Only ever locked while the table is.
#[derive(Default)]
pub struct Room(Mutex<State>);

#[derive(Default)]
struct State {
    /// The path at which each open file was last allowed, for when it has none any more, and its count of opens.
    open: HashMap<Ino, (Vec<u8>, usize)>,
    /// Directories made in the room's sight. It has seen their names, even while they lead to nothing yet.
    made: HashSet<Ino>,
}

impl Room {
    /// Guards a lookup or a listing, and gives the directory's path.
    pub fn enter(&self, table: &mut Table, dir: Ino) -> FsResult<Vec<u8>> {
        let path = table.path_of(dir).ok_or(Errno::ENOENT)?;
        table.guard(&path, Usage::Enter).map(|()| path)
    }

    pub fn sees(&self, table: &Table, dir_path: &[u8], name: &[u8], ino: Ino) -> FsResult<bool> {
        Ok(table.room_sees(ino, &join_bytes(dir_path, name))?
            || self.0.lock().made.contains(&ino) && table.room_may_reach(&join_bytes(dir_path, name)))
    }

    /// Guards any use of an inode that the caller already has.
    pub fn check(&self, table: &mut Table, ino: Ino, usage: Usage) -> FsResult<()> {
        let remembered = || self.0.lock().open.get(&ino).map(|(path, _)| path.clone());
        let path = table.path_of(ino).or_else(remembered).ok_or(Errno::EACCES)?;
        table.guard(&path, if table.dir(ino).is_ok() { Usage::Enter } else { usage })
    }

    /// Guards making, removing or moving a name. Moving a directory takes along all that it holds.
    pub fn check_name(&self, table: &mut Table, dir: Ino, name: &[u8], is_dir: bool, moves: bool) -> FsResult<()> {
        let path = join_bytes(&self.enter(table, dir)?, name);
        table.guard(&path, if is_dir { Usage::Enter } else { Usage::Read })?;
        if is_dir && moves && !table.room_covers(&path) { Err(Errno::EACCES.into()) } else { Ok(()) }
    }

    pub fn note_made(&self, dir: Ino) {
        self.0.lock().made.insert(dir);
    }

    pub fn open(&self, table: &mut Table, ino: Ino) -> FsResult<()> {
        self.check(table, ino, Usage::Open)?;
        let mut state = self.0.lock();
        let (path, opens) = state.open.entry(ino).or_default();
        *opens += 1;
        table.path_of(ino).into_iter().for_each(|current| *path = current);
        Ok(())
    }

    pub fn close(&self, ino: Ino) {
        let mut state = self.0.lock();
        match state.open.get_mut(&ino) {
            Some((_, opens)) if *opens > 1 => *opens -= 1,
            _ => _ = state.open.remove(&ino),
        }
    }
}
