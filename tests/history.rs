//! Looking back, and going back.

use serde_json::json;

use crate::support::*;

fn with_history() -> World {
    let w = World::shared("seq 9 > f; mkdir d; echo x > d/x");
    w.sh("sed -i s/1/one/ A/f; section commit apply A -m first; section tag p v1
          echo y > B/d/y; section commit apply B -m second --sync
          rm A/d/x; sed -i s/9/nine/ A/f; section commit apply A -m third --sync");
    w
}

#[test]
fn log_filters_by_path_and_by_agent() {
    let w = with_history();
    let log = |command: &str| field(&w.json(command)["commits"], "summary").join(", ");
    assert_eq!(log("cd A; section log"), "third, second, first, Import seed");
    assert_eq!(log("cd A; section log f"), "third, first, Import seed");
    assert_eq!(log("cd A/d; section log x"), "third, Import seed");
    assert_eq!(log("section log A/d -n 2"), "third, second");
    assert_eq!(log("section log p --agent bob"), "second");
    assert_eq!(log("cd A; section log d --agent alice"), "third, Import seed");
    w.error("cd A; section log d/never", 1, "unknown_path");
}

#[test]
fn commits_go_by_id_prefix_tag_or_distance() {
    let w = with_history();
    let id = w.json("section show v1")["commit"]["commit_id"].as_str().unwrap().to_owned();
    for name in [&id, &id[..12], &id[4..12], "HEAD~2", "HEAD^^"] {
        assert_eq!(w.json(&format!("section show {name}"))["commit"]["summary"], "first");
    }
    for command in [
        "show v2",
        "show HEAD~4",
        "diff v1 nope",
        "revert nope",
        "tag p t nope",
        "fs attach p V --at nope",
        "restore A/f --from nope",
    ] {
        w.error(&format!("section {command}"), 1, "unknown_commit");
    }
    w.error("section restore A/nope", 1, "unknown_path");
    w.denied("section --as bob tag p v1", "no-grant");
    w.sh("section fs grant p bob --capabilities deploy --name tags; section --as bob tag p v1");
    assert_eq!(w.json("section show HEAD")["commit"]["tags"], json!(["v1"]));
}

#[test]
fn git_applies_a_diff_of_every_kind_of_change() {
    let w = World::shared("seq 40 > text; printf 'no end' > open; printf 'a\\r\\nb\\rc\\r\\n' > dos; printf '\\0\\1' > bin; cp bin bin2
        touch empty mode; echo 1 > to-link; ln -s text link; echo 1 > 'a b'; echo 1 > to-dir; printf '\\xe9\\n' > latin");
    w.sh("cd A; sed -i 's/^3$/three/; /^30$/d' text; printf ' still' >> open; printf 'd\\r\\n' >> dos; head -c 3000 /dev/urandom >> bin
        rm bin2 empty to-link link to-dir; chmod +x mode; ln -s x to-link; ln -s y link; echo 2 >> 'a b'; mkdir to-dir; echo 1 > to-dir/x
        touch new-empty; echo 1 > $'tab\\t\"q\"'; echo 1 > é; printf '\\0new' > new-bin; printf '\\xe8\\n' >> latin
        section diff > ../working.patch; section commit apply -m all; section diff HEAD~1 HEAD > ../committed.patch; section show HEAD > ../shown.patch");
    for patch in ["working", "committed", "shown"] {
        w.sh(&format!("cp -a seed {patch}; cd {patch}; git init -q; git apply ../{patch}.patch"));
        w.assert_same(patch, "A");
    }
}

#[test]
fn diff_counts_lines_and_colours_only_a_terminal() {
    let w = with_history();
    w.sh("printf '\\e[2J\\n' >> A/f");
    assert_eq!(
        w.sh("cd A; section diff v1 --stat"),
        " d/x | +0 -1\n d/y | +1 -0\n f   | +2 -1\n 3 files changed, 3 insertions(+), 2 deletions(-)"
    );
    assert!(w.sh("cd A; section diff").ends_with("\n+\x1b[2J"));
    let on_terminal = w.sh("cd A; env -u NO_COLOR script -qec 'section diff' /dev/null");
    assert!(on_terminal.contains("\x1b[32m+\\u{1b}[2J"), "{on_terminal:?}");
}

#[test]
fn restore_brings_versions_back_and_spares_new_files() {
    let w = with_history();
    w.sh("cd A; echo junk > f; rm -r d; mkdir d; echo mine > d/mine; section restore f d");
    assert_eq!(w.dirty("A"), ["create d/mine"]);
    w.sh("cd A; section restore . --from v1");
    assert_eq!(w.dirty("A"), ["create d/mine", "create d/x", "delete d/y", "update f"]);
    assert_eq!(w.sh("cat A/d/x; tail -1 A/f; section commit apply A -m back > /dev/null"), "x\n9");
    w.assert_same("A", SOURCE);
}

#[test]
fn revert_undoes_one_commit_and_keeps_the_later_ones() {
    let w = with_history();
    w.sh("cd A; echo mine > mine; section revert v1");
    assert_eq!(w.sh(&format!("sed -n '1p;$p' {SOURCE}/f; cmp A/f {SOURCE}/f")), "1\nnine");
    assert_eq!(w.dirty("A"), ["create mine"]);
    w.error("section revert v1", 1, "empty_commit");

    w.sh("cd A; section tag p third HEAD~1; rm -r d; section commit apply -m 'no d'; section revert third");
    assert_eq!(w.listing(SOURCE), "d d/x f mine");
    w.sh("cd A; sed -i s/^1/uno/ f; section commit apply -m uno");
    w.error("section revert v1", 1, "merge_conflict");
    w.sh("section fs grant p bob --role reader");
    w.denied("section --as bob revert HEAD", "no-grant");
}

#[test]
fn a_view_of_an_old_commit_is_read_only_and_stands_beside_the_working_copy() {
    let w = with_history();
    w.sh("echo work > A/work; section fs attach p V --at v1");
    assert_eq!((w.listing("V"), w.sh("tail -1 V/f")), ("d d/x f".to_owned(), "9".to_owned()));
    assert!(w.fails("touch V/new").contains("Read-only file system"));
    w.error("section fs sync V", 2, "invalid_arguments");
    assert_eq!(field(&w.json("cd V; section log")["commits"], "summary"), ["first", "Import seed"]);
    w.sh("section fs detach V");
    assert_eq!(w.dirty("A"), ["create work"]);
}

#[test]
fn a_restore_that_is_refused_changes_nothing() {
    let w = World::shared("echo 1 | tee a m z");
    w.error("cd A; echo 2 | tee a z >&2; rm m; mkdir m; touch m/mine; section restore .", 1, "merge_conflict");
    assert_eq!(w.dirty("A"), ["update a", "update m", "create m/mine", "update z"]);
    assert_eq!(w.sh("cd A; section diff --stat -- z | head -1"), " z | +1 -1");
}
