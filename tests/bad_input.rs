//! Bad input gets its code and a next step, and loses nothing.

use crate::support::*;

#[test]
fn unknown_names_and_malformed_commands() {
    let w = World::new();
    w.error("section fs list", 1, "unknown_agent");
    w.error("section agent login '../x'", 2, "invalid_arguments");
    w.sh("login alice; section fs create p");
    w.error("section fs status q", 1, "unknown_fs");
    w.error("section fs create P", 1, "name_taken");
    w.error("section fs create 'a b'", 2, "invalid_arguments");
    w.error("section fs create q --source-profile nope", 2, "invalid_arguments");
    w.error("section fs create q --from nowhere", 2, "invalid_arguments");
    w.error("section fs create q --from .", 2, "invalid_arguments");
    w.error("section fs grant p nobody --role writer", 2, "unknown_agent");
    w.error("section fs accept shr_1", 2, "invalid_arguments");
    w.error("section fs events p --after yesterday", 2, "invalid_arguments");
    w.error("section fs frobnicate", 2, "invalid_arguments");
    w.error("section commit status", 1, "not_attached");
    assert_eq!(w.sh("ls home/sources"), "p");
}

#[test]
fn a_configuration_error_names_the_key_and_not_the_value() {
    let w = World::embedded();
    w.sh("printf '[control_service]\\npaht = \"hush\"\\n' > c.toml");
    let message = w.error("section --config c.toml fs list", 2, "invalid_config")["message"].to_string();
    assert!(message.contains("paht") && message.contains("line 2") && !message.contains("hush"), "{message}");
    w.error("section --config missing.toml fs list", 2, "invalid_config");
}

#[test]
fn blank_messages_and_empty_commits() {
    let w = World::shared("echo 1 > f");
    w.error("section commit apply A -m nothing", 1, "empty_commit");
    w.sh("echo 2 > A/f");
    w.error("section commit apply A -m ' \t'", 2, "invalid_arguments");
    w.error("section commit apply A", 2, "invalid_arguments");
    w.error("section commit apply A -m $(head -c 70000 /dev/zero | tr '\\0' x)", 1, "limit_exceeded");
    assert_eq!(w.dirty("A"), ["update f"]);
}

#[test]
fn reserved_paths_cannot_be_committed() {
    let w = World::shared("echo 1 > f");
    assert_eq!(w.sh("ls -A A"), "f");
    for attempt in [
        "echo x > A/.section/root.json",
        "mkdir A/.section/agentfs",
        "rm A/.section/root.json",
        "mv A/.section A/s",
        "mv A/f A/.section/f",
    ] {
        w.fails(attempt);
    }
    w.assert_clean("A");
    w.error("section commit apply A -m no --only .section/root.json", 1, "reserved_metadata_path");
    w.sh("mkdir A/.SECTION; echo x > A/.SECTION/x");
    w.error("section commit apply A -m no", 1, "reserved_metadata_path");

    w.sh("rm -r A/.SECTION; mkdir -p A/.git A/d/.GIT A/d/.section; touch A/.git/HEAD A/d/.GIT/HEAD A/d/.section/ok; section commit apply A -m ok");
    assert_eq!(w.sh(&format!("cd {SOURCE}; find d -type f; test ! -e .git")), "d/.section/ok");
}

#[test]
fn a_name_that_cannot_be_committed_is_named_and_blocks_nothing_for_good() {
    let w = World::shared(":");
    w.sh("touch A/$'x\\xfe' A/ok");
    assert_eq!(w.dirty("A"), ["create ok", "create x\\xfe"]);
    assert!(
        w.error("section commit apply A -m no", 1, "non_utf8_path")["message"].as_str().unwrap().contains("x\\xfe")
    );
    w.sh("mv A/$'x\\xfe' A/fine; cd A; for i in $(seq 17); do mkdir $(printf %0250d $i); cd -P 0*; done");
    w.error("section commit apply A -m no", 1, "unsupported_path");
    w.sh("rm -r A/0*; mkdir -p A/$(printf 'd/%.0s' $(seq 300))");
    w.error("section commit apply A -m no", 1, "limit_exceeded");
    w.sh("rm -r A/d; section commit apply A -m yes");
    assert_eq!(w.listing(SOURCE), "fine ok");
}

