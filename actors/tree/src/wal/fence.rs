//! The checks that keep two activations from both writing to one log.

use grainery::storage::{Batch, ETag};

use super::stored::Head;
use crate::shelf::{self, Kind, Shelf};

pub(super) const MOST_ROWS_PAST_THE_HEAD: u64 = 64;
/// Past this, writing the head as well costs too little to matter.
const LARGEST_LONE_ROW: usize = 64 << 10;

/// A commit needs the head to be as this activation left it, and the log to end where it thinks.
/// One row is quicker to commit than two, so a small group leaves the head alone.
pub(super) struct Fence {
    head: Option<ETag>,
    /// The position that the head holds, once this activation has written it.
    recorded: Option<u64>,
    position: u64,
    /// The tag of the last row, if that was committed alone.
    lone: Option<ETag>,
}

impl Fence {
    pub fn new(head: Option<ETag>, position: u64) -> Self {
        Self { head, recorded: None, position, lone: None }
    }

    pub fn is_new_tree(&self) -> bool {
        self.head.is_none()
    }

    /// Adds the checks to the batch, and the head if it needs that. It then assumes success.
    pub fn guard(&mut self, shelf: &Shelf, batch: &mut Batch, head: Head) {
        let row = |position| shelf.key(Kind::Log, &[position]);
        let is_lone = head.position > self.position
            && batch.writes.len() == 1
            && batch.size() <= LARGEST_LONE_ROW
            && self
                .recorded
                .is_some_and(|recorded| head.position - recorded < MOST_ROWS_PAST_THE_HEAD);
        batch.check(shelf.head(), self.head).check(row(self.position + 1), None);
        batch.checks.extend(self.lone.map(|tag| (row(self.position), Some(tag))));
        (self.position, self.lone) = (head.position, is_lone.then_some(batch.etag));
        if !is_lone {
            batch.put(shelf.head(), shelf::note(&head));
            (self.head, self.recorded) = (Some(batch.etag), Some(head.position));
        }
    }
}
