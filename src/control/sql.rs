//! The narrow SQL interface between the queries and a back end.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::ids::{
    AgentId, CommitId, CredentialId, FsId, Hash, InstallationId, LockToken, PackId, ProfileId, ProposalId, ShareId,
    TeamId,
};
use crate::{Code, Error, Result};

#[derive(Clone, Debug)]
pub enum Value {
    Null,
    Integer(i64),
    Text(String),
}

pub struct Row(pub Vec<Value>);

/// Placeholders are `?1`, `?2` and so on.
pub trait Sql {
    fn execute(&self, statement: &str, values: &[Value]) -> Result<usize>;
    fn query(&self, statement: &str, values: &[Value]) -> Result<Vec<Row>>;
}

pub(super) fn unavailable(cause: impl std::fmt::Display) -> Error {
    Error::new(Code::ServiceUnavailable, format!("the control store cannot be used: {cause}"))
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::malformed(format!("a row of the control store cannot be read: {cause}")).next("restore it from a backup")
}

/// One open transaction.
pub struct Tx<'a>(pub(super) &'a dyn Sql);

impl Tx<'_> {
    pub(super) fn change(&self, statement: &str, values: &[Value]) -> Result<()> {
        self.0.execute(statement, values).map(drop)
    }

    pub(super) fn all<T>(&self, statement: &str, values: &[Value], read: impl Fn(&Row) -> Result<T>) -> Result<Vec<T>> {
        self.0.query(statement, values)?.iter().map(read).collect()
    }

    pub(super) fn one<T>(
        &self,
        statement: &str,
        values: &[Value],
        read: impl Fn(&Row) -> Result<T>,
    ) -> Result<Option<T>> {
        self.0.query(statement, values)?.first().map(read).transpose()
    }
}

impl Row {
    pub fn text(&self, column: usize) -> Option<&str> {
        if let Some(Value::Text(text)) = self.0.get(column) { Some(text) } else { None }
    }

    /// NULL is 0.
    pub fn number(&self, column: usize) -> u64 {
        if let Some(Value::Integer(number)) = self.0.get(column) { number.unsigned_abs() } else { 0 }
    }

    pub fn string(&self, column: usize) -> String {
        self.text(column).unwrap_or_default().to_owned()
    }

    pub fn id<T: std::str::FromStr<Err = Error>>(&self, column: usize) -> Result<T> {
        self.text(column).unwrap_or_default().parse().map_err(damaged)
    }

    pub fn json<T: DeserializeOwned>(&self, column: usize) -> Result<T> {
        serde_json::from_str(self.text(column).unwrap_or_default()).map_err(damaged)
    }

    /// Gives the JSON in the first column.
    pub fn body<T: DeserializeOwned>(&self) -> Result<T> {
        self.json(0)
    }
}

/// Binds a value as JSON text.
pub struct Json<T>(pub T);

impl<T: Serialize> From<Json<T>> for Value {
    fn from(value: Json<T>) -> Self {
        // Every such column is NOT NULL, so a value that cannot be serialized fails its statement.
        serde_json::to_string(&value.0).map_or(Self::Null, Self::Text)
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

impl From<i64> for Value {
    fn from(number: i64) -> Self {
        Self::Integer(number)
    }
}

impl From<u64> for Value {
    fn from(number: u64) -> Self {
        Self::Integer(number.try_into().unwrap_or(i64::MAX))
    }
}

macro_rules! text_values {
    ($($kind:ty),*) => {$(
        impl From<$kind> for Value {
            fn from(value: $kind) -> Self {
                Self::Text(value.to_string())
            }
        }
    )*};
}

text_values!(
    &str,
    String,
    AgentId,
    CommitId,
    CredentialId,
    FsId,
    Hash,
    InstallationId,
    LockToken,
    PackId,
    ProfileId,
    ProposalId,
    ShareId,
    TeamId
);

macro_rules! values {
    ($($value:expr),* $(,)?) => { &[$($crate::control::Value::from($value)),*] };
}
pub(super) use values;
