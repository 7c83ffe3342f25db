//! Tests of the authority in this process, on SQLite and a directory.

mod audit;
mod commits;
mod rights;
mod schema;
mod validator;

use crate::api::Verify;
use crate::test_support::TestFs;
use crate::{Code, Result};

/// Gives the code of a refusal, or `None` for a success.
fn refusal<T>(outcome: Result<T>) -> Option<Code> {
    outcome.err().map(|error| error.code())
}

#[track_caller]
fn assert_verifies(test: &TestFs, what: &str) {
    let report = test.owner.call(Verify { fs: test.fs, options: None }).unwrap();
    assert_eq!(report.problems, [], "{what}: the audit's findings");
}
