//! What goes on while something slow is under way, and what a snapshot keeps while the file changes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use nix::errno::Errno;

use super::TestTable;
use crate::Code;
use crate::policy::region::Region;
use crate::test_support::path;
use crate::workcopy::SharedTable;
use crate::workcopy::node::Ino;
use crate::workcopy::table::{Allocation, Consistency, Current, Occasion, Table, Tolerance};
use crate::workcopy::upstream::Upstream;

impl TestTable {
    fn until_calls_wait(&self, count: usize) {
        while self.upstream.waiting.load(Ordering::SeqCst) < count {
            thread::yield_now();
        }
    }

    fn uncommitted_paths(&self) -> Vec<String> {
        let found = self.table.scan(Tolerance::Strict, Consistency::PerFile).unwrap();
        found.work.iter().map(|work| String::from_utf8(work.path.clone()).unwrap()).collect()
    }
}

#[test]
fn a_silent_upstream_holds_up_only_the_calls_that_need_it() {
    let large = vec![b'x'; 3 << 20];
    let test = TestTable::new([("cold/f", &b"1"[..]), ("large", &large), ("small", b"a\n"), ("both", b"1\n-\n2\n")]);
    let theirs = [("cold/f", &b"1"[..]), ("large", &large), ("small", b"a\n"), ("both", b"1\n-\ntheirs\n")];
    let head = test.upstream.add_commit(theirs);
    let (table, changes) = (&test.table, test.upstream.diff(test.base, head));
    let (large_file, small_file) = (table.ino("large"), table.ino("small"));
    table.write_whole("both", b"ours\n-\n2\n");

    thread::scope(|scope| {
        let silence = test.upstream.fall_silent();
        scope.spawn(|| table.ino("cold/f"));
        scope.spawn(|| table.with(|table| table.write(large_file, 3 << 20, b"end")).unwrap());
        scope.spawn(|| table.with(|table| table.write(small_file, 2, b"b\n")).unwrap());
        scope.spawn(|| table.with_merges(|table| table.advance_over_theirs(head, &changes, &[])).unwrap());
        test.until_calls_wait(4);

        assert!(
            table.try_with(|table| table.find(&path("cold/f"))).is_none(),
            "a lookup that must fetch was not put off"
        );
        table.write_whole("new/f", b"unrelated");
        assert_eq!(table.text("new/f"), "unrelated");
        assert_eq!(test.uncommitted_paths(), ["both", "new", "new/f"], "a change showed before its fetch");
        drop(silence);
    });
    assert_eq!((table.text("small"), table.text("both")), ("a\nb\n".to_owned(), "ours\n-\ntheirs\n".to_owned()));
    assert!(table.text("large").as_bytes() == [&large[..], b"end"].concat(), "the large file was copied wrongly");
}

#[test]
fn a_file_that_could_not_be_fetched_stays_clean() {
    let large = vec![b'x'; 1 << 20];
    let test = TestTable::new([("large", &large[..]), ("small", b"a")]);
    let files = [test.table.ino("large"), test.table.ino("small")];
    test.upstream.is_down.store(true, Ordering::SeqCst);
    for ino in files {
        assert_eq!(test.table.with(|table| table.write(ino, 1, b"b")).unwrap_err().errno(), Errno::EIO);
        assert!(!test.table.lock().node(ino).unwrap().is_incomplete());
    }
    assert_eq!(test.uncommitted_paths(), [""; 0]);
    assert_eq!(std::fs::read_dir(test.dir.path().join("data")).unwrap().count(), 0, "a partial copy was left");
}

#[test]
fn a_listing_from_before_a_change_of_rights_is_fetched_again() {
    let test = TestTable::new([("open/f", &b""[..]), ("secret/f", b"")]);
    thread::scope(|scope| {
        let silence = test.upstream.fall_silent();
        let listing = scope.spawn(|| test.table.children(Ino::ROOT).unwrap());
        test.until_calls_wait(1);
        test.upstream.set_scope(Region::of(&["open/**".to_owned().try_into().unwrap()]));
        test.table.follow_scope(test.upstream.read_scope()).unwrap();
        drop(silence);
        assert_eq!(listing.join().unwrap().into_iter().map(|(name, _)| name).collect::<Vec<_>>(), ["open"]);
    });
}

#[test]
fn a_directory_that_is_loaded_in_slices_is_whole() {
    let names: Vec<String> = (0..10_000).map(|n| format!("d/{n}")).collect();
    let test = TestTable::new(names.iter().map(|name| (name.as_str(), &b""[..])));
    assert_eq!(test.table.children(test.table.ino("d")).unwrap().len(), names.len());
}

#[test]
fn snapshots_keep_their_bytes_through_any_later_change() {
    let (test, mut random) = (TestTable::new([]), fastrand::Rng::with_seed(1));
    let (table, mut bytes, mut snapshots) = (&test.table, Vec::new(), Vec::new());
    let ino = table.write_whole("f", b"");
    for step in 0..300 {
        // Small files lie in the journal, and large ones beside it.
        let reach = if step / 50 % 2 == 0 { 2000 } else { 900_000 };
        let (offset, len) = (random.usize(..reach), random.usize(1..reach / 4));
        match random.u8(..10) {
            0 | 1 => {
                let size = if random.bool() { 0 } else { offset };
                table.truncate(ino, size as u64);
                bytes.resize(size, 0);
            }
            2 if reach > 2000 => {
                table.with(|table| table.allocate(ino, offset as u64, len as u64, Allocation::Zero, false)).unwrap();
                bytes.resize(bytes.len().max(offset + len), 0);
                bytes[offset..offset + len].fill(0);
            }
            3 => {
                table.compact(Occasion::Quiet).unwrap();
                table.tidy().unwrap();
            }
            _ => {
                let written = vec![random.u8(1..); len];
                table.with(|table| table.write(ino, offset as u64, &written)).unwrap();
                bytes.resize(bytes.len().max(offset + len), 0);
                bytes[offset..offset + len].copy_from_slice(&written);
            }
        }
        if step % 7 == 0 {
            snapshots.push((step, table.lock().snapshot(ino).unwrap(), bytes.clone()));
        }
    }
    for (step, snapshot, bytes) in snapshots {
        assert!(table.read_whole(&snapshot).unwrap() == bytes, "the snapshot of step {step} has changed");
    }
}

