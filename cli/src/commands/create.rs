//! `section fs create` and `section init`.

use std::path::{Path, PathBuf};

use clap::Args;
use section::api::{Backing, GetFsState, ListBackingDirs, NewFs};
use section::base::text::{check_name, count, is_name_char, some_of};
use section::client::{Client, Imported};
use section::config::LOCAL_PROFILE;
use section::source::{Exclusion, LeftOut};
use section::{Code, Error, Result};
use serde_json::json;

use crate::app::App;
use crate::git::scan_options;
use crate::output::{Meter, Text};

#[derive(Args)]
pub struct Create {
    name: String,
    /// Where its files will live
    #[arg(long, default_value = LOCAL_PROFILE, value_name = "PROFILE")]
    source_profile: String,
    /// Copy this directory in as the first commit
    #[arg(long, value_name = "DIR")]
    from: Option<PathBuf>,
    /// Take what .gitignore and .sectionignore would leave out
    #[arg(long, requires = "from")]
    no_ignore: bool,
}

impl Create {
    pub fn run(self, app: &App) -> Result<()> {
        let client = app.client()?;
        let from = self.from.map(|dir| readable_dir(app, &client, &dir)).transpose()?;
        let options = from.as_deref().map(|dir| scan_options(dir, self.no_ignore)).transpose()?.unwrap_or_default();
        let meter = Meter::new();
        let created = client.create(
            &self.name,
            Backing::Profile(self.source_profile),
            from.as_deref(),
            &options,
            &|done, all| meter.update(done, all),
        );
        drop(meter);
        report(app, &client, "Created", created?)
    }
}

#[derive(Args)]
pub struct Init {
    /// It becomes the backing source, and gains no file [default: the current directory]
    dir: Option<PathBuf>,
    /// The FS's name [default: the directory's]
    #[arg(long)]
    name: Option<String>,
    /// Take what .gitignore and .sectionignore would leave out
    #[arg(long)]
    no_ignore: bool,
}

impl Init {
    pub fn run(self, app: &App) -> Result<()> {
        self.name.iter().try_for_each(|name| check_name("FS", name))?;
        let config = app.config()?;
        if app.home.find_login(&config, app.agent.as_deref()).is_err_and(|error| error.code() == Code::UnknownAgent) {
            let user = || as_name(&std::env::var("USER").unwrap_or_default(), "owner");
            app.home.log_in(&config, &app.agent.clone().unwrap_or_else(user), None)?;
        }
        let client = app.client()?;
        let dir = readable_dir(app, &client, self.dir.as_deref().unwrap_or(Path::new(".")))?;
        if let Some(known) = client.call(ListBackingDirs)?.into_iter().find(|source| source.root == dir) {
            let fs = client.call(GetFsState(known.fs))?.summary;
            let error =
                Error::new(Code::NameTaken, format!("{} is governed already, as {}", dir.display(), fs.record.name));
            return Err(error
                .with("fs_id", known.fs)
                .next("`section fs drift .` lists what changed there since the last commit"));
        }
        let overlaps = |other: &Path| section::base::disk::overlap(&dir, other);
        if overlaps(app.home.dir()) || app.mounts.iter().any(|copy| copy.attached && overlaps(&copy.local_root)) {
            return Err(Error::invalid(format!("{} overlaps a working copy or Section's own state", dir.display()))
                .next("name another directory"));
        }

        let (options, meter) = (scan_options(&dir, self.no_ignore)?, Meter::new());
        let create = |name: &str| {
            client.create(name, Backing::TakeOver(dir.clone()), None, &options, &|done, all| meter.update(done, all))
        };
        let stem = self
            .name
            .clone()
            .unwrap_or_else(|| as_name(&dir.file_name().unwrap_or_default().to_string_lossy(), "project"));
        let taken: Vec<String> = client.call(section::api::ListFs)?.into_iter().map(|fs| fs.record.name).collect();
        // Two projects often have directories of one name.
        let mut names = (1..)
            .map(|n| if n == 1 { stem.clone() } else { format!("{stem}-{n}") })
            .filter(|name| self.name.is_some() || !taken.contains(name));
        let created = loop {
            match create(&names.next().unwrap_or_default()) {
                Err(error) if error.code() == Code::NameTaken && self.name.is_none() => {}
                outcome => break outcome?,
            }
        };
        drop(meter);
        report(app, &client, "Now governing", created)
    }
}

