//! A mount goes on while something slow is under way, and a commit takes its files as they were at one instant.

use nix::sys::signal::Signal;

use crate::support::service::DIRECTORY_PROFILE;
use crate::support::*;

#[test]
fn an_append_that_waits_for_a_silent_service_holds_up_nothing_else_and_spoils_nothing() {
    let w = World::served("", |_| DIRECTORY_PROFILE.to_owned()).seeded("head -c 3M /dev/urandom > cold").attached();
    w.sh("ls A; echo 1 > A/local");
    w.service().signal(Signal::SIGSTOP);
    // The append is still waiting when the other calls are done, and fails only once the service is given up on.
    w.sh("echo more >> A/cold & appending=$!; sleep 1
          echo 2 >> A/local; mkdir A/d; mv A/local A/d; test ! -e A/absent; kill -0 $appending
          if wait $appending; then exit 1; fi");
    w.service().signal(Signal::SIGCONT);
    eventually("the service to be heard again", || w.run("section commit status A").status.success());
    assert_eq!(w.dirty("A"), ["create d", "create d/local"]);
    w.sh("cmp A/cold seed/cold; section commit apply A -m local");
}

#[test]
fn a_large_file_that_is_being_written_commits_in_a_state_that_it_had() {
    let w = World::shared(":");
    // Each round stamps the first block and then the last, so the first is never behind, or more than one ahead.
    w.sh(r#"head -c 32M /dev/zero > A/large
          python3 -c 'import itertools, os
file = os.open("A/large", os.O_WRONLY)
for n in itertools.count():
    for offset in 0, 31 << 20: os.pwrite(file, b"%012d" % n, offset)
    if n == 1: open("started", "w")' &
          until test -e started; do sleep 0.1; done
          for round in 1 2 3; do
              sleep 0.3; section commit apply A -m $round
              first=$(head -c 12 home/sources/p/large); last=$(dd if=home/sources/p/large bs=1M skip=31 status=none | tr -d '\0')
              echo "round $round: $first $last"; ahead=$((10#$first - 10#$last)); test $ahead -ge 0 -a $ahead -le 1
          done"#);
}

#[test]
fn a_live_sqlite_database_commits_in_a_state_that_it_had() {
    for journal_mode in ["delete", "wal"] {
        let w = World::shared(":");
        w.sh(&format!(
            r#"sqlite3 A/db 'PRAGMA journal_mode = {journal_mode}; CREATE TABLE accounts (balance, padding);
                   INSERT INTO accounts SELECT 100, randomblob(3000) FROM generate_series(1, 3000)'
              python3 -c 'import random, sqlite3
db = sqlite3.connect("A/db")
db.execute("PRAGMA synchronous = off")
open("started", "w")
while True:
    with db:
        for amount in 1, -1: db.execute("UPDATE accounts SET balance = balance + ? WHERE rowid = ?", (amount, random.randint(1, 3000)))' &
              until test -e started; do sleep 0.1; done
              for round in 1 2 3 4; do
                  sleep 0.3; section commit apply A -m $round; rm -rf copy; cp -r {SOURCE} copy
                  test "$(sqlite3 copy/db 'PRAGMA integrity_check; SELECT sum(balance) FROM accounts' | xargs)" = 'ok 300000'
              done; kill -0 $!"#
        ));
    }
}

#[test]
fn a_commit_holds_stores_to_a_mapping_of_a_file_that_had_to_be_fetched() {
    let w = World::shared("head -c 40M /dev/zero > large");
    w.sh(r#"python3 -c 'import mmap, subprocess
with open("A/large", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
    for offset in range(0, 40 << 20, 1 << 20): mapped[offset] = 120
    subprocess.run("section commit apply A -m mapped", shell=True, check=True)'"#);
    assert_eq!(w.sh(&format!("tr -d '\\0' < {SOURCE}/large")), "x".repeat(40));
}

#[test]
fn the_markers_of_a_conflict_in_a_crlf_file_end_in_crlf() {
    let w = World::shared(r"printf 'a\r\nb\r\n' > f");
    w.sh(
        r"printf 'a\r\ntheirs\r\n' > A/f; section commit apply A -m f; printf 'a\r\nours\r\n' > B/f; section fs sync B",
    );
    assert_eq!(w.read("B/f"), "a\r\n<<<<<<< ours\r\nours\r\n=======\r\ntheirs\r\n>>>>>>> theirs\r\n");
    w.error("section fs resolve B/f --take edited", 1, "merge_conflict");
}
