//! S3 sources on a real MinIO, read back with another client, and several services on one FS.

use std::sync::atomic::Ordering;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::proxy::Proxy;
use crate::support::service::{Service, bucket_profile, server_setting};
use crate::support::*;

fn on_bucket(seed: &str) -> World {
    World::served("", |w| bucket_profile(w, None)).seeded(seed).attached()
}

pub fn remote(w: &World) -> String {
    format!("minio:section/{}/p", w.name())
}

/// Downloads the plain files into `pulled`.
fn pull(w: &World) {
    w.sh(&format!("rm -rf pulled; mkdir pulled; rclone -q copy --exclude '/.section/**' {} pulled", remote(w)));
}

#[test]
fn two_homes_on_two_services_share_a_bucket() {
    let w = World::served("", |w| bucket_profile(w, None));
    let second = Service::start(&w, "127.0.0.1:0", &[]);
    w.point_at("other", &second.addr);
    let said = w.sh("exec 2>&1; b() { SECTION_HOME=$PWD/other \"$@\"; }
        login agent-a; section fs create p --json; invite=$(sectiond --config service.toml invite agent-b)
        section fs grant p agent-b --role writer; section fs share p agent-b --json
        section watch p --agentfs > seen & b section agent login agent-b --invite $invite
        b section fs accept $(b section fs available | grep -o 'shr_.*') --json; b section fs attach p B --json
        echo hello > B/notes.txt; b section commit apply B --message 'update file' --json
        timeout 20 sh -c 'until grep -q commit.materialized seen; do sleep 0.05; done'
        section fs attach p A; cat A/notes.txt A/.section/root.json seen; section fs status p --json; section fs list --json");
    assert!(said.contains("\nhello\n") && said.contains("commit.accepted      agent-b"), "{said}");
    pull(&w);
    assert_eq!(w.read("pulled/notes.txt"), "hello\n");

    let everything = said
        + &w.sh(&format!(
            "rclone -q copy {} records; pg_dump -n {} '{}'; grep -ra '' home other records *.log | strings",
            remote(&w),
            w.name(),
            server_setting("SECTION_TEST_POSTGRES")
        ));
    assert!(everything.contains("heads/current.json") && everything.contains("COPY "));
    for key in ["ACCESS_KEY_ID", "SECRET_ACCESS_KEY"] {
        assert!(!everything.contains(&server_setting(&format!("RCLONE_CONFIG_MINIO_{key}"))), "{key} leaked");
    }
}

#[test]
fn the_bucket_holds_plain_files_under_their_own_names() {
    let w = on_bucket("echo 1 > x");
    let changes = [
        "for name in 'a#1' 'b?' 'c+d&e' 'f%20g' 'h i' é; do echo $name > \"$name\"; done; touch empty-file",
        "head -c 40M /dev/urandom > large; head -c 5M large > medium",
        "rm x; mkdir -p x/y; echo 2 > x/y/z; mv large moved",
        "rm -r x; echo 3 > x; echo more >> moved",
    ];
    for change in changes {
        w.sh(&format!("cd A; {change}; section commit apply -m change; section fs sync ../B"));
        pull(&w);
        w.sh("diff -r A pulled; diff -r A B");
    }
    w.sh("cd A; mkdir empty; ln -s nowhere link; chmod +x x; section commit apply -m kinds; section fs sync ../B; diff -r --no-dereference . ../B; test -x ../B/x");
    assert_eq!(
        w.sh(&format!("rclone cat {0}/link; rclone lsf -M --format M {0}/x | grep -o 100755", remote(&w))),
        "nowhere100755"
    );
    assert_eq!(drift(&w), [""; 0]);
}

#[test]
fn a_name_that_no_bucket_can_hold_is_refused_before_acceptance() {
    let w = on_bucket(":");
    for make in [
        "mkdir -p d/$(printf '%0200d/' 1 2 3 4 5); touch d/$(printf '%0200d/' 1 2 3 4 5)/too-long-for-a-key",
        "mkdir d; touch d/$'a\\nb'",
    ] {
        w.error(&format!("cd A; {make}; section commit apply -m no"), 1, "unsupported_path");
        w.sh("rm -r A/d; date +%N > A/f; section commit apply A -m yes");
    }
}

#[test]
fn outside_edits_in_the_bucket_are_drift() {
    let w =
        on_bucket("echo '*.log' > .gitignore; mkdir d; echo aaa > d/f; echo 1 > gone; echo 1 > same; chmod +x same");
    let edit = format!(
        "put() {{ echo $2 | rclone rcat {0}/$1; }}; put d/f bbb; put same 1; put new/n new; put x.log noise; rclone deletefile {0}/gone",
        remote(&w)
    );
    w.sh(&edit);
    assert_eq!(drift(&w), ["update d/f", "delete gone", "create new", "create new/n"]);
    for change in ["echo x > d/f", "echo x > gone", "mkdir new; echo x > new/n"] {
        w.error(&format!("(cd A; {change}); section commit apply A -m no"), 1, "remote_drift");
        w.sh("cd A; rm -rf new; section restore .");
    }
    let displaced = w.json("section fs drift p --discard")["displaced"].take();
    let mut kept: Vec<String> = field(&displaced, "kept_at")
        .iter()
        .map(|url| w.sh(&format!("rclone cat {}", url.replace("s3://", "minio:"))))
        .collect();
    kept.sort();
    assert_eq!((kept, drift(&w).len()), (vec!["bbb".to_owned(), "new".to_owned()], 0));

    w.sh(&format!("{edit}; section fs drift p --adopt -m outside; section fs sync A; echo 2 > A/same; section commit apply A -m after"));
    pull(&w);
    w.sh("diff -r -x x.log A pulled");
}

#[test]
fn a_bucket_is_probed_and_its_refusals_hold_no_key() {
    let proxy = Proxy::to(&[&server_setting("RCLONE_CONFIG_MINIO_ENDPOINT")]);
    let w = World::served("", |w| bucket_profile(w, Some(&format!("http://{}", proxy.addr))));
    proxy.faults.ignore_conditions.store(true, Ordering::SeqCst);
    w.error("login alice >&2; section fs create p", 2, "invalid_config");
    proxy.faults.ignore_conditions.store(false, Ordering::SeqCst);
    w.sh(&format!("section fs create p; echo theirs | rclone rcat {}2/x", remote(&w)));
    w.error("section fs create p2", 1, "name_taken");

    let w =
        World::served("", |w| bucket_profile(w, None).replace("secret_access_key = '", "secret_access_key = 'wrong"));
    let said = w.fails("login alice; section fs create p") + &w.read(w.service().log.to_str().unwrap());
    assert!(said.contains("SignatureDoesNotMatch") && !said.contains("KEYID") && !said.contains("SECRET"), "{said}");
}

#[test]
fn a_commit_cut_off_from_the_bucket_is_repaired() {
    let proxy = Proxy::to(&[&server_setting("RCLONE_CONFIG_MINIO_ENDPOINT")]);
    let w = World::served("", |w| bucket_profile(w, Some(&format!("http://{}", proxy.addr)))).seeded(":").attached();
    w.sh("mkdir A/d; seq 1500 | (cd A/d; split -l 1 -a 3)");
    std::thread::scope(|scope| {
        scope.spawn(|| w.error("section commit apply A -m many", 1, "materialization_failed"));
        eventually("the commit to be accepted", || w.sh("section watch p --once").contains("commit.accepted"));
        proxy.faults.down.store(true, Ordering::SeqCst);
    });
    w.error("section fs status p", 1, "service_unavailable");
    proxy.faults.down.store(false, Ordering::SeqCst);
    assert_eq!(w.json("section commit repair p")["repaired"], true);
    pull(&w);
    w.assert_same("A", "pulled");
}

/// Alice commits many files through one service, which gets `signal` once it has begun to write them.
/// Bob, through another, then changes and removes some of them.
fn interrupted(signal: Signal) -> (World, Service) {
    let mut w = World::served("", |w| bucket_profile(w, None));
    let first = Service::start(&w, "127.0.0.1:0", &[]);
    w.point_at("first", &first.addr);
    w = w.seeded(":").attached();
    let alice = "export SECTION_HOME=$PWD/first;";
    w.sh(&format!("{alice} login alice; section fs attach p F; mkdir F/d; seq 1000 | (cd F/d; split -l 1 -a 3)"));
    std::thread::scope(|scope| {
        scope.spawn(|| w.run(&format!("{alice} section commit apply F -m many")));
        eventually("the first file", || !w.sh(&format!("rclone lsf {}/d", remote(&w))).is_empty());
        first.signal(signal);
        assert_eq!(w.json("section fs status p")["fs"]["materialization_state"], "pending");
        w.sh(
            "section fs sync B; cd B/d; rm x?[a-m]?; for f in *; do echo bob > $f; done; section commit apply -m mine",
        );
    });
    (w, first)
}

fn assert_settled(w: &World) {
    pull(w);
    w.assert_same("B", "pulled");
    let of_commits: Vec<String> = w.kinds().into_iter().filter(|kind| kind.starts_with("commit.")).collect();
    assert_eq!(of_commits, ["commit.accepted", "commit.materialized"].repeat(2));
    let head: Value =
        serde_json::from_str(&w.sh(&format!("rclone cat {}/.section/agentfs/heads/current.json", remote(w)))).unwrap();
    assert_eq!((&head["commit_id"], drift(w).len()), (&w.json("section fs status p")["fs"]["head_commit_id"], 0));
}

#[test]
fn another_service_finishes_the_commit_of_one_that_was_killed() {
    let (w, first) = interrupted(Signal::SIGKILL);
    assert_settled(&w);
    let addr = first.addr.clone();
    drop(first);
    let _again = Service::start(&w, &addr, &[]);
    assert_eq!(w.json("SECTION_HOME=$PWD/first section commit status F")["paths"], json!([]));
}

#[test]
fn a_paused_materializer_leaves_nothing_stale_when_it_goes_on() {
    let (w, first) = interrupted(Signal::SIGSTOP);
    first.signal(Signal::SIGCONT);
    eventually("the paused commit to end", || w.read(first.log.to_str().unwrap()).contains(r#""method":"commit""#));
    assert_settled(&w);
}

#[test]
fn a_revocation_that_races_a_commit_is_never_followed_by_it() {
    let w = on_bucket(":");
    for round in 0..12 {
        w.sh(&format!("section fs grant p bob --role writer; echo {round} > B/f; section commit apply B -m race & sleep 0.{:03}; section fs revoke p bob; wait", round * 15));
    }
    let kinds = w.kinds();
    let mut since_revoked = kinds
        .split(|kind| kind == "grant.created")
        .flat_map(|run| run.iter().skip_while(|kind| *kind != "grant.revoked"));
    assert!(
        kinds.iter().filter(|kind| *kind == "grant.revoked").count() >= 12
            && !since_revoked.any(|kind| kind == "commit.accepted"),
        "{kinds:?}"
    );
}

#[test]
fn use_broker_reads_a_large_file_straight_from_the_bucket() {
    let w = on_bucket("head -c 30M /dev/urandom > large; echo small > small");
    let through_service = || w.sh(&format!("grep -c '\"content\"' {} || true", w.service().log.display()));
    w.sh("section fs grant p carol --capabilities read,use-broker --scope '*'; section --as carol fs attach p C; cmp C/large seed/large");
    assert_eq!(through_service(), "0");
    assert_eq!(w.lines("section fs audit p")[0]["path"], "large");
    w.sh("cat C/small");
    assert_eq!(through_service(), "1");
    w.sh("cmp B/large seed/large");
    assert_eq!(through_service(), "9");
}

#[test]
fn the_embedded_authority_takes_a_bucket_too() {
    let w = World::embedded();
    std::fs::write(
        w.path("home/config.toml"),
        format!("[control_service.source_profiles.local]\n{}", bucket_profile(&w, None)),
    )
    .unwrap();
    let w = w.seeded("echo 1 > f").attached();
    w.sh("echo 2 >> B/f; section commit apply B -m two");
    assert_eq!(w.sh(&format!("rclone cat {}/f", remote(&w))), "1\n2");
}
