//! Merges text line by line. As in git, edits that touch each other conflict, and markers end as the file's lines do.
//!
//! `similar` has a merge of its own, but it joins edits to neighbouring lines and ends every marker with LF.

use std::ops::Range;
use std::time::{Duration, Instant};

use bstr::ByteSlice;
use foldhash::HashMap;
use similar::{Algorithm, DiffTag};

/// Only megabytes of a few lines that repeat at random take this long to compare.
const TIMEOUT: Duration = Duration::from_secs(5);

/// One side replaced the ancestor's lines `old` with its own lines `new`.
struct Edit {
    old: Range<usize>,
    new: Range<usize>,
}

struct Version<'a> {
    lines: Vec<&'a [u8]>,
    /// These are the edits that the merge has not reached yet, with the next one last.
    edits: Vec<Edit>,
    /// The last edit that it has passed ended at these lines of the ancestor and of this version.
    passed: (usize, usize),
}

impl Version<'_> {
    /// Gives this version's line for a line of the ancestor that lies before the next edit.
    fn line_at(&self, old_line: usize) -> usize {
        self.passed.1 + (old_line - self.passed.0)
    }

    /// Passes the next edit if it starts by `end`, and gives where in the ancestor it ends.
    fn pass_edit(&mut self, end: usize) -> Option<usize> {
        let edit = self.edits.pop_if(|edit| edit.old.start <= end)?;
        self.passed = (edit.old.end, edit.new.end);
        Some(edit.old.end)
    }
}

/// Gives the text and whether it is free of conflicts, or `None` if comparing the versions takes too long.
pub(crate) fn merge_text(ancestor: &[u8], ours: &[u8], theirs: &[u8]) -> Option<(Vec<u8>, bool)> {
    let [old_lines, our_lines, their_lines] =
        [ancestor, ours, theirs].map(|it| it.lines_with_terminator().collect::<Vec<_>>());
    // Numbers are much quicker to compare than lines.
    let mut numbers = HashMap::<&[u8], u32>::default();
    let [old_numbers, our_numbers, their_numbers] = [&old_lines, &our_lines, &their_lines].map(|lines| {
        let number = |line| {
            let next = numbers.len() as u32;
            *numbers.entry(line).or_insert(next)
        };
        lines.iter().copied().map(number).collect::<Vec<_>>()
    });
    let deadline = Instant::now() + TIMEOUT;
    let mut ours = Version { lines: our_lines, edits: edits(&old_numbers, &our_numbers, deadline), passed: (0, 0) };
    let mut theirs =
        Version { lines: their_lines, edits: edits(&old_numbers, &their_numbers, deadline), passed: (0, 0) };
    if Instant::now() > deadline {
        return None;
    }

    let first_lines = [ours.lines.first(), theirs.lines.first(), old_lines.first()];
    let is_crlf =
        first_lines.into_iter().flatten().find(|line| line.ends_with(b"\n")).is_some_and(|it| it.ends_with(b"\r\n"));
    let mut merged = Output { text: Vec::new(), is_clean: true, newline: if is_crlf { b"\r\n" } else { b"\n" } };
    let mut done = 0;
    while let Some(start) = [&ours, &theirs].iter().filter_map(|it| Some(it.edits.last()?.old.start)).min() {
        merged.add(&old_lines[done..start]);
        let (our_start, their_start) = (ours.line_at(start), theirs.line_at(start));
        done = start;
        while let Some(end) = ours.pass_edit(done).or_else(|| theirs.pass_edit(done)) {
            done = done.max(end);
        }
        let our_part = &ours.lines[our_start..ours.line_at(done)];
        let their_part = &theirs.lines[their_start..theirs.line_at(done)];
        if our_part == &old_lines[start..done] {
            merged.add(their_part);
        } else if their_part == &old_lines[start..done] || their_part == our_part {
            merged.add(our_part);
        } else {
            merged.add_conflict(our_part, their_part);
        }
    }
    merged.add(&old_lines[done..]);
    Some((merged.text, merged.is_clean))
}

/// Gives the last edit first.
fn edits(old: &[u32], new: &[u32], deadline: Instant) -> Vec<Edit> {
    let steps = similar::capture_diff_slices_deadline(Algorithm::Myers, old, new, Some(deadline));
    // A step's position in the text that it does not touch can be out of date, so positions are counted here.
    let (mut edits, mut old_line, mut new_line) = (Vec::new(), 0, 0);
    for step in steps {
        let (old_end, new_end) = (old_line + step.old_range().len(), new_line + step.new_range().len());
        if step.tag() != DiffTag::Equal {
            edits.push(Edit { old: old_line..old_end, new: new_line..new_end });
        }
        (old_line, new_line) = (old_end, new_end);
    }
    edits.reverse();
    edits
}

