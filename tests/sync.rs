//! Bringing a working copy up to the head: merges, conflicts, and what the kernel has cached.

use std::io::Write;

use serde_json::json;

use crate::support::*;

fn conflicts(w: &World) -> Vec<String> {
    let found = w.json("section commit status B")["conflicts"].take();
    field(&found, "path").into_iter().zip(field(&found, "kind")).map(|(path, kind)| format!("{path} {kind}")).collect()
}

/// Alice commits `theirs`; bob, who did `ours`, syncs.
fn diverged(seed: &str, theirs: &str, ours: &str) -> World {
    let w = World::shared(seed);
    w.sh(&format!("(cd B; {ours}); cd A; {theirs}; section commit apply -m theirs; section fs sync ../B"));
    w
}

#[test]
fn sync_replaces_what_changed_and_nothing_else() {
    let w = World::shared("mkdir -p d/gone; echo 1 > d/changed; echo 1 > d/same; echo 1 > d/gone/x");
    let identity = "stat -c '%i %y' B/d/same B/d/mine";
    let before =
        w.sh(&format!("echo mine > B/d/mine; chmod 600 B/d/changed; grep -rq . B; test ! -e B/d/new; {identity}"));
    w.sh("cd A; seq 5000 > d/changed; rm -r d/gone; mkdir d/new; echo 1 > d/new/y; section commit apply -m theirs; section fs sync ../B");
    assert_eq!(w.listing("B"), "d d/changed d/mine d/new d/new/y d/same");
    assert_eq!((w.read("B/d/changed"), w.sh(identity)), (w.read("A/d/changed"), before));
    assert_eq!(w.sh("stat -c %a B/d/changed; find B -type f -newer B/d/mine | sort"), "600\nB/d/changed\nB/d/new/y");
    assert_eq!(w.dirty("B"), ["create d/mine"]);
}

#[test]
fn edits_to_different_lines_and_to_the_mode_are_all_kept() {
    let w = diverged(
        "seq 9 | sed 's/$/\\r/' > f; seq 3 > g; seq 3 > h",
        "sed -i s/1/one/ f; chmod +x g; echo 4 >> h; echo same > both",
        "sed -i s/9/nine/ f; echo 4 >> g; chmod +x h; echo same > both",
    );
    assert_eq!(w.read("B/f"), "one\r\n2\r\n3\r\n4\r\n5\r\n6\r\n7\r\n8\r\nnine\r\n");
    assert_eq!(w.sh("cd B; stat -c '%a %s' g h"), "755 8\n755 8");
    assert_eq!(w.dirty("B"), ["update f", "update g", "update h"]);
    w.sh("section commit apply B -m merged");
    w.assert_same("B", SOURCE);
}

#[test]
fn each_kind_of_conflict_keeps_both_sides_and_blocks_commits() {
    let cases = [
        ("echo theirs > f", "echo ours > f", "f same_lines"),
        ("echo theirs > new", "echo ours > new", "new same_lines"),
        ("printf 'a\\0' > f", "printf 'b\\0' > f", "f binary"),
        ("ln -s a new", "ln -s b new", "new binary"),
        ("rm f", "echo ours > f", "f deleted_there"),
        ("echo theirs > f", "rm f", "f deleted_here"),
        ("echo theirs > d/x", "rm -r d", "d/x deleted_here"),
        ("rm -r d", "chmod +x d/x", "d/x deleted_there"),
        ("mkdir new; touch new/t", "echo ours > new", "new file_against_directory"),
        ("echo theirs > new", "mkdir new; touch new/o", "new file_against_directory"),
        ("touch d/t", "rm -r d; echo ours > d", "d file_against_directory"),
    ];
    for ((theirs, ours, expected), take) in cases.into_iter().flat_map(|case| [(case, "ours"), (case, "theirs")]) {
        let w = diverged("echo base > f; mkdir d; echo base > d/x", theirs, ours);
        w.kill_daemon("B");
        assert_eq!(conflicts(&w), [expected], "{theirs} against {ours}");
        assert_eq!(w.json("section fs status B")["next_actions"], json!(["resolve"]));
        w.error("section commit apply B -m no --sync", 1, "merge_conflict");
        w.sh(&format!("cd B; section fs resolve {} --take {take}", expected.split(' ').next().unwrap()));
        if take == "ours" {
            w.sh(&format!("(cd seed; {ours}); section commit apply B -m ours"));
            w.assert_same("B", "seed");
        }
        w.assert_clean("B");
        w.assert_same("B", SOURCE);
    }
}

#[test]
fn a_text_conflict_is_marked_and_can_be_edited() {
    let w = diverged("seq 9 > f", "sed -i 's/1/theirs/; s/9/nine/' f", "sed -i s/1/ours/ f");
    assert!(
        w.read("B/f").starts_with("<<<<<<< ours\nours\n=======\ntheirs\n>>>>>>> theirs\n2\n")
            && w.read("B/f").ends_with("nine\n")
    );
    w.error("section fs resolve B/f --take edited", 1, "merge_conflict");
    w.error("section fs resolve B/g --take ours", 1, "unknown_path");
    w.sh("section fs export out --from B; head -1 out/f.ours | grep -x ours");
    w.sh("echo agreed > B/f; section fs resolve B/f --take edited; section commit apply B -m agreed");
    assert_eq!(w.read(&format!("{SOURCE}/f")), "agreed\n");
}

