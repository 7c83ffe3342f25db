//! The owner's rules: protected paths, and whose approvals count.

use serde_json::json;

use crate::support::*;

#[test]
fn only_the_owner_sets_rules_and_each_setting_replaces_the_last() {
    let w = World::with_fs(":");
    w.sh("section fs grant p bob --role manager");
    w.denied("section --as bob rules set p --approvals 0", "owner-only");
    w.denied("section --as carol rules show p", "no-grant");
    w.error("section rules set p --protect ../x", 2, "invalid_arguments");
    w.error("section rules set p --approvals 1000", 1, "limit_exceeded");
    w.sh("section rules set p --protect src/ --protect '*.lock' --approvals 2 --require-check tests");
    let rules = w.json("section --as bob rules show p")["rules"].take();
    assert_eq!(
        json!([rules["protect"], rules["approvals"], rules["required_checks"]]),
        json!([["*.lock", "src/**"], 2, ["tests"]])
    );
    assert_eq!(w.json("section rules set p --protect 'src/**'")["dropped"], json!(["*.lock", "tests"]));
}

#[test]
fn no_route_changes_a_protected_path_without_review() {
    let w = World::shared("mkdir -p app/keys; echo 1 > app/keys/k; echo 1 > free");
    w.sh("cd A; echo 2 > app/keys/k; section commit apply -m two; section fs sync ../B");
    w.sh("section rules set p --protect 'app/keys/**' --protect 'ci/jobs/**' --protect '*/own.txt' --protect '*.lock'");
    let routes = [
        "echo 3 > app/keys/k",
        "chmod +x app/keys/k",
        "mv app other",
        "mv app/keys/k k",
        "cp free app/keys/new",
        "mkdir app/keys/empty",
        "rm -r app; touch app",
        "ln -s app ci",
        "touch ci",
        "ln -s app/keys any",
        "section restore app --from HEAD~1 >&2",
    ];
    for route in routes {
        w.error(&format!("cd B; {route}; section commit apply -m direct --sync"), 1, "review_required");
        assert!(w.sh("section commit status B").contains("needs review"), "{route}");
        w.sh("cd B; rm -rf *; section restore .");
    }
    w.error("cd B; echo 3 | tee free > app/keys/k; section commit apply -m part --only app", 1, "review_required");
    w.error("section --as bob revert HEAD", 1, "review_required");
    w.error(
        &format!("echo 4 > {SOURCE}/app/keys/k; section --as bob fs drift p --adopt -m outside"),
        1,
        "review_required",
    );

    w.sh("cd B; mkdir ci; touch ci/notes; ln -s ../free app/link; section commit apply -m beside --only free --only ci --only app/link");
    w.sh("section fs drift p --adopt -m 'the owner may'");
    assert_eq!(w.sh("section log | wc -l"), "4");
}

#[test]
fn rules_that_were_edited_or_removed_let_nothing_through() {
    for damage in ["UPDATE policy_records SET body = replace(body, '\"f\"', '\"g\"')", "DELETE FROM policy_records"] {
        let w = World::shared("touch f");
        w.sh("section rules set p --protect f");
        w.sql(&format!("{damage} WHERE name = 'rules'"));
        w.sh("section fs grant p bob --role writer");
        w.denied("echo 1 > B/f; section commit apply B -m direct", "invalid-record");
        w.sh("section rules set p; section fs grant p bob --role writer; section commit apply B -m free");
    }
}

#[test]
fn an_approval_counts_while_its_signer_is_another_agent_with_rights_on_every_path() {
    let w = World::reviewed("mkdir docs src; touch docs/d src/s");
    w.sh("section rules set p --approvals 2; section fs grant p bob --capabilities read,write,review,merge
          section fs grant p dave --role reviewer --scope 'docs/**'; section fs grant p dave --role reader --name all");
    let id = w.propose("B", "echo 1 | tee docs/d > src/s");
    let [approve, merge] = ["approve", "merge"].map(|step| format!("proposal {step} p {id}"));
    w.denied(&format!("section --as bob {approve}"), "own-proposal");
    w.denied(&format!("section --as dave {approve}"), "outside-scope");
    let waiting = w.error(
        &format!("section --as carol {approve} >&2; section --as carol {approve} >&2; section {merge}"),
        1,
        "review_required",
    );
    assert_eq!(waiting["details"]["waiting_for"], json!([{ "need": "approvals", "given": 1, "required": 2 }]));

    w.sh(&format!("section {approve}; section fs revoke p carol"));
    w.error(&format!("section {merge}"), 1, "review_required");
    w.sh("section fs grant p carol --role reviewer");
    w.denied(&format!("section --as dave {merge}"), "outside-scope");
    for lessening in ["revoke p bob", "grant p bob --role contributor --scope 'docs/**'"] {
        w.denied(&format!("section fs {lessening} >&2; section {merge}"), "author-lapsed");
    }
    let commit = w.json(&format!("section fs grant p bob --role contributor; section {merge}"))["commit"].take();
    assert_eq!(commit["review"]["approvers"], json!(["carol", "alice"]));

    let own = w.propose("A", "touch mine");
    w.denied(&format!("section proposal approve p {own}"), "own-proposal");
    w.error(&format!("section proposal merge p {own}"), 1, "review_required");
}

#[test]
fn acting_as_other_seats_adds_no_approval() {
    let w = World::with_fs(":");
    w.sh("section rules set p --approvals 2; section team create p t; all=read,write,review,act-as
          section fs grant p @t --capabilities $all; for who in bob carol dave; do section team add p t $who --capabilities $all; done
          section --as bob fs attach p B");
    let id = w.propose("B", "touch f");
    w.denied(&format!("section --as bob --act-as carol proposal approve p {id}"), "own-proposal");
    w.denied(&format!("section --as carol --act-as bob proposal approve p {id}"), "own-proposal");
    w.sh(&format!(
        "section --as carol proposal approve p {id}; section --as carol --act-as dave proposal approve p {id}"
    ));
    w.error(&format!("section proposal merge p {id}"), 1, "review_required");
    w.sh(&format!("section --as dave proposal approve p {id}; section proposal merge p {id}"));
}
