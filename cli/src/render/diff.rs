//! Comparisons, as a patch, as a count of lines, or as JSON.

use std::io::{self, IsTerminal, Write};

use anstyle::{AnsiColor, Style};
use section::Result;
use section::base::error::Context;
use section::base::text::{count, printable};
use section::diff::{Comparison, FilePatch, FileStat, LineKind};
use section::records::PathRecord;
use serde_json::{Value, json};

use crate::output::{self, Output, Text};

/// Writes a patch for a reader: control characters are spelled out, and binary content is left out.
fn write_readable(out: &mut dyn Write, patch: &FilePatch, colour: bool) -> io::Result<()> {
    let mut write_line = |style: Style, prefix: &str, text: &[u8]| {
        let style = if colour { style } else { Style::new() };
        let shown: Vec<String> = text.split(|byte| *byte == b'\t').map(printable).collect();
        writeln!(out, "{style}{prefix}{}{style:#}", shown.join("\t"))
    };
    for line in patch.header() {
        write_line(Style::new().bold(), "", line.as_bytes())?;
    }
    patch.each_line(|line| {
        let style = match line.kind {
            LineKind::HunkHeader => AnsiColor::Cyan.on_default(),
            LineKind::Removed => AnsiColor::Red.on_default(),
            LineKind::Added => AnsiColor::Green.on_default(),
            LineKind::Context | LineKind::NoNewline => Style::new(),
        };
        write_line(style, line.kind.prefix(), line.text)
    })
}

/// Returns the patch for a reader, no further than the file that takes it past `enough` bytes.
pub(crate) fn readable_text(comparison: &Comparison<'_>, enough: usize) -> Result<String> {
    let mut text = Vec::new();
    for change in &comparison.changes {
        if text.len() > enough {
            break;
        }
        for patch in comparison.patches(change)? {
            write_readable(&mut text, &patch, false).doing("writing a patch")?;
        }
    }
    Ok(String::from_utf8_lossy(&text).into_owned())
}

/// Returns the changed paths for a JSON report, and spares the work when text is wanted.
pub(crate) fn paths_for_report(out: Output, comparison: &Comparison<'_>) -> Value {
    if !out.json {
        return Value::Null;
    }
    json!(comparison.changes.iter().map(PathRecord::from).collect::<Vec<_>>())
}

fn describe_stats(text: &mut Text, files: &[FileStat]) {
    let width = files.iter().map(|file| file.path.as_str().chars().count()).max().unwrap_or(0);
    for file in files {
        let size = match file {
            FileStat { purged: true, .. } => "purged".to_owned(),
            FileStat { binary: true, .. } => "binary".to_owned(),
            FileStat { added, removed, .. } => format!("+{added} -{removed}"),
        };
        text.line(format_args!(" {:width$} | {size}", file.path.as_str()));
    }
    text.line(format_args!(
        " {} changed, {}(+), {}(-)",
        count(files.len(), "file"),
        count(files.iter().map(|file| file.added).sum(), "insertion"),
        count(files.iter().map(|file| file.removed).sum(), "deletion")
    ));
}

/// Prints the heading and then the patch, or with `stat` the counts. For JSON, both are added to `report`.
pub(crate) fn print_comparison(
    out: Output,
    comparison: &Comparison<'_>,
    stat: bool,
    mut report: Value,
    heading: impl FnOnce(&mut Text),
) -> Result<()> {
    if !stat && !out.json {
        out.print(&(), heading)?;
        let (is_terminal, colour) = (io::stdout().is_terminal(), output::colour());
        return comparison.each_patch(|patch| {
            output::write_out(|out| if is_terminal { write_readable(out, &patch, colour) } else { patch.write(out) })
        });
    }
    let (mut files, mut patch_text) = (Vec::new(), Vec::new());
    comparison.each_patch(|patch| {
        files.push(patch.stat());
        if stat { Ok(()) } else { patch.write(&mut patch_text).doing("writing a patch") }
    })?;
    report["files"] = json!(files);
    report["patch"] = if stat { Value::Null } else { json!(String::from_utf8_lossy(&patch_text)) };
    out.print(&report, |text| {
        heading(text);
        describe_stats(text, &files);
    })
}
