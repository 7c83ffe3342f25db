//! The daemon's sockets: what travels on them, and their two ends.

pub(crate) mod client;
mod memory;
pub(crate) mod protocol;
pub(crate) mod server;
#[cfg(test)]
mod tests;
