//! Refuses changes that would plant a repository whose settings or hooks git or Mercurial would obey.
//!
//! Git takes any directory for a repository that has a `HEAD`, and either a `commondir` or both `objects` and `refs`.
//! Those parts can arrive in separate commits, or lie in the backing directory untracked, so the whole result is
//! looked at. A repository that can run nothing, as a test fixture usually is, passes.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use regex::bytes::Regex;

use crate::authority::OpenFs;
use crate::base::text::some_of;
use crate::store::diff::NodeChange;
use crate::store::object::ObjectRef;
use crate::store::tree::{Child, Node, Tree};
use crate::{Code, Error, RepoPath, Result};

/// The detail of the refusal that lists the paths to leave out.
pub(crate) const REPOSITORY_PATHS: &str = "repository_paths";
const GIT_PARTS: [&str; 7] = ["head", "objects", "refs", "commondir", "config", "config.worktree", "hooks"];
const MERCURIAL_SETTINGS: [&str; 3] = ["hgrc", "hgrc-not-shared", "sharedpath"];
const CONFIG_BYTES: u64 = 1 << 20;

/// The settings that name no program, no other file of settings and no work tree.
const INERT_SETTINGS: [(&str, &[&str]); 5] = [
    (
        "core",
        &[
            "repositoryformatversion",
            "filemode",
            "bare",
            "logallrefupdates",
            "ignorecase",
            "precomposeunicode",
            "symlinks",
            "autocrlf",
            "eol",
            "hidedotfiles",
        ],
    ),
    ("extensions", &["objectformat", "refstorage"]),
    ("remote", &["url", "fetch", "mirror", "tagopt"]),
    ("branch", &["remote", "merge", "rebase"]),
    ("user", &["name", "email"]),
];

/// `changes` lead from the tree `before` to the tree `after`.
pub(in crate::authority) fn check(
    fs: &OpenFs,
    before: Option<ObjectRef>,
    after: Option<ObjectRef>,
    changes: &[NodeChange],
) -> Result<()> {
    let mut planted = Vec::new();
    let mut by_repository = BTreeMap::<RepoPath, Vec<&NodeChange>>::new();
    for change in changes {
        let Some(node) = &change.new else { continue };
        let (name, parent) = (folded(change.path.name()), change.path.parent());
        let parent_name = folded(parent.name());
        if name == ".git"
            || name == "git~1"
            || (name == ".hg" && matches!(node, Node::Symlink(_)))
            || (parent_name == ".hg" && MERCURIAL_SETTINGS.contains(&name.as_str()))
        {
            planted.push(change.path.clone());
        }
        if parent_name == "hooks" && is_hook(&name, node) {
            by_repository.entry(parent.parent()).or_default().push(change);
        }
        if GIT_PARTS.contains(&name.as_str()) {
            by_repository.entry(parent).or_default().push(change);
        }
    }
    for (dir, arriving) in by_repository {
        // What is being replaced counts too, since the files of a commit appear one by one.
        if !is_repository(fs, &dir, &[before, after])? {
            continue;
        }
        let mut active = active_parts(fs, &dir, after)?;
        if !is_repository(fs, &dir, &[before])? {
            active.extend(active_parts(fs, &dir, before)?);
            if active.iter().any(|part| !arriving.iter().any(|change| change.path == *part)) {
                // The earlier file may lie outside the author's scope, so what brings it to life is named instead.
                planted.extend(arriving.iter().map(|change| change.path.clone()));
                continue;
            }
        }
        planted.extend(arriving.iter().map(|change| change.path.clone()).filter(|path| active.contains(path)));
    }
    if planted.is_empty() {
        return Ok(());
    }
    planted.sort();
    planted.dedup();
    let message = format!("{} would make a repository that can have git or Mercurial run commands", some_of(&planted));
    Err(Error::new(Code::UnsupportedPath, message)
        .with("path", &planted[0])
        .with(REPOSITORY_PATHS, planted)
        .next("remove its hooks and settings, have a script make the repository, or list it in .sectionignore"))
}

