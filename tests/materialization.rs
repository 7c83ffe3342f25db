//! From an accepted commit to plain files: failures, repair, locks and writers that race.

use serde_json::json;

use crate::support::*;

/// Leaves alice's commit of `d/new` accepted, and its files unwritten.
fn failed(w: World) -> World {
    let w = w.seeded("mkdir d; echo 1 > d/f").attached();
    w.sh(&format!("mount --bind -o ro {SOURCE}/d {SOURCE}/d; echo new > A/d/new"));
    assert_eq!(w.error("section commit apply A -m new", 1, "materialization_failed")["retryable"], true);
    w
}

#[test]
fn a_failed_commit_stands_and_blocks_others_until_it_is_repaired() {
    let w = failed(World::new());
    let status = w.json("section fs status A");
    assert_eq!(
        (&status["fs"]["materialization_state"], &status["next_actions"]),
        (&json!("failed_to_materialize"), &json!(["repair"]))
    );
    assert_eq!(status["mount"]["base_commit_id"], status["fs"]["head_commit_id"]);
    assert!(w.kinds().ends_with(&["commit.accepted", "commit.materialization_failed", "fs.error"].map(String::from)));
    w.sh("echo more > A/more");
    for command in ["commit apply A -m more", "--as bob fs attach p B2", "commit repair p"] {
        w.error(&format!("section {command}"), 1, "materialization_failed");
    }
    w.denied("section --as carol commit repair p", "no-grant");

    w.sh(&format!("umount {SOURCE}/d; echo later > A/d/new"));
    assert_eq!(w.json("section --as bob commit repair p")["commit_id"], status["fs"]["head_commit_id"]);
    assert_eq!(w.read(&format!("{SOURCE}/d/new")), "new\n");
    assert_eq!(w.json("section commit repair p")["repaired"], false);
    w.sh("section commit apply A -m more");
    assert_eq!(w.kinds().iter().filter(|kind| *kind == "commit.accepted").count(), 3);
}

#[test]
fn repair_needs_the_store_or_the_staging_snapshot() {
    let w = failed(World::embedded());
    let head = w.json("section fs status p")["fs"]["head_commit_id"].take();
    let head = head.as_str().unwrap();
    let record: serde_json::Value = serde_json::from_str(&w.read(&format!("{RECORDS}/commits/{head}.json"))).unwrap();
    let manifest = format!("home/{}", record["staging_snapshot"]["manifest_path"].as_str().unwrap());
    assert_eq!(
        record["staging_snapshot"]["manifest_hash"],
        format!("sha256:{}", w.sh(&format!("sha256sum {manifest} | cut -c-64")))
    );

    w.sh(&format!("umount {SOURCE}/d; rm $(ls -t {RECORDS}/store/* | head -1); mv home/agentfs/staging kept"));
    w.error("section commit repair p", 1, "missing_commit_snapshot");
    w.sh(&format!("mv kept home/agentfs/staging; section commit repair p --commit {head}"));
    assert_eq!(w.read(&format!("{SOURCE}/d/new")), "new\n");
}

#[test]
fn the_next_writer_finishes_a_commit_whose_writer_was_killed() {
    let w = World::embedded().seeded(":").attached();
    w.sh("mkdir A/d; cd A/d; seq 5000 | split -l 1");
    let daemon = w.daemon("A");
    w.sh(&format!(
        "section commit apply A -m many & until test -e {SOURCE}/d; do :; done; kill -9 {daemon}; wait $! || true"
    ));
    eventually("the writer to be gone", || w.json("section --as bob fs status p")["next_actions"][0] == "repair");

    w.sh("echo b > B/b; section commit apply B -m b --sync");
    w.assert_same("B", SOURCE);
    w.assert_clean("A");
    assert_eq!(
        w.kinds().iter().filter(|kind| kind.starts_with("commit.")).collect::<Vec<_>>(),
        ["commit.accepted", "commit.materialized"].repeat(2)
    );
}

