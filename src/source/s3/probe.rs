//! Finds out which conditions a server honours. Some accept the headers and go ahead regardless.

use object_store::Attributes;

use super::bucket::Bucket;
use super::record_key;
use super::transport::Condition;
use crate::base::ids::random_bytes;
use crate::{Code, Error, Result};

/// Refuses a server on which nothing would be safe, and gives a warning for each race that it leaves open.
pub(super) fn run(bucket: &Bucket) -> Result<Vec<String>> {
    let key = record_key(&format!("probe/{}", hex::encode(random_bytes::<8>())));
    let outcome = try_conditions(bucket, &key);
    bucket.delete(&key, &Condition::None)?;
    outcome
}

fn try_conditions(bucket: &Bucket, key: &str) -> Result<Vec<String>> {
    let stale = Condition::ETag(format!("\"{}\"", "0".repeat(32)));
    let put = |bytes: &[u8], condition| bucket.put(key, bytes.to_vec(), condition, Attributes::new());
    let is_untouched = || Ok::<_, Error>(bucket.get(key, None)?.is_some_and(|(found, _)| found == "first"));
    put(b"first", &Condition::Absent)?;
    let is_sound = !put(b"second", &Condition::Absent)?
        && !put(b"third", &stale)?
        && is_untouched()?
        && bucket.list(&record_key("probe"))?.iter().any(|object| object.key == key);
    if !is_sound {
        let message = format!("{} does not honour conditional writes or list what was just written", bucket.url(""));
        return Err(Error::new(Code::InvalidConfig, message).next("use a server that does, such as Amazon S3 or MinIO"));
    }

    let mut warnings = Vec::new();
    let mut warn = |what: &str, race: &str| {
        warnings.push(format!(
            "this server ignores conditions on {what}, so an outside write that comes just as a commit {race} is lost; \
             turn on the bucket's versioning to be able to recover it"
        ));
    };
    let fill = |out: &mut dyn std::io::Write| out.write_all(b"parts").map_err(|cause| Error::io(key, cause));
    for condition in [&Condition::Absent, &stale] {
        bucket.upload_in_parts(key, 1 << 10, &fill, condition, Attributes::new())?;
    }
    if !is_untouched()? {
        warn("multipart uploads", "writes a file of over 16 MiB");
    }
    bucket.delete(key, &stale)?;
    if bucket.head(key)?.is_none() {
        warn("removals", "removes that file");
    }
    Ok(warnings)
}
