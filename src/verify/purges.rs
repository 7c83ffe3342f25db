//! Checks that each purge is the owner's. Only then do its contents count as destroyed, and not as lost.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Audit, ProblemKind};
use crate::RepoPath;
use crate::base::time::Millis;
use crate::policy::signing::Domain;
use crate::records::{Event, EventKind, SignedPurge, Signer, key};

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct PurgeSummary {
    pub paths: Vec<RepoPath>,
    pub versions: usize,
    pub purged_at_ms: Millis,
}

impl Audit {
    fn is_owners(&self, SignedPurge { purge, signature, signers }: &SignedPurge) -> bool {
        let has_signed = |signer: &Signer| {
            signer.agent_id == self.report.owner_agent_id && signer.public_key.verifies(Domain::Purge, purge, signature)
        };
        purge.fs_id == self.report.fs_id && signers.iter().any(has_signed)
    }

    pub(super) fn check_purges<'a>(&mut self, events: impl Iterator<Item = &'a Event>) {
        for event in events.filter(|event| event.kind == EventKind::FsPurged) {
            let Some(SignedPurge { purge, .. }) =
                SignedPurge::deserialize(&event.data).ok().filter(|it| self.is_owners(it))
            else {
                self.find(
                    ProblemKind::Signature,
                    key::event(&event.event_id),
                    "is a purge that the owner did not sign",
                );
                continue;
            };
            let (versions, purged_at_ms) = (purge.contents.len(), event.created_at_ms);
            self.report.purges.push(PurgeSummary { paths: purge.paths, versions, purged_at_ms });
            self.purged.extend(purge.contents);
        }
    }
}
