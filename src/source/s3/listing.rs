//! Lists keys, whatever they are called.

use object_store::aws::AmazonS3;
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use serde::Deserialize;

use super::transport::{RawListing, generic};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Object {
    pub key: String,
    pub size: u64,
    pub last_modified: String,
    #[serde(rename = "ETag")]
    pub e_tag: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Page {
    #[serde(default)]
    contents: Vec<Object>,
    #[serde(default)]
    common_prefixes: Vec<CommonPrefix>,
    next_continuation_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct CommonPrefix {
    prefix: String,
}

#[derive(Default)]
pub(super) struct Listing {
    pub objects: Vec<Object>,
    /// Each ends in its slash.
    pub dirs: Vec<String>,
}

/// Lists the keys that start with `root` and then `dir`, and gives them without `root`. Unless it is `recursive`, the
/// keys in each subdirectory are rolled up into it.
pub(super) async fn list(store: &AmazonS3, root: &str, dir: &str, recursive: bool) -> object_store::Result<Listing> {
    let beneath_root = |key: &str| key.strip_prefix(root).unwrap_or_default().to_owned();
    let (mut listing, mut options) = (Listing::default(), PaginatedListOptions::default());
    options.delimiter = (!recursive).then(|| "/".into());
    options.extensions.insert(RawListing::default());
    loop {
        let mut answer = store.list_paginated(Some(&format!("{root}{dir}")), options.clone()).await?;
        let RawListing(xml) = answer.result.extensions.remove().unwrap_or_default();
        let page: Page = quick_xml::de::from_reader(&xml[..]).map_err(generic)?;
        listing.objects.extend(page.contents.into_iter().map(|it| Object { key: beneath_root(&it.key), ..it }));
        listing.dirs.extend(page.common_prefixes.iter().map(|it| beneath_root(&it.prefix)));
        options.page_token = page.next_continuation_token.filter(|token| !token.is_empty());
        if options.page_token.is_none() {
            return Ok(listing);
        }
    }
}
