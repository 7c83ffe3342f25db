//! Finds what the programs on the PATH need from a home that is otherwise hidden.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// What an installation prefix holds besides settings and logins.
const PARTS: [&str; 12] = [
    "bin",
    "include",
    "installs",
    "lib",
    "lib64",
    "libexec",
    "plugins",
    "pyvenv.cfg",
    "share",
    "shims",
    "version",
    "versions",
];

/// Returns what goes with a directory of programs.
fn installation(programs: &Path, home: &Path) -> Vec<PathBuf> {
    let prefix = if programs.ends_with("bin") || programs.ends_with("shims") { programs.parent() } else { None };
    match prefix {
        // The rest of these holds the data of every application.
        Some(prefix) if prefix == home.join(".local") => vec![programs.to_owned(), prefix.join("lib")],
        Some(prefix) if prefix != home => PARTS.map(|part| prefix.join(part)).into(),
        _ if programs.ends_with(".bin") => programs.parent().map(Path::to_owned).into_iter().collect(),
        _ => vec![programs.to_owned()],
    }
}

/// `is_hidden` names what must stay out of sight, and with it any link that an agent could have planted.
pub(crate) fn find(home: &Path, is_hidden: impl Fn(&Path) -> bool) -> BTreeSet<PathBuf> {
    let is_private =
        |path: &Path| [home, Path::new("/tmp"), Path::new("/run")].iter().any(|area| path.starts_with(area));
    let may_show = |path: &PathBuf| {
        !is_hidden(path) && path.canonicalize().is_ok_and(|real| !is_hidden(&real) && !home.starts_with(&real))
    };
    let mut found =
        BTreeSet::from([std::env::var_os("RUSTUP_HOME").map_or_else(|| home.join(".rustup"), PathBuf::from)]);
    let path = std::env::var_os("PATH").unwrap_or_default();
    for programs in std::env::split_paths(&path).filter(|dir| is_private(dir)).filter(may_show) {
        found.extend(installation(&programs, home));
        let links = programs
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .filter(|it| it.file_type().is_ok_and(|it| it.is_symlink()));
        for real in links.filter_map(|link| link.path().canonicalize().ok()) {
            let package = real.ancestors().find(|dir| dir.ends_with("node_modules")).map(|dir| vec![dir.to_owned()]);
            let beside = real.parent().filter(|dir| dir.ends_with("bin")).map(|dir| installation(dir, home));
            found.extend(package.or(beside).unwrap_or_else(|| vec![real]));
        }
    }
    found.retain(|path| is_private(path) && may_show(path));
    found
}
