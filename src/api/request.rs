//! What ties a request to its reply, and how a long list is fetched in pages.

use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Result;

pub trait Request: Serialize + DeserializeOwned + JsonSchema {
    type Reply: Serialize + DeserializeOwned + JsonSchema;

    /// Gets the whole reply from a service, calling `send` once for each page.
    fn fetch_whole(self, send: impl Fn(&Self) -> Result<Reply<Self::Reply>>) -> Result<Self::Reply> {
        Ok(send(&self)?.value)
    }
}

/// What a service answers to one request.
pub struct Reply<T> {
    pub value: T,
    /// The value is only the first page of a list.
    pub is_partial: bool,
}

/// A request whose reply is a list of any length. A service gives it a page at a time, and the client joins the pages.
pub trait Paged: Serialize + DeserializeOwned + JsonSchema {
    type Item: Serialize + DeserializeOwned + JsonSchema;

    /// Turns this into the request for what follows `items`.
    fn skip(&mut self, items: &[Self::Item]);

    fn join(all: &mut Vec<Self::Item>, items: Vec<Self::Item>) {
        all.extend(items);
    }
}

impl<P: Paged> Request for P {
    type Reply = Vec<P::Item>;

    fn fetch_whole(mut self, send: impl Fn(&Self) -> Result<Reply<Self::Reply>>) -> Result<Self::Reply> {
        let mut all = Vec::new();
        loop {
            let page = send(&self)?;
            self.skip(&page.value);
            P::join(&mut all, page.value);
            if !page.is_partial {
                return Ok(all);
            }
        }
    }
}
