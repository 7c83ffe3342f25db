//! Creating an FS, all or nothing. Between `BeginCreate` and `EndCreate` it takes its first commit, listed nowhere.

use std::time::Duration;

use serde_json::json;

use super::governance::{self, owner_grant};
use super::{Context, Handler, OpenFs, mirror};
use crate::api::{Backing, BeginCreate, EndCreate, NewFs};
use crate::base::disk::overlap;
use crate::base::error::Context as _;
use crate::base::failpoint::failpoint;
use crate::base::text::check_name;
use crate::base::time::{self, Millis};
use crate::config::{Creator, Profile, Provider};
use crate::control::Mode;
use crate::control::filesystems::{FsDefinition, FsRow, being_removed, unknown_fs};
use crate::control::leases::Lease;
use crate::policy::capability::words;
use crate::policy::signing::{Domain, PrivateKey};
use crate::records::{Charter, CharterRecord, EventKind, FsRecord, SchemaVersion, key};
use crate::source::{Durability, Location};
use crate::{Code, Error, Result};

/// Stands as the profile of directories that were taken over.
const TAKEN_OVER: &str = "_init";
const ABANDONED_AFTER: Millis = 24 * 60 * 60 * 1000;

impl BeginCreate {
    fn locate(&self, cx: &Context<'_>) -> Result<(String, Location)> {
        let config = &cx.authority.config;
        let name = match &self.backing {
            Backing::Profile(name) => name,
            Backing::TakeOver(_) if cx.authority.is_service => {
                return Err(Error::invalid("a service cannot govern a directory on its client's machine")
                    .next("copy it in with `section fs create NAME --source-profile PROFILE --from DIR`"));
            }
            Backing::TakeOver(root) => {
                let records = Some(cx.home.join("agentfs/records").join(self.fs.to_string()));
                return Ok((TAKEN_OVER.to_owned(), Location::Fs { root: root.clone(), records }));
            }
        };
        let own_name = cx.control().read(|tx| tx.agent_name(cx.caller.agent))?;
        let is_caller = |creator: &Creator| {
            let word = creator.agent.trim();
            (word == "*" || word == cx.caller.agent.to_string() || word.eq_ignore_ascii_case(&own_name))
                && creator.expires_at_ms.is_none_or(|end| time::now() < end)
        };
        let is_open = |profile: &Profile| {
            profile.creators.as_ref().map_or(!cx.authority.is_service, |creators| creators.iter().any(is_caller))
        };
        let next = match words(config.profiles.iter().filter(|(_, profile)| is_open(profile)).map(|(name, _)| name)) {
            none if none.is_empty() => "ask the operator to add this agent to a profile's `creators`".to_owned(),
            open => format!("pass `--source-profile` with one of: {open}"),
        };
        let profile = config
            .profiles
            .get(name)
            .ok_or_else(|| Error::invalid(format!("no source profile is called `{name}`")).next(&next))?;
        if !is_open(profile) {
            return Err(Error::new(
                Code::GrantDenied,
                format!("{own_name} is not a creator on source profile `{name}`"),
            )
            .with("rule", "not-a-creator")
            .next(next));
        }
        let location = match &profile.provider {
            Provider::Directory(root) => {
                let root = std::fs::create_dir_all(root).and_then(|()| root.canonicalize()).at(root)?;
                Location::Fs { root: root.join(&self.name), records: None }
            }
            Provider::S3(options) => {
                let prefix =
                    format!("{}/{}", options.prefix.trim_matches('/'), self.name).trim_start_matches('/').to_owned();
                Location::S3 { profile: name.clone(), bucket: options.bucket.clone(), prefix }
            }
        };
        Ok((name.clone(), location))
    }
}

/// Creations begin and end one at a time, and projects move between them.
pub(super) fn take_turn(cx: &Context<'_>) -> Result<Lease> {
    let turn = cx.control().lease("create".to_owned(), Duration::from_secs(60))?;
    turn.ok_or_else(|| Error::new(Code::MetadataWriteConflict, "another creation is taking long"))
}

