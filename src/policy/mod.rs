//! Who may do what. Everything here is pure: the same records and time always give the same answer.

pub(crate) mod action;
pub mod capability;
pub(crate) mod floor;
pub(crate) mod landing;
pub mod record;
pub(crate) mod region;
pub(crate) mod resolve;
pub mod review;
pub mod rights;
pub mod run;
pub mod scope;
pub(crate) mod seal;
pub mod signing;

#[cfg(test)]
mod tests;
