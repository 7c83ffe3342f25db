//! `section mcp`, through the official Python client.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Stdio};

use nix::sys::signal::{Signal, kill};
use serde_json::{Value, json};

use crate::support::service::server_setting;
use crate::support::*;

struct Client {
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
    tools: Vec<String>,
}

impl Client {
    fn start(w: &World, server: &str) -> Self {
        let driver = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/support/mcp_client.py");
        let script = format!("exec {} {driver} {server}", server_setting("SECTION_TEST_PYTHON"));
        let mut child = w.command(&script).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut answers = BufReader::new(child.stdout.take().unwrap()).lines();
        Self { tools: serde_json::from_str(&answers.next().unwrap().unwrap()).unwrap(), child, answers }
    }

    /// Whether it failed, and all that it said.
    fn call(&mut self, tool: &str, arguments: Value) -> (bool, String) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{}", json!([tool, arguments])).unwrap();
        let answer: Value = serde_json::from_str(&self.answers.next().unwrap().unwrap()).unwrap();
        (answer["isError"] == true, field(&answer["content"], "text").join("|"))
    }

    #[track_caller]
    fn ok(&mut self, tool: &str, arguments: Value) -> String {
        let (failed, said) = self.call(tool, arguments);
        assert!(!failed, "{tool}: {said}");
        said
    }

    #[track_caller]
    fn refused(&mut self, tool: &str, arguments: Value, cause: &str) {
        let (failed, said) = self.call(tool, arguments);
        assert!(failed && said.contains(cause), "{tool}: {said}");
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}

#[test]
fn an_agent_works_with_no_mount_and_shares_the_working_copy_with_one() {
    let w = World::with_fs(
        "mkdir src; seq 3 > src/a; printf 'x\\r\\ny\\r\\n' > dos; printf '2\\0' > blob; echo '*.log' > .gitignore",
    );
    let mut mcp = Client::start(&w, "section mcp p");
    let expected = "commit delete_file diff edit_file events list_files log move_file propose read_file resolve search status sync write_file";
    assert_eq!(mcp.tools.join(" "), expected);
    mcp.ok("write_file", json!({ "path": "new/b", "content": "two 2\n" }));
    mcp.ok("write_file", json!({ "path": "x.log", "content": "2\n" }));
    mcp.ok("edit_file", json!({ "path": "./dos", "old_text": "x\ny", "new_text": "y\nx" }));
    mcp.ok("delete_file", json!({ "path": "blob" }));
    assert_eq!(mcp.ok("list_files", json!({})), ".gitignore\t6\ndos\t6\nnew/\nnew/b\t6\nsrc/\nsrc/a\t6\n");
    assert_eq!(mcp.ok("search", json!({ "pattern": "2$" })), "new/b:1:two 2\nsrc/a:2:2\n");
    assert_eq!(mcp.ok("search", json!({ "pattern": "^X$", "ignore_case": true, "glob": "d*" })), "dos:2:x\n");
    assert!(mcp.ok("diff", json!({ "path": "new" })).ends_with("+two 2\n"));

    w.sh("section fs attach p A; cat A/dos A/src/a; ls A/src; test ! -e A/lib; echo mount > A/m");
    assert_eq!(mcp.ok("read_file", json!({ "path": "m" })), "mount\n");
    mcp.ok("edit_file", json!({ "path": "src/a", "old_text": "2", "new_text": "longer" }));
    mcp.ok("move_file", json!({ "from": "new/b", "to": "lib/b" }));
    assert_eq!(w.sh("cat A/src/a A/dos A/lib/b; ls A/new"), "1\nlonger\n3\ny\r\nx\r\ntwo 2");
    assert!(mcp.ok("status", json!({})).contains("update  src/a"));

    w.sh("section fs grant p bob --role writer; section --as bob fs attach p B; echo other > B/m; section commit apply B -m bob");
    mcp.refused("commit", json!({ "message": "mine" }), "merge_conflict");
    mcp.ok("resolve", json!({ "path": "m", "take": "ours" }));
    w.sh("section fs attach p C --mode copy");
    mcp.ok("write_file", json!({ "path": "m", "content": "last\n" }));
    assert_eq!(w.read("C/m"), "last\n");
    mcp.ok("commit", json!({ "message": "mine" }));
    w.sh("rm C/x.log");
    w.assert_same("C", SOURCE);
    assert!(
        mcp.ok("sync", json!({})).starts_with("Already")
            && mcp.ok("log", json!({ "limit": 1 })).ends_with("alice  mine\n")
    );
    assert!(mcp.ok("events", json!({ "limit": 1 })).contains("commit.materialized"));
}

