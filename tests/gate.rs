//! `section gate run`: checks on what merging would give.

use serde_json::{Value, json};

use crate::support::*;

const GATE: &str = "section --as dave gate run p --check tests";

fn check(w: &World, options: &str, script: &str) -> Value {
    w.json(&format!("{GATE} {options} --json -- sh -c '{script}' #"))["checks"].take()
}

#[track_caller]
fn assert_nothing_left(w: &World) {
    assert_eq!(w.sh("ls home/runs; ls home/agentfs/copies | wc -l"), "2");
}

#[test]
fn a_check_sees_the_merge_and_must_see_it_again_when_the_head_moves() {
    let w = World::reviewed("seq 9 > a; touch old");
    let id = w.propose("B", "sed -i s/1/one/ a; rm old; mkdir d; echo new > d/new");
    let merge = format!("section proposal merge p {id}");
    let need = || w.error(&merge, 1, "review_required")["details"]["waiting_for"][0]["need"].take();
    w.sh("section rules set p --approvals 0 --require-check tests; cd A; sed -i s/9/nine/ a; section commit apply -m nine");
    assert_eq!(need(), "check_missing");
    w.denied("section --as carol gate run p --check tests --once --json -- true #", "no-grant");

    let failed = check(&w, "--once", "echo $(cat a d/new; ls) >&2; touch litter; exit 3");
    assert_eq!(failed[0]["output"], "one 2 3 4 5 6 7 8 nine new a d\n[exit status 3]\n");
    assert_eq!((need(), check(&w, "--once", "true")), (json!("check_failed"), json!([])));
    assert!(w.sh(&format!("section proposal show p {id}")).contains("[exit status 3]"));
    assert_eq!(check(&w, "--once --retry-failed", "true")[0]["passed"], true);

    w.sh("touch A/more; section commit apply A -m more");
    assert_eq!(need(), "check_stale");
    assert_eq!(check(&w, "--once", "test -e more")[0]["passed"], true);
    w.sh("touch A/last; section commit apply A -m last; section rules set p --approvals 0 --require-check tests --allow-stale-checks");
    assert_eq!(w.json(&merge)["commit"]["review"]["checks"], json!(["tests"]));
    assert_eq!(w.listing(SOURCE), "a d d/new last more");
    assert_nothing_left(&w);
}

#[test]
fn proposed_code_gets_no_key_no_login_and_no_more_than_its_time() {
    let w = World::reviewed("echo 1 > f");
    let id = w.propose("B", "echo 2 > f");
    w.sh("printf '[run]\\nenv = [\"API_KEY=hidden\"]\\n' >> home/config.toml");
    let (again, home) = (format!("--proposal {id}"), w.path("home").display().to_string());
    let pry = format!(
        "cat {home}/installations/* /proc/*/environ; find /run/section -type s; section commit propose -m inside"
    );
    let output = check(&w, &again, &pry)[0]["output"].as_str().unwrap().to_owned();
    assert!(
        output.contains("PATH=") && !["\"key\"", "hidden", "socket", "Proposed"].iter().any(|it| output.contains(it)),
        "{output}"
    );

    let late = check(&w, &format!("{again} --timeout 2s"), "seq 100000; setsid sleep 600 & trap \"\" TERM; sleep 600");
    let output = late[0]["output"].as_str().unwrap();
    assert!(
        late[0]["passed"] == false && output.ends_with("\n100000\n[timed out after 2s]\n") && output.len() == 16 << 10
    );
    assert!(w.sh(&format!("{GATE} {again} -- ./absent")).contains("tests failed\n    [`./absent` cannot be run"));
    w.sh("echo 3 > A/f; section commit apply A -m clash");
    assert!(check(&w, "--once", "true")[0]["output"].as_str().unwrap().contains("conflict"));
    assert_nothing_left(&w);
}

#[test]
fn a_worker_takes_proposals_as_they_come_but_not_its_own_and_cleans_up_when_stopped() {
    let w = World::reviewed(":");
    w.sh(&format!(
        "section fs grant p dave --capabilities read,gate,write; section --as dave fs attach p D; touch D/own; section commit propose D -m own
         section fs detach D; {GATE} -- sh -c 'test ! -e slow || sleep 600' > log & worker=$!
         touch B/quick; section commit propose B -m quick; until grep -q passed log; do sleep 0.05; done
         touch B/slow; section commit propose B -m slow; until test -n \"$(ls home/runs)\"; do sleep 0.05; done
         kill $worker; wait $worker || test $? = 143"
    ));
    assert_eq!(w.sh("section fs events p | grep -c proposal.checked; ls home/runs"), "1");
}

#[test]
fn a_proposal_that_blocks_what_is_let_in_fails_its_check() {
    let w = World::embedded();
    w.sh("mkdir -p app/web/modules; echo modules/ > app/.gitignore; touch app/web/a app/web/modules/m; section --as alice init app
          login bob; section fs grant app bob --role contributor; section --as bob fs attach app B");
    w.propose("B", "rm -r web; touch web");
    let checked = w.json("cd app; section gate run app --check tests --expose web/modules --once --json -- true #");
    assert!(checked["checks"][0]["output"].as_str().unwrap().contains("nothing can be let in"), "{checked}");
}
