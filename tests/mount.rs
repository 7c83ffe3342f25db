//! The system calls that tools rely on.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, FallocateFlags, RenameFlags, copy_file_range, fallocate, renameat2};

use crate::support::*;

#[test]
fn rename_in_all_its_forms() {
    let w = World::shared("echo a > a; echo b > b; mkdir -p d/e full empty; echo f > d/e/f; touch full/x");
    let rename = |from: &str, to: &str, flags| {
        renameat2(AT_FDCWD, &w.path("A").join(from), AT_FDCWD, &w.path("A").join(to), flags)
    };
    assert_eq!(rename("a", "b", RenameFlags::RENAME_NOREPLACE), Err(Errno::EEXIST));
    assert_eq!(rename("d", "full", RenameFlags::empty()), Err(Errno::ENOTEMPTY));
    assert_eq!(rename("d", "d/e/in", RenameFlags::empty()), Err(Errno::EINVAL));
    assert_eq!(fs::remove_dir(w.path("A/full")).unwrap_err().raw_os_error(), Some(Errno::ENOTEMPTY as i32));
    for (from, to, flags) in [
        ("d", "empty", RenameFlags::empty()),
        ("a", "empty", RenameFlags::RENAME_EXCHANGE),
        ("b", "c", RenameFlags::RENAME_NOREPLACE),
    ] {
        rename(from, to, flags).unwrap();
    }
    w.kill_daemon("A");
    w.sh("section commit apply A -m moved");
    assert_eq!(w.listing(SOURCE), "a a/e a/e/f c empty full full/x");
    assert_eq!(w.sh("cd A; cat a/e/f c empty"), "f\nb\na");
}

#[test]
fn hard_links_share_their_content_and_commit_as_files() {
    let w = World::shared("echo 1 > a");
    assert_eq!(w.sh("cd A; ln a b; echo 2 >> b; stat -c %h a; cat a"), "2\n1\n2");
    assert_eq!(w.dirty("A"), ["update a", "create b"]);
    w.sh("section commit apply A -m linked; echo 3 >> A/a");
    assert_eq!(w.dirty("A"), ["update a", "update b"]);
    assert_eq!(w.sh("cd A; rm a; stat -c %h b; cat b"), "1\n1\n2\n3");
}

#[test]
fn an_open_file_outlives_its_name() {
    let w = World::shared("echo unlinked > a; echo replaced > b; mkdir d; echo deep > d/c");
    let mut files =
        ["A/a", "A/b", "A/d/c"].map(|path| File::options().read(true).write(true).open(w.path(path)).unwrap());
    w.sh("cd A; rm -r a d; echo new > t; mv t b; section commit apply -m gone");
    for (file, expected) in files.iter_mut().zip(["unlinked\n", "replaced\n", "deep\n"]) {
        let mut text = String::new();
        file.read_to_string(&mut text).unwrap();
        assert_eq!((text.as_str(), file.metadata().unwrap().nlink()), (expected, 0));
        file.write_all(b"scratch").and_then(|()| file.sync_all()).unwrap();
    }
    assert_eq!(w.json("section commit status A")["dirty"], false);
}

/// Sizes straddle the point at which a file leaves the journal. Killing the daemon empties the kernel's cache.
#[test]
fn random_writes_truncations_and_holes_match_a_plain_file() {
    let w = World::shared("seq 30000 > f");
    let mut random = fastrand::Rng::with_seed(7);
    for round in 0..40 {
        let files = ["A/f", "seed/f"].map(|path| File::options().read(true).write(true).open(w.path(path)).unwrap());
        let span = if round % 2 == 0 { 200_000 } else { 900_000 };
        for _ in 0..random.usize(1..12) {
            let (kind, at, len, byte) = (random.u8(..9), random.i64(0..span), random.i64(1..70_000), random.u8(..));
            let keep = FallocateFlags::FALLOC_FL_KEEP_SIZE;
            for file in &files {
                match kind {
                    0 => file.set_len(at as u64).unwrap(),
                    1 => file.set_len(0).unwrap(),
                    2 => fallocate(file, FallocateFlags::empty(), at, len).unwrap(),
                    3 => fallocate(file, FallocateFlags::FALLOC_FL_PUNCH_HOLE | keep, at, len).unwrap(),
                    4 => _ = copy_file_range(file, Some(&mut 0), file, Some(&mut (at + len)), len as usize).unwrap(),
                    _ => {
                        file.write_all_at(&vec![byte; len as usize], at as u64).and_then(|()| file.sync_data()).unwrap()
                    }
                }
            }
        }
        drop(files);
        if round % 3 == 0 {
            w.sh("date +%N > A/other; section commit apply A -m round");
        }
        w.kill_daemon("A");
        w.sh("section commit status A; cmp A/f seed/f");
    }
}

#[test]
fn locks_exclude_other_processes() {
    let w = World::shared("touch f");
    let held = File::open(w.path("A/f")).unwrap();
    held.lock().unwrap();
    w.fails("flock -n A/f true");
    held.unlock().unwrap();
    w.sh("flock -n A/f true");
    assert!(
        w.fails("sqlite3 A/db 'begin exclusive' '.shell sqlite3 A/db \"create table t(x)\" || kill $PPID'")
            .contains("locked")
    );
}

#[test]
fn xattrs_sockets_and_fifos_work_and_stay_local() {
    let w = World::shared("touch f");
    xattr::set(w.path("A/f"), "user.note", b"local").unwrap();
    let listener = UnixListener::bind(w.path("A/socket")).unwrap();
    UnixStream::connect(w.path("A/socket")).unwrap().write_all(b"hello").unwrap();
    assert_eq!(std::io::read_to_string(listener.accept().unwrap().0).unwrap(), "hello");
    assert_eq!(w.sh("mkfifo A/pipe; echo through > A/pipe & cat A/pipe"), "through");
    drop(listener);

    w.sh("section fs detach A; section fs attach p A; test -S A/socket -a -p A/pipe");
    w.assert_clean("A");
    assert_eq!(xattr::get(w.path("A/f"), "user.note").unwrap().unwrap(), b"local");
    assert_eq!(xattr::list(w.path("A/f")).unwrap().collect::<Vec<_>>(), ["user.note"]);
    xattr::remove(w.path("A/f"), "user.note").unwrap();
    assert_eq!(xattr::get(w.path("A/f"), "user.note").unwrap(), None);
}

#[test]
fn statfs_reports_the_disk_under_the_home() {
    let w = World::shared(":");
    assert_eq!(w.sh("stat -f -c '%b %S %l' A"), w.sh("stat -f -c '%b %S %l' home"));
    assert!(w.fails("touch A/$(printf %0256d 1)").contains("File name too long"));
}

#[test]
fn a_listing_misses_nothing_while_entries_come_and_go() {
    let w = World::shared("mkdir d; cd d; seq 3000 | split -l 1 -a 3");
    for (entry, n) in fs::read_dir(w.path("A/d")).unwrap().zip(0..) {
        let path = entry.unwrap().path();
        if !path.to_str().unwrap().ends_with(".new") {
            fs::remove_file(path).unwrap();
            File::create(w.path(&format!("A/d/{n}.new"))).unwrap();
        }
    }
    assert_eq!(w.sh("ls A/d | grep -c 'new$'; ls A/d | wc -l"), "3000\n3000");
}
