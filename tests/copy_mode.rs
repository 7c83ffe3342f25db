//! A working copy as a plain directory, and `section doctor`.

use std::sync::atomic::{AtomicBool, Ordering};

use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use serde_json::json;

use crate::support::*;

/// Alice has a mount at `A`, and bob a plain directory at `B`.
fn copied(seed: &str) -> World {
    let w = World::with_fs(seed);
    w.sh("section fs grant p bob --role writer; section fs attach p A; section --as bob fs attach p B --mode copy");
    w
}

#[test]
fn every_kind_of_change_is_seen_committed_and_synced() {
    let w =
        copied("mkdir -p d/e empty; seq 9 > d/e/f; echo g > g; echo x > x; ln -s g link; echo '*.log' > .gitignore");
    w.assert_same("A", "B");
    assert_eq!(w.sh("stat -f -c %T B | grep -c fuse || :"), "0");
    w.assert_clean("B");
    w.sh("cd B; mv d moved; chmod +x x; rm g link; mkdir -p g/h logs; echo i > g/h/i; ln -s x link; rmdir empty; echo l > logs/a.log; touch .gitignore");
    let expected = "delete d, delete d/e, delete d/e/f, delete empty, update g, create g/h, create g/h/i, update link, create moved, create moved/e, create moved/e/f, update x";
    assert_eq!(w.dirty("B").join(", "), expected);
    assert_eq!(w.json("section commit status B")["ignored"][0], "logs/a.log");
    let times = w.sh("stat -c '%i %y' B/x B/g/h/i");
    w.sh("section commit apply B -m all; section fs sync A; rm -r B/logs");
    assert_eq!(w.sh("stat -c '%i %y' B/x B/g/h/i"), times);
    w.assert_same("A", "B");

    w.sh("sed -i 1s/1/one/ A/moved/e/f; rm -r A/g; echo g > A/g; : > A/.gitignore; section commit apply A -m theirs");
    w.sh("sed -i 9s/9/nine/ B/moved/e/f; chmod 600 B/moved/e/f; echo l > B/b.log; section fs sync B");
    assert_eq!(w.sh("cat B/g; sed -n '1p;9p' B/moved/e/f; stat -c %a B/moved/e/f"), "g\none\nnine\n600");
    assert_eq!(w.dirty("B"), ["create b.log", "update moved/e/f"]);
    w.sh("echo theirs > A/g; section commit apply A -m g; echo ours > B/g; section fs sync B; grep -q '<<<' B/g; section fs resolve B/g --take theirs");
    assert_eq!(w.read("B/g"), "theirs\n");
    w.error("touch B/bad$'\\xff'; section commit apply B -m no", 1, "non_utf8_path");
}

#[test]
fn nothing_is_lost_to_an_unheard_write_a_killed_daemon_a_detach_or_a_wipe() {
    let w = copied("echo 1 > f; echo 1 > g; echo '*.log' > .gitignore");
    w.sh("ln B/f outside; section commit status B; echo 2 >> outside; section commit apply B -m unheard");
    assert_eq!(w.read(&format!("{SOURCE}/f")), "1\n2\n");

    w.kill_daemon("B");
    w.sh("echo new > B/new; rm B/g");
    assert_eq!(w.dirty("B"), ["delete g", "create new"]);
    w.sh("echo later >> B/new; section fs detach B; echo away >> B/f; section --as bob fs attach p B");
    assert_eq!(w.dirty("B"), ["update f", "delete g", "create new"]);
    w.sh("section fs detach B; rm -rf B; section --as bob fs attach p B");
    assert_eq!((w.dirty("B").len(), w.read("B/new")), (3, "new\nlater\n".to_owned()));
    w.sh("echo last >> B/new; section --as bob fs attach p C --mode fuse");
    assert_eq!(w.read("C/new"), "new\nlater\nlast\n");

    w.sh("section --as bob fs attach p D --mode copy; echo mine > D/a.log; section fs sync A");
    w.sh("echo theirs > A/a.log; : > A/.gitignore; section commit apply A -m log; section fs sync D");
    assert_eq!(w.sh("cat D/a.log D/a.log.ours"), "theirs\nmine");
}

