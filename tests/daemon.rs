//! Daemons that are stopped, killed during a run, or left over from an earlier version.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

use nix::sys::signal::{Signal, kill};

use crate::support::*;

#[test]
fn commands_name_a_stopped_daemon_and_do_not_hang() {
    let w = World::shared(":");
    w.sh("echo work > A/f");
    let daemon = w.daemon("A");
    let commands = ["fs status", "commit status", "fs detach", "fs export ../out", "doctor"];
    let mut script = format!("cd A; kill -STOP {daemon}\n");
    for (index, command) in commands.iter().enumerate() {
        script += &format!("(timeout 40 section {command} || echo exit $?) &> $OLDPWD/said{index} &\n");
    }
    w.sh(&format!("{script} wait"));
    let outside = w.error("section fs status p", 1, "service_unavailable");
    kill(daemon, Signal::SIGCONT).unwrap();

    let name = format!("the daemon of {} (process {daemon}) has not answered", w.path("A").display());
    assert!(outside["message"].as_str().unwrap().starts_with(&name), "{outside}");
    for (index, command) in commands.iter().enumerate() {
        let said = w.read(&format!("said{index}"));
        assert!(said.contains(&name) && said.ends_with("exit 1\n"), "`{command}`: {said}");
    }
    assert_eq!(w.dirty("A"), ["create f"]);
    assert_eq!(w.daemon("A"), daemon);
}

#[test]
fn doctor_obeys_sigterm_while_it_waits_for_a_daemon() {
    let w = World::shared(":");
    let (a, b) = (w.daemon("A"), w.daemon("B"));
    let script = format!("kill -STOP {a} {b}; timeout --preserve-status -k 20 3 section doctor || echo $?");
    assert_eq!(w.sh(&script), "143");
}

/// Starts a run whose command writes `half`, waits for `meanwhile`, and exits with 0. Returns what `section run` said.
fn run_while(w: &World, sharing: &str, meanwhile: &str) -> String {
    w.sh(&format!(
        "rm -f up go; mkfifo go; exec 3<> go
         section run p --name {sharing} --{sharing} -- sh -c 'echo 1 > half; echo up; read _' < go > up 2> said &
         until [ -s up ]; do sleep 0.05; done
         record=$(grep -l '\"attached\": true' home/agentfs/copies/*/mount.json)
         daemon=$(cat ${{record%/*}}/daemon.pid) root=$(grep -o '/tmp/section-run-[^\"]*' $record)
         {meanwhile}; echo >&3; wait $! || echo exit $?; cat said"
    ))
}

#[test]
fn a_run_whose_daemon_dies_shares_nothing_and_is_kept() {
    let w = World::with_fs("touch f");
    // A daemon that takes the dead one's place does not make the work whole.
    let revived = "kill -9 $daemon; section commit status $root > /dev/null";
    for (sharing, meanwhile) in [("commit", "kill -9 $daemon"), ("propose", revived)] {
        let said = run_while(&w, sharing, meanwhile);
        assert!(said.starts_with("exit 1") && said.contains("lost its daemon"), "{said}");
        assert!(w.sh(&format!("section runs diff {sharing}")).ends_with("+1"));
    }
    assert_eq!(w.listing(SOURCE), "f");
    assert_eq!(w.json("section proposal list p")["proposals"], serde_json::json!([]));
    w.sh("section run --name commit --commit -- true");
    assert_eq!(w.listing(SOURCE), "f half");
}

#[test]
fn a_run_commits_through_its_live_daemon() {
    let w = World::embedded().seeded("touch f");
    let stop_at_commit = "mkdir failpoints; echo pause > failpoints/commit.staged; echo >&3
        until [ -s failpoints/fired ]; do sleep 0.05; done; stopped=$(cat failpoints/fired)
        until grep -q 'State:.T' /proc/$stopped/status; do sleep 0.05; done; kill -CONT $stopped; [ $stopped = $daemon ]";
    assert!(run_while(&w, "commit", stop_at_commit).starts_with("Committed"));
    assert_eq!(w.listing(SOURCE), "f half");
}

#[test]
fn the_socket_in_a_run_takes_only_an_agents_requests() {
    let w = World::with_fs(":");
    let client = r#"
import glob, json, socket
daemon = socket.socket(socket.AF_UNIX)
daemon.connect(glob.glob("/run/section/home/agentfs/copies/*/socket")[0])
replies = daemon.makefile()
for message in ["stop", {"request": {"set_mount_points": ["f"]}}]:
    daemon.sendall(json.dumps(message).encode() + b"\n")
    print(json.loads(replies.readline())["Err"]["code"])
"#;
    std::fs::write(w.path("client.py"), client).unwrap();
    assert_eq!(w.sh("section run p -- /usr/bin/python3 - < client.py"), "grant_denied\ngrant_denied");
}

/// Puts a relay in front of the daemon that hangs up on a greeting, as a daemon of the first version does.
fn pose_as_first_version(w: &World, dir: &str) {
    let (socket, real, relay) = (w.state_dir(dir).join("socket"), w.path("real"), w.path("relay"));
    for path in [&real, &relay] {
        let _ = std::fs::remove_file(path);
    }
    let listener = UnixListener::bind(&relay).unwrap();
    std::fs::rename(&socket, &real).unwrap();
    std::fs::rename(&relay, &socket).unwrap();
    let forward = |client: UnixStream, real: PathBuf| -> std::io::Result<()> {
        let daemon = UnixStream::connect(real)?;
        let mut replies = BufReader::new(&daemon).lines();
        for request in BufReader::new(&client).lines() {
            let request = request?;
            if request.contains("hello") {
                break;
            }
            writeln!(&daemon, "{request}")?;
            let Some(reply) = replies.next() else { break };
            writeln!(&client, "{}", reply?)?;
        }
        Ok(())
    };
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let real = real.clone();
            std::thread::spawn(move || forward(client, real));
        }
    });
}

#[test]
fn a_daemon_of_another_version_is_named_and_can_be_replaced() {
    let w = World::shared(":");
    w.sh("echo work > A/f");
    for replace in ["section fs detach A; section fs attach p A", "section fs attach p A"] {
        let old = w.daemon("A");
        pose_as_first_version(&w, "A");
        let error = w.error("section commit status A", 1, "mount_failed");
        assert!(error["message"].as_str().unwrap().contains("its socket has version 1"), "{error}");
        assert!(error["details"]["next_step"].as_str().unwrap().contains("section fs detach"), "{error}");
        w.sh(replace);
        assert_ne!(w.daemon("A"), old);
        assert_eq!(w.dirty("A"), ["create f"]);
    }
}
