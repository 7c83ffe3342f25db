//! The content store: immutable trees and file contents, named by SHA-256.

pub(crate) mod change;
pub mod diff;
pub(crate) mod edit;
pub mod merge;
pub mod object;
pub(crate) mod reader;
#[cfg(test)]
mod tests;
mod text_merge;
pub mod tree;

pub use change::{Change, Entry, Kind, Op};
