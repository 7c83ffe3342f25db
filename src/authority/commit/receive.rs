//! A commit from another machine. Nothing that it says about content is believed: each file is staged afresh here,
//! from the bytes that came with it, and must turn out to be what was signed.

use std::io::Read;

use super::{Landed, Submit};
use crate::authority::{Call, Context};
use crate::base::error::Context as _;
use crate::source::{Difference, Found};
use crate::staging::{Content, StagedChange, Staging};
use crate::store::Entry;
use crate::{Code, Error, Result};

/// `bytes` holds each new file that is not a copy, one after another in the order of the changes.
pub fn receive(cx: &Context<'_>, mut submit: Submit, mut bytes: impl Read) -> Result<Landed> {
    submit.check_form()?;
    let (fs, ..) = cx.control().read(|tx| submit.authorize(cx, tx))?;
    let staging = Staging::open(cx.home, submit.fs, submit.commit)?;
    if submit.adopt {
        let found = submit.changes.iter().map(|StagedChange { change, .. }| Difference {
            path: change.path.clone(),
            expected: change.old.clone(),
            found: change.new.as_ref().map(Found::from),
            state: None,
        });
        let staged = fs.source.stage(found.collect(), &staging, cx.progress)?;
        if !staged.iter().map(|it| &it.change).eq(submit.changes.iter().map(|it| &it.change)) {
            return Err(Error::new(
                Code::MetadataWriteConflict,
                "the backing source changed while it was being adopted",
            ));
        }
        submit.changes = staged;
        return submit.run(cx);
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
    submit.run(cx)
}
