//! What counts as a change, and what a commit carries.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::*;

#[test]
fn a_cold_mount_lists_true_sizes_and_modes_without_reading_any_content() {
    let w = World::shared(
        "mkdir d; head -c 5000000 /dev/zero > d/big; printf abc > d/run; chmod +x d/run; ln -s run d/link",
    );
    // The trees come last in a pack, so this spoils a block of content. Which file it holds depends on the threads.
    w.sh(&format!("printf spoilt | dd of=$(ls {RECORDS}/store/*) bs=1 seek=30 conv=notrunc status=none"));
    w.fails("cat A/d/run A/d/big > read");
    assert_eq!(w.sh("cd B/d; stat -c '%n %s %a' *"), "big 5000000 644\nlink 3 777\nrun 3 755");
}

#[test]
fn a_commit_changes_no_inode_number_and_no_time() {
    let w = World::shared("mkdir d; echo 1 > d/old");
    let stat = "stat -c '%n %i %y' A A/d A/d/* A/big";
    let before = w.sh(&format!("echo 2 > A/d/f; head -c 5M /dev/urandom > A/big; {stat}"));
    w.sh("section commit apply A -m f; echo 2 > /proc/sys/vm/drop_caches");
    assert_eq!(w.sh(stat), before);
    w.assert_same("A", SOURCE);
    let marker: serde_json::Value = serde_json::from_str(&w.read("A/.section/root.json")).unwrap();
    assert_eq!(marker["base_commit_id"], w.json("section fs status A")["fs"]["head_commit_id"]);
}

#[test]
fn a_commit_holds_every_write_that_returned_even_to_open_and_mapped_files() {
    let w = World::shared(":");
    let open = |name| std::fs::File::options().read(true).append(true).create(true).open(w.path(name)).unwrap();
    let (mut logs, backing) = (["A/log0", "A/log1", "A/log2"].map(open), open("A/mapped"));
    backing.set_len(3 << 20).unwrap();
    // SAFETY: nothing else changes the file while it is mapped.
    let mut mapped = unsafe { memmap2::MmapMut::map_mut(&backing) }.unwrap();
    let (mut logged, busy) = (String::new(), AtomicBool::new(true));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while busy.load(Ordering::Relaxed) && std::fs::write(w.path("A/noise"), vec![7; 300_000]).is_ok() {
                std::hint::spin_loop()
            }
        });
        let rounds = scope.spawn(|| {
            for round in 0..100u8 {
                logs.iter_mut().for_each(|log| writeln!(log, "{round}").unwrap());
                logged += &format!("{round}\n");
                mapped.chunks_mut(64 << 10).for_each(|chunk| chunk[0] = round + 1);
                w.sh("section commit apply A -m round");
                assert!((0..3).all(|log| w.read(&format!("{SOURCE}/log{log}")) == logged), "round {round}");
                assert!(std::fs::read(w.path(&format!("{SOURCE}/mapped"))).unwrap() == *mapped, "round {round}");
            }
        });
        let outcome = rounds.join();
        busy.store(false, Ordering::Relaxed);
        outcome.unwrap();
    });
    w.sh("touch A/end; section commit apply A -m end");
    writeln!(logs[0], "more").unwrap();
    assert_eq!(w.dirty("A"), ["update log0"]);
}

#[test]
fn only_real_differences_are_dirty() {
    let w = World::shared("echo 1 > f; echo 2 > g; mkdir -p d/e; echo 3 > d/e/h; head -c 20M /dev/urandom > big");
    w.sh("cd A; touch f; echo 2 > g; cat big > /dev/null; cp big t; mv t big; mv d x; mv x d; chmod 600 f; touch index.lock; rm index.lock");
    w.assert_clean("A");
    w.sh("cd A; sed -i s/1/one/ f; mkdir later");
    assert_eq!(w.dirty("A"), ["update f", "create later"]);
    assert_eq!(w.sh("ls A | xargs"), "big d f g later");
}

