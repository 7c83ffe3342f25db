//! The JSON records that lie under `.section/agentfs/` in a backing source.

use std::io::Write;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::hash::{Hash, Hashing};
use crate::base::ids::{AgentId, CommitId, EventId, FsId, GrantId, InstallationId, LockToken, ProfileId, ProposalId};
use crate::base::time::Millis;
use crate::policy::capability::{Capabilities, Role};
use crate::policy::record::{Generation, Record};
use crate::policy::review::{Party, SignedVerdict};
use crate::policy::signing::{PublicKey, Signature};
use crate::store::object::ObjectRef;
use crate::store::{Change, Entry, Kind, Op};
use crate::{Error, RepoPath};

/// These say where each record lies.
pub(crate) mod key {
    use super::{CommitId, EventId, Generation, GrantId};

    pub(crate) const FS: &str = "fs.json";
    pub(crate) const CHARTER: &str = "charter.json";
    pub(crate) const HEAD: &str = "heads/current.json";

    pub(crate) fn commit(id: CommitId) -> String {
        format!("commits/{id}.json")
    }

    pub(crate) fn event(id: &EventId) -> String {
        format!("events/{id}.json")
    }

    pub(crate) fn grant(id: GrantId) -> String {
        format!("grants/{id}.json")
    }

    pub(crate) fn policy(generation: Generation) -> String {
        format!("policy/{generation}.json")
    }
}

/// The only version there is. A record with another fails to parse.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "u32", into = "u32")]
pub struct SchemaVersion;

impl TryFrom<u32> for SchemaVersion {
    type Error = String;

    fn try_from(version: u32) -> Result<Self, String> {
        if version == 1 { Ok(Self) } else { Err(format!("version {version} is not one that this release knows")) }
    }
}

