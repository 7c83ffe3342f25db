//! A change to a large committed file costs what it touches, and keeps every promise.

use serde_json::json;

use crate::support::*;

const SEED: &str = "head -c 24M /dev/urandom > big";
/// `put FILE OFFSET TEXT` writes in place.
const PUT: &str = "put() { printf $3 | dd of=$1 bs=1M seek=$2 oflag=seek_bytes conv=notrunc status=none; }";

/// Runs `edits` in a working copy, and on the plain files in `seed`.
#[track_caller]
fn edit_both(w: &World, dir: &str, edits: &str) {
    w.sh(&format!("{PUT}; for dir in seed {dir}; do (cd $dir; {edits}); done"));
}

#[track_caller]
fn kilobytes(w: &World, path: &str) -> u64 {
    w.sh(&format!("du -sk {path} | cut -f1")).parse().unwrap()
}

#[test]
fn a_small_change_takes_little_space_and_commits_whole() {
    let w = World::shared(SEED);
    edit_both(&w, "A", "put big 12345678 middle; echo end >> big");
    assert!(kilobytes(&w, &format!("{}/data", w.state_dir("A").display())) < 256);
    w.kill_daemon("A");
    assert_eq!(w.dirty("A"), ["update big"]);
    w.sh(&format!("cmp A/big seed/big; section commit apply A -m part; cmp {SOURCE}/big seed/big"));
    w.assert_clean("A");
    edit_both(&w, "A", "put big 7 again");
    w.sh("section commit apply A -m again; section fs sync B; cmp B/big seed/big");
}

