//! Snapshots: taking them, standing on them, and freeing them.

use crate::support::*;

fn names(w: &World) -> Vec<String> {
    field(&w.json("section snapshot list p")["snapshots"], "name")
}

fn freed_snapshots(w: &World) -> u64 {
    w.json("section fs gc p")["freed"]["proposals"]["count"].as_u64().unwrap()
}

#[test]
fn a_snapshot_keeps_a_state_without_a_commit_until_it_is_dropped() {
    let w = World::shared("seq 9 > f; echo '*.log' > .gitignore");
    w.sh(
        "cd A; head -c 1M /dev/urandom | tee ../kept > big; echo 1 > ignored.log; section snapshot take first; rm big",
    );
    w.error("echo 1 > A/g; section snapshot take first A", 1, "name_taken");
    w.error("section snapshot take HEAD A", 1, "name_taken");
    assert_eq!(
        (names(&w), w.json("section log --fs p")["commits"].as_array().unwrap().len()),
        (vec!["first".into()], 1)
    );
    assert_eq!(op_paths(&w.json("section diff --fs p HEAD first --stat")["files"]), ["create big"]);
    assert_eq!(freed_snapshots(&w), 0);

    w.sh("section fs attach p V --at first; section snapshot drop p first");
    assert_eq!((freed_snapshots(&w), w.listing("V").as_str()), (0, ".gitignore big f"));
    w.sh("cmp V/big kept; section fs verify p; section fs detach V");
    assert!(w.json("section fs gc p")["freed_bytes"].as_u64().unwrap() > 1_000_000);
    w.error("section fs attach p V --at first", 1, "unknown_commit");
}

#[test]
fn a_working_copy_on_a_snapshot_commits_only_its_own_work() {
    let w = World::shared("seq 9 > f");
    w.sh("cd A; sed -i s/1/snapshot/ f; seq 900000 > only-there; section snapshot take start; section fs sync --to start");
    w.assert_clean("A");
    w.sh("section snapshot drop p start; cd A; sed -i s/9/mine/ f; mv only-there moved");
    assert_eq!(
        (freed_snapshots(&w), w.dirty("A").join(", ").as_str()),
        (0, "update f, create moved, delete only-there")
    );
    w.error(&format!("section snapshot drop p {}", names(&w)[0]), 1, "mount_busy");

    w.error("section commit apply A -m mine", 1, "stale_base");
    // The moved file's bytes are still the snapshot's.
    w.sh("section fs sync A");
    assert_eq!(freed_snapshots(&w), 0);
    w.sh(&format!("section commit apply A -m mine; seq 900000 | cmp - {SOURCE}/moved; section fs sync A"));
    assert_eq!(w.sh(&format!("sed -n '1p;9p' {SOURCE}/f")), "1\nmine");
    assert_eq!((names(&w).len(), freed_snapshots(&w)), (0, 1));
    w.sh(&format!("section fs verify p; section fs verify --source {SOURCE}; seq 900000 | cmp - A/moved"));
}

#[test]
fn a_proposal_made_on_another_holds_only_its_own_changes_and_keeps_its_base() {
    let w = World::reviewed("seq 9 > f");
    let first = w.propose("B", "sed -i s/1/first/ f");
    w.sh(&format!("section fs sync A --to {first}; section proposal reject p {first}"));
    let second = w.propose("A", "sed -i s/9/second/ f");
    w.sh("section restore A/f; section fs sync A");
    assert_eq!(freed_snapshots(&w), 0);
    w.approve_and_merge(&second);
    assert_eq!(w.sh(&format!("sed -n '1p;9p' {SOURCE}/f")), "1\nsecond");
    w.sh(&format!("section fs gc p; section fs verify p; section fs verify --source {SOURCE}"));
}

#[test]
fn a_snapshot_needs_the_right_to_propose_and_shows_nothing_outside_a_scope() {
    let w = World::with_fs("mkdir docs; echo 1 > docs/a; echo secret > hidden");
    w.sh("section fs grant p bob --role contributor --scope docs/; section fs grant p carol --role reader
          section --as bob fs attach p B; section --as carol fs attach p C; echo 2 | tee B/docs/b > C/b");
    w.denied("section snapshot take mine C", "no-grant");
    w.sh("section snapshot take mine B; section --as bob fs attach p V --at mine");
    assert_eq!((w.listing("V").as_str(), names(&w).len()), ("docs docs/a docs/b", 0));
}
