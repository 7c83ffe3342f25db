//! One error type with stable codes. It crosses sockets unchanged, and is what `--json` prints.

use std::fmt::{self, Display};
use std::io;
use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::text::printable;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display, strum::EnumIter)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Code {
    AmbiguousFsRef,
    AudienceClosed,
    AudienceDenied,
    Cancelled,
    CommandFailed,
    ContentPurged,
    ContentShared,
    CorruptLocalState,
    EmptyCommit,
    GrantDenied,
    IncompleteFile,
    InvalidArguments,
    InvalidConfig,
    InvalidIgnoreFile,
    IoError,
    LimitExceeded,
    MalformedSharedMetadata,
    MaterializationFailed,
    MergeConflict,
    MetadataWriteConflict,
    MissingCommitSnapshot,
    MountBusy,
    MountFailed,
    NameTaken,
    NonUtf8Path,
    NotAttached,
    ProposalClosed,
    RemoteDrift,
    ReservedMetadataPath,
    ReviewRequired,
    SandboxFailed,
    ServiceUnavailable,
    StaleBase,
    UnknownAgent,
    UnknownCommit,
    UnknownFs,
    UnknownPath,
    UnknownProposal,
    UnknownShare,
    UnsavedWork,
    UnsupportedPath,
    VerificationFailed,
}

impl Code {
    pub fn retryable(self) -> bool {
        use Code::*;
        matches!(self, StaleBase | MaterializationFailed | MetadataWriteConflict | ServiceUnavailable | MountBusy)
    }

    fn usual_next_step(self) -> &'static str {
        match self {
            Code::AmbiguousFsRef => "name the FS by its id, from `section fs list`",
            Code::AudienceClosed | Code::AudienceDenied => "run `section room status FS ROOM`",
            Code::Cancelled => "ask again if you still want it done",
            Code::CommandFailed => "fix the command and run it again",
            Code::ContentPurged => "remove the file, or give it other content",
            Code::ContentShared => "name those paths too, if they are to lose their content as well",
            Code::CorruptLocalState => "move the named file aside and attach again",
            Code::EmptyCommit => "change a file first; `section commit status` shows what is ignored",
            Code::GrantDenied => "ask the owner or a manager for a grant",
            Code::IncompleteFile => "write the file again from its start, or remove it",
            Code::InvalidArguments => "see `section --help`",
            Code::InvalidConfig => "correct the configuration file",
            Code::InvalidIgnoreFile => "save the file as UTF-8, with LF or CRLF line ends",
            Code::IoError => "check the path, its permissions and the free space, then try again",
            Code::LimitExceeded => "stay within the limit",
            Code::MalformedSharedMetadata | Code::MaterializationFailed => {
                "fix the cause, then run `section commit repair FS`"
            }
            Code::MergeConflict => "run `section fs resolve PATH --take ours|theirs|edited`",
            Code::MetadataWriteConflict | Code::ServiceUnavailable => "try again",
            Code::MissingCommitSnapshot => "restore the FS's store from a backup, then repair again",
            Code::MountBusy => "close what is open there, leave the directory, and try again",
            Code::MountFailed => "check that /dev/fuse is usable and that fuse3 is installed",
            Code::NameTaken => "choose another name",
            Code::NonUtf8Path | Code::UnsupportedPath | Code::ReservedMetadataPath => {
                "rename or remove it, or list it in .sectionignore"
            }
            Code::NotAttached => "run `section fs attach FS DIR`, or name a working copy",
            Code::ProposalClosed | Code::UnknownProposal => "`section proposal list FS` shows the open ones",
            Code::ReviewRequired => "propose it with `section commit propose -m TEXT`",
            Code::RemoteDrift => "run `section fs drift FS`, then adopt or discard the outside edits",
            Code::SandboxFailed => "`section doctor` says what is missing",
            Code::StaleBase => "run `section fs sync`, or commit with `--sync`",
            Code::UnknownAgent => "run `section agent login NAME`",
            Code::UnknownCommit => "`section log` lists commits and their tags",
            Code::UnknownFs => "`section fs list` shows the ones you can read",
            Code::UnknownPath => "check the spelling and the commit",
            Code::UnknownShare => "`section fs available` lists your shares",
            Code::UnsavedWork => "commit, merge or copy out what you want to keep, or pass `--force` to lose it",
            Code::VerificationFailed => {
                "`commit repair` rewrites records, `fs drift` settles files, and objects need a backup"
            }
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Error(Box<Body>);

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Error")]
struct Body {
    code: Code,
    message: String,
    retryable: bool,
    details: Map<String, Value>,
}

const NEXT_STEP: &str = "next_step";
const ARGUMENT: &str = "argument";
const MAY_PROPOSE: &str = "may_propose";
/// This detail holds sentences that a person must see along with the error.
pub const NOTES: &str = "notes";
const OS_ERROR: &str = "os_error";

impl Error {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        let body = Body { code, message: message.into(), retryable: code.retryable(), details: Map::new() };
        Self(Box::new(body)).next(code.usual_next_step())
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidArguments, message)
    }

