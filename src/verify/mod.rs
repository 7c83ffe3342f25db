//! Checks a backing source from what it holds alone: the owner's key vouches for the seal, the seal for each record and
//! its place, and the records for every object and file. It writes nothing, and runs beside live commits.

mod content;
mod history;
mod purges;
mod records;
mod rights;

use std::collections::HashSet;
use std::fmt::Display;
use std::path::Path;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::purges::PurgeSummary;
use crate::base::hash::Hash;
use crate::base::ids::{AgentId, CommitId, FsId};
use crate::base::path::RESERVED;
use crate::records::Charter;
use crate::source::directory::Directory;
use crate::source::{Exclusion, Fence, ScanOptions, Source};
use crate::store::object::ObjectRef;
use crate::store::reader::Store;
use crate::{Code, Error, Result};

/// Problems beyond this many are only counted.
const LISTED_PROBLEMS: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ProblemKind {
    /// A record was edited, removed, added or out of order.
    Record,
    Signature,
    /// A commit was accepted without the right to it.
    Rights,
    Object,
    /// A plain file that is not what the head says.
    File,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    pub kind: ProblemKind,
    pub subject: String,
    pub message: String,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Report {
    pub fs_id: FsId,
    pub name: String,
    pub owner_agent_id: AgentId,
    pub owner_fingerprint: Hash,
    pub head_commit_id: Option<CommitId>,
    pub commits: u64,
    pub events: u64,
    pub policy_records: u64,
    pub objects: u64,
    pub bytes: u64,
    /// Keys that are not paths and, in a directory that was taken over, what is ignored, stays local or cannot be read.
    /// A directory stands for all that it holds.
    pub passed_over: Vec<String>,
    /// The contents that these destroyed are not looked for.
    #[serde(default)]
    pub purges: Vec<PurgeSummary>,
    pub problem_count: usize,
    pub problems: Vec<Problem>,
}

/// How an audit avoids taking a commit in progress for damage.
pub(crate) enum Extent {
    /// An authority knows that the commits up to this height are at rest. Later ones are left for the next audit.
    UpTo(u64),
    /// Everything is checked. Writers are kept out, if they can be, until the records have been listed.
    Whole(Option<Box<dyn Fence>>),
}

pub(crate) struct Audit {
    pub charter: Charter,
    pub report: Report,
    source: Source,
    store: Store,
    last_height: u64,
    /// This is `None` if the history breaks off before the head.
    head_tree: Option<Option<ObjectRef>>,
    seen_objects: HashSet<Hash>,
    purged: HashSet<Hash>,
}

impl Audit {
    /// Checks the records, the history and its objects.
    pub(crate) fn begin(source: Source, extent: Extent) -> Result<Self> {
        let (last_height, fence) = match extent {
            Extent::UpTo(height) => (height, None),
            Extent::Whole(fence) => (u64::MAX, fence),
        };
        source.storage.forget_cached();
        let charter = records::read_charter(&*source.storage)?;
        let report = Report {
            fs_id: charter.fs.fs_id,
            name: charter.fs.name.clone(),
            owner_agent_id: charter.fs.owner_agent_id,
            owner_fingerprint: charter.owner_key.fingerprint(),
            head_commit_id: None,
            commits: 0,
            events: 0,
            policy_records: 0,
            objects: 0,
            bytes: 0,
            passed_over: Vec::new(),
            purges: Vec::new(),
            problem_count: 0,
            problems: Vec::new(),
        };
        let (store, seen_objects, purged) = (Store::new(source.storage.clone()), HashSet::new(), HashSet::new());
        let mut audit = Self { charter, report, source, store, last_height, head_tree: None, seen_objects, purged };
        let listing = audit.list_records(fence)?;
        audit.check_purges(listing.events.values());
        audit.replay(listing)?;
        audit.check_pack_versions()?;
        Ok(audit)
    }

    /// Checks the plain files. With no `options`, nothing else may be among them.
    pub(crate) fn finish(mut self, options: Option<ScanOptions>) -> Result<Report> {
        let is_shared = options.is_some();
        let options = options.unwrap_or(ScanOptions { no_ignore: true, ..ScanOptions::default() });
        for left_out in self.check_files(&ScanOptions { distrust: true, ..options })? {
            if left_out.path.strip_suffix('/') == Some(RESERVED) {
                continue;
            }
            if self.is_tracked(&left_out)? {
                self.find(ProblemKind::File, &left_out.path, left_out.reason);
            } else if is_shared || matches!(left_out.reason, Exclusion::NotAPath | Exclusion::Changing) {
                self.report.passed_over.push(left_out.path);
            } else {
                self.find(ProblemKind::File, &left_out.path, "is in no commit");
            }
        }
        Ok(self.report)
    }

    pub(crate) fn find(&mut self, kind: ProblemKind, subject: impl Display, message: impl Display) {
        let problem = Problem { kind, subject: subject.to_string(), message: message.to_string() };
        if !self.report.problems.contains(&problem) {
            self.report.problem_count += 1;
            if self.report.problem_count <= LISTED_PROBLEMS {
                self.report.problems.push(problem);
            }
        }
    }
}

/// Needs no login, no control store and no right to write.
pub fn verify_directory(root: &Path) -> Result<Report> {
    if !root.join(RESERVED).join("agentfs").exists() {
        return Err(Error::new(Code::VerificationFailed, format!("{} holds no records of an FS", root.display()))
            .next("name a backing directory; one that `init` governs is verified without `--source`"));
    }
    let source = Source::new(Directory::new(root.to_owned(), None));
    let fence = source.storage.fence(Duration::from_secs(30), &|| Ok(None)).ok().flatten();
    Audit::begin(source, Extent::Whole(fence))?.finish(None)
}
