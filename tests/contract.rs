//! Identities, roles, shares, commits and status, from end to end.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn two_agents_share_an_fs() {
    let w = World::new();
    w.sh("login agent-a; login agent-b; section fs create project");
    let owner = &w.json("section fs status project")["agent"];
    assert_eq!((&owner["role"], &owner["capabilities"]), (&json!("owner"), &json!(["read", "commit", "manage"])));

    w.sh("section fs grant project agent-b --role writer; section fs share project agent-b");
    assert_eq!(w.json("section --as agent-b fs status project")["next_actions"], json!(["accept", "attach"]));
    let share = w.json("section --as agent-b fs available")["available"][0]["share"]["share_id"].take();
    let accepted = w.json(&format!("section --as agent-b fs accept {share}"));
    assert!(accepted["credential_binding"]["credential_binding_id"].as_str().unwrap().starts_with("cred_"));

    w.sh("section fs attach project A; section --as agent-b fs attach project B; echo hello > B/notes.txt");
    assert_eq!(w.listing("home/sources/project"), "");
    let commit = w.json("section commit apply B --message 'update file'")["commit"].take();
    assert_eq!(commit["authorized_by"]["role"], "writer");
    assert_eq!(w.read("home/sources/project/notes.txt"), "hello\n");

    let events = w.lines("section watch project --agentfs --once");
    let about_it: Vec<_> =
        events.iter().filter(|event| event["subject_id"] == commit["commit_id"]).map(|event| &event["kind"]).collect();
    assert_eq!(about_it, ["commit.accepted", "commit.materialized"]);
    assert!(events.iter().zip(1..).all(|(event, seq)| event["seq"] == seq));
    w.sh("section fs attach project A");
    assert_eq!(w.read("A/notes.txt"), "hello\n");
}

#[test]
fn status_has_one_shape_and_says_what_to_do_next() {
    let w = World::shared("echo 1 > f");
    let next = |dir: &str| w.json(&format!("section fs status {dir}"))["next_actions"].take();
    assert_eq!(next("B"), json!([]));
    w.sh("echo 2 > B/f; echo 3 > B/g");
    let status = w.json("section fs status B");
    assert_eq!(keys(&status), ["fs", "agent", "mount", "worktree", "events", "warnings", "next_actions"]);
    assert_eq!(keys(&status["fs"]), ["fs_id", "name", "head_commit_id", "materialization_state"]);
    assert_eq!(keys(&status["agent"]), ["agent_id", "role", "capabilities"]);
    assert_eq!(keys(&status["mount"]), ["attached", "mount_id", "local_root", "base_commit_id"]);
    assert_eq!(status["worktree"], json!({ "dirty": true, "dirty_count": 2, "stale": false }));
    assert_eq!(status["events"], json!({ "last_seq": w.kinds().len() }));
    assert_eq!(status["next_actions"], json!(["commit"]));

    w.sh("echo a > A/a; section commit apply A -m a");
    assert_eq!(next("B"), json!(["sync"]));
    w.sh("section fs sync B; section fs grant p bob --role reader");
    assert_eq!(next("B"), json!(["request_grant"]));
    w.sh("section fs detach B");
    let detached = w.json("section --as bob fs status p");
    assert_eq!((&detached["mount"]["attached"], &detached["worktree"]["dirty_count"]), (&json!(false), &json!(2)));
    assert_eq!(detached["next_actions"], json!(["attach"]));
    assert_eq!(
        w.error("section --as carol fs status p", 1, "grant_denied")["details"]["next_actions"],
        json!(["request_grant"])
    );
    assert_eq!(
        w.error("section --as nobody fs status p", 1, "unknown_agent")["details"]["next_actions"],
        json!(["login"])
    );
}

