//! What the kernel has mounted and who is using it; taking a mount down, as root or through `fusermount3`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::errno::Errno;
use nix::mount::{MntFlags, umount2};
use nix::sys::statfs::{FUSE_SUPER_MAGIC, statfs};
use section::base::error::Context;
use section::{Code, Error, Result};

pub(crate) fn unusable(root: &Path, why: impl std::fmt::Display) -> Error {
    Error::invalid(format!("{} cannot be a working copy: {why}", root.display()))
        .with("local_root", root.to_string_lossy())
        .next("name a new or empty directory elsewhere")
}

/// Makes the directory if need be, and checks that it is empty.
pub(crate) fn prepare(root: &Path) -> Result<()> {
    match fs::create_dir_all(root).and_then(|()| fs::read_dir(root)).map(|mut entries| entries.next()) {
        Ok(None) => Ok(()),
        Ok(Some(_)) => Err(unusable(root, "it holds files, which a mount would hide")),
        Err(_) if root.symlink_metadata().is_ok_and(|found| !found.is_dir()) => {
            Err(unusable(root, "it is not a directory"))
        }
        Err(cause) => Err(unusable(root, cause)),
    }
}

/// Returns whether the FUSE mount here has lost its daemon. `stat` could be answered from the cache; `statfs` never is.
fn is_dead(root: &Path) -> bool {
    matches!(statfs(root), Err(Errno::ENOTCONN | Errno::ECONNABORTED))
}

pub(crate) fn is_fuse(root: &Path) -> bool {
    statfs(root).is_ok_and(|found| found.filesystem_type() == FUSE_SUPER_MAGIC)
}

/// Takes the mount out of the tree at once. It ends when its last user leaves.
pub(crate) fn unmount_lazily(root: &Path) -> Result<()> {
    let failed = |cause: &dyn std::fmt::Display| {
        Error::new(Code::MountFailed, format!("{} cannot be unmounted: {cause}", root.display()))
    };
    match umount2(root, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW) {
        Err(Errno::EPERM) => {
            let output =
                Command::new("fusermount3").arg("-uz").arg(root).current_dir("/").stdin(Stdio::null()).output();
            let output = output.doing("running fusermount3")?;
            if output.status.success() { Ok(()) } else { Err(failed(&String::from_utf8_lossy(&output.stderr).trim())) }
        }
        other => other.map_err(|cause| failed(&cause)),
    }
}

pub(crate) fn clear_dead(root: &Path) -> Result<()> {
    while is_dead(root) {
        unmount_lazily(root)?;
    }
    Ok(())
}

/// Lists the processes that could still write beneath `root`, by a descriptor or a shared mapping.
pub(crate) fn writers(root: &Path) -> Vec<u32> {
    let prefix = format!("{}/", root.display());
    let writes = |process: &Path| {
        // The mode of a link in `fd` shows how the file was opened.
        let is_for_writing = |link: &Path| link.symlink_metadata().is_ok_and(|it| !it.permissions().readonly());
        let mut links = fs::read_dir(process.join("fd")).into_iter().flatten().flatten().map(|entry| entry.path());
        let is_shared =
            |line: &str| line.split(' ').nth(1).is_some_and(|rights| rights.contains('w') && rights.ends_with('s'));
        links.any(|link| fs::read_link(&link).is_ok_and(|file| file.starts_with(root)) && is_for_writing(&link))
            || fs::read_to_string(process.join("maps"))
                .is_ok_and(|maps| maps.lines().any(|line| line.contains(&prefix) && is_shared(line)))
    };
    let mut pids = Vec::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Ok(pid) = entry.file_name().to_string_lossy().parse()
            && writes(&entry.path())
        {
            pids.push(pid);
        }
    }
    pids
}

/// Ends a mount's connection from outside. A daemon killed while it waited on the kernel cannot finish dying until then.
pub(crate) fn abort(root: &Path) -> Result<()> {
    if umount2(root, MntFlags::MNT_FORCE | MntFlags::MNT_DETACH).is_ok() {
        return Ok(());
    }
    let Some((_, minor)) = mounted()?.into_iter().rfind(|(point, _)| point == root) else { return Ok(()) };
    let switch = format!("/sys/fs/fuse/connections/{minor}/abort");
    fs::write(&switch, "1").at(&switch)
}

/// Lists every Section mount in this namespace, of any home, with the number of its connection.
pub fn mounted() -> Result<Vec<(PathBuf, String)>> {
    let table = fs::read("/proc/self/mountinfo").at("/proc/self/mountinfo")?;
    let read = |line: &str| {
        let fields: Vec<&str> = line.split(' ').collect();
        let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
        let mut point = fields.get(4)?.to_string();
        for (code, plain) in escapes {
            point = point.replace(code, plain);
        }
        Some((point.into(), fields[2].strip_prefix("0:")?.to_owned()))
    };
    Ok(String::from_utf8_lossy(&table)
        .lines()
        .filter(|line| line.contains(" - fuse.section "))
        .filter_map(read)
        .collect())
}