#[test]
fn a_replaced_file_that_is_open_for_writing_is_kept_and_named() {
    let w = World::with_fs("echo old > notes; echo old > gone; echo old > closed");
    w.sh("section fs grant p bob --role reader; section fs attach p A; section --as bob fs attach p B --mode copy
          echo new | tee A/notes A/closed; rm A/gone; section commit apply A -m new");
    let said = w.sh("exec 3>> B/notes 4>> B/gone; section fs sync B 3>&- 4>&-; echo mine >&3; echo also >&4");
    assert!(said.contains("A program had notes open") && said.contains("B/.section/displaced/gone.ours"), "{said}");
    assert_eq!(w.sh("cd B; cat notes; grep -r . .section/displaced -h | sort"), "new\nalso\nmine\nold\nold");
    w.assert_clean("B");
}

#[test]
fn a_plain_directory_follows_the_grants_and_no_symlink() {
    let w = copied("mkdir docs src; echo 1 > docs/a; echo 1 > src/b");
    w.sh("section fs grant p bob --role writer --scope docs/");
    assert_eq!(w.listing("B"), "docs docs/a");
    w.denied("echo no > B/top; section commit apply B -m no", "outside-scope");
    w.sh("section fs grant p bob --role writer; mkdir elsewhere; echo private > elsewhere/b; rm -r B/src B/top; ln -s ../elsewhere B/src");
    w.sh("echo 2 > A/src/b; section commit apply A -m b; section fs sync B; section fs resolve B/src --take theirs");
    assert_eq!(w.sh("cat elsewhere/b B/src/b"), "private\n2");
    w.error("section room set p r bob >&2; section fs attach p R --room r --mode copy", 2, "invalid_arguments");
}

#[test]
fn attach_falls_back_to_a_copy_and_doctor_says_why() {
    let w = World::with_fs("echo 1 > f");
    assert_eq!(w.json("section doctor")["ok"], true);
    let without_fuse = "unshare -m sh -c 'mount --bind -o ro,nodev /dev/null /dev/fuse; exec \"$@\"' -";
    let attached = w.json(&format!("{without_fuse} section fs attach p A"));
    assert!(
        attached["mount"]["mode"] == "copy"
            && attached["warnings"][0].as_str().unwrap().contains("FUSE is unavailable")
    );
    w.kill_daemon("A");
    let said = w.fails(&format!("{without_fuse} section doctor"));
    assert!(
        ["FAIL  FUSE", "ok    sandbox", "FAIL  working copy", "fix: `section commit status", "In copy mode"]
            .iter()
            .all(|it| said.contains(it)),
        "{said}"
    );
    w.sh("echo 2 > A/f; section commit apply A -m two; echo '[' > bad.toml");
    assert!(w.fails("section --config bad.toml doctor").contains("FAIL  configuration"));
}

#[test]
fn doctor_notices_a_service_that_is_down() {
    let mut w = World::served("", |_| service::DIRECTORY_PROFILE.to_owned());
    assert!(w.sh("section doctor").contains("ok    service"));
    w.service.as_mut().unwrap().stop();
    assert!(w.fails("section doctor").contains("FAIL  service"));
}

/// Begins a script in which `section` and `user` run as an ordinary user, who has a home of their own.
const ORDINARY: &str = "export SECTION_HOME=$PWD/user/home HOME=$PWD/user PATH=$PWD/bin:/usr/bin:/bin; cd user
    user() { setpriv --reuid 65534 --regid 65534 --clear-groups \"$@\"; }; section() { user section \"$@\"; };";

/// That user has attached `p`, as `seed` left it, in copy mode at `user/A`.
fn copied_by_an_ordinary_user(seed: &str) -> World {
    let w = World::embedded();
    w.sh(&format!("mkdir -p bin user/seed; (cd user/seed; {seed}); chown -R 65534 user; chmod 755 .; cp {BINARY} bin"));
    w.sh(&format!(
        "{ORDINARY} section agent login alice; section fs create p --from seed; section fs attach p A --mode copy"
    ));
    w
}

#[test]
fn what_the_user_cannot_read_is_passed_over_and_named() {
    let w = copied_by_an_ordinary_user("mkdir docs; echo 1 | tee docs/a tracked f");
    let status = || w.json(&format!("{ORDINARY} section commit status A"));
    w.sh(&format!(
        "{ORDINARY} cd A; mkdir -m 700 pgdata; mkdir -m 744 listable; echo x | tee pgdata/x listable/x secret
         chmod 600 secret; chmod 0 docs tracked; echo 2 > f"
    ));
    // The second status has heard of no change.
    for report in [status(), status()] {
        assert_eq!(report["unreadable"], json!(["docs", "listable", "pgdata", "secret", "tracked"]));
        assert_eq!(op_paths(&report["paths"]), ["update f"]);
    }
    let left = w.error(&format!("{ORDINARY} section fs export out --from A"), 1, "io_error");
    assert_eq!(left["details"]["paths"], json!(["docs", "listable/x", "pgdata", "secret", "tracked"]));
    assert_eq!(w.read("user/out/f"), "2\n");
    assert!(w.sh(&format!("{ORDINARY} section commit apply A -m f")).contains("passed over: `docs`"));
    assert_eq!(w.listing(&format!("user/{SOURCE}")), "docs docs/a f tracked");

    w.sh("cd user/A; echo 2 > docs/a; chmod 755 docs pgdata; chmod 644 tracked; rm -r listable secret");
    assert_eq!(op_paths(&status()["paths"]), ["update docs/a", "create pgdata", "create pgdata/x"]);
    assert_eq!(status()["unreadable"], json!([]));
}

#[test]
fn an_unreadable_ignore_file_stops_a_commit_and_an_export_gets_the_rest_out() {
    let w = copied_by_an_ordinary_user(":");
    w.sh("cd user/A; echo key > .gitignore; chmod 600 .gitignore; echo 1 | tee key work");
    let refusal = w.error(&format!("{ORDINARY} section commit apply A -m all"), 1, "io_error");
    assert_eq!(refusal["details"]["path"], ".gitignore");
    let left = w.error(&format!("{ORDINARY} section fs export out --from A"), 1, "io_error");
    assert_eq!(left["details"]["paths"], json!([".gitignore"]));
    assert_eq!(w.listing("user/out"), "key work");
    w.sh(&format!("{ORDINARY} chmod 644 A/.gitignore; section commit apply A -m all"));
    assert_eq!(w.listing(&format!("user/{SOURCE}")), ".gitignore work");
}

#[test]
fn a_run_that_holds_only_what_cannot_be_read_is_kept() {
    let w = copied_by_an_ordinary_user(":");
    let run = "section run p --name locked -- sh -c 'echo work > f; chmod 0 f' 2>&1";
    let without_fuse = "unshare -m sh -c 'mount --bind -o ro,nodev /dev/null /dev/fuse; exec \"$@\"' -";
    let said = w.sh(&format!(
        "{ORDINARY} trap 'section runs discard locked' EXIT
         {without_fuse} setpriv --reuid 65534 --regid 65534 --clear-groups {run}"
    ));
    assert!(said.contains("Run locked is kept") && said.contains("Cannot be read: `f`"), "{said}");
}

#[test]
fn a_scan_survives_paths_that_vanish_and_change_kind() {
    let w = copied("echo 1 > steady");
    w.sh("cd B; mkdir churn; cd churn; echo 1 > file; mkdir dir; echo 1 > dir/f; ln -s file link; mkfifo fifo; touch .gitignore");
    let (names, busy) = (["file", "dir", "link", "fifo", ".gitignore"], AtomicBool::new(true));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let (mut random, churn) = (fastrand::Rng::with_seed(1), w.path("B/churn"));
            while busy.load(Ordering::Relaxed) {
                let [a, b] = [(); 2].map(|()| churn.join(names[random.usize(..names.len())]));
                renameat2(AT_FDCWD, &a, AT_FDCWD, &b, RenameFlags::RENAME_EXCHANGE).unwrap();
                if random.u8(..8) == 0 {
                    std::fs::create_dir_all(churn.join("brief/inner")).unwrap();
                    std::fs::write(churn.join("brief/inner/f"), "1").unwrap();
                    std::fs::remove_dir_all(churn.join("brief")).unwrap();
                }
            }
        });
        let scans = w.run("for i in $(seq 60); do echo $i > B/steady; section commit status B; section commit apply B -m $i; done > /dev/null");
        busy.store(false, Ordering::Relaxed);
        assert!(scans.status.success(), "{}", all_text(&scans));
    });
    w.sh("find B/churn -type p -delete; echo last > B/steady; section commit apply B -m last");
    w.assert_same("B", SOURCE);
}
