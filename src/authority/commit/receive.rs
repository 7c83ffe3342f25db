//! Changes from another machine. Nothing that they say about content is believed: each file is staged afresh here,
//! from the bytes that came with them, and must turn out to be what was signed.

use std::io::{self, Read};

use crate::api::Submit;
use crate::authority::access::Access;
use crate::authority::{Context, OpenFs, content};
use crate::base::error::Context as _;
use crate::base::ids::CommitId;
use crate::policy::action::Action;
use crate::source::{Difference, Found};
use crate::staging::{Content, Origin, Patcher, Segment, StagedChange, Staging};
use crate::store::object::ObjectRef;
use crate::store::{Change, Entry};
use crate::{Code, Error, Result};

/// Staging reads only new files, so this gives the other changes, as ones that the source must show already.
fn unread(staged: &[StagedChange]) -> Vec<Change> {
    let leaves = staged.iter().map(|it| &it.change).filter(|change| !change.is_dir_only());
    let unread = leaves.filter(|change| !matches!(change.new, Some(Entry::File { .. })));
    unread.map(|change| Change { old: change.new.clone(), ..change.clone() }).collect()
}

/// Reads a new version, which is made of ranges of the old one and of the bytes that were sent.
struct Patched<'a, R> {
    fs: &'a OpenFs,
    old: ObjectRef,
    segments: &'a mut [Segment],
    sent: R,
}

impl<R: Read> Read for Patched<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.segments.first().is_some_and(|segment| segment.len() == 0) {
            self.segments.split_off_first_mut();
        }
        match self.segments.first_mut() {
            None => Ok(0),
            Some(Segment::Sent(len)) => self.sent.by_ref().take(*len).read(buffer).inspect(|got| *len -= *got as u64),
            Some(Segment::Kept { offset, len }) => {
                let bytes = self.fs.store.read(&self.old, *offset, (*len).min(buffer.len() as u64))?;
                (*offset, *len) = (*offset + bytes.len() as u64, *len - bytes.len() as u64);
                bytes.as_slice().read(buffer)
            }
        }
    }
}

/// Gives the version that a patch is made on, which its author must be able to read.
fn patched_version(
    cx: &Context<'_>,
    (fs, access): (&OpenFs, &Access),
    base: Option<CommitId>,
    change: &Change,
    segments: &[Segment],
) -> Result<ObjectRef> {
    let misfit = || Error::invalid(format!("the patch of `{}` does not fit the file in the base", change.path));
    let at = Origin { commit: base.ok_or_else(misfit)?, path: change.path.clone() };
    let old = cx.control().read(|tx| content::locate(tx, fs, access, &at))?.0;
    let (mut kept, mut total) = (0u64, 0u64);
    for segment in segments {
        total = total.saturating_add(segment.len());
        if let Segment::Kept { offset, len } = *segment {
            kept = if offset.saturating_add(len) <= old.size { kept.saturating_add(len) } else { u64::MAX };
        }
    }
    if kept <= old.size && Some(total) == change.new.as_ref().map(Entry::size) { Ok(old) } else { Err(misfit()) }
}

/// `bytes` holds what is sent of each new file that is not a copy, one after another in the order of the changes.
/// The snapshot lasts as long as what is given back.
pub(crate) fn receive(cx: &Context<'_>, submit: &mut Submit, action: Action, mut bytes: impl Read) -> Result<Staging> {
    submit.check_form()?;
    let (fs, access, _) = cx.control().read(|tx| submit.authorize(cx, tx, action))?;
    let staging = Staging::create_as(cx.home, submit.fs, submit.commit)?;
    if submit.adopt && action == Action::Commit {
        let found = submit.changes.iter().map(|StagedChange { change, .. }| Difference {
            path: change.path.clone(),
            expected: change.old.clone(),
            found: change.new.as_ref().map(Found::from),
            state: None,
        });
        let staged = fs.source.checkout.stage(found.collect(), &staging, cx.progress)?;
        if !staged.iter().map(|it| &it.change).eq(submit.changes.iter().map(|it| &it.change))
            || !fs.source.checkout.drifted(&unread(&staged))?.is_empty()
        {
            return Err(Error::new(
                Code::MetadataWriteConflict,
                "the backing source changed while it was being adopted",
            ));
        }
        submit.changes = staged;
        return staging.flush().map(|()| staging);
    }
    for StagedChange { change, content } in &mut submit.changes {
        let Some(claimed @ &Entry::File { size, executable, .. }) = change.new.as_ref() else { continue };
        let added = match content {
            Some(Content::Whole) => staging.add(bytes.by_ref().take(size), size, executable),
            Some(Content::Patch(segments)) => {
                let old = patched_version(cx, (&fs, &access), submit.base, change, segments)?;
                let mut chunks = Vec::new();
                content::each_chunk(&fs, &old, 0, &mut |chunk| {
                    chunks.push((chunk.fingerprint, chunk.size));
                    true
                })?;
                let input = Patched { fs: &fs, old, segments, sent: bytes.by_ref() };
                staging.add_patched(input, size, executable, Patcher::new(chunks))
            }
            Some(Content::Copy(_)) | None => continue,
        };
        let (found, staged) = added.at(staging.dir())?;
        if found != *claimed {
            return Err(Error::invalid(format!(
                "the bytes sent for `{}` do not have the hash that names them",
                change.path
            ))
            .next("send the file's content"));
        }
        *content = Some(staged);
    }
    staging.flush().map(|()| staging)
}