#[test]
fn a_directory_that_was_never_read_moves_whole() {
    let w = World::shared("mkdir -p d/e; echo x > d/e/f; echo kept > d/tracked.out");
    w.sh("echo '*.out' > A/.gitignore; mv A/d A/moved");
    assert_eq!(w.read("A/moved/e/f"), "x\n");
    w.sh("section commit apply A -m move");
    assert_eq!(w.listing(SOURCE), ".gitignore moved moved/e moved/e/f moved/tracked.out");
}

#[test]
fn what_was_removed_stays_gone_when_its_directory_returns() {
    let w = World::shared("mkdir -p m/n; echo old > m/n/old");
    w.sh("rm -r A/m; mkdir -p A/m/n; section fs detach A; section fs attach p A");
    assert_eq!((w.listing("A"), w.dirty("A")), ("m m/n".to_owned(), vec!["delete m/n/old".to_owned()]));
    w.sh("section commit apply A -m gone; section fs sync B");
    assert_eq!(w.listing("B"), "m m/n");
}

#[test]
fn each_small_kind_of_change_arrives_alone() {
    let w = World::shared("echo 1 > f");
    let names = "touch 'a#1' 'b?' 'c+d&e' ' padded ' $'line\\nbreak' $'\\xc3\\xa9' $'e\\xcc\\x81'";
    for change in [
        "mkdir empty",
        "ln -s nowhere dangling",
        "ln -s $'\\xff' odd",
        "chmod +x f",
        "chmod -x f",
        ": > f",
        "rmdir empty",
        names,
    ] {
        w.sh(&format!("cd A; {change}; section commit apply -m one; section fs sync ../B"));
        w.assert_same("A", "B");
        w.assert_same("A", SOURCE);
    }
}

#[test]
fn ignore_rules_apply_when_status_is_asked() {
    let w = World::shared("mkdir build; echo 1 > build/tracked");
    w.sh("cd A; printf '*.out\\r\\nbuild/\\r\\n' > .gitignore; echo '!keep.out' > .sectionignore; section commit apply -m rules");
    w.sh("cd A; touch r.out keep.out build/new; echo 2 > build/tracked; mkdir only; touch only/x.out; mkfifo pipe");
    assert_eq!(w.dirty("A"), ["update build/tracked", "create keep.out"]);
    w.sh("section commit apply A -m some; echo build/ > A/.gitignore");
    assert_eq!(w.dirty("A"), ["update .gitignore", "create only", "create only/x.out", "create r.out"]);
}

#[test]
fn part_of_the_work_can_be_committed() {
    let w = World::shared("echo 1 > a; echo 1 > b; echo 1 > x");
    w.sh("cd A; echo 2 > a; rm b x; mkdir -p d/e x; touch d/e/f d/g x/y");
    w.error("section commit apply A -m no --only typo", 1, "unknown_path");
    w.sh("cd A/d; section commit apply -m part --only e/f --only ../b --only ../x/y");
    assert_eq!(
        (w.listing(SOURCE), w.read(&format!("{SOURCE}/a"))),
        ("a d d/e d/e/f x x/y".to_owned(), "1\n".to_owned())
    );
    assert_eq!(w.dirty("A"), ["update a", "create d/g"]);
}

#[test]
fn attaching_elsewhere_moves_the_working_copy_with_its_work() {
    let w = World::shared("echo 1 > f");
    w.sh("echo 2 > A/f; section fs attach p 'else where'");
    assert_eq!((w.sh("ls -A A"), w.dirty("'else where'")), (String::new(), vec!["update f".to_owned()]));
    assert_eq!(
        w.sh(
            "cd 'else where'; stat -f -c %t .; findmnt -no FSTYPE -T .; section fs detach > /dev/null; ls -A \"$PWD\""
        ),
        "65735546\nfuse.section"
    );
}

#[test]
fn export_needs_no_mount() {
    let w = World::shared("echo 1 > moved; echo 1 > gone; echo 1 > same");
    w.sh("cd B; mkdir -p d/empty; head -c 3M /dev/urandom > d/big; chmod +x d/big; mv moved d/; rm gone; ln -s big d/link; cp -a d ../expected");
    assert_eq!(w.json("cd B; section fs export ../live")["deleted"], serde_json::json!(["gone", "moved"]));
    w.sh("section fs detach B; section --as bob fs export detached");
    w.assert_same("expected", "live/d");
    w.assert_same("live", "detached");
    w.error("section --as bob fs export live", 2, "invalid_arguments");
}

