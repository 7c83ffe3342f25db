//! Input past a limit is refused quickly, under a cap on memory and time.

use std::io::Write;

use serde_json::json;

use crate::support::*;

const CAPPED: &str = "ulimit -d 1000000; timeout 60";

#[track_caller]
fn refused(w: &World, command: &str, what: &str) {
    let message = w.error(&format!("{CAPPED} section {command}"), 1, "limit_exceeded")["message"].to_string();
    assert!(message.contains(what), "{message}");
}

#[test]
fn long_words_files_and_records_are_refused() {
    let w = World::shared("echo 1 > f");
    w.sh("echo 2 > A/f; head -c 70000 /dev/zero | tr '\\0' x > long");
    refused(&w, "commit apply A -m $(cat long)", "message");
    refused(&w, "fs grant p bob --role reader --scope $(cat long)", "scope");
    refused(&w, "rules set p $(seq -f '--protect %g' 300)", "globs");
    refused(&w, "--config /dev/zero fs list", "configuration");
    let id = w.propose("B", "touch new");
    refused(&w, &format!("proposal approve p {id} -m $(cat long)"), "comment");
    w.sh("mkdir -p A/$(yes d | head -260 | tr '\\n' /)");
    refused(&w, "commit apply A -m deep", "directories");
    w.sh(&format!("rm -r A/d; truncate -s 50G {RECORDS}/fs.json"));
    refused(&w, "commit apply A -m record", "fs.json");
    w.sh("section commit repair p; section commit apply A -m fine");
}

#[test]
fn a_directory_with_too_many_entries_is_refused_before_it_is_copied() {
    let w = World::new();
    w.sh("login alice; mkdir wide; mount -t tmpfs -o nr_inodes=0 none wide");
    for n in 0..=section::base::limits::DIRECTORY_ENTRIES {
        std::fs::File::create(w.path(&format!("wide/{n}"))).unwrap();
    }
    refused(&w, "fs create p --from wide", "entries in one directory");
    assert_eq!(w.json("section fs list")["filesystems"], json!([]));
}

#[test]
fn too_many_paths_are_refused_by_their_count_alone() {
    let paths = std::iter::repeat_n((&b"f"[..], false), section::base::limits::COMMIT_PATHS + 1);
    assert_eq!(section::base::limits::check_changes(paths).unwrap_err().code(), section::Code::LimitExceeded);
}

#[test]
fn a_service_refuses_too_many_requests_and_a_mount_slows_down_for_it() {
    let w = World::served("requests_per_second = 5", |_| service::DIRECTORY_PROFILE.to_owned())
        .seeded("seq 9 | split -l 1");
    let url = format!("http://{}/v1/rpc", w.service().addr);
    // The logins have used up the allowance of callers with no credential.
    let said = w.sh(&format!(
        "sleep 1; curl -s --noproxy '*' -w '%{{http_code}}\\n' -d '{{\"method\": \"list_fs\"}}' '{url}?[1-40]'"
    ));
    assert!(said.contains("\n401\n") && said.contains("\n429\n") && said.contains("limit_exceeded"), "{said}");
    w.sh("section fs attach p A; diff -r seed A; touch A/new; section commit apply A -m slowly");
}

#[test]
fn a_daemon_drops_a_message_that_never_ends_and_goes_on() {
    let w = World::shared(":");
    let mut socket = std::os::unix::net::UnixStream::connect({
        std::os::unix::fs::symlink(w.state_dir("A").join("socket"), w.path("socket")).unwrap();
        w.path("socket")
    })
    .unwrap();
    assert!((0..200).any(|_| socket.write_all(&[b' '; 1 << 20]).is_err()));
    let daemon = w.daemon("A");
    w.assert_clean("A");
    assert_eq!(w.daemon("A"), daemon);
}

#[test]
fn changes_are_checked_in_parts_with_the_same_verdicts() {
    let w = World::with_fs("touch f");
    w.sh("section fs grant p bob --role writer --scope '**/*.md'; section --as bob fs attach p B
          cd B; seq -f d%g/sub 1500 | xargs mkdir -p; seq -f d%g/sub/a.md 1500 | xargs touch; touch a.md z");
    let paths = w.json("section commit status B")["paths"].take();
    let refused: Vec<_> = paths.as_array().unwrap().iter().filter(|it| !it["refused"].is_null()).collect();
    assert_eq!((refused.len(), refused[0]["path"].as_str()), (1, Some("z")));
}

#[test]
fn a_status_may_name_more_than_one_request_holds() {
    let w = World::shared(":");
    w.sh("cd A; for i in $(seq 15); do d=$(printf %0250d $i); mkdir $d; cd $d; done; seq 9000 | xargs touch");
    assert_eq!(w.sh("section commit status A --json | grep -o '\"dirty_count\":[0-9]*'"), "\"dirty_count\":9015");
}
