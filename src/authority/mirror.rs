//! The copy of the control store's records in the backing source. It is checked against the control store and can be
//! rebuilt from it; no decision is ever taken from it.

use std::collections::BTreeSet;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Context, OpenFs, policy_loader};
use crate::api::GrantView;
use crate::base::error::Context as _;
use crate::base::failpoint::failpoint;
use crate::base::ids::InstallationId;
use crate::base::time;
use crate::control::{Mode, Tx};
use crate::policy::record::{Body, Generation, SignedRecord};
use crate::policy::seal::{is_sealed, seal};
use crate::records::{
    Commit, CommitRecord, Event, EventKind, FsRecord, HeadRecord, PathRecord, PolicyRecord, SchemaVersion, Signer, key,
};
use crate::source::Durability;
use crate::store::diff::{Everything, NodeChange};
use crate::{Code, Error, RepoPath, Result};

const PAGE: u64 = 512;

fn sealed(fs: &OpenFs, key: &str, record: &impl Serialize) -> Result<Vec<u8>> {
    Ok(seal(&fs.signing_key, key, serde_json::to_vec_pretty(record).doing("encoding a record")?))
}

pub(super) fn write(fs: &OpenFs, key: &str, record: &impl Serialize, durability: Durability) -> Result<()> {
    fs.source.storage.write_record(key, &sealed(fs, key, record)?, durability)
}

pub(super) fn signers(tx: &Tx<'_>, installations: impl IntoIterator<Item = InstallationId>) -> Result<Vec<Signer>> {
    let found =
        installations.into_iter().collect::<BTreeSet<_>>().into_iter().filter_map(|id| tx.installation(id).transpose());
    found
        .map(|it| {
            it.map(|it| Signer {
                installation_id: it.installation_id,
                agent_id: it.agent_id,
                public_key: it.public_key,
            })
        })
        .collect()
}

fn malformed(fs: &OpenFs, key: &str, why: impl std::fmt::Display) -> Error {
    Error::malformed(format!("the record {key} of {} {why}", fs.name()))
        .with("fs_id", fs.id)
        .with("record", key)
        .next(format!("run `section commit repair {}` to rewrite it from the control store", fs.name()))
}

/// The parser's own message may quote a name that the caller has no right to see, so only the position is given.
pub(super) fn parse<T: DeserializeOwned>(fs: &OpenFs, key: &str, bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|cause| {
        let what = if cause.is_data() { "has a wrong version or an invalid field" } else { "is not JSON" };
        malformed(fs, key, format_args!("{what} (line {})", cause.line()))
    })
}

fn require<T: DeserializeOwned>(fs: &OpenFs, key: &str, agrees: impl FnOnce(T) -> Result<bool>) -> Result<()> {
    let bytes = fs.source.storage.read_record(key)?.ok_or_else(|| malformed(fs, key, "is missing"))?;
    if agrees(parse(fs, key, &bytes)?)? { Ok(()) } else { Err(malformed(fs, key, "disagrees with the control store")) }
}

/// Checks a copy that may lag, or be lost with the power.
fn require_if_present<T: DeserializeOwned>(fs: &OpenFs, key: &str, agrees: impl FnOnce(T) -> bool) -> Result<()> {
    match fs.source.storage.read_record(key)? {
        Some(bytes) if !bytes.is_empty() => require(fs, key, |record| Ok(agrees(record))),
        _ => Ok(()),
    }
}

/// Checks `fs.json`, the head and the head's commit record. They may lag behind a writer, but not contradict it.
pub(super) fn validate(cx: &Context<'_>, fs: &OpenFs) -> Result<()> {
    require(fs, key::FS, |record: FsRecord| Ok(record == fs.definition.record))?;
    require(fs, key::HEAD, |head: HeadRecord| {
        let is_accepted = |id| cx.control().read(|tx| Ok(tx.find_commit(fs.id, id)?.is_some()));
        Ok(head.fs_id == fs.id && head.commit_id.map_or(Ok(true), is_accepted)?)
    })?;
    cx.control().read(|tx| {
        let Some(head) = tx.head(fs.id)? else { return Ok(()) };
        let key = key::commit(head.commit_id);
        if fs
            .source
            .storage
            .record_stamp(&key)?
            .is_some_and(|stamp| tx.record_stamp(head.commit_id).is_ok_and(|known| known == Some(stamp)))
        {
            return Ok(());
        }
        require(fs, &key, |CommitRecord { commit, paths, .. }| {
            let (materialization_state, materialized_at_ms) = (head.materialization_state, head.materialized_at_ms);
            let (error, will_retry) = (head.error.clone(), head.will_retry);
            let caught_up = Commit { materialization_state, materialized_at_ms, error, will_retry, ..commit };
            Ok(caught_up == head && paths.len() == head.path_count)
        })
    })
}

