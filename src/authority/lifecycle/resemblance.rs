//! Tells whether a directory could be a project, which holds no marker and may have been edited since its last commit.

use std::path::Path;

use nix::sys::stat::SFlag;

use crate::api::ListDirs;
use crate::authority::{Context, Handler};
use crate::base::beneath::{Dir, file_type};
use crate::base::error::Context as _;
use crate::base::hash::Hash;
use crate::base::ids::FsId;
use crate::store::Entry;
use crate::{RepoPath, Result};

const FILES: usize = 500;
/// Above this size, a file of the same size counts as the same without being read.
const HASHED_BYTES: u64 = 1 << 20;
/// A project with fewer files than this may well have had them all edited.
const TOO_MANY_TO_EDIT: usize = 4;

/// The files of the head that lie nearest to its root.
pub(super) struct Sample(Vec<SampledFile>);

struct SampledFile {
    path: RepoPath,
    size: u64,
    hash: Hash,
}

impl SampledFile {
    /// Gives `None` unless a regular file is at its path.
    fn size_in(&self, root: &Dir) -> Option<u64> {
        let stat = root.dir(self.path.parent().as_str()).ok()?.stat(self.path.name().as_bytes()).ok()??;
        (file_type(&stat) == SFlag::S_IFREG).then_some(stat.st_size as u64)
    }

    fn is_unchanged_in(&self, root: &Dir) -> bool {
        let has_hash = || root.file(self.path.as_str()).and_then(Hash::of_reader).is_ok_and(|it| it.0 == self.hash);
        self.size_in(root) == Some(self.size) && (self.size > HASHED_BYTES || has_hash())
    }
}

impl Sample {
    pub(super) fn of_head(cx: &Context<'_>, fs: FsId) -> Result<Self> {
        let Some(commit) = cx.control().read(|tx| tx.fs(fs))?.head else { return Ok(Self(Vec::new())) };
        let (dirs, more) = (vec![RepoPath::root()], 4 * FILES as u64);
        let mut files = Vec::new();
        for dir in (ListDirs { fs, commit, dirs, more, whole: false, only_small: false, after: None }).run(cx)? {
            for (name, entry) in dir.entries {
                if let Entry::File { hash, size, .. } = entry {
                    files.push(SampledFile { path: dir.path.join(&name), size, hash });
                }
            }
        }
        files.truncate(FILES);
        Ok(Self(files))
    }

    /// Gives the reason that `dir` plainly is not the project, if there is one.
    pub(super) fn mismatch(&self, dir: &Path) -> Result<Option<String>> {
        let (root, all) = (Dir::open(dir).at(dir)?, self.0.len());
        let present = self.0.iter().filter(|file| file.size_in(&root).is_some()).count();
        if present * 2 < all {
            return Ok(Some(format!("it lacks {} of the {all} committed files that were looked for", all - present)));
        }
        // Projects of one kind have the same names, such as `README.md` and `src/main.rs`.
        if all >= TOO_MANY_TO_EDIT && !self.0.iter().any(|file| file.size > 0 && file.is_unchanged_in(&root)) {
            let has_content = self.0.iter().any(|file| file.size > 0);
            return Ok(has_content.then(|| "none of its files is as it was committed".to_owned()));
        }
        Ok(None)
    }
}