#[test]
fn commands_answer_while_the_mount_is_busy() {
    let w = World::shared("seq 100 > f");
    w.sh("(while test ! -e stop; do mkdir -p A/t; seq 2000 | (cd A/t; split -l 10); rm -r A/t; done) &
          cd A; for i in $(seq 15); do echo $i >> f; timeout 30 section commit status; timeout 30 section diff; timeout 30 section log; done
          touch ../stop; wait $!");
    assert_eq!(w.dirty("A"), ["update f"]);
}

/// Makes `levels` nested directories called `name`, with a file in the innermost and in every hundredth.
fn make_deep(w: &World, root: &str, name: &str, levels: usize) {
    let mut dir = section::base::beneath::Dir::open(&w.path(root)).unwrap();
    for level in 1..=levels {
        dir = dir.make_dirs(name).unwrap();
        if level % 100 == 0 || level == levels {
            writeln!(dir.create("file", 0o644).unwrap(), "level {level}").unwrap();
        }
    }
}

#[test]
fn work_of_any_depth_is_listed_and_exported() {
    for mode in ["fuse", "copy"] {
        let w = World::with_fs(":");
        w.sh(&format!("section fs attach p A --mode {mode}"));
        // The first is past the depth of a commit, the second past PATH_MAX, and the third far past both.
        for (name, levels) in [("a", 260), (&"b".repeat(200), 30), ("c", 2500)] {
            make_deep(&w, "A", name, levels);
        }
        let contents = |dir| w.sh(&format!("find {dir} -name file -execdir cat {{}} + | sort"));
        w.sh("section fs export out --from A > /dev/null");
        assert_eq!(contents("out").lines().count(), 3 + 1 + 25, "{mode}");
        assert_eq!(contents("out"), contents("A"), "{mode}");

        let status = w.sh("section commit status A | cut -c1-600");
        assert!(status.contains("directories in one path: 257 is over"), "{mode}");
        if mode == "fuse" {
            assert_eq!(w.sh("cd A; section diff | grep -c '^+level'"), "29");
        } else {
            w.error("cd A; section diff", 1, "limit_exceeded");
        }
        w.sh("rm -r out A/a A/b* A/c");
        w.assert_clean("A");
    }
}

#[test]
fn export_gets_more_out_when_an_ignore_file_is_refused_and_names_what_it_leaves() {
    for mode in ["fuse", "copy"] {
        let w = World::with_fs("echo '*.log' > .gitignore");
        // The refused file could have lifted the outer rule.
        w.sh(&format!(
            "section fs attach p A --mode {mode}; cd A; mkdir -p d/e; echo 1 | tee top.log d/a.log d/e/f bad$'\\xff'
             yes '# a comment' | head -c 33M > d/.gitignore || :"
        ));
        w.error("section commit apply A -m no", 1, "limit_exceeded");
        assert_eq!(w.json("section fs export out --from A")["ignored"], serde_json::json!(["top.log"]), "{mode}");
        w.sh("diff -r A/d out/d; cmp A/bad* out/bad*; test ! -e out/top.log");
        w.sh("rm A/d/.gitignore A/bad*");
        assert_eq!(w.dirty("A"), ["create d", "create d/e", "create d/e/f"], "{mode}");
    }
}

#[test]
fn export_names_a_moved_directory_that_it_may_no_longer_list() {
    let w = World::shared("mkdir d; echo 1 > d/f");
    w.sh("mv B/d B/moved; echo mine > B/new; section fs detach B; section fs revoke p bob");
    assert_eq!(w.json("section --as bob fs export out")["unreadable"], serde_json::json!(["moved"]));
    assert_eq!(w.read("out/new"), "mine\n");
}

#[test]
fn deep_work_moves_from_a_mount_to_a_plain_directory() {
    let w = World::shared(":");
    make_deep(&w, "A", "d", 1500);
    w.sh("section fs attach p C --mode copy > /dev/null; section fs sync C; section fs export out --from C");
    assert_eq!(w.sh("find out -name file | wc -l; rm -r out"), "15");
}
