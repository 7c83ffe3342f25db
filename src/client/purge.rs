//! Signing a purge, and carrying it out.

use super::Client;
use crate::api::{ApplyPurge, PurgePlan};
use crate::base::ids::FsId;
use crate::base::time;
use crate::policy::signing::Domain;
use crate::records::Purge;
use crate::{RepoPath, Result, staging};

impl Client {
    /// Destroys what `plan` names and no more, at the authority and in this home's staging. Gives the plain files that stay.
    pub fn purge(&self, fs: FsId, paths: Vec<RepoPath>, plan: &PurgePlan) -> Result<Vec<RepoPath>> {
        let purge = Purge { fs_id: fs, paths, contents: plan.contents.clone(), issued_at_ms: time::now() };
        let signature = self.login.key.sign(Domain::Purge, &purge);
        let left = self.call(ApplyPurge { purge, signature })?;
        staging::sweep(self.home.dir(), fs, |_| true)?;
        Ok(left)
    }
}
