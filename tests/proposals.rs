//! A proposal's life: proposing, trying, approving, merging and closing.

use serde_json::json;

use crate::support::*;

#[test]
fn a_proposal_moves_nothing_until_it_is_approved_and_merged() {
    let w = World::reviewed("seq 9 > a; mkdir d; echo x > d/x; echo m > m");
    let (head, seen) = (w.sh("section log"), w.kinds().len());
    let refusal = w.error("echo new > B/n; section commit apply B -m direct", 1, "grant_denied");
    assert!(refusal["details"]["next_step"].as_str().unwrap().contains("commit propose"));
    assert_eq!(w.json("section fs status B")["next_actions"], json!(["propose"]));
    let id = w.propose(
        "B",
        "sed -i s/1/one/ a; rm -r d; mv m moved; chmod +x moved; mkdir empty; ln -s a link; seq 900000 > big",
    );
    assert_eq!((w.sh("section log"), w.listing(SOURCE)), (head, "a d d/x m".to_owned()));
    w.sh("cp -a B expected; echo later > B/later");

    assert_eq!(field(&w.json("section --as carol proposal list p")["proposals"], "proposal_id"), [id.as_str()]);
    assert!(w.sh(&format!("section --as carol proposal show p {}", &id[..10])).contains("-1\n+one"));
    w.sh(&format!("section --as carol fs attach p T --at {id}; (cd T; section log)"));
    w.assert_same("T", "expected");
    assert!(w.fails("touch T/x").contains("Read-only"));

    w.error(&format!("section --as carol proposal merge p {id}"), 1, "review_required");
    w.denied(&format!("section --as dave proposal approve p {id}"), "no-grant");
    w.sh(&format!("section --as carol proposal approve p {id} -m 'Reads well'"));
    w.denied(&format!("section --as bob proposal merge p {id}"), "no-grant");
    let commit = w.json(&format!("section --as carol proposal merge p {id}"))["commit"].take();
    assert_eq!([&commit["agent_name"], &commit["actor_name"]], ["bob", "carol"]);
    assert_eq!(
        commit["review"],
        json!({ "proposal_id": id, "proposed_by": "bob", "approvers": ["carol"], "checks": [] })
    );
    w.assert_same(SOURCE, "expected");
    assert!(w.sh(&format!("section proposal show p {id} --stat")).contains("Approved by carol\n    Reads well"));
    let steps = "proposal.created fs.attached proposal.approved commit.accepted proposal.merged commit.materialized";
    assert_eq!(w.kinds()[seen..].join(" "), steps);

    w.sh("section fs sync B");
    assert_eq!(w.dirty("B"), ["create later"]);
}

#[test]
fn a_merge_lands_on_a_moved_head_or_reports_the_conflict() {
    let w = World::reviewed("seq 9 > a; mkdir d; echo x > d/x; echo g > gone");
    let id = w.propose("B", "sed -i s/1/one/ a; echo y > d/y; rm gone");
    w.sh("cd A; sed -i s/9/nine/ a; rm -r d; section commit apply -m moved");
    w.approve_and_merge(&id);
    assert_eq!(
        (w.sh(&format!("sed -n '1p;$p' {SOURCE}/a")), w.listing(SOURCE)),
        ("one\nnine".to_owned(), "a d d/y".to_owned())
    );

    // What others did to the merged lines since is no conflict with the author's copy of them.
    w.sh("cd A; section fs sync; sed -i s/one/uno/ a; echo again > gone; section commit apply -m again; section fs sync ../B");
    w.assert_clean("B");
    w.assert_same("B", SOURCE);

    let id = w.propose("B", "sed -i s/5/ours/ a; touch also");
    w.sh(&format!("cd A; sed -i s/5/theirs/ a; section commit apply -m clash; section proposal approve p {id}"));
    assert_eq!(
        w.error(&format!("section proposal merge p {id}"), 1, "merge_conflict")["details"]["paths"],
        json!(["a"])
    );
    assert!(w.sh(&format!("section proposal show p {id}")).contains("State: it conflicts with later commits, at `a`"));
    assert_eq!(w.listing(SOURCE), "a d d/y gone");
}

