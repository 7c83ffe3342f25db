//! Blocking calls on the keys under one prefix of a bucket. No error from here holds a storage key.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path;
use object_store::signer::Signer;
use object_store::{
    Attributes, BackoffConfig, ClientOptions, GetOptions, GetResult, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode,
    PutMultipartOptions, PutOptions, PutPayload, RetryConfig, UpdateVersion, WriteMultipart,
};
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::listing::{self, Listing, Object};
use super::transport::{BUSY_TIMEOUT, Condition, Connector, on_condition};
use crate::base::net::{self, wait};
use crate::config::S3Options;
use crate::{Code, Error, Result};

const KEY_BYTES: usize = 1024;
/// A larger object is sent in parts.
const SINGLE_PUT: u64 = 16 << 20;
const PART: u64 = 8 << 20;
const MOST_PARTS: u64 = 9000;
const PARTS_AT_ONCE: usize = 4;

pub(super) struct Bucket {
    store: AmazonS3,
    name: String,
    prefix: String,
    secrets: Vec<String>,
}

pub(super) type Fill<'a> = &'a dyn Fn(&mut dyn Write) -> Result<()>;

/// Gives `None` for an object that is sent whole.
pub(crate) fn part_size(size: u64) -> Option<usize> {
    (size > SINGLE_PUT).then(|| PART.max(size / MOST_PARTS) as usize)
}

impl Bucket {
    pub(super) fn open(options: &S3Options, name: &str, prefix: &str) -> Result<Self> {
        net::runtime();
        let is_plain = options.endpoint.as_ref().is_some_and(|url| url.starts_with("http://"));
        let client = ClientOptions::new().with_allow_http(is_plain).with_no_system_certificates(is_plain);
        let backoff =
            BackoffConfig { init_backoff: Duration::from_millis(50), max_backoff: Duration::from_secs(2), base: 2.0 };
        let mut builder =
            if options.ambient_credentials { AmazonS3Builder::from_env() } else { AmazonS3Builder::new() }
                .with_client_options(client)
                .with_http_connector(Connector)
                .with_retry(RetryConfig { backoff, max_retries: 1000, retry_timeout: 2 * BUSY_TIMEOUT })
                .with_disable_bulk_delete(true)
                .with_bucket_name(name);
        if let Some(url) = &options.endpoint {
            builder = builder.with_endpoint(url);
        }
        if let Some(region) = &options.region {
            builder = builder.with_region(region);
        }
        if let Some(key) = &options.access_key_id {
            builder = builder.with_access_key_id(&key.0);
        }
        if let Some(key) = &options.secret_access_key {
            builder = builder.with_secret_access_key(&key.0);
        }

        let store = builder
            .build()
            .map_err(|cause| Error::new(Code::InvalidConfig, format!("the S3 profile cannot be used: {cause}")))?;
        let ambient =
            ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"].into_iter().flat_map(std::env::var);
        let secrets =
            options.access_key_id.iter().chain(&options.secret_access_key).map(|key| key.0.clone()).chain(ambient);
        Ok(Self {
            store,
            name: name.to_owned(),
            prefix: prefix.to_owned(),
            secrets: secrets.filter(|key| !key.is_empty()).collect(),
        })
    }

    pub(super) fn url(&self, key: &str) -> String {
        format!("s3://{}/{}/{key}", self.name, self.prefix).trim_end_matches('/').to_owned()
    }

    pub(super) fn path(&self, key: &str) -> Result<Path> {
        let whole = format!("{}/{key}", self.prefix);
        let refuse = |why: &str| {
            Error::new(Code::UnsupportedPath, format!("`{key}` cannot be an S3 key: {why}")).with("path", key)
        };
        if whole.len() > KEY_BYTES {
            return Err(refuse("with the FS's prefix it is over 1,024 bytes"));
        }
        // `Path::from` would percent-encode, and change the name that others see.
        Path::parse(whole).map_err(|_| refuse("it holds a control character"))
    }

