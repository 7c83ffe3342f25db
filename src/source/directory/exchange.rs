//! Replaces and removes files in a directory that other programs use, without losing what they write.
//!
//! A file is never overwritten or unlinked at its own name, since an edit could come between a check and that step.
//! It is moved to a temporary name first and looked at there. Backing directories and copy mode both work this way.

use std::io;

use nix::errno::Errno;
use nix::fcntl::RenameFlags;
use nix::sys::stat::SFlag;

use crate::base::beneath::{Dir, errno, file_type};
use crate::base::disk::if_exists;
use crate::base::failpoint::failpoint;
use crate::source::scan::Folder;
use crate::store::Entry;

/// The temporary name that receives the file which is taken from a path.
pub(crate) struct Exchange<'a> {
    pub scratch: &'a Dir,
    pub temporary: &'a str,
    /// These versions are stored elsewhere, so a file that is one of them need not be kept.
    pub expected: [Option<&'a Entry>; 2],
}

/// What is known of a file that must be kept. It still has the temporary name.
pub(crate) struct Taken {
    pub kind: SFlag,
    /// A program may have it open for writing.
    pub is_open: bool,
}

impl Exchange<'_> {
    /// Swaps the new file at the temporary name with `name`, and disposes of the old one. If `name` has gone, this
    /// disposes of the new file instead and gives `false`.
    pub(crate) fn replace(
        &self,
        dir: &Dir,
        name: &str,
        keep: impl FnOnce(Taken) -> io::Result<()>,
    ) -> io::Result<bool> {
        let exchanged = self.scratch.rename(self.temporary, dir, name, RenameFlags::RENAME_EXCHANGE);
        failpoint("materialize.file_exchanged");
        self.dispose(keep)?;
        Ok(if_exists(exchanged)?.is_some())
    }

    /// Takes away the file at `name`, if there is one, and disposes of it.
    pub(crate) fn remove(&self, dir: &Dir, name: &str, keep: impl FnOnce(Taken) -> io::Result<()>) -> io::Result<()> {
        if_exists(dir.rename(name, self.scratch, self.temporary, RenameFlags::RENAME_NOREPLACE))?;
        self.dispose(keep)
    }

    /// Unlinks the file at the temporary name if it is expected and nobody can add to it. `keep` gets anything else.
    pub(crate) fn dispose(&self, keep: impl FnOnce(Taken) -> io::Result<()>) -> io::Result<()> {
        let Some(stat) = self.scratch.stat(self.temporary.as_bytes())? else { return Ok(()) };
        let kind = file_type(&stat);
        // This is asked first, since a program could write and close the file after its content was read.
        let is_open = kind == SFlag::S_IFREG && self.scratch.may_be_open_for_writing(self.temporary);
        if kind != SFlag::S_IFDIR && !is_open && self.holds_expected() {
            return self.scratch.unlink(self.temporary);
        }
        keep(Taken { kind, is_open })
    }

    /// A file that cannot be read counts as edited.
    pub(crate) fn holds_expected(&self) -> bool {
        self.scratch.holds(self.temporary, self.expected).unwrap_or(false)
    }
}

/// Calls `put` on the names that `numbered` makes of 1, 2 and so on, until one is free. Gives that name.
pub(crate) fn under_free_name(
    numbered: impl Fn(usize) -> String,
    put: impl Fn(&str) -> io::Result<()>,
) -> io::Result<String> {
    let mut number = 1;
    loop {
        let name = numbered(number);
        match put(&name) {
            Ok(()) => return Ok(name),
            Err(error) if errno(&error) == Errno::EEXIST => number += 1,
            Err(error) => return Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::base::hash::Hash;

    #[test]
    fn only_an_expected_file_that_nobody_is_writing_is_unlinked() {
        let expected = Entry::File { hash: Hash::of("old"), size: 3, executable: false };
        for (case, text, is_open, is_kept) in
            [("untouched", "old", false, false), ("edited", "new", false, true), ("open", "old", true, true)]
        {
            let root = tempfile::tempdir().unwrap();
            let (at, dir) = (|name| root.path().join(name), Dir::open(root.path()).unwrap());
            fs::write(at("file"), text).unwrap();
            fs::write(at("temporary"), "incoming").unwrap();
            let _writer = is_open.then(|| fs::File::options().append(true).open(at("file")).unwrap());

            let exchange = Exchange { scratch: &dir, temporary: "temporary", expected: [Some(&expected), None] };
            let keep = |taken: Taken| {
                assert_eq!(taken.is_open, is_open, "{case}: whether it is reported as open");
                fs::rename(at("temporary"), at("kept"))
            };
            assert!(exchange.replace(&dir, "file", keep).unwrap(), "{case}: the file is replaced");
            assert_eq!(fs::read_to_string(at("file")).unwrap(), "incoming", "{case}: the path's content");
            assert_eq!(
                fs::read_to_string(at("kept")).ok().as_deref(),
                is_kept.then_some(text),
                "{case}: the kept file"
            );
            assert!(!at("temporary").exists(), "{case}: the temporary name is free again");
        }
    }
}
