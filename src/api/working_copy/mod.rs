//! The requests that one working copy answers, in process or on its daemon's socket. None takes an identity or a command.

mod export;
mod files;
mod purges;
mod sharing;
mod status;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::export::*;
pub use self::files::*;
pub use self::purges::*;
pub use self::sharing::*;
pub use self::status::*;
use super::MethodSchema;

/// Passes the name of every request's type to the macro `$then`.
macro_rules! every_request {
    ($then:ident) => {
        $then! {
            Commit, DeleteFile, EditFile, Events, Expunge, FindPurged, ListChanges, ListExport, ListFiles, Log,
            MoveFile, Propose, ReadCommitted, ReadFile, ReadLocal, Resolve, Restore, Search, SetMountPoints, Status,
            Sync, SyncTo, TakeSnapshot, TryProposal, WriteFile
        }
    };
}
pub(crate) use every_request;

macro_rules! declare {
    ($($request:ident),*) => {
        /// Any one of the requests, as it is sent.
        #[derive(Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum AnyRequest {
            $($request($request)),*
        }

        $(impl From<$request> for AnyRequest {
            fn from(request: $request) -> Self {
                Self::$request(request)
            }
        })*

        /// Describes every request and its reply in JSON Schema, by the name of the request's type.
        pub fn schemas() -> BTreeMap<&'static str, MethodSchema> {
            BTreeMap::from([$((stringify!($request), MethodSchema::of::<$request>())),*])
        }
    };
}
every_request!(declare);