#[test]
fn no_call_leaves_the_fs_and_no_answer_is_unbounded() {
    let w = World::with_fs(
        "echo outside > ../outside; ln -s $PWD/.. up; ln -s ../outside link; seq 100000 > long; printf '\\377' > blob",
    );
    let mut mcp = Client::start(&w, "section mcp p");
    let absolute = w.path("outside").display().to_string();
    for path in ["../outside", "up/outside", "link", "a/../../outside", &absolute, ".section/root.json", ".git/config"]
    {
        mcp.refused("read_file", json!({ "path": path }), "next: ");
        mcp.refused("write_file", json!({ "path": path, "content": "evil" }), "next: ");
        mcp.refused("move_file", json!({ "from": "long", "to": path }), "next: ");
    }
    assert_eq!(
        (mcp.ok("search", json!({ "pattern": "outside" })), w.read("outside")),
        ("No matches.\n".to_owned(), "outside\n".to_owned())
    );
    assert!(mcp.ok("status", json!({})).contains("Nothing to commit"));

    let start = mcp.ok("read_file", json!({ "path": "long" }));
    assert!(
        start.len() < 101_000 && start.ends_with("18517\n|The file has 100000 lines. Go on with `offset` 18518."),
        "{}",
        &start[99_900..]
    );
    assert_eq!(mcp.ok("read_file", json!({ "path": "long", "offset": 99999 })), "99999\n100000\n");
    assert!(
        mcp.ok("search", json!({ "pattern": "7", "limit": 2 })).starts_with("long:7:7\nlong:17:17\n|There are more")
    );
    mcp.refused("read_file", json!({ "path": "blob" }), "not UTF-8");
    mcp.refused("read_file", json!({ "file": "long" }), "file");
    mcp.refused("search", json!({ "pattern": "(" }), "invalid_arguments");
    mcp.refused("edit_file", json!({ "path": "long", "old_text": "9999", "new_text": "" }), "occurs 19 times");
    mcp.refused("write_file", json!({ "path": "big", "content": "x".repeat(9 << 20) }), "limit_exceeded");
    mcp.ok("delete_file", json!({ "path": "long" }));
    assert!(mcp.ok("diff", json!({})).ends_with("Ask for less."));
}

