//! Hashes what the records name: objects in the store, and the plain files.

use rayon::prelude::*;

use super::{Audit, Kind, Pause};
use crate::base::hash::Hashing;
use crate::records::{CommitRecord, HeadRecord, key};
use crate::source::{LeftOut, ScanOptions};
use crate::store::Change;
use crate::store::diff::{Everything, NodeChange};
use crate::store::object::{HEADER, ObjectRef};
use crate::store::tree::Node;
use crate::{Code, RepoPath, Result};

impl Audit {
    /// Damage is a finding. Not being able to look is an error.
    fn unless_damaged<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(error) if matches!(error.code(), Code::MalformedSharedMetadata | Code::MissingCommitSnapshot) => {
                let said = error.to_string();
                let (file, fault) = said.split_once(' ').unwrap_or_default();
                self.find(Kind::Object, file, fault);
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    fn check_object(&self, object: &ObjectRef) -> Result<()> {
        let mut hashing = Hashing::new(std::io::sink());
        self.store.copy_to(object, &mut hashing)?;
        if hashing.finish().0 == object.hash { Ok(()) } else { Err(object.location().0.damaged()) }
    }

    /// Checks all that `to` has beyond `from`, and gives the changes unless a tree is damaged.
    pub fn check_content(&mut self, from: Option<ObjectRef>, to: Option<ObjectRef>) -> Result<Option<Vec<Change>>> {
        let changes = self.store.diff(&Everything, from, to, &RepoPath::root());
        let Some(changes) = self.unless_damaged(changes)? else { return Ok(None) };
        let mut objects: Vec<ObjectRef> = changes
            .iter()
            .filter_map(|change| if let Some(Node::File { content, .. }) = change.new { Some(content) } else { None })
            .collect();
        objects.retain(|object| self.seen_objects.insert(*object));
        self.report.objects += objects.len() as u64;
        self.report.bytes += objects.iter().map(|object| object.size).sum::<u64>();

        let mut faults: Vec<_> = objects.par_iter().filter_map(|object| self.check_object(object).err()).collect();
        for (file, _) in
            objects.iter().chain(&to).map(ObjectRef::location).filter(|(file, _)| self.seen_files.insert(*file))
        {
            let header = self.source.read_range(file, 0, HEADER.len());
            faults.extend(header.and_then(|found| if found == HEADER { Ok(()) } else { Err(file.damaged()) }).err());
        }
        faults.into_iter().try_for_each(|fault| self.unless_damaged::<()>(Err(fault)).map(drop))?;
        Ok(Some(changes.iter().map(NodeChange::change).collect()))
    }

    /// Gives what the scan left out.
    pub(super) fn check_files(&mut self, options: &ScanOptions, pause: Pause<'_>) -> Result<Vec<LeftOut>> {
        let Some(mut tree) = self.head_tree else { return Ok(Vec::new()) };
        let scanned = self.source.scan(&self.store, tree, options);
        let scan = self.unless_damaged(scanned)?.unwrap_or_default();
        if scan.differences.is_empty() {
            return Ok(scan.left_out);
        }
        // A commit may have come meanwhile, so what differed is looked at again with the writers kept out.
        let _paused = pause()?;
        let head = self
            .fetch::<HeadRecord>(key::HEAD)?
            .ok()
            .and_then(|head| head.commit_id.filter(|_| head.height > self.report.commits));
        if let Some(Ok(record)) = head.map(|id| self.fetch::<CommitRecord>(&key::commit(id))).transpose()? {
            tree = record.commit.root_tree;
        }
        let (mut wrong, mut moved) = (Vec::new(), Vec::new());
        for difference in scan.differences {
            let entry = self.store.find(tree, &difference.path)?.map(|node| node.entry());
            match head {
                None => wrong.push((difference.path, entry)),
                Some(_) => moved.push(Change { path: difference.path, old: entry.clone(), new: entry }),
            }
        }
        let drifted = self.source.drifted(&moved)?;
        wrong
            .extend(moved.into_iter().filter(|it| drifted.binary_search(&it.path).is_ok()).map(|it| (it.path, it.new)));
        for (path, entry) in wrong {
            self.find(
                Kind::File,
                path,
                if entry.is_some() { "is missing, or is not what the head has" } else { "is in no commit" },
            );
        }
        Ok(scan.left_out)
    }
}