    /// A server's complaint about a signature quotes the key's id, so only the part before its body is kept.
    fn failure(&self, key: &str, cause: &object_store::Error) -> Error {
        let text = net::with_causes(cause);
        let reason = text.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<')).map(|(code, _)| code);
        let mut text = reason.unwrap_or(&text).to_owned();
        for secret in &self.secrets {
            text = text.replace(secret, "(secret)");
        }
        let is_refusal =
            matches!(cause, object_store::Error::PermissionDenied { .. } | object_store::Error::Unauthenticated { .. })
                || reason == Some("NoSuchBucket");
        if is_refusal {
            Error::new(Code::IoError, format!("{} was refused: {text}", self.url(key)))
                .next("check the profile's bucket and keys")
        } else {
            Error::new(Code::ServiceUnavailable, format!("{} cannot be reached: {text}", self.url(key)))
        }
    }

    fn unless_missing<T>(&self, key: &str, outcome: object_store::Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            other => other.map(Some).map_err(|cause| self.failure(key, &cause)),
        }
    }

    fn fetch(&self, key: &str, options: GetOptions) -> Result<Option<GetResult>> {
        self.unless_missing(key, wait(self.store.get_opts(&self.path(key)?, options)))
    }

    pub(super) fn head(&self, key: &str) -> Result<Option<(ObjectMeta, Attributes)>> {
        Ok(self.fetch(key, GetOptions::new().with_head(true))?.map(|found| (found.meta, found.attributes)))
    }

    /// A range that runs past the end is cut short.
    pub(super) fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<(Bytes, ObjectMeta)>> {
        self.get_if(key, range, |_| Ok(()))
    }

    /// `check` is given the object's size before any of it is read.
    pub(crate) fn get_if(
        &self,
        key: &str,
        range: Option<Range<u64>>,
        check: impl FnOnce(u64) -> Result<()>,
    ) -> Result<Option<(Bytes, ObjectMeta)>> {
        let Some(found) = self.fetch(key, GetOptions::new().with_range(range))? else { return Ok(None) };
        check(found.meta.size)?;
        let meta = found.meta.clone();
        Ok(self.unless_missing(key, wait(found.bytes()))?.map(|bytes| (bytes, meta)))
    }

    pub(super) fn stream(&self, key: &str) -> Result<Option<impl Read + use<>>> {
        let cut_off = |_| io::Error::from(Error::new(Code::ServiceUnavailable, "a download from the bucket broke off"));
        let reader = |found: GetResult| {
            SyncIoBridge::new_with_handle(
                StreamReader::new(found.into_stream().map_err(cut_off)),
                net::runtime().handle().clone(),
            )
        };
        Ok(self.fetch(key, GetOptions::new())?.map(reader))
    }

    /// Gives false if the condition failed. Requests are repeated, so that may be the echo of this very write.
    pub(super) fn put(&self, key: &str, bytes: Vec<u8>, condition: &Condition, attributes: Attributes) -> Result<bool> {
        use object_store::Error::{AlreadyExists, Precondition};
        let mode = match condition {
            Condition::None => PutMode::Overwrite,
            Condition::Absent => PutMode::Create,
            Condition::ETag(tag) => PutMode::Update(UpdateVersion { e_tag: Some(tag.clone()), version: None }),
        };
        let options = PutOptions { mode, attributes, ..PutOptions::default() };
        match wait(self.store.put_opts(&self.path(key)?, PutPayload::from(bytes), options)) {
            Ok(_) => Ok(true),
            Err(AlreadyExists { .. } | Precondition { .. }) => Ok(false),
            Err(cause) => Err(self.failure(key, &cause)),
        }
    }

    /// Works like `put`, for `size` bytes that `fill` writes.
    pub(crate) fn upload(
        &self,
        key: &str,
        size: u64,
        fill: Fill<'_>,
        condition: &Condition,
        attributes: Attributes,
    ) -> Result<bool> {
        if let Some(part_size) = part_size(size) {
            return self.upload_in_parts(key, part_size, fill, condition, attributes);
        }
        let mut bytes = Vec::with_capacity(size as usize);
        fill(&mut bytes)?;
        self.put(key, bytes, condition, attributes)
    }

    pub(crate) fn upload_in_parts(
        &self,
        key: &str,
        part_size: usize,
        fill: Fill<'_>,
        condition: &Condition,
        attributes: Attributes,
    ) -> Result<bool> {
        let options = PutMultipartOptions { attributes, ..PutMultipartOptions::default() };
        let upload = wait(self.store.put_multipart_opts(&self.path(key)?, options))
            .map_err(|cause| self.failure(key, &cause))?;
        let mut parts = Parts { bucket: self, key, upload: WriteMultipart::new_with_chunk_size(upload, part_size) };
        if let Err(error) = fill(&mut parts) {
            // If this fails too, the bucket's rule for incomplete uploads clears the parts.
            let _ = wait(parts.upload.abort());
            return Err(error);
        }
        wait(on_condition(condition, parts.upload.finish())).map_err(|cause| self.failure(key, &cause))
    }

    /// Works like `upload`, for a key that nobody else writes other bytes to.
    pub(super) fn store(&self, key: &str, size: u64, fill: Fill<'_>) -> Result<()> {
        // A multipart upload whose end is sent twice may be unknown the second time.
        if self.upload(key, size, fill, &Condition::None, Attributes::new())?
            || self.head(key)?.is_some_and(|(meta, _)| meta.size == size)
        {
            return Ok(());
        }
        Err(Error::new(Code::ServiceUnavailable, format!("the upload to {} was dropped", self.url(key))))
    }

    /// Gives false if the condition failed, or the object was gone.
    pub(super) fn delete(&self, key: &str, condition: &Condition) -> Result<bool> {
        wait(on_condition(condition, self.store.delete(&self.path(key)?))).map_err(|cause| self.failure(key, &cause))
    }

    /// Gives the condition that an object is still as `meta` describes it.
    pub(crate) fn unchanged(&self, key: &str, meta: ObjectMeta) -> Result<Condition> {
        let missing = || Error::new(Code::InvalidConfig, format!("the server gives no ETag for {}", self.url(key)));
        meta.e_tag.map(Condition::ETag).ok_or_else(missing)
    }

    /// Lists the keys that start with `start`, which need not be a path.
    pub(crate) fn list_from(&self, start: &str, recursive: bool) -> Result<Listing> {
        let root = format!("{}/", self.prefix);
        wait(listing::list(&self.store, &root, start, recursive)).map_err(|cause| self.failure(start, &cause))
    }

    /// Lists every object beneath `dir` whose key is a path.
    pub(super) fn list(&self, dir: &str) -> Result<Vec<Object>> {
        let mut objects =
            self.list_from(&if dir.is_empty() { String::new() } else { format!("{dir}/") }, true)?.objects;
        objects.retain(|object| self.is_path(&object.key));
        Ok(objects)
    }

    pub(crate) fn is_path(&self, key: &str) -> bool {
        !key.is_empty() && !key.ends_with('/') && self.path(key).is_ok()
    }

    pub(crate) fn presign(&self, key: &str, life: Duration) -> Result<String> {
        wait(self.store.signed_url(reqwest::Method::GET, &self.path(key)?, life))
            .map(String::from)
            .map_err(|cause| self.failure(key, &cause))
    }
}

struct Parts<'a> {
    bucket: &'a Bucket,
    key: &'a str,
    upload: WriteMultipart,
}

impl Write for Parts<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let send = async {
            self.upload.wait_for_capacity(PARTS_AT_ONCE).await?;
            self.upload.write(bytes);
            Ok(bytes.len())
        };
        wait(send).map_err(|cause| self.bucket.failure(self.key, &cause).into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
