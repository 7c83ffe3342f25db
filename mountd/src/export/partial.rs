//! Handing over what was written to a large file whose committed bytes cannot be fetched.

use std::collections::HashSet;
use std::io::{self, Write};

use section::api::working_copy::{CommittedParts, ReadLocal};
use section::base::ids::Ino;
use section::base::limits::NAME_BYTES;
use section::base::path::join_bytes;
use section::base::sparse;
use section::base::text::printable;
use serde::Serialize;

use super::tree::split;
use super::{Exporter, write_file};

/// This leaves room in a name for the longest suffix.
const STEM_BYTES: usize = NAME_BYTES - 40;

/// It does not get the file's own name, since it could be taken for the whole.
#[derive(Serialize)]
pub struct PartialFile {
    pub path: String,
    /// This has all that was written, each byte at its offset, and zeros for the rest.
    pub written: String,
    /// This JSON file names the ranges that are missing, and the commit and path that have them.
    pub missing: String,
}

/// Gives names for the two files of a [`PartialFile`], which nothing else in the export has.
fn free_names(path: &[u8], taken: &mut HashSet<Vec<u8>>) -> [Vec<u8>; 2] {
    let (above, name) = split(path);
    let stem = join_bytes(above, &name[..name.len().min(STEM_BYTES)]);
    let mut suffix = ".partial".to_owned();
    for number in 2_u64.. {
        let written = [&stem, suffix.as_bytes()].concat();
        if !taken.contains(&written) && !taken.contains(&[&written[..], b".json"].concat()) {
            break;
        }
        suffix = format!(".partial{number}");
    }
    let names = ["", ".json"].map(|end| [&stem, suffix.as_bytes(), end.as_bytes()].concat());
    taken.extend(names.clone());
    names
}

impl Exporter<'_> {
    pub(super) fn export_partial(
        &mut self,
        path: &[u8],
        ino: Ino,
        size: u64,
        parts: &CommittedParts,
    ) -> io::Result<()> {
        let [written, missing] = free_names(path, &mut self.taken);
        write_file(&self.dest, &written, false, |file| {
            let mut offset = 0;
            for committed in parts.ranges.iter().chain([&(size..size)]) {
                while offset < committed.start {
                    let part = self.handle.perform(ReadLocal { ino, offset, written_only: true })?.0;
                    if part.is_empty() {
                        break;
                    }
                    sparse::write_at(file, &part, offset)?;
                    offset += part.len() as u64;
                }
                offset = offset.max(committed.end);
            }
            file.set_len(size)
        })?;
        write_file(&self.dest, &missing, false, |file| file.write_all(&serde_json::to_vec(parts)?))?;
        let [path, written, missing] = [path, &written, &missing].map(printable);
        self.report.partial.push(PartialFile { path, written, missing });
        Ok(())
    }
}
