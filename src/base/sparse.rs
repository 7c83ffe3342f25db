//! Writing a new file so that its long runs of zeros are holes.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

const HOLE_BYTES: usize = 16 << 10;
static ZEROS: [u8; HOLE_BYTES] = [0; HOLE_BYTES];

/// The file must be empty. A hole at its end is there only after `flush`.
pub(crate) struct SparseWriter<'a> {
    file: &'a File,
    position: u64,
    ends_in_hole: bool,
}

impl<'a> SparseWriter<'a> {
    pub(crate) fn new(file: &'a File) -> Self {
        Self { file, position: 0, ends_in_hole: false }
    }
}

impl Write for SparseWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let is_hole = bytes.starts_with(&ZEROS);
        let alike = bytes.chunks(HOLE_BYTES).take_while(|part| (*part == ZEROS) == is_hole);
        let len = alike.map(<[u8]>::len).sum();
        if !is_hole {
            self.file.write_all_at(&bytes[..len], self.position)?;
        }
        self.position += len as u64;
        self.ends_in_hole = is_hole || (len == 0 && self.ends_in_hole);
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.ends_in_hole { self.file.set_len(self.position) } else { Ok(()) }
    }
}
