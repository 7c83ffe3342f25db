//! Scopes, expiry, named and signed records, and managers.

use serde_json::{Value, json};

use crate::support::*;

const TREE: &str =
    "mkdir -p docs/api src; echo 1 > docs/a.md; echo 1 > docs/a.txt; echo 1 > docs/api/b.md; echo 1 > src/main.rs";

/// An authority that is running has what it verified in memory, until the rights next change.
const RELOAD: &str = "UPDATE filesystems SET policy_version = policy_version + 1";

fn generations(w: &World) -> String {
    w.sh(&format!("ls {RECORDS}/policy"))
}

fn rule(w: &World, question: &str) -> Value {
    w.json(&format!("section fs explain p {question}"))["rule"].take()
}

#[test]
fn the_vocabulary_is_closed() {
    let w = World::with_fs(TREE);
    w.sh("section team create p web");
    let before = generations(&w);
    let bad = [
        ("bob --capabilities read,fly", "fly"),
        ("bob --capabilities dialogs.trust", "dialogs.trust"),
        ("bob --role boss", "boss"),
        ("@web --capabilities read,manage", "manage"),
        ("@web --role manager", "manage"),
        ("@web --capabilities leads", "grant, create, agree, leads"),
        ("bob --role reader --expires 01/02/2031", "01/02/2031"),
        ("bob --role reader --expires 2001-01-01", "2001-01-01"),
        ("bob --role reader --name 'a b'", "a b"),
        ("bob --role reader --name revoke-1", "revoke-1"),
        ("@nope --role reader", "nope"),
    ];
    for (grant, word) in bad {
        let message = w.error(&format!("section fs grant p {grant}"), 2, "invalid_arguments")["message"].to_string();
        assert!(message.contains(word), "{message}");
    }
    assert_eq!(generations(&w), before);
    assert_eq!(
        w.json("section fs grant p bob --capabilities ' Gate,READ,gate'")["grant"]["capabilities"],
        json!(["read", "gate"])
    );
}

#[test]
fn a_record_names_its_grantee_by_id_and_kind() {
    let w = World::with_fs(TREE);
    let (agent, team) = (
        w.json("section --as bob agent identify")["agent"]["agent_id"].take(),
        w.json("section team create p bob")["team"]["team_id"].take(),
    );
    w.sh("section fs grant p bob --role reader; section fs grant p @bob --role reader");
    let subject = |generation| {
        serde_json::from_str::<Value>(&w.read(&format!("{RECORDS}/policy/{generation}.json"))).unwrap()["record"]["subject"].take()
    };
    assert_eq!(
        [subject(2), subject(3)],
        [json!({ "kind": "seat", "id": agent }), json!({ "kind": "team", "id": team })]
    );
}

#[test]
fn a_scope_lies_inside_its_own_fs() {
    let w = World::with_fs(TREE);
    for scope in ["/etc", "../x", "a//b", "vault:other/**", "a[", "!docs"] {
        let message = w.error(
            &format!("section fs grant p bob --role reader --scope '{scope}'"),
            2,
            "invalid_arguments",
        )["message"]
            .to_string();
        assert!(message.contains(scope), "{message}");
    }
    let scope =
        |options: &str| w.json(&format!("section fs grant p bob --role reader {options}"))["grant"]["scope"].take();
    assert_eq!(scope(""), json!(["**"]));
    assert_eq!(scope("--scope 'vault:p/src/**' --scope ./docs/ --scope 'docs/**'"), json!(["docs/**", "src/**"]));
}

