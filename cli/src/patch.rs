//! Changes as a patch that `git apply` accepts, or as a count of lines.

use std::io::{self, Write};
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use section::RepoPath;
use section::Result;
use section::base::limits::TEXT_BYTES;
use section::base::text::printable;
use section::store::merge::is_binary;
use section::store::{Change, Entry, Kind, Op};
use serde::Serialize;
use sha1::{Digest, Sha1};
use similar::{ChangeTag, TextDiff};

/// After this long a diff is still right, but no longer the shortest.
const EFFORT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Old,
    New,
}

/// One side of a file's change. `bytes` is `None` if it is too large to load.
struct Version {
    mode: &'static str,
    bytes: Option<Vec<u8>>,
}

pub struct FilePatch {
    path: RepoPath,
    old: Option<Version>,
    new: Option<Version>,
}

#[derive(Serialize)]
pub struct FileStat {
    pub path: RepoPath,
    pub op: Op,
    pub binary: bool,
    pub added: usize,
    pub removed: usize,
}

/// Git knows no directories, and spells a change between file and symlink as a removal and a creation.
pub fn split(change: &Change, read: impl Fn(Side, &RepoPath, u64) -> Result<Vec<u8>>) -> Result<Vec<FilePatch>> {
    let (old, new) = (change.old.as_ref().filter(|it| !it.is_dir()), change.new.as_ref().filter(|it| !it.is_dir()));
    let same_bytes = old.zip(new).is_some_and(|(old, new)| {
        old.kind() == Kind::File && new.kind() == Kind::File && old.version() == new.version()
    });
    let load = |side, entry: &Entry| {
        let bytes = match entry {
            Entry::Symlink { target } => Some(target.to_vec()),
            _ if same_bytes => Some(Vec::new()),
            _ => (entry.size() <= TEXT_BYTES).then(|| read(side, &change.path, entry.size())).transpose()?,
        };
        Ok::<_, section::Error>(Version { mode: entry.mode(), bytes })
    };
    let (before, after) =
        (old.map(|it| load(Side::Old, it)).transpose()?, new.map(|it| load(Side::New, it)).transpose()?);
    let sides = if old.map(Entry::kind) == new.map(Entry::kind) {
        vec![(before, after)]
    } else {
        vec![(before, None), (None, after)]
    };
    let patches = sides.into_iter().map(|(old, new)| FilePatch { path: change.path.clone(), old, new });
    let differs =
        |patch: &FilePatch| patch.modes().0 != patch.modes().1 || patch.bytes().is_none_or(|(old, new)| old != new);
    Ok(patches.filter(differs).collect())
}

/// How a patch is written. On a terminal, control characters are spelled out and binary content is left out.
#[derive(Clone, Copy)]
pub struct Look {
    pub terminal: bool,
    pub colour: bool,
}

impl Look {
    fn line(self, out: &mut dyn Write, style: Style, prefix: &str, text: &[u8]) -> io::Result<()> {
        if !self.terminal {
            return out.write_all(&[prefix.as_bytes(), text, b"\n"].concat());
        }
        let style = if self.colour { style } else { Style::new() };
        let shown: Vec<String> = text.split(|byte| *byte == b'\t').map(printable).collect();
        writeln!(out, "{style}{prefix}{}{style:#}", shown.join("\t"))
    }
}

fn quoted(prefix: &str, path: &RepoPath) -> String {
    let needs_escape = |byte: u8| byte.is_ascii_control() || matches!(byte, b'"' | b'\\');
    if !path.as_str().bytes().any(needs_escape) {
        return format!("{prefix}{path}");
    }
    let escape =
        |c: char| if c.is_ascii() && needs_escape(c as u8) { format!("\\{:03o}", c as u8) } else { c.to_string() };
    format!("\"{prefix}{}\"", path.as_str().chars().map(escape).collect::<String>())
}

fn lines(text: &[u8]) -> Vec<&[u8]> {
    text.split_inclusive(|byte| *byte == b'\n').collect()
}

impl FilePatch {
    fn modes(&self) -> (Option<&str>, Option<&str>) {
        (self.old.as_ref().map(|it| it.mode), self.new.as_ref().map(|it| it.mode))
    }

    /// An absent side is empty. `None` if either is too large.
    fn bytes(&self) -> Option<(&[u8], &[u8])> {
        fn side(version: &Option<Version>) -> Option<&[u8]> {
            version.as_ref().map_or(Some(&[]), |it| it.bytes.as_deref())
        }
        side(&self.old).zip(side(&self.new))
    }

    fn text(&self) -> Option<(&[u8], &[u8])> {
        self.bytes().filter(|(old, new)| !is_binary(old) && !is_binary(new))
    }

    pub fn stat(&self) -> FileStat {
        let (old, new) = self.text().map(|(old, new)| (lines(old), lines(new))).unwrap_or_default();
        let diff = TextDiff::configure().timeout(EFFORT).diff_slices(&old, &new);
        let count = |tag| diff.iter_all_changes().filter(|line| line.tag() == tag).count();
        let op = Op::between(self.old.is_some(), self.new.is_some());
        FileStat {
            path: self.path.clone(),
            op,
            binary: self.text().is_none(),
            added: count(ChangeTag::Insert),
            removed: count(ChangeTag::Delete),
        }
    }

