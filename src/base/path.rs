//! Paths inside an FS.

use std::cmp::Ordering;
use std::collections::HashSet;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::error::{Code, Error, Result};
use super::limits;
use super::text::printable;

/// The top-level directory that Section keeps for itself.
pub const RESERVED: &str = ".section";
/// Begins the name of a file on its way into a backing directory.
pub(crate) const TEMPORARY: &str = ".section-tmp-";
/// Begins the name of a displaced file that had to stay in the backing directory.
pub(crate) const KEPT: &str = ".section-kept-";

/// A UTF-8, slash-separated path below the root, with no empty, `.` or `..` segment. The root is "".
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct RepoPath(String);

impl RepoPath {
    pub fn root() -> Self {
        Self::default()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        match std::str::from_utf8(bytes) {
            Ok(text) => text.to_owned().try_into(),
            Err(_) => {
                let shown = printable(bytes);
                Err(Error::new(Code::NonUtf8Path, format!("`{shown}` is not a UTF-8 name")).with("path", shown))
            }
        }
    }

    /// This is for asking where a local path lies: one that is not UTF-8 is still inside or outside a scope or a
    /// directory.
    pub(crate) fn lossy(bytes: &[u8]) -> Self {
        String::from_utf8_lossy(bytes).parse().unwrap_or_default()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    /// `name` must be one segment, as the names in a directory are.
    pub fn join(&self, name: &str) -> Self {
        Self(if self.is_root() { name.to_owned() } else { [&self.0, "/", name].concat() })
    }

    pub fn segments(&self) -> impl DoubleEndedIterator<Item = &str> {
        self.0.split_terminator('/')
    }

    pub fn parent(&self) -> Self {
        Self(split(&self.0).0.to_owned())
    }

    pub fn name(&self) -> &str {
        self.segments().next_back().unwrap_or_default()
    }

    /// Says whether this is `ancestor` or lies beneath it.
    pub(crate) fn is_within(&self, ancestor: &Self) -> bool {
        ancestor.is_root()
            || self.0.strip_prefix(&ancestor.0).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    /// Says whether this is within one of `tops`, at a cost that follows its depth and not their number.
    pub(crate) fn is_within_any(&self, tops: &HashSet<&Self>) -> bool {
        tops.contains(self) || self.ancestors().chain([Self::root()]).any(|above| tops.contains(&above))
    }

    pub fn is_beneath(&self, ancestor: &Self) -> bool {
        self != ancestor && self.is_within(ancestor)
    }

    /// Gives the directories that lead here, outermost first, without the root.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> {
        self.0.match_indices('/').map(|(end, _)| Self(self.0[..end].to_owned()))
    }

    /// Refuses a path that no backing source may hold.
    pub fn check_committable(&self) -> Result<()> {
        let is_top_reserved = self.segments().next().is_some_and(|first| first.eq_ignore_ascii_case(RESERVED));
        if is_top_reserved || self.segments().any(|name| name.starts_with(TEMPORARY) || name.starts_with(KEPT)) {
            return Err(self.refused(Code::ReservedMetadataPath, "is reserved for Section's own records"));
        }
        if self.is_root() || self.segments().any(|name| is_git_dir(name.as_bytes())) {
            let why = "cannot be committed: `.git` and the root itself stay local";
            return Err(self.refused(Code::UnsupportedPath, why));
        }
        self.check_size()
    }

    pub(crate) fn check_size(&self) -> Result<()> {
        if self.0.len() > limits::PATH_BYTES || self.segments().any(|name| name.len() > limits::NAME_BYTES) {
            return Err(self.refused(Code::UnsupportedPath, "is longer than a backing source can hold"));
        }
        limits::check("directories in one path", self.segments().count(), limits::PATH_DEPTH)
    }

    fn refused(&self, code: Code, why: &str) -> Error {
        Error::new(code, format!("`{self}` {why}")).with("path", self)
    }

    pub fn unknown(&self, place: &str) -> Error {
        self.refused(Code::UnknownPath, &format!("is not in {place}"))
    }
}

/// Gives the directory, which is "" at the top, and the name.
pub fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

pub fn join_bytes(dir: &[u8], name: &[u8]) -> Vec<u8> {
    if dir.is_empty() { name.to_vec() } else { [dir, b"/", name].concat() }
}

/// `dir` is not the root.
pub(crate) fn bytes_are_beneath(path: &[u8], dir: &[u8]) -> bool {
    path.strip_prefix(dir).is_some_and(|rest| rest.starts_with(b"/"))
}

/// Any letter case counts: a case-folding disk would treat `.GIT/hooks` as the real thing.
pub fn is_git_dir(name: &[u8]) -> bool {
    name.eq_ignore_ascii_case(b".git")
}

impl TryFrom<String> for RepoPath {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        if !text.is_empty() && (text.contains('\0') || text.split('/').any(|name| matches!(name, "" | "." | ".."))) {
            return Err(Error::invalid(format!("`{text}` is not a path inside an FS"))
                .next("write it from the FS root, with no leading slash and no `..`"));
        }
        Ok(Self(text))
    }
}

impl std::str::FromStr for RepoPath {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.to_owned().try_into()
    }
}

/// Tree order: everything beneath a directory comes straight after it.
impl Ord for RepoPath {
    fn cmp(&self, other: &Self) -> Ordering {
        let slash_first = |byte| if byte == b'/' { 0 } else { byte };
        self.0.bytes().map(slash_first).cmp(other.0.bytes().map(slash_first))
    }
}

impl PartialOrd for RepoPath {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for RepoPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
