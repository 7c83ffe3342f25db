//! The model's random operations on three working copies of an embedded authority.

#[allow(unreachable_pub, reason = "the black-box tests use it too")]
#[path = "../../../tests/support/model.rs"]
mod model;

use std::collections::BTreeSet;

use self::model::{Contents, Directory, System, Tree};
use crate::RepoPath;
use crate::api::working_copy::{Commit, Resolve, Status, Sync};
use crate::api::{DiscardDrift, PrepareAttach};
use crate::client::Client;
use crate::client::mounts::MountRecord;
use crate::source::{NO_PROGRESS, ScanOptions};
use crate::store::Kind;
use crate::test_support::{TestFs, path};
use crate::workcopy::WorkingCopy;
use crate::workcopy::node::Body;
use crate::workcopy::table::AttrChange;

fn trimmed(text: &str) -> RepoPath {
    path(text.trim_end_matches('/'))
}

fn add_contents(copy: &WorkingCopy, at: &RepoPath, contents: &mut Contents) {
    let ino = copy.table.ino(at.as_str());
    if !copy.table().is_dir(ino) {
        let executable = copy.table.attr(ino).unwrap().is_executable();
        contents.insert(at.to_string(), (copy.table.text(at.as_str()), executable));
        return;
    }
    for (name, _) in copy.table.children(ino).unwrap() {
        add_contents(copy, &at.join(&name), contents);
    }
}

impl Tree for WorkingCopy {
    fn write(&self, at: &str, text: &str) {
        self.table.write_whole(at, text.as_bytes());
    }

    fn set_executable(&self, at: &str, executable: bool) {
        let ino = self.table.ino(at);
        let change = AttrChange { perm: Some(if executable { 0o755 } else { 0o644 }), ..AttrChange::default() };
        self.table.with(|table| table.set_attr(ino, &change)).unwrap();
    }

    fn rename(&self, from: &str, to: &str) {
        self.table.move_over(&trimmed(from), &trimmed(to));
    }

    fn remove(&self, at: &str) {
        let at = trimmed(at);
        let ino = self.table.ino(at.as_str());
        if matches!(self.table().node(ino).unwrap().body, Body::Dir(_)) {
            for (name, _) in self.table.children(ino).unwrap() {
                self.remove(at.join(&name).as_str());
            }
        }
        self.table.remove_path(&at).unwrap();
    }

    fn has(&self, at: &str) -> bool {
        self.table.with(|table| table.find(&trimmed(at))).unwrap().is_some()
    }

    fn contents(&self) -> Contents {
        let mut contents = Contents::new();
        add_contents(self, &RepoPath::root(), &mut contents);
        contents
    }
}

struct InProcess {
    copies: Vec<WorkingCopy>,
    backing_dir: Directory,
    fs: TestFs,
}

fn open(client: &Client, fs: &TestFs) -> WorkingCopy {
    let ticket = client.call(PrepareAttach(fs.fs)).unwrap();
    let record = MountRecord::unattached(client, fs.fs, &ticket, None);
    record.save(&fs.home).unwrap();
    WorkingCopy::open(&fs.home, record, ticket.head).unwrap()
}

impl System for InProcess {
    fn copy(&self, who: usize) -> &dyn Tree {
        &self.copies[who]
    }

    fn backing_dir(&self) -> &dyn Tree {
        &self.backing_dir
    }

    fn sync(&self, who: usize) -> BTreeSet<String> {
        self.copies[who].perform(Sync).unwrap().conflicts.iter().map(|conflict| conflict.path.to_string()).collect()
    }

    fn resolve(&self, who: usize, at: &str, take: &str) {
        self.copies[who].perform(Resolve { path: path(at), take: take.parse().unwrap() }).unwrap();
    }

    fn commit(&self, who: usize) -> Result<(), String> {
        let commit = Commit { summary: "step".to_owned(), sync: true, only: Vec::new() };
        self.copies[who].perform(commit).map(drop).map_err(|error| error.code().to_string())
    }

    fn status(&self, who: usize) -> Vec<(String, bool)> {
        self.copies[who].perform(Status).unwrap().paths.into_iter().map(|it| (it.path, it.kind == Kind::File)).collect()
    }

    /// Dropping a working copy writes nothing, so it leaves what a killed daemon would.
    fn crash_and_recover(&mut self, who: usize) {
        let record = self.copies.remove(who).record.clone();
        self.copies.insert(who, WorkingCopy::open(&self.fs.home, record, None).unwrap());
    }

    fn detach_and_attach(&mut self, who: usize) {
        self.copies[who].table().compact().unwrap();
        self.copies[who].table.close().unwrap();
        self.crash_and_recover(who);
    }

    fn adopt_drift(&self) {
        self.fs.owner.adopt(self.fs.fs, "outside", &ScanOptions::default(), NO_PROGRESS).unwrap();
    }

    fn discard_drift(&self) {
        self.fs.owner.call(DiscardDrift { fs: self.fs.fs, options: ScanOptions::default() }).unwrap();
    }
}

#[test]
fn no_edit_is_ever_lost() {
    for seed in model::seeds(8) {
        let fs = TestFs::new(&[]);
        let clients = [fs.owner.clone(), fs.agent("bob", "writer", &[]), fs.agent("carol", "writer", &[])];
        let copies = clients.iter().map(|client| open(client, &fs)).collect();
        model::run(InProcess { copies, backing_dir: Directory(fs.backing_dir()), fs }, seed);
    }
}
