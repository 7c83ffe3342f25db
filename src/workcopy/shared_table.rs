//! The table behind its lock. An operation that needs something slow says so, and is run again once that has been fetched
//! with the lock released. So no fetch, copy or merge holds up an unrelated call.

use std::collections::HashSet;
use std::io::Read;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex, MutexGuard};
use rayon::prelude::*;

use super::error::{FsError, FsResult};
use super::needs::{Answer, Fetched, FileMerge, MergedFile, Need};
use super::node::{Attr, Ino};
use super::snapshot::FileSnapshot;
use super::table::{CHUNK, ChangeScan, Consistency, Occasion, Table, Tolerance, Uncommitted};
use super::upstream::{CommittedFile, Upstream};
use crate::api::ReadScope;
use crate::base::error::Context;
use crate::base::hash::Hash;
use crate::base::ids::CommitId;
use crate::policy::region::Region;
use crate::store::Entry;
use crate::store::merge::{Merged, Side, merge_file};
use crate::{Code, RepoPath, Result};

/// An operation that has paused changes lets them go on while it waits for its upstream. Those changes can make it need
/// more, so it does that only this often.
const MOST_RESUMPTIONS: u32 = 8;

pub struct SharedTable {
    table: Mutex<Table>,
    resumed: Condvar,
    upstream: Arc<dyn Upstream>,
}

/// One caller's operation, through all its attempts.
struct Operation<'a> {
    shared: &'a SharedTable,
    fetched: Option<Box<Fetched>>,
    resumptions: u32,
    /// These hold merged text, and have no name until the operation gives them one.
    held: Vec<Ino>,
}

impl Operation<'_> {
    fn attempt<T>(&mut self, work: &mut impl FnMut(&mut Table) -> FsResult<T>) -> FsResult<T> {
        let mut table = self.shared.table.lock();
        let outcome = table.with_fetched(&mut self.fetched, work);
        if matches!(outcome, Err(FsError::Needs(_))) {
            MutexGuard::unlock_fair(table);
        }
        outcome
    }

    fn fetch(&mut self, needs: Vec<Need>) {
        // A merge is the reason for a pause, and its files have been fetched once already.
        let asks_upstream = needs.iter().any(|need| !matches!(need, Need::Merge(_) | Need::Yield));
        let resumes = self.has_paused() && asks_upstream && self.resumptions < MOST_RESUMPTIONS;
        if resumes {
            self.resumptions += 1;
            self.resume_changes();
        }
        let (shared, fetched) = (self.shared, self.fetched.get_or_insert_default());
        let needs = needs.into_iter().map(|need| need.or_listing(|dir| !shared.upstream.prefers_single_names(dir)));
        let (merges, others): (Vec<_>, Vec<_>) = needs.partition(|need| matches!(need, Need::Merge(_)));
        let fetch = |need: Need| if fetched.has(&need) { None } else { Some((shared.fetch(&need).transpose()?, need)) };
        let mut answers: Vec<_> = others.into_iter().filter_map(fetch).collect();
        if !merges.is_empty() {
            answers.par_extend(merges.into_par_iter().filter_map(fetch));
        }
        for (answer, need) in answers {
            if let Ok(Answer::Merge(MergedFile { text: Some(ino), .. })) = answer {
                self.held.push(ino);
            }
            fetched.insert(need, answer);
        }
        if resumes {
            self.pause_changes();
        }
    }

    fn run<T>(&mut self, mut work: impl FnMut(&mut Table) -> FsResult<T>) -> FsResult<T> {
        loop {
            match self.attempt(&mut work) {
                Err(FsError::Needs(needs)) => self.fetch(needs),
                outcome => return outcome,
            }
        }
    }

    /// Makes other callers' changes wait until this operation ends. Their lookups and reads go on.
    fn pause_changes(&mut self) {
        if !self.has_paused() {
            let mut table = self.shared.table.lock();
            self.shared.resumed.wait_while(&mut table, |table| table.is_paused);
            table.is_paused = true;
            self.fetched.get_or_insert_default().has_paused = true;
        }
    }

    fn has_paused(&self) -> bool {
        self.fetched.as_ref().is_some_and(|fetched| fetched.has_paused)
    }

    fn resume_changes(&mut self) {
        if self.has_paused() {
            self.fetched.get_or_insert_default().has_paused = false;
            self.shared.table.lock().is_paused = false;
            self.shared.resumed.notify_all();
        }
    }
}

