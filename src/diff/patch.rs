//! One file's change, as hunks, as a count of lines, or as a patch that `git apply` accepts.

use std::io::{self, Write};
use std::time::Duration;

use serde::Serialize;
use similar::{ChangeTag, TextDiff};

use super::binary::{blob_id, write_literal};
use crate::base::limits::TEXT_BYTES;
use crate::store::merge::is_binary;
use crate::store::{Change, Entry, Kind, Op};
use crate::{Code, RepoPath, Result};

/// After this long a diff is still right, but no longer the shortest.
const DIFF_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Old,
    New,
}

/// One side of a file's change.
struct Version {
    mode: &'static str,
    /// This is `None` if the file is too large to load, or was purged.
    bytes: Option<Vec<u8>>,
    is_purged: bool,
}

pub struct FilePatch {
    pub path: RepoPath,
    old: Option<Version>,
    new: Option<Version>,
}

#[derive(Serialize)]
pub struct FileStat {
    pub path: RepoPath,
    pub op: Op,
    pub binary: bool,
    pub purged: bool,
    pub added: usize,
    pub removed: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum LineKind {
    HunkHeader,
    Context,
    Removed,
    Added,
    /// The remark that the line before it has no newline.
    NoNewline,
}

impl LineKind {
    /// What a patch puts before the line's text.
    pub fn prefix(self) -> &'static str {
        match self {
            Self::HunkHeader => "",
            Self::Context => " ",
            Self::Removed => "-",
            Self::Added => "+",
            Self::NoNewline => "\\",
        }
    }
}

pub struct HunkLine<'a> {
    pub kind: LineKind,
    /// Its number in the old file and in the new one, counting from 1.
    pub numbers: [Option<usize>; 2],
    pub text: &'a [u8],
}

fn quoted(prefix: &str, path: &RepoPath) -> String {
    let needs_escape = |c: char| c.is_ascii_control() || matches!(c, '"' | '\\');
    if !path.as_str().contains(needs_escape) {
        return format!("{prefix}{path}");
    }
    let escape = |c: char| if needs_escape(c) { format!("\\{:03o}", c as u8) } else { c.to_string() };
    format!("\"{prefix}{}\"", path.as_str().chars().map(escape).collect::<String>())
}

fn lines(text: &[u8]) -> Vec<&[u8]> {
    text.split_inclusive(|byte| *byte == b'\n').collect()
}

impl FilePatch {
    /// A change gives up to two patches. Git knows no directories, and spells a change between a file and a symlink as
    /// a removal and a creation.
    pub(super) fn from_change(change: &Change, read: impl Fn(Side, u64) -> Result<Vec<u8>>) -> Result<Vec<Self>> {
        let old = change.old.as_ref().filter(|it| !it.is_dir());
        let new = change.new.as_ref().filter(|it| !it.is_dir());
        let same_bytes = old.zip(new).is_some_and(|(old, new)| {
            old.kind() == Kind::File && new.kind() == Kind::File && old.version() == new.version()
        });
        let load_bytes = |side, entry: &Entry| -> Result<Option<Vec<u8>>> {
            let bytes = match entry {
                Entry::Symlink { target } => Some(target.to_vec()),
                _ if same_bytes => Some(Vec::new()),
                // Reading none of it still tells whether it was purged.
                _ if entry.size() > TEXT_BYTES => read(side, 0).map(|_| None)?,
                _ => Some(read(side, entry.size())?),
            };
            Ok(bytes)
        };
        let load = |side, entry: Option<&Entry>| {
            let Some(entry) = entry else { return Ok(None) };
            match load_bytes(side, entry) {
                Err(error) if error.code() == Code::ContentPurged => {
                    Ok(Some(Version { mode: entry.mode(), bytes: None, is_purged: true }))
                }
                bytes => bytes.map(|bytes| Some(Version { mode: entry.mode(), bytes, is_purged: false })),
            }
        };
        let (before, after) = (load(Side::Old, old)?, load(Side::New, new)?);
        let patch = |old, new| Self { path: change.path.clone(), old, new };
        let mut patches = if old.map(Entry::kind) == new.map(Entry::kind) {
            vec![patch(before, after)]
        } else {
            vec![patch(before, None), patch(None, after)]
        };
        patches.retain(Self::changes_anything);
        Ok(patches)
    }

    fn changes_anything(&self) -> bool {
        let (old_mode, new_mode) = self.modes();
        old_mode != new_mode || self.bytes().is_none_or(|(old, new)| old != new)
    }

    /// Returns the old and the new mode, as git writes them.
    pub fn modes(&self) -> (Option<&str>, Option<&str>) {
        (self.old.as_ref().map(|it| it.mode), self.new.as_ref().map(|it| it.mode))
    }

    /// Returns `None` if either side is too large. An absent side is empty.
    fn bytes(&self) -> Option<(&[u8], &[u8])> {
        fn side(version: &Option<Version>) -> Option<&[u8]> {
            match version {
                Some(version) => version.bytes.as_deref(),
                None => Some(&[]),
            }
        }
        side(&self.old).zip(side(&self.new))
    }

    fn text(&self) -> Option<(&[u8], &[u8])> {
        self.bytes().filter(|(old, new)| !is_binary(old) && !is_binary(new))
    }

    /// A file that is too large to compare counts as binary.
    pub fn is_binary(&self) -> bool {
        self.text().is_none()
    }

    /// Says whether either side's content was purged. Such a file counts as binary too.
    pub fn is_purged(&self) -> bool {
        self.old.iter().chain(&self.new).any(|version| version.is_purged)
    }

