//! Other people's suites, on a mount.

use std::collections::BTreeSet;

use crate::support::*;

/// Runs `command` in the mount, while another agent's commits keep arriving in it and its own keep leaving.
fn beside_commits_and_syncs(w: &World, command: &str) {
    let mut suite = std::process::Command::new("timeout");
    suite.args(["7200", "sh", "-c", &format!("{command} > ../said 2>&1")]).current_dir(w.path("A"));
    let (mut suite, mut landed) = (suite.spawn().unwrap(), 0);
    let status = loop {
        if let Some(status) = suite.try_wait().unwrap() {
            break status;
        }
        // A file that shrinks while it is staged refuses the commit.
        let round = "date +%N > B/other; section commit apply B -m other --sync; section fs sync A; sleep 0.2
                     section commit apply A -m own --sync --json > own || grep -E 'mount_busy|empty_commit' own";
        landed += usize::from(w.sh(round).lines().last().is_some_and(|line| !line.contains("error")));
    };
    assert!(status.success() && landed > 0, "{landed} commits: {}", w.read("said"));
    w.sh("touch A/last; section commit apply A -m last --sync; section fs verify p");
    w.assert_same("A", SOURCE);
    println!("{landed} commits meanwhile: {}", w.read("said").lines().last().unwrap_or_default());
}

#[test]
fn pjdfstest_passes_every_case_that_ext4_passes() {
    let w = World::with_fs(":");
    w.sh("chmod 755 .; section fs attach p A --allow-other; truncate -s 64M disk; mkfs.ext4 -q -I 256 disk; mkdir ext4; mount -o loop disk ext4
          printf '[features]\\n[settings]\\nnaptime = 0.02\\n[dummy_auth]\\nentries = [[\"nobody\", \"nogroup\"], [\"daemon\", \"daemon\"]]' > config.toml");
    let [ours, disks] =
        ["A", "ext4"].map(|dir| w.sh(&format!("NO_COLOR=1 pjdfstest -c config.toml -p $PWD/{dir} || :")));
    let passed = |said: &str| {
        said.lines().filter_map(|line| Some(line.strip_suffix(" ok")?.trim().to_owned())).collect::<BTreeSet<_>>()
    };
    let failed: Vec<String> = passed(&disks).difference(&passed(&ours)).cloned().collect();
    // The suite skips this one on any FUSE mount, because the C library does not know its limit on links.
    let (unknown_limit, skipped) = ("link::link_count_max", "Cannot get value for LINK_MAX");
    assert!(
        passed(&disks).len() > 300 && failed == [unknown_limit] && ours.contains(skipped),
        "{failed:?}\n{}",
        ours.lines().filter(|line| !line.ends_with(" ok")).collect::<Vec<_>>().join("\n")
    );
    println!("{} cases pass on ext4, and {} on the mount", passed(&disks).len(), passed(&ours).len());
}

#[test]
fn fsx_runs_clean_beside_commits_and_syncs() {
    let w = World::shared(":");
    let operations = "close_open posix_fallocate punch_hole sendfile posix_fadvise copy_file_range";
    w.sh(&format!("(echo 'flen = 600000'; echo [weights]; printf '%s = 1\\n' {operations}) > fsx.toml"));
    let (count, seed) = (amount("SECTION_FSX_OPERATIONS", 10_000), amount("SECTION_SEED", 1));
    // fsx never unmaps what it has read through a mapping, so one long run slows down without end, on any filesystem.
    let each = 5000;
    let round = format!("fsx -f ../fsx.toml -N {each} -S $(({seed} + round)) -P .. file");
    beside_commits_and_syncs(&w, &format!("for round in $(seq {}); do {round} || exit; done", count / each));
}

#[test]
fn fio_reads_back_what_it_wrote_beside_commits_and_syncs() {
    let (w, megabytes) = (World::shared(":"), amount("SECTION_FIO_MB", 8));
    let jobs = "--name=plain --ioengine=psync --fsync=64 --name=mapped --ioengine=mmap --name=direct --ioengine=psync --direct=1";
    let checks = "--verify=crc32c --verify_fatal=1 --verify_state_save=0 --verify_backlog=512";
    beside_commits_and_syncs(
        &w,
        &format!("fio --size={megabytes}m --loops=3 --rw=randwrite --bsrange=4k-64k {checks} {jobs}"),
    );
}
