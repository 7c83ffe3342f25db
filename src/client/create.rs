//! Commits made from files on disk: an import, a directory taken over, and adopted outside edits.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Client, Draft};
use crate::api::{
    Backing, BeginCreate, EndCreate, GetReadScope, Landed, NewFs, StageDrift, StagedDrift, check_summary,
};
use crate::authority::commit::REPOSITORY_PATHS;
use crate::authority::governance::owner_grant;
use crate::base::failpoint::failpoint;
use crate::base::ids::FsId;
use crate::base::{disk, time};
use crate::policy::signing::Domain;
use crate::records::{Charter, SchemaVersion};
use crate::source::{Exclusion, LeftOut, Progress, ScanOptions, directory};
use crate::staging::Staging;
use crate::{RepoPath, Result};

#[derive(Default)]
pub struct Imported {
    /// This is `None` if there was nothing to commit.
    pub landed: Option<Landed>,
    pub left_out: Vec<LeftOut>,
}

#[derive(Serialize, Deserialize)]
struct Ignored {
    schema_version: SchemaVersion,
    paths: Vec<RepoPath>,
}

impl Client {
    /// Creates an FS, with the content of `from` or of a directory taken over as its first commit.
    pub fn create(
        &self,
        name: &str,
        backing: Backing,
        from: Option<&Path>,
        options: &ScanOptions,
        progress: Progress<'_>,
    ) -> Result<(NewFs, Imported)> {
        let (fs, created_at_ms) = (FsId::random(), time::now());
        let signature = self.login.key.sign(Domain::Policy, &owner_grant(fs, &self.caller, created_at_ms));
        let created = self.call(BeginCreate { fs, name: name.to_owned(), backing, created_at_ms, signature })?;
        let definition = &created.definition;
        let imported = match from {
            Some(dir) => self.import(fs, dir, options, progress),
            None if definition.location.is_taken_over() => {
                self.adopt(fs, "Start from the existing files", options, progress)
            }
            None => Ok(Imported::default()),
        };
        let imported = imported.and_then(|imported| match imported.landed.as_ref().and_then(|it| it.failure.clone()) {
            Some(error) => Err(error.next("fix the cause and create it again")),
            None => Ok(imported),
        });
        failpoint("create.imported");
        let charter = Charter::new(&definition.record, definition.seal_key, self.login.key.public());
        let signature = imported.is_ok().then(|| self.login.key.sign(Domain::Charter, &charter));
        let ended = self.call(EndCreate { fs, signature });
        let imported = imported?;
        ended?;
        Ok((created, imported))
    }

    /// What would make a repository that runs commands is left out and named, so that it does not block the rest.
    fn import(&self, fs: FsId, dir: &Path, options: &ScanOptions, progress: Progress<'_>) -> Result<Imported> {
        let summary = format!("Import {}", dir.file_name().unwrap_or_default().display());
        let import_without = |planted: &[RepoPath]| {
            let staging = Staging::create(self.home.dir(), fs)?;
            let (mut changes, mut left_out) = directory::import(dir, options, &staging, progress)?;
            changes.retain(|staged| !planted.iter().any(|path| staged.change.path.is_within(path)));
            for path in planted {
                left_out.push(LeftOut::new(path.as_str().as_bytes(), false, Exclusion::Repository));
            }
            let draft = Draft { staging, base: None, summary: &summary, changes, rebase: false, adopt: false };
            self.submit_any(draft, left_out, progress)
        };
        import_without(&[]).or_else(|error| match error.detail(REPOSITORY_PATHS).map(Vec::<RepoPath>::deserialize) {
            Some(Ok(planted)) => import_without(&planted),
            _ => Err(error),
        })
    }

    /// Makes the outside edits in the backing source a commit of this agent's.
    pub fn adopt(&self, fs: FsId, summary: &str, options: &ScanOptions, progress: Progress<'_>) -> Result<Imported> {
        check_summary(summary)?;
        let staging = Staging::create(self.home.dir(), fs)?;
        let StagedDrift { base, changes, left_out } =
            self.call_with(StageDrift { fs, commit: staging.commit, options: options.clone() }, progress)?;
        let ignored = left_out.iter().filter(|it| it.reason == Exclusion::Ignored);
        let (mut paths, before): (Vec<RepoPath>, _) =
            (ignored.filter_map(LeftOut::repo_path).collect(), self.last_ignored(fs)?);
        // The list is the whole home's, and an agent that sees a part cannot tell what has left it.
        if !self.call(GetReadScope(fs))?.readable.is_everything() {
            paths.extend_from_slice(&before);
        }
        for unseen in left_out.iter().filter(|it| matches!(it.reason, Exclusion::Unreadable | Exclusion::Changing)) {
            let Some(dir) = unseen.repo_path() else { continue };
            paths.extend(before.iter().filter(|path| path.is_within(&dir)).cloned());
        }
        paths.sort();
        paths.dedup();
        if paths != before {
            disk::write_json(&self.home.ignored_file(fs), &Ignored { schema_version: SchemaVersion, paths })?;
        }
        self.submit_any(Draft { staging, base, summary, changes, rebase: true, adopt: true }, left_out, progress)
    }

    /// Gives what the last adoption ignored. A commit may have changed the rules since, and must not lay a secret open
    /// by that.
    pub fn last_ignored(&self, fs: FsId) -> Result<Vec<RepoPath>> {
        Ok(disk::read_json(&self.home.ignored_file(fs))?.map_or_else(Vec::new, |it: Ignored| it.paths))
    }

    fn submit_any(&self, draft: Draft<'_>, left_out: Vec<LeftOut>, progress: Progress<'_>) -> Result<Imported> {
        let landed = if draft.changes.is_empty() { None } else { Some(self.submit(draft, progress)?) };
        Ok(Imported { landed, left_out })
    }
}