#[test]
fn records_lie_in_the_backing_source() {
    let w = World::shared("echo 1 > f");
    let commit = w.json("echo 2 > B/f; section commit apply B -m second")["commit"].take();
    let record = |key: &str| serde_json::from_str::<Value>(&w.read(&format!("{RECORDS}/{key}.json"))).unwrap();
    assert_eq!(record("heads/current")["commit_id"], commit["commit_id"]);
    assert_eq!(record("fs")["fs_id"], commit["fs_id"]);
    let stored = record(&format!("commits/{}", commit["commit_id"].as_str().unwrap()));
    let hash = |text| format!("sha256:{}", w.sh(&format!("echo {text} | sha256sum | cut -c-64")));
    let path = json!({ "path": "f", "kind": "file", "op": "update", "local_version": hash(2), "previous_version": hash(1), "mode": "100644" });
    assert_eq!((&stored["paths"], &stored["materialization_state"]), (&json!([path]), &json!("materialized")));
    for event in w.lines("section fs events p") {
        assert_eq!(record(&format!("events/{}", event["event_id"].as_str().unwrap()))["seq"], event["seq"]);
    }

    let grant = format!("grants/{}", stored["authorized_by"]["grant_id"].as_str().unwrap());
    assert_eq!((&record(&grant)["role"], &record(&grant)["revoked_at_ms"]), (&json!("writer"), &Value::Null));
    w.sh("section fs revoke p bob");
    assert_eq!(record(&grant)["revoked_by"], record("fs")["owner_agent_id"]);
    assert_eq!(w.sh(&format!("ls -A {RECORDS}/locks/head; find home/agentfs/staging -mindepth 2")), "");
}

#[test]
fn a_reader_or_a_manager_edits_locally_and_cannot_commit() {
    let w = World::shared("echo 1 > f");
    for role in ["reader", "manager"] {
        w.sh(&format!("section fs grant p bob --role {role}; echo {role} > B/f"));
        assert_eq!(w.error("section commit apply B -m no", 1, "grant_denied")["retryable"], false);
        assert_eq!((w.read("B/f"), w.read(&format!("{SOURCE}/f"))), (format!("{role}\n"), "1\n".to_owned()));
    }
    w.sh("section --as bob fs grant p carol --role writer; section --as bob fs share p carol");
    w.denied("section --as bob fs grant p carol --role owner", "owner-fixed");
    w.denied("section --as bob fs revoke p alice", "owner-fixed");
    w.denied("section --as bob fs grant p bob --role writer --name mine", "self-grant");
    w.denied("section --as carol fs grant p dave --role reader", "no-grant");
    w.denied("section --as alice commit apply B -m no", "other-agent");
}

#[test]
fn a_stale_commit_is_refused_and_keeps_its_work() {
    let w = World::shared("echo 1 > f");
    w.sh("echo a > A/a; echo b > B/b; section commit apply A -m a");
    assert_eq!(w.error("section commit apply B -m b", 1, "stale_base")["retryable"], true);
    assert_eq!(w.dirty("B"), ["create b"]);
    assert_eq!(w.listing(SOURCE), "a f");
}

#[test]
fn an_agent_without_read_learns_nothing() {
    let w = World::with_fs("echo 1 > f");
    assert_eq!(w.json("section --as bob fs list")["filesystems"], json!([]));
    for command in ["fs events p", "watch p --agentfs", "fs attach p B", "fs grants p", "log --fs p", "fs drift p"] {
        w.denied(&format!("section --as bob {command}"), "no-grant");
    }
    w.denied("section fs share p bob", "no-grant");
}

