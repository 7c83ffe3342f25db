//! The authority's signature on each record that it puts in a backing source, over the record's name and exact bytes.
//! Agents sign what they did. Only the seal says that it was accepted, and in what order.

use super::signing::{Domain, PrivateKey, PublicKey, Signature};
use crate::base::hash::Hash;

const OPENING: &[u8] = b",\n  \"seal\": ";
const END: &[u8] = b"\n}\n";
/// This counts a signature in hex, with its quotes.
const SIGNATURE_BYTES: usize = 130;

/// Adds `seal` as the last field of an indented JSON object.
pub(crate) fn seal(key: &PrivateKey, name: &str, mut record: Vec<u8>) -> Vec<u8> {
    record.truncate(record.len().saturating_sub(b"\n}".len()));
    let signature = key.sign(Domain::Seal, &(name, Hash::of(&record)));
    record.extend([OPENING, &serde_json::to_vec(&signature).unwrap_or_default(), END].concat());
    record
}

pub(crate) fn is_sealed(key: &PublicKey, name: &str, record: &[u8]) -> bool {
    let parts = record.strip_suffix(END).and_then(|rest| rest.split_last_chunk::<SIGNATURE_BYTES>());
    parts.is_some_and(|(rest, written)| {
        let (Some(body), Ok(signature)) = (rest.strip_suffix(OPENING), serde_json::from_slice::<Signature>(written))
        else {
            return false;
        };
        !written.iter().any(u8::is_ascii_uppercase) && key.verifies(Domain::Seal, &(name, Hash::of(body)), &signature)
    })
}
