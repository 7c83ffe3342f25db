//! No client of a service can starve the others, or make it hold more than a bounded amount.

use serde_json::json;

use crate::service::curl;
use crate::support::service::DIRECTORY_PROFILE;
use crate::support::*;

const GREEDY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/benchmarks/greedy.py");

fn served(settings: &str, seed: &str) -> World {
    World::served(settings, |_| DIRECTORY_PROFILE.to_owned()).seeded(seed).attached()
}

#[test]
fn a_client_that_asks_too_much_keeps_nobody_out_and_takes_under_512_mb() {
    let w = served("", "ln -s $(printf '%04000d' 0) link; head -c 32M /dev/urandom > large; echo 0 > f");
    let status = w.json("section --as bob fs status p");
    let bob = w.json("section --as bob agent identify")["agent"]["installation_id"].take();
    let (fs, head) = (&status["fs"]["fs_id"], &status["fs"]["head_commit_id"]);
    let (pid, port) = (w.service().pid(), w.service().addr.rsplit(':').next().unwrap());
    // The cap keeps a service that has lost its bounds from taking the machine's memory. It counts stacks too.
    w.sh(&format!(
        "prlimit --pid {pid} --data={}
         python3 {GREEDY} {port} home {bob} {fs} {head} > answers & until grep -q '\"413\"' answers; do sleep 0.2; kill -0 $!; done
         for n in 1 2 3 4 5; do echo $n > A/f; section commit apply A -m $n; sleep 2; done
         login erin; section fs grant p erin --role reader; section --as erin fs attach p E; cmp E/large seed/large
         curl -sf --noproxy '*' http://127.0.0.1:{port}/healthz; kill -0 $!",
        1 << 30
    ));
    assert_eq!(w.read(&format!("{SOURCE}/f")), "5\n");
    let answers: serde_json::Value = serde_json::from_str(&w.sh("tail -1 answers")).unwrap();
    assert!(["200", "401", "413"].iter().all(|status| answers[status].as_u64() > Some(0)), "{answers}");
    assert!(answers["500"].is_null() && answers["503"].is_null(), "{answers}");
    let peak_kb: u64 = w.sh(&format!("awk '/VmHWM/ {{ print $2 }}' /proc/{pid}/status")).parse().unwrap();
    assert!(peak_kb < 512 << 10, "{peak_kb} kB");
}

#[test]
fn long_lists_come_in_pages_that_the_client_joins() {
    // The target of each link takes 12 kB as JSON, and so the directory takes several pages.
    let w = served("", "mkdir d z; touch z/last; for n in $(seq 500); do ln -s $(printf '%04000d' $n) d/$n; done");
    let status = w.json("section fs status p");
    let (fs, head) = (&status["fs"]["fs_id"], &status["fs"]["head_commit_id"]);
    let first_page = |method: &str, params| {
        std::fs::write(w.path("request"), json!({ "method": method, "params": params }).to_string()).unwrap();
        let (status, answer) = curl(&w, Some("bob"), "/v1/rpc", "--data-binary @request");
        assert!(status == 200 && answer.to_string().len() < 3 << 20, "{method}: {status}");
        answer["partial"].as_array().unwrap().len()
    };
    assert!(first_page("lookup", json!({ "fs": fs, "commit": head, "paths": vec!["d/1"; 100_000] })) < 500);
    assert!(first_page("diff", json!({ "fs": fs, "from": null, "to": head, "within": "" })) < 500);
    assert_eq!(first_page("list_dirs", json!({ "fs": fs, "commit": head, "dirs": ["d"], "more": 0 })), 1);

    w.assert_same("seed", "B");
    w.sh("rm -r A/d; section commit apply A -m gone; section fs sync B; test ! -e B/d; section revert HEAD --fs p");
    w.sh("section fs sync B");
    w.assert_same("seed", "B");

    // Each message takes 380 kB as JSON.
    w.sh("section fs sync A; message=$(head -c 64000 /dev/zero | tr '\\0' '\\1')
          for n in $(seq 14); do echo $n > A/z/last; section commit apply A -m \"$n $message\" > /dev/null; done");
    assert!(first_page("log", json!({ "fs": fs, "path": "", "limit": u64::MAX })) < 14);
    let numbers = |command: &str| -> Vec<String> {
        let summaries = field(&w.json(command)["commits"], "summary");
        summaries.iter().filter_map(|summary| Some(summary.split_once(" \u{1}")?.0.to_owned())).collect()
    };
    let all: Vec<String> = (1..=14).rev().map(|n| n.to_string()).collect();
    assert_eq!(numbers("section log --fs p"), all);
    assert_eq!(numbers("section log A/z/last -n 12"), all[..12]);
    let seqs: Vec<u64> = w.lines("section fs events p").iter().map(|event| event["seq"].as_u64().unwrap()).collect();
    assert!(seqs.len() > 28 && seqs.iter().copied().eq(1..=seqs.len() as u64), "{seqs:?}");
}

#[test]
fn a_commit_of_too_many_paths_is_refused_and_lands_in_parts() {
    let w = served("commit_paths = 100", ":");
    w.sh("mkdir A/a A/b; (cd A/a; touch $(seq 60)); (cd A/b; touch $(seq 60))");
    let error = w.error("section commit apply A -m all", 1, "limit_exceeded");
    assert!(error.to_string().contains("commit_paths"), "{error}");
    w.sh("section commit apply A -m first --only A/a; section commit apply A -m second");
    w.assert_same("A", SOURCE);
}

#[test]
fn readers_do_not_wait_for_the_writers_fence() {
    let w = served("", "echo 1 > f");
    w.sh(&format!(
        "echo 2 > {SOURCE}/f; exec 9>> {RECORDS}/locks/writer; flock 9
         timeout 20 section --as bob fs drift p 9>&- > said; grep -w f said
         echo 1 > {SOURCE}/f; timeout 20 section --as bob fs verify p 9>&-"
    ));
}
