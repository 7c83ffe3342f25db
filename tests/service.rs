//! What only a service has: invites, credentials, TLS, untrusted requests, and being away.

use std::sync::atomic::Ordering;

use nix::sys::signal::Signal;
use section::api::{Backing, BeginCreate, EndCreate};
use section::authority::governance::owner_grant;
use section::base::hash::Hash;
use section::base::ids::FsId;
use section::client::home::Home;
use section::client::{Client, Draft};
use section::config::Config;
use section::policy::signing::{Domain, PrivateKey};
use section::source::NO_PROGRESS;
use section::staging::{Content, Origin, Segment, StagedChange, Staging};
use section::store::block::OpenBlock;
use section::store::content::{List, Part};
use section::store::{Change, Entry};
use section::{Code, RepoPath};
use serde_json::{Value, json};

use crate::support::proxy::Proxy;
use crate::support::service::{DIRECTORY_PROFILE, Service};
use crate::support::*;

fn served() -> World {
    World::served("", |_| DIRECTORY_PROFILE.to_owned())
}

fn client_of(w: &World, agent: &str) -> Client {
    let home = Home::at(&w.path("home")).unwrap();
    let config = Config::load(home.dir(), None).unwrap();
    let login = home.find_login(&config, Some(agent)).unwrap();
    Client::connect(home, config, login, None).unwrap()
}

/// The status and the body of a request made by hand, with an agent's credential if one is named.
pub fn curl(w: &World, agent: Option<&str>, route: &str, options: &str) -> (u32, Value) {
    let identity = agent.map_or_else(String::new, |agent| {
        let id = w.json(&format!("section --as {agent} fs list; section --as {agent} agent identify"))["agent"]["installation_id"].take();
        let held: Value = serde_json::from_str(&w.read(&format!("home/installations/{}.credential", id.as_str().unwrap()))).unwrap();
        format!("-H 'Section-Installation: {}' -H 'Authorization: Bearer {}'", id.as_str().unwrap(), held["token"].as_str().unwrap())
    });
    let said = w.sh(&format!(
        "curl -s -m 20 --noproxy '*' -w '\\n%{{http_code}}' {identity} {options} http://{}{route} || true",
        w.service().addr
    ));
    let (body, status) = said.rsplit_once('\n').unwrap();
    (status.parse().unwrap(), serde_json::from_str(body).unwrap_or_else(|_| body.into()))
}

#[test]
fn an_invite_works_once_and_for_its_own_name() {
    let w = served();
    let invite = w.sh("sectiond --config service.toml invite alice");
    for attempt in ["alice".to_owned(), "alice --invite guess".to_owned(), format!("bob --invite {invite}")] {
        w.error(&format!("section agent login {attempt}"), 1, "unknown_agent");
    }
    w.sh(&format!("section agent login alice --invite {invite}; section agent login alice"));
    assert_eq!(field(&w.json("section agent list")["agents"], "name"), ["alice"]);
    w.point_at("other", &w.service().addr);
    w.error(&format!("SECTION_HOME=other section agent login alice --invite {invite}"), 1, "unknown_agent");
    w.error("mkdir project; section init project", 2, "invalid_arguments");
}

#[test]
fn only_a_profiles_creators_create_on_it() {
    let creators = "['alice', { agent = 'bob', expires = 2001-01-01 }, { agent = 'carol', expires = '2999/01/01' }]";
    let w =
        World::served("[control_service.source_profiles.bare]\nprovider = 'fs'\noptions = { root = 'bare' }", |_| {
            DIRECTORY_PROFILE.replace("['*']", creators)
        });
    w.sh("for name in alice bob carol dave; do login $name; done; section fs create a; section --as carol fs create c");
    for attempt in ["--as bob fs create b", "--as dave fs create d", "fs create e --source-profile bare"] {
        w.denied(&format!("section {attempt}"), "not-a-creator");
    }
}

