//! Checks the paths of a commit for outside edits.

use std::collections::HashSet;
use std::io;

use super::Directory;
use crate::base::error::Context;
use crate::source::scan::Folder;
use crate::store::Change;
use crate::store::change::is_dir;
use crate::{RepoPath, Result};

pub(super) fn drifted(source: &Directory, changes: &[Change]) -> Result<Vec<RepoPath>> {
    let root = source.root_dir()?;
    let touched: HashSet<&RepoPath> = changes.iter().map(|change| &change.path).collect();
    let is_as_expected = |change: &Change| -> io::Result<bool> {
        let (parent, name) = (change.path.parent(), change.path.name());
        let Some(dir) = root.dir_if_real(parent.as_str())? else {
            return Ok(change.new.is_none() || (change.old.is_none() && touched.contains(&parent)));
        };
        if !dir.holds(name, [change.old.as_ref(), change.new.as_ref()])? {
            return Ok(false);
        }
        // A directory that only goes away may stay for its untracked files. One that a file replaces cannot.
        let replaced = change.old != change.new
            && changes.binary_search_by(|other| other.path.cmp(&change.path)).is_ok_and(|at| {
                let outer = change
                    .path
                    .ancestors()
                    .filter_map(|above| changes[..at].binary_search_by(|it| it.path.cmp(&above)).ok());
                is_dir(&change.old) && outer.chain([at]).any(|at| is_dir(&changes[at].old) && changes[at].new.is_some())
            });
        let left = if replaced { dir.dir_if_real(name)?.map(|dir| dir.names()).transpose()? } else { None };
        Ok(left
            .into_iter()
            .flatten()
            .all(|name| str::from_utf8(&name).is_ok_and(|name| touched.contains(&change.path.join(name)))))
    };
    let mut drifted = Vec::new();
    for change in changes {
        if !is_as_expected(change).at(source.root.join(change.path.as_str()))? {
            drifted.push(change.path.clone());
        }
    }
    Ok(drifted)
}
