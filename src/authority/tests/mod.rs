//! Tests of the authority in this process, on SQLite and a directory.

mod schema;
mod validator;
