//! Events: replay, resume, and being woken.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::Value;

use crate::support::*;

#[test]
fn a_watcher_sleeps_until_something_happens() {
    let w = World::shared(":");
    let after = w.kinds().len();
    let script = format!("echo $$; exec section --as bob watch p --agentfs --after {after} --json");
    let mut watcher = w.command(&script).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watcher.stdout.take().unwrap()).lines().map(Result::unwrap);
    let pid = lines.next().unwrap();
    let mut next = || serde_json::from_str::<Value>(&lines.next().unwrap()).unwrap();

    w.sh("echo a > A/a; section commit apply A -m 'first one'");
    let event = next();
    assert_eq!(
        [&event["stream"], &event["kind"], &event["data"]["summary"]],
        ["agentfs", "commit.accepted", "first one"]
    );
    assert_eq!(next()["kind"], "commit.materialized");
    let wakings = format!("cat /proc/{pid}/task/*/status | grep ^voluntary");
    // A service sends a sign of life now and then, so not every second is a quiet one.
    eventually("a second with no waking", || w.sh(&wakings) == w.sh(&format!("sleep 1; {wakings}")));

    w.sh("section fs revoke p bob");
    assert_eq!(next()["error"]["code"], "grant_denied");
    assert_eq!(watcher.wait().unwrap().code(), Some(1));
}

#[test]
fn events_resume_from_a_number_or_an_id() {
    let w = World::shared("echo 1 > f");
    let all = w.lines("section fs events p");
    assert_eq!(w.lines("section fs events p --after 2"), all[2..]);
    assert_eq!(w.lines(&format!("section fs events p --after {} --limit 2", all[0]["event_id"])), all[1..3]);
    assert_eq!(w.lines("cd B; section watch --agentfs --once --after 3"), all[3..]);
    w.error("section fs events p --after evt_1780000000000_0123456789abcdef", 2, "invalid_arguments");
}

#[test]
fn a_command_gets_each_event_once_and_resumes_where_it_stopped() {
    let w = World::shared(":");
    let watch = "section watch p --agentfs --once --exec 'test $SECTION_EVENT_SEQ != $(cat bad) && cat >> seen'";
    w.sh("echo 3 > bad; touch A/f; section commit apply A -m '$(touch pwned)'");
    assert!(w.fails(watch).contains("error[command_failed]"));
    assert_eq!(w.read("seen").lines().count(), 2);
    w.sh(&format!(
        "echo 0 > bad; {watch}; touch A/g; section commit apply A -m more; {watch}; {watch}; test ! -e pwned"
    ));
    assert_eq!(w.read("seen").trim_end(), w.sh("section fs events p --json"));
}
