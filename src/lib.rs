//! Section's core: the authority that governs a shared filesystem, its stores, and the working-copy model.
//!
//! Modules depend downwards only: `workcopy`, `service` → `client` → `authority` → `api` → `control`, `verify` →
//! `source` → `staging` → `store`, `policy`, `records` → `base`.

pub mod api;
pub mod authority;
pub mod base;
pub mod client;
pub mod config;
pub mod control;
pub mod diff;
pub(crate) mod ignore_rules;
pub mod policy;
pub mod records;
pub mod service;
pub mod source;
pub mod staging;
pub mod store;
#[cfg(test)]
mod test_support;
pub mod verify;
mod wire;
pub mod workcopy;

pub use base::error::{Code, Error, Result};
pub use base::path::RepoPath;
