//! `section fs purge`. Each secret is random, so compression leaves its bytes as they are and a search can find them.

use crate::bucket::remote;
use crate::support::service::bucket_profile;
use crate::support::*;

/// Makes the files `../s1` to `../s3`, of which the last is large enough to be cut into chunks.
const SECRETS: &str =
    "head -c 3000 /dev/urandom > ../s1; head -c 3000 /dev/urandom > ../s2; head -c 1M /dev/urandom > ../s3";

/// Lists the files beneath `dir` that hold part of a secret.
fn holders(w: &World, dir: &str, secrets: &[&str]) -> Vec<String> {
    let needles: Vec<Vec<u8>> =
        secrets.iter().map(|name| std::fs::read(w.path(name)).unwrap()[2000..2032].to_vec()).collect();
    let holds = |file: &&str| {
        let bytes = std::fs::read(w.path(file)).unwrap_or_default();
        needles
            .iter()
            .any(|needle| bytes.windows(needle.len()).any(|window| window[0] == needle[0] && window == needle))
    };
    w.sh(&format!("find {dir} -type f")).lines().filter(holds).map(str::to_owned).collect()
}

#[track_caller]
fn assert_gone(w: &World, dir: &str, secrets: &[&str]) {
    assert_eq!(holders(w, dir, secrets), [""; 0]);
}

fn with_three_versions() -> World {
    let w = World::shared(&format!("{SECRETS}; cp ../s1 key; echo kept > other"));
    w.sh("for n in 2 3; do cp s$n A/key; section commit apply A -m version$n; done; section fs sync B; cmp B/key s3");
    w
}

#[test]
fn every_version_goes_from_every_place_and_history_still_verifies() {
    let w = with_three_versions();
    w.sh("head -c 3000 /dev/urandom > s4; head -c 3000 /dev/urandom > s5; cp s4 B/key; cp s1 B/uncommitted-copy");
    let proposal = w.json("section commit propose B --only B/key -m proposed")["proposal"]["proposal_id"].take();
    w.sh(&format!("cp s5 {SOURCE}/key; section fs drift p --discard; echo mine > B/work"));
    let all = ["s1", "s2", "s3", "s4", "s5"];
    assert!(all.iter().all(|secret| !holders(&w, "home", &[secret]).is_empty()));
    let head = w.json("section fs status p")["fs"]["head_commit_id"].take();

    let refused = w.error("section fs purge p key", 2, "invalid_arguments");
    let notes = refused["details"]["notes"].to_string();
    assert!(
        ["4 versions", "uncommitted-copy", "displaced/", "git's own history"].iter().all(|it| notes.contains(it)),
        "{notes}"
    );
    w.denied("section --as bob fs purge p key --yes", "owner-only");
    w.sh("cmp A/key s3");

    assert_eq!(w.json("section fs purge p key --yes")["versions"], 4);
    assert_gone(&w, "home", &all);
    assert_eq!(w.json("section fs status p")["fs"]["head_commit_id"], head);
    assert_eq!((w.dirty("B"), drift(&w)), (vec!["create work".to_owned()], vec![]));
    for dir in ["A", "B"] {
        assert!(w.fails(&format!("cat {dir}/key")).contains("No data available"));
    }
    for verify in ["p".to_owned(), format!("--source {SOURCE}")] {
        assert_eq!(w.json(&format!("section fs verify {verify}"))["report"]["purges"][0]["paths"][0], "key");
    }
    assert!(w.sh("section show HEAD~1 --fs p").contains("Purged: files a/key and b/key"));
    assert!(w.sh(&format!("section proposal show p {}", proposal.as_str().unwrap())).contains("Purged"));
    w.error("section revert HEAD --fs p", 1, "content_purged");
    w.error("cp s2 A/back; section commit apply A -m back", 1, "content_purged");

    w.sh("rm A/back; echo fresh > A/key; section commit apply A -m fresh; section fs sync B; section fs gc p; section fs verify p");
    assert_eq!(w.sh(&format!("cat {SOURCE}/key B/key B/other")), "fresh\nfresh\nkept");
}

#[test]
fn it_refuses_until_every_path_with_the_same_bytes_is_named_and_keeps_shared_chunks() {
    let w = World::shared(&format!("{SECRETS}; cp ../s3 key; (cat ../s3; echo more) > longer"));
    w.sh("cd A; mkdir d; cp key d/twin; section commit apply -m twin; rm -r d; section commit apply -m gone");
    assert_eq!(w.error("section fs purge p key --yes", 1, "content_shared")["details"]["paths"][0], "d/twin");
    w.error("section fs purge p never --yes", 1, "unknown_path");
    w.sh("cmp A/key s3; cd A; section fs purge . key d --yes");
    w.sh("section fs attach p V --at HEAD; cmp V/longer seed/longer; section fs verify p");
    w.fails("cat V/key");
    w.sh("rm A/key; section commit apply A -m removed; section fs verify p");
}

