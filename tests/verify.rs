//! `section fs verify`: it passes what happened, and finds each way of changing the story.

use serde_json::Value;

use crate::support::*;

/// A history with a scoped team, a revocation, a rebase, a run, a merge and a large file.
fn eventful() -> World {
    let w = World::reviewed("mkdir docs; seq 9 > docs/a; seq 900000 > big; ln -s docs link; mkdir empty");
    w.sh("section team create p t; section fs grant p @t --role writer --scope docs/; login erin; section team add p t erin --role writer
          section --as erin fs attach p E; echo same | tee A/docs/same E/docs/same > E/docs/own; section commit apply A -m alice
          section commit apply E -m erin --sync; section fs revoke p erin; section run p --commit -- touch ran
          section rules set p --protect docs/ --require-check tests");
    let id = w.propose("B", "sed -i s/1/one/ docs/a");
    w.sh("section --as dave gate run p --check tests --once -- true");
    w.approve_and_merge(&id);
    w
}

#[track_caller]
fn problems(w: &World, what: &str) -> Vec<String> {
    let report = w.error(&format!("section fs verify {what}"), 1, "verification_failed")["details"]["report"].take();
    report["problems"].as_array().map_or_else(Vec::new, |_| field(&report["problems"], "kind"))
}

#[test]
fn an_auditor_verifies_a_read_only_copy_and_pins_the_owners_key() {
    let w = eventful();
    let fingerprint = |agent| {
        w.json(&format!("section --as {agent} agent identify"))["agent"]["fingerprint"].as_str().unwrap().to_owned()
    };
    let (owner, other, online) = (fingerprint("alice"), fingerprint("bob"), w.json("section fs verify p"));
    w.sh(&format!("cp -a {SOURCE} copy; mount --bind -o ro copy copy"));
    let audit = "SECTION_HOME=auditor section fs verify --source copy";
    assert_eq!(w.json(&format!("{audit} --owner {owner}")), online);
    assert_eq!(
        (&online["report"]["commits"], &online["report"]["owner_fingerprint"]),
        (&Value::from(5), &Value::from(owner))
    );
    w.error(&format!("{audit} --owner {other}"), 1, "verification_failed");
    w.error(&format!("{audit} --owner nonsense"), 2, "invalid_arguments");
    w.denied("section fs grant p dave --role reader --scope docs/ >&2; section --as dave fs verify p", "outside-scope");
}

#[test]
fn any_edited_removed_or_swapped_record_or_object_is_found() {
    let w = eventful();
    let listed = w
        .sh(&format!("cp -a {SOURCE} copy; find copy/.section -type f ! -path '*/locks/*' ! -path '*/index/*' | sort"));
    let (files, mut rng) = (listed.lines().map(|file| w.path(file)).collect::<Vec<_>>(), fastrand::Rng::with_seed(1));
    let is_sound = || section::verify::verify_directory(&w.path("copy")).is_ok_and(|report| report.problem_count == 0);
    assert!(is_sound() && files.len() > 50);
    for (file, next) in files.iter().zip(files.iter().cycle().skip(1)) {
        let (bytes, others) = (std::fs::read(file).unwrap(), std::fs::read(next).unwrap());
        let mut edited = bytes.clone();
        edited[rng.usize(..bytes.len())] ^= 1 << rng.u8(..8);
        let damages: [(&str, &dyn Fn()); 3] = [
            ("edited", &|| std::fs::write(file, &edited).unwrap()),
            ("removed", &|| std::fs::remove_file(file).unwrap()),
            ("swapped", &|| {
                [(file, &others), (next, &bytes)].iter().for_each(|(to, bytes)| std::fs::write(to, bytes).unwrap())
            }),
        ];
        for (how, damage) in &damages {
            damage();
            assert!(!is_sound(), "{} was {how}", file.display());
            [(file, &bytes), (next, &others)].iter().for_each(|(to, bytes)| std::fs::write(to, bytes).unwrap());
        }
    }
}

#[test]
fn plain_files_are_hashed_and_records_are_repaired() {
    let w = eventful();
    let id = w.json("section log")["commits"][2]["commit_id"].take();
    w.sh(&format!(
        "cd {RECORDS}; sed -i s/erin/eric/ commits/{}.json; rm policy/2.json charter.json $(ls events/* | tail -1)",
        id.as_str().unwrap()
    ));
    problems(&w, "p");
    w.sh("section commit repair p; section fs verify p; section fs drift p");
    for damage in [
        "cp -p docs/a ../../../was; sed s/2/3/ ../../../was > docs/a; touch -r ../../../was docs/a",
        "rm link",
        "touch extra",
        "chmod +x big",
        "rmdir empty",
    ] {
        w.sh(&format!("cd {SOURCE}; {damage}"));
        assert_eq!([problems(&w, "p"), problems(&w, &format!("--source {SOURCE}"))], [["file"], ["file"]], "{damage}");
        w.sh("section fs drift p --discard");
    }
    assert!(w.fails(&format!("touch {SOURCE}/extra; section fs verify p")).contains("Problem  extra is in no commit"));
}

#[test]
fn strays_and_a_removed_revocation_are_found() {
    let w = World::shared("echo 1 > f");
    w.sh("section fs revoke p bob");
    let last_event = "$(grep -l grant.revoked events/*)";
    let damages = [
        ("mkdir .git; touch .git/config $'a\\377'; mkfifo pipe".to_owned(), vec!["file"; 3]),
        (format!("cd .section/agentfs; rm {last_event} policy/3.json"), vec!["record"]),
        ("echo 2 > f; mkdir .section/agentfs/commits/x".to_owned(), vec!["record", "file"]),
    ];
    for (damage, found) in damages {
        w.sh(&format!("rm -rf copy; cp -a {SOURCE} copy; cd copy; {damage}"));
        assert_eq!(problems(&w, "--source copy"), found, "{damage}");
    }
    problems(&w, "--source seed");
}

#[test]
fn only_the_authority_can_tell_that_a_whole_source_was_rolled_back() {
    let w = World::shared("echo 1 > f");
    w.sh(&format!("cp -a {SOURCE} earlier; section fs revoke p bob; rm -r {SOURCE}; cp -a earlier {SOURCE}; section fs verify --source {SOURCE}"));
    assert_eq!(problems(&w, "p"), ["record"]);
}

/// Whoever edits the control store can have a commit accepted. The signed records still say that it was not allowed.
#[test]
fn a_commit_that_its_grant_or_the_rules_did_not_allow_is_found() {
    let tricks = [
        (
            "fs revoke p bob",
            "DELETE FROM policy_records WHERE ends IS NOT NULL; UPDATE policy_records SET ended_by = NULL; UPDATE filesystems SET generation = 2",
        ),
        ("rules set p --protect f", "UPDATE filesystems SET rules_generation = 0"),
    ];
    for (restriction, trick) in tricks {
        let w = World::shared("echo 1 > f");
        w.sh(&format!("echo 2 > B/f; section {restriction}"));
        w.sql(&format!("{trick}; UPDATE filesystems SET policy_version = 99"));
        w.sh("section commit apply B -m sneaked");
        assert_eq!(problems(&w, &format!("--source {SOURCE}")), ["rights"]);
    }
}

#[test]
fn a_governed_project_verifies_with_its_ignored_files() {
    let w = World::embedded();
    w.sh("git init -q app; cd app; echo '*.o' > .gitignore; touch a.c a.o; section init; section fs verify | grep Ignored.*a.o; echo edit > a.c");
    assert_eq!(problems(&w, "./app"), ["file"]);
}

#[test]
fn a_closed_pipe_hides_no_failure() {
    let w = World::with_fs("touch f");
    let unread = "mkfifo pipe; exec 3<> pipe 4> pipe 3<&-; rm pipe; exec >&4; section";
    w.sh(&format!("rm {SOURCE}/f; {unread} watch p"));
    for options in ["", "--json"] {
        assert_eq!(w.run(&format!("{unread} fs verify p {options}")).status.code(), Some(1));
    }
}
