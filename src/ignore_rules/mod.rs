//! `.gitignore` and `.sectionignore`, stacked as a walk descends. A rule means what it means to git.

use std::io::{self, Read};
use std::sync::{Arc, LazyLock};

use bstr::ByteSlice;
use foldhash::HashMap;
use gix_glob::pattern::{Case, Mode as Flags};
use gix_glob::wildmatch::Mode;
use gix_glob::{Pattern, wildmatch};
use quick_cache::Weighter;
use quick_cache::sync::Cache;

use crate::base::hash::Hash;
use crate::base::limits;
use crate::base::path::{is_git_dir, join_bytes};
use crate::base::text::printable;
use crate::{Code, Error, Result};

/// These are in rising precedence.
pub(crate) const RULE_FILES: [&str; 2] = [".gitignore", ".sectionignore"];
/// Rules are found by up to this many of the literal bytes that they end in.
const SUFFIX_BYTES: usize = 8;
const CACHED_BYTES: u64 = 64 << 20;

/// Parsing a large rule file costs more than the rest of a status.
static PARSED: LazyLock<Cache<Hash, Arc<RuleFile>, ByMemory>> =
    LazyLock::new(|| Cache::with_weighter(32, CACHED_BYTES, ByMemory));

#[derive(Clone)]
struct ByMemory;

impl Weighter<Hash, Arc<RuleFile>> for ByMemory {
    fn weight(&self, _: &Hash, file: &Arc<RuleFile>) -> u64 {
        256 + file.patterns.iter().map(|pattern| 160 + pattern.text.len() as u64).sum::<u64>()
    }
}

/// The rules in force in one directory. Paths are bytes, relative to the root of the walk.
#[derive(Clone, Default)]
pub(crate) struct Rules {
    innermost: Option<Arc<Layer>>,
    /// This is set beneath an ignored directory, where no rule can bring a path back.
    everything: bool,
}

/// A rule file that cannot be read or parsed.
#[derive(Debug)]
pub struct UnusableRuleFile {
    pub name: &'static str,
    pub error: Error,
}

impl From<UnusableRuleFile> for Error {
    fn from(file: UnusableRuleFile) -> Self {
        file.error
    }
}

/// Reads one byte more than a rule file may hold, so that a larger one is refused and not cut short.
pub(crate) fn read_rule_file(file: impl Read) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    file.take(limits::TEXT_BYTES + 1).read_to_end(&mut text)?;
    Ok(text)
}

/// What a walk has found at a path.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum NameKind {
    Dir,
    /// A file or a symlink, or nothing any more.
    Leaf,
    /// A socket, a FIFO or a device.
    Special,
}

/// What a walk is to do with a name.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Selection {
    Take,
    /// It is a tracked directory that is ignored, so only what is tracked in it is taken.
    TakeOnlyTracked,
    Ignore,
    /// No commit can hold it, whatever the rules say.
    KeepLocal,
}

struct Layer {
    file: Arc<RuleFile>,
    prefix_len: usize,
    outer: Option<Arc<Layer>>,
}

impl Rules {
    pub(crate) fn everything() -> Self {
        Self { innermost: None, everything: true }
    }

    /// Gives the rules in force inside `dir`, from these of its parent. Every walk enters a directory this way.
    ///
    /// `read` gives the text of one of the directory's rule files, if it has that one. As in git, the rule files of an
    /// ignored directory are never read.
    pub(crate) fn enter(
        &self,
        dir: &[u8],
        mut read: impl FnMut(&str) -> Result<Option<Vec<u8>>>,
    ) -> Result<Self, UnusableRuleFile> {
        if self.everything || (!dir.is_empty() && self.ignores(dir, true)) {
            return Ok(Self::everything());
        }
        let mut rules = self.clone();
        for name in RULE_FILES {
            let unusable = |error| UnusableRuleFile { name, error };
            if let Some(text) = read(name).map_err(unusable)? {
                rules = rules.with(dir, name, &text).map_err(unusable)?;
            }
        }
        Ok(rules)
    }

    /// Adds the rule file `name`, which lies in `dir`. A file that is not lines of text is refused, because its author
    /// believes that it keeps something out.
    pub(crate) fn with(self, dir: &[u8], name: &str, text: &[u8]) -> Result<Self> {
        if self.everything {
            return Ok(self);
        }
        let parse = || RuleFile::parse(&printable(join_bytes(dir, name.as_bytes())), text).map(Arc::new);
        let file = PARSED.get_or_insert_with(&Hash::of(text), parse)?;
        let prefix_len = if dir.is_empty() { 0 } else { dir.len() + 1 };
        Ok(Self { innermost: Some(Arc::new(Layer { file, prefix_len, outer: self.innermost })), everything: false })
    }

    /// Every walk decides on a name this way. `ignored_otherwise` is asked about a path that no rule speaks of.
    pub(crate) fn select(
        &self,
        path: &[u8],
        kind: NameKind,
        is_tracked: bool,
        ignored_otherwise: impl FnOnce() -> bool,
    ) -> Selection {
        let name = path.rfind_byte(b'/').map_or(path, |slash| &path[slash + 1..]);
        if is_git_dir(name) || (kind == NameKind::Special && !is_tracked) {
            return Selection::KeepLocal;
        }
        let is_dir = kind == NameKind::Dir;
        if (is_tracked && !is_dir) || !self.verdict(path, is_dir).unwrap_or_else(ignored_otherwise) {
            return Selection::Take;
        }
        if is_tracked { Selection::TakeOnlyTracked } else { Selection::Ignore }
    }