#[test]
fn a_renamed_edited_or_unsigned_record_grants_nothing() {
    let tamperings = [
        "name = 'other'",
        "body = replace(body, name, 'other'), name = 'other'",
        "body = replace(body, '\"read\"', '\"read\",\"commit\"')",
        "body = substr(body, 1, length(body) - 144) || '}'",
        "body = replace(body, '\"vocabulary\":1', '\"vocabulary\":2')",
        "body = replace(body, '\"via\"', '\"extra\":1,\"via\"')",
    ];
    for tampering in tamperings {
        let w = World::with_fs(TREE);
        w.sh("section fs grant p bob --role reader; section fs grant p carol --role reader; section --as carol fs status p");
        w.sql(&format!("UPDATE policy_records SET {tampering} WHERE generation = 3; {RELOAD}"));
        w.denied("section --as carol fs status p", "invalid-record");
        w.sh("section --as bob fs status p; section fs grant p carol --role reader; section --as carol fs status p");
    }
}

#[test]
fn a_deleted_or_edited_revocation_fails_closed() {
    let unrevoke = "UPDATE policy_records SET ended_by = NULL";
    for (tampering, rule) in [
        ("DELETE FROM policy_records", "missing-generation"),
        ("UPDATE policy_records SET body = '{}'", "invalid-record"),
    ] {
        let w = World::with_fs(TREE);
        w.sh("section fs grant p bob --role reader; section fs revoke p bob");
        w.sql(&format!("{tampering} WHERE generation = 3; {unrevoke}; {RELOAD}"));
        w.denied("section --as bob fs status p", rule);
        w.sh("section fs grant p bob --role reader; section --as bob fs status p");
    }
}

#[test]
fn only_managers_write_authority() {
    let w = World::shared(TREE);
    w.sh("section team create p web; section fs grant p carol --role reader");
    let commands = [
        "fs grant p dave --role reader",
        "fs revoke p carol",
        "fs share p carol",
        "team create p x",
        "team add p web dave --role reader",
        "delegate p carol --teams web --operations add",
        "room set p r bob",
        "fs explain p carol read",
    ];
    for command in commands {
        w.denied(&format!("section --as bob {command}"), "no-grant");
    }
}

#[test]
fn a_revocation_ends_one_record_and_never_a_later_one_of_its_name() {
    let w = World::with_fs(TREE);
    w.sh("section fs grant p bob --role reader; section fs grant p bob --role writer --scope docs --name docs");
    let original = w.read(&format!("{RECORDS}/policy/3.json"));
    w.error("section fs grant p carol --role reader --name docs", 2, "name_taken");
    w.sh("section fs revoke p docs; section fs revoke p docs");
    assert_eq!([rule(&w, "bob commit docs/a.md"), rule(&w, "bob read src")], ["revoked", "grant"]);
    w.sh("section fs grant p bob --role writer --scope docs --name docs");
    assert_eq!(
        [rule(&w, "bob commit docs/a.md"), rule(&w, "bob commit src/main.rs"), rule(&w, "alice gate")],
        ["grant", "outside-scope", "owner"]
    );
    assert_eq!(w.read(&format!("{RECORDS}/policy/3.json")), original);
    assert_eq!(field(&w.json("section fs grants p")["grants"], "role"), ["owner", "reader", "writer"]);
}

#[test]
fn expiry_is_checked_at_each_use() {
    let w = World::with_fs(TREE);
    w.sh("section fs grant p bob --role writer --expires 4s; section --as bob fs attach p B; echo 2 > B/docs/a.md; section commit apply B -m early");
    eventually("the grant to expire", || rule(&w, "bob read") == "expired");
    w.denied("echo 3 > B/docs/a.md; section commit apply B -m late", "expired");
    assert!(w.fails("cat B/docs/a.txt").contains("Permission denied"));
}