#[test]
fn unusable_mount_points_are_refused() {
    let w = World::shared("mkdir d");
    w.sh("mkdir full; touch full/x file; ln -s B link; echo work > A/work");
    for dir in [&format!("{SOURCE}/d"), SOURCE, "home/x", "B/d", "B", "link/new", "A/d", "full", "file", "file/x", "."]
    {
        w.error(&format!("section fs attach p {dir}"), 2, "invalid_arguments");
    }
    w.error(
        "SECTION_HOME=other; section agent login z >&2; section fs create z >&2; section fs attach z B/d",
        2,
        "invalid_arguments",
    );
    assert_eq!(w.dirty("A"), ["create work"]);
    w.assert_clean("B");
}

#[test]
fn corrupt_records_are_refused_until_repaired() {
    let w = World::shared("echo 1 > f");
    w.sh("echo 2 > A/f");
    let other_fs = "s/\"fs_[0-9a-f]\\{32\\}\"/\"fs_00000000000000000000000000000000\"/";
    let damage = [
        ("fs.json", "s/\"schema_version\": 1/\"schema_version\": 2/"),
        ("fs.json", "d"),
        ("heads/current.json", other_fs),
        ("heads/current.json", "s/cmt_/commit_/"),
        ("commits/*.json", "s/\"path\": \"f\"/\"path\": \"..\\/f\"/"),
        ("commits/*.json", other_fs),
    ];
    for (record, edit) in damage {
        w.sh(&format!("sed -i '{edit}' {RECORDS}/{record}"));
        for command in ["commit apply A -m no", "fs status p", "--as bob fs attach p B"] {
            w.error(&format!("section {command}"), 1, "malformed_shared_metadata");
        }
        w.sh("section commit repair p; section fs status p");
    }
    for (record, edit, command) in
        [("events/*", other_fs, "fs events p"), ("grants/*", "s/\"commit\"/\"deploy\"/", "fs grants p")]
    {
        w.sh(&format!("sed -i '{edit}' {RECORDS}/{record}"));
        w.error(&format!("section {command}"), 1, "malformed_shared_metadata");
        w.sh(&format!("section commit repair p; section {command}"));
    }
    w.sh("section commit apply A -m yes");
}

#[test]
fn a_damaged_pack_gives_an_error_and_never_wrong_bytes() {
    let w = World::shared("echo precious > f");
    w.sh(&format!("sed -i s/precious/previous/ {RECORDS}/store/*"));
    assert!(w.fails("cat A/f").contains("Input/output error"));
}

#[test]
fn control_characters_do_not_reach_the_terminal() {
    let w = World::shared(":");
    let said = w.sh("touch A/$'a\\e[2Jb'; section commit status A; section commit apply A -m $'\\e]0;x\\a'; cd A; section log; section fs events p");
    assert!(!said.contains(['\x1b', '\x07']) && said.contains("a\\u{1b}[2Jb"), "{said}");
    assert!(!w.fails("section fs status $'\\e[2J'").contains('\x1b'));
}

#[test]
fn typed_files_work_with_crlf_a_bom_and_odd_spacing() {
    let w = World::embedded();
    w.sh(r"printf '\xef\xbb\xbf\r\n\t[ control_service . source_profiles . local ]  # ours\r\n provider=\t\x22FS\x22\r\n\r\noptions={root=\x22../kept\x22}' > home/config.toml
           mkdir seed; cd seed; printf '\xef\xbb\xbf*.o\r\n\r\n# note\r\nbuild/  \r\n' > .gitignore; mkdir build; touch a.c a.o build/x");
    w.sh(
        "login alice; section fs create p --from seed; section fs attach p A; cd A; mkdir build; touch b.c b.o build/y",
    );
    assert_eq!((w.listing("kept/p"), w.dirty("A")), (".gitignore a.c".to_owned(), vec!["create b.c".to_owned()]));
}
