//! Directories whose names are looked up one by one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;

use fastrand::Rng;

use super::TestTable;
use crate::api::working_copy::Take;
use crate::policy::region::Region;
use crate::test_support::path;
use crate::workcopy::node::Ino;
use crate::workcopy::table::{Consistency, Invalidation, Occasion, Tolerance};
use crate::workcopy::upstream::Upstream;

type Files = BTreeMap<String, String>;

fn as_bytes(files: &Files) -> impl Iterator<Item = (&str, &[u8])> {
    files.iter().map(|(path, text)| (path.as_str(), text.as_bytes()))
}

fn numbered(count: usize) -> Files {
    (0..count).map(|n| (format!("d/{n}"), format!("{n}\n"))).collect()
}

impl TestTable {
    fn with_large_dirs(files: &Files) -> Self {
        let test = Self::new(as_bytes(files));
        test.upstream.has_large_dirs.store(true, Ordering::SeqCst);
        test
    }

    fn listings(&self) -> usize {
        self.upstream.listings.load(Ordering::SeqCst)
    }

    fn find(&self, at: &str) -> Option<Ino> {
        self.table.with(|table| table.find(&path(at))).unwrap()
    }

    fn sync_to(&mut self, files: &Files) {
        let head = self.upstream.add_commit(as_bytes(files));
        let changes = self.upstream.diff(self.base, head);
        self.table.with_merges(|table| table.advance_over_theirs(head, &changes, &[])).unwrap();
        self.base = head;
    }

    /// Gives each uncommitted path, with what happened to it.
    fn work(&self) -> Vec<String> {
        let found = self.table.scan(Tolerance::Strict, Consistency::PerFile).unwrap();
        found.work.iter().map(|work| format!("{} {}", work.op(), String::from_utf8_lossy(&work.path))).collect()
    }

    /// Gives a file's text, or `None` for a directory.
    fn describe(&self, at: &str) -> Option<Option<String>> {
        let ino = self.find(at)?;
        let is_dir = self.table.lock().is_dir(ino);
        Some((!is_dir).then(|| self.table.text(at)))
    }

    fn all_beneath(&self, at: &str) -> Vec<(String, Option<String>)> {
        let mut all = Vec::new();
        for (name, _) in self.table.children(self.table.ino(at)).unwrap() {
            let child = path(at).join(&name).to_string();
            let text = self.describe(&child).unwrap();
            all.extend(if text.is_none() { self.all_beneath(&child) } else { Vec::new() });
            all.push((child, text));
        }
        all
    }
}

#[test]
fn reading_editing_status_sync_and_reopening_list_nothing() {
    let mut files = numbered(100);
    files.insert("d/.gitignore".to_owned(), "*.log\n".to_owned());
    let mut test = TestTable::with_large_dirs(&files);
    assert_eq!((test.table.text("d/7").as_str(), test.find("d/later")), ("7\n", None));
    test.table.write_whole("d/8", b"ours");
    test.table.write_whole("d/a.log", b"ignored");
    test.table.remove_path(&path("d/9")).unwrap();

    files.extend([("d/later", "new"), ("d/10", "theirs")].map(|(path, text)| (path.to_owned(), text.to_owned())));
    files.remove("d/7");
    test.sync_to(&files);
    for _ in 0..2 {
        assert_eq!(test.work(), ["update d/8", "delete d/9"]);
        assert_eq!([test.table.text("d/later"), test.table.text("d/10")], ["new", "theirs"]);
        assert_eq!([test.find("d/7"), test.find("d/9")], [None; 2]);
        test.reopen();
    }
    assert_eq!(test.listings(), 0);
    assert_eq!(test.table.children(test.table.ino("d")).unwrap().len(), 101);
}

#[test]
fn a_directory_is_loaded_after_many_lookups_and_keeps_its_inodes() {
    let files = numbered(200);
    let test = TestTable::with_large_dirs(&files);
    let look_up_all = || Vec::from_iter(files.keys().map(|at| test.table.ino(at)));
    assert_eq!(look_up_all(), look_up_all());
    assert_eq!(test.listings(), 1);
}

