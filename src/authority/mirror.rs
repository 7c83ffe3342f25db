//! The copy of the control store's records in the backing source. It is checked against the control store and can be
//! rebuilt from it; no decision is ever taken from it.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::governance::listing::GrantView;
use super::{Context, OpenFs, ledger};
use crate::base::error::Context as _;
use crate::base::ids::CommitId;
use crate::base::time;
use crate::control::{Mode, Tx};
use crate::policy::record::{Body, Generation};
use crate::records::{Commit, CommitRecord, Event, FsRecord, HeadRecord, PathRecord, SchemaVersion};
use crate::source::Durability;
use crate::store::diff::{Everything, NodeChange};
use crate::{Code, Error, RepoPath, Result};

const FS: &str = "fs.json";
const HEAD: &str = "heads/current.json";
const PAGE: u64 = 512;

pub(super) fn commit_key(commit: CommitId) -> String {
    format!("commits/{commit}.json")
}

fn event_key(event: &Event) -> String {
    format!("events/{}.json", event.event_id)
}

fn grant_key(view: &GrantView) -> String {
    format!("grants/{}.json", view.grant_id)
}

pub(super) fn encode(record: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = serde_json::to_vec_pretty(record).doing("encoding a record")?;
    bytes.push(b'\n');
    Ok(bytes)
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
    let bytes = fs.source.read_record(key)?.ok_or_else(|| malformed(fs, key, "is missing"))?;
    if agrees(parse(fs, key, &bytes)?)? { Ok(()) } else { Err(malformed(fs, key, "disagrees with the control store")) }
}

/// For copies that may lag, or be lost with the power.
fn require_if_present<T: DeserializeOwned>(fs: &OpenFs, key: &str, agrees: impl FnOnce(T) -> bool) -> Result<()> {
    match fs.source.read_record(key)? {
        Some(bytes) if !bytes.is_empty() => require(fs, key, |record| Ok(agrees(record))),
        _ => Ok(()),
    }
}

/// Checks `fs.json`, the head and the head's commit record. They may lag behind a writer, but not contradict it.
pub(super) fn validate(cx: &Context<'_>, fs: &OpenFs) -> Result<()> {
    require(fs, FS, |record: FsRecord| Ok(record == fs.definition.record))?;
    require(fs, HEAD, |head: HeadRecord| {
        let is_accepted = |id| cx.control().read(|tx| Ok(tx.find_commit(fs.id, id)?.is_some()));
        Ok(head.fs_id == fs.id && head.commit_id.map_or(Ok(true), is_accepted)?)
    })?;
    cx.control().read(|tx| {
        let Some(head) = tx.head(fs.id)? else { return Ok(()) };
        let key = commit_key(head.commit_id);
        if fs
            .source
            .record_stamp(&key)?
            .is_some_and(|stamp| tx.record_stamp(head.commit_id).is_ok_and(|known| known == Some(stamp)))
        {
            return Ok(());
        }
        require(fs, &key, |CommitRecord { commit, paths }| {
            let (materialization_state, materialized_at_ms) = (head.materialization_state, head.materialized_at_ms);
            let caught_up = Commit { materialization_state, materialized_at_ms, error: head.error.clone(), ..commit };
            Ok(caught_up == head && paths.len() == head.path_count)
        })
    })
}

pub(super) fn validate_event(fs: &OpenFs, event: &Event) -> Result<()> {
    require_if_present(fs, &event_key(event), |copy: Event| copy == *event)
}

pub(super) fn validate_grant(fs: &OpenFs, view: &GrantView) -> Result<()> {
    require_if_present(fs, &grant_key(view), |copy: GrantView| {
        GrantView { revoked_at_ms: view.revoked_at_ms, revoked_by: view.revoked_by, ..copy } == *view
    })
}

fn head_record(fs: &OpenFs, head: Option<&Commit>) -> Result<Vec<u8>> {
    let (commit_id, height) = head.map_or((None, 0), |head| (Some(head.commit_id), head.height));
    encode(&HeadRecord { schema_version: SchemaVersion, fs_id: fs.id, commit_id, updated_at_ms: time::now(), height })
}

