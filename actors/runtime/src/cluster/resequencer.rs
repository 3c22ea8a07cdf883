//! Puts one sender's requests back in order, and drops repeats.

use std::collections::BTreeMap;

/// Past this many early arrivals, the gap before them is given up at once.
const MAX_HELD: usize = 4096;

pub(super) struct Resequencer<T> {
    next: u64,
    held: BTreeMap<u64, T>,
}

impl<T> Resequencer<T> {
    pub fn new() -> Self {
        Self { next: 0, held: BTreeMap::new() }
    }

    /// Takes an arrival, and gives it back if it is the one expected.
    pub fn accept(&mut self, order: u64, item: T) -> Option<T> {
        if order == self.next {
            self.next = order.saturating_add(1);
            return Some(item);
        }
        if order > self.next {
            self.held.entry(order).or_insert(item);
            if self.held.len() > MAX_HELD {
                self.skip_gap();
            }
        }
        None
    }

    /// The next held item, if nothing is missing before it.
    pub fn pop(&mut self) -> Option<T> {
        let item = self.held.remove(&self.next)?;
        self.next = self.next.saturating_add(1);
        Some(item)
    }

    /// The latest arrival that is waiting for an earlier one.
    pub fn last_held(&self) -> Option<u64> {
        self.held.last_key_value().map(|(order, _)| *order)
    }

    /// Like `pop`, but takes whatever is missing before `order` as lost. If it comes after all, it
    /// is dropped like a repeat.
    pub fn pop_through(&mut self, order: u64) -> Option<T> {
        if self.next <= order {
            self.skip_gap();
        }
        self.pop()
    }

    fn skip_gap(&mut self) {
        self.next = self.held.first_key_value().map_or(self.next, |(order, _)| *order);
    }
}
