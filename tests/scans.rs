//! Ignore rules, and scans of a directory that is in use.

use crate::support::*;

/// Runs a script as an ordinary user, in a directory of that user's own, and gives all that it says.
fn as_user(w: &World, script: &str) -> String {
    std::fs::write(w.path("script"), format!("exec 2>&1; cd; {script}")).unwrap();
    w.sh(&format!("chmod 755 .; install -d -o 65534 nobody; install -D {BINARY} bin/section; test -e fuse || mknod -m 666 fuse c 10 229"));
    let user = "env -i HOME=$PWD/nobody PATH=$PWD/bin:/usr/bin:/bin setpriv --reuid 65534 --regid 65534 --clear-groups";
    w.sh(&format!("unshare -m sh -ec 'mount --bind fuse /dev/fuse; {user} bash -e script'"))
}

#[test]
fn braces_in_a_rule_are_plain_characters_in_an_import_a_mount_and_copy_mode() {
    let files = "mkdir -p '{{slug}}'; touch '{{slug}}'/{.env,kept} app.js";
    let w = World::with_fs(&format!("printf '%s\\n' '{{{{slug}}}}/.env' '*.{{js,map}}' > .gitignore; {files}"));
    assert_eq!(w.listing(SOURCE), ".gitignore app.js {{slug}} {{slug}}/kept");
    for mode in ["fuse", "copy"] {
        w.sh(&format!("section fs attach p {mode} --mode {mode}; cd {mode}; touch '{{{{slug}}}}/.env' new.js"));
        assert_eq!(w.dirty(mode), ["create new.js"]);
        w.sh(&format!("rm {mode}/new.js"));
    }
}

#[test]
fn a_rule_file_that_is_not_text_is_refused_by_name_and_nothing_is_committed() {
    let w = World::shared(":");
    for save in ["echo .env | iconv -t UTF-16", "printf '.env\\r*.log\\r'"] {
        w.sh(&format!(
            "for dir in seed A; do mkdir -p $dir/api; touch $dir/api/.env; {save} > $dir/api/.sectionignore; done"
        ));
        for command in ["fs create other --from seed", "commit status A", "commit apply A -m secret"] {
            let error = w.error(&format!("section {command}"), 1, "invalid_ignore_file");
            assert_eq!(error["details"]["path"], "api/.sectionignore");
        }
    }
    w.sh("echo .env > A/api/.sectionignore; section commit apply A -m rules");
    assert_eq!(w.listing(SOURCE), "api api/.sectionignore");
}

#[test]
fn a_hundred_thousand_rules_take_little_memory() {
    let w = World::embedded();
    w.sh("mkdir app; cd app; seq -f '**/dir%g/*.tmp' 100000 > .gitignore; mkdir dir99999; touch dir99999/{a.tmp,kept}");
    assert_eq!(field(&w.json("ulimit -d 300000; section init app")["left_out"], "path"), ["dir99999/a.tmp"]);
}

#[test]
fn what_cannot_be_read_is_passed_over_with_a_warning_and_never_taken_as_deleted() {
    let w = World::embedded();
    let said = as_user(
        &w,
        "git init -q app; cd app; mkdir pgdata tracked; echo 1 | tee pgdata/db private tracked/f f; chmod 0 pgdata private
         section init; chmod 0 tracked; section run --name r -- sh -c 'echo sees $(ls . tracked); echo 2 > f'
         section runs commit r -m two; section fs drift; echo holds $(cat f); section fs verify || :",
    );
    let warnings = said.lines().filter(|line| line.contains("cannot be read: `pgdata/`, `private`"));
    assert_eq!(warnings.count(), 3, "{said}");
    for expected in [
        "sees .: f tracked tracked: f",
        "holds 2",
        "The backing source matches the head.",
        "tracked/  (cannot be read)",
        "Problem  tracked/ cannot be read",
    ] {
        assert!(said.contains(expected), "{expected}: {said}");
    }
}

#[test]
fn scans_go_on_while_paths_come_go_and_change_their_kind() {
    let w = World::embedded();
    let churn = "import itertools, os, shutil
for n in itertools.count():
    path = f'app/x{n % 7}'
    if os.path.isdir(path) and not os.path.islink(path): shutil.rmtree(path)
    elif os.path.lexists(path): os.unlink(path)
    kind = n % 5
    if kind == 0: os.makedirs(path + '/d'); open(path + '/d/f', 'w').close(); open(path + '/.gitignore', 'w').close()
    if kind == 1: open(path, 'w').write(str(n))
    if kind == 2: os.symlink('..', path)
    if kind == 3: os.mkfifo(path)";
    std::fs::write(w.path("churn.py"), churn).unwrap();
    w.sh("mkdir app; echo 0 > app/still; python3 churn.py & section init app
          for i in $(seq 40); do
              section fs drift app; echo $i > app/still; section fs drift app --adopt -m $i
          done > /dev/null
          kill $!; wait $! || :; section fs drift app --adopt -m last || :; section fs verify app");
}
