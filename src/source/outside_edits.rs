//! What became of people's own files when plain files were written.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::base::error::NOTES;
use crate::{Error, RepoPath};

/// An event or a message names this many paths of each kind. The rest of those that were moved lie beside them.
const NAMED: usize = 1000;

/// A file that was taken from its path, and whose bytes may be in no commit.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Displaced {
    pub path: RepoPath,
    pub kept_at: String,
    /// A program may have had it open for writing. What that writes from now on goes to `kept_at`.
    #[serde(default)]
    pub open: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct OutsideEdits {
    pub displaced: Vec<Displaced>,
    /// These paths were edited after the commit was checked. They stay as they are, and are drift.
    pub drifted: Vec<RepoPath>,
}

impl OutsideEdits {
    pub fn extend(&mut self, more: Self) {
        self.displaced.extend(more.displaced);
        self.drifted.extend(more.drifted);
    }

    /// Gives one sentence for each path.
    pub fn notes(&self) -> Vec<String> {
        let moved = self.displaced.iter().map(|Displaced { path, kept_at, open }| {
            if *open {
                format!("A program had {path} open for writing, so the old file is kept at {kept_at}")
            } else {
                format!("The outside edit to {path} is kept at {kept_at}")
            }
        });
        let stayed = self.drifted.iter().map(|path| {
            format!("The outside edit to {path} stays in place of the commit's version; `section fs drift` lists it")
        });
        moved.chain(stayed).collect()
    }

    fn first(&self) -> Self {
        let (displaced, drifted) = (self.displaced.iter().take(NAMED), self.drifted.iter().take(NAMED));
        Self { displaced: displaced.cloned().collect(), drifted: drifted.cloned().collect() }
    }

    pub(crate) fn add_to_event(&self, data: &mut Value) {
        let first = self.first();
        data["displaced"] = json!(first.displaced);
        data["displaced_count"] = json!(self.displaced.len());
        data["drifted"] = json!(first.drifted);
    }

    /// A command that fails must still say what it moved.
    pub(crate) fn add_to_error(&self, error: Error) -> Error {
        if self.displaced.is_empty() && self.drifted.is_empty() {
            return error;
        }
        let first = self.first();
        error.with(NOTES, first.notes()).with("displaced", first.displaced).with("drifted", first.drifted)
    }
}