impl Drop for Operation<'_> {
    fn drop(&mut self) {
        self.resume_changes();
        for ino in self.held.drain(..) {
            self.shared.lock().forget(ino, 1);
        }
    }
}

impl SharedTable {
    pub(super) fn new(table: Table, upstream: Arc<dyn Upstream>) -> Self {
        Self { table: Mutex::new(table), resumed: Condvar::new(), upstream }
    }

    /// This is for what needs nothing fetched.
    pub fn lock(&self) -> MutexGuard<'_, Table> {
        self.table.lock()
    }

    fn operation(&self) -> Operation<'_> {
        Operation { shared: self, fetched: None, resumptions: 0, held: Vec::new() }
    }

    /// Runs `work` under the lock, as often as it takes. It must pass [`FsError::Needs`] on.
    pub fn with<T>(&self, work: impl FnMut(&mut Table) -> FsResult<T>) -> FsResult<T> {
        self.operation().run(work)
    }

    /// This is like [`Self::with`], but gives `None`, and changes nothing, if it would have to wait for anything slow.
    pub fn try_with<T>(&self, mut work: impl FnMut(&mut Table) -> FsResult<T>) -> Option<FsResult<T>> {
        let mut operation = self.operation();
        loop {
            match operation.attempt(&mut work) {
                Err(FsError::Needs(needs)) if needs.iter().all(|need| self.is_quick(need)) => {
                    operation.fetch(needs.into_iter().map(|need| need.or_listing(|_| true)).collect());
                }
                Err(FsError::Needs(_)) => return None,
                outcome => return Some(outcome),
            }
        }
    }

    fn is_quick(&self, need: &Need) -> bool {
        match need {
            Need::Bytes { file, len } => *len <= CHUNK && self.upstream.is_at_hand(file, 0, *len),
            Need::Listing { dir, .. } | Need::Entries { dir, .. } => self.upstream.is_quick_to_list(dir),
            Need::Permission { .. } => self.upstream.is_on_this_machine(),
            _ => false,
        }
    }

    /// Gives `None` where there is no answer to keep, and the operation is only to be tried again.
    fn fetch(&self, need: &Need) -> Result<Option<Answer>> {
        let upstream = &self.upstream;
        Ok(Some(match need {
            Need::Listing { dir, whole } => Answer::Listing(upstream.list(dir, *whole)?),
            Need::Removals(dir) => Answer::Removals(upstream.removals(dir)?),
            Need::Entry(at) => Answer::Entry(upstream.entry(at)?),
            Need::Entries { dir, names } => Answer::Entries(upstream.entries(dir, names)?),
            Need::Bytes { file, len } => Answer::Bytes(upstream.read(file, 0, *len)?),
            Need::CopyUp { file, len, durable } => self.copy_up(file, *len, *durable)?,
            Need::HiddenRules { dir, names } => Answer::HiddenRules(upstream.ask_hidden_rules(dir, names)?),
            Need::Permission { path, usage } => {
                let stamp = upstream.ask_permission(path, *usage)?;
                if !self.lock().shows_scope(stamp) {
                    self.follow_scope(upstream.read_scope())?;
                }
                Answer::Permitted
            }
            Need::Merge(file) => return self.merge(file),
            Need::Yield => return Ok(None),
            Need::Resumption => {
                self.resumed.wait_while(&mut self.lock(), |table| table.is_paused);
                return Ok(None);
            }
        }))
    }

    fn copy_up(&self, file: &CommittedFile, len: u64, durable: bool) -> FsResult<Answer> {
        let copy = self.lock().new_host_file()?;
        for offset in (0..len).step_by(CHUNK as usize) {
            copy.write_at(&self.upstream.read(file, offset, CHUNK.min(len - offset))?, offset)?;
        }
        copy.set_len(len)?;
        if durable {
            copy.sync()?;
        }
        Ok(Answer::CopyUp(copy))
    }

    /// Gives `None` if our side has changed since the merge was asked for.
    fn merge(&self, file: &FileMerge) -> Result<Option<Answer>> {
        let Some(ours) = self.lock().snapshot(file.ours).ok().filter(|ours| ours.revision == file.revision) else {
            return Ok(None);
        };
        let our_hash = match self.hash(&ours) {
            Err(error) if error.is_denial() || error.code() == Code::ContentPurged => None,
            hash => Some(hash?),
        };
        let answer = |merged, text| Ok(Some(Answer::Merge(MergedFile { our_hash, merged, text })));
        let (Some((_, theirs)), Some(hash)) = (&file.theirs, our_hash) else {
            return answer(Merged::Unmergeable, None);
        };
        let read = |side, _| {
            let version = match side {
                Side::Ours => return self.read_whole(&ours),
                Side::Ancestor => &file.ancestor,
                Side::Theirs => &file.theirs,
            };
            let Some((at, Entry::File { hash, size, .. })) = version.clone() else { return Ok(Vec::new()) };
            self.upstream.read(&CommittedFile { at, hash, size }, 0, size)
        };
        let ancestor = file.ancestor.as_ref().map(|(_, entry)| entry);
        let our_entry = Entry::File { hash, size: ours.size, executable: file.executable };
        match merge_file(ancestor, &our_entry, theirs, read)? {
            Merged::Text { bytes, executable, clean } => {
                answer(Merged::Text { bytes: Vec::new(), executable, clean }, Some(self.journal_text(&bytes)?))
            }
            merged => answer(merged, None),
        }
    }

    /// Puts merged text in a held inode that has no name. The frame that moves the base then only has to name it.
    fn journal_text(&self, bytes: &[u8]) -> FsResult<Ino> {
        let ino = self.lock().add_unnamed_file();
        for part in bytes.chunks(CHUNK as usize) {
            let mut table = self.lock();
            table.append_to_unnamed_file(ino, part).inspect_err(|_| table.forget(ino, 1))?;
            MutexGuard::unlock_fair(table);
        }
        Ok(ino)
    }

    /// Reads a file as it was when the snapshot was taken.
    pub(super) fn reader<'a>(&'a self, file: &'a FileSnapshot) -> impl Read + 'a {
        file.reader(&*self.upstream)
    }

    /// This is for a file that is known to be small enough to hold.
    pub(super) fn read_whole(&self, file: &FileSnapshot) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(file.size as usize);
        self.reader(file).read_to_end(&mut bytes).doing("reading a file")?;
        Ok(bytes)
    }

    /// The table remembers the hash, unless the file has changed meanwhile.
    pub(super) fn hash(&self, file: &FileSnapshot) -> Result<Hash> {
        if let Some(hash) = file.known_hash {
            return Ok(hash);
        }
        let (hash, _) = Hash::of_reader(self.reader(file)).doing("hashing a file")?;
        self.lock().note_hash(file, hash);
        Ok(hash)
    }

    pub fn read(&self, ino: Ino, offset: u64, len: u64) -> FsResult<Vec<u8>> {
        let mut table = self.lock();
        let Some(file) = table.committed(ino)? else {
            let read = table.begin_read(ino, offset, len)?;
            drop(table);
            return Ok(read.finish(&*self.upstream)?);
        };
        drop(table);
        Ok(self.upstream.read(&file, offset, len)?)
    }

    /// Makes an inode, and every name that leads to it, survive power loss.
    pub fn sync(&self, ino: Ino) -> FsResult<()> {
        let owed = self.lock().durable(ino)?;
        if let Err(error) = owed.sync() {
            tracing::error!("a sync failed: {error}");
            self.lock().note_failed_sync(ino);
            return Err(error.into());
        }
        Ok(())
    }

    /// Syncs the host files that have many patches, so that the journal need not keep those.
    fn settle_patches(&self) -> FsResult<()> {
        let files = self.lock().files_to_settle();
        for ino in files {
            let Some(mut settlement) = self.lock().begin_settling(ino)? else { continue };
            settlement.file.sync().inspect_err(|_| self.lock().note_failed_sync(ino))?;
            let mut table = self.lock();
            while !table.settle_some(&mut settlement)? {
                MutexGuard::bump(&mut table);
            }
        }
        Ok(())
    }

    /// Frees the space that is no longer needed.
    pub(super) fn tidy(&self) -> Result<()> {
        // On a full disk this fails, and what follows makes room.
        if let Err(error) = self.settle_patches() {
            tracing::warn!("the journal keeps its copy of some writes: {}", crate::Error::from(error));
        }
        let occasion = self.lock().occasion_to_compact()?;
        if let Some(occasion) = occasion {
            self.compact(occasion)?;
        }
        let Some(retired) = self.lock().begin_deleting()? else { return Ok(()) };
        let deleted = retired.delete()?;
        self.lock().forget_deleted(&deleted);
        Ok(())
    }

    /// A change would spoil the new journal. A quiet one can try again later, but one that grows fast cannot.
    pub(super) fn compact(&self, occasion: Occasion) -> Result<()> {
        let mut operation = self.operation();
        if occasion == Occasion::GrowingFast {
            operation.pause_changes();
        }
        let mut compaction = self.lock().begin_compaction()?;
        let written = compaction.write();
        self.lock().end_compaction(&mut compaction, written)?;
        drop(operation);
        Ok(self.sync(Ino::ROOT)?)
    }

    /// Lists the uncommitted work, a slice at a time.
    pub(super) fn scan(&self, tolerance: Tolerance, consistency: Consistency) -> FsResult<Uncommitted> {
        let mut operation = self.operation();
        loop {
            let mut scan = ChangeScan::new(tolerance, consistency);
            if operation.run(|table| scan.go_on(table))? {
                return Ok(scan.finish());
            }
            // A change between two slices has spoiled the scan, and the next one would probably fare no better.
            operation.pause_changes();
        }
    }

    /// Runs a move of the base. If a file keeps changing while it is merged, changes wait until the move is done.
    pub(super) fn with_merges<T>(&self, mut work: impl FnMut(&mut Table) -> FsResult<T>) -> FsResult<T> {
        let (mut operation, mut merged) = (self.operation(), HashSet::new());
        loop {
            let needs = match operation.attempt(&mut work) {
                Err(FsError::Needs(needs)) => needs,
                outcome => return outcome,
            };
            for need in &needs {
                if let Need::Merge(file) = need
                    && !merged.insert(file.path.clone())
                {
                    operation.pause_changes();
                }
            }
            operation.fetch(needs);
        }
    }

    /// Shows what came into the agent's scope, and hides what left it. An agent that lost `read` altogether keeps what
    /// it has, and the authority refuses it the rest.
    pub(super) fn follow_scope(&self, scope: Result<ReadScope>) -> Result<()> {
        match scope {
            Ok(scope) => Ok(self.with_merges(|table| table.follow_scope(&scope))?),
            Err(error) if error.is_denial() => Ok(()),
            Err(error) => Err(error),
        }
    }
}

