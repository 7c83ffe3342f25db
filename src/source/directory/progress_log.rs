//! Notes which changes of a commit have been made, for whoever has to finish it.
//!
//! Content alone cannot tell a file that was never written from one that a person has since removed or put back.
//! The log is not synced, so after a restart of the machine it could be ahead of the files, and it no longer counts.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};

use super::Directory;
use crate::base::beneath::Dir;
use crate::base::disk::if_exists;
use crate::base::ids::CommitId;
use crate::base::path::split;

pub(crate) const KEY: &str = "cache/written";
const VERSION: &str = "SECTWRT1";

#[derive(Default)]
pub(super) struct ProgressLog {
    file: Option<File>,
    /// These are positions in the commit's list of changes.
    made_earlier: HashSet<usize>,
}

impl ProgressLog {
    /// A commit can do without its log, as on a full disk.
    pub(super) fn open(source: &Directory, commit: CommitId, is_retry: bool) -> Self {
        let (dir, name) = split(KEY);
        let opened = source.in_records(KEY, |records| Self::open_in(&records.make_dirs(dir)?, name, commit, is_retry));
        opened.inspect_err(|error| tracing::debug!("no log of what is written: {error}")).unwrap_or_default()
    }

    fn open_in(dir: &Dir, name: &str, commit: CommitId, is_retry: bool) -> io::Result<Self> {
        let header = format!("{VERSION} {commit} {}", fs::read_to_string("/proc/sys/kernel/random/boot_id")?);
        let mut bytes = Vec::new();
        if is_retry && let Some(mut earlier) = if_exists(dir.file(name))? {
            earlier.read_to_end(&mut bytes)?;
        }
        let positions = bytes.strip_prefix(header.as_bytes()).unwrap_or_default().as_chunks::<4>().0;
        dir.unlink(name)?;
        let mut file = dir.create(name, 0o666)?;
        file.write_all(&[header.as_bytes(), positions.as_flattened()].concat())?;
        let made_earlier = positions.iter().map(|position| u32::from_le_bytes(*position) as usize).collect();
        Ok(Self { file: Some(file), made_earlier })
    }

    pub(crate) fn was_made(&self, position: usize) -> bool {
        self.made_earlier.contains(&position)
    }

    pub(super) fn note(&self, position: usize) {
        if let Some(mut file) = self.file.as_ref() {
            // A change that is not in the log is judged by its content.
            let _ = file.write_all(&(position as u32).to_le_bytes());
        }
    }
}