#[test]
fn every_kind_of_change_agrees_with_a_plain_file() {
    let w = World::shared(SEED);
    edit_both(
        &w,
        "A",
        r#"truncate -s 20000001 big; truncate -s 22M big; fallocate -p -o 5000 -l 1M big; fallocate -z -o 3000001 -l 77 big
           fallocate -l 23M big; ln big twin; put twin 19999999 across; mkdir d; mv big d/moved
           python3 -c 'import mmap
with open("twin", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
    for offset in range(9, 23 << 20, 1 << 19): mapped[offset] = 120'"#,
    );
    w.sh("section fs detach A; section fs attach p A; cmp A/twin seed/twin; section fs export out --from A");
    w.sh(&format!("section commit apply A -m all; for dir in out {SOURCE} A; do cmp $dir/twin seed/twin; cmp $dir/d/moved seed/twin; done"));
}

#[test]
fn a_file_is_clean_again_once_its_old_bytes_are_back() {
    let w = World::shared("seq 1000000 > big");
    edit_both(&w, "A", "put big 0 x");
    assert_eq!(w.dirty("A"), ["update big"]);
    assert!(w.sh("cd A; section diff").contains("-1\n+x\n"));
    edit_both(&w, "A", "put big 0 1");
    w.assert_clean("A");
}

#[test]
fn large_text_merges_and_other_bytes_conflict() {
    let w = World::shared("seq 700000 > text; head -c 6M /dev/urandom > big");
    edit_both(&w, "A", "put text 0 x");
    edit_both(&w, "B", "echo end >> text; put big 99 ours");
    w.sh("echo theirs >> A/big; section commit apply A -m theirs");
    assert_eq!(field(&w.json("section fs sync B")["conflicts"], "path"), ["big"]);
    w.sh("section fs resolve B/big --take ours; section commit apply B -m ours");
    w.sh(&format!("cmp {SOURCE}/text seed/text; cmp {SOURCE}/big seed/big"));
}

#[test]
fn what_was_written_is_exported_once_the_rest_may_not_be_read() {
    for loss in ["revoke p bob", "grant p bob --role writer --scope other/"] {
        let w = World::shared(SEED);
        edit_both(&w, "B", "put big 5000000 mine; put big 9000000 too; echo taken > big.partial");
        w.sh(&format!("section fs {loss}"));
        w.kill_daemon("B");
        assert_eq!(w.dirty("B"), ["update big", "create big.partial"]);
        assert!(w.fails("cat B/big").contains("Permission denied"));

        let report = w.json("section --as bob fs export out --from B");
        assert_eq!(report["exported"], json!(["big.partial"]));
        assert_eq!(
            report["partial"],
            json!([{"path": "big", "written": "big.partial2", "missing": "big.partial2.json"}])
        );
        assert_eq!(w.sh(r"test ! -e out/big; tr -d '\0' < out/big.partial2"), "minetoo");
        assert!(kilobytes(&w, "out") < 256);
        assert!(w.sh("section --as bob fs export again --from B").contains("big: in big.partial2"));
        // Someone who may read the committed file can put the two together.
        w.sh(r#"python3 -c 'import json
whole, committed = open("out/big.partial2", "r+b"), open("A/big", "rb").read()
for part in json.load(open("out/big.partial2.json"))["ranges"]:
    whole.seek(part["start"]); whole.write(committed[part["start"]:part["end"]])
whole.close()'; cmp out/big.partial2 seed/big"#);
    }
}

#[test]
fn a_room_does_not_see_a_changed_file_that_came_from_where_it_may_not_look() {
    let w = World::with_fs("mkdir open closed; touch open/a; head -c 6M /dev/urandom > closed/big");
    w.sh("section fs grant p bob --role writer; section fs grant p carol --role reader --scope open/
          section room set p r alice; section --as bob fs attach p B --room r");
    edit_both(&w, "B", "echo more >> closed/big; mv closed/big open/big");
    w.sh("section room set p r alice carol");
    assert_eq!(w.sh("ls B/open; section fs export out --from B > /dev/null; ls out"), "a");
    w.sh("section room set p r alice; cmp B/open/big seed/open/big");
}

/// The image is copied without a sync, so the copy holds only what was forced to the disk.
#[test]
fn power_loss_leaves_no_zeros_in_place_of_committed_bytes() {
    let w = World::embedded();
    w.sh("truncate -s 192M disk; mkfs.ext4 -q disk; mount -o loop,commit=300 disk home");
    let w = w.seeded("head -c 6M /dev/urandom > synced; head -c 6M /dev/urandom > unsynced");
    w.sh("section fs attach p A; sync -f home");
    // The sync of one file takes the journal to the disk, and with it the records of the other.
    edit_both(&w, "A", "put unsynced 3000000 one; put synced 70 two; echo end >> synced; sync synced");
    w.sh("cp disk after");
    w.kill_daemon("A");
    w.sh("umount -l A home; mount -o loop after home");
    assert_eq!(w.dirty("A"), ["update synced", "update unsynced"]);
    w.sh("cmp A/synced seed/synced; cmp A/unsynced seed/unsynced; section commit apply A -m kept");
}

#[test]
fn the_journal_does_not_keep_a_large_rewrite() {
    let w = World::shared(SEED);
    w.sh("head -c 20M /dev/urandom > new");
    edit_both(&w, "A", "dd if=../new of=big bs=1M conv=notrunc status=none");
    let journal = w.state_dir("A").join("journal").display().to_string();
    eventually("the journal to shrink", || kilobytes(&w, &journal) < 2048);
    w.kill_daemon("A");
    w.sh("section commit status A; cmp A/big seed/big");
}

#[test]
fn zeros_stay_holes_in_an_export_and_in_copy_mode() {
    let w = World::shared("echo start > big; truncate -s 16M big");
    edit_both(&w, "A", "put big 9000000 middle");
    w.sh("section fs export out --from A; section commit apply A -m part; section fs detach A; section fs attach p C --mode copy");
    for file in ["out/big", "C/big"] {
        w.sh(&format!("cmp {file} seed/big"));
        assert!(kilobytes(&w, file) < 256, "{file}");
    }
}