pub(super) fn validate_event(fs: &OpenFs, event: &Event) -> Result<()> {
    require_if_present(fs, &key::event(&event.event_id), |copy: Event| copy == *event)
}

pub(super) fn validate_grant(fs: &OpenFs, view: &GrantView) -> Result<()> {
    require_if_present(fs, &key::grant(view.grant_id), |copy: GrantView| {
        GrantView { revoked_at_ms: view.revoked_at_ms, revoked_by: view.revoked_by, ..copy } == *view
    })
}

fn head_record(fs: &OpenFs, head: Option<&Commit>) -> Result<Vec<u8>> {
    let (commit_id, height) = head.map_or((None, 0), |head| (Some(head.commit_id), head.height));
    sealed(
        fs,
        key::HEAD,
        &HeadRecord { schema_version: SchemaVersion, fs_id: fs.id, commit_id, updated_at_ms: time::now(), height },
    )
}

pub(super) fn write_fs_and_head(fs: &OpenFs, head: Option<&Commit>) -> Result<()> {
    write(fs, key::FS, &fs.definition.record, Durability::Synced)?;
    fs.source.storage.write_record(key::HEAD, &head_record(fs, head)?, Durability::Synced)
}

/// The file only ever moves forward.
pub(super) fn advance_head(fs: &OpenFs, head: &Commit) -> Result<()> {
    let is_behind =
        |found: &[u8]| serde_json::from_slice(found).map_or(true, |found: HeadRecord| found.height < head.height);
    fs.source.storage.advance_record(key::HEAD, &head_record(fs, Some(head))?, &is_behind)
}

pub(super) fn changes_of(tx: &Tx<'_>, fs: &OpenFs, commit: &Commit) -> Result<Vec<NodeChange>> {
    fs.store.diff(&Everything, fs.root(tx, commit.parent_commit_id)?, commit.root_tree, &RepoPath::root())
}

pub(super) fn write_commit(
    cx: &Context<'_>,
    fs: &OpenFs,
    commit: &Commit,
    changes: &[NodeChange],
    durability: Durability,
) -> Result<()> {
    let paths = changes.iter().map(|change| PathRecord::from(&change.change())).collect();
    let parties = commit
        .review
        .iter()
        .flat_map(|it| it.verdicts.iter().map(|signed| signed.verdict.by).chain([it.proposal.author]));
    let signers = cx
        .control()
        .read(|tx| signers(tx, parties.map(|party| party.installation_id).chain([commit.installation_id])))?;
    write(fs, &key::commit(commit.commit_id), &CommitRecord { commit: commit.clone(), paths, signers }, durability)
}

/// Copies out new events. A failure leaves the change itself standing, and the next writer tries again.
pub(super) fn catch_up(cx: &Context<'_>, fs: &OpenFs) {
    if let Err(error) = copy_events(cx, fs) {
        tracing::warn!("the event files of {} lag behind: {error}", fs.name());
    }
}

pub(super) fn copy_events(cx: &Context<'_>, fs: &OpenFs) -> Result<()> {
    let from = last_whole_event(cx, fs)?;
    each_event(cx, fs, from, |_, key, bytes| {
        if fs.source.storage.create_record(key, bytes)? {
            failpoint("materialize.event_copied");
            return Ok(());
        }
        match fs.source.storage.read_record(key)? {
            Some(found) if found == bytes => Ok(()),
            Some(found) if found.is_empty() => fs.source.storage.write_record(key, bytes, Durability::Lazy),
            _ => Err(Error::new(Code::MetadataWriteConflict, format!("{key} exists already, with other content"))),
        }
    })
}

