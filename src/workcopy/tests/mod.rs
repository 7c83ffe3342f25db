//! The working copy in process: no root, mount or server.

mod concurrency;
mod large_dirs;
mod large_files;
mod random_steps;

use std::sync::Arc;

use super::SharedTable;
use super::node::{Body, Ino};
use super::table::{AttrChange, Rename, Table};
use super::upstream::Upstream;
use super::upstream::memory::MemoryUpstream;
use crate::RepoPath;
use crate::base::ids::CommitId;
use crate::test_support::path;

/// What a program does through the kernel, with a path for each inode.
impl SharedTable {
    #[track_caller]
    fn ino(&self, at: &str) -> Ino {
        self.with(|table| table.find(&path(at))).unwrap().unwrap_or_else(|| panic!("there is no `{at}`"))
    }

    /// Gives the inode at a path, which is made with `body` if it is not there.
    fn make(&self, at: &RepoPath, body: Body) -> Ino {
        if let Some(ino) = self.with(|table| table.find(at)).unwrap() {
            return ino;
        }
        let dir = self.make(&at.parent(), Body::fresh_dir());
        self.with(|table| table.create(dir, at.name().as_bytes(), body.clone(), 0o644, (0, 0))).unwrap()
    }

    fn truncate(&self, ino: Ino, size: u64) {
        self.with(|table| table.set_attr(ino, &AttrChange { size: Some(size), ..AttrChange::default() })).unwrap();
    }

    fn write_whole(&self, at: &str, bytes: &[u8]) -> Ino {
        let ino = self.make(&path(at), Body::empty_file());
        self.truncate(ino, 0);
        self.with(|table| table.write(ino, 0, bytes)).unwrap();
        ino
    }

    fn move_over(&self, from: &RepoPath, to: &RepoPath) {
        let (from_dir, to_dir) = (self.ino(from.parent().as_str()), self.make(&to.parent(), Body::fresh_dir()));
        let (from, to) = ((from_dir, from.name().as_bytes()), (to_dir, to.name().as_bytes()));
        self.with(|table| table.rename(from, to, Rename::Replace)).unwrap();
    }

    fn text(&self, at: &str) -> String {
        String::from_utf8(self.read(self.ino(at), 0, 1 << 30).unwrap()).unwrap()
    }
}

/// A table over an upstream in memory.
struct TestTable {
    table: SharedTable,
    upstream: Arc<MemoryUpstream>,
    base: CommitId,
    dir: tempfile::TempDir,
}

impl TestTable {
    fn new<'a>(files: impl IntoIterator<Item = (&'a str, &'a [u8])>) -> Self {
        let (upstream, dir) = (Arc::new(MemoryUpstream::new()), tempfile::tempdir().unwrap());
        let base = upstream.add_commit(files);
        let table = SharedTable::new(Table::open(dir.path(), Some(base)).unwrap(), upstream.clone());
        table.follow_scope(upstream.read_scope()).unwrap();
        Self { table, upstream, base, dir }
    }

    /// Dropping a table writes nothing, so this starts from what a killed daemon would leave.
    fn reopen(&mut self) {
        self.table = SharedTable::new(Table::open(self.dir.path(), None).unwrap(), self.upstream.clone());
        self.table.follow_scope(self.upstream.read_scope()).unwrap();
    }
}