#[test]
fn a_lock_record_holds_writers_off_until_it_expires_or_its_holder_is_known_dead() {
    let w = World::shared(":");
    let status = w.json("section fs status A");
    let (now, token) = (w.sh("date +%s%3N").parse::<i64>().unwrap(), format!("lck_{}", "0".repeat(32)));
    let put = |key: &str, expires_in: i64, fenced: bool| {
        let lock = json!({ "schema_version": 1, "fs_id": status["fs"]["fs_id"], "lock_token": token, "owner_agent_id": status["agent"]["agent_id"],
            "created_at_ms": now - 1000, "expires_at_ms": now + expires_in, "fenced": fenced });
        std::fs::write(w.path(&format!("{RECORDS}/locks/{key}.json")), lock.to_string()).unwrap();
    };
    for key in [format!("head/{token}"), "head".to_owned()] {
        put(&key, 600_000, false);
        w.error("date +%N > A/f; section commit apply A -m no", 1, "metadata_write_conflict");
        put(&key, -1, false);
        w.sh("section commit apply A -m yes");
    }
    put(&format!("head/{token}"), 600_000, true);
    assert_eq!(w.sh(&format!("date +%N > A/f; section commit apply A -m yes >&2; ls {RECORDS}/locks/head")), "");
}

#[test]
fn no_commit_is_accepted_after_its_grant_is_revoked() {
    let w = World::shared(":");
    // Holding the fence stops bob's commit after its first checks have passed.
    let said = w.sh(&format!(
        "echo b > B/b; exec 9>> {RECORDS}/locks/writer; flock 9; section commit apply B -m b 9<&- 2>&1 &
         until find home/agentfs/staging -name manifest.json | grep -q .; do :; done; sleep 0.3
         section fs revoke p bob
         flock -u 9; wait"
    ));
    assert!(said.contains("error[grant_denied]"), "{said}");
    assert_eq!(w.sh(&format!("ls {SOURCE}; find {RECORDS}/commits {RECORDS}/store -type f")), "");
    assert_eq!(w.dirty("B"), ["create b"]);
}

#[test]
fn eight_agents_commit_at_once_and_history_stays_linear() {
    let w = World::with_fs("seq 80 > shared");
    w.sh(
        "for i in $(seq 8); do login a$i; section fs grant p a$i --role writer; section --as a$i fs attach p W$i; done",
    );
    w.sh("for i in $(seq 8); do
            (for n in 1 2 3 4; do echo $n > W$i/own$i; section commit apply W$i -m $n --sync; done
             sed -i \"s/^${i}0$/by $i/\" W$i/shared; section commit apply W$i -m shared --sync) & pids+=($!)
          done; for p in ${pids[@]}; do wait $p; done");
    let log = w.json("section log")["commits"].take();
    assert_eq!(field(&log, "parent_commit_id")[..40], field(&log, "commit_id")[1..]);
    assert_eq!(w.sh(&format!("grep -c ^by {SOURCE}/shared; cat {SOURCE}/own* | uniq -c | xargs")), "8\n8 4");
    w.sh("section fs sync W1");
    w.assert_same("W1", SOURCE);
}

#[test]
fn a_file_and_a_directory_take_each_others_place() {
    let w = World::shared("echo 1 > x");
    for change in [
        "rm x; mkdir -p x/y; echo 2 > x/y/z",
        "rm -r x; echo 3 > x",
        "rm x; ln -s /etc x",
        "rm x; mkdir x; echo 4 > x/passwd",
    ] {
        w.sh(&format!("cd A; {change}; section commit apply -m swap; section fs sync ../B"));
        w.assert_same("A", SOURCE);
        w.assert_same("A", "B");
    }
}

#[test]
fn a_symlink_in_the_backing_source_is_never_followed() {
    let w = failed(World::new());
    w.sh(&format!("umount {SOURCE}/d; mv {SOURCE}/d outside; ln -s $PWD/outside {SOURCE}/d"));
    assert_eq!(w.json("section commit repair p")["drifted"], json!(["d/new"]));
    assert_eq!(w.listing("outside"), "f");
}

#[test]
fn an_outside_edit_made_after_the_check_stays() {
    let w = failed(World::new());
    w.sh(&format!("umount {SOURCE}/d; echo person > {SOURCE}/d/new"));
    assert_eq!(w.json("section commit repair p")["drifted"], json!(["d/new"]));
    assert_eq!(
        (w.read(&format!("{SOURCE}/d/new")), drift(&w)),
        ("person\n".to_owned(), vec!["update d/new".to_owned()])
    );
}

#[test]
fn trying_a_killed_commit_again_finishes_it() {
    let w = World::embedded().seeded(":").attached();
    w.sh("mkdir A/d; cd A/d; seq 5000 | split -l 1");
    w.sh(&format!(
        "section commit apply A -m many & until test -e {SOURCE}/d; do :; done; kill -9 {}; wait $! || true",
        w.daemon("A")
    ));
    assert_eq!(w.json("section commit apply A -m many")["commit"]["materialization_state"], "materialized");
    w.assert_same("A", SOURCE);
}