#[test]
fn a_new_file_outlives_the_other_sides_removal_of_its_directory() {
    let w = diverged("mkdir d e; touch d/old e/old", "rm -r d; touch e/theirs", "touch d/ours; rm -r e");
    assert_eq!(w.listing("B"), "d d/ours e e/theirs");
    w.sh("section commit apply B -m both");
    w.assert_same("B", SOURCE);
}

#[test]
fn a_write_through_a_descriptor_from_before_the_sync_becomes_a_conflict() {
    let w = World::shared("echo base > f");
    let mut editor = std::fs::File::options().append(true).open(w.path("B/f")).unwrap();
    w.sh("echo theirs > A/f; section commit apply A -m theirs; section fs sync B");
    assert_eq!(conflicts(&w), [""; 0]);
    editor.write_all(b"late\n").unwrap();
    assert_eq!((conflicts(&w), w.read("B/f")), (vec!["f late_write".to_owned()], "theirs\n".to_owned()));
    drop(editor);
    w.sh("section fs detach B; section --as bob fs attach p B; section fs resolve B/f --take ours");
    assert_eq!(w.read("B/f"), "base\nlate\n");
}

#[test]
fn commit_with_sync_lands_on_a_moved_head_or_reports_the_conflict() {
    let w = World::shared("echo base > f");
    w.sh("mkdir A/d B/d; echo a > A/d/a; echo b > B/d/b; section commit apply A -m a");
    let commit = w.json("section commit apply B -m b --sync")["commit"].take();
    assert_ne!(commit["parent_commit_id"], commit["base_commit_id"]);
    assert_eq!(w.listing("B"), "d d/a d/b f");
    w.assert_clean("B");

    w.sh("echo a > A/f; echo b > B/f; section commit apply A -m a --sync");
    w.error("section commit apply B -m b --sync", 1, "merge_conflict");
    assert_eq!(w.read(&format!("{SOURCE}/f")), "a\n");
}

#[test]
fn a_sync_that_is_killed_leaves_the_old_state_or_the_new() {
    let w = World::shared("for i in $(seq 300); do seq 9 > $i; done");
    w.sh("sed -i s/^9/ours/ B/*");
    for round in 1..=8 {
        w.sh(&format!("sed -i '1s/.*/round {round}/' A/*; section commit apply A -m round"));
        w.sh(&format!(
            "section fs sync B & sleep 0.0{round}; kill -9 {}; wait $! || true; section commit status B",
            w.daemon("B")
        ));
        assert_eq!(w.sh("head -qn1 B/* | uniq | wc -l; tail -qn1 B/* | uniq"), "1\nours");
        let is_new = w.read("B/1").starts_with(&format!("round {round}"));
        assert_eq!(w.json("section commit status B")["stale"], !is_new);
    }
}

#[test]
fn one_inode_can_be_our_side_of_two_conflicts() {
    let w = diverged("echo 1 > x; echo 1 > y", "echo theirs | tee x y", "ln -f x y; echo mine > x");
    w.sh("section fs detach B; section --as bob fs attach p B; section fs resolve B/y --take theirs; section fs resolve B/x --take ours");
    w.kill_daemon("B");
    assert_eq!((w.dirty("B"), w.sh("cat B/x B/y")), (vec!["update x".to_owned()], "mine\ntheirs".to_owned()));
}

#[test]
fn a_late_write_to_a_file_that_is_in_conflict_already_is_a_conflict_of_its_own() {
    let w = World::shared("echo base > f");
    w.sh("exec 5>> B/f; echo ours >&5; echo theirs >> A/f; section commit apply A -m theirs; section fs sync B; echo late >&5");
    w.sh("echo agreed > B/f; section fs resolve B/f --take edited");
    assert_eq!(conflicts(&w), ["f late_write"]);
}

#[test]
fn a_commit_reports_the_conflicts_that_it_brings_to_work_it_left_out() {
    let w = World::shared("echo 1 > x; echo 1 > y");
    let done = w.json(
        "echo a > A/y; section commit apply A -m a; echo b | tee B/x B/y; section commit apply B -m b --sync --only x",
    );
    assert_eq!(field(&done["conflicts"], "path"), ["y"]);
}

#[test]
fn taking_theirs_spares_ignored_files() {
    let w = diverged("echo '*.env' > .gitignore", "touch d", "mkdir d; touch d/x d/my.env");
    w.error("section fs resolve B/d --take theirs", 1, "merge_conflict");
    w.sh("mv B/d/my.env B; section fs resolve B/d --take theirs; test -f B/d");
}
