//! Large committed files that are changed in part.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::atomic::Ordering;

use fastrand::Rng;

use super::TestTable;
use crate::base::hash::Hash;
use crate::test_support::path;
use crate::workcopy::node::Ino;
use crate::workcopy::table::{Allocation, ConflictKind, Occasion};

const SIZE: usize = 5 << 20;

/// No byte is zero, so that a hole cannot pass for any.
fn committed_bytes() -> Vec<u8> {
    (1..=251).collect::<Vec<u8>>().repeat(SIZE / 251 + 1)[..SIZE].to_vec()
}

fn with_large_file() -> (TestTable, Vec<u8>) {
    let bytes = committed_bytes();
    (TestTable::new([("f", &bytes[..])]), bytes)
}

impl TestTable {
    /// Writes to `f`, and to the bytes that it should have.
    fn write_both(&self, expected: &mut Vec<u8>, offset: usize, bytes: &[u8]) {
        let ino = self.table.ino("f");
        self.table.with(|table| table.write(ino, offset as u64, bytes)).unwrap();
        expected.resize(expected.len().max(offset + bytes.len()), 0);
        expected[offset..offset + bytes.len()].copy_from_slice(bytes);
    }

    fn holds(&self, at: &str, expected: &[u8]) -> bool {
        self.table.read(self.table.ino(at), 0, 1 << 30).unwrap() == expected
    }

    fn host_file(&self) -> PathBuf {
        self.dir.path().join("data/0")
    }

    fn is_incomplete(&self) -> bool {
        let ino = self.table.ino("f");
        self.table.lock().node(ino).unwrap().is_incomplete()
    }

    fn journal_len(&self) -> u64 {
        fs::metadata(self.dir.path().join("journal")).unwrap().len()
    }
}

#[test]
fn the_first_write_fetches_nothing_and_takes_little_space() {
    let (test, mut bytes) = with_large_file();
    let ino = test.table.ino("f");
    test.upstream.is_down.store(true, Ordering::SeqCst);
    test.write_both(&mut bytes, SIZE, &[7; 1000]);
    test.write_both(&mut bytes, 3_000_001, &[8; 1000]);
    assert_eq!(test.table.read(ino, 3_000_001, 1000).unwrap(), [8; 1000]);
    assert!(test.table.read(ino, 3_000_000, 1000).is_err(), "a byte that could not be fetched was made up");
    assert!(fs::metadata(test.host_file()).unwrap().blocks() * 512 <= 256 << 10);
    test.upstream.is_down.store(false, Ordering::SeqCst);
    assert!(test.holds("f", &bytes));
    assert!(test.table.with(|table| table.read_start(ino, bytes.len() as u64)).unwrap() == bytes);
}

#[test]
fn random_changes_agree_with_plain_bytes() {
    for seed in 0..8 {
        let ((mut test, mut bytes), mut random, mut snapshots) = (with_large_file(), Rng::with_seed(seed), Vec::new());
        for step in 0..120 {
            let (ino, table) = (test.table.ino("f"), &test.table);
            // Half of the changes crowd the end, so that they overlap each other and the committed size.
            let offset = if random.bool() { random.usize(..SIZE) } else { SIZE - 20_000 + random.usize(..40_000) };
            let len = if random.u8(..4) == 0 { random.usize(1..400_000) } else { random.usize(1..9000) };
            match random.u8(..14) {
                0 => {
                    let size = offset.max(SIZE - 600_000);
                    table.truncate(ino, size as u64);
                    bytes.resize(size, 0);
                }
                1 | 2 => {
                    let (how, keep_size) =
                        (random.choice([Allocation::Zero, Allocation::Reserve]).unwrap(), random.bool());
                    table.with(|table| table.allocate(ino, offset as u64, len as u64, how, keep_size)).unwrap();
                    let size = if keep_size { bytes.len() } else { bytes.len().max(offset + len) };
                    bytes.resize(size, 0);
                    if how == Allocation::Zero {
                        bytes[offset.min(size)..(offset + len).min(size)].fill(0);
                    }
                }
                3 => table.compact(Occasion::Quiet).unwrap(),
                4 => table.tidy().unwrap(),
                5 => snapshots.push((step, table.lock().snapshot(ino).unwrap(), bytes.clone())),
                6 => {
                    for (step, snapshot, bytes) in snapshots.drain(..) {
                        assert!(table.read_whole(&snapshot).unwrap() == bytes, "seed {seed}: snapshot {step} changed");
                    }
                    test.reopen();
                }
                _ => test.write_both(&mut bytes, offset, &vec![random.u8(..); len]),
            }
            let (from, ino) = (offset.saturating_sub(5000).min(bytes.len()), test.table.ino("f"));
            let expected = &bytes[from..(from + len + 10_000).min(bytes.len())];
            assert!(
                test.table.read(ino, from as u64, len as u64 + 10_000).unwrap() == expected,
                "seed {seed}, step {step}"
            );
        }
        assert!(test.holds("f", &bytes) && !test.is_incomplete(), "seed {seed}");
    }
}