#[test]
fn on_a_terminal_it_asks() {
    let w = with_three_versions();
    let answer = |word: &str| w.run(&format!("echo {word} | script -qec 'section fs purge p key' /dev/null"));
    let declined = answer("no");
    assert!(!declined.status.success() && all_text(&declined).contains("3 versions"), "{}", all_text(&declined));
    w.sh("cmp A/key s3");
    assert!(answer("Yes").status.success());
    assert_gone(&w, "home", &["s1", "s2", "s3"]);
}

#[test]
fn a_project_keeps_its_owners_file_and_a_kept_run_loses_its_copy() {
    let w = World::embedded();
    w.sh(&format!("mkdir app; cd app; {SECRETS}; cp ../s1 key; echo 1 > f; section --as alice init; cp ../s2 key"));
    w.sh("cd app; section run --name one -- sh -c 'cp key copy; echo 2 > f'");
    let purged = w.json("cd app; section fs purge . key --yes");
    assert_eq!(
        (&purged["left_in_backing_source"][0], &purged["uncommitted"][0]["run"]),
        (&"key".into(), &"one".into())
    );
    assert_gone(&w, "home", &["s1", "s2"]);

    // The owner's file is not taken in again, under any name, and does not stand in the way of other work.
    w.sh("cd app; cmp key ../s2; section fs verify .; mv key renamed; section runs commit one -m done; section run -- true");
    assert_gone(&w, "home", &["s1", "s2"]);
    assert_eq!(w.sh("cat app/f; cmp app/renamed s2; ls app"), "2\nf\nrenamed");
}

#[test]
fn a_plain_copy_loses_the_file_and_does_not_take_that_for_a_deletion() {
    let w = World::with_fs(&format!("{SECRETS}; cp ../s1 key; echo needle > other"));
    w.sh("section fs grant p bob --role writer; section fs attach p A --mode copy; cmp A/key s1; section fs purge p key --yes");
    w.sh("section --as bob fs attach p B --mode copy");
    for dir in ["A", "B"] {
        assert_eq!((w.listing(dir).as_str(), w.dirty(dir).len()), ("other", 0));
    }
    w.sh("echo new > B/key; section commit apply B -m new; section fs sync A");
    assert_eq!(w.read("A/key"), "new\n");
}

#[test]
fn a_bucket_and_a_mount_in_another_home_lose_it_too() {
    let w = World::served("", |w| bucket_profile(w, None)).seeded(&format!("{SECRETS}; cp ../s1 key; echo 1 > f"));
    w.point_at("other", &w.service().addr);
    w.sh("invite=$(sectiond --config service.toml invite eve); section fs grant p eve --role writer; export SECTION_HOME=$PWD/other
          section agent login eve --invite $invite; section fs attach p E; cmp E/key s1
          for n in 3 2; do cp s$n E/key; section commit apply E -m $n; done; cmp E/key s2");
    let all = ["s1", "s2", "s3"];
    assert!(!holders(&w, "other", &all).is_empty());
    w.sh(&format!("section fs purge p key --yes; section fs verify p; rclone -q copy {} pulled", remote(&w)));
    assert_gone(&w, "pulled service", &all);
    eventually("the other mount to forget", || {
        !w.run("cat E/key").status.success() && holders(&w, "other", &all).is_empty()
    });
    w.sh("export SECTION_HOME=$PWD/other; rm E/key; section commit apply E -m removed; section fs detach E");
}

#[test]
fn a_purge_that_dies_anywhere_is_finished_by_another_or_by_gc() {
    let points = ["purge.recorded", "gc.repacked", "gc.object_removed", "purge.files_removed"];
    for (point, finish) in points.into_iter().zip(["fs gc p", "fs purge p key --yes"].into_iter().cycle()) {
        let mut w = with_three_versions();
        crate::crashes::crash(&mut w, point, "section fs purge p key --yes");
        w.sh(&format!("section fs verify p; section {finish}; section fs verify --source {SOURCE}"));
        assert_gone(&w, SOURCE, &["s1", "s2", "s3"]);
        assert_eq!(w.kinds().iter().filter(|kind| *kind == "fs.purged").count(), 1, "{point}");
    }
}