#[test]
fn a_dry_run_refuses_what_the_write_refuses_and_writes_nothing() {
    let w = World::with_fs(TREE);
    w.sh("section fs grant p bob --role manager --scope 'docs/**'; section fs grant p dave --role reader");
    let commands = [
        "grant p carol --role writer",
        "grant p carol --role writer --scope 'docs/[a'",
        "grant p alice --role reader",
        "grant p ghost --role reader",
        "revoke p dave",
        "revoke p ghost",
        "grant p carol --role writer --scope docs/a.md",
        "revoke p carol",
    ];
    for command in commands {
        let before = generations(&w);
        let planned = w.run(&format!("section --as bob fs {command} --dry-run"));
        assert_eq!(generations(&w), before);
        let done = w.run(&format!("section --as bob fs {command}"));
        assert_eq!((planned.status, planned.stderr), (done.status, done.stderr), "{command}");
        assert_eq!(generations(&w) != before, done.status.success());
    }
}

#[test]
fn a_scoped_agent_sees_and_changes_only_its_part() {
    let w = World::with_fs(TREE);
    w.sh("section fs grant p bob --role reader --scope '**/*.md'; section fs grant p bob --role writer --scope 'docs/api/**' --scope 'new/deep/*.md' --name api");
    w.sh("section --as bob fs attach p B");
    assert_eq!(w.listing("B"), "docs docs/a.md docs/api docs/api/b.md");
    w.sh(
        "cd B; echo 2 > docs/a.md; echo 2 > docs/api/b.md; echo 2 > docs/a.txt; mkdir -p new/deep; touch new/deep/n.md",
    );
    let status = w.json("section commit status B");
    let refused =
        status["paths"].as_array().unwrap().iter().filter(|path| path["refused"]["details"]["rule"] == "outside-scope");
    assert_eq!(field(&refused.cloned().collect(), "path"), ["docs/a.md", "docs/a.txt"]);
    w.denied("section commit apply B -m all", "outside-scope");
    w.sh("section commit apply B -m part --only docs/api --only new");
    assert_eq!(w.sh(&format!("cd {SOURCE}; cat docs/a.* docs/api/b.md; ls new/deep")), "1\n1\n2\nn.md");

    let audit = w.lines("section fs audit p");
    let said = |line: &Value| format!("{} {} {}", line["action"], line["path"], line["scope"]).replace('"', "");
    for expected in ["read docs/a.md **/*.md", "write docs/api/b.md docs/api/**", "write new/deep/n.md new/deep/*.md"] {
        assert!(audit.iter().any(|line| said(line) == expected), "{expected} is not in {audit:?}");
    }
}

#[test]
fn what_an_agent_cannot_see_it_cannot_remove_or_move() {
    let w = World::with_fs(TREE);
    w.sh("section fs grant p bob --role writer --scope '**/*.md'; section --as bob fs attach p B");
    assert!(w.fails("mv B/docs B/moved").contains("Permission denied"));
    w.fails("rm -r B/docs");
    w.sh("section commit apply B -m removed");
    assert_eq!(w.listing(SOURCE), "docs docs/a.txt docs/api src src/main.rs");
    assert_eq!((w.listing("B"), w.dirty("B").len()), (String::new(), 0));
}

#[test]
fn a_changed_grant_reaches_a_live_mount() {
    let w = World::with_fs(TREE);
    w.sh("section fs grant p bob --role writer --scope docs/api; section --as bob fs attach p B; ls -R B; test ! -e B/src; echo 2 > B/docs/api/b.md");
    w.sh("section fs grant p bob --role writer");
    assert_eq!(w.listing("B"), w.listing(SOURCE));
    w.sh("section fs grant p bob --role writer --scope src; section fs grant p bob --role reader --scope docs/a.md --expires 3s --name brief");
    assert_eq!(w.listing("B"), "docs docs/a.md docs/api docs/api/b.md src src/main.rs");
    eventually("the expired part to vanish", || !w.path("B/docs/a.md").exists());
    assert_eq!((w.dirty("B"), w.read("B/docs/api/b.md")), (vec!["update docs/api/b.md".to_owned()], "2\n".to_owned()));
}

