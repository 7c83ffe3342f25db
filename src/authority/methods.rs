//! Finds the handler of a method, and keeps a run to the methods that it needs.

use serde_json::value::RawValue;

use super::{Caller, Context, Handler};
use crate::api::{self, Method, every_method};
use crate::policy::rights::Rule;
use crate::wire::Answer;
use crate::{Code, Error, Result};

impl Context<'_> {
    /// Answers a caller in this process, which gets a list whole.
    pub(crate) fn answer<R: Method + Handler>(&self, request: R) -> Result<R::Reply> {
        check_open_to(self.caller, R::NAME)?;
        request.run(self)
    }
}

fn check_open_to(caller: &Caller, method: &str) -> Result<()> {
    if caller.run_starter.is_some() && !FOR_RUNS.contains(&method) {
        let rule = Rule::OutsideRun;
        return Err(Error::new(Code::GrantDenied, rule.explanation()).with("rule", rule));
    }
    Ok(())
}

/// These are all that a working copy needs. None of them governs.
const FOR_RUNS: [&str; 21] = [
    "ask_hidden_rules",
    "attached",
    "broker_file",
    "check_changes",
    "diff",
    "get_commit",
    "get_fs_state",
    "get_sight",
    "guard",
    "hold_snapshot",
    "list_backing_dirs",
    "list_chunks",
    "list_dirs",
    "list_events",
    "list_landed",
    "list_snapshots",
    "log",
    "lookup",
    "prepare_attach",
    "release_snapshot",
    "repair",
];

pub fn params<T: serde::de::DeserializeOwned>(params: Option<&RawValue>) -> Result<T> {
    serde_json::from_str(params.map_or("null", RawValue::get))
        .map_err(|cause| Error::invalid(format!("the parameters are not valid: {cause}")).next("see the protocol"))
}

/// Answers a client of the service with a line of JSON.
pub fn dispatch(method: &str, given: Option<&RawValue>, cx: &Context<'_>) -> Result<Vec<u8>> {
    macro_rules! run_by_name {
        ($($name:literal => $request:ident,)*) => {
            match method {
                $($name => {
                    check_open_to(cx.caller, method)?;
                    Answer::from(params::<api::$request>(given)?.run_paged(cx)?).line()
                })*
                _ => Err(Error::invalid("there is no such method").next("see the protocol")),
            }
        };
    }
    every_method!(run_by_name)
}