#[test]
fn work_done_after_proposing_is_kept_and_never_undoes_the_merge() {
    let w = World::reviewed("seq 9 > a; seq 9 > b");
    let id = w.propose("B", "sed -i s/1/one/ a b");
    w.sh("cd B; section restore a b; sed -i s/9/nine/ b");
    w.approve_and_merge(&id);
    assert_eq!(w.sh("section fs sync B > /dev/null; head -1 B/a; sed -n '1p;$p' B/b"), "one\none\nnine");
    assert_eq!(w.dirty("B"), ["update b"]);
}

#[test]
fn a_revision_is_another_proposal_and_needs_its_own_approvals() {
    let w = World::reviewed("echo 1 > f");
    let first = w.propose("B", "echo 2 > f");
    w.sh(&format!("section --as carol proposal approve p {first}; echo 3 > B/f"));
    w.denied(&format!("echo a > A/a; section commit propose A -m theirs --replaces {first}"), "other-author");
    let second = w.json(&format!("section commit propose B -m again --replaces {first}"))["proposal"].take();
    let second = second["proposal_id"].as_str().unwrap();
    w.error(&format!("section proposal merge p {second}"), 1, "review_required");
    assert_eq!(
        w.error(&format!("section proposal merge p {first}"), 1, "proposal_closed")["details"]["state"],
        "replaced"
    );

    // An approval that is filed under another proposal is not one.
    w.sql(&format!("UPDATE verdicts SET proposal_id = '{second}', body = replace(body, '{first}', '{second}')"));
    w.error(&format!("section proposal merge p {second}"), 1, "review_required");
    w.approve_and_merge(second);
    assert_eq!(w.read(&format!("{SOURCE}/f")), "3\n");
}

