//! Shares, by which an agent finds out about an FS that it may read.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{FsSummary, Request, array_struct};
use crate::base::ids::{FsId, ShareId};
use crate::base::time::Millis;
use crate::control::agents::CredentialBinding;
use crate::control::shares::Share;

/// Shares an FS with an agent. Sharing again keeps the share, and sets its expiry anew.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ShareFs {
    pub fs: FsId,
    pub agent: String,
    pub expires_at_ms: Option<Millis>,
}

impl Request for ShareFs {
    type Reply = Share;
}

/// Withdraws an agent's shares of an FS.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct UnshareFs {
    pub fs: FsId,
    pub agent: String,
}

impl Request for UnshareFs {
    type Reply = Vec<Share>;
}

/// A share, and the FS that it is for.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Offer {
    pub share: Share,
    pub fs: FsSummary,
}

/// Lists the shares whose FS the caller can still read.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListOffers;

impl Request for ListOffers {
    type Reply = Vec<Offer>;
}

/// Accepts a share of the caller's.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct AcceptShare(pub ShareId);

impl Request for AcceptShare {
    type Reply = AcceptedShare;
}

array_struct! {
    /// The share that was accepted, and the record that lets this installation in.
    pub struct AcceptedShare {
        pub offer: Offer,
        pub binding: CredentialBinding,
    }
}