#[test]
fn credentials_renew_themselves_are_stored_hashed_and_end_with_their_installation() {
    let w = World::served("credential_seconds = 2", |_| DIRECTORY_PROFILE.to_owned())
        .seeded("echo 1 > f; echo 2 > unread")
        .attached();
    let watch = "section --as bob watch p --agentfs > seen & sleep 3; echo 2 > A/f; section commit apply A -m renewed";
    w.sh(&format!("{watch}; timeout 20 sh -c 'until grep -q renewed seen; do sleep 0.1; done'; test $(grep -c fs.created seen) = 1"));
    let stored = w.sh(&format!(
        "psql -At '{}' -c 'SELECT * FROM credential_bindings' -c 'SELECT * FROM installations'",
        w.database.as_ref().unwrap()
    ));
    let tokens = w.sh("grep -ho '\"token\": \"[0-9a-f]*' home/installations/* | cut -d'\"' -f4");
    assert!(
        tokens.lines().count() >= 6
            && tokens
                .lines()
                .all(|token| !stored.contains(token) && !w.read(w.service().log.to_str().unwrap()).contains(token))
    );

    w.sh("echo mine > B/mine; sectiond --config service.toml revoke $(sectiond --config service.toml installations | grep 'bob$' | cut -d' ' -f1)");
    w.error("section commit apply B -m no", 1, "unknown_agent");
    assert!(w.fails("cat B/unread").contains("Permission denied"));
    w.sh("section fs detach B; login bob; section --as bob fs status p; section fs export saved --from B; grep mine saved/mine");
}

#[test]
fn forged_malformed_and_oversized_requests_get_a_quick_refusal() {
    let w = served().seeded("echo secret > f");
    let status = w.json("section fs status p");
    let (fs, head, alice) = (&status["fs"]["fs_id"], &status["fs"]["head_commit_id"], &status["agent"]["agent_id"]);
    let rpc = |method: &str, params: Value| format!("-d '{}'", json!({ "method": method, "params": params }));
    let read = |path: &str, len: u64| {
        format!("-d '{}'", json!({ "fs": fs, "ranges": [{ "commit": head, "path": path, "offset": 0, "len": len }] }))
    };
    assert_eq!(curl(&w, Some("alice"), "/v1/content", &read("f", 6)), (200, json!("secret")));
    assert_eq!(curl(&w, Some("alice"), "/v1/rpc", &rpc("resolve_fs", json!("p"))), (200, json!({ "result": fs })));

    let alices = w.json("section agent identify")["agent"]["installation_id"].take();
    let bobs_token = w.sh("section --as bob fs list > /dev/null; grep -ho '[0-9a-f]\\{64\\}' $(ls -t home/installations/*.credential | head -1)");
    let forged =
        format!("-H 'Section-Installation: {}' -H 'Authorization: Bearer {bobs_token}'", alices.as_str().unwrap());
    let far_down = json!({ "fs": fs, "commit": head, "path": "a/".repeat(1000) + "a", "names": [] });
    w.sh("head -c 40M /dev/zero > large; head -c 100000 /dev/zero | tr '\\0' '[' > deep");
    let cases = [
        (None, "/v1/rpc", rpc("list_fs", Value::Null), 401),
        (None, "/v1/rpc", format!("{forged} {}", rpc("list_fs", Value::Null)), 401),
        (None, "/v1/commit", "-d x".to_owned(), 401),
        (Some("bob"), "/v1/rpc", rpc("log", json!({ "fs": fs, "path": "", "limit": 9, "agent_id": alice })), 403),
        (Some("bob"), "/v1/content", format!("-H 'Section-Act-As: alice' {}", read("f", 6)), 403),
        (Some("bob"), "/v1/content", read("f", 6), 403),
        (Some("bob"), "/v1/events", format!("-d '{}'", json!({ "fs": fs, "after": 0 })), 403),
        (Some("bob"), "/v1/rpc", rpc("end_create", json!({ "fs": fs, "signature": null })), 404),
        (Some("alice"), "/v1/rpc", rpc("end_create", json!({ "fs": fs, "signature": null })), 404),
        (Some("alice"), "/v1/content", read("../f", 6), 400),
        (Some("alice"), "/v1/content", read("/etc/passwd", 6), 400),
        (Some("alice"), "/v1/content", read("f", 99), 400),
        (Some("alice"), "/v1/content", read(".section/agentfs/fs.json", 1), 404),
        (Some("alice"), "/v1/rpc", rpc("submit", json!({})), 400),
        (Some("alice"), "/v1/rpc", rpc("get_sight", json!("fs_1")), 400),
        (Some("alice"), "/v1/rpc", rpc("attached", json!({ "fs": fs, "mount_id": "any text", "base": null })), 400),
        (Some("alice"), "/v1/rpc", rpc("ask_hidden_rules", far_down), 413),
        (Some("alice"), "/v1/rpc", "-d '{'".to_owned(), 400),
        (Some("alice"), "/v1/rpc", "--data-binary @deep".to_owned(), 400),
        (Some("alice"), "/v1/commit", "-d '{}'".to_owned(), 400),
        (Some("alice"), "/v1/rpc", "--data-binary @large".to_owned(), 413),
        (None, "/v1/rpc", "--data-binary @large".to_owned(), 413),
        (None, "/v1/rpc", String::new(), 404),
        (None, "/nowhere", String::new(), 404),
    ];
    for (agent, route, options, expected) in cases {
        let (status, body) = curl(&w, agent, route, &options);
        assert_eq!(
            (status, keys(&body["error"])),
            (expected, vec!["code", "message", "retryable", "details"]),
            "{agent:?} {route} {options}: {body}"
        );
    }
    assert_eq!(w.read(&format!("{SOURCE}/f")), "secret\n");
}

