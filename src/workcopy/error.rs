//! Why an operation on a working copy's table did not finish.

use nix::errno::Errno;

use super::needs::Need;
use crate::{Code, Error};

#[derive(Debug)]
pub enum FsError {
    Errno(Errno),
    Section(Error),
    /// Nothing that can be seen has changed. The operation is to be run again once these have been fetched.
    Needs(Vec<Need>),
}

pub type FsResult<T> = Result<T, FsError>;

impl FsError {
    pub fn errno(&self) -> Errno {
        match self {
            Self::Errno(errno) => *errno,
            Self::Section(error) if error.is_denial() => Errno::EACCES,
            Self::Section(error) if error.os_error() == Some(Errno::ENOSPC as i32) => Errno::ENOSPC,
            Self::Section(error) if error.code() == Code::ContentPurged => Errno::ENODATA,
            Self::Section(_) | Self::Needs(_) => Errno::EIO,
        }
    }
}

impl From<Errno> for FsError {
    fn from(errno: Errno) -> Self {
        Self::Errno(errno)
    }
}

impl From<Error> for FsError {
    fn from(error: Error) -> Self {
        Self::Section(error)
    }
}

impl From<Need> for FsError {
    fn from(need: Need) -> Self {
        Self::Needs(vec![need])
    }
}

impl From<std::io::Error> for FsError {
    fn from(error: std::io::Error) -> Self {
        match error.raw_os_error() {
            Some(errno) => Errno::from_raw(errno).into(),
            None => Error::io("the working copy", error).into(),
        }
    }
}

impl From<FsError> for Error {
    fn from(error: FsError) -> Self {
        match error {
            FsError::Section(error) => error,
            other => Error::io("the working copy", other.errno()),
        }
    }
}