    pub(crate) fn ignores(&self, path: &[u8], is_dir: bool) -> bool {
        self.verdict(path, is_dir) == Some(true)
    }

    /// Says whether the path is ignored, or gives `None` if no rule speaks of it.
    fn verdict(&self, path: &[u8], is_dir: bool) -> Option<bool> {
        if self.everything {
            return Some(true);
        }
        let mut layers = std::iter::successors(self.innermost.as_deref(), |layer| layer.outer.as_deref());
        let pattern = layers.find_map(|layer| layer.file.last_match(&path[layer.prefix_len..], is_dir))?;
        Some(!pattern.is_negative())
    }
}

#[derive(Default)]
struct RuleFile {
    patterns: Vec<Pattern>,
    /// These are positions in `patterns`, in rising order. With these, a path is tried against few of the rules.
    by_suffix: HashMap<Box<[u8]>, Vec<usize>>,
}

impl RuleFile {
    fn parse(path: &str, text: &[u8]) -> Result<Self> {
        limits::check(&format!("bytes in `{path}`"), text.len(), limits::TEXT_BYTES as usize)?;
        if let Some(cause) = why_not_text(text) {
            return Err(Error::new(Code::InvalidIgnoreFile, format!("the rules in `{path}` cannot be read: {cause}"))
                .with("path", path));
        }
        let what = format!("rules in `{path}`");
        let mut file = Self::default();
        for (position, (pattern, ..)) in gix_ignore::parse(text, false).enumerate() {
            limits::check(&what, position + 1, limits::IGNORE_RULES)?;
            file.by_suffix.entry(literal_suffix(&pattern.text).into()).or_default().push(position);
            file.patterns.push(pattern);
        }
        Ok(file)
    }

    fn last_match(&self, path: &[u8], is_dir: bool) -> Option<&Pattern> {
        let matches = |position: &usize| matches(&self.patterns[*position], path, is_dir);
        let mut last = None;
        for len in 0..=SUFFIX_BYTES.min(path.len()) {
            if let Some(positions) = self.by_suffix.get(&path[path.len() - len..]) {
                last = last.max(positions.iter().rev().copied().find(matches));
            }
        }
        Some(&self.patterns[last?])
    }
}

fn matches(pattern: &Pattern, path: &[u8], is_dir: bool) -> bool {
    let mode = Mode::NO_MATCH_SLASH_LITERAL;
    let is_whole_path = pattern.mode.contains(Flags::ABSOLUTE) || !pattern.mode.contains(Flags::NO_SUB_DIR);
    // Git takes a rule's literal start off before it matches the rest, so in `a**/b` the stars cross directories.
    // Releases from 2.52 on no longer do, but a rule that keeps a file out for one user must keep it out here.
    // A rule that began with `\#` or `\!` has no literal start, though the parser has dropped the backslash.
    let began_with_escape = !pattern.mode.intersects(Flags::NEGATIVE | Flags::ABSOLUTE)
        && matches!(pattern.text.first(), Some(b'#' | b'!'));
    if let Some(start) = pattern.first_wildcard_pos
        && is_whole_path
        && !began_with_escape
    {
        let (literal, glob) = pattern.text.split_at(start);
        return (is_dir || !pattern.mode.contains(Flags::MUST_BE_DIR))
            && path.strip_prefix(literal).is_some_and(|rest| wildmatch(glob.as_bstr(), rest.as_bstr(), mode));
    }
    let name_at = path.rfind_byte(b'/').map(|slash| slash + 1);
    pattern.matches_repo_relative_path(path.as_bstr(), name_at, Some(is_dir), Case::Sensitive, mode)
}

/// Every path that the pattern matches ends in these bytes. They stop at a slash, since `**/` may match nothing.
fn literal_suffix(pattern: &[u8]) -> &[u8] {
    let start = pattern.rfind_byteset(br"*?[]\/").map_or(0, |special| special + 1);
    &pattern[start.max(pattern.len().saturating_sub(SUFFIX_BYTES))..]
}

fn why_not_text(text: &[u8]) -> Option<String> {
    if text.starts_with(b"\xff\xfe") || text.starts_with(b"\xfe\xff") {
        return Some("it is saved as UTF-16 or UTF-32".to_owned());
    }
    if text.contains(&0) {
        return Some("it holds NUL bytes, as text that is saved as UTF-16 does".to_owned());
    }
    let line = text.split_str("\n").position(has_stray_cr)?;
    Some(format!("line {} has a carriage return (CR) with no line feed after it", line + 1))
}

/// macOS keeps a folder's icon in a file called `Icon\r`, so the usual rules for macOS hold a CR on purpose.
fn has_stray_cr(line: &[u8]) -> bool {
    let line = line.strip_suffix(b"\r").unwrap_or(line);
    if !line.contains(&b'\r') {
        return false;
    }
    let rule = line.trim_end_with(|c| c == '\r');
    let may_end_in_cr = rule.is_empty() || rule.starts_with(b"#") || rule.ends_with(b"Icon");
    rule.replace("[\r]", "").contains(&b'\r') || (rule.len() < line.len() && !may_end_in_cr)
}

#[cfg(test)]
mod tests;
