//! Hears which paths changed, so that a status need not look at the others. Any doubt means a whole scan.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use parking_lot::Mutex;

use crate::RepoPath;
use crate::base::disk;

const MOST_PATHS: usize = 100_000;

pub(super) struct Watch {
    /// This is `None` once the system has refused a watch.
    watcher: Option<RecommendedWatcher>,
    /// This is `None` if something may have been missed.
    heard: Arc<Mutex<Option<HashSet<RepoPath>>>>,
    /// A file made here is heard of after all that happened before it.
    echo_dir: PathBuf,
    echoes: Receiver<PathBuf>,
}

impl Watch {
    pub(super) fn start(root: &Path, state_dir: &Path) -> Self {
        let (heard, (echo, echoes)) =
            (Arc::<Mutex<Option<HashSet<RepoPath>>>>::default(), crossbeam_channel::unbounded());
        let (root, shared) = (root.to_owned(), heard.clone());
        let note = move |event: notify::Result<notify::Event>| {
            let mut heard = shared.lock();
            let Some(event) = event.ok().filter(|event| !event.need_rescan()) else { return *heard = None };
            for path in event.paths {
                let Ok(inside) = path.strip_prefix(&root) else {
                    let _ = echo.send(path);
                    continue;
                };
                // A name that is not UTF-8 still leads the scan to its directory.
                let inside = RepoPath::lossy(inside.as_os_str().as_bytes());
                if let Some(paths) = &mut *heard {
                    paths.insert(inside);
                }
                heard.take_if(|heard| heard.len() > MOST_PATHS);
            }
        };
        let config = notify::Config::default().with_event_kinds(EventKindMask::CORE | EventKindMask::ACCESS_CLOSE);
        let echo_dir = state_dir.join("echo");
        let watcher =
            disk::create_private_dir(&echo_dir).ok().and_then(|()| RecommendedWatcher::new(note, config).ok());
        let mut watch = Self { watcher, heard, echo_dir: echo_dir.clone(), echoes };
        watch.add(&echo_dir);
        watch
    }

    pub(super) fn add(&mut self, dir: &Path) {
        match self.watcher.as_mut().map(|watcher| watcher.watch(dir, RecursiveMode::NonRecursive)) {
            Some(Err(error)) if matches!(error.kind, notify::ErrorKind::MaxFilesWatch) => {
                tracing::warn!("each status will scan the whole directory: {error}");
                self.watcher = None;
            }
            Some(Err(_)) => self.distrust(),
            _ => {}
        }
    }

    pub(crate) fn distrust(&self) {
        *self.heard.lock() = None;
    }

    /// Gives every path that changed since the last call, if that is known.
    pub(super) fn heard(&self) -> Option<HashSet<RepoPath>> {
        self.watcher.as_ref()?;
        let deadline = Instant::now() + Duration::from_secs(1);
        let caught_up = tempfile::NamedTempFile::new_in(&self.echo_dir).is_ok_and(|file| {
            std::iter::from_fn(|| self.echoes.recv_deadline(deadline).ok()).any(|path| path == file.path())
        });
        let heard = self.heard.lock().replace(HashSet::new());
        if caught_up { heard } else { None }
    }
}
