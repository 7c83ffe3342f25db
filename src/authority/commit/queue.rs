//! The order in which one process's writers try for an FS's fence. Neither `flock` nor a lease is fair by itself.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::base::ids::AgentId;

/// Accounts take turns, so many writers of one account hold up another account's writer only once.
#[derive(Default)]
pub(in crate::authority) struct WriterQueue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    next_ticket: u64,
    /// The accounts that have writers here. The first writer of the first one has the turn.
    order: VecDeque<AgentId>,
    tickets: HashMap<AgentId, VecDeque<u64>>,
}

impl State {
    fn current(&self) -> Option<u64> {
        self.tickets.get(self.order.front()?)?.front().copied()
    }
}

/// A place in the queue, which is given up when this is dropped.
pub(super) struct Turn<'a> {
    queue: &'a WriterQueue,
    account: AgentId,
    ticket: u64,
}

impl WriterQueue {
    /// Gives `None` if the turn has not come within `timeout`.
    pub(super) fn wait(&self, account: AgentId, timeout: Duration) -> Option<Turn<'_>> {
        let mut state = self.state.lock();
        let ticket = state.next_ticket;
        state.next_ticket += 1;
        if !state.tickets.contains_key(&account) {
            state.order.push_back(account);
        }
        state.tickets.entry(account).or_default().push_back(ticket);

        let waited = self.changed.wait_while_for(&mut state, |state| state.current() != Some(ticket), timeout);
        drop(state);
        let turn = Turn { queue: self, account, ticket };
        if waited.timed_out() { None } else { Some(turn) }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut state = self.queue.state.lock();
        let had_the_turn = state.current() == Some(self.ticket);
        let tickets = state.tickets.entry(self.account).or_default();
        tickets.retain(|ticket| *ticket != self.ticket);
        if tickets.is_empty() {
            state.tickets.remove(&self.account);
            state.order.retain(|account| *account != self.account);
        } else if had_the_turn {
            state.order.rotate_left(1);
        }
        self.queue.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_account_with_many_writers_holds_up_another_only_once() {
        let (queue, served) = (WriterQueue::default(), Mutex::new(Vec::new()));
        let (busy, other) = (AgentId::random(), AgentId::random());
        std::thread::scope(|scope| {
            let first = queue.wait(busy, Duration::ZERO).unwrap();
            assert!(queue.wait(other, Duration::from_millis(1)).is_none());
            for account in [busy, busy, busy, other] {
                let (queue, served) = (&queue, &served);
                let tickets_given = queue.state.lock().next_ticket;
                scope.spawn(move || {
                    let _turn = queue.wait(account, Duration::from_secs(60)).unwrap();
                    served.lock().push(account);
                });
                while queue.state.lock().next_ticket == tickets_given {
                    std::thread::yield_now();
                }
            }
            drop(first);
        });
        assert_eq!(*served.lock(), [other, busy, busy, busy]);
    }
}