/// A client that signs whatever it is told to.
#[test]
fn naming_a_hash_is_no_proof_of_having_its_content() {
    let w = served().seeded("mkdir docs; echo mine > docs/a; seq 900000 > secret");
    w.sh("section fs grant p bob --role writer --scope docs/");
    let bob = client_of(&w, "bob");
    let home = &bob.home;
    let status = w.json("section fs status p");
    let (fs, head) = (
        status["fs"]["fs_id"].as_str().unwrap().parse().unwrap(),
        status["fs"]["head_commit_id"].as_str().unwrap().parse().unwrap(),
    );
    let secret = w.read("seed/secret");
    let claim = Entry::File { hash: Hash::of(&secret), size: secret.len() as u64, executable: false };

    let attempt = |path: RepoPath, content: Option<Content>, adopt: bool| {
        let staging = Staging::create(home.dir(), fs).unwrap();
        // The client looks for a file's bytes by its hash, so these are put under the secret's.
        let mut forged = OpenBlock::default();
        let zeros = Part { hash: Hash::of("zeros"), size: 1 << 16 };
        let mut parts = vec![zeros; secret.len() >> 16];
        parts.push(Part { hash: Hash::of("rest"), size: secret.len() as u64 % zeros.size });
        forged.add(zeros.hash, &[0; 1 << 16]);
        forged.add(Hash::of("rest"), &vec![0; secret.len() % (1 << 16)]);
        forged.add(Hash(Hash::of(&secret).0.map(|byte| !byte)), &List { is_nested: false, parts }.encode());
        std::fs::write(staging.dir().join("files/pack"), [b"SECTPAK2", forged.close().unwrap().as_bytes()].concat())
            .unwrap();
        let changes = vec![StagedChange { change: Change { path, old: None, new: Some(claim.clone()) }, content }];
        bob.submit(Draft { staging, base: Some(head), summary: "mine", changes, rebase: false, adopt }, NO_PROGRESS)
            .err()
            .map(|error| error.code())
    };
    let (copy, stolen) = (
        |path: &str| Some(Content::Copy(Origin { commit: head, path: path.parse().unwrap() })),
        || "docs/stolen".parse().unwrap(),
    );
    assert_eq!(attempt(stolen(), copy("secret"), false), Some(Code::GrantDenied));
    for content in [
        copy("docs/a"),
        Some(Content::Whole),
        Some(Content::Patch(vec![Segment::Kept { offset: 0, len: secret.len() as u64 }])),
        None,
    ] {
        let code = if matches!(content, Some(Content::Patch(_))) { Code::UnknownPath } else { Code::InvalidArguments };
        assert_eq!(attempt(stolen(), content, false), Some(code));
    }
    assert_eq!(attempt(stolen(), Some(Content::Whole), true), Some(Code::MetadataWriteConflict));
    assert_eq!(
        attempt(RepoPath::root().join("docs/../../out"), Some(Content::Whole), false),
        Some(Code::InvalidArguments)
    );
    let mine = Entry::File { hash: Hash::of("mine\n"), size: 5, executable: false };
    for new in [None, Some(Entry::Dir)] {
        let change = Change { path: "docs/a".parse().unwrap(), old: Some(mine.clone()), new };
        let (staging, changes) =
            (Staging::create(home.dir(), fs).unwrap(), vec![StagedChange { change, content: None }]);
        let untrue = Draft { staging, base: Some(head), summary: "gone", changes, rebase: false, adopt: true };
        assert_eq!(bob.submit(untrue, NO_PROGRESS).err().map(|error| error.code()), Some(Code::MetadataWriteConflict));
    }
    assert_eq!(w.listing(SOURCE), "docs docs/a secret");
}

