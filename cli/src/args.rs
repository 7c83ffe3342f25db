//! The arguments that several commands take.

use std::path::PathBuf;

use clap::Args;
use section::Result;
use section_runs::Exposure;

use crate::typed_path;

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub(crate) struct Global {
    /// The agent to be [default: the working copy's, or else the first to log in]
    #[arg(long = "as", global = true, env = "SECTION_AGENT", value_name = "AGENT")]
    pub as_agent: Option<String>,
    /// Work in the name of another seat of your team (needs `act-as`)
    #[arg(long, global = true, env = "SECTION_ACT_AS", value_name = "AGENT")]
    pub act_as: Option<String>,
    /// The configuration file [default: config.toml in SECTION_HOME]
    #[arg(long, global = true, env = "SECTION_CONFIG", value_name = "FILE")]
    pub config: Option<std::ffi::OsString>,
    /// Print JSON, errors included
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Args)]
pub(crate) struct FsArg {
    /// An id, a name, or a path inside a working copy or governed directory
    pub fs: String,
}

#[derive(Args)]
pub(crate) struct DirArg {
    /// The working copy [default: the one around the current directory]
    pub dir: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct ExposureArgs {
    /// Let in a file or directory, read-only, or writable as PATH:rw; may be repeated
    #[arg(long, value_name = "PATH")]
    expose: Vec<String>,
    /// Pass a variable, or set one as NAME=VALUE; may be repeated
    #[arg(long, value_name = "NAME")]
    env: Vec<String>,
}

impl ExposureArgs {
    pub(crate) fn into_exposure(self) -> Result<Exposure> {
        Ok(Exposure { paths: self.expose, variables: self.env, current_dir: typed_path::current_dir()? })
    }
}
