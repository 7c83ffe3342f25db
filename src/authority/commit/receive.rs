//! Changes from another machine. Nothing that they say about content is believed: each file is staged afresh here,
//! from the bytes that came with them, and must turn out to be what was signed.

use std::io::Read;

use crate::api::Submit;
use crate::authority::Context;
use crate::base::error::Context as _;
use crate::policy::action::Action;
use crate::source::{Difference, Found};
use crate::staging::{Content, StagedChange, Staging};
use crate::store::{Change, Entry};
use crate::{Code, Error, Result};

/// Staging reads only new files, so this gives the other changes, as ones that the source must show already.
fn unread(staged: &[StagedChange]) -> Vec<Change> {
    let leaves = staged.iter().map(|it| &it.change).filter(|change| !change.is_dir_only());
    let unread = leaves.filter(|change| !matches!(change.new, Some(Entry::File { .. })));
    unread.map(|change| Change { old: change.new.clone(), ..change.clone() }).collect()
}

/// `bytes` holds each new file that is not a copy, one after another in the order of the changes.
/// The snapshot lasts as long as what is given back.
pub(crate) fn receive(cx: &Context<'_>, submit: &mut Submit, action: Action, mut bytes: impl Read) -> Result<Staging> {
    submit.check_form()?;
    let (fs, ..) = cx.control().read(|tx| submit.authorize(cx, tx, action))?;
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
        return Ok(staging);
    }
    for StagedChange { change, content } in &mut submit.changes {
        let (Some(claimed @ Entry::File { size, executable, .. }), Some(Content::Packed { .. } | Content::Alone)) =
            (&change.new, &content)
        else {
            continue;
        };
        let (found, place) = staging.add(bytes.by_ref().take(*size), *size, *executable).at(staging.dir())?;
        if found != *claimed {
            return Err(Error::invalid(format!(
                "the bytes sent for `{}` do not have the hash that names them",
                change.path
            ))
            .next("send the file's content"));
        }
        *content = Some(place);
    }
    Ok(staging)
}
