//! A process dies at each failpoint in turn, and at random under load. Nothing may be lost, and nothing may need help.

use std::collections::HashSet;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::*;

const SEED: &str = "seq 9 > edited; echo 1 > gone; mkdir swapped; echo 1 > swapped/f";
const WORK: &str =
    "sed -i s/1/one/ edited; rm -r gone swapped; echo 2 > swapped; mkdir -p d/e; seq 900000 > d/big; ln -s d link";

/// Read from the code, so that a new failpoint is tested without being listed.
pub fn failpoints(steps: &str) -> Vec<String> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../src");
    let found = World::embedded().sh(&format!("grep -rhoP 'failpoint\\(\"\\K({steps})[^\"]*' {}", source.display()));
    found.lines().map(str::to_owned).collect()
}

/// Runs a command that the failpoint cuts short, in whichever process comes to it.
pub fn crash(w: &mut World, point: &str, command: &str) {
    w.arm(point, "die");
    w.run(command);
    w.fired(point);
    eventually("the service", || {
        w.revive_service();
        w.run("section agent list").status.success()
    });
}

#[track_caller]
fn assert_sound(w: &World, context: &str) {
    let verified = w.run(&format!("section fs verify p; section fs verify --source {SOURCE}"));
    assert!(verified.status.success(), "{context}: {}", all_text(&verified));
    let (events, log) = (w.lines("section fs events p"), w.json("section log --fs p")["commits"].take());
    assert!(events.iter().zip(1..).all(|(event, seq)| event["seq"] == seq), "{context}");
    for kind in ["commit.accepted", "commit.materialized"] {
        let announced = events
            .iter()
            .rev()
            .filter(|event| event["kind"] == kind)
            .map(|event| event["subject_id"].as_str().unwrap());
        assert_eq!(announced.collect::<Vec<_>>(), field(&log, "commit_id"), "{context}: {kind}");
    }
}

#[test]
fn every_failpoint_belongs_to_a_step_that_is_tested() {
    // The last four are tested beside their features.
    let steps = "create|commit|materialize|index|sync|compact|gc|purge|upgrade|remove|move";
    assert_eq!(failpoints(".").len(), failpoints(steps).len());
}

#[test]
fn a_commit_that_dies_anywhere_lands_once_when_tried_again() {
    for point in failpoints("commit|materialize|index") {
        let mut w = World::shared(SEED);
        w.sh(&format!("cp -a seed expected; (cd expected; {WORK}; touch other); touch A/other; section commit apply A -m other; cd B; {WORK}"));
        crash(&mut w, &point, "section commit apply B -m work --sync");
        w.sh("section commit apply B -m work --sync --json > said || grep empty_commit said");
        w.assert_same(SOURCE, "expected");
        w.assert_same("B", "expected");
        assert_eq!(field(&w.json("section log")["commits"], "summary")[..2], ["work", "other"], "{point}");
        assert_sound(&w, &point);
    }
}

#[test]
fn a_merge_that_dies_anywhere_lands_once() {
    for point in [
        "commit.objects_stored",
        "commit.recorded",
        "commit.accepted",
        "materialize.file_exchanged",
        "materialize.recorded",
    ] {
        let mut w = World::reviewed(SEED);
        let id = w.propose("B", WORK);
        crash(&mut w, point, &format!("section proposal approve p {id}; section proposal merge p {id}"));
        w.sh(&format!("section fs gc p; section proposal merge p {id} --json > said || grep proposal_closed said"));
        assert_sound(&w, point);
        w.assert_same(SOURCE, "B");
    }
}

#[test]
fn a_creation_that_dies_anywhere_is_listed_nowhere_and_can_be_made_again() {
    for point in failpoints("create").iter().map(String::as_str).chain(["commit.accepted", "materialize.file_ready"]) {
        let mut w = World::new();
        w.sh(&format!("login alice; mkdir seed; cd seed; {SEED}"));
        crash(&mut w, point, "section fs create p --from seed");
        assert_eq!(w.json("section fs list")["filesystems"], serde_json::json!([]), "{point}");
        w.sh("section fs create p --from seed");
        w.assert_same(SOURCE, "seed");
        assert_sound(&w, point);
    }
}

#[test]
fn a_sync_that_dies_anywhere_leaves_the_old_state_or_the_new() {
    for point in failpoints("sync") {
        let mut w = World::shared(SEED);
        w.sh(&format!("(cd A; {WORK}; section commit apply -m work); sed -i s/9/nine/ B/edited; cp -a B old; cp -a A new; sed -i s/9/nine/ new/edited"));
        crash(&mut w, &point, "section fs sync B");
        assert_eq!(w.dirty("B"), ["update edited"], "{point}");
        assert!(["old", "new"].map(|it| snapshot(&w.path(it))).contains(&snapshot(&w.path("B"))), "{point}");
        w.sh("section fs sync B");
        w.assert_same("B", "new");
    }
}

#[test]
fn a_compaction_that_dies_anywhere_loses_no_work() {
    for point in failpoints("compact") {
        let mut w = World::shared(SEED);
        w.sh(&format!("cp -a seed expected; (cd expected; {WORK}); cd B; {WORK}"));
        crash(&mut w, &point, "for size in 9M $(yes 200k | head -30); do head -c $size /dev/zero > B/churn; done");
        w.sh("section commit status B; rm -f B/churn");
        w.assert_same("B", "expected");
    }
}

