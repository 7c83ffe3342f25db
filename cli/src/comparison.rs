//! Changes between two states, with a way to the bytes of each side.

use std::cell::RefCell;
use std::io::IsTerminal;
use std::path::Path;

use section::api::Diff;
use section::base::disk::if_exists;
use section::base::error::Context;
use section::base::ids::CommitId;
use section::base::limits::PATH_BYTES;
use section::base::text::count;
use section::staging::Origin;
use section::store::Change;
use section::store::change::compose;
use section::workcopy::verbs::{ListChanges, ReadCommitted, ReadFile};
use section::{RepoPath, Result};
use section_mountd::Handle;
use serde_json::{Value, json};

use crate::app::{App, Target};
use crate::output::{self, Text};
use crate::patch::{self, FilePatch, Look, Side};

/// Reads a file of a given size from a commit, or else from the working copy.
type Reader<'a> = Box<dyn Fn(Option<CommitId>, &RepoPath, u64) -> Result<Vec<u8>> + 'a>;

pub struct Comparison<'a> {
    pub changes: Vec<Change>,
    pub from: Option<CommitId>,
    pub to: Option<CommitId>,
    read: Reader<'a>,
}

pub fn from_hex(text: String) -> Result<Vec<u8>> {
    hex::decode(text).map_err(std::io::Error::other).doing("reading a file")
}

impl<'a> Comparison<'a> {
    pub fn between(target: &'a Target, from: Option<CommitId>, to: Option<CommitId>) -> Result<Self> {
        Self::between_at(target, from, to, RepoPath::root())
    }

    pub fn between_at(
        target: &'a Target,
        from: Option<CommitId>,
        to: Option<CommitId>,
        within: RepoPath,
    ) -> Result<Self> {
        let changes = target.client.call(Diff::new(target.fs, from, to, within))?;
        let read: Reader<'_> = Box::new(|commit, path, size| {
            commit.map_or(Ok(Vec::new()), |commit| {
                target.client.read(target.fs, &Origin { commit, path: path.clone() }, size)
            })
        });
        Ok(Self { changes, from, to, read })
    }

    /// From a commit, or else the base, to the working copy that is attached at `root`.
    pub fn with_attached(target: &'a Target, from: Option<CommitId>, mut copy: Handle, root: &'a Path) -> Result<Self> {
        let (base, local) = copy.perform(ListChanges)?;
        let Self { changes, from, read, .. } = Self::between(target, from.or(base), base)?;
        let copy = RefCell::new(copy);
        let read: Reader<'_> = Box::new(move |commit, path, size| match commit {
            Some(_) => read(commit, path, size),
            // The kernel takes no path this long.
            None if root.join(path.as_str()).as_os_str().len() > PATH_BYTES => {
                from_hex(copy.borrow_mut().perform(ReadFile(path.clone()))?)
            }
            // The mount is live, so a file may have gone since it was listed. It then reads as empty.
            None => if_exists(std::fs::read(root.join(path.as_str()))).map(Option::unwrap_or_default).at(path.as_str()),
        });
        Ok(Self { changes: compose(changes, local), from, to: None, read })
    }

    /// Needs neither a login nor a mount.
    pub fn uncommitted(mut copy: Handle) -> Result<Self> {
        let ((from, changes), copy) = (copy.perform(ListChanges)?, RefCell::new(copy));
        let read: Reader<'_> = Box::new(move |commit, path, size| {
            let (mut copy, path) = (copy.borrow_mut(), path.clone());
            from_hex(match commit {
                Some(commit) => copy.perform(ReadCommitted { at: Origin { commit, path }, size })?,
                None => copy.perform(ReadFile(path))?,
            })
        });
        Ok(Self { changes, from, to: None, read })
    }

    /// No paths means all of them.
    pub fn within(mut self, paths: &[RepoPath]) -> Self {
        self.changes.retain(|change| paths.is_empty() || paths.iter().any(|path| change.path.is_within(path)));
        self
    }

    fn patches(&self, change: &Change) -> Result<Vec<FilePatch>> {
        patch::split(change, |side, path, size| {
            (self.read)(if side == Side::Old { self.from } else { self.to }, path, size)
        })
    }

    pub fn each_patch(&self, mut each: impl FnMut(FilePatch) -> Result<()>) -> Result<()> {
        self.changes.iter().try_for_each(|change| self.patches(change)?.into_iter().try_for_each(&mut each))
    }

    /// For reading, and no further than the file that takes it past `enough` bytes.
    pub fn text(&self, enough: usize) -> Result<String> {
        let (mut text, mut changes, look) = (Vec::new(), self.changes.iter(), Look { terminal: true, colour: false });
        while let Some(change) = changes.next().filter(|_| text.len() <= enough) {
            self.patches(change)?.iter().try_for_each(|patch| patch.write(&mut text, look)).doing("writing a patch")?;
        }
        Ok(String::from_utf8_lossy(&text).into_owned())
    }

    pub fn print(&self, app: &App, stat: bool, mut report: Value, heading: impl FnOnce(&mut Text)) -> Result<()> {
        if !stat && !app.out.json {
            app.out.print(&(), heading)?;
            let look = Look { terminal: std::io::stdout().is_terminal(), colour: output::colour() };
            return self.each_patch(|patch| output::write_out(|out| patch.write(out, look)));
        }
        let (mut files, mut text) = (Vec::new(), Vec::new());
        self.each_patch(|patch| {
            files.push(patch.stat());
            if stat {
                Ok(())
            } else {
                patch.write(&mut text, Look { terminal: false, colour: false }).doing("writing a patch")
            }
        })?;
        report["files"] = json!(files);
        report["patch"] = json!((!stat).then(|| String::from_utf8_lossy(&text)));
        app.out.print(&report, |text| {
            heading(text);
            let width = files.iter().map(|file| file.path.as_str().chars().count()).max().unwrap_or(0);
            for file in &files {
                let size = if file.binary { "binary".to_owned() } else { format!("+{} -{}", file.added, file.removed) };
                text.line(format_args!(" {:width$} | {size}", file.path.as_str()));
            }
            let (added, removed) =
                files.iter().fold((0, 0), |(added, removed), file| (added + file.added, removed + file.removed));
            text.line(format_args!(
                " {} changed, {}(+), {}(-)",
                count(files.len(), "file"),
                count(added, "insertion"),
                count(removed, "deletion")
            ));
        })
    }
}
