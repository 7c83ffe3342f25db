//! One path glob of a grant.

use std::fmt;
use std::sync::Arc;

use globset::{GlobBuilder, GlobMatcher};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::limits;
use crate::{Error, RepoPath, Result};

const EVERYTHING: &str = "**";
const WILDCARDS: [char; 6] = ['*', '?', '[', '{', '}', '\\'];

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct Scope(Arc<Parsed>);

#[derive(Debug)]
struct Parsed {
    text: String,
    /// The leading segments that hold no wildcard.
    prefix: RepoPath,
    shape: Shape,
}

#[derive(Debug)]
enum Shape {
    /// `a/b`: that path, and all beneath it.
    Literal,
    /// `a/b/**`: all beneath that directory.
    Beneath,
    /// `whole_dirs` matches the directories that a trailing `/**` takes whole.
    Glob { paths: GlobMatcher, whole_dirs: Option<GlobMatcher> },
}

impl Scope {
    pub fn everything() -> Self {
        Self(Arc::new(Parsed { text: EVERYTHING.to_owned(), prefix: RepoPath::root(), shape: Shape::Beneath }))
    }

    /// Reads a scope as typed for the FS that goes by `fs_names`.
    pub fn parse(typed: &str, fs_names: &[&str]) -> Result<Self> {
        let glob = match typed.strip_prefix("vault:").map(|rest| rest.split_once('/').unwrap_or((rest, ""))) {
            Some((fs, glob)) if fs_names.contains(&fs) => glob,
            Some(_) => return Err(bad(typed, "it reaches into another FS")),
            None => typed,
        };
        let glob = glob.trim_start_matches("./");
        match glob.strip_suffix('/') {
            _ if glob == "." || typed == "./" => Ok(Self::everything()),
            Some(dir) => format!("{dir}/{EVERYTHING}").try_into(),
            None => glob.to_owned().try_into(),
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0.text
    }

    pub fn prefix(&self) -> &RepoPath {
        &self.0.prefix
    }

    pub fn matches(&self, path: &RepoPath) -> bool {
        match &self.0.shape {
            Shape::Literal => path.is_within(self.prefix()),
            Shape::Beneath => path.is_beneath(self.prefix()),
            Shape::Glob { paths, .. } => paths.is_match(path.as_str()),
        }
    }

    /// Says whether everything that could ever lie beneath `dir` matches.
    pub fn covers(&self, dir: &RepoPath) -> bool {
        match &self.0.shape {
            Shape::Literal | Shape::Beneath => dir.is_within(self.prefix()),
            Shape::Glob { whole_dirs: None, .. } => false,
            Shape::Glob { paths, whole_dirs: Some(dirs) } => {
                !dir.is_root() && (dirs.is_match(dir.as_str()) || paths.is_match(dir.as_str()))
            }
        }
    }

    /// Gives false only if nothing at or beneath `dir` can match.
    pub(crate) fn may_reach(&self, dir: &RepoPath) -> bool {
        dir.is_within(self.prefix()) || self.prefix().is_within(dir)
    }

    /// Works like [`Self::may_reach`], but strictly beneath, and it knows that `*.md` goes no deeper than it is
    /// written.
    pub fn may_lie_beneath(&self, dir: &RepoPath) -> bool {
        let is_deep_enough = matches!(self.0.shape, Shape::Literal)
            || self.0.text.contains(EVERYTHING)
            || self.0.text.split('/').count() > dir.segments().count();
        self.may_reach(dir) && is_deep_enough
    }

    /// Gives false only if no path matches both.
    pub(crate) fn may_meet(&self, other: &Self) -> bool {
        let [own, its] = [self, other].map(|scope| scope.as_str().split(WILDCARDS).next().unwrap_or_default());
        (own.starts_with(its) || its.starts_with(own))
            && (self.matches(other.prefix()) || self.may_lie_beneath(other.prefix()))
    }

    /// Gives true only if every path of `other` matches this too. It cannot see that for every pair of wildcards.
    pub fn includes(&self, other: &Self) -> bool {
        let includes_its_prefix = !matches!(other.0.shape, Shape::Literal) || self.matches(other.prefix());
        self == other || (self.covers(other.prefix()) && includes_its_prefix)
    }
}

fn bad(text: &str, why: impl fmt::Display) -> Error {
    Error::invalid(format!("`{text}` is not a scope: {why}"))
        .next("write a glob from the FS root, such as `docs/**` or `src/*.rs`")
}

impl TryFrom<String> for Scope {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        limits::check("bytes in a scope", text.len(), limits::PATH_BYTES)?;
        if text.starts_with('!') {
            return Err(bad(&text, "a scope cannot exclude"));
        }
        let Some(path) = text.parse::<RepoPath>().ok().filter(|path| !path.is_root()) else {
            return Err(bad(
                &text,
                "it must lie inside the FS root, with no leading slash and no empty, `.` or `..` segment",
            ));
        };
        let is_literal = |segment: &&str| !segment.contains(WILDCARDS);
        let prefix = path.segments().take_while(is_literal).fold(RepoPath::root(), |dir, name| dir.join(name));
        let compile = |glob: &str| {
            let glob = GlobBuilder::new(glob).literal_separator(true).backslash_escape(true).build();
            // A set reports a pattern too large to compile, where a lone matcher would panic.
            let checked = glob.and_then(|glob| globset::GlobSet::new([&glob]).map(|_| glob));
            checked.map(|glob| glob.compile_matcher()).map_err(|cause| bad(&text, cause.kind()))
        };
        let shape = if prefix == path {
            Shape::Literal
        } else if prefix.join(EVERYTHING) == path {
            Shape::Beneath
        } else {
            Shape::Glob { paths: compile(&text)?, whole_dirs: text.strip_suffix("/**").map(compile).transpose()? }
        };
        Ok(Self(Arc::new(Parsed { text, prefix, shape })))
    }
}

impl From<Scope> for String {
    fn from(scope: Scope) -> String {
        scope.0.text.clone()
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.text)
    }
}

impl PartialEq for Scope {
    fn eq(&self, other: &Self) -> bool {
        self.0.text == other.0.text
    }
}
