//! Creating an FS, all or nothing. Between `BeginCreate` and `EndCreate` it takes its first commit, listed nowhere.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::governance::owner_grant;
use super::{Call, Context, OpenFs, governance, mirror};
use crate::base::disk;
use crate::base::error::Context as _;
use crate::base::hash::Hash;
use crate::base::ids::FsId;
use crate::base::text::check_name;
use crate::base::time::Millis;
use crate::control::Mode;
use crate::control::filesystems::{FsDefinition, unknown_fs};
use crate::policy::capability::words;
use crate::policy::signing::Signature;
use crate::records::{EventKind, FsRecord, SchemaVersion};
use crate::source::Location;
use crate::{Code, Error, Result};

/// Stands as the profile of directories that were taken over.
const TAKEN_OVER: &str = "(init)";

#[derive(Clone, Serialize, Deserialize)]
pub enum Backing {
    Profile(String),
    /// An existing directory, by its canonical path.
    TakeOver(PathBuf),
}

#[derive(Serialize, Deserialize)]
pub struct BeginCreate {
    pub fs: FsId,
    pub name: String,
    pub backing: Backing,
    pub created_at_ms: Millis,
    /// Over [`owner_grant`].
    pub signature: Signature,
}

impl BeginCreate {
    fn locate(&self, cx: &Context<'_>) -> Result<(String, Location)> {
        let config = &cx.authority.config;
        let name = match &self.backing {
            Backing::Profile(name) => name,
            Backing::TakeOver(root) => {
                let records = Some(cx.home.join("agentfs/records").join(self.fs.to_string()));
                return Ok((TAKEN_OVER.to_owned(), Location::Fs { root: root.clone(), records }));
            }
        };
        let profile = config.profiles.get(name).ok_or_else(|| {
            Error::invalid(format!("no source profile is called `{name}`"))
                .next(format!("use one of: {}", words(config.profiles.keys())))
        })?;
        let (id, own_name) = (cx.caller.agent.to_string(), cx.control().read(|tx| tx.agent_name(cx.caller.agent))?);
        let is_caller = |word: &String| *word == id || word.trim().eq_ignore_ascii_case(&own_name);
        if profile.creators.as_ref().is_some_and(|creators| !creators.iter().any(is_caller)) {
            return Err(Error::new(
                Code::GrantDenied,
                format!("{own_name} is not a creator on source profile `{name}`"),
            )
            .with("rule", "not-a-creator")
            .next("add the agent to that profile's `creators`, or use another profile"));
        }
        let root = &profile.options.root;
        let root = std::fs::create_dir_all(root).and_then(|()| root.canonicalize()).at(root)?;
        Ok((name.clone(), Location::Fs { root: root.join(&self.name), records: None }))
    }
}

fn overlap(a: &Path, b: &Path) -> bool {
    a.starts_with(b) || b.starts_with(a)
}

impl Call for BeginCreate {
    type Reply = FsDefinition;

    fn run(self, cx: &Context<'_>) -> Result<FsDefinition> {
        check_name("FS", &self.name)?;
        let (profile, location) = self.locate(cx)?;
        let source_profile_id = cx.control().run(Mode::Write, |tx| tx.profile_id(&profile))?;
        let (fs_id, owner_agent_id, created_at_ms) = (self.fs, cx.caller.agent, self.created_at_ms);
        let record = FsRecord {
            schema_version: SchemaVersion,
            fs_id,
            name: self.name,
            owner_agent_id,
            source_profile_id,
            created_at_ms,
        };
        let definition = FsDefinition { record, profile, location };
        let source_name = definition.source_name();
        let taken = |why: &str| Error::new(Code::NameTaken, format!("`{}` {why}", definition.record.name));

        let locks = cx.authority.config.path.join("creating");
        disk::create_private_dir(&locks)?;
        let lock = disk::open_private(&locks.join(hex::encode(Hash::of(source_name.to_lowercase()).truncated())))?;
        let lock =
            disk::lock(lock, Duration::ZERO).at(&locks)?.ok_or_else(|| taken("is being created by another command"))?;

        for other in cx.control().read(|tx| tx.filesystems())? {
            let same_name = other.definition.source_name().eq_ignore_ascii_case(&source_name);
            let other_root = other.definition.location.root();
            if same_name && !other.ready {
                // Its creator held the lock that we now hold, so it is dead.
                undo(cx, &other.definition)?;
            } else if same_name {
                return Err(taken("is already the name of an FS"));
            } else if other.ready && overlap(other_root, definition.location.root()) {
                return Err(Error::invalid(format!(
                    "that would overlap the backing source at {}",
                    other_root.display()
                ))
                .next("use a directory that no other FS governs"));
            }
        }

        let fs = OpenFs::new(definition.clone());
        fs.source.initialize()?;
        let registered = cx.control().run(Mode::Write, |tx| {
            tx.insert_fs(&definition)?;
            tx.append_event(fs_id, EventKind::FsCreated, owner_agent_id, fs_id, json!({ "name": fs.name() }))?;
            governance::append(tx, cx.caller, owner_grant(fs_id, cx.caller, created_at_ms), self.signature)
        });
        if let Err(error) = registered.and_then(|()| mirror::write_fs_and_head(&fs, None)) {
            return undo(cx, &definition).and(Err(error));
        }
        cx.authority.creating.lock().insert(fs_id, lock);
        Ok(definition)
    }
}

/// The row goes last, so that a later attempt can finish an undo that was cut short.
fn undo(cx: &Context<'_>, definition: &FsDefinition) -> Result<()> {
    definition.location.open().destroy()?;
    cx.control().run(Mode::Write, |tx| tx.delete_unfinished_fs(definition.record.fs_id))
}

#[derive(Serialize, Deserialize)]
pub struct EndCreate {
    pub fs: FsId,
    /// False rolls everything back.
    pub keep: bool,
}

impl Call for EndCreate {
    type Reply = ();

    fn run(self, cx: &Context<'_>) -> Result<()> {
        let fs = cx.control().read(|tx| cx.open(tx, self.fs))?;
        let is_creator = fs.definition.record.owner_agent_id == cx.caller.agent;
        let lock = is_creator.then(|| cx.authority.creating.lock().remove(&self.fs)).flatten();
        let _lock = lock.ok_or_else(|| unknown_fs(self.fs))?;
        let finish =
            || mirror::copy_events(cx, &fs).and_then(|()| cx.control().run(Mode::Write, |tx| tx.mark_ready(self.fs)));
        match self.keep.then(finish) {
            Some(Ok(())) => Ok(()),
            outcome => undo(cx, &fs.definition).and(outcome.unwrap_or(Ok(()))),
        }
    }
}
