//! Taking Section out of a backing source, and leaving the plain files.

use super::{Location, directory, s3};
use crate::Result;
use crate::config::Config;

/// This directory among the records keeps the files that were moved aside.
pub(crate) const DISPLACED: &str = "displaced";

/// Both calls work on a source that is partly or wholly gone.
pub(crate) trait Removal {
    /// Lists the files that were moved aside, by where a person finds them.
    fn displaced_files(&self) -> Result<Vec<String>>;
    /// Deletes the records and the store. The caller holds the fence, if there still is one.
    fn remove_records(&self) -> Result<()>;
}

impl Location {
    pub(crate) fn open_for_removal(&self, config: &Config) -> Result<Box<dyn Removal>> {
        Ok(match self {
            Self::Fs { root, records } => Box::new(directory::Directory::new(root.clone(), records.clone())),
            Self::S3 { profile, bucket, prefix } => {
                Box::new(s3::S3::open(super::s3_options(config, profile)?, bucket, prefix)?)
            }
        })
    }
}
