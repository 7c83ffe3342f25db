//! Filling a new file so that its blocks of zeros stay holes.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

const BLOCK: usize = 4096;

pub(crate) fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(BLOCK).all(|block| *block == [0; BLOCK][..block.len()])
}

/// Writes to a part of `file` that holds nothing yet. Zeros at the end do not make the file longer.
pub fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    let mut start = 0;
    for (index, block) in bytes.chunks(BLOCK).enumerate() {
        if is_zero(block) {
            file.write_all_at(&bytes[start..index * BLOCK], offset + start as u64)?;
            start = index * BLOCK + block.len();
        }
    }
    file.write_all_at(&bytes[start..], offset + start as u64)
}

/// Lets `fill` write all of an empty file.
pub fn fill(file: &File, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let mut writer = Writer { file, len: 0, ends_in_zero: false };
    fill(&mut writer)?;
    if writer.ends_in_zero { file.set_len(writer.len) } else { Ok(()) }
}

struct Writer<'a> {
    file: &'a File,
    len: u64,
    ends_in_zero: bool,
}

impl Write for Writer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        write_at(self.file, bytes, self.len)?;
        self.len += bytes.len() as u64;
        self.ends_in_zero = bytes.last().map_or(self.ends_in_zero, |last| *last == 0);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
