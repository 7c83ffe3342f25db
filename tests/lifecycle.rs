//! `section fs remove` and `section fs move`.

use nix::sys::signal::{Signal, kill};
use serde_json::{Value, json};

use crate::crashes::{crash, failpoints};
use crate::support::service::{DIRECTORY_PROFILE, Service, bucket_profile, server_setting};
use crate::support::*;

/// Alice's `init` governs the git project `app`.
fn project() -> World {
    let w = World::embedded();
    w.sh("git init -q app; cd app; mkdir docs; seq 9 > a; echo b > b; echo d > docs/d; echo '*.log' > .gitignore
          echo x > x.log; git add .; git commit -qm first; section --as alice init");
    w
}

fn id_of(w: &World, fs: &str) -> String {
    let listed = w.json("section fs list")["filesystems"].take();
    let found = listed.as_array().unwrap().iter().find(|it| it["name"] == fs).unwrap();
    found["fs_id"].as_str().unwrap().to_owned()
}

/// Gives every row of the control store, as text.
fn rows(w: &World) -> String {
    if w.database.is_some() {
        return w.sh(&format!("pg_dump -a -n {} '{}'", w.name(), server_setting("SECTION_TEST_POSTGRES")));
    }
    w.sh(r#"python3 -c 'import sqlite3; print(*sqlite3.connect("home/control/control.db").iterdump(), sep="\n")'"#)
}

#[track_caller]
fn assert_no_trace(w: &World, id: &str) {
    let rows = rows(w);
    assert!(rows.contains("alice") && !rows.contains(id) && !rows.contains("prp_") && !rows.contains("run:"), "{rows}");
    let traces = format!(
        "find home -path '*{id}*' -o -name '*.run'; grep -rl --exclude='control.db*' {id} home || true
         grep -F \"$PWD/\" /proc/mounts || true"
    );
    assert_eq!(w.sh(&traces), "");
}

#[track_caller]
fn unsaved(w: &World, fs: &str) -> (Vec<String>, Value) {
    let error = w.error(&format!("section fs remove {fs}"), 1, "unsaved_work");
    (field(&error["details"]["unsaved"], "kind"), error)
}

#[test]
fn removing_leaves_the_plain_files_and_other_filesystems_and_nothing_else() {
    let w = World::reviewed("mkdir docs; echo a > a; echo d > docs/d");
    w.approve_and_merge(&w.propose("B", "echo new > new"));
    w.sh("section fs sync B; section tag p v1; section fs share p bob; section room set p r bob
          section team create p crew; section watch p --once --exec true; section fs attach p V --at v1
          section fs grant p carol --role reader --scope 'docs/**'; section --as carol fs attach p C; cat C/docs/d
          section --as dave fs attach p D --mode copy
          section fs create q --from seed; section fs attach q Q; echo work > Q/work");
    let id = id_of(&w, "p");
    let removed = w.json("section fs remove p");
    assert_eq!((removed["working_copies"].as_array().unwrap().len(), &removed["lost"]), (5, &json!([])));

    assert_eq!(w.read("Q/work"), "work\n");
    w.sh("section fs detach Q");
    assert_no_trace(&w, &id);
    assert_eq!(
        w.sh(&format!("ls -A {SOURCE} | xargs; ls -A D | xargs; find A B C V -mindepth 1")),
        "a docs new\na docs new"
    );
    w.error("section fs remove p", 1, "unknown_fs");
    w.sh("section fs attach q Q; section commit apply Q -m work; section fs verify q");
    w.sh(&format!("mv {SOURCE} kept; section fs create p --from kept; section fs attach p A; section fs verify p"));
    assert_eq!(w.read("A/new"), "new\n");
}

#[test]
fn only_the_owner_removes_and_only_by_naming_the_whole_fs() {
    let w = World::shared("echo a > a");
    w.sh("section fs grant p carol --role manager");
    w.denied("section --as carol fs remove p --force", "owner-only");
    w.denied("cd B; section fs remove . --force", "owner-only");
    w.denied("section --as carol --act-as alice fs remove p --force", "owner-only");
    w.denied("section --act-as bob fs remove p --force", "owner-only");
    assert!(w.fails("section run p -- section fs remove p --force").contains("outside-run"));
    w.error("cd A; section fs remove a", 2, "invalid_arguments");
    assert_eq!(w.read("B/a"), "a\n");
    w.sh("cd A; section fs remove .");
    w.error("section fs status p", 1, "unknown_fs");
}

#[test]
fn work_that_would_be_lost_is_named_and_kept_until_it_is_forced() {
    let w = World::reviewed("echo a > a; echo '*.log' > .gitignore");
    let (id, proposal) = (id_of(&w, "p"), w.propose("B", "echo b > b"));
    w.sh(&format!(
        "section fs detach B; echo log > A/x.log; section run p --name fix -- sh -c 'echo r > r'
         echo mine > {SOURCE}/a; section fs drift p --discard"
    ));
    let (kinds, error) = unsaved(&w, "p");
    assert_eq!(kinds, ["working_copy", "working_copy", "run", "proposals", "displaced"]);
    let message = error["message"].as_str().unwrap();
    for part in ["/A, with 1 ignored path", "/B, with 1 uncommitted path", "`fix`", &proposal[..10], "/displaced/"] {
        assert!(message.contains(part), "{part}: {message}");
    }
    assert_eq!(w.read("A/x.log"), "log\n");
    assert!(w.sh("section runs diff fix").contains("+r"));

    // The empty directories that this leaves are nobody's work.
    w.sh(&format!("rm A/x.log; find {RECORDS}/displaced -type f -delete"));
    assert_eq!(unsaved(&w, "p").0, ["working_copy", "run", "proposals"]);
    assert_eq!(field(&w.json("section fs remove p --force")["lost"], "kind"), ["working_copy", "run", "proposals"]);
    assert_no_trace(&w, &id);
    assert_eq!(w.sh("find home/runs home/agentfs/copies -mindepth 1"), "");
}

#[test]
fn a_commit_that_is_not_written_out_or_a_runs_git_commit_holds_a_removal_up() {
    let w = project();
    w.sh("section run app --name git -- git -c user.name=t -c user.email=t@localhost commit -q --allow-empty -m own
          section fs attach app A; echo new > A/new");
    w.arm("materialize.head_advanced", "kill");
    w.run("section commit apply A -m new");
    w.fired("materialize.head_advanced");
    let (kinds, error) = unsaved(&w, "app");
    assert!(kinds.ends_with(&["run".to_owned(), "commit".to_owned()]), "{error}");
    w.sh("section commit repair app; section commit status A; section runs discard git; section fs remove app");
    assert_eq!(w.read("app/new"), "new\n");
}

#[test]
fn a_run_that_is_going_or_a_file_that_is_open_stops_even_a_forced_removal() {
    let w = World::shared("echo a > a");
    let said = w.sh("mkdir signals
        section run p --name busy --expose signals:rw -- sh -c \"touch $PWD/signals/up
            until [ -e $PWD/signals/end ]; do sleep 0.05; done\" &
        until [ -e signals/up ]; do sleep 0.05; done
        section fs remove p --force --json || true; touch signals/end; wait $!");
    assert!(said.contains("mount_busy") && said.contains("`busy`"), "{said}");
    w.error("exec 3> A/open; section fs remove p --force", 1, "mount_busy");
    w.sh("section commit apply A -m open; section fs verify p");
}

#[test]
fn a_removal_that_is_killed_at_any_step_is_finished_by_the_same_command() {
    for point in failpoints("remove") {
        let mut w = World::shared("echo a > a");
        let id = id_of(&w, "p");
        w.sh("section run p --name fix -- sh -c 'echo r > r'");
        crash(&mut w, &point, "section fs remove p --force");
        match &point["remove.".len()..] {
            "checked" => _ = w.sh("section fs verify p; section runs diff fix; section fs remove p --force"),
            "rows_deleted" => _ = w.error("section fs remove p", 1, "unknown_fs"),
            _ => {
                let error = w.error("section fs attach p C", 1, "unknown_fs");
                assert!(error["details"]["next_step"].as_str().unwrap().contains("section fs remove"), "{error}");
                w.error("section fs create p", 1, "name_taken");
                assert_eq!(w.json("section fs list")["filesystems"], json!([]));
                w.sh("section fs remove p");
            }
        }
        assert_no_trace(&w, &id);
        assert_eq!(w.sh(&format!("ls -A {SOURCE}; find home/runs home/agentfs/copies -mindepth 1")), "a", "{point}");
    }
}

#[test]
fn a_removal_waits_for_the_writer() {
    let w = World::embedded().seeded("echo a > a");
    w.sh(&format!("echo edited > {SOURCE}/a"));
    w.arm("materialize.written", "pause");
    let mut writer = w.command("section fs drift p --adopt -m edited > /dev/null").spawn().unwrap();
    let paused = w.fired("materialize.written");
    assert_eq!(w.run("timeout 2 section fs remove p --force").status.code(), Some(124));
    kill(paused, Signal::SIGCONT).unwrap();
    assert!(writer.wait().unwrap().success());
    w.sh("section fs verify p; section fs remove p");
}

#[test]
fn a_project_can_be_governed_again_and_be_removed_after_its_directory_is_gone() {
    let w = project();
    let (id, before) = (id_of(&w, "app"), snapshot(&w.path("app")));
    w.sh("cd app; section fs remove .");
    assert_no_trace(&w, &id);
    assert_eq!(snapshot(&w.path("app")), before);
    assert_eq!(w.json("section init app")["fs"]["name"], "app");

    let id = id_of(&w, "app");
    w.sh("section fs attach app A; section run app --name fix -- sh -c 'echo r > r'; rm -rf app");
    assert_eq!(unsaved(&w, "app").0, ["run"]);
    w.sh("section fs remove ./app --force");
    assert_no_trace(&w, &id);
    assert!(!w.path("app").exists());
}

#[test]
fn a_source_that_is_gone_or_has_become_anothers_is_left_as_it_is() {
    let w = World::with_fs("echo a > a");
    w.sh("section fs create q; rm -r home/sources/p; section fs remove p; section fs create p --from seed
          rm -r home/sources/q; cp -a home/sources/p home/sources/q; section fs remove q");
    w.sh("section fs verify --source home/sources/q");
}

#[test]
fn a_bucket_keeps_its_plain_files_alone() {
    let w = World::served("", |w| bucket_profile(w, None)).seeded("mkdir docs; echo a > a; echo d > docs/d").attached();
    let (id, remote) = (id_of(&w, "p"), crate::bucket::remote(&w));
    w.sh(&format!("echo mine | rclone -q rcat {remote}/a; section fs drift p --discard"));
    let (kinds, error) = unsaved(&w, "p");
    assert!(kinds == ["displaced"] && error["message"].as_str().unwrap().contains("s3://"), "{error}");
    w.sh("section fs remove p --force");
    assert_no_trace(&w, &id);
    assert_eq!(w.sh(&format!("rclone -q lsf -R --files-only {remote} | sort")), "a\ndocs/d");
    w.sh(&format!("rclone -q delete {remote}; section fs create p --from seed; section fs verify p"));
}

#[test]
fn a_working_copy_on_another_machine_is_told_and_can_still_get_its_work_out() {
    let w = World::served("", |_| DIRECTORY_PROFILE.to_owned()).seeded("mkdir docs; echo a > a; echo d > docs/d");
    let second = Service::start(&w, "127.0.0.1:0", &[]);
    w.point_at("other", &second.addr);
    let there = |script: &str| format!("export SECTION_HOME=$PWD/other; {script}");
    w.sh(&there("login erin"));
    w.sh("section fs grant p erin --role writer");
    w.sh(&there("section fs attach p E; echo more >> E/a; echo new > E/docs/new; mv E/docs/d E/moved"));

    // An FS that takes the name is another FS.
    w.sh(&format!("section fs remove p; rm -r {SOURCE}; section fs create p; section fs grant p erin --role writer"));
    for command in ["commit status E", "commit apply E -m late", "fs sync E"] {
        let error = w.error(&there(&format!("section {command}")), 1, "unknown_fs");
        assert!(error["message"].as_str().unwrap().contains("has been removed"), "{error}");
        assert!(error["details"]["next_step"].as_str().unwrap().contains("fs export"), "{error}");
    }
    w.sh(&there("section fs export live --from E; section fs detach E; section fs export later --from E"));
    for dir in ["live", "later"] {
        assert_eq!(w.sh(&format!("cat {dir}/a {dir}/docs/new")), "a\nmore\nnew");
    }
    assert_eq!(w.listing(SOURCE), "");
}

#[test]
fn a_project_that_was_renamed_by_hand_keeps_its_mounts_and_runs() {
    let w = project();
    w.sh("section fs attach app A; echo one > A/one; section commit apply A -m one
          section run app --name fix -- sh -c 'echo r > r; git add r; git -c user.name=t -c user.email=t@l commit -qm own'
          mv app renamed; echo edited >> renamed/a");
    let lost = w.error("section runs commit fix -m r", 1, "io_error");
    assert!(lost["details"]["next_step"].as_str().unwrap().contains("section fs move app DIR"), "{lost}");

    let daemon = w.daemon("A");
    assert_eq!(w.json("cd renamed; section fs move app .")["renamed"], false);
    w.sh("mkdir app; echo two > A/two; section commit apply A -m two");
    assert_eq!((w.read("renamed/two").as_str(), w.listing("app").as_str(), w.daemon("A")), ("two\n", "", daemon));
    let inside = w.sh("cd renamed; section run --name fix -- sh -c 'pwd; git log --format=%s; git fsck 2> /dev/null'");
    assert!(inside.starts_with(&format!("{}\nown\nfirst", w.path("renamed").display())), "{inside}");
    w.sh("section runs commit fix -m r; section fs verify app");
    assert_eq!(w.read("renamed/r"), "r\n");
}

#[test]
fn a_move_renames_the_directory_also_under_a_run_and_after_a_kill() {
    let w = project();
    w.sh("mkdir signals
        section run app --commit -m late --expose signals:rw -- sh -c \"touch $PWD/signals/up
            until [ -e $PWD/signals/end ]; do sleep 0.05; done; git log -1; echo late > late\" &
        until [ -e signals/up ]; do sleep 0.05; done
        section fs move app second; touch signals/end; wait $!");
    assert_eq!((w.read("second/late").as_str(), w.path("app").exists()), ("late\n", false));

    w.arm("move.renamed", "kill");
    w.fails("section fs move ./second third");
    w.fired("move.renamed");
    assert_eq!(w.json("section fs move ./second third")["backing_dir"], json!(w.path("third")));
    w.sh("section fs move app third; mv third fourth; ln -s fourth third; section fs move app fourth
          section fs verify app; mkdir second; section init second");
}

#[test]
fn a_move_refuses_what_is_not_the_project_or_is_not_free() {
    let w = project();
    w.sh("login bob; section fs grant app bob --role manager; section fs create plain; section fs attach app A
          mkdir other empty; section init other; cp -a app twin; cp -a app namesake; touch file
          for file in a b docs/d .gitignore; do echo other > namesake/$file; done");
    let refused = |command: &str, why: &str| {
        let error = w.error(&format!("section fs move {command}"), 2, "invalid_arguments");
        assert!(error["message"].as_str().unwrap().contains(why), "{command}: {error}");
    };
    w.denied("section --as bob fs move app new", "owner-only");
    refused("plain new", "source profile");
    refused("app/docs new", "a path inside");
    refused("app app/docs/inner", "inside the project");
    refused("app other/inner --force", "overlaps the backing source");
    refused("app A/inner --force", "overlaps a working copy");
    refused("app home/inner --force", "Section's own state");
    refused("app file --force", "not a directory");
    refused("app absent/new", "parent does not exist");
    refused("app twin", "is still at");
    w.sh("mv app away");
    refused("app empty", "lacks 4 of the 4");
    refused("app namesake", "none of its files");
    refused("app new", "no longer at");
    w.sh("section fs move app namesake --force");
    assert!(op_paths(&w.json("section fs drift app")["paths"]).contains(&"update docs/d".to_owned()));
}

#[test]
fn an_fs_in_a_profile_cannot_be_moved() {
    let w = World::with_fs("echo a > a");
    w.error("section fs move p elsewhere", 2, "invalid_arguments");
    assert_eq!((w.listing(SOURCE).as_str(), w.path("elsewhere").exists()), ("a", false));
}