#[test]
fn writes_over_committed_bytes_come_back_when_power_loss_took_the_host_file() {
    for (keeps_length, is_compacted) in [(false, false), (true, false), (true, true)] {
        let (mut test, mut bytes) = with_large_file();
        test.write_both(&mut bytes, 100, &[1; 9000]);
        test.write_both(&mut bytes, 5000, &[2; 10]);
        test.write_both(&mut bytes, SIZE - 5, &[3; 10]);
        if is_compacted {
            // The second one copies from the positions that the first one gave.
            test.table.compact(Occasion::Quiet).unwrap();
            test.table.compact(Occasion::Quiet).unwrap();
        }
        fs::remove_file(test.host_file()).unwrap();
        if keeps_length {
            File::create(test.host_file()).unwrap().set_len(bytes.len() as u64).unwrap();
        }
        test.reopen();
        assert!(test.holds("f", &bytes) && !test.is_incomplete());
    }
}

#[test]
fn an_append_that_power_loss_took_is_reported_until_it_is_cut_off() {
    let (mut test, bytes) = with_large_file();
    test.write_both(&mut bytes.clone(), SIZE, b"more");
    fs::remove_file(test.host_file()).unwrap();
    test.reopen();
    test.reopen();
    assert!(test.is_incomplete());
    test.table.truncate(test.table.ino("f"), SIZE as u64);
    assert!(test.holds("f", &bytes) && !test.is_incomplete());
}

#[test]
fn the_journal_lets_go_of_writes_that_are_synced_and_of_no_later_one() {
    let (mut test, mut bytes) = with_large_file();
    test.write_both(&mut bytes, 0, &vec![1; 3 << 20]);
    let ino = test.table.ino("f");
    let mut settlement = test.table.lock().begin_settling(ino).unwrap().unwrap();
    settlement.file.sync().unwrap();
    test.write_both(&mut bytes, 10, b"late");
    assert!(test.table.lock().settle_some(&mut settlement).unwrap());
    test.table.compact(Occasion::Quiet).unwrap();
    assert!(test.journal_len() < 4096);

    File::options().write(true).open(test.host_file()).unwrap().write_all_at(&[1; 4], 10).unwrap();
    test.reopen();
    assert!(test.holds("f", &bytes));
}

#[test]
fn a_reader_fetches_in_large_pieces_however_scattered_the_writes() {
    let (test, mut bytes) = with_large_file();
    for offset in (0..SIZE).step_by(500) {
        test.write_both(&mut bytes, offset, &[0; 30]);
    }
    test.table.tidy().unwrap();
    let ino = test.table.ino("f");
    assert_eq!(test.table.lock().files_to_settle(), []);
    let (snapshot, mut found) = (test.table.lock().snapshot(ino).unwrap(), Vec::new());
    test.table.reader(&snapshot).read_to_end(&mut found).unwrap();
    assert!(found == bytes);
    assert_eq!(test.upstream.reads.load(Ordering::SeqCst), 2);
}

#[test]
fn only_what_was_written_is_compared_with_the_committed_file() {
    let (test, mut bytes) = with_large_file();
    let (ino, hash, old) = (test.table.ino("f"), Hash::of(&bytes), bytes[70_000]);
    for (byte, is_equal) in [(0, false), (old, true)] {
        test.write_both(&mut bytes, 70_000, &[byte]);
        let snapshot = test.table.lock().snapshot(ino).unwrap();
        assert_eq!(snapshot.equals_underlay(hash, &*test.upstream).unwrap(), Some(is_equal));
        assert_eq!(snapshot.equals_underlay(Hash::of(b"other"), &*test.upstream).unwrap(), None);
    }
}

#[test]
fn the_committed_bytes_stay_the_same_through_a_link_a_move_and_a_sync() {
    let (mut test, mut bytes) = with_large_file();
    test.write_both(&mut bytes, 9, b"\0ours");
    let ino = test.table.ino("f");
    test.table.with(|table| table.link(ino, Ino::ROOT, b"twin")).unwrap();
    test.table.move_over(&path("twin"), &path("d/moved"));
    let head = test.upstream.add_commit([("f", &vec![0; SIZE][..])]);
    let changes = test.upstream.diff(test.base, head);
    test.table.with_merges(|table| table.advance_over_theirs(head, &changes, &[])).unwrap();
    test.reopen();
    assert!(test.holds("f", &bytes) && test.holds("d/moved", &bytes));
    assert_eq!(Vec::from_iter(test.table.lock().conflicts().map(|(_, it)| it.kind)), [ConflictKind::Binary]);
}

#[test]
fn a_journal_of_the_first_version_gets_the_second_with_its_first_overlay() {
    let (mut test, mut bytes) = with_large_file();
    let journal = test.dir.path().join("journal");
    test.table.write_whole("small", b"kept");
    File::options().write(true).open(&journal).unwrap().write_all_at(b"SECTJNL1", 0).unwrap();
    test.reopen();
    assert!(fs::read(&journal).unwrap().starts_with(b"SECTJNL1"));
    test.write_both(&mut bytes, 1, b"new");
    assert!(fs::read(&journal).unwrap().starts_with(b"SECTJNL2"));
    test.reopen();
    assert!(test.holds("f", &bytes) && test.holds("small", b"kept"));
}

#[test]
fn zeros_stay_holes_in_a_file_that_is_copied_whole() {
    let mut bytes = vec![0; 3 << 20];
    bytes[1 << 20] = 1;
    let test = TestTable::new([("f", &bytes[..])]);
    test.write_both(&mut bytes, 5, b"x");
    test.table.put_file(&path("put"), &bytes[..], false).unwrap();
    assert!(test.holds("f", &bytes) && test.holds("put", &bytes));
    let space = |name| fs::metadata(test.host_file().with_file_name(name)).unwrap().blocks() * 512;
    assert!(space("0") <= 256 << 10 && space("1") < 3 << 20);
}
