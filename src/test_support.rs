//! An embedded authority in a temporary directory, for tests that need no root, mount or server.

use std::fs;
use std::path::PathBuf;

use crate::api::{Backing, Diff, GetReadScope, Intent, Landed, Plan, Terms};
use crate::base::ids::{CommitId, FsId};
use crate::client::home::Home;
use crate::client::{Client, Draft};
use crate::config::{Config, LOCAL_PROFILE};
use crate::source::{NO_PROGRESS, ScanOptions};
use crate::staging::{Origin, StagedChange, Staging};
use crate::store::{Change, Entry};
use crate::{RepoPath, Result};

/// One FS called `p`, which `alice` owns. Dropping this removes everything.
pub(crate) struct TestFs {
    pub fs: FsId,
    pub owner: Client,
    pub home: Home,
    pub config: Config,
    _dir: tempfile::TempDir,
}

/// What a test puts at a path.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Put {
    File(String),
    Dir,
    Nothing,
}

pub(crate) fn file(text: &str) -> Put {
    Put::File(text.to_owned())
}

pub(crate) fn path(text: &str) -> RepoPath {
    text.parse().unwrap()
}

impl TestFs {
    /// The first commit holds `files`, given as paths and texts. A path that ends in a slash is an empty directory.
    pub(crate) fn new(files: &[(&str, &str)]) -> Self {
        let dir = tempfile::Builder::new().prefix("section-test-").tempdir().unwrap();
        let seed = dir.path().join("seed");
        fs::create_dir(&seed).unwrap();
        for (path, text) in files {
            let (parent, name) = crate::base::path::split(path);
            fs::create_dir_all(seed.join(parent)).unwrap();
            if !name.is_empty() {
                fs::write(seed.join(path), text).unwrap();
            }
        }
        let home = Home::at(&dir.path().join("home")).unwrap();
        let config = Config::load(home.dir(), None).unwrap();
        let owner = log_in(&home, &config, "alice");
        let backing = Backing::Profile(LOCAL_PROFILE.to_owned());
        let (created, _) = owner.create("p", backing, Some(&seed), &ScanOptions::default(), NO_PROGRESS).unwrap();
        Self { fs: created.definition.record.fs_id, owner, home, config, _dir: dir }
    }

    pub(crate) fn backing_dir(&self) -> PathBuf {
        self.home.dir().join("sources/p")
    }

    /// Logs in an agent, which has no grant yet.
    pub(crate) fn log_in(&self, name: &str) -> Client {
        log_in(&self.home, &self.config, name)
    }

    /// Logs in an agent and grants it a role. With no `scope`, the grant covers everything.
    pub(crate) fn agent(&self, name: &str, role: &str, scope: &[&str]) -> Client {
        let client = self.log_in(name);
        self.grant(name, None, Terms { role: Some(role.to_owned()), scope: strings(scope), ..Terms::default() });
        client
    }

    pub(crate) fn grant(&self, grantee: &str, name: Option<&str>, terms: Terms) -> Plan {
        self.change_policy(Intent::Grant { grantee: grantee.to_owned(), terms, name: name.map(str::to_owned) })
    }

    #[track_caller]
    pub(crate) fn change_policy(&self, intent: Intent) -> Plan {
        match self.owner.change_grants(self.fs, &intent, false) {
            Ok(plan) => plan,
            Err(error) => panic!("the owner could not carry out {intent:?}: {error}"),
        }
    }

    pub(crate) fn head(&self) -> Option<CommitId> {
        self.owner.call(GetReadScope(self.fs)).unwrap().head
    }

    /// Stages changes to `base` without a working copy. Each directory that comes or goes must be named too.
    pub(crate) fn draft(&self, base: Option<CommitId>, puts: &[(&str, Put)]) -> Draft<'static> {
        let staging = Staging::create(self.home.dir(), self.fs).unwrap();
        let paths: Vec<RepoPath> = puts.iter().map(|(text, _)| path(text)).collect();
        let olds = self.owner.call(crate::api::Lookup { fs: self.fs, commit: base, paths: paths.clone() }).unwrap();
        let mut changes = Vec::new();
        for ((path, old), (_, put)) in paths.into_iter().zip(olds).zip(puts) {
            let (new, content) = match put {
                Put::File(text) => {
                    let (entry, content) = staging.add(text.as_bytes(), text.len() as u64, false).unwrap();
                    (Some(entry), Some(content))
                }
                Put::Dir => (Some(Entry::Dir), None),
                Put::Nothing => (None, None),
            };
            changes.push(StagedChange { change: Change { path, old, new }, content });
        }
        changes.sort_by(|a, b| a.change.path.cmp(&b.change.path));
        Draft { staging, base, summary: "a test", changes, rebase: true, adopt: false }
    }

    /// Commits changes to the head.
    pub(crate) fn commit(&self, author: &Client, puts: &[(&str, Put)]) -> Result<Landed> {
        author.submit(self.draft(self.head(), puts), NO_PROGRESS)
    }

    /// Lists all that `reader` can read of the head, in tree order.
    pub(crate) fn contents(&self, reader: &Client) -> Vec<(String, Put)> {
        let Some(commit) = self.head() else { return Vec::new() };
        let mut contents = Vec::new();
        for Change { path, new, .. } in reader.call(Diff::new(self.fs, None, Some(commit), RepoPath::root())).unwrap() {
            let put = match new {
                Some(Entry::File { size, .. }) => {
                    let bytes = reader.read(self.fs, &Origin { commit, path: path.clone() }, size).unwrap();
                    Put::File(String::from_utf8(bytes).unwrap())
                }
                Some(Entry::Dir) => Put::Dir,
                other => panic!("`{path}` is {other:?}, which a `Put` cannot describe"),
            };
            contents.push((path.to_string(), put));
        }
        contents
    }
}

pub(crate) fn strings(words: &[&str]) -> Vec<String> {
    words.iter().map(|word| (*word).to_owned()).collect()
}

fn log_in(home: &Home, config: &Config, name: &str) -> Client {
    let login = home.log_in(config, name, None).unwrap();
    Client::connect(home.clone(), config.clone(), login, None).unwrap()
}
