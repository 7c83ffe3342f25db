//! The requests that the authority answers, and their replies, as plain data.
//!
//! Those that a working copy answers are in [`working_copy`].
//!
//! The same values are passed in process and sent to a service as JSON. Their handlers are in `authority`, which this
//! module does not depend on. [`schemas`] describes them all in JSON Schema.

mod array_struct;
mod commits;
mod content;
mod drift;
mod events;
mod filesystems;
mod grants;
mod history;
mod identity;
mod lifecycle;
mod maintenance;
mod methods;
mod proposals;
mod purges;
mod request;
mod rooms;
mod schema;
mod shares;
mod snapshots;
mod teams;
mod trees;
pub mod working_copy;

pub(crate) use self::array_struct::array_struct;
pub use self::commits::*;
pub use self::content::*;
pub use self::drift::*;
pub use self::events::*;
pub use self::filesystems::*;
pub use self::grants::*;
pub use self::history::*;
pub use self::identity::*;
pub use self::lifecycle::*;
pub use self::maintenance::*;
pub(crate) use self::methods::every_method;
pub use self::methods::{METHOD_NAMES, Method};
pub use self::proposals::*;
pub use self::purges::*;
pub use self::request::{Paged, Reply, Request};
pub use self::rooms::*;
pub use self::schema::{MethodSchema, schemas};
pub use self::shares::*;
pub use self::snapshots::*;
pub use self::teams::*;
pub use self::trees::*;
// The control store keeps these as they are sent.
pub use crate::control::agents::{Agent, CredentialBinding};
pub use crate::control::audit::{AuditCursor, AuditEntry, Use};
pub use crate::control::filesystems::FsDefinition;
pub use crate::control::shares::Share;
