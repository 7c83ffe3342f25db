//! Getting uncommitted files out.

use std::ops::Range;

use bstr::BString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::Request;
use crate::base::file_bytes::FileBytes;
use crate::base::ids::Ino;
use crate::staging::Origin;

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ExportList {
    pub items: Vec<ExportItem>,
    /// In copy mode, work that the table does not hold. It is to be copied from the directory, with all beneath it.
    #[schemars(with = "Vec<Vec<u8>>")]
    pub on_disk: Vec<BString>,
    /// Directories that were moved, and whose committed content the authority would not list.
    #[schemars(with = "Vec<Vec<u8>>")]
    pub unlisted: Vec<BString>,
    /// Files among the items that lost a write.
    #[schemars(with = "Vec<Vec<u8>>")]
    pub incomplete: Vec<BString>,
    #[schemars(with = "Vec<Vec<u8>>")]
    pub ignored: Vec<BString>,
    /// Paths and conflicts that the room may not see.
    pub withheld_count: usize,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ExportItem {
    #[schemars(with = "Vec<u8>")]
    pub path: BString,
    pub source: ExportSource,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub enum ExportSource {
    Deleted,
    Dir,
    Symlink(#[schemars(with = "Vec<u8>")] BString),
    /// Read with [`ReadLocal`].
    Local {
        ino: Ino,
        size: u64,
        executable: bool,
        /// A large file that was changed in part still needs the authority for the rest.
        #[serde(default)]
        committed: Option<CommittedParts>,
    },
    /// Moved or made executable, and not rewritten: its bytes are still the authority's to give.
    Committed {
        at: Origin,
        size: u64,
        executable: bool,
    },
}

/// These ranges of a file, in order, are what the committed file has at the same offsets.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct CommittedParts {
    pub at: Origin,
    pub ranges: Vec<Range<u64>>,
}

/// Our side of a conflict that no longer shows at its path comes as `PATH.ours`.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ListExport;

impl Request for ListExport {
    type Reply = ExportList;
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ReadLocal {
    pub ino: Ino,
    pub offset: u64,
    /// Give zeros for the [`CommittedParts`], and so need no grant.
    #[serde(default)]
    pub written_only: bool,
}

impl Request for ReadLocal {
    /// This is empty at the end of the file.
    type Reply = FileBytes;
}
