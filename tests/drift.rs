//! Edits that a person makes in the backing source.

use crate::support::*;

fn drifted() -> World {
    let w = World::shared(
        "echo '*.log' > .gitignore; echo aaa > same-size; echo 1 > gone; echo 1 > run; mkdir d; echo 1 > d/x",
    );
    w.sh(&format!(
        "sleep 0.1; section fs drift p; cd {SOURCE}; touch -r same-size ../when; echo bbb > same-size; touch -r ../when same-size
         rm -r gone d; echo file > d; chmod +x run; mkdir new; echo new > new/n; echo noise > new/a.log"
    ));
    w
}

#[test]
fn drift_is_listed_and_blocks_only_the_commits_that_touch_it() {
    let w = drifted();
    assert_eq!(
        drift(&w),
        ["update d", "delete d/x", "delete gone", "create new", "create new/n", "update run", "update same-size"]
    );
    for change in ["echo x > same-size", "echo x > gone", "mkdir new; echo x > new/n", "touch d/y"] {
        w.error(&format!("(cd A; {change}); section commit apply A -m no"), 1, "remote_drift");
        w.sh("cd A; rm -rf new d/y; section restore .");
    }
    w.sh("touch A/other; section commit apply A -m yes");
    assert_eq!(w.read(&format!("{SOURCE}/same-size")), "bbb\n");
}

#[test]
fn adopting_makes_a_governed_commit() {
    let w = drifted();
    w.sh("section fs grant p carol --role reader");
    w.denied("section --as carol fs drift p --adopt -m no", "no-grant");
    w.denied("section --as carol fs drift p --discard", "no-grant");
    assert_eq!(w.json("section --as bob fs drift p --adopt -m mine")["commit"]["agent_name"], "bob");
    assert_eq!(drift(&w), [""; 0]);
    w.error("section fs drift p --adopt -m again", 1, "empty_commit");
    w.sh(&format!("section fs sync A; rm {SOURCE}/new/a.log"));
    w.assert_same("A", SOURCE);
}

#[test]
fn discarding_restores_the_head_and_keeps_the_displaced_bytes() {
    let w = drifted();
    let displaced = w.json("section fs drift p --discard")["displaced"].take();
    let mut kept: Vec<String> = field(&displaced, "kept_at").iter().map(|path| w.read(path)).collect();
    kept.sort();
    assert_eq!(kept, ["1\n", "bbb\n", "file\n", "new\n"]);
    assert_eq!(drift(&w), [""; 0]);
    w.sh(&format!("rm {SOURCE}/new/a.log; rmdir {SOURCE}/new"));
    w.assert_same("A", SOURCE);
}

#[test]
fn removing_a_directory_spares_a_persons_untracked_files() {
    let w = World::shared("mkdir -p d/sub e/sub; touch d/sub/x e/sub/x");
    w.sh(&format!(
        "echo mine | tee {SOURCE}/{{d,e}}/sub/mine; rm -r A/d; section commit apply A -m gone; rm -r A/e; touch A/e"
    ));
    w.error("section commit apply A -m replaced", 1, "remote_drift");
    assert_eq!(w.listing(SOURCE), "d d/sub d/sub/mine e e/sub e/sub/mine e/sub/x");
}

#[test]
fn discarding_keeps_a_file_private_and_leaves_what_the_head_ignores() {
    let w = World::shared("echo .env > .gitignore; echo 1 > key");
    w.sh(&format!(
        "cd {SOURCE}; chmod 600 key; echo 2 > key; echo secret > .env; : > .gitignore; section fs drift p --discard"
    ));
    assert_eq!(w.sh(&format!("cd {SOURCE}; stat -c %a key; cat key .env .gitignore")), "600\n1\nsecret\n.env");
}

#[test]
fn a_file_that_became_a_fifo_or_a_directory_is_adopted() {
    let w = World::with_fs("touch pipe dir");
    w.sh(&format!(
        "(cd {SOURCE}; rm pipe dir; mkfifo pipe; mkdir dir; ln -s x dir/link); section fs drift p --adopt -m all"
    ));
    w.sh("section fs attach p A");
    assert_eq!(w.listing("A"), "dir dir/link");
}