/// Gives the name as a disk of Windows or macOS would take it.
fn folded(name: &str) -> String {
    let is_invisible = |c: &char| matches!(c, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    let visible: String = name.chars().filter(|c| !is_invisible(c)).collect();
    visible.trim_end_matches(['.', ' ']).to_ascii_lowercase()
}

fn children(fs: &OpenFs, root: Option<ObjectRef>, dir: &RepoPath) -> Result<Arc<Tree>> {
    fs.store.tree(fs.store.find(root, dir)?.and_then(|node| node.subtree()))
}

fn is_repository(fs: &OpenFs, dir: &RepoPath, roots: &[Option<ObjectRef>]) -> Result<bool> {
    let has = |name: &str| {
        for root in roots {
            if children(fs, *root, dir)?.0.iter().any(|child| folded(&child.name).eq_ignore_ascii_case(name)) {
                return Ok(true);
            }
        }
        fs.source.checkout.is_on_disk(&dir.join(name))
    };
    Ok(has("HEAD")? && (has("commondir")? || (has("objects")? && has("refs")?)))
}

/// Gives the paths in the repository `dir` through which git could be made to run something.
fn active_parts(fs: &OpenFs, dir: &RepoPath, root: Option<ObjectRef>) -> Result<Vec<RepoPath>> {
    let mut active = Vec::new();
    for Child { name, node, .. } in &children(fs, root, dir)?.0 {
        let path = dir.join(name);
        match (folded(name).as_str(), node) {
            ("commondir", _) | ("config" | "config.worktree" | "hooks", Node::Symlink(_)) => active.push(path),
            ("config" | "config.worktree", Node::File { content, .. })
                if content.size > CONFIG_BYTES || !is_inert(&fs.store.read(content, 0, CONFIG_BYTES)?) =>
            {
                active.push(path);
            }
            ("hooks", Node::Dir(hooks)) => {
                let hooks = fs.store.tree(*hooks)?;
                active.extend(hooks.0.iter().filter(|it| is_hook(&it.name, &it.node)).map(|it| path.join(&it.name)));
            }
            _ => {}
        }
    }
    Ok(active)
}

fn is_hook(name: &str, node: &Node) -> bool {
    !name.ends_with(".sample") && matches!(node, Node::File { executable: true, .. } | Node::Symlink(_))
}

/// Only plainly written lines pass, so that git cannot read one differently. A URL with `::` names a helper program.
fn is_inert(config: &[u8]) -> bool {
    #[allow(clippy::expect_used, reason = "the pattern is a constant")]
    static LINE: LazyLock<Regex> = LazyLock::new(|| {
        let (section, setting) = (r#"\[([A-Za-z]+)(?: "[^"\\]*")?\]"#, r#"([A-Za-z]+)[ \t]*(?:=([^"\\]*))?"#);
        Regex::new(&format!(r"(?-u)\A[ \t]*(?:{section}|{setting}|[#;].*)?[ \t\r]*\z")).expect("the pattern is valid")
    });
    let mut allowed: &[&str] = &[];
    for line in config.split(|byte| *byte == b'\n') {
        let Some(parts) = LINE.captures(line) else { return false };
        let is = |word: &str, part: regex::bytes::Match<'_>| part.as_bytes().eq_ignore_ascii_case(word.as_bytes());
        if let Some(section) = parts.get(1) {
            allowed = INERT_SETTINGS.iter().find(|(name, _)| is(name, section)).map_or(&[], |(_, keys)| keys);
        }
        let names_helper = parts.get(3).is_some_and(|value| value.as_bytes().windows(2).any(|pair| pair == b"::"));
        if names_helper || parts.get(2).is_some_and(|key| !allowed.iter().any(|name| is(name, key))) {
            return false;
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::is_inert;

    #[test]
    fn only_plain_settings_that_run_nothing_are_inert() {
        let cloned =
            "# kept\n[core]\r\n\tbare = true\r\n\n[remote \"origin\"]\n\turl = https://example.org/a\n\tmirror\n";
        assert!(is_inert(cloned.as_bytes()) && is_inert(b""));
        for config in [
            "[core]\n\tfsmonitor = run",
            "[CORE]\n\tWorkTree = ..",
            "[core] pager = run",
            "[core]\rpager = run",
            "[include]\npath = more",
            "[alias]\nname = !run",
            "[remote \"a\"]\nurl = ext::run",
            "[remote \"a\"]\nurl = ext:\"\":run",
            "[alias]\n[core]\nbare = \\\n[user]\nname = x",
        ] {
            assert!(!is_inert(config.as_bytes()), "{config:?}");
        }
    }
}
