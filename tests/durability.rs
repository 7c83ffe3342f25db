//! Uncommitted work outlives detaching, a killed daemon and a full disk.

use std::path::Path;
use std::process::{Child, Command};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::*;

const WORK: &str =
    "mkdir d; for i in $(seq 200); do echo $i > d/$i; done; seq 400000 > big; echo more >> f; mv old new; ln -s f link";

fn with_work() -> World {
    let w = World::shared("echo 1 > f; mkdir old; echo x > old/x");
    w.sh(&format!("cp -a seed expected; (cd expected; {WORK}); cd A; {WORK}"));
    w
}

#[test]
fn work_survives_detaching_at_once() {
    let w = with_work();
    w.sh("section fs detach A; test -z \"$(ls -A A)\"; section fs attach p A");
    w.assert_same("A", "expected");
    assert_eq!(w.dirty("A").len(), 208);
}

#[test]
fn any_command_brings_a_killed_mount_back_with_its_work() {
    let w = with_work();
    for command in [
        "section commit status A",
        "section fs status A",
        "section fs attach p A",
        "cd A; section log; section fs list; section diff",
    ] {
        w.kill_daemon("A");
        w.sh(command);
        w.assert_same("A", "expected");
    }
    kill(w.daemon("A"), Signal::SIGTERM).unwrap();
    eventually("the mount to go", || w.sh("ls -A A").is_empty());
    w.sh("section commit apply A -m all");
    w.assert_same(SOURCE, "expected");
    w.kill_daemon("A");
    assert_eq!(w.sh("section fs detach A > /dev/null; ls -A A"), "");
}

#[test]
fn detach_waits_for_writers_to_close() {
    let w = World::shared(":");
    w.error("exec 3> A/log; echo kept >&3; section fs detach A", 1, "mount_busy");
    assert_eq!(w.read("A/log"), "kept\n");
}

#[test]
fn a_full_disk_is_reported_by_close_and_no_short_file_is_committed() {
    let w = World::embedded();
    w.sh("mount -t tmpfs -o size=12m none home; head -c 20M /dev/urandom > big");
    w.sh("section agent login alice; section fs create p; section fs attach p A; echo safe > A/safe");
    assert!(w.fails("cp big A/big").contains("No space left on device"));
    assert!(
        w.fails("for i in $(seq 200); do dd if=big of=A/small$i bs=100k count=1 status=none; done")
            .contains("No space left on device")
    );
    w.sh("rm -f A/small*; mount -o remount,size=120m home");
    w.error("section commit apply A -m short", 1, "incomplete_file");
    w.kill_daemon("A");
    w.error("section commit apply A -m short", 1, "incomplete_file");
    w.sh(&format!("cp big A/big; section commit apply A -m whole; cmp big {SOURCE}/big; grep safe {SOURCE}/safe"));
}

#[test]
fn the_journal_shrinks_to_the_live_changes() {
    let w = with_work();
    w.sh("cd A; chmod 600 d/1; ln d/2 twin; section commit apply -m all; echo live > live; rm twin; ln d/2 twin");
    w.sh("exec 3< A/live; for i in $(seq 100); do head -c 200k /dev/urandom > A/churn; done; head -c 9M /dev/zero > A/churn; rm A/churn");
    let state = w.state_dir("A");
    eventually("the journal to shrink", || {
        w.sh(&format!("du -sk {} | cut -f1", state.display())).parse::<u32>().unwrap() < 2048
    });
    w.sh("echo 3 > /proc/sys/vm/drop_caches; echo after >> A/live; echo after >> A/d/3");
    w.kill_daemon("A");
    assert_eq!(w.dirty("A"), ["update d/3", "create live"]);
    assert_eq!(w.sh("cd A; cat live d/3; stat -c '%a %h' d/1 d/2"), "live\nafter\n3\nafter\n600 1\n644 2");
}

#[test]
fn a_torn_journal_tail_is_dropped_and_damage_before_it_is_reported() {
    let w = World::shared(":");
    w.sh("echo synced > A/first; sync A/first; echo unsynced > A/second");
    w.kill_daemon("A");
    let journal = w.state_dir("A").join("journal");
    w.sh(&format!("sed -i s/unsynced/xxxxxxxx/ {}", journal.display()));
    w.sh("section commit status A");
    assert_eq!((w.read("A/first"), w.read("A/second")), ("synced\n".to_owned(), String::new()));

    w.sh(&format!("section fs detach A; sed -i s/synced/xxxxxx/ {}", journal.display()));
    w.error("section fs attach p A", 1, "corrupt_local_state");
    w.sh(&format!("sed -i 0,/xxxxxx/s//synced/ {}; section fs attach p A; grep synced A/first", journal.display()));
}

