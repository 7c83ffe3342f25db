//! `section fs create` and `section init`.

use std::path::{Path, PathBuf};

use clap::Args;
use section::api::{Backing, NewFs};
use section::base::text::{check_name, count};
use section::client::{Client, Imported};
use section::config::LOCAL_PROFILE;
use section::source::Exclusion;
use section::{Code, Error, Result};
use section_runs::{project, scan_options};
use serde_json::json;

use crate::app::App;
use crate::output::Meter;
use crate::render::commits::describe_left_out;
use crate::render::notices::warn_of_unreadable;

#[derive(Args)]
pub(crate) struct Create {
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
    pub(crate) fn run(self, app: &App) -> Result<()> {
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
pub(crate) struct Init {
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
    pub(crate) fn run(self, app: &App) -> Result<()> {
        if let Some(name) = &self.name {
            check_name("FS", name)?;
        }
        let config = app.config()?;
        if app.home.find_login(&config, app.agent.as_deref()).is_err_and(|error| error.code() == Code::UnknownAgent) {
            let user = || project::name_from(&std::env::var("USER").unwrap_or_default(), "owner");
            app.home.log_in(&config, &app.agent.clone().unwrap_or_else(user), None)?;
        }
        let client = app.client()?;
        let dir = readable_dir(app, &client, self.dir.as_deref().unwrap_or(Path::new(".")))?;
        let meter = Meter::new();
        let created =
            project::init(&client, &dir, self.name.as_deref(), self.no_ignore, &|done, all| meter.update(done, all))?;
        drop(meter);
        report(app, &client, "Now governing", created)
    }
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

fn report(app: &App, client: &Client, request: &str, (created, imported): (NewFs, Imported)) -> Result<()> {
    let NewFs { definition, warnings } = created;
    warn_of_unreadable(&imported.left_out);
    let commit = imported.landed.map(|landed| landed.commit);
    let (record, root) = (&definition.record, definition.location.root());
    let mut fs = json!(record);
    fs["source_name"] = json!(definition.source_name());
    fs["head_commit_id"] = json!(commit.as_ref().map(|commit| commit.commit_id));
    let report = json!({
        "fs": fs,
        "backing_dir": root.to_string_lossy(),
        "commit": commit,
        "left_out": imported.left_out,
        "warnings": warnings,
    });
    app.out.print(&report, |text| {
        text.line(format_args!("{request} {} ({}), owned by {}", record.name, record.fs_id, client.login.name));
        text.line(format_args!("Its files are in {}", root.display()));
        if let Some(commit) = &commit {
            text.line(format_args!(
                "First commit: {}, {}",
                commit.commit_id.short(),
                count(commit.path_count.unwrap_or(0), "path")
            ));
        }
        for warning in &warnings {
            text.line(format_args!("Warning: {warning}"));
        }
        describe_left_out(text, &imported.left_out);
        if imported.left_out.iter().any(|it| it.reason == Exclusion::Ignored) {
            text.line(if definition.location.is_taken_over() {
                "`section fs drift --adopt --no-ignore -m TEXT` takes ignored paths too."
            } else {
                "`--no-ignore` takes ignored paths too."
            });
        }
    })
}
