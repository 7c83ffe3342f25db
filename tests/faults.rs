//! The disk, the clock, the bucket and the database misbehave. Each gives a clear error, and never wrong bytes.

use std::sync::atomic::Ordering;

use nix::sys::signal::{Signal, kill};

use crate::support::proxy::Proxy;
use crate::support::service::{Service, bucket_profile, server_setting};
use crate::support::*;

#[track_caller]
fn code_of(w: &World, script: &str) -> String {
    serde_json::from_str::<serde_json::Value>(&w.sh(&format!("{script} --json || :"))).unwrap()["error"]["code"]
        .as_str()
        .unwrap_or("done")
        .to_owned()
}

#[test]
fn a_full_or_read_only_source_refuses_a_commit_or_keeps_it_for_repair() {
    let w = World::new();
    w.sh("mkdir home/sources; mount -t tmpfs -o size=1m none home/sources");
    let w = w.seeded("echo old > f").attached();
    w.sh("head -c 6M /dev/urandom > A/f");
    // No room for the object; then room for that, and not for the plain file.
    for (option, code) in [("size=4m", "io_error"), ("ro", "io_error"), ("rw,size=9m", "materialization_failed")] {
        w.error(&format!("mount -o remount,{option} home/sources; section commit apply A -m full"), 1, code);
        assert_eq!((w.read(&format!("{SOURCE}/f")), w.listing(SOURCE)), ("old\n".to_owned(), "f".to_owned()));
    }
    w.sh("mount -o remount,size=40m home/sources; section commit repair p; section fs verify p");
    w.assert_same("A", SOURCE);
}

#[test]
fn a_commit_on_a_disk_that_fills_at_any_point_is_whole_or_not_at_all() {
    let w = World::embedded();
    w.sh("mount -t tmpfs -o size=8m none home");
    let w = w.seeded("echo old > f").attached();
    let mut codes = std::collections::BTreeSet::new();
    for pages in 0..30 {
        w.sh(&format!("echo {pages} > A/f; cat /dev/zero > home/filler || truncate -s -{} home/filler", pages * 4096));
        codes.insert(code_of(&w, "section commit apply A -m tight"));
        w.sh(&format!("rm home/filler; section commit repair p; section commit apply A -m roomy || :; grep -x {pages} {SOURCE}/f; section fs verify p"));
    }
    assert!(
        codes.len() > 1
            && codes
                .iter()
                .all(|code| ["done", "io_error", "service_unavailable", "materialization_failed"].contains(&&**code)),
        "{codes:?}"
    );
}

#[test]
fn a_paused_lock_holder_makes_others_wait_and_then_give_up_without_harm() {
    let w = World::embedded().seeded(":").attached();
    w.arm("commit.locked", "pause");
    let mut first = w.command("echo a > A/a; section commit apply A -m first > said").spawn().unwrap();
    let holder = w.fired("the first commit");
    assert_eq!(
        w.error("echo b > B/b; section commit apply B -m second --sync", 1, "metadata_write_conflict")["retryable"],
        true
    );
    kill(holder, Signal::SIGCONT).unwrap();
    assert!(first.wait().unwrap().success());
    w.sh("section commit apply B -m second --sync; section fs verify p");
    assert_eq!(w.listing(SOURCE), "a b");
}

#[test]
fn a_wrong_clock_reorders_nothing_and_a_service_goes_by_its_own() {
    let w = World::shared(":");
    for (n, skew) in ["+400d", "-400d", "+0d"].iter().enumerate() {
        w.sh(&format!("section fs detach B; faketime -f {skew} sh -c 'section --as bob fs attach p B; echo {n} > B/f; section commit apply B -m {n}' > said & wait $! || :"));
    }
    assert_eq!(field(&w.json("section fs verify p >&2; section log")["commits"], "summary"), ["2", "1", "0"]);
}

#[test]
fn a_clients_clock_neither_revives_a_grant_nor_dates_one() {
    let w = World::served("", |_| service::DIRECTORY_PROFILE.to_owned()).seeded(":");
    w.sh("section fs grant p bob --role reader --expires 1s; sleep 1.1");
    w.denied("faketime -f -1d section --as bob fs status p", "expired");
    let refusal = w.error("faketime -f +1d section fs grant p bob --role reader", 2, "invalid_arguments");
    assert!(refusal["message"].as_str().unwrap().contains("clock"));
}

#[test]
fn a_bucket_that_fails_now_and_then_is_retried_and_one_that_hangs_is_given_up() {
    let proxy = Proxy::to(&[&server_setting("RCLONE_CONFIG_MINIO_ENDPOINT")]);
    let w = World::served("", |w| bucket_profile(w, Some(&format!("http://{}", proxy.addr))))
        .seeded("echo 1 > f")
        .attached();
    proxy.faults.refuse_one_in.store(4, Ordering::SeqCst);
    w.sh("cd A; seq 40 | split -l 1; seq 900000 > big; section commit apply -m flaky; section fs verify p; section fs gc p");
    proxy.faults.down.store(true, Ordering::SeqCst);
    w.error("echo 2 > A/f; section commit apply A -m refused", 1, "service_unavailable");
    proxy.faults.down.store(false, Ordering::SeqCst);
    proxy.faults.refuse_one_in.store(0, Ordering::SeqCst);
    proxy.faults.silent.store(true, Ordering::SeqCst);
    w.error("section commit apply A -m silent", 1, "service_unavailable");
    proxy.faults.silent.store(false, Ordering::SeqCst);
    w.sh("section commit apply A -m back; section fs verify p; section fs sync B");
    w.assert_same("A", "B");
}

#[test]
fn a_database_that_crashes_and_restarts_under_load_loses_no_commit() {
    let mut w = World::embedded();
    let tools = format!(". {}/../scripts/servers.sh; data=$PWD/postgres", env!("CARGO_MANIFEST_DIR"));
    let port = w.sh(&format!("{tools}; chmod 755 .; install -d -o postgres postgres; postgres_tool initdb -D $data -U section -A trust --no-sync; free_port"));
    let control = format!(
        "{tools}; postgres_tool pg_ctl -D $data -l $data/log -w -m immediate -o '-h 127.0.0.1 -p {port} -k /tmp'"
    );
    struct Stop(std::process::Command);
    impl Drop for Stop {
        fn drop(&mut self) {
            let _ = self.0.status();
        }
    }
    let stop = Stop(w.command(&format!("{control} stop")));
    let config = format!(
        "[control_service]\ndatabase = 'postgres://section@127.0.0.1:{port}/postgres'\n[control_service.source_profiles.local]\n"
    );
    std::fs::write(w.path("service.toml"), config + service::DIRECTORY_PROFILE).unwrap();
    w.sh(&format!("{control} start"));
    (w.database, w.service) = (Some(String::new()), Some(Service::start(&w, "127.0.0.1:0", &[])));
    w.point_at("home", &w.service().addr);
    let (w, _stop) = (w.seeded(":").attached(), stop);

    w.sh(&format!(
        "(for i in $(seq 30); do touch A/$i; until section commit apply A -m $i --json >> said || tail -1 said | grep empty_commit; do :; done; done) &
         for round in 5 15; do until test -e {SOURCE}/$round; do sleep 0.01; done; {control} restart; done; wait $!"
    ));
    assert_eq!(w.sh("section fs verify p > report; section log | wc -l"), "30");
    w.assert_same("A", SOURCE);
    w.error(&format!("{control} stop; section log"), 1, "service_unavailable");
}
