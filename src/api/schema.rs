//! The JSON Schema of every request and reply, derived from their types.

use std::collections::BTreeMap;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema};
use serde::Serialize;

use super::{Credential, Propose, Registered, Registration, Request, Submit, TakeSnapshot, every_method};

/// What one method accepts, and what it gives when it succeeds. Each schema holds its own definitions.
#[derive(Serialize)]
pub struct MethodSchema {
    pub request: Schema,
    pub reply: Schema,
}

impl MethodSchema {
    /// A field with a default may be left out of a request but is always in a reply, so the two are derived
    /// differently.
    pub fn new<Request: JsonSchema, Reply: JsonSchema>() -> Self {
        let settings = SchemaSettings::draft2020_12();
        Self {
            request: settings.clone().for_deserialize().into_generator().into_root_schema_for::<Request>(),
            reply: settings.for_serialize().into_generator().into_root_schema_for::<Reply>(),
        }
    }

    pub(super) fn of<R: Request>() -> Self {
        Self::new::<R, R::Reply>()
    }
}

/// Describes every method by its name. `commit`, `propose` and `snapshot` are the uploads, which have routes of their own.
pub fn schemas() -> BTreeMap<&'static str, MethodSchema> {
    macro_rules! describe {
        ($($name:literal => $request:ident,)*) => {
            BTreeMap::from([$(($name, MethodSchema::of::<super::$request>())),*])
        };
    }
    let mut all = every_method!(describe);
    all.insert("commit", MethodSchema::of::<Submit>());
    all.insert("propose", MethodSchema::of::<Propose>());
    all.insert("snapshot", MethodSchema::of::<TakeSnapshot>());
    all.insert("register", MethodSchema::new::<Registration, Registered>());
    all.insert("issue_credential", MethodSchema::new::<(), Credential>());
    all
}
