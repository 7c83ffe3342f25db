//! The bound on the memory that one socket's requests and replies take together.

use parking_lot::Mutex;

/// A message of this size is not counted, so ordinary requests get through however full the budget is.
const SMALL_BYTES: usize = 64 << 10;
const BUDGET_BYTES: usize = 128 << 20;

/// The bytes that are reserved now.
#[derive(Default)]
pub(super) struct MemoryBudget(Mutex<usize>);

/// One connection's part of the budget, which is given back when this is dropped.
pub(super) struct Reservation<'a> {
    budget: &'a MemoryBudget,
    bytes: usize,
}

impl MemoryBudget {
    pub(super) fn reserve(&self) -> Reservation<'_> {
        Reservation { budget: self, bytes: 0 }
    }
}

impl Reservation<'_> {
    /// Returns whether a message of this size fits. One that is alone always does, or it could never be sent.
    pub(super) fn resize(&mut self, message_bytes: usize) -> bool {
        let wanted = message_bytes.saturating_sub(SMALL_BYTES);
        let mut reserved = self.budget.0.lock();
        let others = *reserved - self.bytes;
        if wanted > self.bytes && others > 0 && others + wanted > BUDGET_BYTES {
            return false;
        }
        *reserved = others + wanted;
        self.bytes = wanted;
        true
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        *self.budget.0.lock() -= self.bytes;
    }
}
