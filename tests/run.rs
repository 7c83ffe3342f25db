//! `section run`: the sandbox, a run's rights, and what becomes of its work.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use serde_json::{Value, json};

use crate::support::*;

/// A git project that `init` governs.
fn project() -> World {
    let w = World::embedded();
    w.sh("git init -q app; cd app; mkdir docs node_modules; seq 9 > a; echo d > docs/d; echo m > node_modules/m
          printf 'node_modules/\\n*.log\\n' > .gitignore; git add .; git commit -qm first; section --as alice init");
    w
}

fn runs(w: &World) -> Vec<String> {
    field(&w.json("section runs list")["runs"], "name")
}

#[test]
fn a_run_works_at_the_projects_own_path_with_its_latest_edits_and_a_private_git() {
    let w = project();
    let said = w.sh(
        "cd app/docs; git config user.name test; git config user.email test@localhost; echo mine >> d
        section run --name one -- sh -c 'pwd; cat d; git log --format=%s; echo theirs >> d; git diff --stat | tail -1
                                         git commit -qam inside; section commit status | grep -v refused | tail -2; section log | wc -l'",
    );
    let lines: Vec<&str> = said.lines().map(str::trim).collect();
    assert_eq!(lines[0], w.path("app/docs").to_str().unwrap());
    assert_eq!(
        lines[1..],
        ["d", "mine", "first", "1 file changed, 2 insertions(+)", "update  docs/d", "Ignored: `.git`", "2"]
    );
    assert_eq!(w.sh("cat app/docs/d; git -C app log --format=%s"), "d\nmine\nfirst");
    assert!(w.sh("section runs diff one").ends_with(" mine\n+theirs"));
    assert_eq!(w.sh("section run --name one -- git log -1 --format=%s"), "inside");

    let commit = w.json("sed -i 1s/d/top/ app/docs/d; section runs commit one -m done")["commit"].take();
    assert!(commit["agent_name"] == "alice" && commit["actor_name"].as_str().unwrap().starts_with("run:one:"));
    assert_eq!((w.read("app/docs/d"), runs(&w)), ("top\nmine\ntheirs\n".to_owned(), vec!["one".to_owned()]));
    w.sh("section runs discard one");
    assert_eq!(w.sh("ls home/agentfs/copies; section agent list | grep -c run: || :"), "0");
}

#[test]
fn a_stash_keeps_a_run_and_an_untouched_git_follows_the_real_one() {
    let w = project();
    w.sh("cd app; git config user.name test; git config user.email test@localhost
          section run --name stash -- sh -c 'echo work >> a; git stash'; section run --name plain -- touch new
          echo mine >> a; git commit -qam second");
    assert_eq!(
        w.sh("section run --name plain -- sh -c 'git log -1 --format=%s; git status --short'"),
        "second\n?? new"
    );
    assert!(w.sh("section run --name stash -- git stash show -p").ends_with("+work"));
    w.error("mkdir other; cd other; section init >&2; section run --name plain --json -- true #", 1, "name_taken");
}

#[test]
fn changing_the_ignore_rules_lays_nothing_open() {
    let w = project();
    w.sh(
        "cd app; echo secret > key.log; section run --commit -- sh -c 'echo \"!*.log\" > .gitignore'; echo mine > new",
    );
    assert_eq!(w.sh("section run app -- ls | xargs"), "a docs new");
    assert_eq!(w.sh("git -C app add key.log; section run app -- ls | xargs"), "a docs key.log new");
    assert_eq!(w.sh("section fs drift app --adopt -m all >&2; section run app -- ls node_modules"), "m");
}

#[test]
fn a_run_whose_work_cannot_be_listed_can_still_be_resumed_and_mended() {
    let w = World::with_fs("echo 1 > f");
    w.sh("section run p --name one -- sh -c 'echo mine > mine; truncate -s 33M .gitignore'");
    assert_eq!(w.sh("section run --name one -- sh -c 'rm .gitignore; cat f mine'"), "1\nmine");
}

#[test]
fn with_no_fuse_a_run_keeps_all_that_its_directory_holds() {
    let w = World::with_fs("echo '*.log' > .gitignore");
    let run = "unshare -m sh -c 'mount --bind -o ro,nodev /dev/null /dev/fuse; exec \"$@\"' - section run p --name one";
    w.sh(&format!("{run} -- touch a.log b $'caf\\xe9'"));
    w.error("section runs commit one -m no", 1, "non_utf8_path");
    assert_eq!(w.sh(&format!("{run} --commit -- sh -c 'rm caf*; ls' | xargs")), "a.log b");
    let directory = w.sh("grep -oh '/var/tmp/section-run-[^\"]*' home/agentfs/copies/*/mount.json");
    w.sh(&format!("test -e {SOURCE}/b -a -e {directory}/a.log; section runs discard one; test ! -e {directory}"));
}

#[test]
fn work_is_committed_only_on_success_and_is_kept_otherwise() {
    let w = World::with_fs("seq 9 > a");
    let failed = w.run("section run p --name bad --commit -m no -- sh -c 'echo x > new; exit 7'");
    assert_eq!(failed.status.code(), Some(7));
    assert!(
        ["create  new", "runs diff bad", "runs commit bad", "run --name bad", "runs discard bad"]
            .iter()
            .all(|hint| all_text(&failed).contains(hint))
    );
    assert_eq!(w.listing(SOURCE), "a");

    w.sh("for n in 1 5 9; do section run p --commit -- sed -i s/$n/line$n/ a & done; wait");
    assert_eq!(w.sh(&format!("grep -c line {SOURCE}/a")), "3");
    w.sh("section run p --name late -- sed -i s/3/ours/ a; section run p --commit -- sed -i s/3/theirs/ a");
    w.error("section runs commit late -m clash", 1, "merge_conflict");
    w.sh("section run --name late --commit -- section fs resolve a --take ours");
    assert_eq!(w.sh(&format!("sed -n 3p {SOURCE}/a")), "ours");

    assert_eq!(runs(&w), ["bad"]);
    w.sh("section runs discard bad");
    w.error("section runs diff bad", 2, "invalid_arguments");
    let report: Value = serde_json::from_str(&w.sh("section run p --json -- echo noise")).unwrap();
    assert_eq!((&report["exit_status"], &report["run"]["kept"], runs(&w)), (&json!(0), &json!(false), vec![]));
}

#[test]
fn a_command_inside_reaches_nothing_but_its_own_working_copy() {
    // Outside of /tmp, so that it is the hiding of each place that counts.
    let w = World::embedded_in(env!("CARGO_TARGET_TMPDIR")).seeded("echo secret > f").attached();
    let top = w.path("").display().to_string();
    let _listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(w.name()).unwrap()).unwrap();
    w.sh("mkdir user; echo secret > user/key; echo plain > plain; git init -q repo; mkdir repo/app; echo secret > repo/app/f; section init repo/app");
    let outer = format!("export HOME={top}user TOKEN=secret; exec 7< user/key; section run p --expose {top} --");
    let knock =
        format!("/usr/bin/python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"\\0{}\")'", w.name());
    w.sh(&format!("{knock}; {outer} sh -c 'cat {top}plain f; touch ~/x /tmp/x; /usr/bin/python3 -V'"));
    for attempt in [
        format!("touch {top}{SOURCE}/evil"),
        format!("touch {top}plain"),
        format!("cat {top}{SOURCE}/f"),
        format!("cat {top}home/installations/*"),
        format!("cat {top}B/f"),
        format!("cat {top}repo/app/f"),
        format!("cat {top}repo/.git/HEAD"),
        format!("umount {top}home"),
        "cat ~/key".to_owned(),
        "cat <&7".to_owned(),
        "grep -a secret /proc/[0-9]*/environ".to_owned(),
        "touch /etc/evil".to_owned(),
        format!("kill -0 {}", w.daemon("A")),
        format!("env -u SECTION_RUN SECTION_HOME={top}home section fs grant p carol --role writer"),
        knock,
    ] {
        std::fs::write(w.path("attempt"), format!("if {attempt}; then echo got in; else echo kept out; fi")).unwrap();
        assert_eq!(w.sh(&format!("{outer} bash {top}attempt")), "kept out", "{attempt}");
    }

    // What the host mounts once the run has begun does not arrive in it.
    let late = format!("echo up; until [ -e {top}go ]; do sleep 0.05; done; ls {top}C");
    w.sh("section fs detach A; mkdir C");
    let shared = format!(
        "mount --make-rshared /; {outer} sh -c '{late}' | (read -r _; section fs attach p C > /dev/null; ls C; touch go; cat; section fs detach C > /dev/null)"
    );
    std::fs::write(w.path("late"), shared).unwrap();
    assert_eq!(w.sh("unshare -m bash -e late"), "f");
}

#[test]
fn a_run_has_at_most_its_starters_rights_and_never_governs() {
    let w = World::with_fs("mkdir docs src; echo 1 > docs/a; echo 1 > docs/b; echo 1 > src/c");
    w.sh("section fs grant p bob --role writer --scope docs/; section fs grant p carol --role reader");
    let refusal = |script: &str| {
        serde_json::from_str::<Value>(&w.sh(&format!("{script} --json || :"))).unwrap()["error"]["details"]["rule"]
            .take()
    };
    for inside in ["fs grant p dave --role writer", "--as alice commit apply -m no", "agent login evil"] {
        assert_eq!(refusal(&format!("section run p --commit -- section {inside}")), "outside-run", "{inside}");
    }
    assert_eq!(
        refusal("section run p --name kept -- sh -c 'echo 2 > src/c; section commit apply -m no $0'"),
        "outside-run"
    );

    // Even with its login in hand, a run is no owner.
    w.sh("section run p --name held --commit -- sh -c 'touch x; echo up; sleep 60' > up &
          until [ -s up ]; do sleep 0.05; done; cd $(grep -o '/tmp/section-run-[^\"]*' $(grep -l '\"attached\": true' home/agentfs/copies/*/mount.json))
          for request in 'fs grant . dave --role writer' 'tag . v1' 'fs create q' 'run -- true' 'room set . r bob'; do
              section $request > $OLDPWD/said 2>&1 && exit 1; grep -q outside-run $OLDPWD/said
          done; cd /; kill %1; wait %1 || [ $? = 143 ]");

    assert_eq!(w.sh("section --as bob run p -- find . -type f | sort | xargs"), "./docs/a ./docs/b");
    assert_eq!(w.sh("section --as bob run p --scope '**/a' --scope src/ -- find . -type f"), "./docs/a");
    w.denied("section --as bob run p --scope src/ --json -- true #", "outside-scope");
    w.denied("section --as carol run p --commit --json -- true #", "no-grant");
    w.denied("section --as bob runs discard kept", "other-agent");
    w.sh("section --as bob run p --name bobs -- touch docs/new; section fs revoke p bob");
    w.denied("section runs commit bobs -m late", "revoked");
    w.sh("section room set p r carol dave; section fs grant p dave --role reader --scope src/");
    assert_eq!(w.sh("section run p --room r -- ls"), "src");
}

#[test]
fn only_what_is_named_is_let_in() {
    let w = project();
    w.sh("mkdir -p user/.agent user/.local/{bin,share/tool/bin,share/other}; echo login > user/.agent/key; echo private > user/.local/share/other/x
          printf '#!/bin/sh\\necho tool\\n' > user/.local/share/tool/bin/tool; chmod +x user/.local/share/tool/bin/tool
          ln -s ../share/tool/bin/tool user/.local/bin/tool
          printf '[run]\\r\\nexpose = [\"node_modules\", \"~/.absent\"]\\r\\nenv = [\"ONE\"]\\r\\n' > home/config.toml");
    let user = "export HOME=$PWD/user PATH=$PWD/user/.local/bin:$PATH ONE=1 TWO=2 THREE=3; cd app; section run";
    let inside = "tool; ls ~/.local/share; cat node_modules/m ~/.agent/key; echo $ONE$TWO$THREE$FOUR; echo new > ~/.agent/key; ! touch node_modules/m";
    assert_eq!(
        w.sh(&format!("{user} --env TWO --env FOUR=4 --expose ~/.agent:rw -- sh -c '{inside}' | xargs")),
        "tool tool m login 124"
    );
    assert_eq!((w.read("user/.agent/key"), runs(&w)), ("new\n".to_owned(), vec![]));
    assert_eq!(w.sh(&format!("{user} --scope docs/ -- ls -A | xargs")), "docs node_modules");

    w.sh("echo private > app/own.env; echo own.env >> app/.git/info/exclude");
    assert!(
        w.sh(&format!("{user} --expose own.env -- sh -c 'test -s own.env && section commit status'"))
            .contains("Nothing to commit")
    );
    w.sh("rm app/own.env; ln -s ../user/.agent app/planted");
    for bad in [
        "--expose ../home/installations",
        "--expose a:rw",
        "--expose ..:rw",
        "--expose .git",
        "--expose nothing",
        "--expose planted",
        "--env SECTION_HOME",
        "--scope /a",
        "--name ../x",
    ] {
        w.error(&format!("{user} {bad} --json -- touch ran #"), 2, "invalid_arguments");
    }
    w.error(&format!("{user} --json -- no-such-program #"), 1, "command_failed");
    w.sh("mkdir broken; ln -s /bin/false broken/bwrap");
    w.error("export PATH=$PWD/broken:$PATH; cd app; section run --json -- touch ran #", 1, "sandbox_failed");
    assert_eq!(
        (w.sh("ls app home/runs | xargs"), runs(&w)),
        ("app: a docs node_modules planted home/runs:".to_owned(), vec![])
    );
}

#[test]
fn the_users_toolchains_work_inside() {
    let w = project();
    let script =
        "cargo new -q --vcs none hi; cargo run -q --manifest-path hi/Cargo.toml; node -p 6*7; python3 -c \"print(7)\"";
    assert_eq!(w.sh(&format!("cd app; section run -- sh -ec '{script}'")), "Hello, world!\n42\n7");
}

#[test]
fn a_terminal_and_signals_pass_through_and_a_killed_run_keeps_its_work() {
    let w = World::with_fs(":");
    std::fs::write(w.path("on-terminal"), "stty rows 33 cols 77; tty; section run p -- sh -c 'stty size < /dev/tty; echo ready; exec sleep 60'; echo status $?; stty -a").unwrap();
    let said = w.sh("(until grep -qs ready typed; do sleep 0.05; done; printf '\\003'; sleep 2) | script -qfc 'bash on-terminal' typed");
    assert!(said.contains("33 77") && said.contains("status 130") && said.contains(" icanon"), "{said}");

    let start = |name: &str| {
        format!(
            "section run p --name {name} -- sh -c 'trap \"exit 9\" TERM; echo work > f; echo up; sleep 60 & wait' > {name} & until [ -s {name} ]; do sleep 0.05; done"
        )
    };
    assert_eq!(
        w.sh(&format!(
            "{}; section runs discard one 2>&1 | grep -c mount_busy || :; kill $!; wait $! || echo $?",
            start("one")
        )),
        "1\n9"
    );
    w.sh(&format!("{}; kill -9 $!; wait $! || :", start("two")));
    assert_eq!(w.sh("section run --name two -- cat f"), "work");
}

#[test]
fn an_ordinary_user_can_run_with_fuse_and_without() {
    let w = World::embedded();
    let script = "mkdir -p $HOME/app; cd $HOME/app; git init -q; echo 1 > f; section init; section doctor | grep -c FAIL || :
                  section run --commit -- sh -c 'id -u; stat -f -c %T . | grep -c fuse; git status --short; echo 2 >> f'; cat f";
    for (mode, expected) in [("666", "0 65534 1 ?? f 1 2"), ("600", "1 65534 0 ?? f 1 2")] {
        w.sh(&format!("rm -rf nobody fuse; mkdir -p nobody bin; chown 65534 nobody; chmod 755 .; cp {BINARY} bin; mknod -m {mode} fuse c 10 229"));
        std::fs::write(w.path("script"), script).unwrap();
        let user = "env -i HOME=$PWD/nobody PATH=$PWD/bin:/usr/bin:/bin setpriv --reuid 65534 --regid 65534 --clear-groups bash -e script";
        let said = w.sh(&format!("unshare -m sh -ec 'mount --bind fuse /dev/fuse; {user}'"));
        assert!(said.replace('\n', " ").ends_with(expected), "{said}");
    }
}

#[test]
fn a_scoped_starter_does_not_forget_what_was_ignored() {
    let w = project();
    w.sh("cd app; echo '.env*' > docs/.gitignore; echo secret | tee docs/.env > key.log; section run -- true
          section agent login bob; section fs grant . bob --role writer --scope docs/; echo secret > docs/.env2
          section --as bob run --commit -- rm docs/.gitignore; section fs attach . ../A; rm ../A/.gitignore
          section commit apply ../A -m open");
    assert_eq!(w.sh("section run app -- sh -c 'ls -A docs; ls' | xargs"), "d a docs");
}

#[test]
fn a_shallow_clone_and_a_renamed_remote_get_an_ordinary_private_git() {
    let w = project();
    w.sh("cd app; git commit -qm second --allow-empty; git clone -q --depth 1 file://$PWD ../shallow; section init ../shallow");
    let git = "export GIT_CONFIG_GLOBAL=$PWD/gitconfig; git config --global clone.defaultRemoteName up; cd shallow";
    w.sh(&format!("{git}; section run --name kept -- touch new; git commit -qm third --allow-empty"));
    assert_eq!(w.sh(&format!("{git}; section run --name kept -- git log --format=%s")), "third\nsecond");
}

#[test]
fn a_run_restores_from_a_commit_by_name() {
    let w = project();
    w.sh("cd app; section run --commit -- sh -c 'echo later > a'");
    assert_eq!(w.sh("section run app -- sh -c 'section restore a --from HEAD~1 >&2; wc -l < a'"), "9");
}

#[test]
fn a_run_starts_though_a_path_to_hide_is_removed_meanwhile() {
    let w = World::embedded_in(env!("CARGO_TARGET_TMPDIR")).seeded("echo here > f");
    w.sh(r#"mkdir other bin; touch other/a; section init other
            printf '#!/bin/sh\nrm -rf %s/other\nexec %s "$@"\n' "$PWD" "$(command -v bwrap)" > bin/bwrap; chmod +x bin/bwrap"#);
    assert_eq!(w.sh(r#"PATH=$PWD/bin:$PATH section run p --expose "$PWD" -- cat f; test ! -e other"#), "here");
}

#[test]
fn a_run_is_kept_for_ignored_files_that_its_room_cannot_see() {
    let w = World::with_fs("mkdir docs; echo '*.log' > .gitignore; touch docs/a");
    w.sh("section fs grant p bob --role writer; section fs grant p carol --role reader --scope docs/; section room set p r bob
          section run p --room r --name kept -- sh -c 'echo work > a.log'; section room set p r bob carol
          section run --name kept -- true; section room set p r bob");
    assert_eq!(w.sh("section run --name kept -- cat a.log"), "work");
}
