//! What the sandbox sees of the host's files: all of them read-only, less what is private or Section's own.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use section::Result;
use section::base::error::Context;

enum Layer {
    Host {
        source: PathBuf,
        writable: bool,
    },
    Symlink(PathBuf),
    /// This is empty and writable, and is gone afterwards.
    Private,
    Hidden,
    /// This holds the bubblewrap option that makes it.
    Special(&'static str),
}

pub(crate) struct View {
    /// These are in the order of their paths, so a layer lies over those of the directories above it.
    layers: BTreeMap<PathBuf, Layer>,
    hidden: Vec<PathBuf>,
}

impl View {
    pub(crate) fn of_host(home: &Path, hidden: Vec<PathBuf>) -> Result<Self> {
        let mut view = Self { layers: BTreeMap::new(), hidden };
        for entry in std::fs::read_dir("/").at("/")? {
            let path = entry.at("/")?.path();
            let layer = path.read_link().map_or(Layer::Host { source: path.clone(), writable: false }, Layer::Symlink);
            view.layers.insert(path, layer);
        }
        // HOME may have been pointed elsewhere, and the account's own home holds its secrets all the same.
        let account = nix::unistd::User::from_uid(nix::unistd::getuid()).ok().flatten().map(|user| user.dir);
        let private = ["/tmp", "/var/tmp", "/run"]
            .map(PathBuf::from)
            .into_iter()
            .chain(account.filter(|dir| dir.starts_with("/root") || dir.starts_with("/home")));
        view.layers.extend(
            private.filter_map(|dir| dir.canonicalize().ok()).chain([home.to_owned()]).map(|dir| (dir, Layer::Private)),
        );
        view.layers.extend([("/dev".into(), Layer::Special("--dev")), ("/proc".into(), Layer::Special("--proc"))]);
        view.layers.extend(view.hidden.iter().map(|path| (path.clone(), Layer::Hidden)));
        if let Ok(resolver) = Path::new("/etc/resolv.conf").canonicalize() {
            view.show(&resolver, &resolver, false);
        }
        Ok(view)
    }

    pub(crate) fn hides(&self, path: &Path) -> bool {
        self.hidden.iter().any(|hidden| path.starts_with(hidden))
    }

    pub(crate) fn hides_part_of(&self, path: &Path) -> bool {
        self.hidden.iter().any(|hidden| hidden.starts_with(path))
    }

    pub(crate) fn shows_parent_from_host(&self, path: &Path) -> bool {
        let nearest = path.ancestors().skip(1).find_map(|above| self.layers.get_key_value(above));
        matches!(nearest, Some((at, Layer::Host { source, .. })) if at == source)
    }

    pub(crate) fn show(&mut self, source: &Path, at: &Path, writable: bool) {
        self.layers.insert(at.to_owned(), Layer::Host { source: source.to_owned(), writable });
    }

    pub(super) fn arguments(&self) -> Vec<OsString> {
        let (mut words, mut read_only) = (Vec::<OsString>::new(), vec![Path::new("/")]);
        let mut add = |option: &str, paths: &[&Path]| {
            words.extend([option.into()].into_iter().chain(paths.iter().map(OsString::from)))
        };
        // The layers that lie beneath the one at hand, each with where on the host its files are.
        let mut beneath: Vec<(&Path, Option<&Path>)> = Vec::new();
        for (path, layer) in &self.layers {
            beneath.retain(|(above, _)| path.starts_with(above));
            let shows_host = beneath.last().is_some_and(|(above, source)| Some(*above) == *source);
            let mut source = None;
            match layer {
                Layer::Host { source, writable: false } if shows_host && source == path => continue,
                Layer::Host { source: from, writable } => {
                    add(if *writable { "--bind" } else { "--ro-bind" }, &[from, path]);
                    source = Some(from.as_path());
                }
                Layer::Symlink(target) => {
                    add("--symlink", &[target, path]);
                    source = Some(path);
                }
                Layer::Private => add("--tmpfs", &[path]),
                Layer::Special(option) => add(option, &[path]),
                Layer::Hidden if !shows_host => continue,
                Layer::Hidden => match path.metadata() {
                    Err(error)
                        if matches!(
                            error.kind(),
                            std::io::ErrorKind::NotFound | std::io::ErrorKind::PermissionDenied
                        ) =>
                    {
                        continue;
                    }
                    Ok(found) if !found.is_dir() => add("--ro-bind", &[Path::new("/dev/null"), path]),
                    _ => {
                        add("--tmpfs", &[path]);
                        read_only.push(path);
                    }
                },
            }
            beneath.push((path, source));
        }
        for path in read_only {
            add("--remount-ro", &[path]);
        }
        words
    }
}
