//! Teams, their envelopes, delegation and `act-as`.

use serde_json::{Value, json};

use crate::support::*;

fn with_teams() -> World {
    let w = World::with_fs("mkdir web ops; echo 1 > web/a; echo 1 > web/b; echo 1 > ops/a");
    w.sh("for team in web ops; do section team create p $team; section fs grant p @$team --capabilities read,commit,act-as --scope $team/; done");
    w
}

#[test]
fn a_seat_has_its_own_rights_cut_down_by_the_envelope() {
    let w = with_teams();
    w.sh("section team add p web bob --capabilities read,commit,deploy,manage; section team add p web carol --role reader; section --as bob fs attach p B");
    assert_eq!(w.listing("B"), "web web/a web/b");
    w.denied("section --as bob tag p v1", "outside-envelope");
    w.denied("section --as bob fs grant p dave --role reader", "outside-envelope");
    w.denied("touch B/top; section commit apply B -m no", "outside-scope");
    assert_eq!(w.json("section fs explain p carol commit web/a")["rule"], "no-grant");
    w.sh("rm B/top; echo 2 > B/web/a; section commit apply B -m yes; section fs grant p @web --role reader");
    w.denied("echo 3 > B/web/a; section commit apply B -m no", "outside-envelope");
    assert_eq!(w.json("section team list p")["teams"][1]["seats"][0]["capabilities"], json!(["read"]));
}

#[test]
fn joining_or_leaving_a_team_ends_earlier_grants() {
    let w = with_teams();
    let may = |question: &str| w.json(&format!("section fs explain p bob {question}"))["allowed"] == true;
    w.sh("section fs grant p bob --role writer --name wide; section team add p web bob --role reader");
    assert!(may("read web/a") && !may("commit web/a") && !may("read ops/a"));
    w.denied("section team remove p ops bob", "other-team");
    w.sh("section team remove p web bob");
    assert!(!may("read"));
    w.sh("section fs grant p bob --role reader");
    assert!(may("read ops/a"));
}

#[test]
fn an_orchestrator_manages_the_seats_of_its_teams_and_no_more() {
    let w = with_teams();
    w.sh("for name in boss solo; do login $name; done; section fs grant p solo --role manager");
    w.sh("section team add p web boss --role manager; section team add p ops dave --role reader; section delegate p bob --teams web --operations add,remove,stop");
    let grant = w.json("section --as bob team add p web carol --role writer")["grant"].take();
    let id = |name: &str| w.json(&format!("section --as {name} agent identify"))["agent"]["agent_id"].take();
    assert_eq!([&grant["granted_by"], &grant["actor_agent_id"]], [&id("alice"), &id("bob")]);
    let refusals = [
        ("team add p ops carol --role reader", "other-team"),
        ("team add p web dave --role reader", "other-team"),
        ("team add p web bob --role writer", "self-grant"),
        ("team add p web carol --role manager", "outside-delegation"),
        ("team add p web solo --role reader", "outside-delegation"),
        ("team remove p web boss", "outside-delegation"),
        ("delegate p carol --teams web --operations add", "no-grant"),
        ("fs grant p @web --role writer", "no-grant"),
        ("commit repair p", "no-grant"),
    ];
    refusals.iter().for_each(|(command, rule)| w.denied(&format!("section --as bob {command}"), rule));

    w.sh("section --as carol fs attach p C; echo 2 > C/web/a; section --as bob team stop p web carol");
    w.denied("section commit apply C -m no", "stopped");
    assert!(w.fails("cat C/web/b").contains("Permission denied"));
    w.sh("section --as bob team resume p web carol; section delegate p bob --teams web --operations repair; section --as bob commit repair p");
    w.denied("section --as bob team remove p web carol", "outside-delegation");
    w.sh("section fs revoke p bob; section commit apply C -m 'the seat rests on the signer'");
}

#[test]
fn a_delegate_cannot_exceed_or_outlive_its_signer() {
    let w = with_teams();
    w.sh("section fs grant p dave --role manager --scope web/a; section --as dave delegate p bob --teams web --operations add,remove");
    w.denied("section --as bob team add p web carol --role writer", "outside-scope");
    w.sh("section --as bob team add p web carol --role writer --scope web/a; section --as bob team remove p web carol");
    w.sh("section --as bob team add p web carol --role writer --scope web/a; section --as carol fs status p; section fs revoke p dave");
    w.denied("section --as carol fs status p", "revoked");
    w.denied("section --as bob team add p web carol --role writer --scope web/a", "revoked");
}

#[test]
fn acting_as_a_seat_gives_no_more_than_both_hold() {
    let w = with_teams();
    w.sh("section team add p web bob --capabilities read,commit,act-as; section team add p web carol --role writer --scope web/a; section team add p ops dave --role writer");
    w.denied("section --as carol --act-as bob fs status p", "no-grant");
    for seat in ["dave", "alice"] {
        w.denied(&format!("section --as bob --act-as {seat} fs status p"), "other-team");
    }
    w.sh("section --as bob --act-as carol fs attach p C; echo 2 > C/web/a");
    assert_eq!(w.listing("C"), "web web/a");
    let commit: Value = w.json("section commit apply C -m for")["commit"].take();
    assert_eq!([&commit["agent_name"], &commit["actor_name"]], ["carol", "bob"]);
    w.sh("section fs grant p bob --capabilities read,act-as");
    w.denied("echo 3 > C/web/a; section commit apply C -m no", "no-grant");
}

#[test]
fn an_authority_that_cannot_be_read_admits_no_one() {
    // Too large to have been fetched along with its neighbour.
    let w = World::shared("echo 1 > f; head -c 20M /dev/zero > g");
    w.sh("ls B; cat B/f; echo 2 > B/new");
    w.sql("ALTER TABLE filesystems RENAME TO away");
    w.error("section commit apply B -m no", 1, "service_unavailable");
    w.fails("cat B/g");
    w.sql("ALTER TABLE away RENAME TO filesystems");
    assert_eq!(
        w.json("cat B/g > /dev/null; section commit apply B -m yes")["commit"]["paths"][0]["op"],
        json!("create")
    );
}

#[test]
fn a_stop_outlasts_the_seat_and_a_manager_of_the_envelope_manages_its_seats() {
    let w = with_teams();
    w.sh("section team add p web carol --role writer; section fs grant p dave --capabilities manage --scope web/");
    assert_eq!(w.json("section fs explain p carol commit web/a")["scope"], "web/**");
    w.sh("section --as dave team stop p web carol; section --as dave team remove p web carol; section --as dave team list p; section fs grant p carol --role reader");
    w.denied("section --as carol fs status p", "stopped");
    w.sh("section team resume p web carol; section --as carol fs status p");
}
