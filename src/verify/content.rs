//! Hashes what the records name: objects in the store, and the plain files.

use rayon::prelude::*;

use super::{Audit, ProblemKind};
use crate::base::hash::Hashing;
use crate::base::ids::CommitId;
use crate::records::{Commit, CommitRecord, HeadRecord, Materialization, key};
use crate::source::{Exclusion, Expected, LeftOut, ScanOptions, recheck};
use crate::store::diff::{Everything, NodeChange};
use crate::store::files::{ObjectFile, is_damage};
use crate::store::object::{self, ObjectRef};
use crate::store::pack::HEADER;
use crate::store::tree::Node;
use crate::store::{Change, Entry};
use crate::{Code, RepoPath, Result};

impl Audit {
    /// Damage is a finding. Not being able to look is an error.
    fn unless_damaged<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(error) if is_damage(&error) => {
                let said = error.to_string();
                let (file, fault) = said.split_once(' ').unwrap_or_default();
                self.find(ProblemKind::Object, file, fault);
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    fn check_object(&self, object: &ObjectRef) -> Result<()> {
        let mut hashing = Hashing::new(std::io::sink());
        self.store.copy_to(object, &mut hashing)?;
        if hashing.finish().0 == object.hash { Ok(()) } else { Err(object::malformed()) }
    }

    /// Checks all that `to` has beyond `from`, and gives the changes unless a tree is damaged.
    pub(crate) fn check_content(
        &mut self,
        from: Option<ObjectRef>,
        to: Option<ObjectRef>,
    ) -> Result<Option<Vec<Change>>> {
        let changes = self.store.diff(&Everything, from, to, &RepoPath::root());
        let Some(changes) = self.unless_damaged(changes)? else { return Ok(None) };
        let mut objects: Vec<ObjectRef> = changes
            .iter()
            .filter_map(|change| if let Some(Node::File { content, .. }) = change.new { Some(content) } else { None })
            .collect();
        objects.retain(|object| !self.purged.contains(&object.hash) && self.seen_objects.insert(object.hash));
        self.report.objects += objects.len() as u64;
        self.report.bytes += objects.iter().map(|object| object.size).sum::<u64>();

        let faults: Vec<_> = objects.par_iter().filter_map(|object| self.check_object(object).err()).collect();
        for fault in faults {
            self.unless_damaged::<()>(Err(fault))?;
        }
        Ok(Some(changes.iter().map(NodeChange::change).collect()))
    }

    /// No read of an object passes over these bytes.
    pub(super) fn check_pack_versions(&mut self) -> Result<()> {
        for file in self.store.index.saved_packs()?.into_iter().map(ObjectFile::Pack) {
            match self.source.storage.read_range(file, 0, HEADER.len()) {
                // If anything needed it, that has been reported.
                Err(error) if error.code() == Code::MissingCommitSnapshot => {}
                found => {
                    _ = self
                        .unless_damaged(found.and_then(|it| if it == HEADER { Ok(()) } else { Err(file.damaged()) }))?
                }
            }
        }
        Ok(())
    }

    /// Gives what the scan left out.
    pub(super) fn check_files(&mut self, options: &ScanOptions) -> Result<Vec<LeftOut>> {
        let Some(tree) = self.head_tree else { return Ok(Vec::new()) };
        let scanned = self.source.checkout.scan(&self.store, tree, options);
        let mut scan = self.unless_damaged(scanned)?.unwrap_or_default();
        let audited = Expected::settled(self.report.commits, tree);
        recheck(&*self.source.checkout, &self.store, &mut scan, audited, || Ok(self.later_head()?.unwrap_or(audited)))?;
        let is_purged =
            |entry: &Option<Entry>| entry.as_ref().and_then(Entry::version).is_some_and(|it| self.purged.contains(&it));
        scan.differences.retain(|it| !(it.found.is_none() && is_purged(&it.expected)));
        for difference in scan.differences {
            let fault = if difference.expected.is_some() {
                "is missing, or is not what the head has"
            } else {
                "is in no commit"
            };
            self.find(ProblemKind::File, difference.path, fault);
        }
        Ok(scan.left_out)
    }

    /// Gives what the files should show if commits have come since the last one that was audited.
    fn later_head(&self) -> Result<Option<Expected>> {
        let commit = |id: Option<CommitId>| -> Result<Option<Commit>> {
            let record = id.map(|id| self.fetch::<CommitRecord>(&key::commit(id))).transpose()?;
            Ok(record.and_then(Result::ok).map(|record| record.commit))
        };
        let head = self.fetch::<HeadRecord>(key::HEAD)?.ok().filter(|head| head.height > self.report.commits);
        let Some(head) = commit(head.and_then(|head| head.commit_id))? else { return Ok(None) };
        let mut expected = Expected::settled(head.height, head.root_tree);
        if head.materialization_state != Materialization::Materialized {
            expected.earlier_tree = commit(head.parent_commit_id)?.and_then(|parent| parent.root_tree);
        }
        Ok(Some(expected))
    }

    /// Says whether the head has a path that the scan could not read.
    pub(super) fn is_tracked(&self, left_out: &LeftOut) -> Result<bool> {
        match left_out.repo_path() {
            Some(path) if left_out.reason == Exclusion::Unreadable => {
                Ok(self.store.find(self.head_tree.flatten(), &path)?.is_some())
            }
            _ => Ok(false),
        }
    }
}
