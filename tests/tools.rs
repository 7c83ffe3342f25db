//! Real tools in a mount, as root and as an ordinary user.

use crate::support::*;

fn use_tools(w: &World, as_user: &str) {
    w.sh(&format!("cp {BINARY} {}/../tests/support/tools.sh .; chmod 777 .", env!("CARGO_MANIFEST_DIR")));
    w.sh(if as_user.is_empty() { "login alice" } else { "login alice; chown -R 65534 home" });
    // The toolchain may lie in a home that the user cannot enter.
    let toolchain = "mkdir rust; mount --bind $(rustc --print sysroot) rust";
    let said = w.sh(&format!(
        "unshare -m bash -euc '{toolchain}; mkdir dev; mount -t tmpfs none dev; mknod -m 666 dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse
         {as_user} env -u CARGO_HOME -u CARGO_TARGET_DIR HOME=$PWD/user PATH=$PWD:$PWD/rust/bin:/usr/bin:/bin:$PATH bash tools.sh'"
    ));
    let results: Vec<&str> = said.lines().filter_map(|line| line.strip_prefix("result: ")).collect();
    assert_eq!(
        results,
        ["filemode true", "npm 42", "cargo Hello, world!", "venv True", "wal 400 ok", "committed 0"],
        "{said}"
    );
}

#[test]
fn tools_work_as_root() {
    use_tools(&World::new(), "");
}

#[test]
fn tools_work_as_an_ordinary_user() {
    use_tools(&World::new(), "setpriv --reuid 65534 --regid 65534 --clear-groups");
}

#[test]
fn another_user_cannot_enter_a_mount() {
    let w = World::shared("echo 1 > f");
    let as_other = "setpriv --reuid 65534 --regid 65534 --clear-groups";
    w.sh(&format!("chmod 755 .; {as_other} cat seed/f"));
    assert!(w.fails(&format!("{as_other} cat A/f")).contains("Permission denied"));
    assert!(w.fails(&format!("{as_other} ls home")).contains("Permission denied"));
    let connect = format!(
        "/usr/bin/python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"{}/socket\")'",
        w.state_dir("A").display()
    );
    assert!(w.fails(&format!("{connect}; chmod 755 home; {as_other} {connect}")).contains("Permission denied"));
    assert_eq!(w.sh("stat -c %a home/installations/* | sort -u"), "600");
    assert_eq!(w.sh(&format!("section fs attach p A --allow-other > said; {as_other} cat A/f")), "1");
}
