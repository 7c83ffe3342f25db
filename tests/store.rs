//! What the store costs, and what it does with damage.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering;

use nix::sys::signal::Signal;

use crate::support::proxy::Proxy;
use crate::support::service::{DIRECTORY_PROFILE, Service, bucket_profile};
use crate::support::*;

fn stored(w: &World) -> u64 {
    w.sh(&format!("cat {RECORDS}/store/* {RECORDS}/index/* | wc -c")).parse().unwrap()
}

/// Commits `edits` in A, and gives the bytes that the store grew by.
#[track_caller]
fn added_by(w: &World, edits: &str) -> u64 {
    let before = stored(w);
    w.sh(&format!("cd A; {edits}; section commit apply -m change"));
    stored(w).saturating_sub(before)
}

#[test]
fn content_is_compressed_and_stored_once_wherever_it_turns_up() {
    let w = World::shared(
        "seq 400000 > text; head -c 3M /dev/urandom > random; head -c 30k random > small; cp random twin",
    );
    assert!(stored(&w) < 4_000_000, "{}", stored(&w));
    assert!(added_by(&w, "cat random > again; cat small > small-again") < 2000);
    assert!(added_by(&w, "head -c 1M /dev/urandom > random") > 1 << 20);
    assert!(added_by(&w, "cat twin > random") < 2000);
    assert!(added_by(&w, "(head -c 1M twin; echo inserted; tail -c +1048577 twin) > random") < 300_000);
    w.sh("section fs sync B; diff -r A B; section fs verify p");
}

#[test]
fn one_entry_of_a_large_directory_costs_a_few_pieces() {
    let w = World::shared("mkdir d; seq 20000 | split -l 1 -a 5 -d - d/");
    for edit in ["echo more >> d/12345", "echo new > d/new", "rm d/00007"] {
        let before = w.sh(&format!("ls {RECORDS}/store"));
        w.sh(&format!("cd A; {edit}; section commit apply -m change"));
        let new = w.sh(&format!("ls {RECORDS}/store")).lines().find(|pack| !before.contains(pack)).unwrap().to_owned();
        let size = w.path(&format!("{RECORDS}/store/{new}")).metadata().unwrap().len();
        assert!(size < 40_000, "`{edit}` stored {size} bytes");
    }
    assert_eq!(w.sh("section fs sync B > said; ls B/d | wc -l; cat B/d/12345"), "20000\n12346\nmore");
}

#[test]
fn holes_cost_nothing_in_the_store_or_in_the_plain_file() {
    let w = World::shared(":");
    w.sh("cd A; echo start > sparse; truncate -s 100M sparse; echo middle >> sparse; truncate -s 200M sparse");
    w.sh(&format!("section commit apply A -m sparse; section fs sync B; cmp B/sparse {SOURCE}/sparse"));
    let plain = w.path(&format!("{SOURCE}/sparse")).metadata().unwrap();
    assert!(plain.len() == 200 << 20 && plain.blocks() < 1000 && stored(&w) < 20_000, "{plain:?}, {}", stored(&w));
}

#[test]
fn a_rename_or_a_chmod_keeps_the_plain_files_own_bytes() {
    let w = World::shared("mkdir d; seq 100000 > d/moved; seq 200000 > run; seq 300000 > linked");
    let inodes = |names: &str| w.sh(&format!("cd {SOURCE}; stat -c %i {names}"));
    // A person's other name for a file must not change with it.
    let before = w.sh(&format!("ln {SOURCE}/linked outside; cd {SOURCE}; stat -c %i d/moved run"));
    assert!(added_by(&w, "mv d e; chmod +x run linked") < 2000);
    assert_eq!(inodes("e/moved run"), before);
    assert_eq!(w.sh(&format!("stat -c %a outside {SOURCE}/linked {SOURCE}/run")), "644\n755\n755");
    w.assert_same("A", SOURCE);
    assert_eq!(drift(&w), [""; 0]);
}

#[test]
fn a_commit_through_a_service_sends_only_the_chunks_that_changed() {
    for on_bucket in [false, true] {
        let profile = |w: &World| if on_bucket { bucket_profile(w, None) } else { DIRECTORY_PROFILE.to_owned() };
        let w = World::served("", profile);
        let proxy = Proxy::to(&[&w.service().addr]);
        w.point_at("home", &proxy.addr);
        let w = w.seeded("head -c 20M /dev/urandom > big").attached();
        for edit in ["echo more >> big", "(head -c 5M big; echo in; tail -c +5242881 big) > ../new; cp ../new big"] {
            w.sh(&format!("cd A; {edit}; cp big ../expected"));
            let before = proxy.faults.bytes_sent.load(Ordering::Relaxed);
            w.sh("section commit apply A -m change");
            let sent = proxy.faults.bytes_sent.load(Ordering::Relaxed) - before;
            assert!((1000..400_000).contains(&sent), "`{edit}` sent {sent} bytes");
            w.sh("section fs attach p V --at HEAD; cmp V/big expected; section fs detach V");
        }
        w.sh("section fs verify p");
    }
}

