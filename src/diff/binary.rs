//! Git's encoding of a binary patch.

use std::io::{self, Write};

use sha1::{Digest, Sha1};

/// Git applies a binary patch only between the exact blobs that it names. It spells an absent file as zeros.
pub(super) fn blob_id(bytes: Option<&[u8]>) -> String {
    let Some(bytes) = bytes else { return "0".repeat(40) };
    hex::encode(Sha1::new().chain_update(format!("blob {}\0", bytes.len())).chain_update(bytes).finalize())
}

/// Writes the bytes deflated, in base-85 lines of up to 52 bytes, each led by a letter for its length.
pub(super) fn write_literal(out: &mut dyn Write, bytes: &[u8]) -> io::Result<()> {
    let mut deflater = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::default());
    deflater.write_all(bytes)?;
    writeln!(out, "literal {}", bytes.len())?;
    for chunk in deflater.finish()?.chunks(52) {
        let mut padded = chunk.to_vec();
        padded.resize(chunk.len().next_multiple_of(4), 0);
        let length = chunk.len() as u8;
        let letter = if length <= 26 { b'A' + length - 1 } else { b'a' + length - 27 };
        writeln!(out, "{}{}", letter as char, base85::encode(&padded))?;
    }
    writeln!(out)
}
