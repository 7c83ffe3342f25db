//! A bucket that others write to, that is slow or busy, or that holds keys which are not paths.

use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::json;

use crate::bucket::remote;
use crate::support::s3_proxy::{Request, S3Proxy, response};
use crate::support::service::bucket_profile;
use crate::support::*;

fn behind(proxy: &S3Proxy) -> World {
    World::served("", |w| bucket_profile(w, Some(&proxy.endpoint)))
}

fn rclone(script: &str) -> String {
    let output = Command::new("bash").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{}", all_text(&output));
    all_text(&output).trim().to_owned()
}

/// MinIO ignores `If-Match` on a removal. This checks it as Amazon documents.
fn as_amazon(request: &Request) -> Vec<u8> {
    if let Some(wanted) = request.header("if-match").filter(|_| request.method == "DELETE") {
        let found = rclone(&format!("rclone md5sum minio:{}", &request.target[1..]));
        if !found.starts_with(wanted.trim_matches('"')) {
            return response("412 Precondition Failed", "<Error><Code>PreconditionFailed</Code></Error>");
        }
    }
    request.forward()
}

#[test]
fn a_rewritten_object_is_drift_although_it_kept_its_size_and_labels() {
    let proxy = S3Proxy::start();
    let w = behind(&proxy).seeded("echo aaa > f; echo 1 > same; head -c 17M /dev/urandom > large").attached();
    // Labels that count spare the download, of an object that was sent in parts too.
    let downloads = Arc::new(AtomicUsize::new(0));
    let counter = downloads.clone();
    proxy.handle(move |request| {
        let is_plain_file = !request.target.contains("/.section/") && !request.target.contains('?');
        counter.fetch_add(usize::from(request.method == "GET" && is_plain_file), Ordering::SeqCst);
        request.forward()
    });
    assert_eq!((drift(&w).len(), downloads.load(Ordering::SeqCst)), (0, 0));

    let key = format!("{}/f", remote(&w));
    let labels = |w: &World| w.sh(&format!("rclone lsjson -M {key} | grep -oP '\"section-\\w+\":\"[^\"]*' | sort"));
    let before = labels(&w);
    let flags: String = before.lines().map(|it| format!(" --metadata-set {}", it[1..].replace("\":\"", "="))).collect();
    w.sh(&format!("echo bbb > edit; rclone copyto -M --ignore-times {flags} edit {key}"));
    assert_eq!((labels(&w), before.lines().count()), (before.clone(), 3));

    assert_eq!(drift(&w), ["update f"]);
    w.error("echo ccc > A/f; section commit apply A -m over", 1, "remote_drift");
    assert_eq!(w.sh(&format!("rclone cat {key}")), "bbb");
}

#[test]
fn objects_without_labels_that_count_are_compared_by_their_bytes() {
    let proxy = S3Proxy::start();
    // Under SSE-KMS no ETag is the MD5 of its object. Objects from before the label for it look the same.
    proxy.handle(|request| {
        let answer = request.forward();
        match request.method.as_str() {
            "HEAD" => String::from_utf8(answer).unwrap().replace("section-etag", "section-gone").into_bytes(),
            _ => answer,
        }
    });
    let w = behind(&proxy).seeded("echo 1 > f; echo 1 > run; chmod +x run; ln -s f link").attached();
    assert_eq!(drift(&w), [""; 0]);
    w.sh("cd A; chmod +x f; echo 2 > run; ln -sf run link; section commit apply -m change; section fs verify p");
    assert_eq!(w.sh(&format!("rclone lsf -M --format M {}/f | grep -o 100755", remote(&w))), "100755");
}

#[test]
fn an_outside_write_that_races_a_removal_or_an_upload_stays() {
    let proxy = S3Proxy::start();
    let w = behind(&proxy).seeded("echo 1 | tee gone small large").attached();
    let (root, raced) = (remote(&w), Mutex::new(Vec::new()));
    proxy.handle(move |request| {
        let name = request.target.split('?').next().unwrap().split_once("/p/").unwrap_or_default().1.to_owned();
        let is_last_step = request.ends_upload() || (request.method != "HEAD" && !request.target.contains('?'));
        if ["gone", "small", "large", "new"].contains(&&*name) && is_last_step && request.method != "GET" {
            let mut raced = raced.lock().unwrap();
            if !raced.contains(&name) {
                rclone(&format!("echo mine | rclone rcat {root}/{name}"));
                raced.push(name);
            }
        }
        as_amazon(&request)
    });
    let done =
        w.json("cd A; rm gone; echo 2 > small; head -c 17M /dev/zero | tee large > new; section commit apply -m race");
    let mut drifted: Vec<String> = serde_json::from_value(done["drifted"].clone()).unwrap();
    drifted.sort();
    assert_eq!(drifted, ["gone", "large", "new", "small"]);
    assert_eq!(w.sh(&format!("rclone cat --exclude '/.section/**' {} | xargs", remote(&w))), "mine mine mine mine");
    assert_eq!(drift(&w), ["create gone", "update large", "update new", "update small"]);
}

