//! The closed vocabulary of capabilities, and the roles that bundle them.

use std::collections::BTreeSet;
use std::fmt::Display;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;

use crate::{Error, Result};

/// A record that names another version grants nothing.
pub(crate) const VOCABULARY: u32 = 1;

/// These words would make a team administer itself.
const ADMINISTRATIVE: [&str; 5] = ["manage", "grant", "create", "agree", "leads"];

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
    strum::EnumIter,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Capability {
    Read,
    Commit,
    Write,
    Review,
    Merge,
    Gate,
    Deploy,
    ActAs,
    UseBroker,
    Manage,
}

pub type Capabilities = BTreeSet<Capability>;

impl Capability {
    pub fn parse(word: &str) -> Result<Self> {
        one_of("capability", word, Self::iter())
    }

    /// Whoever may land a change may also propose it.
    pub(crate) fn is_in(self, held: &Capabilities) -> bool {
        held.contains(&self) || (self == Self::Write && held.contains(&Self::Commit))
    }
}

pub(crate) fn check_team_word(word: &str) -> Result<()> {
    if !ADMINISTRATIVE.iter().any(|forbidden| forbidden.eq_ignore_ascii_case(word.trim())) {
        return Ok(());
    }
    Err(Error::invalid(format!("`{word}` is administrative; a team grant never carries {}", ADMINISTRATIVE.join(", ")))
        .next("grant `manage` to an agent outside any team, or use `section delegate`"))
}

/// A label for people. Only the capabilities beside it in a record decide anything.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
    strum::EnumIter,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Role {
    Custom,
    Reader,
    Contributor,
    Reviewer,
    Writer,
    Manager,
    Owner,
}

impl Role {
    pub fn parse(word: &str) -> Result<Self> {
        one_of("role", word, Self::iter().filter(|role| *role != Self::Custom))
    }

    pub fn capabilities(self) -> Capabilities {
        use Capability::*;
        match self {
            Self::Custom => [].into(),
            Self::Reader => [Read].into(),
            Self::Contributor => [Read, Write].into(),
            Self::Reviewer => [Read, Review, Merge].into(),
            Self::Writer => [Read, Commit].into(),
            Self::Manager => [Read, Manage].into(),
            Self::Owner => [Read, Commit, Manage].into(),
        }
    }
}

/// What a delegate may do to the seats of its teams.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
    strum::EnumIter,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Operation {
    Add,
    Remove,
    Stop,
    Repair,
}

impl Operation {
    pub fn parse(word: &str) -> Result<Self> {
        one_of("delegated operation", word, Self::iter())
    }
}

pub fn words<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn one_of<T: Display>(what: &str, word: &str, mut known: impl Iterator<Item = T> + Clone) -> Result<T> {
    let all = known.clone();
    known
        .find(|item| item.to_string().eq_ignore_ascii_case(word.trim()))
        .ok_or_else(|| Error::invalid(format!("`{word}` is not a {what}")).next(format!("use one of: {}", words(all))))
}