/// Event files are not synced, so power loss may leave the latest ones empty.
fn last_whole_event(cx: &Context<'_>, fs: &OpenFs) -> Result<u64> {
    cx.control().read(|tx| {
        let mut seq = tx.fs(fs.id)?.mirrored_seq;
        while fs.source.storage.keeps_paused_writers_out()
            && seq > 0
            && let Some(event) = tx.events_after(fs.id, seq - 1, 1)?.pop()
            && fs.source.storage.record_size(&key::event(&event.event_id))? == Some(0)
        {
            seq -= 1;
        }
        Ok(seq)
    })
}

/// Rewrites every record that is missing or wrong, but for `fs.json`, the head and its commit. None of these ever
/// changes, so writers need not be kept out meanwhile.
pub(super) fn rebuild(cx: &Context<'_>, fs: &OpenFs) -> Result<()> {
    let (charter, head) = cx.control().read(|tx| Ok((tx.charter(fs.id)?, tx.head(fs.id)?)))?;
    let head_height = head.map_or(0, |head| head.height);
    if let Some(charter) = &charter {
        write(fs, key::CHARTER, charter, Durability::Synced)?;
    }
    // One that is too large to read is as wrong as any.
    let read = |key: &str| match fs.source.storage.read_record(key) {
        Err(error) if error.code() == Code::LimitExceeded => Ok(None),
        other => other,
    };
    each_event(cx, fs, 0, |event, key, bytes| {
        if event.kind == EventKind::CommitAccepted
            && let Ok(id) = event.subject_id.parse()
        {
            let (commit, key) = (cx.control().read(|tx| tx.commit(fs.id, id))?, key::commit(id));
            let is_right = |found: Vec<u8>| {
                is_sealed(&fs.definition.seal_key, &key, &found)
                    && parse(fs, &key, &found).is_ok_and(|it: CommitRecord| it.commit == commit)
            };
            if commit.height < head_height && !read(&key)?.is_some_and(is_right) {
                write_commit(
                    cx,
                    fs,
                    &commit,
                    &cx.control().read(|tx| changes_of(tx, fs, &commit))?,
                    Durability::Synced,
                )?;
            }
        }
        if read(key)?.is_some_and(|found| found == bytes) {
            Ok(())
        } else {
            fs.source.storage.write_record(key, bytes, Durability::Lazy)
        }
    })
}

fn each_event(cx: &Context<'_>, fs: &OpenFs, from: u64, put: impl Fn(&Event, &str, &[u8]) -> Result<()>) -> Result<()> {
    let mut seq = from;
    loop {
        let events = cx.control().read(|tx| tx.events_after(fs.id, seq, PAGE))?;
        for event in &events {
            if let Some(generation) = event.data["generation"].as_u64() {
                cx.control().read(|tx| copy_policy_record(tx, fs, generation))?;
            }
            let key = key::event(&event.event_id);
            put(event, &key, &sealed(fs, &key, event)?)?;
            seq = event.seq;
        }
        if (events.len() as u64) < PAGE {
            return cx.control().run(Mode::Hint, |tx| tx.set_mirrored(fs.id, seq));
        }
    }
}

/// A row that does not verify is not vouched for.
fn copy_policy_record(tx: &Tx<'_>, fs: &OpenFs, generation: Generation) -> Result<()> {
    let Some(row) = tx.record_at(fs.id, generation)? else { return Ok(()) };
    let Some(SignedRecord { record, signature }) = policy_loader::verified_signed(tx, fs.id, &row)? else {
        return Ok(());
    };
    let grant = match record.body {
        Body::Revocation { grant_generation, .. } => tx.record_at(fs.id, grant_generation)?,
        _ => Some(row),
    };
    let signers = signers(tx, [record.installation_id])?;
    write(fs, &key::policy(generation), &PolicyRecord { record, signature, signers }, Durability::Whole)?;
    match grant.map(|row| GrantView::of_row(tx, fs.id, &row)).transpose()?.flatten() {
        Some(view) => write(fs, &key::grant(view.grant_id), &view, Durability::Whole),
        None => Ok(()),
    }
}