impl Handler for BeginCreate {
    fn run(self, cx: &Context<'_>) -> Result<NewFs> {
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
        let signing_key = PrivateKey::generate();
        let definition = FsDefinition { record, profile, location, seal_key: signing_key.public() };
        let source_name = definition.source_name();

        let _turn = take_turn(cx)?;
        let root = definition.location.root();
        for FsRow { definition: other, ready, is_being_removed, .. } in cx.control().read(|tx| tx.filesystems())? {
            let same_name = other.source_name().eq_ignore_ascii_case(&source_name);
            // A creation that was cut short is its creator's to begin again at once, and anyone's after a day.
            let is_own = other.record.owner_agent_id == owner_agent_id && other.location.root() == root;
            if other.record.fs_id == fs_id {
                return Err(Error::invalid("that FS id is taken"));
            } else if same_name && !ready && (is_own || time::now() - other.record.created_at_ms > ABANDONED_AFTER) {
                undo_unless_in_use(cx, &OpenFs::new(other, signing_key.clone(), &cx.authority.config)?)?;
            } else if same_name && is_being_removed {
                let cause = being_removed(&other.record);
                return Err(Error::new(Code::NameTaken, cause.to_string()).next(cause.next_step()));
            } else if same_name {
                let name = &definition.record.name;
                return Err(Error::new(Code::NameTaken, format!("`{name}` is already the name of an FS")));
            } else if overlap(&other.location.root(), &root) {
                return Err(Error::invalid(format!(
                    "that would overlap the backing source at {}",
                    other.location.root().display()
                ))
                .next("use a directory that no other FS governs"));
            }
        }

        let fs = OpenFs::new(definition.clone(), signing_key, &cx.authority.config)?;
        let warnings = fs.source.storage.initialize()?;
        failpoint("create.source_claimed");
        let registered = cx.control().run(Mode::Write, |tx| {
            tx.insert_fs(&definition, &fs.signing_key)?;
            tx.append_event(fs_id, EventKind::FsCreated, owner_agent_id, fs_id, json!({ "name": fs.name() }))?;
            governance::append(tx, cx.caller, owner_grant(fs_id, cx.caller, created_at_ms), self.signature)
        });
        failpoint("create.registered");
        if let Err(error) = registered.and_then(|()| mirror::write_fs_and_head(&fs, None)) {
            return undo(cx, &fs).and(Err(error));
        }
        failpoint("create.begun");
        Ok(NewFs { definition, warnings })
    }
}

/// The row goes last, so that a later attempt can finish an undo that was cut short.
fn undo(cx: &Context<'_>, fs: &OpenFs) -> Result<()> {
    fs.source.storage.destroy()?;
    cx.control().run(Mode::Write, |tx| tx.delete_unfinished_fs(fs.id))
}

/// A writer that went on afterwards could write into whatever took that place. A source too broken to fence has none.
fn undo_unless_in_use(cx: &Context<'_>, fs: &OpenFs) -> Result<()> {
    match cx.fence(fs, Duration::from_secs(8)) {
        Ok(None) => Err(Error::new(Code::NameTaken, format!("`{}` is being created by another command", fs.name()))),
        _fence => undo(cx, fs),
    }
}

impl Handler for EndCreate {
    fn run(self, cx: &Context<'_>) -> Result<()> {
        let _turn = take_turn(cx)?;
        let (row, fs) = cx.control().read(|tx| Ok((tx.fs(self.fs)?, cx.open(tx, self.fs)?)))?;
        if row.ready || row.definition.record.owner_agent_id != cx.caller.agent {
            return Err(unknown_fs(self.fs));
        }
        let finish = |signature| {
            let charter = cx.control().read(|tx| {
                let owner = tx.installation(cx.caller.installation)?.ok_or_else(super::identity::not_logged_in)?;
                let charter = Charter::new(&fs.definition.record, fs.definition.seal_key, owner.public_key);
                cx.has_signed(tx, Domain::Charter, &charter, &signature)?;
                Ok(CharterRecord { schema_version: SchemaVersion, charter, signature })
            })?;
            mirror::write(&fs, key::CHARTER, &charter, Durability::Synced)?;
            mirror::copy_events(cx, &fs)?;
            failpoint("create.chartered");
            cx.control().run(Mode::Write, |tx| tx.mark_ready(&charter))
        };
        match self.signature.map(finish) {
            Some(Ok(())) => Ok(()),
            // The transaction may have gone through although its answer was lost.
            _ if cx.control().read(|tx| tx.fs(self.fs))?.ready => Ok(()),
            outcome => undo_unless_in_use(cx, &fs).and(outcome.unwrap_or(Ok(()))),
        }
    }
}