/// The image is copied without a sync, so the copy holds only what was forced to the disk.
#[test]
fn commits_and_fsynced_files_survive_power_loss() {
    let w = World::embedded();
    w.sh("truncate -s 128M disk; mkfs.ext4 -q disk; mount -o loop,commit=300 disk home; seq 900000 > big");
    w.sh("section agent login alice; section fs create p; section fs attach p A; mkdir A/d; cp big A/d/big; echo 1 > A/d/small");
    w.sh("section commit apply A -m kept; cp big A/big; echo 2 > A/small; sync A/big A/small; cp disk after");
    w.kill_daemon("A");
    w.sh("umount -l A home; mount -o loop after home");
    assert_eq!(w.dirty("A"), ["create big", "create small"]);
    w.sh(&format!(
        "cmp big A/big; cmp big A/d/big; cmp big {SOURCE}/d/big; section fs events p; section commit apply A -m next"
    ));
    w.assert_same("A", SOURCE);
}

#[test]
fn a_mount_that_was_unmounted_while_in_use_comes_back() {
    let w = with_work();
    w.sh("exec 3< A/f; umount -l A; section fs attach p A");
    w.assert_same("A", "expected");
}

#[test]
fn a_large_file_is_set_against_its_recorded_size_after_a_crash() {
    let w = World::shared(":");
    w.sh("seq 100000 > A/short; seq 100000 > A/long; sync A/short A/long");
    let data = w.state_dir("A").join("data").display().to_string();
    w.kill_daemon("A");
    w.sh(&format!("truncate -s 9 {data}/0; echo stale >> {data}/1; section commit status A; echo more >> A/short"));
    assert_eq!(w.sh("fallocate -l 1M A/long; grep -ac stale A/long || true"), "0");
    w.kill_daemon("A");
    assert_eq!(w.error("section commit apply A -m short", 1, "incomplete_file")["details"]["path"], "short");
}

#[test]
fn large_files_outlive_a_journal_that_is_moved_aside() {
    let w = World::shared(":");
    let state = w.state_dir("A").display().to_string();
    w.sh(&format!(
        "seq 100000 | tee big > A/big; section fs detach A; mv {state}/journal aside; section fs attach p A"
    ));
    w.sh(&format!("truncate -s 1M A/hole; cmp -n 1M A/hole /dev/zero; cmp big {state}.orphaned-*/0"));
}

/// While this lives, some of the system calls that the daemon of `A` makes on one file fail.
struct Fault(Child);

impl Fault {
    /// `how` is in the syntax of strace's `--inject`.
    fn inject(w: &World, file: &Path, calls: &str, how: &str) -> Self {
        let (daemon, mut strace) = (w.daemon("A"), Command::new("strace"));
        strace.args(["-fqq", "-o", "/dev/null", "-p", &daemon.to_string(), "-P"]).arg(file);
        let fault =
            Self(strace.arg(format!("--trace={calls}")).arg(format!("--inject={calls}:{how}")).spawn().unwrap());
        eventually("strace to attach to every thread", || {
            let mut threads = std::fs::read_dir(format!("/proc/{daemon}/task")).unwrap().flatten();
            threads.all(|it| {
                !std::fs::read_to_string(it.path().join("status")).unwrap_or_default().contains("TracerPid:\t0\n")
            })
        });
        fault
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        let _ = kill(Pid::from_raw(self.0.id() as i32), Signal::SIGTERM);
        let _ = self.0.wait();
    }
}

const SYNCS: &str = "fsync,fdatasync";

#[test]
fn no_fsync_succeeds_before_the_name_of_its_file_is_on_the_disk() {
    let w = World::shared(":");
    w.sh("seq 100000 | tee A/one > A/two");
    let fault = Fault::inject(&w, &w.state_dir("A").join("data"), SYNCS, "error=EIO:delay_enter=200ms");
    let both = "(sync A/one || echo failed) & (sync A/two || echo failed) & wait";
    assert_eq!(w.sh(both), "failed\nfailed");
    w.fails("sync A/one");
    drop(fault);
    w.sh("sync A/one A/two; section commit apply A -m whole");
}

#[test]
fn a_large_file_whose_sync_failed_stays_failed_until_it_is_replaced() {
    let w = World::shared(":");
    w.sh("seq 100000 | tee big > A/big");
    let fault = Fault::inject(&w, &w.state_dir("A").join("data/0"), SYNCS, "error=EIO");
    w.fails("sync A/big");
    drop(fault);
    // These push the file's descriptor out of the daemon's cache.
    w.sh("for i in $(seq 200); do truncate -s 1M A/other$i; done; sync A/other1; rm A/other*");
    assert!(w.fails("sync A/big").contains("Input/output error"));
    w.kill_daemon("A");
    w.error("section commit apply A -m doubtful", 1, "incomplete_file");
    w.sh("cp big A/big; sync A/big; section commit apply A -m whole");
}

