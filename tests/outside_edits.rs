//! Writing, finishing or repairing a commit never takes a person's edit out of the backing source.

use nix::sys::signal::{Signal, kill};
use serde_json::{Value, json};

use crate::support::*;

fn last_event(w: &World, kind: &str) -> Value {
    w.lines("section fs events p").into_iter().rfind(|event| event["kind"] == kind).unwrap()["data"].take()
}

/// Alice's commit has died after it wrote its files, and before it said so.
fn interrupted() -> World {
    let w = World::embedded().seeded("echo old | tee edited reverted deleted restored untouched").attached();
    w.arm("materialize.written", "die");
    w.run("cd A; rm restored; echo new | tee edited reverted deleted untouched created; section commit apply -m all");
    w.fired("the commit");
    w.sh(&format!("cd {SOURCE}; echo mine > edited; echo old | tee reverted restored; rm deleted created"));
    w
}

#[test]
fn whatever_finishes_a_commit_leaves_later_edits_as_drift() {
    for finish in ["fs drift p", "commit repair p", "commit apply B -m next --sync", "fs verify p || :"] {
        let w = interrupted();
        w.sh(&format!("touch B/next; section {finish}"));
        assert_eq!(w.sh(&format!("cd {SOURCE}; cat edited reverted restored untouched | xargs")), "mine old old new");
        let expected = ["delete created", "delete deleted", "update edited", "create restored", "update reverted"];
        assert_eq!(drift(&w), expected, "{finish}");
        let events = w.lines("section fs events p");
        assert!(events.iter().any(|event| event["data"]["drifted"].as_array().is_some_and(|it| it.len() == 5)));
    }
}

#[test]
fn a_reader_lists_drift_and_finishes_nothing() {
    let w = World::embedded().seeded("echo old | tee a b").attached();
    w.arm("materialize.head_advanced", "die");
    w.run("section fs grant p carol --role reader; echo new | tee A/{a,b,c}; section commit apply A -m all");
    w.fired("the commit");
    let listed = w.json(&format!("echo mine > {SOURCE}/a; section --as carol fs drift p"));
    assert_eq!(op_paths(&listed["paths"]), ["update a"]);
    assert_eq!((w.listing(SOURCE), w.read(&format!("{SOURCE}/b"))), ("a b".to_owned(), "old\n".to_owned()));
}

#[test]
fn an_edit_outlasts_a_repair_that_fails_and_one_that_does_not() {
    let w = World::shared("mkdir a z; echo old | tee a/f z/f");
    w.sh(&format!("mount --bind -o ro {SOURCE}/z {SOURCE}/z; echo new | tee A/{{a,z}}/f"));
    w.error("section commit apply A -m both", 1, "materialization_failed");
    w.sh(&format!("grep new {SOURCE}/a/f; echo mine > {SOURCE}/a/f"));
    assert_eq!(w.error("section commit repair p", 1, "materialization_failed")["details"]["drifted"], json!(["a/f"]));
    assert_eq!(drift(&w), ["update a/f"]);
    w.sh(&format!("umount {SOURCE}/z; section commit repair p"));
    assert_eq!(w.sh(&format!("cat {SOURCE}/{{a,z}}/f")), "mine\nnew");
}

#[test]
fn an_edit_that_comes_between_the_last_look_and_the_exchange_is_kept_and_named() {
    let w = World::shared("echo old > f");
    w.arm("materialize.file_checked", "pause");
    let mut commit = w.command("echo new > A/f; section commit apply A -m race > said").spawn().unwrap();
    let writer = w.fired("the commit");
    w.sh(&format!("echo mine > {SOURCE}/f"));
    kill(writer, Signal::SIGCONT).unwrap();
    assert!(commit.wait().unwrap().success());
    let kept = field(&last_event(&w, "commit.materialized")["displaced"], "kept_at").remove(0);
    assert!(w.read("said").contains(&kept) && w.sh("section fs events p").contains(&kept));
    assert_eq!(w.sh(&format!("cat {kept} {SOURCE}/f")), "mine\nnew");
}

