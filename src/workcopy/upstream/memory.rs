//! An upstream that lies in memory, and that a test can silence or break.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use parking_lot::{Mutex, RwLock, RwLockWriteGuard};

use super::{CommittedFile, Upstream};
use crate::api::{Listing, PolicyStamp, ReadScope, Usage};
use crate::base::hash::Hash;
use crate::base::ids::CommitId;
use crate::policy::region::{Region, Target};
use crate::staging::Origin;
use crate::store::{Change, Entry};
use crate::{Code, Error, RepoPath, Result};

type Files = BTreeMap<RepoPath, (Entry, Vec<u8>)>;

pub(crate) struct MemoryUpstream {
    commits: Mutex<HashMap<CommitId, Files>>,
    scope: Mutex<(u64, Region)>,
    silence: RwLock<()>,
    /// This many calls have an answer that they are holding back.
    pub waiting: AtomicUsize,
    pub is_down: AtomicBool,
    pub reads: AtomicUsize,
    pub listings: AtomicUsize,
    pub has_large_dirs: AtomicBool,
}

impl MemoryUpstream {
    pub(crate) fn new() -> Self {
        let (commits, silence, waiting, is_down, reads, listings, has_large_dirs) = Default::default();
        Self {
            commits,
            scope: Mutex::new((0, Region::everything())),
            silence,
            waiting,
            is_down,
            reads,
            listings,
            has_large_dirs,
        }
    }

    /// Adds a commit that holds these files, and the directories that lead to them.
    pub(crate) fn add_commit<'a>(&self, files: impl IntoIterator<Item = (&'a str, &'a [u8])>) -> CommitId {
        let (id, mut all) = (CommitId::random(), Files::new());
        for (path, bytes) in files {
            let path: RepoPath = path.parse().unwrap();
            all.extend(path.ancestors().map(|dir| (dir, (Entry::Dir, Vec::new()))));
            let entry = Entry::File { hash: Hash::of(bytes), size: bytes.len() as u64, executable: false };
            all.insert(path, (entry, bytes.to_vec()));
        }
        self.commits.lock().insert(id, all);
        id
    }

    pub(crate) fn diff(&self, from: CommitId, to: CommitId) -> Vec<Change> {
        let commits = self.commits.lock();
        let paths: std::collections::BTreeSet<_> = commits[&from].keys().chain(commits[&to].keys()).collect();
        let entry = |commit, path| commits[&commit].get(path).map(|(entry, _)| entry.clone());
        let changes =
            paths.into_iter().map(|path| Change { path: path.clone(), old: entry(from, path), new: entry(to, path) });
        changes.filter(|change| change.old != change.new).collect()
    }

    pub(crate) fn set_scope(&self, readable: Region) {
        let mut scope = self.scope.lock();
        *scope = (scope.0 + 1, readable);
    }

    /// No answer arrives until the guard is dropped.
    pub(crate) fn fall_silent(&self) -> RwLockWriteGuard<'_, ()> {
        self.silence.write()
    }

    fn deliver<T>(&self, answer: T) -> Result<T> {
        self.waiting.fetch_add(1, Ordering::SeqCst);
        drop(self.silence.read());
        self.waiting.fetch_sub(1, Ordering::SeqCst);
        if self.is_down.load(Ordering::SeqCst) {
            return Err(Error::new(Code::ServiceUnavailable, "the upstream is down"));
        }
        Ok(answer)
    }

    /// Gives what can be read at and beneath a path.
    fn within(&self, top: &Origin) -> Vec<(RepoPath, Entry)> {
        let (commits, readable) = (self.commits.lock(), self.scope.lock().1.clone());
        let beneath = commits[&top.commit].range(&top.path..).take_while(|(path, _)| path.is_within(&top.path));
        let seen =
            beneath.filter(
                |(path, (entry, _))| {
                    if entry.is_dir() { readable.may_reach(path) } else { readable.allows(Target::Path(path)) }
                },
            );
        seen.map(|(path, (entry, _))| (path.clone(), entry.clone())).collect()
    }
}

impl Upstream for MemoryUpstream {
    fn read_scope(&self) -> Result<ReadScope> {
        let (version, readable) = self.scope.lock().clone();
        Ok(ReadScope { purges: 0, head: None, stamp: PolicyStamp { version, valid_until_ms: None }, readable })
    }

    fn ask_permission(&self, path: &RepoPath, usage: Usage) -> Result<PolicyStamp> {
        let scope = self.read_scope()?;
        if usage != Usage::Enter && !scope.readable.allows(Target::Path(path)) {
            return Err(Error::new(Code::AudienceDenied, format!("the room may not see `{path}`")));
        }
        self.deliver(scope.stamp)
    }

    fn list(&self, dir: &Origin, _whole: bool) -> Result<Listing> {
        self.listings.fetch_add(1, Ordering::SeqCst);
        let children = self.within(dir).into_iter().filter(|(path, _)| *path != dir.path && path.parent() == dir.path);
        self.deliver(children.map(|(path, entry)| (path.name().to_owned(), entry)).collect())
    }

    fn entry(&self, at: &Origin) -> Result<Option<Entry>> {
        self.deliver(self.within(at).into_iter().find(|(path, _)| *path == at.path).map(|(_, entry)| entry))
    }

    fn entries(&self, dir: &Origin, names: &[String]) -> Result<Vec<Option<Entry>>> {
        names.iter().map(|name| self.entry(&Origin { commit: dir.commit, path: dir.path.join(name) })).collect()
    }

    fn removals(&self, dir: &Origin) -> Result<Vec<Change>> {
        self.deliver(
            self.within(dir).into_iter().map(|(path, old)| Change { path, old: Some(old), new: None }).collect(),
        )
    }

    /// Its commits have no hidden rule files.
    fn ask_hidden_rules(&self, _dir: &Origin, names: &[(String, bool)]) -> Result<Vec<bool>> {
        self.deliver(vec![false; names.len()])
    }

    fn read(&self, file: &CommittedFile, offset: u64, len: u64) -> Result<Vec<u8>> {
        self.reads.fetch_add(1, Ordering::SeqCst);
        let range = offset.min(file.size) as usize..(offset + len).min(file.size) as usize;
        let bytes = self.commits.lock()[&file.at.commit][&file.at.path].1[range].to_vec();
        self.deliver(bytes)
    }

    fn is_on_this_machine(&self) -> bool {
        false
    }

    fn is_quick_to_list(&self, _: &Origin) -> bool {
        false
    }

    fn prefers_single_names(&self, _: &Origin) -> bool {
        self.has_large_dirs.load(Ordering::SeqCst)
    }

    fn is_at_hand(&self, _: &CommittedFile, _offset: u64, _len: u64) -> bool {
        false
    }
}