#[test]
fn a_manager_cannot_exceed_its_scope_or_expiry() {
    let w = World::with_fs(TREE);
    w.sh("section fs grant p bob --role manager --scope 'docs/**' --expires 2h");
    let grant = "section --as bob fs grant p carol --role writer";
    for (terms, rule) in [
        ("--expires 1h", "outside-scope"),
        ("--scope '**/*.md' --expires 1h", "outside-scope"),
        ("--scope docs/", "outlasts-grantor"),
        ("--scope docs/ --expires 3h", "outlasts-grantor"),
    ] {
        w.denied(&format!("{grant} {terms}"), rule);
    }
    w.sh(&format!(
        "{grant} --scope 'docs/**/*.md' --expires 1h; section fs grant p bob --role manager --scope 'docs/api/**'"
    ));
    assert_eq!(
        [rule(&w, "carol commit docs/api/b.md"), rule(&w, "carol commit docs/a.md")],
        ["grant", "outside-scope"]
    );
}

#[test]
fn a_managers_grants_end_with_its_manage_unless_signed_anew() {
    let w = World::with_fs(TREE);
    let chain = "section fs grant p bob --role manager; section --as bob fs grant p carol --role manager; section --as carol fs grant p dave --role writer";
    w.sh(chain);
    w.denied("section --as carol fs grant p bob --role manager", "grantor-lapsed");
    assert_eq!(field(&w.json("section fs revoke p bob")["lapsed"], "grantee"), ["carol", "dave"]);
    w.sh("section fs grant p bob --role manager");
    w.denied("section --as dave fs status p", "revoked");

    w.sh(chain);
    assert_eq!(field(&w.json("section fs revoke p bob --resign")["resigned"], "grantee"), ["carol"]);
    assert_eq!(
        [rule(&w, "bob read"), rule(&w, "carol manage"), rule(&w, "dave commit")],
        ["revoked", "grant", "grant"]
    );
}

#[test]
fn a_moved_directory_keeps_its_files_while_the_scope_comes_and_goes() {
    let w = World::shared(TREE);
    w.fails("mv B/src B/docs/src; section fs grant p bob --role writer --scope docs/; ls B/docs/src");
    w.sh("section fs grant p bob --role writer; section commit apply B -m moved");
    assert_eq!(w.read(&format!("{SOURCE}/docs/src/main.rs")), "1\n");
}

#[test]
fn ignore_rules_outside_the_scope_still_apply() {
    let w = World::with_fs("mkdir docs; touch docs/a; printf '*.log\\nbuild/\\n' > .gitignore");
    w.sh("section fs grant p bob --role writer --scope docs/; section --as bob fs attach p B");
    w.sh("cd B/docs; mkdir build; touch build/o debug.log keep.log b; echo '!keep.log' > .gitignore");
    assert_eq!(w.dirty("B"), ["create docs/.gitignore", "create docs/b", "create docs/keep.log"]);
}

#[test]
fn signing_anew_widens_nothing() {
    let w = World::with_fs(TREE);
    w.sh("section fs grant p bob --role manager; section --as bob fs grant p carol --role writer; section fs grant p bob --role manager --scope docs/ --expires 1h");
    assert_eq!(w.json("section fs grants p")["grants"][1]["cut_down"], true);
    let resigned = w.json("section fs revoke p bob --resign")["resigned"][0].take();
    assert!(resigned["scope"] == json!(["docs/**"]) && resigned["expires_at_ms"].is_i64(), "{resigned}");
}

#[test]
fn the_audit_log_names_no_glob_outside_the_readers_scope() {
    let w = World::with_fs(TREE);
    w.sh("section fs grant p bob --role reader --scope '{docs,hidden}/**'; section fs grant p carol --role manager --scope docs/; section --as bob fs attach p B; cat B/docs/a.md");
    assert_eq!(
        [&w.lines("section fs audit p")[0]["scope"], &w.lines("section --as carol fs audit p")[0]["scope"]],
        [&json!("{docs,hidden}/**"), &Value::Null]
    );
}
