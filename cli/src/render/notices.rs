//! What the libraries report while a call is still going. It all goes to standard error.

use section::base::text::{count, some_of};
use section::source::{Exclusion, LeftOut};
use section_runs::Notice;

use super::commits::describe_outside_edits;
use crate::output::Text;

/// This is for commands that do not list all that they left out. A path that cannot be read may be one that is wanted.
pub(crate) fn warn_of_unreadable(left_out: &[LeftOut]) {
    let paths: Vec<&String> =
        left_out.iter().filter(|it| it.reason == Exclusion::Unreadable).map(|it| &it.path).collect();
    if !paths.is_empty() {
        tracing::warn!("passing over what cannot be read: {}", some_of(&paths));
    }
}

pub(crate) fn print_notice(notice: Notice<'_>) {
    let mut text = Text::default();
    match notice {
        Notice::Warning(warning) => tracing::warn!("{warning}"),
        Notice::LeftOut(left_out) => warn_of_unreadable(left_out),
        Notice::CommitFinished(outside) => describe_outside_edits(&mut text, outside),
        Notice::CommitNotFinished(error) => {
            for line in error.explained().lines() {
                text.line(line);
            }
        }
        Notice::Adopted(landed) => {
            let (id, paths) = (landed.commit.commit_id.short(), count(landed.commit.path_count.unwrap_or(0), "path"));
            text.line(format_args!("Adopted your edits to {paths}: `section show {id} --stat` lists them."));
            describe_outside_edits(&mut text, &landed.outside);
        }
    }
    text.to_stderr();
}
