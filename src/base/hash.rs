//! SHA-256 over buffers and streams.

use std::io::{self, BufWriter, Read, Write};

use sha2::{Digest, Sha256};

use super::ids::Fingerprint;
pub use super::ids::Hash;

impl Hash {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    /// Gives the digest and the length of everything in `input`.
    pub(crate) fn of_reader(mut input: impl Read) -> io::Result<(Self, u64)> {
        let mut hasher = Hashing::new(io::sink());
        let mut buffered = BufWriter::with_capacity(1 << 18, &mut hasher);
        let size = io::copy(&mut input, &mut buffered)?;
        buffered.flush()?;
        drop(buffered);
        Ok((hasher.finish().0, size))
    }

    pub(crate) fn fingerprint(self) -> Fingerprint {
        Fingerprint(std::array::from_fn(|index| self.0[index]))
    }

    /// Gives the first half of the digest, for deriving an id.
    pub fn truncated(self) -> [u8; 16] {
        std::array::from_fn(|index| self.0[index])
    }
}

/// Hashes what passes through it.
pub struct Hashing<W> {
    out: W,
    state: Sha256,
}

impl<W: Write> Hashing<W> {
    pub fn new(out: W) -> Self {
        Self { out, state: Sha256::new() }
    }

    pub fn finish(self) -> (Hash, W) {
        (Hash(self.state.finalize().into()), self.out)
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.out.write(bytes)?;
        self.state.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