#[test]
fn a_file_that_a_program_has_open_is_kept_and_named_also_when_the_commit_fails() {
    let w = World::shared("mkdir z; echo old | tee changed removed read z/f");
    let open = format!("exec 3>> {SOURCE}/changed 4>> {SOURCE}/removed 5< {SOURCE}/read");
    let said = w.sh(&format!(
        "mount --bind -o ro {SOURCE}/z {SOURCE}/z; rm A/removed; echo new | tee A/{{changed,read,z/f}}; {open}
         section commit apply A -m all 2>&1 3>&- 4>&- || :; echo mine >&3; echo mine >&4"
    ));
    let displaced = last_event(&w, "commit.materialization_failed")["displaced"].take();
    assert_eq!(field(&displaced, "path"), ["removed", "changed"]);
    for kept in field(&displaced, "kept_at") {
        assert!(said.contains(&kept) && said.contains("error[materialization_failed]"), "{said}");
        assert_eq!(w.read(&kept), "old\nmine\n");
    }
}

#[test]
fn what_a_commit_moved_before_it_died_is_named_by_the_command_that_finishes_it() {
    let w = World::embedded().seeded("echo old > f").attached();
    w.arm("materialize.written", "die");
    w.run(&format!("exec 3>> {SOURCE}/f; echo new > A/f; section commit apply A -m dies 3>&- || echo mine >&3"));
    w.fired("the commit");
    let kept = field(&w.json("section fs drift p")["displaced"], "kept_at");
    assert_eq!((w.read(&kept[0]), kept.len()), ("old\nmine\n".to_owned(), 1));
    assert_eq!(field(&last_event(&w, "commit.materialized")["displaced"], "kept_at"), kept);
}

#[test]
fn an_open_file_stays_on_its_own_filesystem_and_out_of_history() {
    let w = World::embedded();
    w.sh("mkdir app; mount -t tmpfs none app; echo old > app/notes; section init app");
    let landed = w.json(
        "cd app; section run --name r -- sh -c 'echo new > notes'; exec 3>> notes
                         trap 'echo mine >&3' EXIT; section runs commit r -m notes",
    );
    let kept = field(&landed["displaced"], "kept_at").remove(0);
    assert_eq!((w.read(&kept), w.read("app/notes")), ("old\nmine\n".to_owned(), "new\n".to_owned()));
    assert_eq!(w.sh("cd app; section run -- ls -A"), "notes");
}

#[test]
fn a_discard_that_fails_names_what_it_had_moved() {
    let w = World::with_fs("mkdir a z; echo old | tee a/f z/f");
    w.sh(&format!("echo mine | tee {SOURCE}/{{a,z}}/f; mount --bind -o ro {SOURCE}/z {SOURCE}/z"));
    let displaced = w.error("section fs drift p --discard", 1, "io_error")["details"]["displaced"].take();
    assert_eq!(w.read(&field(&displaced, "kept_at")[0]), "mine\n");
    assert_eq!(last_event(&w, "drift.discarded")["displaced"], displaced);
}

/// The image is copied after a sync of something else, which on ext4 makes all names durable, and no other data.
#[test]
fn power_loss_in_a_large_commit_leaves_no_empty_file_to_pass_for_an_edit() {
    let w = World::embedded();
    w.sh("truncate -s 96M disk; mkfs.ext4 -q disk; mount -o loop,commit=300,noauto_da_alloc disk home");
    let w = w.seeded("echo old > xzz").attached();
    w.arm("materialize.file_exchanged", "pause");
    let script =
        "cd A; seq 200 | split -l 1; echo new > xzz; cp -a . ../expected; section commit apply -m many &> ../said";
    let mut commit = w.command(script).spawn().unwrap();
    w.fired("the commit");
    w.sh("echo 1 > home/other; sync home/other; cp --sparse=always disk after");
    ["A", "B"].iter().for_each(|dir| w.kill_daemon(dir));
    commit.wait().unwrap();
    w.sh("umount -l A B home; mount -o loop after home; section commit repair p");
    w.assert_same(SOURCE, "expected");
}

#[test]
fn readers_neither_wait_for_the_writer_nor_take_its_work_for_drift() {
    let w = World::shared("seq 40 | split -l 1; echo old > mine");
    w.sh(&format!(
        "section fs grant p carol --role reader; exec 9>> {RECORDS}/locks/writer; flock 9
                   timeout 20 section --as carol fs drift p; timeout 20 section --as carol fs verify p"
    ));
    let commits = "(cd A; i=0; until test -e ../stop; do
                       i=$((i + 1)); seq $i $((i + 39)) | split -l 1; rm -rf d*; mkdir d$i; touch d$i/f; section commit apply -m $i
                   done > /dev/null) &";
    w.sh(&format!(
        "{commits} for _ in $(seq 25); do
             section --as carol fs drift p --json > said; grep -q '\"paths\":\\[\\],\"left_out\":\\[\\]' said || {{ cat said; false; }}
             section --as carol fs verify p
         done; touch stop; wait $!"
    ));
}
