//! The working copy that the server offers, and the paths that a model types for it.

use std::path::Path;

use section::client::home::Home;
use section::client::mounts::MountRecord;
use section::{Code, Error, RepoPath, Result};
use section_mountd::Handle;

pub(super) struct ServedCopy {
    pub(super) home: Home,
    pub(super) copy: MountRecord,
}

impl ServedCopy {
    /// Nothing is held between calls, so the working copy can be attached and detached meanwhile.
    pub(super) fn open(&self) -> Result<Handle> {
        let gone = || Error::new(Code::NotAttached, "the working copy is gone").next("start the server again");
        let mut now = MountRecord::load(&self.copy.state_dir(&self.home))?.ok_or_else(gone)?;
        if let Some(room) = self.copy.room.as_ref().filter(|room| now.room.as_ref() != Some(room)) {
            if now.attached {
                return Err(Error::new(
                    Code::AudienceClosed,
                    format!("the working copy is attached outside room `{room}`"),
                )
                .next("detach it, or attach it with the same `--room`"));
            }
            now.room = Some(room.clone());
        }
        Handle::open(&self.home, &now)
    }

    /// A path starts at the FS's root, or is absolute and lies within where the working copy is attached.
    pub(super) fn path(&self, typed: &str) -> Result<RepoPath> {
        let root = self.copy.local_root.to_str().filter(|root| !root.is_empty());
        let inside = root.and_then(|root| Path::new(typed).strip_prefix(root).ok()?.to_str()).unwrap_or(typed);
        if inside.starts_with('/') && inside != "/" {
            return inside.parse();
        }
        inside.split('/').filter(|name| !matches!(*name, "" | ".")).collect::<Vec<_>>().join("/").parse()
    }
}