#[test]
fn a_revoked_agent_keeps_its_own_changes_and_gets_nothing_new() {
    let w = World::shared("echo seen > seen; echo unseen > unseen; mkdir d; echo x > d/x");
    w.sh("cat B/seen; echo mine > B/mine; section fs revoke p bob");
    assert_eq!((w.read("B/seen"), w.read("B/mine")), ("seen\n".to_owned(), "mine\n".to_owned()));
    assert!(w.fails("cat B/unseen").contains("Permission denied") && w.fails("ls B/d").contains("Permission denied"));
    w.denied("section commit apply B -m no", "revoked");

    w.kill_daemon("B");
    assert_eq!(w.dirty("B"), ["create mine"]);
    assert_eq!(w.sh("cat B/mine; ls B"), "mine\nmine");
    w.sh("section fs detach B");
    w.denied("section --as bob fs attach p B", "revoked");
    w.sh("section --as bob fs export saved");
    assert_eq!((w.listing("saved"), w.read("saved/mine")), ("mine".to_owned(), "mine\n".to_owned()));
}

#[test]
fn a_share_can_be_withdrawn_or_expire() {
    let w = World::shared(":");
    let share = |options: &str| w.json(&format!("section fs share p bob {options}"))["share"]["share_id"].take();
    let first = share("");
    w.error(&format!("section --as carol fs accept {first}"), 1, "unknown_share");
    w.sh("section fs unshare p bob");
    w.error(&format!("section --as bob fs accept {first}"), 1, "unknown_share");
    share("--expires 2s");
    eventually("the share to expire", || w.json("section --as bob fs available")["available"] == json!([]));
}

#[test]
fn identity_comes_from_the_flag_the_variable_the_working_copy_or_the_first_login() {
    let w = World::shared(":");
    let name = |prefix: &str| w.json(&format!("{prefix} agent identify"))["agent"]["name"].take();
    let names =
        ["section", "cd B; section", "cd B; SECTION_AGENT=carol section", "SECTION_AGENT=carol section --as DAVE"]
            .map(name);
    assert_eq!(names, ["alice", "bob", "carol", "dave"]);
    assert_eq!(w.json("section agent login bob"), w.json("section --as bob agent identify"));
    assert_eq!(w.sh("stat -c %a home home/installations/* | sort -u | xargs"), "600 700");
}

#[test]
fn two_homes_share_one_control_store_and_its_profiles() {
    let w = World::embedded();
    let profile = |name| {
        format!(
            "[control_service.source_profiles.{name}]\r\nprovider = 'fs'\r\ncreators = ['Alice']\r\noptions = {{ root = '{name}' }}\r\n"
        )
    };
    let config =
        format!("\u{feff}[control_service]\r\n  path   = 'control'\r\n\r\n{}{}", profile("one"), profile("two"));
    std::fs::write(w.path("team.toml"), config).unwrap();
    let (alice, bob) = ("section --config team.toml", "SECTION_HOME=other SECTION_CONFIG=team.toml section");
    w.sh(&format!("{alice} agent login alice; {bob} agent login bob; {alice} fs create p --source-profile one"));
    w.denied(&format!("{bob} fs create q --source-profile one"), "not-a-creator");
    w.sh(&format!("{alice} fs grant p bob --role writer; {bob} fs attach p B; echo b > B/b; cd B; SECTION_HOME=../other section commit apply -m b"));
    assert_eq!(w.read("one/p/b"), "b\n");

    w.sh(&format!("{alice} fs create p --source-profile two"));
    w.error(&format!("{alice} fs status p"), 1, "ambiguous_fs_ref");
    assert_eq!(w.json(&format!("{alice} fs status two:p"))["fs"]["head_commit_id"], Value::Null);
    assert_eq!(w.json(&format!("{bob} fs status p"))["agent"]["role"], "writer");
}

#[test]
fn many_processes_start_on_an_empty_home_at_once() {
    let w = World::new();
    w.sh("for i in $(seq 8); do (login a$i && section --as a$i fs create f$i) & pids+=($!); done; for p in ${pids[@]}; do wait $p; done");
    w.sh("for i in $(seq 2 8); do section --as a1 fs grant f1 a$i --role reader & pids+=($!); done; for p in ${pids[@]}; do wait $p; done");
    assert_eq!(w.json("section --as a1 fs grants f1")["grants"].as_array().unwrap().len(), 8);
}
