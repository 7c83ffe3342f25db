//! One module for each family of commands.

pub(crate) mod agent;
pub(crate) mod attach;
pub(crate) mod commit;
pub(crate) mod create;
pub(crate) mod doctor;
pub(crate) mod drift;
pub(crate) mod events;
pub(crate) mod export;
pub(crate) mod gate;
pub(crate) mod gc;
pub(crate) mod grants;
pub(crate) mod history;
pub(crate) mod lifecycle;
pub(crate) mod proposals;
pub(crate) mod purge;
pub(crate) mod rooms;
pub(crate) mod rules;
pub(crate) mod run;
pub(crate) mod runs;
pub(crate) mod shares;
pub(crate) mod snapshots;
pub(crate) mod status;
pub(crate) mod sync;
pub(crate) mod teams;
pub(crate) mod verify;
