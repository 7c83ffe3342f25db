//! The trusted mount store: which working copies this home has, and where each is attached.
//! A working copy's base is in its journal. `.section/root.json` only repeats these, and is never read back.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Client;
use super::home::Home;
use crate::Result;
use crate::api::AttachTicket;
use crate::base::disk;
use crate::base::hash::Hash;
use crate::base::ids::{AgentId, CommitId, FsId, InstallationId, MountId, ProfileId};
use crate::config::Config;
use crate::records::SchemaVersion;

const COPIES: &str = "agentfs/copies";
pub(super) const RECORD: &str = "mount.json";

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, strum::EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(ascii_case_insensitive)]
pub enum Mode {
    #[default]
    Fuse,
    /// A plain directory.
    Copy,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MountRecord {
    pub schema_version: SchemaVersion,
    pub fs_id: FsId,
    pub fs_name: String,
    pub source_profile_id: ProfileId,
    pub agent_id: AgentId,
    pub installation_id: InstallationId,
    pub acting_as: Option<AgentId>,
    pub room: Option<String>,
    /// Makes it a read-only view of this commit.
    pub at: Option<CommitId>,
    /// This is where it is attached, or last was.
    pub local_root: PathBuf,
    pub attached: bool,
    #[serde(default)]
    pub mode: Mode,
    /// Other Unix users may enter it, as far as its modes allow.
    #[serde(default)]
    pub allow_other: bool,
    /// The service's address, unless the authority is embedded.
    pub endpoint: Option<String>,
    /// The configuration file named when it was attached.
    pub config: Option<PathBuf>,
}

impl MountRecord {
    /// Describes the client's working copy of an FS, before it has been attached anywhere.
    pub fn unattached(client: &Client, fs: FsId, ticket: &AttachTicket, config: Option<PathBuf>) -> Self {
        let caller = client.caller();
        Self {
            schema_version: SchemaVersion,
            fs_id: fs,
            fs_name: ticket.name.clone(),
            source_profile_id: ticket.source_profile_id,
            agent_id: caller.agent,
            installation_id: caller.installation,
            acting_as: caller.acting_as,
            room: caller.room.clone().filter(|(room_fs, _)| *room_fs == fs).map(|(_, room)| room),
            at: None,
            local_root: PathBuf::new(),
            attached: false,
            mode: Mode::Fuse,
            allow_other: false,
            endpoint: client.remote.as_ref().map(|(url, _)| url.clone()),
            config,
        }
    }

    pub fn mount_id(&self) -> MountId {
        let root = self.local_root.as_os_str().as_bytes();
        MountId(Hash::of([self.fs_id.to_string().as_bytes(), root].concat()).truncated())
    }

    /// Says whether `word` is its FS's name or id.
    pub fn is_of(&self, word: &str) -> bool {
        self.fs_name == word || self.fs_id.to_string() == word
    }

    /// An installation has one working copy of an FS, whose work follows it from root to root. Views are per root.
    fn key(&self) -> String {
        let view = self.at.map(|at| format!("{at} {}", self.mount_id())).unwrap_or_default();
        let seat = self.acting_as.map(|seat| seat.to_string()).unwrap_or_default();
        let key = Hash::of(format!("{} {} {seat} {view}", self.installation_id, self.fs_id));
        hex::encode(key.truncated())
    }

    pub fn state_dir(&self, home: &Home) -> PathBuf {
        home.dir().join(COPIES).join(self.key())
    }

    /// Gives the name under which it holds a snapshot that it stands on.
    pub fn hold_name(&self, snapshot: CommitId) -> String {
        format!("copy-{}-{}", &self.key()[..12], hex::encode(snapshot.0))
    }

    pub fn load(state_dir: &Path) -> Result<Option<Self>> {
        disk::read_json(&state_dir.join(RECORD))
    }

    pub fn save(&self, home: &Home) -> Result<()> {
        disk::write_json(&self.state_dir(home).join(RECORD), self)
    }

    /// Gives a client with this working copy's identity and room.
    pub fn connect(&self, home: &Home) -> Result<Client> {
        self.connect_as(home, None)
    }

    /// `seat` takes the place of the one that it was attached for.
    pub fn connect_as(&self, home: &Home, seat: Option<&str>) -> Result<Client> {
        let own_seat = self.acting_as.map(|seat| seat.to_string());
        let (config, login) = (Config::load(home.dir(), self.config.as_deref())?, home.login_of(self.installation_id)?);
        let mut client = Client::connect(home.clone(), config, login, seat.or(own_seat.as_deref()))?;
        client.enter_room(self.fs_id, self.room.clone())?;
        Ok(client)
    }
}

impl Home {
    pub fn mounts(&self) -> Result<Vec<MountRecord>> {
        self.read_all(COPIES, |dir| Some(dir.join(RECORD)))
    }
}
