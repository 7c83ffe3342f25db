//! Ed25519 signatures. Each kind of statement has its own domain tag, so that it verifies as nothing else.

use ed25519_dalek::{Signer, SigningKey, VerifyingKey};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::hash::Hash;
use crate::base::ids::random_bytes;

#[derive(Clone, Copy)]
pub enum Domain {
    Policy,
    Commit,
    Proposal,
    Snapshot,
    Purge,
    Verdict,
    Charter,
    Seal,
}

impl Domain {
    fn message(self, statement: &impl Serialize) -> Vec<u8> {
        let mut message = match self {
            Self::Policy => b"section-grant-v1\n".to_vec(),
            Self::Commit => b"section-commit-v1\n".to_vec(),
            Self::Proposal => b"section-proposal-v1\n".to_vec(),
            Self::Snapshot => b"section-snapshot-v1\n".to_vec(),
            Self::Purge => b"section-purge-v1\n".to_vec(),
            Self::Verdict => b"section-verdict-v1\n".to_vec(),
            Self::Charter => b"section-charter-v1\n".to_vec(),
            Self::Seal => b"section-seal-v1\n".to_vec(),
        };
        // Statements are plain structs, which always serialize.
        let _ = serde_json::to_writer(&mut message, statement);
        message
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct PrivateKey(#[serde(with = "hex")] [u8; 32]);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PublicKey(
    #[serde(with = "hex")]
    #[schemars(with = "String")]
    [u8; 32],
);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Signature(
    #[serde(with = "hex")]
    #[schemars(with = "String")]
    [u8; 64],
);

impl PrivateKey {
    pub fn generate() -> Self {
        Self(random_bytes())
    }

    pub(crate) fn public(&self) -> PublicKey {
        PublicKey(SigningKey::from_bytes(&self.0).verifying_key().to_bytes())
    }

    pub fn sign(&self, domain: Domain, statement: &impl Serialize) -> Signature {
        Signature(SigningKey::from_bytes(&self.0).sign(&domain.message(statement)).to_bytes())
    }
}

impl PublicKey {
    pub fn fingerprint(&self) -> Hash {
        Hash::of(self.0)
    }

    pub fn verifies(&self, domain: Domain, statement: &impl Serialize, signature: &Signature) -> bool {
        let signature = ed25519_dalek::Signature::from_bytes(&signature.0);
        VerifyingKey::from_bytes(&self.0)
            .is_ok_and(|key| key.verify_strict(&domain.message(statement), &signature).is_ok())
    }
}