#[test]
fn scopes_rooms_and_runs_bind_each_call() {
    let w = World::with_fs("mkdir docs src; echo word > docs/a; echo word > src/b");
    w.sh("section fs grant p bob --role writer --scope docs/; section fs grant p carol --role writer; section room set p r carol");
    let (mut scoped, mut room) =
        (Client::start(&w, "section --as bob mcp p"), Client::start(&w, "section mcp p --room r"));
    scoped.refused("read_file", json!({ "path": "src/b" }), "unknown_path");
    scoped.ok("write_file", json!({ "path": "src/b", "content": "" }));
    scoped.refused("commit", json!({ "message": "no" }), "outside-scope");

    room.ok("write_file", json!({ "path": "src/own", "content": "word" }));
    assert_eq!(room.ok("search", json!({ "pattern": "word" })).lines().count(), 3);
    w.sh("section room set p r carol bob");
    assert_eq!(room.ok("search", json!({ "pattern": "word" })), "docs/a:1:word\n");
    assert_eq!(room.ok("list_files", json!({})), "docs/\ndocs/a\t5\n");
    assert_eq!(room.ok("diff", json!({})), "");
    room.refused("read_file", json!({ "path": "src/own" }), "unknown_path");
    w.sh("section fs attach p A; mv A/src/b A/docs/moved; section fs detach A");
    assert_eq!(room.ok("search", json!({ "pattern": "word" })) + &room.ok("diff", json!({})), "docs/a:1:word\n");
    room.refused("read_file", json!({ "path": "docs/moved" }), "unknown_path");
    room.refused("move_file", json!({ "from": "src/own", "to": "docs/own" }), "unknown_path");
    room.refused("write_file", json!({ "path": "src/own", "content": "" }), "audience_denied");
    w.sh("section fs attach p A");
    room.refused("read_file", json!({ "path": "src/b" }), "audience_closed");
    w.sh("section fs attach p A --room r; section room set p r nobody");
    room.refused("list_files", json!({}), "audience_closed");

    let mut run = Client::start(&w, "section run p --scope src/ -- section mcp");
    assert_eq!(run.ok("search", json!({ "pattern": "word" })), "src/b:1:word\n");
    run.ok("delete_file", json!({ "path": "src/b" }));
    run.refused("commit", json!({ "message": "no" }), "outside-run");
}

#[test]
fn a_protected_path_is_proposed_and_not_committed() {
    let w = World::with_fs("echo 1 > f");
    w.sh("section fs grant p bob --role writer; section rules set p --protect f");
    let mut mcp = Client::start(&w, "section --as bob mcp p");
    mcp.ok("write_file", json!({ "path": "f", "content": "2\n" }));
    mcp.refused("commit", json!({ "message": "direct" }), "review_required");
    let said = mcp.ok("propose", json!({ "message": "two" }));
    let id = said.split(' ').nth(1).unwrap();
    w.sh(&format!("section proposal approve p {id}; section proposal merge p {id}; grep 2 {SOURCE}/f"));
    mcp.ok("sync", json!({}));
    assert!(mcp.ok("status", json!({})).contains("Nothing to commit"));
}

#[test]
fn a_bare_word_names_an_fs_even_inside_another() {
    let w = World::shared("mkdir q; touch q/in-p");
    w.sh("mkdir other; touch other/in-q; section fs create q --from other");
    let mut client = Client::start(&w, "sh -c 'cd A; exec section mcp q'");
    assert_eq!(client.ok("list_files", json!({})), "in-q\t0\n");
    w.error("cd A; section mcp typo", 1, "unknown_fs");
    w.error("cd A; section fs export ../out --from typo", 1, "not_attached");
    assert_eq!(Client::start(&w, "section run p -- section mcp p").ok("list_files", json!({})), "q/\nq/in-p\t0\n");
}

