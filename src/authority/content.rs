//! Reading an FS. Content is served by commit and path, never by hash, and only as the caller's view has it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::access::Access;
use super::pages::{Page, PagedHandler};
use super::purge::Purged;
use super::{Context, Handler, OpenFs};
use crate::api::{
    AskHiddenRules, Chunk, FileRange, GetReadScope, Guard, ListChunks, PolicyStamp, PresignFile, PresignedFile,
    ReadFiles, ReadScope, Usage,
};
use crate::base::ids::FsId;
use crate::base::limits;
use crate::control::Tx;
use crate::control::audit::AuditEntry;
use crate::ignore_rules::Rules;
use crate::policy::action::Action;
use crate::policy::region::Target;
use crate::policy::rights::Permit;
use crate::source::Link;
use crate::staging::Origin;
use crate::store::content;
use crate::store::object::ObjectRef;
use crate::store::tree::Node;
use crate::{Error, RepoPath, Result};

/// The most that is read at a time.
const PART: u64 = 4 << 20;
/// A smaller file comes sooner through the service than by a link.
const LINKED_BYTES: u64 = 4 << 20;
const LINK_LIFE: Duration = Duration::from_secs(60);

/// This is the one way to a file's bytes. The right is checked first, so a refusal says nothing of what is there.
pub(super) fn locate(tx: &Tx<'_>, fs: &OpenFs, access: &Access, at: &Origin) -> Result<(ObjectRef, Permit)> {
    let permit = access.check(Action::Read, Target::Path(&at.path))?;
    match fs.store.find(fs.root(tx, Some(at.commit))?, &at.path)? {
        Some(Node::File { content, .. }) if fs.purged_at(tx, access.stamp().version)?.holds(content.hash) => {
            Err(Purged::refusal(&at.path))
        }
        Some(Node::File { content, .. }) => Ok((content, permit)),
        _ => Err(at.path.unknown(&at.commit.short())),
    }
}

/// Hands `visit` a file's chunks from `offset` on, for as long as that gives `true`. A file that version 1 of the store
/// wrote has none until it is converted.
pub(super) fn each_chunk(
    fs: &OpenFs,
    file: &ObjectRef,
    offset: u64,
    visit: &mut dyn FnMut(Chunk) -> bool,
) -> Result<()> {
    if file.place.is_some() && !fs.store.is_converted(file)? {
        return Ok(());
    }
    content::each_chunk(&fs.store, file, offset..u64::MAX, &mut |_, chunk| {
        Ok(visit(Chunk { fingerprint: chunk.hash.fingerprint(), size: chunk.size }))
    })
}

impl PagedHandler for ListChunks {
    fn fill(&self, cx: &Context<'_>, page: &mut Page<Chunk>) -> Result<()> {
        cx.reading(self.fs, |tx, fs, access| {
            each_chunk(fs, &locate(tx, fs, access, &self.at)?.0, self.offset, &mut |chunk| page.push(chunk))
        })
    }
}

impl Context<'_> {
    /// Works like `reading`, and what `work` puts in the audit log is there before the caller gets anything.
    fn reading_audited<T>(
        &self,
        fs: FsId,
        work: impl FnOnce(&Tx<'_>, &OpenFs, &Access, &mut Vec<AuditEntry>) -> Result<T>,
    ) -> Result<T> {
        let mut entries = Vec::new();
        let outcome = self.reading(fs, |tx, fs, access| work(tx, fs, access, &mut entries))?;
        if !entries.is_empty() {
            self.control().0.spool(&entries)?;
        }
        Ok(outcome)
    }
}

/// Bytes that the caller has been allowed. A part never spans two ranges.
pub struct Delivery {
    fs: Arc<OpenFs>,
    ranges: VecDeque<(ObjectRef, Range<u64>)>,
}

impl ReadFiles {
    pub fn open(self, cx: &Context<'_>) -> Result<Delivery> {
        cx.reading_audited(self.fs, |tx, fs, access, audit| {
            let locate = |FileRange { at, offset, len }| {
                let (object, permit) = locate(tx, fs, access, &at)?;
                let end = offset.checked_add(len).filter(|end| *end <= object.size);
                let end =
                    end.ok_or_else(|| Error::invalid(format!("that range runs past the end of `{}`", at.path)))?;
                if let Some(entry) = access.audit_read(&at.path, &permit, Some(at.commit))
                    && (access.first_delivery(&at) || offset == 0)
                {
                    audit.push(entry);
                }
                Ok((object, offset..end))
            };
            Ok(Delivery {
                ranges: self.ranges.into_iter().map(locate).collect::<Result<_>>()?,
                fs: cx.open(tx, fs.id)?,
            })
        })
    }
}