#[test]
fn after_a_failed_sync_the_journal_is_written_again_or_keeps_failing() {
    let w = World::shared(":");
    let journal = w.state_dir("A").join("journal");
    w.sh("echo precious > A/f");
    let fault = Fault::inject(&w, &journal, SYNCS, "error=EIO");
    w.fails("sync A/f");
    drop(fault);

    let fault = Fault::inject(&w, &journal, "pwrite64", "error=ENOSPC");
    assert!(w.fails("sync A/f").contains("No space left"));
    drop(fault);

    // This is what the daemon reads once the kernel has dropped a page that it could not write.
    let at = w.sh(&format!("grep -abo precious {} | cut -d: -f1", journal.display()));
    let put = |text| format!("printf {text} | dd of={} bs=1 seek={at} conv=notrunc status=none", journal.display());
    w.sh(&put("stale"));
    assert!(w.fails("sync A/f").contains("Input/output error"));
    w.sh(&format!("{}; sync A/f", put("precious")));
}

#[test]
fn no_fsync_succeeds_before_a_rewritten_journal_has_its_name_on_the_disk() {
    let w = World::shared(":");
    let inode = || w.sh(&format!("stat -c %i {}/journal", w.state_dir("A").display()));
    let (before, fault) = (inode(), Fault::inject(&w, &w.state_dir("A"), SYNCS, "error=EIO"));
    w.sh("for i in $(seq 12); do head -c 100k /dev/zero > A/churn; done");
    eventually("a checkpoint", || inode() != before);
    w.fails("echo new > A/f; sync A/f");
    drop(fault);
    w.sh("sync A/f");
}

#[test]
fn a_change_that_the_journal_does_not_take_is_an_error_and_the_work_stays_in_reach() {
    let w = World::shared("touch a b c");
    w.sh("echo work > A/work");
    let changes = [
        ("mkdir A/new", "test -d A/new"),
        ("mv A/a A/moved", "test -e A/moved -a ! -e A/a"),
        ("rm A/b", "test ! -e A/b"),
        ("chmod +x A/c", "test -x A/c"),
    ];
    for (round, (change, shows)) in changes.into_iter().enumerate() {
        let fault = Fault::inject(&w, &w.state_dir("A").join("journal"), "pwrite64", "error=EIO");
        assert!(w.fails(change).contains("Input/output error"), "{change}");
        w.fails("touch A/refused");
        assert!(w.dirty("A").contains(&"create work".to_owned()));
        w.sh(&format!(
            "section fs export out{round} --from A; grep work out{round}/work; cd A; section diff | grep +work"
        ));
        eventually("the kernel to agree with the table", || w.run(shows).status.success());
        drop(fault);
        w.sh("sync A");
    }
    w.kill_daemon("A");
    assert_eq!(w.dirty("A"), ["delete a", "delete b", "update c", "create moved", "create new", "create work"]);
}

#[test]
fn a_disk_too_full_for_the_journal_is_cleared_from_inside_the_mount() {
    let w = World::embedded();
    w.sh("mount -t tmpfs -o size=24m none home");
    let w = w.seeded("mkdir d; cd d; seq -f %0200g 4000 | xargs touch").attached();
    // Working out what the moved directory holds takes more of the journal than is set aside.
    w.sh("head -c 8M /dev/zero > A/big; mv A/d A/e; cat /dev/zero > home/filler || :");
    assert_eq!(w.dirty("A").len(), 8003);
    w.fails("touch A/refused");
    assert!(w.fails("rm A/big").contains("No space left"));
    eventually("room to write", || w.run("echo again > A/f").status.success());
    w.kill_daemon("A");
    w.sh("section commit status A > /dev/null; test ! -e A/big; grep again A/f; test $(ls A/e | wc -l) = 4000");
}

/// Before Linux 6.16, `munmap` only starts the delivery of what was stored.
fn munmap_waits() -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse::<u32>().unwrap());
    (numbers.next().unwrap(), numbers.next().unwrap()) >= (6, 16)
}

#[test]
fn stores_to_a_mapping_survive_the_daemon_after_msync_or_a_later_close() {
    const SIZE: usize = 16 << 20;
    let w = World::shared(":");
    for ending in ["msync", "close", "munmap"] {
        let path = w.path(&format!("A/{ending}"));
        let file = std::fs::File::options().read(true).write(true).create_new(true).open(&path).unwrap();
        file.set_len(SIZE as u64).unwrap();
        // SAFETY: nothing else changes the file while it is mapped.
        let mut mapped = unsafe { memmap2::MmapMut::map_mut(&file) }.unwrap();
        drop(file);
        mapped.fill(7);
        let (daemon, close_again) = (w.daemon("A"), || drop(std::fs::File::open(&path).unwrap()));
        match ending {
            "msync" => mapped.flush().unwrap(),
            "close" => close_again(),
            _ => {
                drop(mapped);
                if !munmap_waits() {
                    close_again();
                }
            }
        }
        kill(daemon, Signal::SIGKILL).unwrap();
        w.sh("section commit status A");
        assert!(std::fs::read(&path).unwrap() == vec![7; SIZE], "after {ending}");
    }
}

#[test]
fn work_is_exported_from_a_full_disk_after_the_daemon_has_died() {
    let w = World::embedded();
    w.sh("mount -t tmpfs -o size=8m none home");
    let w = w.seeded(":").attached();
    w.sh("echo work > A/f; cat /dev/zero > home/filler || :");
    w.kill_daemon("A");
    w.sh("section fs export out --from p; grep work out/f");
}
