//! The vocabulary that every other module shares.

pub mod beneath;
pub mod checksums;
pub mod disk;
pub mod error;
pub(crate) mod failpoint;
pub(crate) mod file_bytes;
pub mod hash;
pub mod ids;
pub mod limits;
pub mod net;
pub mod path;
pub(crate) mod pool;
pub(crate) mod scratch;
pub mod sparse;
pub mod text;
pub mod time;
