//! Deletes a bucket's records and store.

use rayon::prelude::*;

use super::transport::Condition;
use super::{S3, SCANS, record_key};
use crate::Result;
use crate::base::path::RESERVED;
use crate::source::removal::{DISPLACED, Removal};

impl Removal for S3 {
    fn displaced_files(&self) -> Result<Vec<String>> {
        Ok(self.0.list(&record_key(DISPLACED))?.iter().map(|object| self.0.url(&object.key)).collect())
    }

    fn remove_records(&self) -> Result<()> {
        let all = self.0.list(RESERVED)?;
        SCANS.run(|| all.par_iter().try_for_each(|object| self.0.delete(&object.key, &Condition::None).map(drop)))
    }
}
