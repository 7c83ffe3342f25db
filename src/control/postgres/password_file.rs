//! libpq's password file, whose lines are `host:port:database:user:password`.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Gives the password of the first line that matches the host, port, database and user.
///
/// A file that cannot be used is passed over, as libpq does, since the server may not ask for a password.
pub(super) fn find(file: &Path, wanted: [&str; 4]) -> Option<String> {
    let metadata = std::fs::metadata(file).ok()?;
    if !metadata.is_file() || metadata.mode() & 0o077 != 0 {
        tracing::warn!("passing over {}: a password file must be a plain file of mode 0600", file.display());
        return None;
    }
    let bytes = std::fs::read(file).ok()?;
    String::from_utf8_lossy(&bytes).lines().find_map(|line| password_in(line, wanted))
}

fn password_in(line: &str, wanted: [&str; 4]) -> Option<String> {
    if line.starts_with('#') {
        return None;
    }
    let mut rest = line;
    for value in wanted {
        let (field, after) = next_field(rest);
        if field != value && !rest.starts_with("*:") {
            return None;
        }
        rest = after?;
    }
    Some(next_field(rest).0)
}

/// Gives the text up to the first colon that is not escaped, and what follows that colon.
fn next_field(text: &str) -> (String, Option<&str>) {
    let mut field = String::new();
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        match character {
            ':' => return (field, Some(characters.as_str())),
            '\\' => field.push(characters.next().unwrap_or('\\')),
            _ => field.push(character),
        }
    }
    (field, None)
}