#[test]
fn a_lost_or_damaged_index_is_made_again() {
    let w = World::shared("mkdir d; seq 3000 | split -l 1 -a 4 -d - d/; seq 900000 > big");
    w.sh("echo 1 > A/f; section commit apply A -m second; cp -a A expected");
    let damages = [
        "rm index/*",
        "rm -r index",
        "truncate -s 30 index/*",
        "for f in index/*; do printf 12345678 | dd of=$f bs=1 seek=$(($(stat -c %s $f) / 2)) conv=notrunc status=none; done",
    ];
    for damage in damages {
        w.sh(&format!("(cd {RECORDS}; {damage}); section fs attach p V --at HEAD"));
        w.assert_same("V", "expected");
        w.sh(&format!(
            "section fs detach V; section fs verify --source {SOURCE}; section fs gc p; ls {RECORDS}/index/*"
        ));
    }
    assert!(added_by(&w, "cat big > again") < 2000);
}

#[test]
fn a_damaged_copy_is_not_built_upon_and_committing_the_content_again_mends_it() {
    let w = World::shared("head -c 1M /dev/urandom > f");
    w.sh(&format!("printf damaged | dd of=$(ls {RECORDS}/store/*) bs=1 seek=500000 conv=notrunc status=none"));
    w.error("section fs verify p", 1, "verification_failed");
    w.sh("cp seed/f A/again; section commit apply A -m again; section fs sync B; cmp B/f seed/f; cmp B/again seed/f");
    w.sh("section fs gc p; section fs verify p");
}

#[test]
fn gc_deletes_nothing_that_a_damaged_pack_may_still_hold() {
    let w = World::shared("head -c 1M /dev/urandom > f");
    w.sh(&format!(
        "echo 1 > A/g; section commit apply A -m g; ls -S {RECORDS}/store/* | head -1 > name; cp $(< name) backup"
    ));
    w.sh("printf damaged | dd of=$(< name) bs=1 seek=500000 conv=notrunc status=none");
    w.error("section fs gc p", 1, "malformed_shared_metadata");
    w.sh("test -e $(< name); cp backup $(< name); section fs gc p; section fs verify p");
}

#[test]
fn mounts_read_on_while_gc_joins_the_packs() {
    let w = World::shared(":");
    w.sh("cd A; for n in $(seq 12); do seq $n 30000 > f$n; section commit apply -m $n; done; section fs sync ../B; cat ../B/f1");
    let before = stored(&w);
    w.sh("section fs gc p");
    assert!(stored(&w) < before && w.sh(&format!("ls {RECORDS}/store | wc -l")) == "1");
    w.assert_same("B", SOURCE);
    assert_eq!(w.json("section fs gc p")["freed_bytes"], 0);
}

/// The second service commits content whose only copy is in a pack that the first is about to delete.
#[test]
fn a_gc_that_is_paused_in_a_bucket_harms_nothing() {
    for point in ["gc.proposals_freed", "gc.repacked", "gc.retired"] {
        let w = World::served("", |w| bucket_profile(w, None)).seeded("seq 9 > f").attached();
        let id = w.propose("B", "head -c 300k /dev/urandom | tee ../garbage > g");
        w.sh(&format!("section proposal reject p {id}; section fs detach B"));
        let second = Service::start(&w, "127.0.0.1:0", &[]);
        w.point_at("other", &second.addr);
        w.sh("invite=$(sectiond --config service.toml invite eve)
              SECTION_HOME=$PWD/other section agent login eve --invite $invite; section fs grant p eve --role writer");

        w.arm(point, "pause");
        let mut gc = w.command("section fs gc p > gc-said 2>&1").spawn().unwrap();
        w.fired(point);
        w.sh("export SECTION_HOME=$PWD/other; section fs attach p E; cp garbage E/wanted; section commit apply E -m wanted
              section fs detach E");
        w.service().signal(Signal::SIGCONT);
        gc.wait().unwrap();
        // The client may have given up, and the service goes on all the same. This one waits its turn behind it.
        w.sh("section fs gc p; section fs verify p; section fs sync A; cmp A/wanted garbage");
    }
}

#[test]
fn the_log_of_a_path_finds_every_change_to_it_however_it_came() {
    let w = World::shared("mkdir -p d/e; echo 1 > d/e/f; echo 1 > other");
    w.sh("cd A; save() { section commit apply -m $1; }
          echo 2 > d/e/f; save edited; echo 2 > other; save unrelated; mv d moved; save moved
          mv moved d; save back; for n in $(seq 400); do echo $n > d/e/n$n; done; save many
          for f in d/e/*; do echo more >> $f; done; save all; rm d/e/f; save deleted; echo 3 > d/e/n1; save later");
    let log = |path: &str| field(&w.json(&format!("section log --fs p {path}"))["commits"], "summary").join(" ");
    assert_eq!(log("d/e/f"), "deleted all back moved edited Import seed");
    assert_eq!(log("d/e/n1"), "later all many");
    assert_eq!(log("moved/e"), "back moved");
}
