//! Fills the reply to a request for a list, up to the size that a service sends at once.

use std::io::{self, Write};

use serde::Serialize;

use super::{Context, Handler};
use crate::Result;
use crate::api::{Paged, Reply};
use crate::base::limits;

/// A list reads this many rows from the control store at a time. A row can hold a long commit message.
pub(super) const ROWS_AT_ONCE: u64 = 64;

pub trait PagedHandler: Paged {
    /// Adds items in their order, until there are no more or the page refuses one.
    fn fill(&self, cx: &Context<'_>, page: &mut Page<Self::Item>) -> Result<()>;
}

pub struct Page<T> {
    items: Vec<T>,
    /// The page takes this many more bytes of JSON, if it has a limit.
    bytes_left: Option<usize>,
    is_cut: bool,
}

impl<T: Serialize> Page<T> {
    pub(crate) fn of_bytes(bytes_left: usize) -> Self {
        Self { items: Vec::new(), bytes_left: Some(bytes_left), is_cut: false }
    }

    pub(crate) fn unbounded() -> Self {
        Self { items: Vec::new(), bytes_left: None, is_cut: false }
    }

    /// Says whether the item was taken. The first one always is, so that each page gets further.
    pub(super) fn push(&mut self, item: T) -> bool {
        if !self.reserve(&item) && !self.items.is_empty() {
            self.is_cut = true;
            return false;
        }
        self.items.push(item);
        true
    }

    /// Counts `part` against the page's limit, and says whether it fits.
    pub(super) fn reserve(&mut self, part: &impl Serialize) -> bool {
        let Some(bytes_left) = &mut self.bytes_left else { return true };
        let mut left = Countdown(bytes_left.saturating_sub(1));
        let fits = serde_json::to_writer(&mut left, part).is_ok();
        *bytes_left = if fits { left.0 } else { 0 };
        fits
    }

    /// Adds an item whose parts were counted by [`Self::reserve`]. If it is not whole, the page ends with it.
    pub(super) fn push_counted(&mut self, item: T, is_whole: bool) {
        self.items.push(item);
        self.is_cut = !is_whole;
    }

    pub(super) fn len(&self) -> u64 {
        self.items.len() as u64
    }

    pub(crate) fn filled_by(mut self, list: &impl PagedHandler<Item = T>, cx: &Context<'_>) -> Result<Reply<Vec<T>>> {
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

impl<P: PagedHandler> Handler for P {
    fn run(self, cx: &Context<'_>) -> Result<Self::Reply> {
        Ok(Page::unbounded().filled_by(&self, cx)?.value)
    }

    fn run_paged(self, cx: &Context<'_>) -> Result<Reply<Self::Reply>> {
        Page::of_bytes(limits::PAGE_BYTES).filled_by(&self, cx)
    }
}
