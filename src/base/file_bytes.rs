//! A file's content as a part of a JSON message.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// These bytes are written as base64 when they cross a socket, and are not encoded within one process.
#[derive(Debug, PartialEq, schemars::JsonSchema)]
pub struct FileBytes(#[schemars(with = "String")] pub Vec<u8>);

impl Serialize for FileBytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for FileBytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        STANDARD.decode(String::deserialize(deserializer)?).map(Self).map_err(serde::de::Error::custom)
    }
}

#[test]
fn any_bytes_come_back_from_base64() {
    let json = serde_json::to_string(&FileBytes(vec![0, 255, 10])).unwrap();
    assert_eq!(json, r#""AP8K""#);
    assert_eq!(serde_json::from_str::<FileBytes>(&json).unwrap(), FileBytes(vec![0, 255, 10]));
}