pub(super) fn write_fs_and_head(fs: &OpenFs, head: Option<&Commit>) -> Result<()> {
    fs.source.write_record(FS, &encode(&fs.definition.record)?, Durability::Synced)?;
    fs.source.write_record(HEAD, &head_record(fs, head)?, Durability::Synced)
}

/// The file only ever moves forward.
pub(super) fn advance_head(fs: &OpenFs, head: &Commit) -> Result<()> {
    let is_behind =
        |found: &[u8]| serde_json::from_slice(found).map_or(true, |found: HeadRecord| found.height < head.height);
    fs.source.advance_record(HEAD, &head_record(fs, Some(head))?, &is_behind)
}

pub(super) fn changes_of(tx: &Tx<'_>, fs: &OpenFs, commit: &Commit) -> Result<Vec<NodeChange>> {
    fs.store.diff(&Everything, fs.root(tx, commit.parent_commit_id)?, commit.root_tree, &RepoPath::root())
}

pub(super) fn write_commit(fs: &OpenFs, commit: &Commit, changes: &[NodeChange], durability: Durability) -> Result<()> {
    let paths = changes.iter().map(|change| PathRecord::from(&change.change())).collect();
    let bytes = encode(&CommitRecord { commit: commit.clone(), paths })?;
    fs.source.write_record(&commit_key(commit.commit_id), &bytes, durability)
}

/// Copies out new events. A failure leaves the change itself standing, and the next writer tries again.
pub(super) fn catch_up(cx: &Context<'_>, fs: &OpenFs) {
    if let Err(error) = copy_events(cx, fs) {
        tracing::warn!("the event files of {} lag behind: {error}", fs.name());
    }
}

pub(super) fn copy_events(cx: &Context<'_>, fs: &OpenFs) -> Result<()> {
    let from = cx.control().read(|tx| tx.fs(fs.id))?.mirrored_seq;
    each_event(cx, fs, from, |event, bytes| {
        let key = event_key(event);
        if fs.source.create_record(&key, bytes)? || fs.source.read_record(&key)?.is_some_and(|found| found == bytes) {
            return Ok(());
        }
        Err(Error::new(Code::MetadataWriteConflict, format!("{key} exists already, with other content")))
    })
}

/// Rewrites every event, grant and policy record that is missing or wrong.
pub(super) fn rebuild_events(cx: &Context<'_>, fs: &OpenFs) -> Result<()> {
    each_event(cx, fs, 0, |event, bytes| match fs.source.read_record(&event_key(event))? {
        Some(found) if found == bytes => Ok(()),
        _ => fs.source.write_record(&event_key(event), bytes, Durability::Lazy),
    })
}

fn each_event(cx: &Context<'_>, fs: &OpenFs, from: u64, write: impl Fn(&Event, &[u8]) -> Result<()>) -> Result<()> {
    let mut seq = from;
    loop {
        let events = cx.control().read(|tx| tx.events_after(fs.id, seq, PAGE))?;
        for event in &events {
            if let Some(generation) = event.data["generation"].as_u64() {
                cx.control().read(|tx| copy_policy_record(tx, fs, generation))?;
            }
            write(event, &encode(event)?)?;
            seq = event.seq;
        }
        if (events.len() as u64) < PAGE {
            return cx.control().run(Mode::Hint, |tx| tx.set_mirrored(fs.id, seq));
        }
    }
}

fn copy_policy_record(tx: &Tx<'_>, fs: &OpenFs, generation: Generation) -> Result<()> {
    let Some(row) = tx.record_at(fs.id, generation)? else { return Ok(()) };
    fs.source.write_record(&format!("policy/{generation}.json"), row.body.as_bytes(), Durability::Lazy)?;
    let grant = match ledger::verified(tx, fs.id, &row)?.map(|record| record.body) {
        Some(Body::Revocation { grant_generation, .. }) => tx.record_at(fs.id, grant_generation)?,
        _ => Some(row),
    };
    match grant.map(|row| GrantView::of_row(tx, fs.id, &row)).transpose()?.flatten() {
        Some(view) => fs.source.write_record(&grant_key(&view), &encode(&view)?, Durability::Lazy),
        None => Ok(()),
    }
}
