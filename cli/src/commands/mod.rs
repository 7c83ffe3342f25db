//! One module for each family of commands.

pub mod agent;
pub mod attach;
pub mod commit;
pub mod create;
pub mod doctor;
pub mod drift;
pub mod events;
pub mod export;
pub mod gate;
pub mod gc;
pub mod grants;
pub mod history;
pub mod proposals;
pub mod rooms;
pub mod rules;
pub mod run;
pub mod runs;
pub mod shares;
pub mod status;
pub mod sync;
pub mod teams;
pub mod verify;