#[test]
fn a_closed_or_unknown_proposal_is_refused_and_two_merges_make_one_commit() {
    let w = World::reviewed("echo 1 > f");
    let [merged, rejected, withdrawn] = ["a", "b", "c"].map(|name| w.propose("B", &format!("rm -f a b; touch {name}")));
    w.sh(&format!(
        "section --as carol proposal approve p {merged}; section --as carol proposal reject p {rejected} -m no"
    ));
    w.denied(&format!("section proposal withdraw p {withdrawn}"), "other-author");
    w.sh(&format!("section --as bob proposal withdraw p {withdrawn}"));
    let codes = w.sh(&format!(
        "for i in 1 2 3 4 5 6; do section proposal merge p {merged} --json >> race & done; wait; cat race"
    ));
    assert_eq!((codes.matches(r#"{"commit":"#).count(), codes.matches("proposal_closed").count()), (1, 5), "{codes}");
    assert_eq!(w.sh("section log | wc -l"), "2");

    for step in ["approve", "reject", "merge", "withdraw"] {
        for id in [&merged, &rejected, &withdrawn] {
            w.error(&format!("section proposal {step} p {id}"), 1, "proposal_closed");
        }
        for id in ["prp_00000000000000000000000000000000", "nonsense"] {
            w.error(&format!("section proposal {step} p {id}"), 1, "unknown_proposal");
        }
    }
    assert_eq!(
        field(&w.json("section proposal list p --all")["proposals"], "state"),
        ["withdrawn", "rejected", "merged"]
    );
    assert_eq!(w.sh("section proposal list p"), "No proposal is open.");
    w.error("section commit propose A -m nothing", 1, "empty_commit");
    w.denied("section --as carol fs attach p C >&2; touch C/x; section commit propose C -m x", "no-grant");
}

#[test]
fn a_scoped_reader_learns_nothing_of_a_proposal_outside_its_scope() {
    let w = World::reviewed("mkdir docs src; touch docs/d src/s");
    w.sh("section fs grant p carol --role reviewer --scope 'docs/**'; section rules set p --protect 'src/SECRET*'");
    w.sh("cd B; echo open > docs/d; echo SECRET > src/SECRET; section commit propose -m SECRET");
    let id = w.sh("section proposal list p | awk 'NR == 2 { print $1 }'");
    w.sh(&format!(
        "section proposal approve p {id} -m SECRET; section --as dave gate run p --check c --once -- cat src/SECRET"
    ));
    let look = format!(
        "export SECTION_AGENT=carol; for command in 'proposal list p --all' 'proposal show p {id}' 'proposal approve p {id}' \
         'proposal reject p {id}' 'proposal merge p {id}' 'fs events p' 'rules show p' log; do section $command --json || :; done"
    );
    let before = w.sh(&format!("{look}; section fs attach p T --at {id}; grep -r . T; find T"));
    assert_eq!(before.matches("outside-scope").count(), 3, "{before}");
    let said = before + &w.sh(&format!("section proposal merge p {id} > /dev/null; {look}"));
    assert!(said.contains("+open") && !said.contains("SECRET") && !said.contains("src"), "{said}");
}

#[test]
fn a_run_proposes_for_its_starter_and_only_the_owner_may_approve_its_own_runs() {
    let w = World::reviewed("echo 1 > f");
    w.sh("section fs grant p carol --capabilities read,write,review,merge; section rules set p --protect f");
    let run = |who| w.json(&format!("section --as {who} run p --propose -m {who} --json -- touch {who} #"));
    let [carols, alices] =
        ["carol", "alice"].map(|who| run(who)["proposal"]["proposal_id"].as_str().unwrap().to_owned());
    assert_eq!(field(&w.json("section runs list")["runs"], "state"), ["proposed"; 2]);
    w.denied(&format!("section --as carol proposal approve p {carols}"), "own-proposal");
    w.sh(&format!(
        "for id in {carols} {alices}; do section proposal approve p $id; section proposal merge p $id; done"
    ));
    assert_eq!((w.listing(SOURCE), w.sh("ls home/runs")), ("alice carol f".to_owned(), String::new()));
    assert!(w.sh("section log -n 1").contains("alice (by run:"));

    // The owner passes a protected path, and its run does not.
    let refusal = w.error("section run p --name r --commit --json -- sh -c 'echo 2 > f' #", 1, "review_required");
    assert_eq!(refusal["details"]["next_step"], "section runs propose r -m TEXT");
    w.error("section runs commit r -m direct", 1, "review_required");
    let id = w.json("section runs propose r -m two")["proposal"]["proposal_id"].take();
    let inside = format!("section run p -- section proposal approve p {} 2>&1", id.as_str().unwrap());
    assert!(w.fails(&inside).contains("outside-run"));
}

#[test]
fn what_later_commits_did_to_a_merged_proposal_is_not_undone_by_its_author() {
    let w = World::reviewed("echo 1 > f; mkdir d; touch d/a d/b");
    w.sh("section fs grant p bob --role writer");
    w.approve_and_merge(&w.propose("B", "echo bad > f; rm -r d; touch new"));
    w.sh("section revert HEAD; touch B/other");
    w.error("section commit apply B -m other", 1, "stale_base");
    assert_eq!(op_paths(&w.json("section commit apply B -m other --sync")["commit"]["paths"]), ["create other"]);
    assert_eq!((w.listing("B"), w.read("B/f")), ("d d/a d/b f other".to_owned(), "1\n".to_owned()));
}

#[test]
fn a_run_whose_proposal_conflicts_revises_it() {
    let w = World::reviewed("echo 1 > f");
    w.sh("section run p --name r --propose -- sh -c 'echo 2 > f'; echo 3 > A/f; section commit apply A -m three
          section run p --name r --propose -- sh -c 'echo 5 > f; section fs resolve f --take edited'");
    let all = w.json("section proposal list p --all")["proposals"].take();
    assert_eq!(field(&all, "state"), ["open", "replaced"]);
    w.approve_and_merge(&field(&all, "proposal_id")[0]);
    assert_eq!(w.sh(&format!("cat {SOURCE}/f; section runs list")), "5\nNo run is going or kept.");
}