fn as_name(text: &str, fallback: &str) -> String {
    let plain: String = text.chars().map(|c| if is_name_char(c) { c } else { '-' }).take(56).collect();
    let name = plain.trim_matches(|c: char| !c.is_ascii_alphanumeric());
    if check_name("", name).is_ok() { name } else { fallback }.to_owned()
}

/// Importing a directory that holds the home would share every key in it.
fn readable_dir(app: &App, client: &Client, typed: &Path) -> Result<PathBuf> {
    let bad = |why: &dyn std::fmt::Display| {
        Error::invalid(format!("{} cannot be used: {why}", typed.display())).next("name another directory")
    };
    let dir = app.resolve(typed)?.canonicalize().map_err(|cause| bad(&cause))?;
    match dir.to_str() {
        None => Err(bad(&"its path is not UTF-8")),
        Some(_) if !dir.is_dir() => Err(bad(&"it is not a directory")),
        Some(_) if app.home.dir().starts_with(&dir) || client.control_dir.starts_with(&dir) => {
            Err(bad(&"it holds Section's own state and keys"))
        }
        Some(_) => Ok(dir),
    }
}

pub fn describe_left_out(text: &mut Text, left_out: &[LeftOut]) {
    if !left_out.is_empty() {
        text.line(format_args!("Left out {}:", count(left_out.len(), "path")));
        text.some(left_out, 20, |text, it| text.line(format_args!("  {}  ({})", it.path, it.reason)));
    }
}

/// For commands that do not list all that they left out. A path that cannot be read may be one that the user wants.
pub fn warn_of_unreadable(left_out: &[LeftOut]) {
    let paths: Vec<&String> =
        left_out.iter().filter(|it| it.reason == Exclusion::Unreadable).map(|it| &it.path).collect();
    if !paths.is_empty() {
        tracing::warn!("passing over what cannot be read: {}", some_of(&paths));
    }
}

fn report(app: &App, client: &Client, verb: &str, (created, imported): (NewFs, Imported)) -> Result<()> {
    let NewFs { definition, warnings } = created;
    warn_of_unreadable(&imported.left_out);
    let commit = imported.landed.map(|landed| landed.commit);
    let (record, root) = (&definition.record, definition.location.root());
    let mut fs = json!(record);
    fs["source_name"] = json!(definition.source_name());
    fs["head_commit_id"] = json!(commit.as_ref().map(|commit| commit.commit_id));
    app.out.print(
        &json!({ "fs": fs, "backing_dir": root.to_string_lossy(), "commit": commit, "left_out": imported.left_out, "warnings": warnings }),
        |text| {
            text.line(format_args!("{verb} {} ({}), owned by {}", record.name, record.fs_id, client.login.name));
            text.line(format_args!("Its files are in {}", root.display()));
            if let Some(commit) = &commit {
                text.line(format_args!(
                    "First commit: {}, {}",
                    commit.commit_id.short(),
                    count(commit.path_count.unwrap_or(0), "path")
                ));
            }
            warnings.iter().for_each(|warning| text.line(format_args!("Warning: {warning}")));
            describe_left_out(text, &imported.left_out);
            if imported.left_out.iter().any(|it| it.reason == Exclusion::Ignored) {
                text.line(match definition.location.is_taken_over() {
                    true => "`section fs drift --adopt --no-ignore -m TEXT` takes ignored paths too.",
                    false => "`--no-ignore` takes ignored paths too.",
                });
            }
        },
    )
}