#[test]
fn creation_says_which_conditions_a_server_ignores() {
    let proxy = S3Proxy::start();
    let w = behind(&proxy);
    proxy.handle(|request| as_amazon(&request));
    assert_eq!(w.json("login alice; section fs create strict")["warnings"], json!([]));

    proxy.handle(|mut request| {
        if request.method == "DELETE" && request.header("if-match").is_some() {
            return response("501 Not Implemented", "");
        }
        if request.ends_upload() {
            request.remove_header("if-match");
            request.remove_header("if-none-match");
        }
        request.forward()
    });
    let said = w.sh("section fs create p");
    assert!(
        said.contains("ignores conditions on multipart") && said.contains("ignores conditions on removals"),
        "{said}"
    );
    w.sh("section fs attach p A; cd A; touch f; section commit apply -m add; rm f; section commit apply -m remove");
    assert_eq!(drift(&w), [""; 0]);
}

#[test]
fn a_slow_link_delays_a_commit() {
    let proxy = S3Proxy::start();
    let w = behind(&proxy).seeded(":").attached();
    // The object is one request, which takes longer than a bucket may be silent.
    proxy.limit_uploads(200 << 10);
    let proxy = Arc::new(proxy);
    let link = proxy.clone();
    proxy.handle(move |request| {
        if request.target.contains("/store/") {
            link.limit_uploads(0);
        }
        request.forward()
    });
    w.sh("head -c 7M /dev/urandom > A/large; section commit apply A -m slow");
    w.sh(&format!("rclone cat {}/large | cmp - A/large", remote(&w)));
}

#[test]
fn a_minute_of_slow_down_delays_commits() {
    let proxy = S3Proxy::start();
    let w = behind(&proxy).seeded("echo '*.log' > .gitignore").attached();
    let (began, refusals) = (Mutex::new(None), Arc::new(AtomicUsize::new(0)));
    let counter = refusals.clone();
    proxy.handle(move |request| {
        let mut began = began.lock().unwrap();
        if request.target.ends_with("/p/a") {
            began.get_or_insert(Instant::now());
        }
        if began.is_some_and(|began| began.elapsed() < Duration::from_secs(60)) {
            counter.fetch_add(1, Ordering::SeqCst);
            return response("503 Slow Down", "<Error><Code>SlowDown</Code></Error>");
        }
        drop(began);
        request.forward()
    });
    std::thread::scope(|threads| {
        threads.spawn(|| w.sh("echo a > A/a; section commit apply A -m first"));
        eventually("the first refusal", || refusals.load(Ordering::SeqCst) > 0);
        w.sh("echo b > B/b; section commit apply B -m second --sync");
    });
    assert_eq!(w.sh(&format!("section fs verify p > said; rclone cat {0}/a; rclone cat {0}/b", remote(&w))), "a\nb");
}

#[test]
fn the_next_writer_finishes_a_commit_that_lost_its_bucket_and_spares_a_later_edit() {
    let proxy = S3Proxy::start();
    let w = behind(&proxy).seeded("echo old | tee a b c").attached();
    let is_cut_off = Arc::new(AtomicBool::new(true));
    let cut = is_cut_off.clone();
    proxy.handle(move |request| {
        let is_lost = request.method == "PUT" && request.target.ends_with("/p/c") && cut.load(Ordering::SeqCst);
        if is_lost { Vec::new() } else { request.forward() }
    });
    w.error("echo new | tee A/{a,b,c} >&2; section commit apply A -m cut", 1, "materialization_failed");
    is_cut_off.store(false, Ordering::SeqCst);

    w.sh(&format!("echo mine | rclone rcat {}/a; section --as bob fs attach p B; echo d > B/d", remote(&w)));
    assert_eq!(w.json("section commit apply B -m next --sync")["drifted"], json!(["a"]));
    assert_eq!(
        w.sh(&format!("for name in a b c d; do rclone cat {}/$name; done | xargs", remote(&w))),
        "mine new new d"
    );
    assert_eq!(drift(&w), ["update a"]);
}

#[test]
fn keys_that_are_not_paths_are_reported_and_passed_over() {
    let proxy = S3Proxy::start();
    let w = behind(&proxy).seeded("mkdir d; echo 1 > d/f; echo 1 > ' spaced '").attached();
    // MinIO stores no such key, so they are put into its listing.
    let root = format!("{}/p/d", w.name());
    proxy.handle(move |request| {
        let answer = request.forward();
        if !request.target.ends_with("%2Fp%2Fd%2F") {
            return answer;
        }
        let object = |(key, size)| {
            let time = "<LastModified>2020-01-01T00:00:00.000Z</LastModified>";
            format!("<Contents><Key>{root}/{key}</Key>{time}<ETag>x</ETag><Size>{size}</Size></Contents>")
        };
        let odd = [("/x", 1), ("../y", 1), ("bell&#x7;", 1), ("folder/", 0)].map(object).concat();
        let answer = String::from_utf8(answer).unwrap();
        response("200 OK", &answer.split_once("\r\n\r\n").unwrap().1.replacen("<Contents>", &(odd + "<Contents>"), 1))
    });
    let listed = w.json("section fs drift p");
    assert_eq!(listed["paths"], json!([]));
    assert_eq!(field(&listed["left_out"], "path"), ["d//x", "d/../y", "d/bell\\u{7}"]);
    assert_eq!(w.json("section fs verify p")["report"]["passed_over"].as_array().unwrap().len(), 3);
}
