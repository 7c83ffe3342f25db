//! Names that users choose, and users' text on its way to a terminal.

use std::fmt::Write;

use super::error::{Error, Result};

/// Checks the name of an agent, FS, team, room, tag or record.
pub fn check_name(what: &str, name: &str) -> Result<()> {
    let valid = name.len() <= 64
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(is_name_char)
        && !["agt_", "fs_", "cmt_", "grt_", "prp_", "team_"].iter().any(|prefix| name.starts_with(prefix));
    if valid {
        return Ok(());
    }
    Err(Error::invalid(format!("`{name}` is not a valid {what} name"))
        .next("use 1 to 64 letters, digits, `.`, `_` or `-`, starting with a letter or digit and not like an id"))
}

pub fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-')
}

/// Spells out control characters, text-direction overrides and bytes that are not UTF-8.
pub fn printable(bytes: impl AsRef<[u8]>) -> String {
    let mut out = String::new();
    for chunk in bytes.as_ref().utf8_chunks() {
        for c in chunk.valid().chars() {
            if c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
                out.extend(c.escape_default());
            } else {
                out.push(c);
            }
        }
        for byte in chunk.invalid() {
            let _ = write!(out, "\\x{byte:02x}");
        }
    }
    out
}

/// Gives a number with its noun, as in "1 path" or "2 paths".
pub fn count(n: usize, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}

/// Gives the first few of `items`, for an error message.
pub fn some_of<T: std::fmt::Display>(items: &[T]) -> String {
    const SHOWN: usize = 5;
    let shown: Vec<String> = items.iter().take(SHOWN).map(|item| format!("`{item}`")).collect();
    match items.len().saturating_sub(SHOWN) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
