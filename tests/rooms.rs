//! Rooms: the floor, its three guards, and every way to close.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::FileExt;

use serde_json::json;

use crate::support::*;

/// Bob writes everywhere and is attached in a room with alice. Carol reads `open/` alone.
fn with_room() -> World {
    let w = World::with_fs("mkdir open closed; echo hello > open/a; echo secret > closed/s");
    w.sh("section fs grant p bob --role writer; section fs grant p carol --role reader --scope open/");
    w.sh("section room set p r alice; section --as bob fs attach p B --room r");
    w
}

#[test]
fn someone_who_joins_narrows_the_very_next_call() {
    let w = with_room();
    w.sh("echo draft > B/closed/draft; echo scratch > B/closed/gone; grep -r . B");
    let open = |path| File::options().read(true).write(true).open(w.path(path)).unwrap();
    let (mut files, shared) = (["B/closed/s", "B/closed/draft", "B/closed/gone"].map(open), open("B/open/a"));
    let mut listing = std::fs::read_dir(w.path("B/closed")).unwrap();
    assert_eq!(files[0].read_at(&mut [0; 3], 0).unwrap(), 3);
    w.sh("rm B/closed/gone; section room set p r alice carol");
    for file in &mut files {
        assert_eq!(file.read_at(&mut [0; 3], 0).unwrap_err().kind(), ErrorKind::PermissionDenied);
        assert_eq!(file.write(b"x").unwrap_err().kind(), ErrorKind::PermissionDenied);
    }
    assert!(listing.next().unwrap().is_err());
    assert_eq!(shared.read_at(&mut [0; 3], 0).unwrap(), 3);
    assert_eq!(w.listing("B"), "open open/a");
    w.fails("cat B/closed/draft");

    let said = w.sh("cd B; section commit status; section diff; section show HEAD; section fs export ../out; ls -R ../out; section commit apply -m x 2>&1 || true");
    assert!(!["closed", "draft", "secret"].iter().any(|word| said.contains(word)), "{said}");
    w.sh("section room set p r alice");
    assert_eq!(w.sh("cat B/closed/*"), "draft\nsecret");
}

#[test]
fn an_effect_needs_everyone_in_the_room() {
    let w = with_room();
    w.sh("section room set p r alice carol; echo 2 > B/open/a");
    assert_eq!(
        w.error("section commit apply B -m no", 1, "audience_denied")["details"]["narrowed_by"],
        json!(["carol"])
    );
    for attempt in ["touch B/top", "mkdir B/closed", "mv B/open/a B/a", "ln B/open/a B/a"] {
        assert!(w.fails(attempt).contains("Permission denied"), "{attempt}");
    }
    w.sh("section fs grant p carol --capabilities commit --scope open/a --name more; section commit apply B -m yes");
    w.sh("section fs grant p bob --role reader; echo 3 > B/open/a");
    w.denied("section commit apply B -m no", "no-grant");
    w.sh("cat B/open/a B/open/a");
    assert!(
        w.lines("section fs audit p").iter().filter(|line| line["room"] == "r" && line["action"] == "read").count()
            >= 2
    );
}

#[test]
fn doubt_closes_the_room_and_its_end_opens_it_again() {
    let w = with_room();
    let is_open = || assert_eq!(w.sh("cat B/open/a; section commit status B > /dev/null"), "hello");
    let is_closed = |reason: &str| {
        assert!(w.fails("cat B/open/a").contains("Permission denied") && w.fails("ls B").contains("Permission denied"));
        for command in ["section commit apply B -m no", "section commit status B"] {
            assert_eq!(w.error(command, 1, "audience_closed")["details"]["reason"], reason);
        }
    };
    let cases = [
        ("section room set p r", "empty_roster", "section room set p r carol"),
        ("section room set p r carol erin", "unresolved_member", "login erin; section fs grant p erin --role reader"),
        ("section room remove p r", "unknown_room", "section room set p r carol"),
    ];
    for (close, reason, open) in cases {
        is_open();
        w.sh(close);
        is_closed(reason);
        w.error("section --as alice fs attach p A --room r", 1, "audience_closed");
        w.sh(open);
    }
    w.sh("section fs grant p carol --role reader --name second");
    is_open();
    w.sql("UPDATE policy_records SET body = '' WHERE name = 'second'; UPDATE filesystems SET policy_version = policy_version + 1");
    is_closed("partial_lookup");
    w.sh("section fs revoke p second");
    is_open();
    w.sql("ALTER TABLE filesystems RENAME TO away");
    is_closed("authority_unreachable");
    w.sql("ALTER TABLE away RENAME TO filesystems");
    is_open();
    w.sh("section room set p r; section fs detach B");
}

#[test]
fn status_tells_closed_from_empty_and_says_who_narrows_what() {
    let w = with_room();
    let status = |members: &str| {
        w.json(&format!("section room set p r {members}; cd B 2> /dev/null || true; section --as bob room status p r"))
            ["room"]
            .take()
    };
    let (closed, empty, narrowed) = (status("ghost"), status("dave"), status("alice carol"));
    assert_eq!([&closed["state"], &closed["reason"], &closed["member"]], ["closed", "unresolved_member", "ghost"]);
    assert_eq!([&empty["state"], &empty["empty"]], [&json!("open"), &json!(true)]);
    assert_eq!(
        narrowed["floor"][0],
        json!({ "capability": "read", "allowed": true, "scope": ["open/**"], "in_part": [], "narrowed_by": ["carol"] })
    );
    assert_eq!(
        [&narrowed["floor"][1]["capability"], &narrowed["floor"][1]["allowed"]],
        [&json!("commit"), &json!(false)]
    );

    w.sh("section room set p r dave");
    assert_eq!(w.listing("B"), "");
    w.sh("section fs grant p dave --role reader --scope closed/");
    assert_eq!(status("carol dave")["empty"], true);
}

#[test]
fn tools_work_in_a_room() {
    let w = with_room();
    w.sh("cd B; git init -q; git add .; git commit -qm one; git fsck; cp /bin/true run; ./run; rm run; mv open moved; sed -i s/h/j/ moved/a; section commit apply -m moved");
    w.assert_same("B", SOURCE);
}

#[test]
fn grants_and_other_rooms_are_held_to_the_floor() {
    let w = with_room();
    w.sh("section fs grant p bob --role manager; section fs grant p carol --role manager --scope open/; section fs grant p dave --role reader --scope closed/s");
    w.sh("section room set p r carol; section room set p other dave");
    for change in ["grant p dave --role writer", "revoke p dave"] {
        w.error(&format!("cd B; section fs {change}"), 1, "audience_denied");
    }
    let said = w.sh("cd B; section fs grant p dave --role reader --scope open/ --name more; section room list p --json; section fs grants p");
    assert!(!said.contains("closed"), "{said}");
    assert_eq!(w.json("cd B; section fs explain p bob read closed/s")["rule"], "outside-floor");
}