/// Speaks JSON-RPC itself, to choose what is sent together and what is waited for.
struct RawClient {
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

fn call(id: &str, tool: &str, arguments: Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": id, "method": "tools/call", "params": { "name": tool, "arguments": arguments } })
}

fn cancel(id: &str) -> Value {
    json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": { "requestId": id } })
}

impl RawClient {
    fn start(w: &World) -> Self {
        let mut child = w.command("exec section mcp p").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut client = Self { answers: BufReader::new(child.stdout.take().unwrap()).lines(), child };
        let about = json!({ "name": "test", "version": "1" });
        client.ask("initialize", json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": about }));
        client.send(&[json!({ "jsonrpc": "2.0", "method": "notifications/initialized" })]);
        client
    }

    /// In one write.
    fn send(&mut self, messages: &[Value]) {
        let lines: String = messages.iter().map(|message| format!("{message}\n")).collect();
        self.child.stdin.as_mut().unwrap().write_all(lines.as_bytes()).unwrap();
    }

    /// The next answer must be to this request, so no cancelled call was answered.
    fn ask(&mut self, method: &str, params: Value) -> Value {
        self.send(&[json!({ "jsonrpc": "2.0", "id": "asked", "method": method, "params": params })]);
        let mut answer: Value = serde_json::from_str(&self.answers.next().unwrap().unwrap()).unwrap();
        assert_eq!(answer["id"], "asked", "{answer}");
        answer["result"].take()
    }

    /// This waits its turn behind every earlier call.
    fn status(&mut self) -> String {
        field(&self.ask("tools/call", json!({ "name": "status", "arguments": {} }))["content"], "text").concat()
    }
}

impl Drop for RawClient {
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}

#[test]
fn a_call_that_is_cancelled_at_once_changes_nothing() {
    let w = World::shared("echo 1 | tee a b both");
    w.sh("echo theirs > B/both; section commit apply B -m both; echo ours > A/both; section fs sync A");
    let mut mcp = RawClient::start(&w);
    let mut check = |tool: &str, arguments: Value| {
        let before = mcp.status();
        mcp.send(&[call(tool, tool, arguments), cancel(tool)]);
        assert_eq!(mcp.status(), before, "{tool}");
    };
    check("resolve", json!({ "path": "both", "take": "ours" }));
    w.sh("section fs resolve A/both --take ours; touch B/later; section commit apply B -m later");
    for next in ["section fs detach A", ":"] {
        check("commit", json!({ "message": "no" }));
        check("propose", json!({ "message": "no" }));
        check("sync", json!({}));
        check("write_file", json!({ "path": "new", "content": "" }));
        check("edit_file", json!({ "path": "a", "old_text": "1", "new_text": "2" }));
        check("move_file", json!({ "from": "a", "to": "moved" }));
        check("delete_file", json!({ "path": "b" }));
        w.sh(next);
    }
    assert_eq!(w.json("section proposal list p")["proposals"], json!([]));
}

#[test]
fn a_cancellation_stops_work_that_is_being_staged_and_the_calls_behind_it() {
    let w = World::shared(":");
    w.sh("echo 1 > A/f");
    let (mut mcp, events) = (RawClient::start(&w), w.kinds());
    for tool in ["commit", "propose"] {
        w.arm("commit.staged", "pause");
        mcp.send(&[call(tool, tool, json!({ "message": "no" }))]);
        let (daemon, queued) = (w.fired(tool), format!("after {tool}"));
        mcp.send(&[call(&queued, "delete_file", json!({ "path": "f" }))]);
        mcp.ask("ping", json!({}));
        mcp.send(&[cancel(&queued), cancel(tool)]);
        mcp.ask("ping", json!({}));
        kill(daemon, Signal::SIGCONT).unwrap();
        assert!(mcp.status().contains("create  f"), "{tool}");
        assert_eq!(w.kinds(), events, "{tool}");
    }
    w.sh("section commit apply A -m yes");
}

#[test]
fn every_tool_says_what_it_may_do() {
    let w = World::with_fs(":");
    let tools = RawClient::start(&w).ask("tools/list", json!({}))["tools"].take();
    let with = |hint: &str, value: bool| {
        let tools = tools.as_array().unwrap().iter().filter(|tool| tool["annotations"][hint] == value);
        tools.map(|tool| tool["name"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    let looking = "diff events list_files log read_file search status";
    let changing = "commit delete_file edit_file move_file propose resolve sync write_file";
    assert_eq!([with("readOnlyHint", true), with("readOnlyHint", false)], [looking, changing]);
    assert_eq!([with("destructiveHint", false), with("destructiveHint", true)], [looking, changing]);
    assert_eq!(with("idempotentHint", false), "commit edit_file propose resolve sync");
    for annotations in tools.as_array().unwrap().iter().map(|tool| &tool["annotations"]) {
        assert!(annotations["title"].is_string() && annotations["openWorldHint"] == false, "{annotations}");
    }
}
