//! The vocabulary that every other module shares.

pub mod beneath;
pub mod disk;
pub mod error;
pub mod failpoint;
pub mod file_bytes;
pub mod hash;
pub mod ids;
pub mod limits;
pub mod net;
pub mod path;
pub mod pool;
pub mod scratch;
pub mod text;
pub mod time;