#[test]
fn a_change_too_large_to_save_fails_the_snapshot_and_not_the_writer() {
    let test = TestTable::new([]);
    let ino = test.table.write_whole("f", b"start");
    test.table.truncate(ino, 40 << 20);
    let snapshot = test.table.lock().snapshot(ino).unwrap();
    test.table.truncate(ino, 1 << 20);
    assert_eq!(test.table.read_whole(&snapshot).unwrap_err().code(), Code::MountBusy);
}

/// Stops a writer when it is dropped, so that a failed assertion does not leave the test waiting for it.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

#[test]
fn a_scan_for_a_commit_sees_all_files_at_one_instant() {
    let (test, is_done) = (TestTable::new([]), AtomicBool::new(false));
    let table = &test.table;
    // The files in between make the scan take many slices.
    let (first, last) = (table.write_whole("a", &[0; 8]), table.write_whole("z", &[0; 8]));
    for n in 0..4000 {
        table.write_whole(&format!("m/{n}"), b"x");
    }
    thread::scope(|scope| {
        let _stop = Stop(&is_done);
        scope.spawn(|| {
            for count in (1_u64..).take_while(|_| !is_done.load(Ordering::SeqCst)) {
                for ino in [first, last] {
                    table.with(|table| table.write(ino, 0, &count.to_le_bytes())).unwrap();
                }
            }
        });
        for round in 0..10 {
            let work = table.scan(Tolerance::Strict, Consistency::Instant).unwrap().work;
            let [first, last] = [&work[0], &work[work.len() - 1]].map(|work| {
                let Some(Current::Local { file, .. }) = &work.new else { panic!("{work:?} is not a local file") };
                u64::from_le_bytes(table.read_whole(file).unwrap().try_into().unwrap())
            });
            assert!(first == last || first == last + 1, "round {round} saw {first} and {last}");
        }
    });
}

#[test]
fn a_sync_ends_and_loses_nothing_while_its_file_keeps_changing() {
    let middle = "-\n".repeat(20_000);
    let text = |top: &str| format!("{top}\n{middle}");
    let (test, is_done) = (TestTable::new([("f", text("old").as_bytes())]), AtomicBool::new(false));
    let head = test.upstream.add_commit([("f", text("new").as_bytes())]);
    let (table, changes) = (&test.table, test.upstream.diff(test.base, head));
    let append = |count: usize| {
        table.with(|table| {
            let ino = table.find(&path("f"))?.unwrap();
            table.write(ino, table.node(ino)?.size(), format!("{count}\n").as_bytes())
        })
    };
    append(0).unwrap();
    let appended = thread::scope(|scope| {
        let stop = Stop(&is_done);
        let writer = scope.spawn(|| {
            let counts = (1..).take_while(|_| !is_done.load(Ordering::SeqCst));
            counts.inspect(|count| append(*count).unwrap()).count()
        });
        let merged = table.with_merges(|table| table.advance_over_theirs(head, &changes, &[])).unwrap();
        assert_eq!(merged, [path("f")]);
        drop(stop);
        writer.join().unwrap()
    });
    let lines: String = (0..=appended).map(|count| format!("{count}\n")).collect();
    assert!(table.text("f") == text("new") + &lines, "some of {appended} appended lines were lost");
}

#[test]
fn a_file_that_moves_behind_a_scan_is_not_missed() {
    let test = TestTable::new([("m/.gitignore", &b"*.log"[..])]);
    test.table.write_whole("m/f", b"");
    test.table.write_whole("z", b"");
    thread::scope(|scope| {
        let silence = test.upstream.fall_silent();
        let scan = scope.spawn(|| test.uncommitted_paths());
        test.until_calls_wait(1);
        test.table.move_over(&path("z"), &path("a"));
        drop(silence);
        assert_eq!(scan.join().unwrap(), ["a", "m/f"]);
    });
}

#[test]
fn a_copy_up_is_not_begun_again_when_the_base_moves() {
    let large = vec![b'x'; 1 << 20];
    let test = TestTable::new([("large", &large[..])]);
    let (ino, head) = (test.table.ino("large"), test.upstream.add_commit([("large", &large[..])]));
    thread::scope(|scope| {
        let silence = test.upstream.fall_silent();
        scope.spawn(|| test.table.with(|table| table.write(ino, 0, b"y")).unwrap());
        test.until_calls_wait(1);
        test.table.with_merges(|table| table.advance_over_theirs(head, &[], &[])).unwrap();
        drop(silence);
    });
    assert!(test.dir.path().join("data/0").exists(), "the first copy was thrown away");
}

#[test]
fn a_change_during_a_compaction_is_kept() {
    let test = TestTable::new([]);
    test.table.write_whole("before", b"1");
    let mut compaction = test.table.lock().begin_compaction().unwrap();
    let written = compaction.write();
    test.table.write_whole("during", b"2");
    test.table.lock().end_compaction(&mut compaction, written).unwrap();

    let reopened = SharedTable::new(Table::open(test.dir.path(), None).unwrap(), test.upstream.clone());
    assert_eq!([reopened.text("before"), reopened.text("during")], ["1", "2"]);
}
