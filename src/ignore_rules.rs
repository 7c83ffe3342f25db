//! `.gitignore` and `.sectionignore`, stacked as a walk descends.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use quick_cache::sync::Cache;

use crate::base::hash::Hash;
use crate::base::limits;
use crate::base::text::printable;
use crate::{Code, Error, Result};

/// In rising precedence.
pub const RULE_FILES: [&str; 2] = [".gitignore", ".sectionignore"];

/// Compiling a large rule file costs more than the rest of a status.
static COMPILED: LazyLock<Cache<Hash, Arc<Gitignore>>> = LazyLock::new(|| Cache::new(256));

/// The rules in force in one directory. Paths are bytes, relative to the root of the walk.
#[derive(Clone, Default)]
pub struct Rules {
    innermost: Option<Arc<Layer>>,
    /// Set beneath an ignored directory, where no rule can bring a path back.
    everything: bool,
}

struct Layer {
    matcher: Arc<Gitignore>,
    prefix_len: usize,
    outer: Option<Arc<Layer>>,
}

impl Rules {
    pub fn everything() -> Self {
        Self { innermost: None, everything: true }
    }

    /// Adds a rule file that lies in `dir`.
    pub fn with(self, dir: &[u8], text: &[u8]) -> Result<Self> {
        limits::check("bytes in an ignore file", text.len(), limits::TEXT_BYTES as usize)?;
        let matcher =
            COMPILED.get_or_insert_with(&Hash::of(text), || compile(text).map(Arc::new)).map_err(|cause| {
                Error::new(
                    Code::LimitExceeded,
                    format!("the ignore rules in `{}/` are too complex: {cause}", printable(dir)),
                )
            })?;
        let prefix_len = if dir.is_empty() { 0 } else { dir.len() + 1 };
        Ok(Self { innermost: Some(Arc::new(Layer { matcher, prefix_len, outer: self.innermost })), ..self })
    }

    pub fn ignores(&self, path: &[u8], is_dir: bool) -> bool {
        self.verdict(path, is_dir) == Some(true)
    }

    /// Whether it is ignored, or `None` if no rule speaks of it.
    pub fn verdict(&self, path: &[u8], is_dir: bool) -> Option<bool> {
        let layers = std::iter::successors(self.innermost.as_deref(), |layer| layer.outer.as_deref());
        let mut verdicts =
            layers.map(|layer| layer.matcher.matched(Path::new(OsStr::from_bytes(&path[layer.prefix_len..])), is_dir));
        self.everything
            .then_some(true)
            .or_else(|| verdicts.find(|verdict| !verdict.is_none()).map(|verdict| verdict.is_ignore()))
    }
}

fn compile(text: &[u8]) -> Result<Gitignore, ignore::Error> {
    let mut builder = GitignoreBuilder::new(".");
    for line in String::from_utf8_lossy(text).trim_start_matches('\u{feff}').lines() {
        // As in git, a line that is not a pattern matches nothing.
        let _ = builder.add_line(None, line);
    }
    builder.build()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bom_and_crlf_change_nothing_and_inner_rules_win() {
        let rules = Rules::default().with(b"", b"\xef\xbb\xbf*.out\r\n\r\n/build/ \r\n").unwrap();
        assert!(rules.ignores(b"a/r.out", false) && rules.ignores(b"build", true));
        assert!(!rules.ignores(b"build", false) && !rules.ignores(b"a/build", true));
        let inner = rules.with(b"a", b"!/r.out").unwrap();
        assert!(!inner.ignores(b"a/r.out", false) && inner.ignores(b"a/b/r.out", false));
    }
}