    pub(crate) fn malformed(message: impl Into<String>) -> Self {
        Self::new(Code::MalformedSharedMetadata, message)
    }

    pub fn io(what: impl Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        // Our own errors travel through `Read` and `Write` wrapped in an `io::Error`.
        if let Some(own) = cause.get_ref().and_then(|inner| inner.downcast_ref::<Error>()) {
            return own.clone();
        }
        Self::new(Code::IoError, format!("{what}: {cause}")).with(OS_ERROR, cause.raw_os_error())
    }

    pub fn with(mut self, key: &str, value: impl Serialize) -> Self {
        self.0.details.insert(key.to_owned(), serde_json::to_value(value).unwrap_or_default());
        self
    }

    pub fn next(self, step: impl Into<String>) -> Self {
        self.with(NEXT_STEP, step.into())
    }

    /// Blames a word that the user typed, which makes this invalid input and not a refusal.
    pub(crate) fn argument(self, word: &str) -> Self {
        self.with(ARGUMENT, word)
    }

    /// Marks the refusal of a change that may be proposed, though not committed.
    pub(crate) fn suggest_proposing(self) -> Self {
        self.with(MAY_PROPOSE, true).next(Code::ReviewRequired.usual_next_step())
    }

    pub fn may_propose(&self) -> bool {
        self.detail(MAY_PROPOSE).is_some()
    }

    pub fn code(&self) -> Code {
        self.0.code
    }

    pub fn next_step(&self) -> &str {
        self.detail(NEXT_STEP).and_then(Value::as_str).unwrap_or_default()
    }

    pub fn detail(&self, key: &str) -> Option<&Value> {
        self.0.details.get(key)
    }

    pub(crate) fn os_error(&self) -> Option<i32> {
        self.detail(OS_ERROR)?.as_i64()?.try_into().ok()
    }

    /// Says whether the authority said no, as against not answering.
    pub fn is_denial(&self) -> bool {
        use Code::*;
        matches!(self.code(), GrantDenied | AudienceClosed | AudienceDenied | UnknownAgent | UnknownFs)
    }

    /// Gives the message, with the rule that decided if there is one.
    pub fn with_rule(&self) -> String {
        self.detail("rule").and_then(Value::as_str).map_or_else(|| self.to_string(), |rule| format!("{self} ({rule})"))
    }

    /// Gives the code, the cause and the next step, fit for a terminal.
    pub fn explained(&self) -> String {
        let mut text = format!("error[{}]: {}", self.code(), printable(self.with_rule()));
        for note in self.detail(NOTES).and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str) {
            text += &format!("\n  note: {}", printable(note));
        }
        text + &format!("\n  next: {}", printable(self.next_step()))
    }

    pub fn is_invalid_input(&self) -> bool {
        matches!(self.code(), Code::InvalidArguments | Code::InvalidConfig) || self.detail(ARGUMENT).is_some()
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        io::Error::other(error)
    }
}

/// Names the file or the act behind an operating-system error.
pub trait Context<T> {
    fn at(self, path: impl AsRef<Path>) -> Result<T>;
    fn doing(self, what: &str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn at(self, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|cause| Error::io(path.as_ref().display(), cause))
    }

    fn doing(self, what: &str) -> Result<T> {
        self.map_err(|cause| Error::io(what, cause))
    }
}