    pub fn stat(&self) -> FileStat {
        let (old, new) = self.text().map(|(old, new)| (lines(old), lines(new))).unwrap_or_default();
        let diff = TextDiff::configure().timeout(DIFF_TIMEOUT).diff_slices(&old, &new);
        let count = |tag| diff.iter_all_changes().filter(|line| line.tag() == tag).count();
        FileStat {
            path: self.path.clone(),
            op: Op::between(self.old.is_some(), self.new.is_some()),
            binary: self.is_binary(),
            purged: self.is_purged(),
            added: count(ChangeTag::Insert),
            removed: count(ChangeTag::Delete),
        }
    }

    fn name_and_mode_lines(&self) -> Vec<String> {
        let mut header = vec![format!("diff --git {} {}", quoted("a/", &self.path), quoted("b/", &self.path))];
        match self.modes() {
            (None, Some(mode)) => header.push(format!("new file mode {mode}")),
            (Some(mode), None) => header.push(format!("deleted file mode {mode}")),
            (Some(old), Some(new)) if old != new => {
                header.extend([format!("old mode {old}"), format!("new mode {new}")])
            }
            _ => {}
        }
        header
    }

    /// Returns the lines that come before the hunks. Of a binary file, they say only that it differs.
    pub fn header(&self) -> Vec<String> {
        let name = |side: &Option<Version>, prefix| match side {
            Some(_) => quoted(prefix, &self.path),
            None => "/dev/null".to_owned(),
        };
        let (a, b) = (name(&self.old, "a/"), name(&self.new, "b/"));
        // A tab ends a name that holds spaces.
        let end = |name: &str| if name.contains(' ') { "\t" } else { "" };
        let mut header = self.name_and_mode_lines();
        match self.text() {
            Some((old, new)) if old == new => {}
            Some(_) => header.extend([format!("--- {a}{}", end(&a)), format!("+++ {b}{}", end(&b))]),
            None if self.is_purged() => header.push(format!("Purged: files {a} and {b} cannot be compared")),
            None => header.push(format!("Binary files {a} and {b} differ")),
        }
        header
    }

    /// Visits every line of the hunks, and stops at the first error. A binary file has no hunks.
    pub fn each_line<E>(&self, mut visit: impl FnMut(HunkLine<'_>) -> Result<(), E>) -> Result<(), E> {
        let Some((old, new)) = self.text() else { return Ok(()) };
        let (old, new) = (lines(old), lines(new));
        let diff = TextDiff::configure().timeout(DIFF_TIMEOUT).diff_slices(&old, &new);
        for hunk in diff.unified_diff().iter_hunks() {
            let header = hunk.header().to_string();
            visit(HunkLine { kind: LineKind::HunkHeader, numbers: [None; 2], text: header.as_bytes() })?;
            for line in hunk.iter_changes() {
                let kind = match line.tag() {
                    ChangeTag::Equal => LineKind::Context,
                    ChangeTag::Delete => LineKind::Removed,
                    ChangeTag::Insert => LineKind::Added,
                };
                let numbers = [line.old_index(), line.new_index()].map(|index| index.map(|index| index + 1));
                let whole = line.value().strip_suffix(b"\n");
                visit(HunkLine { kind, numbers, text: whole.unwrap_or(line.value()) })?;
                if whole.is_none() {
                    let text = b" No newline at end of file";
                    visit(HunkLine { kind: LineKind::NoNewline, numbers: [None; 2], text })?;
                }
            }
        }
        Ok(())
    }

    /// Writes the patch for `git apply`, with binary content too.
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        if self.is_binary()
            && let Some((old, new)) = self.bytes()
        {
            let id = |side: &Option<Version>| blob_id(side.as_ref().and_then(|it| it.bytes.as_deref()));
            writeln!(out, "{}", self.name_and_mode_lines().join("\n"))?;
            writeln!(out, "index {}..{}\nGIT binary patch", id(&self.old), id(&self.new))?;
            write_literal(out, new)?;
            return write_literal(out, old);
        }
        writeln!(out, "{}", self.header().join("\n"))?;
        self.each_line(|line| out.write_all(&[line.kind.prefix().as_bytes(), line.text, b"\n"].concat()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patch(old: Option<&[u8]>, new: Option<&[u8]>) -> FilePatch {
        let version = |bytes: &[u8]| Version { mode: "100644", bytes: Some(bytes.to_vec()), is_purged: false };
        FilePatch { path: "a b".parse().unwrap(), old: old.map(version), new: new.map(version) }
    }

    fn written(patch: &FilePatch) -> String {
        let mut out = Vec::new();
        patch.write(&mut out).unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn a_text_patch_marks_spaces_in_names_and_a_missing_newline() {
        let patch = patch(Some(b"1\n2\n"), Some(b"1\n3"));
        let hunk = "@@ -1,2 +1,2 @@\n 1\n-2\n+3\n\\ No newline at end of file\n";
        assert_eq!(written(&patch), format!("diff --git a/a b b/a b\n--- a/a b\t\n+++ b/a b\t\n{hunk}"));
        assert_eq!((patch.stat().added, patch.stat().removed), (1, 1));
    }

    #[test]
    fn binary_content_is_in_the_patch_but_not_in_the_header() {
        let patch = patch(None, Some(b"\0"));
        assert_eq!(patch.header().last().unwrap(), "Binary files /dev/null and b/a b differ");
        assert!(written(&patch).contains("..f76dd238ade08917e6712764a16a22005a50573d\nGIT binary patch\nliteral 1\n"));
    }
}