#[test]
fn a_collection_that_dies_anywhere_is_finished_by_the_next() {
    // Only a store of version 1 comes to that one.
    for point in failpoints("gc").into_iter().filter(|point| point != "gc.converted_file_removed") {
        let mut w = World::reviewed(SEED);
        let id = w.propose("B", WORK);
        crash(&mut w, &point, &format!("section proposal reject p {id}; section fs gc p"));
        assert_sound(&w, &point);
        assert_eq!(w.sh(&format!("section fs gc p > said; find {RECORDS}/store -type f | wc -l")), "1", "{point}");
    }
}

/// The image is copied without a sync while the commit stands still, so the copy holds only what was forced to the disk.
#[test]
fn power_loss_at_any_step_of_a_commit_loses_nothing_that_was_acknowledged() {
    for point in failpoints("commit|materialize|index") {
        let w = World::embedded();
        w.sh("truncate -s 96M disk; mkfs.ext4 -q disk; mount -o loop,commit=300 disk home");
        let w = w.seeded(SEED).attached();
        w.sh(&format!("cp -a seed expected; (cd expected; {WORK}; echo 1 > other); echo 1 > A/other; section commit apply A -m other; cd B; {WORK}; sync d/big"));
        w.arm(&point, "pause");
        let mut commit = w.command("section commit apply B -m work --sync &> said").spawn().unwrap();
        w.fired(&point);
        w.sh("cp --sparse=always disk after");
        ["A", "B"].iter().for_each(|dir| w.kill_daemon(dir));
        commit.wait().unwrap();
        w.sh("umount -l A B home; mount -o loop after home");
        w.sh("section commit apply B -m work --sync --json > said || grep empty_commit said");
        w.assert_same(SOURCE, "expected");
        assert_sound(&w, &point);
    }
}

/// The processes of Section that this world started.
fn processes(w: &World) -> Vec<Pid> {
    let mark = format!("SECTION_FAILPOINTS={}\0", w.path("failpoints").display());
    let is_ours = |dir: &Path| {
        let text = |name| String::from_utf8_lossy(&std::fs::read(dir.join(name)).unwrap_or_default()).into_owned();
        text("comm").starts_with("section") && text("environ").contains(&mark)
    };
    let all = std::fs::read_dir("/proc").unwrap().flatten().filter(|entry| is_ours(&entry.path()));
    all.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid::from_raw)).collect()
}

/// Each round is a file of its own. It is noted once it is closed, and a commit once it is acknowledged.
fn worker(dir: &str) -> String {
    format!(
        r#"until test -e stop; do
            round=$(( $(date +%s%N) / 1000 % 10000000000 ))
            section commit status {dir} || continue
            file={dir}-$((round % 16))/$round; size=$((round % 40 ? round % 9 * 30 : 700000))
            if (cd {dir} && test -e .section/root.json && mkdir -p $(dirname $file) && seq $size > $file); then echo $file $size >> closed; fi
            said=$(section commit apply {dir} -m $round --sync --json) && grep -o 'cmt_[0-9a-f]*' <<< $said | head -1 >> acknowledged || :
            test $((round % 10)) != 0 || section fs gc p || :
        done &> {dir}.log"#
    )
}

#[test]
fn random_kills_under_load_lose_no_closed_file_and_no_acknowledged_commit() {
    let (mut w, mut rng) = (World::shared(":"), fastrand::Rng::with_seed(amount("SECTION_SEED", 1)));
    let (mut left, has_ended) = (amount("SECTION_KILLS", 40), AtomicBool::new(false));
    let mut workers = ["A", "B"].map(|dir| w.command(&worker(dir)));
    std::thread::scope(|threads| {
        for worker in &mut workers {
            // A script has a time limit, which a long run outlasts.
            threads.spawn(|| {
                while !has_ended.load(Ordering::SeqCst) {
                    worker.status().unwrap();
                }
            });
        }
        while left > 0 {
            std::thread::sleep(Duration::from_millis(rng.u64(20..300)));
            w.revive_service();
            left -= u64::from(rng.choice(processes(&w)).is_some_and(|pid| kill(pid, Signal::SIGKILL).is_ok()));
        }
        has_ended.store(true, Ordering::SeqCst);
        std::fs::write(w.path("stop"), "").unwrap();
    });
    w.revive_service();

    w.sh("for dir in A B; do section commit status $dir; echo 1 > $dir/last-$dir; section commit apply $dir -m last --sync; done");
    w.sh(&format!("while read file size; do seq $size | cmp - {SOURCE}/$file; done < closed"));
    let history: HashSet<String> = field(&w.json("section log")["commits"], "commit_id").into_iter().collect();
    let (acknowledged, closed) = (w.read("acknowledged"), w.read("closed").lines().count());
    assert!(acknowledged.lines().count() > 5 && acknowledged.lines().all(|commit| history.contains(commit)));
    assert_sound(&w, "after the kills");
    println!("{closed} closed files and {} acknowledged commits are whole", acknowledged.lines().count());
}