impl Delivery {
    pub(crate) fn is_done(&self) -> bool {
        self.ranges.is_empty()
    }

    /// Gives the next range, whose length is `len`.
    pub fn bytes(&mut self, len: u64) -> Result<Vec<u8>> {
        self.ranges.pop_front().map_or(Ok(Vec::new()), |(object, range)| self.fs.store.read(&object, range.start, len))
    }
}

impl Iterator for Delivery {
    type Item = Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        let (object, Range { start, end }) = self.ranges.pop_front()?;
        if end - start > PART {
            self.ranges.push_front((object, start + PART..end));
        }
        Some(self.fs.store.read(&object, start, PART.min(end - start)))
    }
}

impl Handler for PresignFile {
    fn run(self, cx: &Context<'_>) -> Result<Option<PresignedFile>> {
        cx.reading_audited(self.fs, |tx, fs, access, audit| {
            access.check(Action::Broker, Target::Path(&self.at.path))?;
            let (object, permit) = locate(tx, fs, access, &self.at)?;
            if object.size <= LINKED_BYTES {
                return Ok(None);
            }
            let link = fs.source.checkout.presign(&self.at.path, object.hash, LINK_LIFE)?;
            let link = link.map(|Link { url, e_tag }| PresignedFile { url, e_tag, offset: 0, size: object.size });
            if link.is_some() {
                audit.extend(access.audit_read(&self.at.path, &permit, Some(self.at.commit)));
            }
            Ok(link)
        })
    }
}

impl Handler for AskHiddenRules {
    fn run(self, cx: &Context<'_>) -> Result<Vec<bool>> {
        self.dir.path.check_size()?;
        cx.reading(self.fs, |tx, fs, access| {
            let (root, mut rules, mut bytes) = (fs.root(tx, Some(self.dir.commit))?, Rules::default(), 0);
            let mut read_if_hidden = |file: RepoPath| {
                let Some(Node::File { content, .. }) = fs.store.find(root, &file)? else { return Ok(None) };
                if access.readable.allows(Target::Path(&file)) {
                    return Ok(None);
                }
                if fs.purged_at(tx, access.stamp().version)?.holds(content.hash) {
                    return Err(Error::new(crate::Code::ContentPurged, "an ignore file outside the scope was purged")
                        .next("ask the owner to remove or replace it"));
                }
                bytes += content.size as usize;
                limits::check("bytes in the ignore files outside the scope", bytes, limits::HIDDEN_RULE_BYTES)?;
                fs.store.read(&content, 0, content.size).map(Some)
            };
            let mut dir = RepoPath::root();
            rules = rules.enter(b"", |name| read_if_hidden(dir.join(name)))?;
            for segment in self.dir.path.segments() {
                dir = dir.join(segment);
                rules = rules.enter(dir.as_str().as_bytes(), |name| read_if_hidden(dir.join(name)))?;
            }
            let verdict = |(name, is_dir): &(String, bool)| {
                let path = self.dir.path.join(name);
                let is_own = if *is_dir {
                    access.readable.allows_dir(&path)
                } else {
                    access.readable.allows(Target::Path(&path))
                };
                is_own && !name.contains('/') && rules.ignores(path.as_str().as_bytes(), *is_dir)
            };
            Ok(self.names.iter().map(verdict).collect())
        })
    }
}

impl Handler for GetReadScope {
    fn run(self, cx: &Context<'_>) -> Result<ReadScope> {
        cx.reading(self.0, |tx, fs, access| {
            let (head, stamp) = (tx.fs(fs.id)?.head, access.stamp());
            Ok(ReadScope {
                head,
                stamp,
                readable: access.readable.clone(),
                purges: fs.purged_at(tx, stamp.version)?.count,
            })
        })
    }
}

impl Handler for Guard {
    fn run(self, cx: &Context<'_>) -> Result<PolicyStamp> {
        cx.reading_audited(self.fs, |_, _, access, audit| {
            let needs_no_permit = match self.usage {
                Usage::Enter => self.path.is_root() || access.readable.may_reach(&self.path),
                Usage::Read => access.readable.allows(Target::Path(&self.path)),
                Usage::Open => false,
            };
            if needs_no_permit {
                return Ok(access.stamp());
            }
            let permit = access.check(Action::Read, Target::Path(&self.path))?;
            if self.usage == Usage::Open {
                audit.extend(access.audit_read(&self.path, &permit, None));
            }
            Ok(access.stamp())
        })
    }
}
