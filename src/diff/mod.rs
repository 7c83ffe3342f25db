//! Line diffs between two states of an FS, and patches that `git apply` accepts.

mod binary;
mod comparison;
mod patch;

pub use self::comparison::{Comparison, RequestPerformer};
pub use self::patch::{FilePatch, FileStat, HunkLine, LineKind};
