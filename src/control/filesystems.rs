//! The row that each FS has, with its head and counters.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::objects::STORE_VERSION;
use super::sql::values;
use super::{Json, Row, Tx};
use crate::base::ids::{CommitId, FsId, ProfileId};
use crate::policy::record::Generation;
use crate::policy::signing::{PrivateKey, PublicKey};
use crate::records::{CharterRecord, FsRecord};
use crate::source::Location;
use crate::{Code, Error, Result};

/// The facts about an FS that never change, but for the location of a project that is moved.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct FsDefinition {
    pub record: FsRecord,
    pub profile: String,
    pub location: Location,
    /// This key verifies the seal on each record.
    #[serde(rename = "notary_key")]
    pub seal_key: PublicKey,
}

impl FsDefinition {
    /// This name is unique, whereas an FS's own name is unique only within its profile.
    pub fn source_name(&self) -> String {
        format!("{}:{}", self.profile, self.record.name)
    }
}

/// What the `body` column holds.
#[derive(Serialize, Deserialize)]
struct Body {
    #[serde(flatten)]
    definition: FsDefinition,
    #[serde(default)]
    is_being_removed: bool,
}

#[derive(Clone, Debug)]
pub struct FsRow {
    pub definition: FsDefinition,
    /// This is false until its creation is complete. Until then it is listed nowhere.
    pub ready: bool,
    /// Its removal has begun. It keeps its name and its place until that ends, and is of no other use.
    pub is_being_removed: bool,
    pub generation: Generation,
    /// This is 0 until the owner sets review rules.
    pub rules_generation: Generation,
    pub last_seq: u64,
    pub mirrored_seq: u64,
    pub head: Option<CommitId>,
}

const SELECT: &str =
    "SELECT body, ready, generation, last_seq, mirrored_seq, head_commit_id, rules_generation FROM filesystems";

fn read(row: &Row) -> Result<FsRow> {
    let Body { definition, is_being_removed } = row.body()?;
    Ok(FsRow {
        definition,
        is_being_removed,
        ready: row.number(1) == 1,
        generation: row.number(2),
        rules_generation: row.number(6),
        last_seq: row.number(3),
        mirrored_seq: row.number(4),
        head: row.text(5).map(|_| row.id(5)).transpose()?,
    })
}

pub(crate) fn unknown_fs(word: impl std::fmt::Display) -> Error {
    Error::new(Code::UnknownFs, format!("no FS is called `{word}`"))
}

/// Whoever asks by id has usually had it from a working copy, which outlives its FS on another machine.
pub(crate) fn no_such_id(fs: FsId) -> Error {
    Error::new(Code::UnknownFs, format!("the FS {fs} has been removed, or this authority never had it"))
        .with("fs_id", fs)
        .next("in a working copy of it, `section fs export DEST` saves the work, and `section fs detach` ends it")
}

pub(crate) fn being_removed(record: &FsRecord) -> Error {
    Error::new(Code::UnknownFs, format!("{} is being removed", record.name))
        .with("fs_id", record.fs_id)
        .next(format!("if that was interrupted, its owner finishes it with `section fs remove {}`", record.fs_id))
}

impl Tx<'_> {
    /// This fails for an FS that is being removed, and so does any transaction that would change one.
    pub fn fs(&self, fs: FsId) -> Result<FsRow> {
        let row = self.find_fs(fs)?.ok_or_else(|| no_such_id(fs))?;
        if row.is_being_removed { Err(being_removed(&row.definition.record)) } else { Ok(row) }
    }

    pub(crate) fn find_fs(&self, fs: FsId) -> Result<Option<FsRow>> {
        self.one(&format!("{SELECT} WHERE fs_id = ?1"), values![fs], read)
    }

    /// Gives text that changes when an FS is moved or removed. Comparing it is quicker than parsing its row.
    pub(crate) fn fs_stamp(&self, fs: FsId) -> Result<Option<String>> {
        self.one("SELECT body FROM filesystems WHERE fs_id = ?1", values![fs], |row| Ok(row.string(0)))
    }

    pub(crate) fn redefine(&self, definition: &FsDefinition) -> Result<()> {
        self.change(
            "UPDATE filesystems SET body = ?2 WHERE fs_id = ?1",
            values![definition.record.fs_id, Json(definition)],
        )
    }

    /// Cached decisions end too, so that a writer which was admitted earlier is refused at acceptance.
    pub(crate) fn mark_being_removed(&self, definition: &FsDefinition) -> Result<()> {
        let (fs, body) = (definition.record.fs_id, Body { definition: definition.clone(), is_being_removed: true });
        self.change("UPDATE filesystems SET body = ?2 WHERE fs_id = ?1", values![fs, Json(body)])?;
        self.policy_changed(fs)
    }

    pub fn filesystems(&self) -> Result<Vec<FsRow>> {
        self.all(&format!("{SELECT} ORDER BY source_name"), &[], read)
    }

    pub(crate) fn insert_fs(&self, definition: &FsDefinition, signing_key: &PrivateKey) -> Result<()> {
        self.change(
            "INSERT INTO filesystems (fs_id, source_name, notary, body, store_version) VALUES (?1, ?2, ?3, ?4, ?5)",
            values![
                definition.record.fs_id,
                definition.source_name(),
                Json(signing_key),
                Json(definition),
                STORE_VERSION
            ],
        )
    }

    pub(crate) fn signing_key(&self, fs: FsId) -> Result<PrivateKey> {
        self.one("SELECT notary FROM filesystems WHERE fs_id = ?1", values![fs], Row::body)?
            .ok_or_else(|| no_such_id(fs))
    }

    pub fn charter(&self, fs: FsId) -> Result<Option<CharterRecord>> {
        self.one("SELECT charter FROM filesystems WHERE fs_id = ?1 AND ready = 1", values![fs], Row::body)
    }

    pub(crate) fn mark_ready(&self, it: &CharterRecord) -> Result<()> {
        self.change(
            "UPDATE filesystems SET ready = 1, charter = ?2 WHERE fs_id = ?1",
            values![it.charter.fs.fs_id, Json(it)],
        )
    }

    /// Removes all that a creation writes. An FS that is ready is never touched.
    pub(crate) fn delete_unfinished_fs(&self, fs: FsId) -> Result<()> {
        if self.0.execute("DELETE FROM filesystems WHERE fs_id = ?1 AND ready = 0", values![fs])? == 0 {
            return Ok(());
        }
        self.delete_fs(fs)
    }

    /// A profile gets its id when it is first used.
    pub(crate) fn profile_id(&self, name: &str) -> Result<ProfileId> {
        let known =
            self.one("SELECT source_profile_id FROM source_profiles WHERE name = ?1", values![name], |row| row.id(0))?;
        let id = known.unwrap_or_else(ProfileId::random);
        self.change("INSERT INTO source_profiles VALUES (?1, ?2) ON CONFLICT DO NOTHING", values![name, id])?;
        Ok(id)
    }
}