#[test]
fn a_name_that_was_missed_while_the_rights_narrowed_shows_when_they_widen() {
    let test = TestTable::with_large_dirs(&numbered(3));
    let dir = test.table.ino("d");
    test.table.lock().hold(dir);
    test.upstream.set_scope(Region::of(&["d/0".to_owned().try_into().unwrap()]));
    assert_eq!(test.find("d/1"), None);
    test.table.follow_scope(test.upstream.read_scope()).unwrap();
    test.upstream.set_scope(Region::everything());
    test.table.follow_scope(test.upstream.read_scope()).unwrap();
    assert!(test.table.lock().take_invalidations().contains(&Invalidation::Entry(dir, b"1"[..].into())));
    assert_eq!(test.table.text("d/1"), "1\n");
}

#[test]
fn a_name_that_was_looked_up_goes_when_it_leaves_the_scope() {
    let test = TestTable::with_large_dirs(&numbered(3));
    test.table.ino("d/1");
    test.upstream.set_scope(Region::of(&["d/0".to_owned().try_into().unwrap()]));
    test.table.follow_scope(test.upstream.read_scope()).unwrap();
    assert_eq!((test.find("d/1"), test.table.text("d/0").as_str()), (None, "0\n"));
}

fn random_path(random: &mut Rng) -> String {
    Vec::from_iter((0..random.usize(1..4)).map(|_| ["a", "b", "c", "d"][random.usize(..4)])).join("/")
}

/// Changes a commit's files. A file may take the place of a directory, and the other way round.
fn change_at_random(files: &mut Files, random: &mut Rng) {
    let at = path(&random_path(random));
    files.retain(|other, _| !path(other).is_within(&at) && !at.is_within(&path(other)));
    if random.u8(..4) > 0 {
        files.insert(at.to_string(), format!("{}\n", random.u32(..)));
    }
}

/// Takes one step, and gives all that it showed.
fn step_at_random(test: &mut TestTable, files: &mut Files, random: &mut Rng) -> String {
    let (at, other) = (path(&random_path(random)), path(&random_path(random)));
    let shown = |outcome: crate::workcopy::FsResult<()>| format!("{:?}", outcome.map_err(|error| error.errno()));
    match random.u8(..10) {
        0 | 1 if test.describe(at.as_str()) != Some(None) => {
            shown(test.table.put_file(&at, format!("{}\n", random.u32(..)).as_bytes(), false).map(drop))
        }
        2 => shown(test.table.remove_path(&at)),
        3 => shown(test.table.with(|table| table.move_path(&at, &other))),
        4 | 5 => {
            for _ in 0..random.usize(1..4) {
                change_at_random(files, random);
            }
            test.sync_to(files);
            let conflicts = BTreeSet::from_iter(test.table.lock().conflicts().map(|(path, _)| path.clone()));
            let take = if random.bool() { Take::Ours } else { Take::Theirs };
            let resolve = |at| format!("{at} {}", shown(test.table.with(|table| table.resolve(at, take))));
            Vec::from_iter(conflicts.iter().rev().map(resolve)).join(", ")
        }
        6 => test.work().join(", "),
        7 => {
            if random.bool() {
                test.table.compact(Occasion::Quiet).unwrap();
            }
            test.reopen();
            String::new()
        }
        _ => format!("{:?}", test.describe(at.as_str())),
    }
}

#[test]
fn single_lookups_show_the_same_as_listings_after_random_steps() {
    for seed in 0..150 {
        let [listed, looked_up] = [false, true].map(|has_large_dirs| {
            let (mut random, mut files) = (Rng::with_seed(seed), Files::new());
            for _ in 0..25 {
                change_at_random(&mut files, &mut random);
            }
            let mut test = TestTable::new(as_bytes(&files));
            test.upstream.has_large_dirs.store(has_large_dirs, Ordering::SeqCst);
            let steps = Vec::from_iter((0..40).map(|_| step_at_random(&mut test, &mut files, &mut random)));
            (steps, test.work(), test.all_beneath(""))
        });
        assert_eq!(listed, looked_up, "seed {seed}");
    }
}
