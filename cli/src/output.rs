//! Standard output: JSON for programs, or text for people in which users' words cannot steer the terminal.

use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use section::base::text::printable;
use section::store::{Kind, Op};
use section::{Error, Result};
use serde::Serialize;

#[derive(Clone, Copy)]
pub(crate) struct Output {
    pub json: bool,
}

/// Lines for people.
#[derive(Default)]
pub struct Text(String);

impl From<Text> for String {
    fn from(text: Text) -> Self {
        text.0
    }
}

impl Text {
    pub fn to_stderr(&self) {
        // With nowhere left to write, the exit status still tells.
        let _ = io::stderr().write_all(self.0.as_bytes());
    }

    pub fn line(&mut self, line: impl Display) {
        self.0.push_str(printable(line.to_string()).trim_end());
        self.0.push('\n');
    }

    pub fn change(&mut self, op: Op, kind: Kind, path: impl Display) {
        self.line(format_args!("  {op:<6}  {path}{}", if kind == Kind::Dir { "/" } else { "" }));
    }

    /// Writes the first `most` of `items`, and a count of the rest.
    pub fn some<T>(&mut self, items: &[T], most: usize, mut write: impl FnMut(&mut Self, &T)) {
        for item in items.iter().take(most) {
            write(self, item);
        }
        if items.len() > most {
            self.line(format_args!("  and {} more (--json lists all)", items.len() - most));
        }
    }

    /// Prints `empty` instead if there are no rows.
    pub fn table<const N: usize>(&mut self, header: [&str; N], rows: impl Iterator<Item = [String; N]>, empty: &str) {
        let rows: Vec<[String; N]> = [header.map(str::to_owned)].into_iter().chain(rows).collect();
        if rows.len() == 1 {
            return self.line(empty);
        }
        let widths: [usize; N] =
            std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
        for row in &rows {
            self.line(
                row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect::<Vec<_>>().join("  "),
            );
        }
    }
}

const READER_GONE: &str = "reader_gone";

/// Writes to standard output. If the reader has left, the error is one that [`Output::fail`] passes over.
pub(crate) fn write_out(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    write(&mut out).and_then(|()| out.flush()).map_err(|cause| match cause.kind() {
        io::ErrorKind::BrokenPipe => Error::io("standard output", cause).with(READER_GONE, true),
        _ => Error::io("standard output", cause),
    })
}

impl Output {
    /// Prints one JSON document on one line, or else the text. With nobody reading, the command goes on all the same.
    pub(crate) fn print(self, value: &impl Serialize, describe: impl FnOnce(&mut Text)) -> Result<()> {
        match self.stream(value, describe) {
            Err(error) if error.detail(READER_GONE).is_some() => Ok(()),
            outcome => outcome,
        }
    }

    /// This is like `print`, for one record of many, but it fails once nobody is reading.
    pub(crate) fn stream(self, value: &impl Serialize, describe: impl FnOnce(&mut Text)) -> Result<()> {
        write_out(|out| {
            if self.json {
                serde_json::to_writer(&mut *out, value)?;
                return out.write_all(b"\n");
            }
            let mut text = Text::default();
            describe(&mut text);
            out.write_all(text.0.as_bytes())
        })
    }

    pub(crate) fn fail(self, error: &Error) -> ExitCode {
        if error.detail(READER_GONE).is_some() {
            return ExitCode::SUCCESS;
        }
        // With nowhere left to write, the exit status still tells.
        if self.json {
            let _ = self.print(&serde_json::json!({ "error": error }), |_| {});
        } else {
            let _ = writeln!(io::stderr(), "{}", error.explained());
        }
        ExitCode::from(if error.is_invalid_input() { 2 } else { 1 })
    }
}

pub(crate) fn colour() -> bool {
    io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// Progress on standard error: a bar on a terminal, and otherwise a line now and then.
pub(crate) struct Meter {
    bar: ProgressBar,
    last_line: Mutex<Instant>,
}

impl Meter {
    pub(crate) fn new() -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} files")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::no_length().with_style(style).with_finish(indicatif::ProgressFinish::AndClear);
        Self { bar, last_line: Mutex::new(Instant::now()) }
    }

    pub(crate) fn update(&self, done: usize, total: usize) {
        if !self.bar.is_hidden() {
            self.bar.set_length(total as u64);
            self.bar.set_position(done as u64);
        } else if let Some(mut last) =
            self.last_line.try_lock().ok().filter(|last| last.elapsed() > Duration::from_secs(1))
        {
            *last = Instant::now();
            let _ = writeln!(io::stderr(), "{done}/{total} files");
        }
    }
}