/// Copy mode works by path, one call at a time.
impl SharedTable {
    pub fn base(&self) -> Option<CommitId> {
        self.lock().base()
    }

    pub(super) fn readable(&self) -> Option<Region> {
        self.lock().readable().ok().cloned()
    }

    pub(super) fn attr(&self, ino: Ino) -> FsResult<Attr> {
        Ok(self.lock().node(ino)?.attr)
    }

    pub(super) fn children(&self, dir: Ino) -> FsResult<Vec<(String, Ino)>> {
        self.with(|table| table.children(dir))
    }

    pub(super) fn hashed_entry(&self, ino: Ino) -> FsResult<Entry> {
        let mut table = self.lock();
        if let Some(entry) = table.entry(ino) {
            return Ok(entry);
        }
        let (file, executable) = (table.snapshot(ino)?, table.node(ino)?.attr.is_executable());
        drop(table);
        Ok(Entry::File { hash: self.hash(&file)?, size: file.size, executable })
    }

    pub(super) fn put_file(&self, path: &RepoPath, mut content: impl Read, executable: bool) -> FsResult<Entry> {
        self.with(|table| table.put_file(path, &mut content, executable))
    }

    pub(super) fn put_symlink(&self, path: &RepoPath, target: &[u8]) -> FsResult<Entry> {
        self.with(|table| table.put_symlink(path, target))
    }

    pub(super) fn put_dir(&self, path: &RepoPath) -> FsResult<Ino> {
        self.with(|table| table.put_dir(path))
    }

    pub(super) fn remove_path(&self, path: &RepoPath) -> FsResult<()> {
        self.with(|table| table.remove_path(path))
    }

    pub(super) fn close(&self) -> Result<()> {
        self.lock().close()
    }
}
