//! Typed identifiers: a prefix and 32 lowercase hex digits.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::error::{Error, Result};
use super::time::Millis;

#[allow(clippy::expect_used, reason = "nothing is safe to do without the kernel's random source")]
pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel's random source works");
    bytes
}

/// Declares a fixed-size value that is prefixed hex in text and raw bytes in binary formats.
macro_rules! hex_value {
    ($(#[$doc:meta])* $name:ident, $prefix:literal, $len:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(pub [u8; $len]);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}{}", $prefix, hex::encode(self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                parse_hex(text, $prefix).map(Self)
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                if out.is_human_readable() { out.collect_str(self) } else { self.0.serialize(out) }
            }
        }

        impl JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({ "type": "string", "pattern": format!("^{}[0-9a-f]{{{}}}$", $prefix, $len * 2) })
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                if input.is_human_readable() {
                    String::deserialize(input)?.parse().map_err(serde::de::Error::custom)
                } else {
                    Deserialize::deserialize(input).map(Self)
                }
            }
        }
    };
}

macro_rules! ids {
    ($($name:ident $prefix:literal),* $(,)?) => {$(
        hex_value!($name, $prefix, 16);

        impl $name {
            pub fn random() -> Self {
                Self(random_bytes())
            }
        }
    )*};
}

ids! {
    AgentId "agt_",
    CommitId "cmt_",
    CredentialId "cred_",
    FsId "fs_",
    GrantId "grt_",
    IndexId "idx_",
    InstallationId "ins_",
    LockToken "lck_",
    PackId "pak_",
    ProfileId "srcp_",
    ProposalId "prp_",
    ShareId "shr_",
    TeamId "team_",
}

hex_value!(
    /// A SHA-256 digest.
    Hash, "sha256:", 32
);

hex_value!(
    /// The start of a chunk's hash, which is enough to tell it from the other chunks of one file.
    Fingerprint, "", 8
);

hex_value!(
    /// Names an FS together with the directory where it is attached.
    MountId, "", 16
);

fn parse_hex<const N: usize>(text: &str, prefix: &str) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    if let Some(digits) = text.strip_prefix(prefix)
        && !digits.bytes().any(|digit| digit.is_ascii_uppercase())
        && hex::decode_to_slice(digits, &mut bytes).is_ok()
    {
        return Ok(bytes);
    }
    Err(Error::invalid(format!("`{text}` is not `{prefix}` and {} lowercase hex digits", N * 2)))
}

impl CommitId {
    /// Gives enough of the id to name the commit in a command.
    pub fn short(&self) -> String {
        format!("cmt_{}", hex::encode(&self.0[..5]))
    }
}

impl ProposalId {
    pub fn short(&self) -> String {
        format!("prp_{}", hex::encode(&self.0[..5]))
    }

    /// Gives what its files are read by, as a commit's are. No commit may have this id.
    pub fn snapshot(self) -> CommitId {
        CommitId(self.0)
    }
}

/// Names an event. Order comes from `seq`, never from the time in here.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct EventId(String);

impl EventId {
    pub fn new(at: Millis) -> Self {
        Self(format!("evt_{at:013}_{}", hex::encode(random_bytes::<8>())))
    }
}

impl TryFrom<String> for EventId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let parts = text.strip_prefix("evt_").and_then(|rest| rest.split_once('_'));
        let valid = parts.is_some_and(|(time, nonce)| {
            time.len() == 13 && time.bytes().all(|digit| digit.is_ascii_digit()) && parse_hex::<8>(nonce, "").is_ok()
        });
        if valid { Ok(Self(text)) } else { Err(Error::invalid(format!("`{text}` is not an event id"))) }
    }
}

impl fmt::Display for EventId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Makes a secret that is fit for a login, an invite or a credential.
pub fn new_token() -> String {
    hex::encode(random_bytes::<32>())
}

/// The number of an inode in one working copy.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize, schemars::JsonSchema,
)]
pub struct Ino(pub u64);