struct Output {
    text: Vec<u8>,
    is_clean: bool,
    newline: &'static [u8],
}

impl Output {
    fn add(&mut self, lines: &[&[u8]]) {
        for line in lines {
            self.text.extend_from_slice(line);
        }
    }

    fn add_marker(&mut self, marker: &[u8]) {
        if !self.text.is_empty() && !self.text.ends_with(b"\n") {
            self.text.extend_from_slice(self.newline);
        }
        self.add(&[marker, self.newline]);
    }

    /// Lines that both sides begin or end with stay outside the markers.
    fn add_conflict(&mut self, ours: &[&[u8]], theirs: &[&[u8]]) {
        let head = ours.iter().zip(theirs).take_while(|(a, b)| a == b).count();
        let tail = ours[head..].iter().rev().zip(theirs[head..].iter().rev()).take_while(|(a, b)| a == b).count();
        self.add(&ours[..head]);
        self.add_marker(b"<<<<<<< ours");
        self.add(&ours[head..ours.len() - tail]);
        self.add_marker(b"=======");
        self.add(&theirs[head..theirs.len() - tail]);
        self.add_marker(b">>>>>>> theirs");
        self.add(&ours[ours.len() - tail..]);
        self.is_clean = false;
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn merged(ancestor: &str, ours: &str, theirs: &str) -> (String, bool) {
        let (text, is_clean) = merge_text(ancestor.as_bytes(), ours.as_bytes(), theirs.as_bytes()).unwrap();
        (String::from_utf8(text).unwrap(), is_clean)
    }

    #[test]
    fn markers_end_as_the_files_lines_do() {
        let expected = "a\r\n<<<<<<< ours\r\nB\r\n=======\r\nC\r\n>>>>>>> theirs\r\n";
        assert_eq!(merged("a\r\nb", "a\r\nB", "a\r\nC\r\n"), (expected.to_owned(), false));
        assert_eq!(merged("", "B\n", "C\n").0, "<<<<<<< ours\nB\n=======\nC\n>>>>>>> theirs\n");
    }

    #[test]
    fn a_rewrite_of_many_lines_still_merges_with_an_edit_elsewhere() {
        let lines = |word: &str| (0..30_000).map(|n| format!("{word} {n}\n")).collect::<String>();
        let text = |top: &str, rest: &str| format!("{top}\n-\n{}", lines(rest));
        assert_eq!(merged(&text("a", "old"), &text("b", "old"), &text("a", "new")), (text("b", "new"), true));
    }

    /// All lines differ, so there is only one way to compare the versions, and git must find the same.
    #[test]
    fn random_edits_merge_as_git_merges_them() {
        let (mut random, dir, mut clean_merges) = (fastrand::Rng::with_seed(1), tempfile::tempdir().unwrap(), 0);
        for case in 0..200 {
            let mut version = |name: &str, odds: u32| {
                let mut text = String::new();
                for n in 0..12 {
                    text += &match random.u32(..odds) {
                        0 => String::new(),
                        1 => format!("{name} changed {n}\n"),
                        2 => format!("{name} added {n}\nline {n}\n"),
                        3 => format!("both changed {n}\n"),
                        _ => format!("line {n}\n"),
                    };
                }
                std::fs::write(dir.path().join(name), &text).unwrap();
                text
            };
            let (ancestor, ours, theirs) = (version("old", u32::MAX), version("ours", 24), version("theirs", 24));
            let git =
                Command::new("git").args(["merge-file", "-p", "ours", "old", "theirs"]).current_dir(&dir).output();
            let (git, (text, is_clean)) = (git.unwrap(), merged(&ancestor, &ours, &theirs));
            assert_eq!(is_clean, git.status.success(), "case {case}: {ours:?} {theirs:?}");
            assert!(!is_clean || text.as_bytes() == git.stdout, "case {case}: {ours:?} {theirs:?}");
            clean_merges += usize::from(is_clean);
        }
        assert!((40..160).contains(&clean_merges), "the cases are one-sided: {clean_merges}");
    }
}
