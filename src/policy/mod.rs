//! Who may do what. Everything here is pure: the same records and time always give the same answer.

pub mod action;
pub mod capability;
pub mod floor;
pub(crate) mod landing;
pub mod record;
pub mod region;
pub mod resolve;
pub mod review;
pub mod rights;
pub mod run;
pub mod scope;
pub mod seal;
pub mod signing;

#[cfg(test)]
mod tests;