#[test]
fn an_undone_creation_keeps_no_hold_on_its_place() {
    let w = served().seeded("touch f");
    let (bob, fs) = (client_of(&w, "bob"), FsId::random());
    let login = w.read(&format!("home/installations/{}.json", bob.caller().installation));
    let key: PrivateKey = serde_json::from_value(serde_json::from_str::<Value>(&login).unwrap()["key"].take()).unwrap();
    let begin_and_undo = |name: &str| {
        let created_at_ms = section::base::time::now();
        let signature = key.sign(Domain::Policy, &owner_grant(fs, bob.caller(), created_at_ms));
        let (name, backing) = (name.to_owned(), Backing::Profile("local".to_owned()));
        bob.call(BeginCreate { fs, name, backing, created_at_ms, signature }).unwrap();
        bob.call(EndCreate { fs, signature: None }).unwrap();
    };
    begin_and_undo("wanted");
    w.sh("section fs create wanted --from seed");
    begin_and_undo("other");
    assert_eq!(w.sh("section fs verify wanted > said; ls home/sources | xargs"), "p wanted");
}

#[test]
fn an_agent_is_not_told_its_managers_other_globs() {
    let w = served().seeded("touch f");
    w.sh("section fs grant p carol --role manager --scope docs/ --scope merger/; section --as carol fs grant p bob --role reader --scope docs/");
    let question = json!({ "method": "get_sight", "params": w.json("section fs status p")["fs"]["fs_id"] });
    let sight = curl(&w, Some("bob"), "/v1/rpc", &format!("-d '{question}'")).1;
    assert_eq!(sight["result"]["readable"], json!({ "scope": "docs/**" }));
}

#[test]
fn tls_is_checked_and_plain_http_stays_on_loopback() {
    let mut w = World::embedded();
    w.configure_service("", DIRECTORY_PROFILE);
    assert!(w.fails("sectiond --config service.toml serve --addr 0.0.0.0:0").contains("--behind-tls-proxy"));
    w.sh("key='-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2'; openssl req -x509 $key -subj /CN=authority -keyout ca.key -out ca.pem
          openssl req -x509 $key -subj /CN=service -CA ca.pem -CAkey ca.key -keyout key.pem -out cert.pem -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE");
    let service = Service::start(&w, "127.0.0.1:0", &["--tls-cert", "cert.pem", "--tls-key", "key.pem"]);
    w.sh(&format!("printf '[control_service]\\nendpoint = \"https://{}\"\\n' > home/config.toml", service.addr));
    assert!(w.fails("NO_PROXY='*' login alice").contains("certificate"));
    w.sh(&format!("export NO_PROXY='*'; echo 'ca_file = \"../ca.pem\"' >> home/config.toml; login alice; section fs create p; section fs attach p A; echo 1 > A/f; section commit apply A -m tls; curl -sf --cacert ca.pem https://{}/healthz", service.addr));
    assert_eq!(w.read(&format!("{SOURCE}/f")), "1\n");
    w.error("printf '[control_service]\\nendpoint = \"http://section.invalid\"' > plain.toml; section --config plain.toml fs list", 2, "invalid_config");
}

#[test]
fn health_metrics_logs_and_a_graceful_stop() {
    let mut w = served().seeded(":").attached();
    assert_eq!(curl(&w, None, "/healthz", ""), (200, json!({ "status": "ok" })));
    w.fails("section --as carol fs status p");
    let metrics = curl(&w, None, "/metrics", "").1;
    assert!(
        metrics.as_str().unwrap().contains("section_requests_total{method=\"get_fs_state\",code=\"grant_denied\"} 1"),
        "{metrics}"
    );

    // The fence keeps the commit in the service until after the signal.
    let pid = w.service().pid();
    w.sh(&format!(
        "section watch p > seen & exec 9>> {RECORDS}/locks/writer; flock 9; echo 1 > A/f; section commit apply A -m late 9>&- &
         until find service/uploads -name pack | grep -q .; do :; done; kill {pid}; sleep 0.3; flock -u 9; wait $!"
    ));
    assert!(w.service.as_mut().unwrap().stop().success());
    assert_eq!((w.read(&format!("{SOURCE}/f")), w.sh("ls service/uploads")), ("1\n".to_owned(), String::new()));
    let lines: Vec<Value> =
        w.read(w.service().log.to_str().unwrap()).lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["method"] == "commit" && line["code"] == "ok" && line["agent"].is_string()));
}

