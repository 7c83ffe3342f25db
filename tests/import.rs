//! `fs create --from` and `init`.

use serde_json::json;

use crate::support::*;

const TREE: &str =
    "mkdir -p src empty build cache; echo a > src/a; echo b > build/b; echo c > cache/c.pyc; echo o > r.out
    printf '#!/bin/sh' > run; chmod +x run; ln -s nowhere link; mkfifo pipe; touch $'bad\\xff'
    printf '\\xef\\xbb\\xbf/build/\\r\\n\\r\\n*.pyc\\r\\n' > .gitignore; echo '*.out' > .sectionignore";

#[test]
fn an_import_says_what_it_left_out() {
    let w = World::new();
    let created = w.json(&format!("mkdir t; (cd t; {TREE}); login alice; section fs create p --from t"));
    assert_eq!(field(&created["left_out"], "path"), ["bad\\xff", "build/", "cache/c.pyc", "pipe", "r.out"]);
    assert_eq!(w.listing(SOURCE), ".gitignore .sectionignore empty link run src src/a");
    w.sh("section fs create all --from t --no-ignore; rm t/pipe t/bad*");
    w.assert_same("t", "home/sources/all");
}

#[test]
fn a_failed_creation_leaves_nothing_and_can_be_tried_again() {
    let w = World::embedded();
    w.sh("mkdir t small; head -c 3M /dev/urandom > t/big; mount -t tmpfs -o size=1m none small; login alice");
    w.sh("printf '[control_service.source_profiles.local]\\nprovider=\"fs\"\\noptions={root=\"../small\"}' > home/config.toml");
    w.error("section fs create p --from t", 1, "io_error");
    assert_eq!(w.json("section fs list")["filesystems"], json!([]));
    assert_eq!(w.sh("ls -A small; find home/agentfs/staging -mindepth 2"), "");
    w.sh("mount -o remount,size=16m small; section fs create p --from t; cmp t/big small/p/big");

    w.sh("mkdir small/q; echo theirs > small/q/x");
    w.error("section fs create q", 1, "name_taken");
    assert_eq!(w.sh("ls -A small/q"), "x");
}

#[test]
fn a_creation_that_is_killed_can_be_tried_again() {
    let w = World::embedded();
    w.sh("mkdir t; (cd t; seq 4000 | split -l 1); login alice");
    w.sh(&format!(
        "section fs create p --from t & until test -e {RECORDS}/fs.json; do :; done; kill -9 $!; wait $! || true"
    ));
    assert_eq!(w.json("section fs list")["filesystems"], json!([]));
    w.sh("section fs create p --from t");
    w.assert_same("t", SOURCE);
}

#[test]
fn init_governs_a_git_project_and_adds_nothing_to_it() {
    let w = World::embedded();
    w.sh(&format!(
        "mkdir 'my app'; cd 'my app'; {TREE}; git init -q; git add -f .gitignore src build/b; git commit -qm one"
    ));
    w.sh("cd 'my app'; echo junk > build/junk; echo key > .env; echo .env >> .git/info/exclude");
    let fingerprint = || w.sh("cd 'my app'; find . -printf '%p %s %T@\\n' | sort | md5sum");
    let before = fingerprint();
    let report = w.json("cd 'my app'; section init");
    assert_eq!(report["fs"]["name"], "my-app");
    assert_eq!(
        field(&report["left_out"], "path"),
        [".env", ".git/", "bad\\xff", "build/junk", "cache/", "pipe", "r.out"]
    );
    w.sh("section fs attach my-app A; section fs drift 'my app'");
    assert_eq!(fingerprint(), before);
    assert_eq!(w.listing("A"), ".gitignore .sectionignore build build/b empty link run src src/a");

    w.sh("chmod 600 'my app/src/a'; echo new > A/src/a; echo new > A/build/b; section commit apply A -m new");
    assert_eq!(
        w.sh("cd 'my app'; git status --porcelain -uno; stat -c %a src/a; git clean -qfdx; section log | wc -l"),
        " M build/b\n M src/a\n600\n2"
    );
}

#[test]
fn init_refuses_what_is_governed_already_and_tells_namesakes_apart() {
    let w = World::embedded();
    w.sh("mkdir -p one/app/sub two/app; section init one/app; section fs attach app A");
    assert_eq!(w.json("section init two/app")["fs"]["name"], "app-2");
    w.error("section init one/app", 1, "name_taken");
    for dir in ["one/app/sub", "one", "A", ".", "nowhere"] {
        w.error(&format!("section init {dir}"), 2, "invalid_arguments");
    }
}

#[test]
fn what_git_ignores_from_above_or_globally_is_never_taken() {
    let w = World::embedded();
    w.sh("mkdir -p mono/pkg config/git; echo .env > config/git/ignore; cd mono; git init -q; echo '*.key' > .gitignore; touch pkg/{a,.env,b.key,c.key}");
    let section = "export XDG_CONFIG_HOME=$PWD/config; cd mono/pkg; section";
    assert_eq!(field(&w.json(&format!("{section} init"))["left_out"], "path"), [".env", "b.key", "c.key"]);
    assert_eq!(
        op_paths(&w.json(&format!("git -C mono add -f pkg/c.key; {section} fs drift"))["paths"]),
        ["create c.key"]
    );
    assert_eq!(w.json(&format!("{section} fs drift --adopt --no-ignore -m all"))["commit"]["path_count"], 3);
}
