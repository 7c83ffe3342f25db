//! `section fs gc`, and what is cleared without it.

use nix::sys::signal::{Signal, kill};

use crate::support::*;

#[test]
fn gc_frees_closed_proposals_and_keeps_all_that_can_still_be_read() {
    let w = World::reviewed("seq 900000 > big");
    let [rejected, mounted, merged, open] = [
        "head -c 7000000 /dev/urandom > new; cp new shared",
        "echo mounted > new",
        "seq 900002 > new",
        "seq 900003 > new",
    ]
    .map(|edit| w.propose("B", &format!("rm -f shared; {edit}")));
    w.approve_and_merge(&merged);
    w.sh(&format!("section fs attach p T --at {mounted}; section proposal reject p {mounted}; section proposal reject p {rejected}; section fs drift p"));
    w.denied("section --as carol fs gc p", "no-grant");

    let freed = w.json("section fs gc p");
    assert!(freed["freed_bytes"].as_u64().unwrap() > 6_000_000 && freed["freed"]["proposals"]["count"] == 1, "{freed}");
    assert_eq!(w.sh(&format!("ls {RECORDS}/store | wc -l; cat T/new")), "1\nmounted");
    assert_eq!(w.json("section fs gc p")["freed_bytes"], 0);
    assert_eq!(w.json(&format!("section proposal show p {rejected}"))["proposal"]["freed"], true);
    w.error(&format!("section fs attach p R --at {rejected}"), 1, "proposal_closed");
    w.sh(&format!(
        "section fs verify p; section fs attach p O --at {open}; seq 900003 | cmp - O/new; cmp A/big seed/big"
    ));
}

#[test]
fn what_a_killed_commit_left_is_freed_and_staging_does_not_pile_up_without_gc() {
    let w = World::embedded().seeded(":").attached();
    for round in 0..3 {
        w.arm("commit.recorded", "die");
        w.fails(&format!("section fs status A; seq 90000{round} > A/big; section commit apply A -m killed"));
    }
    assert_eq!(w.sh("ls home/agentfs/staging/* | wc -l"), "1");
    let freed = w.json("section fs gc p")["freed"].take();
    assert_eq!([&freed["staging"]["count"], &freed["uploads"]["count"]], [1, 6]);
    assert_eq!(w.sh(&format!("find home/agentfs/staging {RECORDS}/{{commits,store,index}} -type f")), "");
    w.sh("section commit apply A -m whole; section fs verify p");
}

#[test]
fn gc_leaves_a_commit_in_progress_alone() {
    let w = World::shared(":");
    w.arm("commit.noted", "pause");
    w.sh("seq 900000 > A/big; echo 1 > A/small");
    let mut commit = w.command("section commit apply A -m paused > said").spawn().unwrap();
    let daemon = w.fired("the commit");
    assert_eq!(w.json("section fs gc p")["freed_bytes"], 0);
    kill(daemon, Signal::SIGCONT).unwrap();
    assert!(commit.wait().unwrap().success());
    w.assert_same("A", SOURCE);
}

#[test]
fn gc_refuses_a_source_that_is_ahead_of_its_control_store() {
    let w = World::embedded().seeded(":");
    w.sh("cp -a home/control backup; section fs attach p A; echo 1 > A/f; section commit apply A -m new; section fs detach A
          rm -r home/control; mv backup home/control");
    w.error("section fs gc p", 1, "malformed_shared_metadata");
    assert_eq!(w.sh(&format!("ls {RECORDS}/store | wc -l")), "1");
}

#[test]
fn a_daemons_log_stays_small() {
    let w = World::shared(":");
    let log = w.state_dir("A").join("daemon.log");
    w.sh(&format!("seq 500000 >> {}", log.display()));
    eventually("the log to be turned over", || log.metadata().unwrap().len() == 0);
}