#[test]
fn a_mount_works_on_while_the_service_is_away_and_resumes_by_itself() {
    let mut w = served().seeded("echo cached > cached; seq 900000 > far").attached();
    w.sh("cat A/cached; echo 1 > /proc/sys/vm/drop_caches");
    let meanwhile = |w: &World, text: &str| {
        let began = std::time::Instant::now();
        let slow = "cat A/far 2> failure & sleep 0.2";
        w.sh(&format!("{slow}; timeout 5 sh -c 'grep cached A/cached && echo {text} >> A/work && mkdir A/{text}'; if wait $!; then false; fi"));
        assert!(w.read("failure").contains("Input/output error"));
        w.error("section commit apply A -m no", 1, "service_unavailable");
        assert!(began.elapsed().as_secs() < 60);
    };
    w.service().signal(Signal::SIGSTOP);
    meanwhile(&w, "paused");
    let addr = w.service.take().unwrap().addr.clone();
    meanwhile(&w, "dead");
    assert_eq!(w.error("section fs list", 1, "service_unavailable")["retryable"], true);

    w.service = Some(Service::start(&w, &addr, &[]));
    eventually("the mount to resume", || w.run("cmp A/far seed/far").status.success());
    w.sh("section commit apply A -m back");
    assert_eq!(w.read(&format!("{SOURCE}/work")), "paused\ndead\n");
}

#[test]
fn a_commit_whose_reply_is_lost_lands_once() {
    let w = served();
    let proxy = Proxy::to(&[&w.service().addr]);
    w.point_at("home", &proxy.addr);
    let w = w.seeded(":").attached();
    proxy.faults.lose_next_commit_reply.store(true, Ordering::SeqCst);
    w.sh("echo 1 > A/f; section commit apply A -m once");
    assert!(!proxy.faults.lose_next_commit_reply.load(Ordering::SeqCst));
    assert_eq!(field(&w.json("section log")["commits"], "summary"), ["once"]);
    w.assert_clean("A");
}

#[test]
fn a_cold_walk_is_not_a_request_for_each_file_and_the_cache_is_bounded() {
    let w = served().seeded("for d in $(seq 60); do mkdir -p $d/in; seq ${d}000 ${d}049 | (cd $d/in; split -l 1); done; head -c 150M /dev/urandom > large");
    w.sh("echo 'cache_mb = 64' >> home/config.toml; section fs attach p A; diff -r -x large seed A");
    let requests = w.sh(&format!("grep -c '\"content\"\\|list_dirs' {}", w.service().log.display()));
    assert!(requests.parse::<u32>().unwrap() < 60, "{requests} requests for 3,000 files");
    w.sh("cmp seed/large A/large");
    let cache = w.sh(&format!("du -kL $(find /proc/{}/fd -lname '*(deleted)') | cut -f1", w.daemon("A")));
    assert!((1024..80 << 10).contains(&cache.parse::<u32>().unwrap()), "{cache} KiB");

    // Whatever happens to the cache's file, the right bytes come.
    w.sh(&format!("dd if=/dev/zero of=$(find /proc/{}/fd -lname '*(deleted)') bs=1M count=200 conv=notrunc; echo 1 > /proc/sys/vm/drop_caches; diff -r seed A", w.daemon("A")));
}

#[test]
fn a_service_outlives_its_database_connections() {
    let w = served().seeded(":").attached();
    let cut = format!(
        "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE application_name = '{}'",
        w.name()
    );
    let said = w.sh(&format!(
        "section watch p > seen & until curl -s --noproxy '*' {}/metrics | grep 'watchers 1' > /dev/null; do :; done; sleep 0.5; psql -At '{}' -c \"{cut}\"
         echo 1 > A/f; section commit apply A -m after > /dev/null; timeout 20 sh -c 'until grep -q after seen; do sleep 0.1; done'",
        w.service().addr,
        crate::support::service::server_setting("SECTION_TEST_POSTGRES"),
    ));
    assert!(said.parse::<u32>().unwrap() >= 2);
}
