//! The content store: immutable trees and file contents, named by SHA-256. `docs/formats.md` has the layouts.

pub mod block;
pub(crate) mod block_cache;
pub(crate) mod change;
pub mod content;
pub mod diff;
pub(crate) mod edit;
pub mod files;
pub mod index;
pub mod merge;
pub mod object;
pub mod pack;
pub(crate) mod reach;
pub(crate) mod reader;
mod split;
#[cfg(test)]
mod tests;
mod text_merge;
pub mod tree;
pub(crate) mod version1;

pub use change::{Change, Entry, Kind, Op};
