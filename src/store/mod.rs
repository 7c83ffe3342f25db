//! The content store: immutable trees and file contents, named by SHA-256.

pub mod change;
pub mod diff;
pub mod edit;
pub mod merge;
pub mod object;
pub mod reader;
#[cfg(test)]
mod tests;
mod text_merge;
pub mod tree;

pub use change::{Change, Entry, Kind, Op};