impl From<SchemaVersion> for u32 {
    fn from(_: SchemaVersion) -> u32 {
        1
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FsRecord {
    pub schema_version: SchemaVersion,
    pub fs_id: FsId,
    pub name: String,
    pub owner_agent_id: AgentId,
    pub source_profile_id: ProfileId,
    pub created_at_ms: Millis,
}

/// The owner's word on which key seals this FS's records. All else that an auditor trusts follows from it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Charter {
    pub fs: FsRecord,
    /// This key verifies the seal on each record.
    #[serde(rename = "notary_key")]
    pub seal_key: PublicKey,
    pub owner_key: PublicKey,
}

impl Charter {
    pub fn new(fs: &FsRecord, seal_key: PublicKey, owner_key: PublicKey) -> Self {
        Self { fs: fs.clone(), seal_key, owner_key }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CharterRecord {
    pub schema_version: SchemaVersion,
    pub charter: Charter,
    pub signature: Signature,
}

/// A key that signed something in the record that holds this.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Signer {
    pub installation_id: InstallationId,
    pub agent_id: AgentId,
    pub public_key: PublicKey,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct PolicyRecord {
    pub record: Record,
    pub signature: Signature,
    pub signers: Vec<Signer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HeadRecord {
    pub schema_version: SchemaVersion,
    pub fs_id: FsId,
    pub commit_id: Option<CommitId>,
    pub updated_at_ms: Millis,
    /// This is that commit's height, or 0.
    pub height: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct LockRecord {
    pub schema_version: SchemaVersion,
    pub fs_id: FsId,
    pub lock_token: LockToken,
    pub owner_agent_id: AgentId,
    pub created_at_ms: Millis,
    pub expires_at_ms: Millis,
    /// Its writer also held the source's writer fence, so the next holder of that fence knows it to be dead.
    #[serde(default)]
    pub fenced: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum AuthorizedBy {
    Owner { agent_id: AgentId },
    Grant { grant_id: GrantId, role: Role, capabilities: Capabilities },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Materialization {
    Pending,
    Materialized,
    FailedToMaterialize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StagingSnapshot {
    pub manifest_path: String,
    pub manifest_hash: Hash,
}

/// A commit record without its paths, which the trees give.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Commit {
    pub schema_version: SchemaVersion,
    pub commit_id: CommitId,
    pub fs_id: FsId,
    pub parent_commit_id: Option<CommitId>,
    pub base_commit_id: Option<CommitId>,
    /// The principal, in whose name it was made.
    pub agent_id: AgentId,
    pub actor_agent_id: AgentId,
    pub summary: String,
    pub authorized_by: AuthorizedBy,
    pub staging_snapshot: StagingSnapshot,
    pub created_at_ms: Millis,
    pub materialization_state: Materialization,
    pub materialized_at_ms: Option<Millis>,
    pub error: Option<String>,
    /// The failure is one that passes, such as a bucket that was away, so the next writer tries again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub will_retry: bool,
    /// The first commit is 1.
    pub height: u64,
    pub root_tree: Option<ObjectRef>,
    pub path_count: usize,
    /// Its content was read from the backing files, so there is nothing to write back.
    pub adopted: bool,
    pub installation_id: InstallationId,
    /// That installation signed the commit's [`Authorship`].
    pub signature: Signature,
    pub changes_hash: Hash,
    /// These changes were signed too, but the parent had them already.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub already: Vec<PathRecord>,
    /// This is set if it merges a proposal. Its principal is then the author, and its actor whoever merged it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub review: Option<Review>,
}

/// Changes that wait for review. Nothing in here ever changes: a revision is another proposal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Proposal {
    pub schema_version: SchemaVersion,
    pub proposal_id: ProposalId,
    pub fs_id: FsId,
    pub author: Party,
    /// These agents may not approve it.
    pub authors: Vec<AgentId>,
    pub base_commit_id: Option<CommitId>,
    pub summary: String,
    pub created_at_ms: Millis,
    pub replaces: Option<ProposalId>,
    /// The base with the changes made.
    pub root_tree: Option<ObjectRef>,
    pub path_count: usize,
    /// The author's installation signed the proposal's [`Authorship`].
    pub signature: Signature,
    pub changes_hash: Hash,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr)]
#[serde(tag = "state", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ProposalState {
    Open,
    Merged { commit_id: CommitId },
    Rejected,
    Withdrawn,
    Replaced { replaced_by: ProposalId },
}

impl ProposalState {
    pub fn word(self) -> &'static str {
        self.into()
    }
}

/// A merged proposal, with the approvals and check results that counted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Review {
    pub proposal: Proposal,
    pub verdicts: Vec<SignedVerdict>,
}

/// The owner's word that some contents are to be destroyed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Purge {
    pub fs_id: FsId,
    pub paths: Vec<RepoPath>,
    /// The hash of each version, in order.
    pub contents: Vec<Hash>,
    pub issued_at_ms: Millis,
}

/// The data of the event `fs.purged`.
#[derive(Serialize, Deserialize)]
pub(crate) struct SignedPurge {
    pub purge: Purge,
    pub signature: Signature,
    pub signers: Vec<Signer>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct CommitRecord {
    #[serde(flatten)]
    pub commit: Commit,
    pub paths: Vec<PathRecord>,
    pub signers: Vec<Signer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PathRecord {
    pub path: RepoPath,
    pub kind: Kind,
    pub op: Op,
    pub local_version: Option<Hash>,
    pub previous_version: Option<Hash>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<String>,
}

impl From<&Change> for PathRecord {
    fn from(change: &Change) -> Self {
        Self {
            path: change.path.clone(),
            kind: change.kind(),
            op: change.op(),
            local_version: change.new.as_ref().and_then(Entry::version),
            previous_version: change.old.as_ref().and_then(Entry::version),
            mode: change.new.as_ref().map(|entry| entry.mode().to_owned()),
        }
    }
}

/// What an author signs. The parent is left out, because the authority may rebase.
#[derive(Serialize)]
pub struct Authorship<'a> {
    pub fs_id: FsId,
    pub commit_id: CommitId,
    pub base_commit_id: Option<CommitId>,
    pub summary: &'a str,
    pub changes_hash: Hash,
}

/// Covers every file and symlink change. Directories are left out, because a rebase may find them already made.
pub(crate) fn changes_hash<'a>(changes: impl Iterator<Item = &'a Change>) -> Hash {
    paths_hash(changes.filter(|change| !change.is_dir_only()).map(PathRecord::from))
}

pub(crate) fn paths_hash(paths: impl Iterator<Item = PathRecord>) -> Hash {
    let mut out = Hashing::new(std::io::sink());
    for path in paths {
        // A sink takes everything, and these records always serialize.
        let _ = serde_json::to_writer(&mut out, &path);
        let _ = out.write_all(b"\n");
    }
    out.finish().0
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display, strum::EnumString)]
#[serde(try_from = "String", into = "String")]
pub enum EventKind {
    #[strum(serialize = "fs.created")]
    FsCreated,
    #[strum(serialize = "fs.attached")]
    FsAttached,
    #[strum(serialize = "fs.error")]
    FsError,
    #[strum(serialize = "fs.purged")]
    FsPurged,
    #[strum(serialize = "grant.created")]
    GrantCreated,
    #[strum(serialize = "grant.revoked")]
    GrantRevoked,
    #[strum(serialize = "commit.accepted")]
    CommitAccepted,
    #[strum(serialize = "commit.materialized")]
    CommitMaterialized,
    #[strum(serialize = "commit.materialization_failed")]
    CommitMaterializationFailed,
    #[strum(serialize = "tag.moved")]
    TagMoved,
    #[strum(serialize = "drift.discarded")]
    DriftDiscarded,
    #[strum(serialize = "team.created")]
    TeamCreated,
    #[strum(serialize = "seat.changed")]
    SeatChanged,
    #[strum(serialize = "delegation.created")]
    DelegationCreated,
    #[strum(serialize = "room.changed")]
    RoomChanged,
    #[strum(serialize = "rules.changed")]
    RulesChanged,
    #[strum(serialize = "proposal.created")]
    ProposalCreated,
    #[strum(serialize = "proposal.approved")]
    ProposalApproved,
    #[strum(serialize = "proposal.checked")]
    ProposalChecked,
    #[strum(serialize = "proposal.rejected")]
    ProposalRejected,
    #[strum(serialize = "proposal.withdrawn")]
    ProposalWithdrawn,
    #[strum(serialize = "proposal.merged")]
    ProposalMerged,
}

impl TryFrom<String> for EventKind {
    type Error = Error;

    fn try_from(word: String) -> Result<Self, Error> {
        word.parse().map_err(|_| Error::malformed(format!("`{word}` is not a kind of event")))
    }
}

impl From<EventKind> for String {
    fn from(kind: EventKind) -> String {
        kind.to_string()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Event {
    pub schema_version: SchemaVersion,
    pub event_id: EventId,
    pub seq: u64,
    pub fs_id: FsId,
    pub kind: EventKind,
    pub actor_agent_id: AgentId,
    pub subject_id: String,
    pub path: Option<RepoPath>,
    pub created_at_ms: Millis,
    pub data: serde_json::Value,
}
