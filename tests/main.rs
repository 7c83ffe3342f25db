//! Black-box tests: the real binary, on real mounts. `scripts/test` installs what they need and runs them as root.

#![allow(clippy::unwrap_used, reason = "in a test's helper too, a panic is the report")]
#![allow(unreachable_pub, reason = "nothing outside uses the tests' helpers")]

mod backup;
mod bad_input;
mod bucket;
mod bucket_faults;
mod conformance;
mod contract;
mod copy_mode;
mod crashes;
mod daemon;
mod drift;
mod durability;
mod fairness;
mod faults;
mod gate;
mod gc;
mod grants;
mod history;
mod import;
mod install;
mod large_dirs;
mod large_files;
mod leaks;
mod lifecycle;
mod limits;
mod materialization;
mod mcp;
mod model;
mod mount;
mod outside_edits;
mod parsers;
mod postgres;
mod proposals;
mod purge;
mod repositories;
mod review_rules;
mod rooms;
mod run;
mod scans;
mod service;
mod snapshots;
mod stalls;
mod store;
mod support;
mod sync;
mod teams;
mod tools;
mod upgrade;
mod verify;
mod watch;
mod web;
mod working_copy;