    /// For a page to lay out, with no more than `most` bytes of text.
    pub fn laid_out(&self, most: usize) -> serde_json::Value {
        let (old, new) = self.text().map(|(old, new)| (lines(old), lines(new))).unwrap_or_default();
        let (mut shown, mut room) = (Vec::new(), most);
        let is_cut = each_line(&old, &new, |mark, numbers, text| {
            shown.push((mark, numbers, String::from_utf8_lossy(&text[..text.len().min(room)]).into_owned()));
            room = room.checked_sub(text.len() + 32).ok_or(())?;
            Ok::<_, ()>(())
        })
        .is_err();
        serde_json::json!({ "path": self.path, "modes": self.modes(), "binary": self.text().is_none(), "lines": shown, "cut": is_cut })
    }

    pub fn write(&self, out: &mut dyn Write, look: Look) -> io::Result<()> {
        let (a, b) = (quoted("a/", &self.path), quoted("b/", &self.path));
        let mut header = vec![format!("diff --git {a} {b}")];
        match self.modes() {
            (None, Some(mode)) => header.push(format!("new file mode {mode}")),
            (Some(mode), None) => header.push(format!("deleted file mode {mode}")),
            (Some(old), Some(new)) if old != new => {
                header.extend([format!("old mode {old}"), format!("new mode {new}")])
            }
            _ => {}
        }
        let name = |side: &Option<Version>, name| if side.is_some() { name } else { "/dev/null".to_owned() };
        let (a, b) = (name(&self.old, a), name(&self.new, b));
        // A tab ends a name that holds spaces.
        let end = |name: &str| if name.contains(' ') { "\t" } else { "" };
        let binary = self.bytes().filter(|_| self.text().is_none() && !look.terminal);
        match (self.text(), binary) {
            (Some((old, new)), _) if old == new => {}
            (Some(_), _) => header.extend([format!("--- {a}{}", end(&a)), format!("+++ {b}{}", end(&b))]),
            (None, Some(_)) => header.extend([
                format!("index {}..{}", blob_id(&self.old), blob_id(&self.new)),
                "GIT binary patch".to_owned(),
            ]),
            (None, None) => header.push(format!("Binary files {a} and {b} differ")),
        }
        header.iter().try_for_each(|line| look.line(out, Style::new().bold(), "", line.as_bytes()))?;
        self.text().map_or(Ok(()), |(old, new)| write_hunks(out, look, &lines(old), &lines(new)))?;
        binary.into_iter().flat_map(|(old, new)| [new, old]).try_for_each(|bytes| write_literal(out, bytes))
    }
}

/// Gives `each` every line of the hunks: its mark (`@` for a hunk's header), its numbers, and its bytes.
fn each_line<E>(
    old: &[&[u8]],
    new: &[&[u8]],
    mut each: impl FnMut(&'static str, [Option<usize>; 2], &[u8]) -> Result<(), E>,
) -> Result<(), E> {
    let diff = TextDiff::configure().timeout(EFFORT).diff_slices(old, new);
    for hunk in diff.unified_diff().iter_hunks() {
        each("@", [None; 2], hunk.header().to_string().as_bytes())?;
        for line in hunk.iter_changes() {
            let mark = match line.tag() {
                ChangeTag::Equal => " ",
                ChangeTag::Delete => "-",
                ChangeTag::Insert => "+",
            };
            let whole = line.value().strip_suffix(b"\n");
            each(
                mark,
                [line.old_index(), line.new_index()].map(|index| index.map(|index| index + 1)),
                whole.unwrap_or(line.value()),
            )?;
            if whole.is_none() {
                each("\\", [None; 2], b" No newline at end of file")?;
            }
        }
    }
    Ok(())
}

fn write_hunks(out: &mut dyn Write, look: Look, old: &[&[u8]], new: &[&[u8]]) -> io::Result<()> {
    each_line(old, new, |mark, _, text| match mark {
        "@" => look.line(out, AnsiColor::Cyan.on_default(), "", text),
        "-" => look.line(out, AnsiColor::Red.on_default(), mark, text),
        "+" => look.line(out, AnsiColor::Green.on_default(), mark, text),
        _ => look.line(out, Style::new(), mark, text),
    })
}

/// Git applies a binary patch only between the exact blobs that it names.
fn blob_id(version: &Option<Version>) -> String {
    let Some(bytes) = version.as_ref().and_then(|it| it.bytes.as_ref()) else { return "0".repeat(40) };
    hex::encode(Sha1::new().chain_update(format!("blob {}\0", bytes.len())).chain_update(bytes).finalize())
}

/// Deflated, in base-85 lines of up to 52 bytes, each led by a letter for its length.
fn write_literal(out: &mut dyn Write, bytes: &[u8]) -> io::Result<()> {
    let mut deflater = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::default());
    deflater.write_all(bytes)?;
    writeln!(out, "literal {}", bytes.len())?;
    for (chunk, length) in deflater.finish()?.chunks(52).map(|chunk| (chunk, chunk.len() as u8)) {
        let mut padded = chunk.to_vec();
        padded.resize(chunk.len().next_multiple_of(4), 0);
        let letter = if length <= 26 { b'A' + length - 1 } else { b'a' + length - 27 };
        writeln!(out, "{}{}", letter as char, base85::encode(&padded))?;
    }
    writeln!(out)
}
