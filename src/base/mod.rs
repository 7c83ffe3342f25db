//! The vocabulary that every other module shares.

pub mod beneath;
pub mod disk;
pub mod error;
pub mod hash;
pub mod ids;
pub mod limits;
pub mod net;
pub mod path;
pub mod text;
pub mod time;
