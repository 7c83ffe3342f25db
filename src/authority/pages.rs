//! Calls whose reply is a list of any length. A service gives it a page at a time, and the client joins the pages.

use std::io::{self, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Call, Context};
use crate::Result;
use crate::base::limits;

/// How many rows a list reads from the control store at a time. A row can hold a long commit message.
pub(super) const ROWS_AT_ONCE: u64 = 64;

pub struct Reply<T> {
    pub value: T,
    /// The value is only the first page of a list.
    pub is_partial: bool,
}

pub trait List: Serialize + DeserializeOwned {
    type Item: Serialize + DeserializeOwned;

    /// Adds items in their order, until there are no more or the page refuses one.
    fn fill(&self, cx: &Context<'_>, page: &mut Page<Self::Item>) -> Result<()>;

    /// Turns this into the call for what follows `items`.
    fn skip(&mut self, items: &[Self::Item]);

    fn join(all: &mut Vec<Self::Item>, items: Vec<Self::Item>) {
        all.extend(items);
    }
}

pub struct Page<T> {
    items: Vec<T>,
    /// How many more bytes of JSON it takes, if it has a limit.
    room: Option<usize>,
    is_cut: bool,
}

impl<T: Serialize> Page<T> {
    pub fn of_bytes(room: usize) -> Self {
        Self { items: Vec::new(), room: Some(room), is_cut: false }
    }

    pub fn unbounded() -> Self {
        Self { items: Vec::new(), room: None, is_cut: false }
    }

    /// Says whether the item was taken. The first one always is, so that each page gets further.
    pub(super) fn push(&mut self, item: T) -> bool {
        if !self.make_room(&item) && !self.items.is_empty() {
            self.is_cut = true;
            return false;
        }
        self.items.push(item);
        true
    }

    /// Counts `part` against the page's limit, and says whether it fits.
    pub(super) fn make_room(&mut self, part: &impl Serialize) -> bool {
        let Some(room) = &mut self.room else { return true };
        let mut left = Countdown(room.saturating_sub(1));
        let fits = serde_json::to_writer(&mut left, part).is_ok();
        *room = if fits { left.0 } else { 0 };
        fits
    }

    /// Adds an item whose parts were counted by [`Self::make_room`]. If it is not whole, the page ends with it.
    pub(super) fn push_counted(&mut self, item: T, is_whole: bool) {
        self.items.push(item);
        self.is_cut = !is_whole;
    }

    pub(super) fn len(&self) -> u64 {
        self.items.len() as u64
    }

    pub fn filled_by(mut self, list: &impl List<Item = T>, cx: &Context<'_>) -> Result<Reply<Vec<T>>> {
        list.fill(cx, &mut self)?;
        Ok(Reply { value: self.items, is_partial: self.is_cut })
    }
}

/// Takes this many bytes, and keeps none of them.
struct Countdown(usize);

impl Write for Countdown {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 = self.0.checked_sub(bytes.len()).ok_or(io::ErrorKind::WriteZero)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<L: List> Call for L {
    type Reply = Vec<L::Item>;

    fn run(self, cx: &Context<'_>) -> Result<Self::Reply> {
        Ok(Page::unbounded().filled_by(&self, cx)?.value)
    }

    fn run_for_client(self, cx: &Context<'_>) -> Result<Reply<Self::Reply>> {
        Page::of_bytes(limits::PAGE_BYTES).filled_by(&self, cx)
    }

    fn ask_service(mut self, ask: impl Fn(&Self) -> Result<Reply<Self::Reply>>) -> Result<Self::Reply> {
        let mut all = Vec::new();
        loop {
            let page = ask(&self)?;
            self.skip(&page.value);
            L::join(&mut all, page.value);
            if !page.is_partial {
                return Ok(all);
            }
        }
    }
}
