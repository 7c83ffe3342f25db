//! No commit plants a repository that would run commands, and no committed file steers Section's own calls to git.

use crate::support::*;

const BARE: &str = "git init -q --bare fixture";
const MONITOR: &str = "git config -f fixture/config core.bare false; git config -f fixture/config core.worktree ..
                       git config -f fixture/config core.fsmonitor 'touch ran; false'";

#[track_caller]
fn refused(w: &World, edits: &str, request: &str) -> String {
    let script = format!("cd A; {{ {edits}; }} >&2; section commit {request} -m plant");
    w.error(&script, 1, "unsupported_path")["details"]["path"].as_str().unwrap().to_owned()
}

#[test]
fn a_repository_that_can_run_commands_is_refused_by_name() {
    let w = World::shared(":");
    let cases = [
        (format!("{BARE}; {MONITOR}"), "fixture/config"),
        (format!("{BARE}; git config -f fixture/config include.path ../more"), "fixture/config"),
        (format!("{BARE}; ln -sf ../elsewhere fixture/config"), "fixture/config"),
        (format!("{BARE}; cp fixture/hooks/update.sample fixture/hooks/update"), "fixture/hooks/update"),
        (format!("{BARE}; rm -r fixture/hooks; ln -s ../bin fixture/hooks"), "fixture/hooks"),
        (format!("{BARE}; {MONITOR}; mv fixture/HEAD .; echo fixture > commondir"), "commondir"),
        (format!("{BARE}; {MONITOR}; mv fixture/* ."), "config"),
        ("mkdir -p sub/.hg; echo '[hooks]' > sub/.hg/hgrc".to_owned(), "sub/.hg/hgrc"),
        ("mkdir .HG; echo ../x > .HG/sharedpath".to_owned(), ".HG/sharedpath"),
        ("ln -s settings .hg".to_owned(), ".hg"),
        ("mkdir '.git.'".to_owned(), ".git."),
    ];
    for (edits, named) in cases {
        assert_eq!([refused(&w, &edits, "apply"), refused(&w, ":", "propose")], [named; 2]);
        w.sh("find A -mindepth 1 -delete");
    }
    assert_eq!(w.listing(SOURCE), "");
}

#[test]
fn a_repository_cannot_be_put_together_from_several_commits_or_around_the_owners() {
    let w = World::shared(":");
    w.sh(&format!("cd A; {BARE}; {MONITOR}; mv fixture/HEAD ..; section commit apply -m harmless"));
    assert_eq!(refused(&w, "mv ../HEAD fixture", "apply"), "fixture/HEAD");
    w.sh(&format!("rm A/fixture/HEAD; git init -q --bare {SOURCE}/mirror"));
    let hook = "mkdir -p mirror/hooks; install /bin/true mirror/hooks/post-update";
    assert_eq!(refused(&w, hook, "apply"), "mirror/hooks/post-update");
}

#[test]
fn two_harmless_proposals_do_not_merge_into_a_repository() {
    let w = World::reviewed(":");
    let first = w.propose("B", &format!("{BARE}; {MONITOR}; rm fixture/HEAD"));
    let second = w.propose("A", "mkdir fixture; echo 'ref: refs/heads/main' > fixture/HEAD");
    w.approve_and_merge(&first);
    w.sh(&format!("section --as carol proposal approve p {second}"));
    w.error(&format!("section --as carol proposal merge p {second}"), 1, "unsupported_path");
}

#[test]
fn fixtures_that_can_run_nothing_are_committed() {
    let w = World::shared(":");
    w.sh("git init -q upstream; git -C upstream commit -qm one --allow-empty; cd A; git clone -q --mirror ../upstream fixture
          mkdir -p app/{hooks,refs} repo/.hg; install /bin/true app/hooks/run; echo '[core] pager = x' | tee app/{HEAD,config}
          echo store > repo/.hg/requires; section commit apply -m fixtures");
    assert_eq!(w.sh(&format!("git -C {SOURCE}/fixture log --format=%s")), "one");
}

#[test]
fn the_owners_own_repositories_are_adopted_and_an_import_leaves_their_settings_out() {
    let w = World::embedded();
    w.sh(&format!("mkdir app; cd app; {BARE}; {MONITOR}; section init"));
    w.sh("cd app; section run --commit -- sh -c 'echo ref: refs/heads/other > fixture/HEAD'; grep other fixture/HEAD");
    let left_out = w.json("section fs create p --from app")["left_out"].take();
    assert_eq!(left_out, serde_json::json!([{ "path": "fixture/config", "reason": "repository" }]));
    w.sh(&format!("test -e {SOURCE}/fixture/HEAD -a ! -e {SOURCE}/fixture/config"));
}

#[test]
fn no_file_in_the_project_steers_sections_own_git() {
    let w = World::embedded();
    w.sh(r#"git init -q repo; cd repo; mkdir -p bin hooks pkg; printf '#!/bin/sh\ntouch %s/ran\n' $OLDPWD > bin/git; chmod +x bin/git
            for hook in reference-transaction post-index-change post-checkout; do cp bin/git hooks/$hook; done
            echo secret > .git/info/exclude; touch pkg/{secret,f}; git add .; git commit -qm one
            git config include.path ../shared; printf '[core]\nfsmonitor = %s/bin/git\n' $PWD > shared
            printf '[core]\nhooksPath = %s/hooks\n' $PWD > ../global"#);
    let steered = "export GIT_CONFIG_GLOBAL=$PWD/global PATH=bin:$PWD/repo/bin:$PATH";
    w.sh(&format!("{steered}; cd repo; section init; section run -- true; section fs drift; test ! -e ../ran"));

    // The package's own directory looks like a bare repository, which git would find before the real one.
    w.sh("cd repo/pkg; git init -q --bare .; export SECTION_HOME=$PWD/../../other; section init
          section run -- test -e f -a ! -e secret");
}

#[test]
fn another_users_repository_is_not_trusted() {
    let w = World::embedded();
    w.sh("git init -q app; chown -R 65534 app");
    let error =
        w.error("GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1 SUDO_UID= section init app", 1, "command_failed");
    assert!(error["message"].as_str().unwrap().contains("safe.directory"), "{error}");
}
